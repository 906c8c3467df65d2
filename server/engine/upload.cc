#include "server/engine/upload.h"

#include <algorithm>
#include <cmath>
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

Upload::Upload(JobData& data) : data_(data) {
  const JobPlan& plan = data.plan();
  if (plan.spec.mask_mode != MaskMode::kAutomatic) return;
  foreground_.emplace(plan.spec.voxel_type,
                      data.array<const std::byte>(plan.input(Input::kImage)).data(), plan.extent,
                      data.array<std::byte>(plan.foreground_scratch));
}

absl::Status Upload::Append(Input input, std::span<const std::byte> bytes) {
  const int i = static_cast<int>(input);
  const std::span<std::byte> array = data_.array<std::byte>(data_.plan().input(input));
  if (array.empty()) {
    return absl::InvalidArgumentError(absl::StrCat("a chunk holds a ", kInputNames[i],
                                                   ", but the header announces none; set ",
                                                   kAnnouncedBy[i]));
  }
  if (received_[i] + bytes.size() > array.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the ", kInputNames[i], " is too long: at least ", received_[i] + bytes.size(),
                     " bytes, where the header's shape and voxel_type give ", array.size()));
  }
  const int64_t first_voxel = received_[i] / BytesPerVoxel(data_.plan(), i);
  std::ranges::copy(bytes, array.begin() + received_[i]);
  checksums_[i].Add(bytes);
  received_[i] += std::ssize(bytes);
  const int64_t end_voxel = received_[i] / BytesPerVoxel(data_.plan(), i);

  if (input == Input::kImage) {
    SurveyImage(first_voxel, end_voxel);
    FindForeground(end_voxel);
    MeasureScales(first_voxel, end_voxel);
  }
  const bool is_map = input == Input::kSigmaMap || input == Input::kGFactor;
  return is_map ? CheckMap(input, first_voxel, end_voxel) : absl::OkStatus();
}

void Upload::SurveyImage(int64_t first_voxel, int64_t end_voxel) {
  const VoxelType type = data_.plan().spec.voxel_type;
  const std::byte* image = data_.array<const std::byte>(data_.plan().input(Input::kImage)).data();
  const Survey survey =
      SurveyVoxels(type, image + first_voxel * VoxelBytes(type), end_voxel - first_voxel);
  if (survey.non_finite > 0) data_.AddNonFinite(survey.non_finite);
  image_.has_negative |= survey.negative;
  image_.complete = end_voxel == data_.plan().voxels();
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
  return absl::InvalidArgumentError(absl::StrCat("the ", kInputNames[static_cast<int>(input)],
                                                 " is ", *bad, " at index ", &*bad - map.data(),
                                                 "; it must be finite and not negative"));
}

bool Upload::complete() const {
  return std::ranges::equal(received_, data_.plan().inputs, {}, {}, &Region::bytes);
}

absl::Status Upload::CheckComplete() const {
  for (int i = 0; i < kInputCount; ++i) {
    const int64_t expected = data_.plan().inputs[i].bytes;
    if (received_[i] < expected) {
      return absl::InvalidArgumentError(
          absl::StrCat("the ", kInputNames[i], " is too short: ", received_[i],
                       " bytes, where the header's shape and voxel_type give ", expected));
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
  int64_t slices = plan.slices();
  for (int i = 0; i < kInputCount; ++i) {
    if (received_[i] == plan.inputs[i].bytes) continue;
    const int64_t slice_bytes = plan.extent.x * plan.extent.y * BytesPerVoxel(plan, i);
    slices = std::min(slices, received_[i] / slice_bytes);
  }
  return plan.TilesWithin(slices);
}

}  // namespace stillvox
