#include "server/rpc/wire.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/io/coded_stream.h"
#include "stillvox/v1/denoise.pb.h"

namespace stillvox {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

// Each table lists the engine's values in the order of the proto's numbers.
constexpr VoxelType kVoxelTypes[] = {VoxelType::kInt16, VoxelType::kUint16, VoxelType::kFloat16,
                                     VoxelType::kFloat32, VoxelType::kComplex64};
constexpr NoiseModel kNoiseModels[] = {NoiseModel::kUnspecified, NoiseModel::kGaussian,
                                       NoiseModel::kRician};
constexpr MaskMode kMaskModes[] = {MaskMode::kNone, MaskMode::kProvided, MaskMode::kAutomatic};
constexpr Priority kPriorities[] = {Priority::kNormal, Priority::kLow, Priority::kNormal,
                                    Priority::kUrgent};
constexpr Input kInputs[] = {Input::kImage, Input::kImage, Input::kSigmaMap, Input::kMask,
                             Input::kGFactor};
constexpr Control kControls[] = {Control::kVolumeSigmas, Control::kCoils, Control::kGFactor,
                                 Control::kSigmaScale, Control::kJointFrames};
constexpr FrameMode kFrameModes[] = {FrameMode::kSeparate, FrameMode::kJoint,
                                     FrameMode::kJointIfSupported};

template <typename T, int kCount>
absl::StatusOr<T> FromNumber(const T (&table)[kCount], int number, const char* field,
                             int first = 0) {
  if (number >= first && number < first + kCount) return table[number - first];
  return absl::InvalidArgumentError(absl::StrCat(field, " is ", number, "; this server knows ",
                                                 first, " to ", first + kCount - 1));
}

template <typename Proto, typename T, int kCount>
Proto ToNumber(const T (&table)[kCount], T value, int first = 0) {
  return static_cast<Proto>(std::ranges::find(table, value) - table + first);
}

absl::StatusOr<JobSpec> ToSpec(const v1::JobHeader& header) {
  const v1::Shape& shape = header.shape();
  const v1::TileOffset& offset = header.tile_offset();
  JobSpec spec{.model = header.model(),
               .model_version = header.model_version(),
               .x = shape.x(),
               .y = shape.y(),
               .z = shape.z(),
               .channels = shape.channels(),
               .frames = shape.frames(),
               .spacing = {header.spacing().x(), header.spacing().y(), header.spacing().z()},
               .strength = header.has_strength() ? header.strength() : 1,
               .intensity_scale = header.intensity_scale(),
               .raw = header.raw(),
               .tile_offset = {offset.x(), offset.y(), offset.z()},
               .request_id = header.request_id(),
               .coils = header.coils(),
               .sigma_scale = header.has_sigma_scale() ? header.sigma_scale() : 1};
  if (header.has_sigma()) spec.sigma = header.sigma();
  if (header.has_volume_sigmas()) {
    const auto& values = header.volume_sigmas().values();
    spec.volume_sigmas.emplace(values.begin(), values.end());
  }
  const auto mode_of = [](const auto& map) {
    return map.per_volume() ? MapMode::kPerVolume : MapMode::kShared;
  };
  if (header.has_sigma_map()) spec.sigma_map = mode_of(header.sigma_map());
  if (header.has_g_factor()) spec.g_factor = mode_of(header.g_factor());
  ABSL_ASSIGN_OR_RETURN(spec.voxel_type,
                        FromNumber(kVoxelTypes, header.voxel_type(), "voxel_type", 1));
  ABSL_ASSIGN_OR_RETURN(spec.noise_model,
                        FromNumber(kNoiseModels, header.noise_model(), "noise_model"));
  ABSL_ASSIGN_OR_RETURN(spec.mask_mode, FromNumber(kMaskModes, header.mask_mode(), "mask_mode"));
  ABSL_ASSIGN_OR_RETURN(spec.frame_mode,
                        FromNumber(kFrameModes, header.frame_mode(), "frame_mode"));
  ABSL_ASSIGN_OR_RETURN(spec.priority, FromNumber(kPriorities, header.priority(), "priority"));
  for (const v1::OutputRequest& wanted : header.outputs()) {
    OutputSpec& output = spec.outputs.emplace_back(wanted.name());
    if (wanted.voxel_type() == v1::VOXEL_TYPE_UNSPECIFIED) continue;
    ABSL_ASSIGN_OR_RETURN(output.type,
                          FromNumber(kVoxelTypes, wanted.voxel_type(), "outputs.voxel_type", 1));
  }
  return spec;
}

Trailer ToTrailer(const v1::JobTrailer& from) {
  const auto given = [](bool has, uint64_t value) {
    return has ? std::optional(value) : std::nullopt;
  };
  return {given(from.has_image_checksum(), from.image_checksum()),
          given(from.has_sigma_map_checksum(), from.sigma_map_checksum()),
          given(from.has_mask_checksum(), from.mask_checksum()),
          given(from.has_g_factor_checksum(), from.g_factor_checksum())};
}

void DeliverChunk(int input_number, std::span<const Bytes> data, Call& call) {
  const absl::StatusOr<Input> input = FromNumber(kInputs, input_number, "chunk.input");
  input.ok() ? call.OnChunk(*input, data) : call.OnBadMessage(input.status());
}

void DeliverStripeChunk(const StripeChunk& chunk, Call& call, int stream) {
  const absl::StatusOr<Input> input =
      FromNumber(kInputs, static_cast<int>(chunk.array), "stripe_chunk.array");
  input.ok() ? call.OnStripeChunk(*input, chunk, stream)
             : call.OnBadMessage(input.status(), stream);
}

StripeChunk ToStripeChunk(const v1::StripeChunk& from) {
  return {from.array(), from.index(), from.checksum(), {std::as_bytes(std::span(from.data()))}};
}

absl::Status AddFiles(const v1::SharedArrays& arrays, std::vector<Descriptor> descriptors,
                      SharedFiles& files) {
  const int count = arrays.inputs_size() + arrays.output_offsets_size();
  if (std::ssize(descriptors) != count) {
    return absl::InvalidArgumentError(absl::StrCat("shared_arrays has ", count, " entries, but ",
                                                   descriptors.size(),
                                                   " descriptors came with it"));
  }
  auto next = std::make_move_iterator(descriptors.begin());
  for (const v1::SharedInput& entry : arrays.inputs()) {
    ABSL_ASSIGN_OR_RETURN(const Input input,
                          FromNumber(kInputs, entry.input(), "shared_arrays.inputs.input"));
    ABSL_RETURN_IF_ERROR(files.AddInput(input, *next++, entry.offset()));
  }
  for (const uint64_t offset : arrays.output_offsets()) files.AddOutput(*next++, offset);
  return absl::OkStatus();
}

absl::Status NotA(std::string_view type, size_t size) {
  return absl::InvalidArgumentError(
      absl::StrCat("a message of ", size, " bytes is not a stillvox.v1.", type));
}

size_t SizeOf(std::span<const Bytes> pieces) {
  size_t size = 0;
  for (const Bytes piece : pieces) size += piece.size();
  return size;
}

constexpr uint32_t VarintTag(int field) { return field << 3; }
constexpr uint32_t LengthTag(int field) { return field << 3 | 2; }

std::string Join(std::span<const Bytes> pieces, size_t most) {
  std::string joined;
  for (const Bytes piece : pieces) {
    joined.append(reinterpret_cast<const char*>(piece.data()),
                  std::min(piece.size(), most - joined.size()));
  }
  return joined;
}

// Delivers the message if it is a chunk as Protobuf libraries write one, and nothing else.
bool DeliverPlainChunk(std::span<const Bytes> pieces, size_t size, Call& call) {
  constexpr size_t kLongestHead = 24;
  const std::string head = Join(pieces, kLongestHead);
  CodedInputStream in(reinterpret_cast<const uint8_t*>(head.data()), head.size());
  const auto runs_to_end = [&](int field) {
    uint64_t length = 0;
    return in.ExpectTag(LengthTag(field)) && in.ReadVarint64(&length) &&
           length == size - in.CurrentPosition();
  };
  uint32_t input = 0;
  if (!runs_to_end(v1::DenoiseRequest::kChunkFieldNumber) ||
      (in.ExpectTag(VarintTag(v1::InputChunk::kInputFieldNumber)) && !in.ReadVarint32(&input)) ||
      !runs_to_end(v1::InputChunk::kDataFieldNumber)) {
    return false;
  }
  std::vector<Bytes> data;
  size_t skip = in.CurrentPosition();
  for (const Bytes piece : pieces) {
    if (piece.size() > skip) data.push_back(piece.subspan(skip));
    skip -= std::min(skip, piece.size());
  }
  DeliverChunk(static_cast<int>(input), data, call);
  return true;
}

std::string Encode(const OutputChunk& chunk) {
  if (chunk.stamp) {
    return EncodeStripeChunkHead(chunk.output, chunk.stamp->index, chunk.stamp->checksum,
                                 chunk.size);
  }
  v1::OutputChunk fields;
  fields.set_output(chunk.output);
  const auto length_prefix = [](int field, size_t length) {
    uint8_t bytes[16];
    uint8_t* end = CodedOutputStream::WriteVarint64ToArray(
        length, CodedOutputStream::WriteTagToArray(LengthTag(field), bytes));
    return std::string(bytes, end);
  };
  const std::string inner =
      fields.SerializeAsString() + length_prefix(v1::OutputChunk::kDataFieldNumber, chunk.size);
  return length_prefix(v1::DenoiseResponse::kChunkFieldNumber, inner.size() + chunk.size) + inner;
}

std::string Encode(const Accepted& from) {
  v1::DenoiseResponse response;
  v1::JobAccepted& to = *response.mutable_accepted();
  to.set_request_id(from.request_id);
  to.set_model(from.model);
  to.set_model_version(from.model_version);
  to.set_tiles(from.tiles);
  to.set_stripe_key(from.stripe_key);
  to.set_packed(from.packed);
  for (const Control control : from.controls) {
    to.add_controls(ToNumber<v1::Control>(kControls, control, 1));
  }
  for (const Output& output : from.outputs) {
    v1::OutputInfo& info = *to.add_outputs();
    info.set_name(output.name);
    info.set_voxel_type(ToNumber<v1::VoxelType>(kVoxelTypes, output.type, 1));
    v1::Shape& shape = *info.mutable_shape();
    shape.set_x(from.extent.x);
    shape.set_y(from.extent.y);
    shape.set_z(from.extent.z);
    shape.set_channels(from.stacks_per_frame * output.channels);
    shape.set_frames(from.frames);
  }
  return response.SerializeAsString();
}

std::string Encode(const Joined& /*from*/) {
  v1::StripeResponse response;
  response.mutable_joined();
  return response.SerializeAsString();
}

std::string Encode(const Progress& from) {
  v1::DenoiseResponse response;
  response.mutable_progress()->set_tiles_done(from.tiles_done);
  response.mutable_progress()->set_tiles(from.tiles);
  return response.SerializeAsString();
}

std::string Encode(const Summary& from) {
  v1::DenoiseResponse response;
  v1::JobSummary& to = *response.mutable_summary();
  to.mutable_checksums()->Add(from.checksums.begin(), from.checksums.end());
  to.set_model(from.model);
  to.set_model_version(from.model_version);
  to.set_sigma(from.sigma);
  to.set_sigma_estimated(from.sigma_estimated);
  to.set_noise_model(ToNumber<v1::NoiseModel>(kNoiseModels, from.noise_model));
  to.set_non_finite_voxels(from.non_finite_voxels);
  v1::StageTimes& times = *to.mutable_times();
  times.set_receive_seconds(from.times.receive.count());
  times.set_queue_seconds(from.times.queue.count());
  times.set_compute_seconds(from.times.compute.count());
  times.set_send_seconds(from.times.send.count());
  times.set_total_seconds(from.times.total.count());
  return response.SerializeAsString();
}

}  // namespace

