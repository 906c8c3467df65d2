#include "client/library/protocol.h"

#include <google/protobuf/wrappers.pb.h>

#include <algorithm>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "client/library/packed_job.h"
#include "client/library/transfer.h"
#include "stillvox/v1/denoise.pb.h"

namespace stillvox::client {
namespace {

// A smaller image has crossed one connection by the time that others have joined.
constexpr size_t kLeastStripedBytes = size_t{8} << 20;

static_assert(static_cast<int>(VoxelType::kComplex64) == v1::VOXEL_TYPE_COMPLEX64 &&
              static_cast<int>(NoiseModel::kRician) == v1::NOISE_MODEL_RICIAN &&
              static_cast<int>(Priority::kUrgent) == v1::PRIORITY_URGENT &&
              static_cast<int>(FrameMode::kJointIfSupported) == v1::FRAME_MODE_JOINT_IF_SUPPORTED);

absl::Status Parse(IncomingMessage pieces, google::protobuf::MessageLite& message) {
  if (message.ParseFromString(absl::StrJoin(pieces, ""))) return absl::OkStatus();
  return Broken("a message is not a ", message.GetTypeName());
}

template <typename Message, typename Value>
void SetXyz(Message& message, Value x, Value y, Value z) {
  message.set_x(x);
  message.set_y(y);
  message.set_z(z);
}

std::string EncodeHeader(const Job& job, bool striped, const PackedJob* packed) {
  v1::DenoiseRequest request;
  v1::JobHeader& header = *request.mutable_header();
  header.set_model(job.model);
  header.set_model_version(job.model_version);
  const Shape& shape = job.image.shape;
  SetXyz(*header.mutable_shape(), shape.x, shape.y, shape.z);
  header.mutable_shape()->set_channels(shape.channels);
  header.mutable_shape()->set_frames(shape.frames);
  header.set_voxel_type(static_cast<v1::VoxelType>(job.image.type));
  SetXyz(*header.mutable_spacing(), job.spacing[0], job.spacing[1], job.spacing[2]);
  if (job.sigma) header.set_sigma(*job.sigma);
  const size_t volume = shape.x * shape.y * shape.z;
  if (!job.sigma_map.empty()) {
    header.mutable_sigma_map()->set_per_volume(job.sigma_map.size() != volume);
  }
  for (const double sigma : job.volume_sigmas) header.mutable_volume_sigmas()->add_values(sigma);
  if (!job.g_factor.empty()) {
    header.mutable_g_factor()->set_per_volume(job.g_factor.size() != volume);
  }
  if (job.sigma_scale != 1) header.set_sigma_scale(job.sigma_scale);
  header.set_coils(job.coils);
  header.set_frame_mode(static_cast<v1::FrameMode>(job.frame_mode));
  header.set_noise_model(static_cast<v1::NoiseModel>(job.noise_model));
  if (!job.mask.empty()) header.set_mask_mode(v1::MASK_MODE_PROVIDED);
  if (job.automatic_mask) header.set_mask_mode(v1::MASK_MODE_AUTOMATIC);
  header.set_strength(job.strength);
  header.set_priority(static_cast<v1::Priority>(job.priority));
  for (const OutputRequest& output : job.outputs) {
    v1::OutputRequest& added = *header.add_outputs();
    added.set_name(output.name);
    if (output.type) added.set_voxel_type(static_cast<v1::VoxelType>(*output.type));
  }
  header.set_intensity_scale(job.intensity_scale);
  header.set_raw(job.raw);
  SetXyz(*header.mutable_tile_offset(), job.tile_offset[0], job.tile_offset[1], job.tile_offset[2]);
  header.set_request_id(job.request_id);
  if (striped) header.set_stripe_chunk_bytes(kChunkBytes);
  if (packed != nullptr) header.set_mask_runs(static_cast<uint32_t>(packed->runs().size()));
  return request.SerializeAsString();
}

// A server drops the fields that it does not know, and would return another job's result.
absl::Status CheckConfirmed(const Job& job, const v1::JobAccepted& accepted) {
  const std::tuple<bool, v1::Control, const char*> controls[] = {
      {!job.volume_sigmas.empty(), v1::CONTROL_VOLUME_SIGMAS, "one sigma for each volume"},
      {job.coils != 0, v1::CONTROL_COILS, "coils"},
      {!job.g_factor.empty(), v1::CONTROL_G_FACTOR, "a g-factor"},
      {job.sigma_scale != 1, v1::CONTROL_SIGMA_SCALE, "a sigma scale"},
      {job.frame_mode == FrameMode::kJoint, v1::CONTROL_JOINT_FRAMES, "joint frames"}};
  for (const auto& [set, control, name] : controls) {
    if (set && std::ranges::count(accepted.controls(), control) == 0) {
      return absl::UnimplementedError(absl::StrCat("this server is too old for ", name,
                                                   " and would ignore it; upgrade the server"));
    }
  }
  return absl::OkStatus();
}

// The image goes last, so that the server can start on its first slices.
std::vector<JobArrays::Input> InputsOf(const Job& job, const PackedJob* packed) {
  const auto mask = packed != nullptr ? std::as_bytes(packed->runs()) : std::as_bytes(job.mask);
  std::vector<JobArrays::Input> inputs = {{v1::INPUT_MASK, mask},
                                          {v1::INPUT_SIGMA_MAP, std::as_bytes(job.sigma_map)},
                                          {v1::INPUT_G_FACTOR, std::as_bytes(job.g_factor)},
                                          {v1::INPUT_IMAGE, job.image.bytes}};
  std::erase_if(inputs, [](const JobArrays::Input& input) { return input.bytes.empty(); });
  return inputs;
}

class DenoiseConversation : public Conversation {
 public:
  DenoiseConversation(const Endpoint& endpoint, const CallContext& context, const Job& job,
                      int stripes, const std::function<void(Progress)>& on_progress,
                      BufferPool& pool, Result& result)
      : endpoint_(endpoint),
        context_{context.deadline, stop_.get_token(), context.token},
        on_stop_(context.stop, [this] { stop_.request_stop(); }),
        job_(job),
        striped_(stripes > 1 && !endpoint.shares_memory() &&
                 job.image.bytes.size() >= kLeastStripedBytes),
        stripes_(stripes),
        on_progress_(on_progress),
        pool_(pool),
        result_(result),
        packed_(striped_ ? PackedJob::For(job) : nullptr) {}

