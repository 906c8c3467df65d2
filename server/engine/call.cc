#include "server/engine/call.h"

#include <algorithm>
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

}  // namespace

struct Call::Pending {
  JobPlan plan;
  std::shared_ptr<const Model> model;
  std::unique_ptr<JobMemory::Lease> memory;
};

// `upload` belongs to whoever handles the read in flight and `download` to whoever set `writing_`,
// so that both work without the lock. The rest needs it.
struct Call::Active {
  Active(std::shared_ptr<Job> new_job, Time now)
      : job(std::move(new_job)), upload(job->data()), download(job->data()), accepted(now) {}

  const std::shared_ptr<Job> job;
  Upload upload;
  Download download;
  const Time accepted;
  bool announced = false;
  int64_t reported_tiles = 0;
  std::optional<Time> first_chunk;
};

Call::Call(const CallServices& services, Transport& transport, std::string request_id,
           std::string peer, std::function<void(const Call*)> on_end)
    : services_(services),
      transport_(transport),
      on_end_(std::move(on_end)),
      report_{std::move(request_id), std::move(peer)},
      stall_(services.stall, services.clock()) {}

Call::~Call() = default;

void Call::Start() { Advance(Lock(mutex_)); }

void Call::OnMessage(const std::function<absl::Status(Lock&)>& handle) {
  Lock lock(mutex_);
  if (!settled_) {
    if (const absl::Status status = handle(lock); !status.ok()) Settle(status);
  }
  reading_ = false;
  Advance(std::move(lock));
}

void Call::OnHeader(absl::StatusOr<JobSpec> spec) {
  OnMessage([&](Lock&) -> absl::Status {
    if (active_) return absl::InvalidArgumentError("a second header arrived; a stream is one job");
    ABSL_RETURN_IF_ERROR(spec.status());
    absl::Status status = RequestAdmission(*std::move(spec));
    if (absl::IsResourceExhausted(status)) report_.refusal = Refusal::kTooLarge;
    if (absl::IsUnavailable(status)) report_.refusal = Refusal::kMemory;
    return status;
  });
}

absl::Status Call::RequestAdmission(JobSpec spec) {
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

  JobMemory& memory = services_.memory;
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
      std::make_unique<Pending>(Pending{std::move(plan), std::move(model), std::move(lease)});
  return absl::OkStatus();
}

absl::Status Call::Admit() {
  ABSL_RETURN_IF_ERROR(pending_->memory->Map());
  if (!pending_->memory->granted()) return absl::OkStatus();
  const std::unique_ptr<Pending> pending = std::move(pending_);
  auto job = std::make_shared<Job>(std::move(pending->plan), std::move(pending->memory),
                                   std::move(pending->model), Waker());
  active_ = std::make_shared<Active>(std::move(job), services_.clock());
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

absl::Status Call::CheckOrder(std::string_view message) const {
  if (active_ && !has_trailer_) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("a ", message, " arrived ", active_ ? "after the trailer" : "before the header",
                   "; send the header, then the chunks, then at most one trailer"));
}

void Call::OnChunk(Input input, std::span<const std::span<const std::byte>> pieces) {
  OnMessage([&](Lock& lock) -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckOrder("chunk"));
    const std::shared_ptr<Active> active = active_;
    Upload& upload = active->upload;
    const bool was_complete = upload.complete();
    absl::Status status;
    int64_t bytes = 0;
    lock.unlock();
    for (const std::span<const std::byte> piece : pieces) {
      if (status.ok()) status = upload.Append(input, piece);
      bytes += std::ssize(piece);
    }
    lock.lock();
    if (!status.ok() || settled_) return status;
    stall_.Moved(bytes);
    // All that the client has sent is counted now, so a trickle shows.
    if (!writing_ && !upload.complete() && stall_.Spent()) return StallError();
    if (!was_complete) report_.times.receive = services_.clock() - active->accepted;
    services_.engine.Offer(*active->job, upload.ready_tiles(), upload.noise());
    return absl::OkStatus();
  });
}

void Call::OnTrailer(const Trailer& trailer) {
  OnMessage([&](Lock&) -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckOrder("trailer"));
    has_trailer_ = true;
    return active_->upload.Verify(trailer);
  });
}

void Call::OnBadMessage(const absl::Status& status) {
  OnMessage([&](Lock&) { return status; });
}

void Call::OnEndOfInput() {
  Lock lock(mutex_);
  input_ended_ = true;
  const absl::Status status =
      active_ ? active_->upload.CheckComplete()
              : absl::InvalidArgumentError("the stream ended with no header; send one first");
  if (!status.ok()) Settle(status);
  Advance(std::move(lock));
}