void DeliverRequest(std::span<const Bytes> pieces, Call& call) {
  const size_t size = SizeOf(pieces);
  if (DeliverPlainChunk(pieces, size, call)) return;
  if (const auto chunk = DecodeStripeChunk(pieces)) return DeliverStripeChunk(*chunk, call, 0);

  v1::DenoiseRequest request;
  if (!request.ParseFromString(Join(pieces, size))) {
    call.OnBadMessage(NotA("DenoiseRequest", size));
  } else if (request.has_header()) {
    const v1::JobHeader& header = request.header();
    call.OnHeader(ToSpec(header), header.stripe_chunk_bytes(), header.mask_runs());
  } else if (request.has_stripe_chunk()) {
    DeliverStripeChunk(ToStripeChunk(request.stripe_chunk()), call, 0);
  } else if (request.has_shared_arrays()) {
    call.OnBadMessage(absl::InvalidArgumentError(
        "shared_arrays arrived through gRPC; send it to the server's --shared-memory socket"));
  } else if (request.has_chunk()) {
    const Bytes data = std::as_bytes(std::span(request.chunk().data()));
    DeliverChunk(request.chunk().input(), {&data, 1}, call);
  } else if (request.has_trailer()) {
    call.OnTrailer(ToTrailer(request.trailer()));
  } else {
    call.OnBadMessage(
        absl::InvalidArgumentError("a message has no payload; set header, chunk or trailer"));
  }
}