  Attempt Run() {
    Attempt attempt = endpoint_.Converse("/stillvox.v1.DenoiseService/Denoise", context_, *this);
    attempt.accepted = accepted_;
    if (attempt.status.ok() && !checksums_) {
      attempt.status = absl::DataLossError("the stream ended before the job's summary");
    }
    if (transfer_ != nullptr) {
      attempt.status = transfer_->Finish(attempt.status, checksums_.value_or(Checksums()));
    }
    if (attempt.status.ok()) {
      result_.connections = transfer_->connections();
      if (packed_ != nullptr) result_.non_finite_voxels += packed_->non_finite_voxels();
      progress_.tiles_done = progress_.tiles = std::max<uint64_t>(progress_.tiles, 1);
      Report();
    }
    if (accepted_) attempt.status = About("request " + result_.request_id, attempt.status);
    return attempt;
  }

 private:
  using Checksums = std::vector<uint64_t>;

  std::optional<OutgoingMessage> Next() override {
    if (!std::exchange(header_sent_, true))
      return OutgoingMessage{EncodeHeader(job_, striped_, packed_.get())};
    // Waiting costs one round trip, and makes a refusal cost no upload.
    if (transfer_ == nullptr) return std::nullopt;
    Report();
    return transfer_->Next();
  }

  absl::Status Receive(IncomingMessage message) override {
    bool taken = false;
    if (transfer_ != nullptr) {
      ABSL_ASSIGN_OR_RETURN(taken, transfer_->TakeChunk(message));
    }
    v1::DenoiseResponse response;
    if (!taken) {
      ABSL_RETURN_IF_ERROR(Parse(message, response));
    }
    if (response.has_accepted()) return OnAccepted(response.accepted());
    const bool is_chunk = response.has_chunk() || response.has_stripe_chunk();
    if (transfer_ == nullptr) {
      if (!is_chunk && !response.has_summary()) return absl::OkStatus();
      return Broken("it sent a ", is_chunk ? "chunk" : "summary", " before it accepted the job");
    }
    if (is_chunk) {
      ABSL_RETURN_IF_ERROR(transfer_->OnChunk(response));
    }
    if (response.has_summary()) OnSummary(response.summary());
    if (response.has_progress()) {
      progress_.tiles = response.progress().tiles();
      progress_.tiles_done = response.progress().tiles_done();
    }
    if (taken || is_chunk || response.has_progress()) Report();
    return absl::OkStatus();
  }

