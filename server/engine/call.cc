#include "server/engine/call.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/engine/download.h"

namespace stillvox {
namespace {

constexpr Seconds kLeastRetryDelay(0.05);
constexpr Seconds kMostRetryDelay(10);
// gRPC's limit on a message.
constexpr int64_t kMostMessageBytes = 4 << 20;
// Shorter than the time between a client's keepalive pings.
constexpr Seconds kMostSilence(20);
constexpr int64_t kStripeChunkUnit = 4096;
constexpr int64_t kMostStripeChunkBytes = 3 << 20;
// Of a copy to or from a client's arrays. A few at once keep up with a GPU.
constexpr int64_t kCopyBytes = 1 << 20;
constexpr int kMostCopies = 6;

// The image goes last, since no tile can start without the others.
constexpr Input kInputOrder[] = {Input::kMask, Input::kSigmaMap, Input::kGFactor, Input::kImage};

absl::Status CheckStripeChunkBytes(int64_t bytes) {
  if (bytes % kStripeChunkUnit == 0 && bytes <= kMostStripeChunkBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("stripe_chunk_bytes is ", bytes,
                                                 "; it must be a multiple of ", kStripeChunkUnit,
                                                 " up to ", kMostStripeChunkBytes));
}

absl::Status CheckMaskRuns(int64_t runs, const JobPlan& plan, bool striped) {
  if (runs == 0) return absl::OkStatus();
  if (plan.spec.mask_mode != MaskMode::kProvided || !striped) {
    return absl::InvalidArgumentError(
        "mask_runs is set, which needs MASK_MODE_PROVIDED and stripe_chunk_bytes");
  }
  const int64_t most = (plan.extent.voxels() + 1) / 2;
  if (runs <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("mask_runs is ", runs, "; a mask of this shape has at most ", most));
}

// Whether the voxels outside the mask make no difference to the job.
bool NeedsOnlyMarkedVoxels(const JobPlan& plan) {
  const Signature& signature = plan.signature;
  return signature.takes_mask && signature.denoises() && signature.noise_policy == nullptr &&
         !plan.measures_scale();
}

}  // namespace

struct Call::Pending {
  JobPlan plan;
  // Of a packed job's mask.
  Region runs;
  std::shared_ptr<const Model> model;
  std::unique_ptr<JobMemory::Lease> memory;
};

// Voxels go through `upload` and Download::Copy without the lock. The rest needs it.
struct Call::Active {
  Active(std::shared_ptr<Job> new_job, int64_t stripe_chunk_bytes, const Region& runs, Time now)
      : job(std::move(new_job)),
        upload(job->data(), stripe_chunk_bytes > 0 ? stripe_chunk_bytes : kCopyBytes,
               job->data().array<MaskRun>(runs)),
        download(job->data(), stripe_chunk_bytes, job->data().array<const MaskRun>(runs)),
        packed(runs.bytes > 0),
        accepted(now) {}

