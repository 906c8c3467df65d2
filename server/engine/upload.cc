#include "server/engine/upload.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/volume/intensity_scale.h"

namespace stillvox {
namespace {

constexpr std::string_view kInputNames[kInputCount] = {"image", "sigma map", "mask", "g-factor"};
constexpr std::string_view kAnnouncedBy[kInputCount] = {"shape", "sigma_map", "mask_mode",
                                                        "g_factor"};

int64_t BytesPerVoxel(const JobPlan& plan, int input) {
  const int64_t sizes[kInputCount] = {VoxelBytes(plan.spec.voxel_type), sizeof(float), 1,
                                      sizeof(float)};
  return sizes[input];
}

}  // namespace

std::string_view NameOf(Input input) { return kInputNames[static_cast<int>(input)]; }

Upload::Upload(JobData& data, int64_t chunk_bytes, std::span<MaskRun> runs)
    : data_(data), chunk_bytes_(chunk_bytes), runs_(runs) {
  const JobPlan& plan = data.plan();
  if (!runs.empty()) packing_.emplace(runs, plan.extent.voxels());
  for (int i = 0; i < kInputCount; ++i) {
    arrived_[i].resize((BytesOf(static_cast<Input>(i)) + chunk_bytes - 1) / chunk_bytes);
    claimed_[i] = std::vector<std::atomic<bool>>(arrived_[i].size());
  }
  if (plan.spec.mask_mode != MaskMode::kAutomatic) return;
  foreground_.emplace(plan.spec.voxel_type,
                      data.array<const std::byte>(plan.input(Input::kImage)).data(), plan.extent,
                      data.array<std::byte>(plan.foreground_scratch));
}

int64_t Upload::BytesOf(Input input) const {
  const JobPlan& plan = data_.plan();
  if (packing_ && input == Input::kMask) return static_cast<int64_t>(runs_.size_bytes());
  if (!has_runs_ || input != Input::kImage) return plan.input(input).bytes;
  return plan.volumes * runs_.back().total * VoxelBytes(plan.spec.voxel_type);
}

absl::Status Upload::CheckAnnounced(Input input) const {
  if (data_.plan().input(input).bytes > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("a chunk holds a ", NameOf(input),
                                                 ", but the header announces none; set ",
                                                 kAnnouncedBy[static_cast<int>(input)]));
}

absl::Status Upload::Append(Input input, std::span<const std::byte> bytes) {
  ABSL_RETURN_IF_ERROR(CheckAnnounced(input));
  const int i = static_cast<int>(input);
  const std::span<std::byte> array = data_.array<std::byte>(data_.plan().input(input));
  const int64_t first = received_[i];
  const int64_t end = first + std::ssize(bytes);
  if (end > std::ssize(array)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the ", kInputNames[i], " is too long: at least ", end,
                     " bytes, where the header's shape and voxel_type give ", array.size()));
  }
  std::ranges::copy(bytes, array.begin() + first);
  checksums_[i].Add(bytes);
  ABSL_RETURN_IF_ERROR(Inspect(input, first, end));
  Extend(input, end);
  return absl::OkStatus();
}

absl::Status Upload::Claim(Input input, uint64_t index, int64_t size) {
  ABSL_RETURN_IF_ERROR(CheckAnnounced(input));
  std::vector<std::atomic<bool>>& claimed = claimed_[static_cast<int>(input)];
  const auto invalid = [&](const auto&... words) {
    return absl::InvalidArgumentError(
        absl::StrCat("chunk ", index, " of the ", NameOf(input), words...));
  };
  if (input == Input::kImage && awaits_runs()) {
    return invalid(" arrived before the whole mask; send that first, on the Denoise stream");
  }
  const int64_t bytes = BytesOf(input);
  const uint64_t last = (bytes - 1) / chunk_bytes_;
  if (index > last) return invalid(" is past its end; the last is ", last);
  const int64_t rest = bytes - static_cast<int64_t>(index) * chunk_bytes_;
  if (const int64_t expected = std::min(rest, chunk_bytes_); size != expected) {
    return invalid(" has ", size, " bytes; it must have ", expected);
  }
  return claimed[index].exchange(true) ? invalid(" arrived twice") : absl::OkStatus();
}