  void Report() {
    transfer_->Report([this](uint64_t sent, uint64_t received) {
      progress_.bytes_sent = sent;
      progress_.bytes_received = received;
      on_progress_(progress_);
    });
  }

  absl::Status OnAccepted(const v1::JobAccepted& accepted) {
    if (std::exchange(accepted_, true)) return Broken("it accepted the job twice");
    const size_t expected = std::max<size_t>(job_.outputs.size(), 1);
    if (static_cast<size_t>(accepted.outputs_size()) != expected) {
      return Broken("it announced ", accepted.outputs_size(), " outputs instead of ", expected);
    }
    result_.request_id = accepted.request_id();
    ABSL_RETURN_IF_ERROR(CheckConfirmed(job_, accepted));
    result_.joint_frames = std::ranges::count(accepted.controls(), v1::CONTROL_JOINT_FRAMES) > 0;
    progress_.tiles = accepted.tiles();
    if (!accepted.packed()) {
      packed_.reset();
    } else if (packed_ == nullptr || accepted.stripe_key().empty()) {
      return Broken("it packed a job that did not ask for that, or has no stripes");
    }
    JobArrays arrays{InputsOf(job_, packed_.get())};
    for (const JobArrays::Input& input : arrays.inputs) {
      const bool shrinks = packed_ != nullptr && input.kind == v1::INPUT_IMAGE;
      progress_.bytes_to_send += shrinks ? packed_->image_bytes() : input.bytes.size();
    }
    for (const v1::OutputInfo& info : accepted.outputs()) {
      ABSL_RETURN_IF_ERROR(AddOutput(info, arrays));
    }
    if (endpoint_.shares_memory()) {
      ABSL_ASSIGN_OR_RETURN(transfer_, NewSharedTransfer(arrays, pool_));
    } else if (striped_ && !accepted.stripe_key().empty()) {
      // gRPC aborts on metadata that is not printable.
      if (!std::ranges::all_of(accepted.stripe_key(), absl::ascii_isgraph)) {
        return Broken("its stripe_key is not printable");
      }
      CallContext context = context_;
      context.stripe_key = accepted.stripe_key();
      transfer_ = NewStripedTransfer(std::move(arrays), endpoint_, context, stop_, stripes_ - 1,
                                     packed_.get());
    } else {
      transfer_ = NewStreamTransfer(std::move(arrays));
    }
    return absl::OkStatus();
  }

  absl::Status AddOutput(const v1::OutputInfo& info, JobArrays& arrays) {
    Output output;
    output.name = info.name();
    const v1::Shape& shape = info.shape();
    output.shape = {shape.x(), shape.y(), shape.z(), shape.channels(), shape.frames()};
    output.type = static_cast<VoxelType>(info.voxel_type());
    const absl::StatusOr<size_t> size = ByteCount(output.shape, output.type);
    if (!size.ok()) return Broken(size.status().message());
    if (packed_ != nullptr && !packed_->CanMake(output)) {
      return Broken("it announced '", output.name, "' as ", ToString(output.shape), " of ",
                    NameOf(output.type), ", which cannot be packed");
    }

    std::span<std::byte> memory;
    if (!job_.outputs.empty()) {
      const OutputRequest& request = job_.outputs[arrays.outputs.size()];
      if (request.name != output.name || request.type.value_or(output.type) != output.type) {
        return Broken("it announced '", output.name, "' as ", NameOf(output.type), " for '",
                      request.name, "'");
      }
      memory = request.destination;
    }
    if (memory.empty()) {
      ABSL_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> storage, pool_.Take(*size));
      memory = {storage.get(), *size};
      output.storage = std::move(storage);
    } else if (memory.size() < *size) {
      return Invalid("the destination of '", output.name, "' has ", memory.size(), " bytes, but ",
                     ToString(output.shape), " of ", NameOf(output.type), " takes ", *size);
    }
    output.bytes = memory.first(*size);
    arrays.outputs.push_back(
        {output.name, memory.first(*size), output.storage != nullptr, output.type});
    progress_.bytes_to_receive += packed_ != nullptr ? packed_->PackedBytes(output.type) : *size;
    result_.outputs.push_back(std::move(output));
    return absl::OkStatus();
  }