void DeliverStripeRequest(std::span<const Bytes> pieces, Call& call, int stream) {
  if (const auto chunk = DecodeStripeChunk(pieces)) return DeliverStripeChunk(*chunk, call, stream);
  const size_t size = SizeOf(pieces);
  v1::StripeRequest request;
  if (!request.ParseFromString(Join(pieces, size)) || !request.has_stripe_chunk()) {
    return call.OnBadMessage(NotA("StripeRequest with a stripe_chunk", size), stream);
  }
  DeliverStripeChunk(ToStripeChunk(request.stripe_chunk()), call, stream);
}

void DeliverSocketRequest(Frame frame, Call& call, SharedFiles& files) {
  v1::DenoiseRequest request;
  if (frame.is_control || !request.ParseFromString(frame.bytes)) {
    call.OnBadMessage(NotA("DenoiseRequest", frame.bytes.size()));
  } else if (request.has_header()) {
    call.OnHeader(ToSpec(request.header()));
  } else if (request.has_shared_arrays()) {
    const absl::Status added =
        AddFiles(request.shared_arrays(), std::move(frame.descriptors), files);
    added.ok() ? call.OnArrays(files) : call.OnBadMessage(added);
  } else {
    call.OnBadMessage(absl::InvalidArgumentError(
        "the shared-memory socket takes a header and then shared_arrays, and nothing else"));
  }
}

std::string EncodeResponse(const Response& response) {
  return std::visit([](const auto& message) { return Encode(message); }, response);
}

std::string EncodeModelList(const ModelStore& models) {
  const ModelStore::ModelPtr default_model = models.Find("", 0).value_or(nullptr);
  v1::ListModelsResponse response;
  for (const ModelStore::ModelPtr& model : models.List()) {
    v1::ModelInfo& to = *response.add_models();
    to.set_name(model->info().name);
    to.set_version(model->info().version);
    to.set_description(model->info().description);
    to.set_is_default(model == default_model);
    const Signature& signature = model->info().signature;
    to.set_input_channels(signature.input_channels);
    for (const Output& output : OutputsOf(signature)) to.add_outputs(output.name);
    to.set_estimates_sigma(signature.sigma != SigmaUse::kGiven);
    to.set_supports_coils(signature.supports_coils);
    to.set_supports_g_factor(signature.supports_g_factor);
    to.set_supports_sigma_scale(signature.supports_sigma_scale);
    to.set_supports_joint_frames(signature.supports_joint_frames);
  }
  return response.SerializeAsString();
}

}  // namespace stillvox