  const std::shared_ptr<Job> job;
  Upload upload;
  Download download;
  const bool packed;
  const Time accepted;
  bool received_all = false;
  // For each input, the bytes of the client's array that copies have been started for.
  std::array<int64_t, kInputCount> fetched = {};
  int64_t reported_tiles = 0;
  std::optional<Time> first_chunk;
};

Call::Call(const CallServices& services, Transport& transport, std::string request_id,
           std::string peer, std::string stripe_key, std::function<void()> on_end)
    : services_(services),
      stripe_key_(std::move(stripe_key)),
      on_end_(std::move(on_end)),
      report_{std::move(request_id), std::move(peer)},
      stall_(services.stall, services.clock()),
      streams_{{&transport}} {}

Call::~Call() = default;

void Call::Start() { Advance(Lock(mutex_)); }

absl::Status Call::Join(Transport& transport, int& stream) {
  Lock lock(mutex_);
  if (!active_ || stripe_chunk_bytes_ == 0) return absl::NotFoundError("the job has ended");
  stream = static_cast<int>(streams_.size());
  streams_.push_back({&transport});
  ++report_.stripes;
  Advance(std::move(lock));
  return absl::OkStatus();
}

void Call::OnMessage(int stream, const std::function<absl::Status(Lock&)>& handle) {
  Lock lock(mutex_);
  if (!settled_ && streams_[stream].transport != nullptr) {
    if (const absl::Status status = handle(lock); !status.ok()) Settle(status);
  }
  streams_[stream].reading = false;
  Advance(std::move(lock));
}

void Call::OnHeader(absl::StatusOr<JobSpec> spec, int64_t stripe_chunk_bytes, int64_t mask_runs) {
  OnMessage(0, [&](Lock&) -> absl::Status {
    if (active_) return absl::InvalidArgumentError("a second header arrived; a stream is one job");
    ABSL_RETURN_IF_ERROR(spec.status());
    ABSL_RETURN_IF_ERROR(CheckStripeChunkBytes(stripe_chunk_bytes));
    stripe_chunk_bytes_ = stripe_chunk_bytes;
    absl::Status status = RequestAdmission(*std::move(spec), mask_runs);
    if (absl::IsResourceExhausted(status)) report_.refusal = Refusal::kTooLarge;
    if (absl::IsUnavailable(status)) report_.refusal = Refusal::kMemory;
    return status;
  });
}

absl::Status Call::RequestAdmission(JobSpec spec, int64_t mask_runs) {
  if (IsPlainName(spec.request_id)) {
    report_.request_id = spec.request_id;
  } else if (!spec.request_id.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("request_id is ", Quoted(spec.request_id),
                     "; it may have at most 64 letters, digits, '-', '_' or '.'"));
  }
  report_.priority = spec.priority;
  ABSL_ASSIGN_OR_RETURN(auto model, services_.models.Find(spec.model, spec.model_version));
  const ModelInfo& info = model->info();
  report_.model = info.name;
  report_.model_version = info.version;
  ABSL_ASSIGN_OR_RETURN(JobPlan plan, PlanJob(std::move(spec), info.tiling, info.signature));
  report_.voxels = plan.voxels();
  report_.tiles = plan.tiles();
  ABSL_RETURN_IF_ERROR(CheckMaskRuns(mask_runs, plan, stripe_chunk_bytes_ > 0));

  JobMemory& memory = services_.memory;
  Region runs{plan.bytes, mask_runs * static_cast<int64_t>(sizeof(MaskRun))};
  if (!NeedsOnlyMarkedVoxels(plan) || plan.bytes + runs.bytes > memory.capacity()) runs = {};
  plan.bytes += runs.bytes;
  if (plan.bytes > memory.capacity()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the job needs ", plan.bytes, " bytes, and the server's --memory-budget is ",
                     memory.capacity(), "; send it in parts or raise the budget"));
  }
  auto lease = memory.Request(plan.bytes, report_.priority == Priority::kUrgent, Waker());
  if (lease == nullptr) {
    // By then the work of two jobs like this one is done: the one that waits, and this one.
    const double share = 2.0 * plan.bytes / std::max(memory.stats().reserved, 2 * plan.bytes);
    retry_after_ =
        std::clamp(services_.engine.Backlog() * share, kLeastRetryDelay, kMostRetryDelay);
    return absl::UnavailableError(absl::StrCat("the server is busy: other jobs hold the ",
                                               plan.bytes,
                                               " bytes of memory that this one needs; try again"));
  }
  pending_ =
      std::make_unique<Pending>(Pending{std::move(plan), runs, std::move(model), std::move(lease)});
  return absl::OkStatus();
}

absl::Status Call::Admit() {
  ABSL_RETURN_IF_ERROR(pending_->memory->Map());
  if (!pending_->memory->granted()) return absl::OkStatus();
  const std::unique_ptr<Pending> pending = std::move(pending_);
  auto job = std::make_shared<Job>(std::move(pending->plan), std::move(pending->memory),
                                   std::move(pending->model), Waker());
  active_ = std::make_shared<Active>(std::move(job), stripe_chunk_bytes_, pending->runs,
                                     services_.clock());
  services_.engine.Add(*active_->job);
  return absl::OkStatus();
}

// The work goes to the executor, so that a GPU's worker never runs a call's code.
std::function<void()> Call::Waker() {
  return [executor = services_.executor, weak = weak_from_this()] {
    executor([weak] {
      if (const std::shared_ptr<Call> call = weak.lock()) call->Advance(Lock(call->mutex_));
    });
  };
}

absl::Status Call::CheckOrder(std::string_view message, bool of_striped_job) const {
  if (!active_ || has_trailer_) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a ", message, " arrived ", active_ ? "after the trailer" : "before the header",
        "; send the header, then the chunks, then at most one trailer"));
  }
  if (of_striped_job == (stripe_chunk_bytes_ > 0)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "a ", message, " arrived, but ",
      of_striped_job ? "the header does not set stripe_chunk_bytes"
                     : "a job that sets stripe_chunk_bytes takes nothing but stripe_chunk"));
}