std::span<std::byte> Upload::PlaceOf(Input input, int64_t first_byte, int64_t size) const {
  std::span<std::byte> array = data_.array<std::byte>(data_.plan().input(input));
  if (packing_ && input == Input::kImage) {
    const int64_t voxel_bytes = VoxelBytes(data_.plan().spec.voxel_type);
    return packing_->Landing(array, voxel_bytes, first_byte / voxel_bytes, size / voxel_bytes);
  }
  if (packing_ && input == Input::kMask) array = std::as_writable_bytes(runs_);
  return array.subspan(first_byte, size);
}

absl::Status Upload::Put(Input input, uint64_t index, int64_t size,
                         absl::FunctionRef<absl::Status(std::span<std::byte>)> fill) {
  ABSL_RETURN_IF_ERROR(Claim(input, index, size));
  const int i = static_cast<int>(input);
  const int64_t first = static_cast<int64_t>(index) * chunk_bytes_;
  const std::span<std::byte> place = PlaceOf(input, first, size);
  ABSL_RETURN_IF_ERROR(fill(place));
  if (packing_ && input == Input::kImage) {
    Unpack(first, place);
  } else {
    ABSL_RETURN_IF_ERROR(Inspect(input, first, first + size));
  }

  const std::lock_guard lock(mutex_);
  std::vector<bool>& arrived = arrived_[i];
  arrived[index] = true;
  if (first != received_[i]) return absl::OkStatus();
  const auto missing = std::find(arrived.begin() + index, arrived.end(), false);
  if (packing_ && input == Input::kMask && missing == arrived.end()) {
    ABSL_RETURN_IF_ERROR(packing_->Check());
    has_runs_ = true;
  }
  Extend(input, std::min((missing - arrived.begin()) * chunk_bytes_, BytesOf(input)));
  return absl::OkStatus();
}

void Upload::Unpack(int64_t first_byte, std::span<const std::byte> chunk) {
  const JobPlan& plan = data_.plan();
  const int64_t voxel_bytes = VoxelBytes(plan.spec.voxel_type);
  const int64_t first = first_byte / voxel_bytes;
  const int64_t count = std::ssize(chunk) / voxel_bytes;
  SurveyImage(chunk.data(), count);
  // The block still holds an earlier job's voxels, which must not reach a device with this one's.
  const std::span<std::byte> image = data_.array<std::byte>(plan.input(Input::kImage));
  packing_->Unpack(image, voxel_bytes, first, count, [&](int64_t voxel, int64_t length) {
    std::memset(&image[voxel * voxel_bytes], 0, length * voxel_bytes);
  });

  const int64_t in_first_volume = std::min(count, runs_.back().total - first);
  if (in_first_volume <= 0) return;
  uint8_t* mask = data_.array<uint8_t>(plan.mask).data();
  const auto set_to = [mask](int value) {
    return [=](int64_t voxel, int64_t length) { std::memset(mask + voxel, value, length); };
  };
  packing_->Walk(first, in_first_volume, set_to(1), set_to(0));
}

absl::Status Upload::Inspect(Input input, int64_t first_byte, int64_t end_byte) {
  const int64_t voxel_bytes = BytesPerVoxel(data_.plan(), static_cast<int>(input));
  const int64_t first_voxel = first_byte / voxel_bytes;
  const int64_t end_voxel = end_byte / voxel_bytes;
  if (input == Input::kMask) return absl::OkStatus();
  if (input != Input::kImage) return CheckMap(input, first_voxel, end_voxel);
  const std::byte* image = data_.array<const std::byte>(data_.plan().input(input)).data();
  SurveyImage(image + first_voxel * voxel_bytes, end_voxel - first_voxel);
  return absl::OkStatus();
}

void Upload::SurveyImage(const std::byte* voxels, int64_t count) {
  const Survey survey = SurveyVoxels(data_.plan().spec.voxel_type, voxels, count);
  if (survey.non_finite > 0) data_.AddNonFinite(survey.non_finite);
  if (survey.negative) has_negative_ = true;
}

void Upload::Extend(Input input, int64_t end_byte) {
  const int i = static_cast<int>(input);
  if (input == Input::kImage) {
    const int64_t voxel_bytes = BytesPerVoxel(data_.plan(), i);
    FindForeground(end_byte / voxel_bytes);
    MeasureScales(received_[i] / voxel_bytes, end_byte / voxel_bytes);
  }
  // Last, since it lets tiles start.
  received_[i] = end_byte;
}