void Call::OnWriteDone() {
  Lock lock(mutex_);
  writing_ = false;
  stall_.Moved(std::exchange(writing_bytes_, 0));
  if (summarized_) Settle(absl::OkStatus());
  Advance(std::move(lock));
}

void Call::Fail(const absl::Status& status) {
  Lock lock(mutex_);
  Settle(status);
  Advance(std::move(lock));
}

void Call::Refuse(Refusal reason, const absl::Status& status) {
  Lock lock(mutex_);
  if (settled_ || active_ || summarized_) return;
  report_.refusal = reason;
  Settle(status);
  Advance(std::move(lock));
}

// A message counts only when it is whole, which on a slow link can take longer than the timeout.
bool Call::MessageIsUnderWay() const {
  if (!active_ && !summarized_) return false;
  const int64_t unseen =
      active_ ? std::min(kMostMessageBytes, active_->job->data().plan().bytes) : kMostMessageBytes;
  if (stall_.Spent(unseen)) return false;
  const Seconds time = std::min(services_.stall.timeout, kMostSilence);
  return (writing_ && transport_.CarriedWithin(time, /*outward=*/true)) ||
         (!input_ended_ && transport_.CarriedWithin(time, /*outward=*/false));
}

absl::Status Call::StallError() const {
  return absl::DeadlineExceededError(
      absl::StrCat("the client stalled while ", writing_ ? "reading" : "sending", ": it fell ",
                   services_.stall.timeout.count(), " s behind a rate of ",
                   services_.stall.min_bytes_per_second, " bytes a second"));
}

void Call::CheckStall() {
  Lock lock(mutex_);
  if (closed_) return;
  // A client may hold back its input until it has the results of what it has sent.
  const bool waits_for_input =
      !input_ended_ && !pending_ && !(active_ && services_.engine.Progress(*active_->job).busy);
  const bool waits = writing_ || waits_for_input;
  stall_.Advance(services_.clock(), waits);
  if (!waits || !stall_.Spent() || MessageIsUnderWay()) return;
  Settle(StallError());
  if (writing_) transport_.Abort();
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

  if (settled_ && !writing_) {
    closed_ = true;
    services_.observer.OnCall(report_);
    on_end_(this);
    transport_.Close({report_.status, report_.request_id, retry_after_});
    return;
  }
  // A failed call goes on reading until its last write ends, because a client that writes
  // everything first would otherwise never come to read it.
  if (!reading_ && !input_ended_ && !pending_) {
    reading_ = true;
    transport_.Read();
  }
  if (active_ && !writing_) WriteNext(progress, std::move(lock));
}

void Call::WriteNext(const JobProgress& progress, Lock lock) {
  std::shared_ptr<Active> active = active_;
  const JobPlan& plan = active->job->data().plan();
  const int64_t done = progress.tiles_done;
  const Time now = services_.clock();
  std::optional<Response> response;
  if (!std::exchange(active->announced, true)) {
    const uint64_t stacks = plan.spec.channels / plan.signature.input_channels;
    response = Accepted{report_.request_id, report_.model, report_.model_version,
                        plan.extent,        stacks,        plan.spec.frames,
                        plan.outputs,       plan.tiles(),  ControlsOf(plan.spec)};
  } else if (plan.tiles() > 1 && done > std::exchange(active->reported_tiles, done)) {
    response = Progress{done, plan.tiles()};
  } else if (active->download.HasChunk(done)) {
    if (!active->first_chunk) active->first_chunk = now;
    report_.times.first_result = *active->first_chunk - active->accepted;
    report_.times.send = now - *active->first_chunk;
  } else if (input_ended_ && done == plan.tiles()) {
    response = Summarize(progress);
  } else {
    return;
  }
  writing_ = true;
  lock.unlock();
  if (!response) {
    OutputChunk chunk = active->download.NextChunk(done);
    lock.lock();
    writing_bytes_ = chunk.size;
    lock.unlock();
    response = std::move(chunk);
  }
  active.reset();
  transport_.Write(*std::move(response));
}

Summary Call::Summarize(const JobProgress& progress) {
  const std::shared_ptr<Active> active = std::move(active_);
  services_.engine.Remove(*active->job);
  summarized_ = true;
  report_.times.queue = progress.queue;
  report_.times.compute = progress.compute;
  report_.times.total = services_.clock() - active->accepted;
  const NoiseModel noise = active->upload.noise().model;
  return {active->download.checksums(),
          report_.model,
          report_.model_version,
          active->download.MeanSigma(),
          active->job->data().plan().estimates_sigma(),
          noise == NoiseModel::kUnspecified ? active->download.ChosenNoiseModel() : noise,
          active->job->data().non_finite_voxels(),
          report_.times};
}

}  // namespace stillvox