absl::Status Call::Receive(Lock& lock, int64_t bytes,
                           absl::FunctionRef<absl::Status(Upload&)> receive) {
  const std::shared_ptr<Active> active = active_;
  Upload& upload = active->upload;
  lock.unlock();
  absl::Status status = receive(upload);
  lock.lock();
  if (!status.ok() || !active_) return status;
  stall_.Moved(bytes);
  // All that the client has sent on this stream is counted now, so a trickle shows.
  const int64_t unseen = (std::ssize(streams_) - 1) * stripe_chunk_bytes_;
  if (arrays_ == nullptr && !writing() && !upload.complete() && stall_.Spent(unseen)) {
    return StallError();
  }
  if (!std::exchange(active->received_all, upload.complete())) {
    report_.times.receive = services_.clock() - active->accepted;
  }
  // The noise second, so that it has seen all that these tiles hold.
  const int64_t tiles = upload.ready_tiles();
  services_.engine.Offer(*active->job, tiles, upload.noise());
  return absl::OkStatus();
}

void Call::OnChunk(Input input, std::span<const std::span<const std::byte>> pieces) {
  OnMessage(0, [&](Lock& lock) -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckOrder("chunk", /*of_striped_job=*/false));
    has_chunks_ = true;
    int64_t bytes = 0;
    for (const std::span<const std::byte> piece : pieces) bytes += std::ssize(piece);
    return Receive(lock, bytes, [&](Upload& upload) -> absl::Status {
      for (const auto piece : pieces) ABSL_RETURN_IF_ERROR(upload.Append(input, piece));
      return absl::OkStatus();
    });
  });
}

void Call::OnStripeChunk(Input input, const StripeChunk& chunk, int stream) {
  const auto fill = [&](std::span<std::byte> place) {
    if (chunk.CopyVerified(place)) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("chunk ", chunk.index, " of the ", NameOf(input),
                                            " does not match its checksum; send the job again"));
  };
  OnMessage(stream, [&](Lock& lock) -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckOrder("stripe_chunk", /*of_striped_job=*/true));
    const auto size = static_cast<int64_t>(chunk.size());
    return Receive(lock, size,
                   [&](Upload& upload) { return upload.Put(input, chunk.index, size, fill); });
  });
}

void Call::OnArrays(ClientArrays& arrays) {
  OnMessage(0, [&](Lock&) -> absl::Status {
    streams_[0].input_ended = true;
    ABSL_RETURN_IF_ERROR(CheckOrder("shared_arrays", /*of_striped_job=*/false));
    if (has_chunks_) return absl::InvalidArgumentError("send chunks or shared_arrays, not both");
    ABSL_RETURN_IF_ERROR(arrays.Open(active_->job->data().plan()));
    arrays_ = &arrays;
    return absl::OkStatus();
  });
}

void Call::OnTrailer(const Trailer& trailer) {
  OnMessage(0, [&](Lock&) -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckOrder("trailer", /*of_striped_job=*/false));
    has_trailer_ = true;
    return active_->upload.Verify(trailer);
  });
}

void Call::OnBadMessage(const absl::Status& status, int stream) {
  OnMessage(stream, [&](Lock&) { return status; });
}

void Call::OnEndOfInput(int stream) {
  Lock lock(mutex_);
  streams_[stream].input_ended = true;
  if (!active_ && !summarized_) {
    Settle(absl::InvalidArgumentError("the stream ended with no header; send one first"));
  } else if (active_ && std::ranges::all_of(streams_, &Stream::input_ended)) {
    if (const absl::Status status = active_->upload.CheckComplete(); !status.ok()) Settle(status);
  }
  Advance(std::move(lock));
}

void Call::OnWriteDone(int stream) {
  Lock lock(mutex_);
  streams_[stream].writing = false;
  stall_.Moved(std::exchange(streams_[stream].writing_bytes, 0));
  if (summarized_) Settle(absl::OkStatus());
  Advance(std::move(lock));
}

void Call::Fail(const absl::Status& status, int stream) {
  Lock lock(mutex_);
  if (streams_[stream].transport != nullptr) Settle(status);
  Advance(std::move(lock));
}

void Call::Refuse(Refusal reason, const absl::Status& status) {
  Lock lock(mutex_);
  if (settled_ || active_ || summarized_) return;
  report_.refusal = reason;
  Settle(status);
  Advance(std::move(lock));
}

bool Call::writing() const { return std::ranges::any_of(streams_, &Stream::writing); }