  void OnSummary(const v1::JobSummary& summary) {
    checksums_.emplace(summary.checksums().begin(), summary.checksums().end());
    result_.model = summary.model();
    result_.model_version = summary.model_version();
    result_.sigma = summary.sigma();
    result_.sigma_estimated = summary.sigma_estimated();
    result_.noise_model = static_cast<NoiseModel>(summary.noise_model());
    result_.non_finite_voxels = summary.non_finite_voxels();
    const v1::StageTimes& times = summary.times();
    result_.times = {absl::Seconds(times.receive_seconds()), absl::Seconds(times.queue_seconds()),
                     absl::Seconds(times.compute_seconds()), absl::Seconds(times.send_seconds()),
                     absl::Seconds(times.total_seconds())};
  }

  const Endpoint& endpoint_;
  // Ends all of the attempt's streams.
  std::stop_source stop_;
  const CallContext context_;
  const std::stop_callback<std::function<void()>> on_stop_;
  const Job& job_;
  const bool striped_;
  const int stripes_;
  const std::function<void(Progress)>& on_progress_;
  BufferPool& pool_;
  Result& result_;
  Progress progress_;
  bool header_sent_ = false;
  bool accepted_ = false;
  // From the summary.
  std::optional<Checksums> checksums_;
  // Null once the server has declined. The transfer uses it.
  std::unique_ptr<PackedJob> packed_;
  std::unique_ptr<Transfer> transfer_;
};

class UnaryConversation : public Conversation {
 public:
  UnaryConversation(std::string request, google::protobuf::MessageLite& response)
      : request_(std::move(request)), response_(response) {}

  std::optional<OutgoingMessage> Next() override {
    return OutgoingMessage{.head = request_, .last = true};
  }
  absl::Status Receive(IncomingMessage message) override { return Parse(message, response_); }

 private:
  std::string request_;
  google::protobuf::MessageLite& response_;
};

}  // namespace

Attempt TryDenoise(const Endpoint& endpoint, const CallContext& context, const Job& job,
                   int stripes, const std::function<void(Progress)>& on_progress, BufferPool& pool,
                   Result& result) {
  result = {.address = endpoint.address()};
  return DenoiseConversation(endpoint, context, job, stripes, on_progress, pool, result).Run();
}

Attempt TryListModels(const Endpoint& endpoint, const CallContext& context,
                      std::vector<ModelInfo>& models) {
  v1::ListModelsResponse response;
  UnaryConversation conversation("", response);
  Attempt attempt =
      endpoint.Converse("/stillvox.v1.DenoiseService/ListModels", context, conversation);
  models.clear();
  for (const v1::ModelInfo& model : response.models()) {
    models.push_back({model.name(),
                      model.version(),
                      model.description(),
                      model.is_default(),
                      model.input_channels(),
                      {model.outputs().begin(), model.outputs().end()},
                      model.estimates_sigma(),
                      model.supports_coils(),
                      model.supports_g_factor(),
                      model.supports_sigma_scale(),
                      model.supports_joint_frames()});
  }
  return attempt;
}

absl::Status TryCheckHealth(const Endpoint& endpoint, const CallContext& context) {
  // These have the encoding of grpc.health.v1's messages. Linking those would clash with any
  // program that has its own copy.
  google::protobuf::StringValue service;
  service.set_value("stillvox.v1.DenoiseService");
  google::protobuf::Int32Value state;
  constexpr int kServing = 1;
  UnaryConversation conversation(service.SerializeAsString(), state);
  ABSL_RETURN_IF_ERROR(
      endpoint.Converse("/grpc.health.v1.Health/Check", context, conversation).status);
  if (state.value() == kServing) return absl::OkStatus();
  return absl::UnavailableError("the server is not ready: it is starting or draining");
}

}  // namespace stillvox::client