NoiseChoice Upload::noise() const {
  ImageSoFar image;
  // In this order, so that a complete image's negative voxels all count.
  image.complete = received_[static_cast<int>(Input::kImage)] == BytesOf(Input::kImage);
  image.has_negative = has_negative_;
  return data_.plan().ChooseNoise(image);
}

void Upload::FindForeground(int64_t end_voxel) {
  if (!foreground_) return;
  const JobPlan& plan = data_.plan();
  foreground_->Advance(end_voxel / (plan.extent.x * plan.extent.y));
  if (end_voxel < plan.voxels()) return;
  foreground_->Finish(data_.array<uint8_t>(plan.mask));
  foreground_.reset();
}

void Upload::MeasureScales(int64_t first_voxel, int64_t end_voxel) {
  const JobPlan& plan = data_.plan();
  if (!plan.measures_scale()) return;
  const VoxelType type = plan.spec.voxel_type;
  const std::byte* image = data_.array<const std::byte>(plan.input(Input::kImage)).data();
  const int64_t channels = plan.signature.input_channels;
  const int64_t voxels = channels * plan.extent.voxels();
  const int64_t end = std::min(end_voxel / voxels, plan.stacks());
  for (int64_t stack = first_voxel / voxels; stack < end; ++stack) {
    data_.array<float>(plan.scales)[stack] = MeasureIntensityScale(
        type, image + stack * voxels * VoxelBytes(type), plan.extent, channels);
  }
}

absl::Status Upload::CheckMap(Input input, int64_t first_voxel, int64_t end_voxel) const {
  const std::span<const float> map = data_.array<const float>(data_.plan().input(input));
  const std::span<const float> values = map.subspan(first_voxel, end_voxel - first_voxel);
  const Survey survey =
      SurveyVoxels(VoxelType::kFloat32, std::as_bytes(values).data(), std::ssize(values));
  if (survey.non_finite == 0 && !survey.negative) return absl::OkStatus();
  const auto bad = std::ranges::find_if(values, [](float v) { return !std::isfinite(v) || v < 0; });
  return absl::InvalidArgumentError(absl::StrCat("the ", NameOf(input), " is ", *bad, " at index ",
                                                 &*bad - map.data(),
                                                 "; it must be finite and not negative"));
}

bool Upload::complete() const {
  for (int i = 0; i < kInputCount; ++i) {
    if (received_[i] != BytesOf(static_cast<Input>(i))) return false;
  }
  return true;
}

absl::Status Upload::CheckComplete() const {
  for (int i = 0; i < kInputCount; ++i) {
    const auto input = static_cast<Input>(i);
    // The image's length follows from the runs.
    if (input == Input::kImage && awaits_runs()) continue;
    if (const int64_t expected = BytesOf(input); received_[i] < expected) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the ", kInputNames[i], " is too short: ", received_[i].load(), " bytes, where the ",
          packing_ ? "header and the mask's runs" : "header's shape and voxel_type", " give ",
          expected));
    }
  }
  return absl::OkStatus();
}

absl::Status Upload::Verify(const Trailer& trailer) const {
  ABSL_RETURN_IF_ERROR(CheckComplete());
  for (int i = 0; i < kInputCount; ++i) {
    if (trailer[i] && *trailer[i] != checksums_[i].value()) {
      return absl::DataLossError(absl::StrCat(
          "the ", kInputNames[i], " arrived with checksum ", absl::Hex(checksums_[i].value()),
          ", but the trailer says ", absl::Hex(*trailer[i]), "; send the job again"));
    }
  }
  return absl::OkStatus();
}

int64_t Upload::ready_tiles() const {
  const JobPlan& plan = data_.plan();
  if (awaits_runs()) return 0;
  int64_t slices = plan.slices();
  for (int i = 0; i < kInputCount; ++i) {
    const auto input = static_cast<Input>(i);
    const int64_t received = received_[i];
    // A packed job's mask is written with its image.
    if (received == BytesOf(input) || (packing_ && input == Input::kMask)) continue;
    int64_t voxels = received / BytesPerVoxel(plan, i);
    if (packing_ && input == Input::kImage) voxels = packing_->ShareStart(voxels);
    slices = std::min(slices, voxels / (plan.extent.x * plan.extent.y));
  }
  return plan.TilesWithin(slices);
}

}  // namespace stillvox