// A message counts only when it is whole, which on a slow link can take longer than the timeout.
bool Call::MessageIsUnderWay() const {
  if (!active_ && !summarized_) return false;
  const int64_t most = kMostMessageBytes + (std::ssize(streams_) - 1) * stripe_chunk_bytes_;
  if (stall_.Spent(active_ ? std::min(most, active_->job->data().plan().bytes) : most))
    return false;
  const Seconds time = std::min(services_.stall.timeout, kMostSilence);
  return std::ranges::any_of(streams_, [&](const Stream& stream) {
    Transport* transport = stream.transport;
    return transport != nullptr &&
           ((stream.writing && transport->CarriedWithin(time, /*outward=*/true)) ||
            (!stream.input_ended && transport->CarriedWithin(time, /*outward=*/false)));
  });
}

absl::Status Call::StallError() const {
  return absl::DeadlineExceededError(
      absl::StrCat("the client stalled while ", writing() ? "reading" : "sending", ": it fell ",
                   services_.stall.timeout.count(), " s behind a rate of ",
                   services_.stall.min_bytes_per_second, " bytes a second"));
}

void Call::CheckStall() {
  Lock lock(mutex_);
  if (closed_) return;
  const bool expects_input =
      !streams_[0].input_ended || (active_ && arrays_ == nullptr && !active_->upload.complete());
  // A client may hold back its input until it has the results of what it has sent.
  const bool waits_for_input =
      expects_input && !pending_ && !(active_ && services_.engine.Progress(*active_->job).busy);
  const bool waits = writing() || waits_for_input;
  stall_.Advance(services_.clock(), waits);
  if (!waits || !stall_.Spent() || MessageIsUnderWay()) return;
  Settle(StallError());
  for (const Stream& stream : streams_) {
    if (stream.writing) stream.transport->Abort();
  }
  Advance(std::move(lock));
}

void Call::Settle(const absl::Status& status) {
  if (std::exchange(settled_, true)) return;
  report_.status = status;
  pending_.reset();
  if (active_) {
    report_.times.total = services_.clock() - active_->accepted;
    services_.engine.Remove(*active_->job);
    active_.reset();
  }
}

void Call::Advance(Lock lock) {
  if (closed_) return;
  if (pending_ && pending_->memory->granted()) {
    if (const absl::Status status = Admit(); !status.ok()) Settle(status);
  }
  JobProgress progress;
  if (active_) progress = services_.engine.Progress(*active_->job);
  if (!progress.status.ok()) Settle(progress.status);

  if (CloseFinished(progress.tiles_done)) return;
  // An image's chunk on a stripe must not overtake the runs that say where it goes.
  const bool holds_stripes = active_ && active_->upload.awaits_runs() && !streams_[0].input_ended;
  // A failed call goes on reading until its last write ends, because a client that writes
  // everything first would otherwise never come to read it.
  for (Stream& stream : streams_) {
    if (stream.transport == nullptr || stream.reading || stream.input_ended || pending_) continue;
    if (holds_stripes && &stream != &streams_.front()) continue;
    stream.reading = true;
    stream.transport->Read();
  }
  if (active_ && arrays_ != nullptr) StartCopies(progress.tiles_done);
  if (active_) WriteNext(progress, std::move(lock));
}

bool Call::CloseFinished(int64_t tiles_done) {
  const bool handed_out = active_ && tiles_done == active_->job->data().plan().tiles() &&
                          !active_->download.HasPiece(tiles_done);
  // The stripes go first: the summary vouches for all that they have sent.
  for (int i = static_cast<int>(streams_.size()) - 1; i >= 0; --i) {
    Stream& stream = streams_[i];
    const bool finished = settled_ || (i > 0 && handed_out && stream.announced);
    if (stream.transport == nullptr || !finished || stream.writing || copies_ > 0) continue;
    Transport* transport = std::exchange(stream.transport, nullptr);
    closed_ = std::ranges::none_of(streams_, &Stream::transport);
    if (closed_) {
      services_.observer.OnCall(report_);
      on_end_();
    }
    transport->Close({report_.status, report_.request_id, retry_after_});
  }
  return closed_;
}

void Call::StartCopies(int64_t tiles_done) {
  for (const Input input : kInputOrder) {
    const int64_t bytes = active_->job->data().plan().input(input).bytes;
    int64_t& fetched = active_->fetched[static_cast<int>(input)];
    for (; fetched < bytes && copies_ < kMostCopies; fetched += kCopyBytes) {
      PostCopy([this, input, offset = fetched,
                size = std::min(kCopyBytes, bytes - fetched)](Lock& lock) {
        const auto fill = [&](std::span<std::byte> to) { return arrays_->Read(input, offset, to); };
        return Receive(lock, size, [&](Upload& upload) {
          return upload.Put(input, offset / kCopyBytes, size, fill);
        });
      });
    }
  }
  while (copies_ < kMostCopies && active_->download.HasPiece(tiles_done)) {
    PostCopy([this, piece = NextPiece(tiles_done)](Lock& lock) {
      // It keeps the piece's memory.
      const std::shared_ptr<Active> active = active_;
      lock.unlock();
      absl::Status status =
          arrays_->Write(piece.output, piece.offset, active->download.BytesOf(piece));
      lock.lock();
      return status;
    });
  }
}

void Call::PostCopy(std::function<absl::Status(Lock&)> copy) {
  ++copies_;
  services_.executor([call = shared_from_this(), copy = std::move(copy)] {
    Lock lock(call->mutex_);
    if (call->active_) {
      if (const absl::Status status = copy(lock); !status.ok()) call->Settle(status);
    }
    --call->copies_;
    call->Advance(std::move(lock));
  });
}

Download::Piece Call::NextPiece(int64_t tiles_done) {
  const Time now = services_.clock();
  if (!active_->first_chunk) active_->first_chunk = now;
  report_.times.first_result = *active_->first_chunk - active_->accepted;
  report_.times.send = now - *active_->first_chunk;
  return active_->download.NextPiece(tiles_done);
}

std::optional<Response> Call::NextNotice(int stream, const JobProgress& progress) {
  const bool first = !std::exchange(streams_[stream].announced, true);
  if (stream > 0) return first ? std::optional<Response>(Joined{}) : std::nullopt;
  const JobPlan& plan = active_->job->data().plan();
  if (first) {
    return Accepted{.request_id = report_.request_id,
                    .model = report_.model,
                    .model_version = report_.model_version,
                    .extent = plan.extent,
                    .stacks_per_frame = plan.spec.channels / plan.signature.input_channels,
                    .frames = plan.spec.frames,
                    .outputs = plan.outputs,
                    .tiles = plan.tiles(),
                    .controls = ControlsOf(plan.spec),
                    .stripe_key = stripe_chunk_bytes_ > 0 ? stripe_key_ : "",
                    .packed = active_->packed};
  }
  const int64_t done = progress.tiles_done;
  if (plan.tiles() > 1 && done > std::exchange(active_->reported_tiles, done)) {
    return Progress{done, plan.tiles()};
  }
  const bool delivered = done == plan.tiles() && !active_->download.HasPiece(done) &&
                         copies_ == 0 && std::ranges::count_if(streams_, &Stream::transport) == 1;
  if (delivered && streams_[0].input_ended) return Summarize(progress);
  return std::nullopt;
}

void Call::WriteNext(const JobProgress& progress, Lock lock) {
  const auto is_free = [](const Stream& s) { return s.transport != nullptr && !s.writing; };
  const auto has_chunk = [&] {
    return active_ && arrays_ == nullptr && active_->download.HasPiece(progress.tiles_done);
  };
  for (int i = 0; i < std::ssize(streams_); ++i) {
    if (!is_free(streams_[i])) continue;
    std::optional<Response> response = NextNotice(i, progress);
    if (!response && !has_chunk()) continue;
    Transport* transport = streams_[i].transport;
    streams_[i].writing = true;
    Download::Piece piece;
    if (!response) piece = NextPiece(progress.tiles_done);
    streams_[i].writing_bytes = piece.size;
    // Another thread serves the next stream meanwhile.
    if (std::ranges::any_of(streams_ | std::views::drop(i + 1), [&](const Stream& next) {
          return is_free(next) && (!next.announced || has_chunk());
        })) {
      Waker()();
    }
    std::shared_ptr<Active> active = active_;
    lock.unlock();
    if (!response) response = active->download.Copy(piece);
    active.reset();
    return transport->Write(*std::move(response));
  }
}

Summary Call::Summarize(const JobProgress& progress) {
  const std::shared_ptr<Active> active = std::move(active_);
  services_.engine.Remove(*active->job);
  summarized_ = true;
  report_.times.queue = progress.queue;
  report_.times.compute = progress.compute;
  report_.times.total = services_.clock() - active->accepted;
  const NoiseModel noise = active->upload.noise().model;
  const bool in_order = stripe_chunk_bytes_ == 0 && arrays_ == nullptr;
  return {in_order ? active->download.checksums() : std::vector<uint64_t>(),
          report_.model,
          report_.model_version,
          active->download.MeanSigma(),
          active->job->data().plan().estimates_sigma(),
          noise == NoiseModel::kUnspecified ? active->download.ChosenNoiseModel() : noise,
          active->job->data().non_finite_voxels(),
          report_.times};
}

}  // namespace stillvox
