#include "client/dicom/denoise_stack.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <span>

#include "client/dicom/layout.h"
#include "client/dicom/parallel.h"
#include "client/formats/phase_check.h"
#include "client/formats/phase_pair.h"
#include "client/library/errors.h"

namespace stillvox::client::dicom {
namespace {

// Calls `visit(pixels, index in the array, step in the array)` for each row of the stack's member
// `i`. A step of 1 is a constant, so that the loop over a row is vectorised.
void ForEachRow(const Stack& stack, size_t i, const Layout& layout, PixelStore& pixels,
                auto visit) {
  const auto [instance, slice] = stack.members[i];
  const std::span<uint16_t> image = std::span(pixels.at(instance)).subspan(slice->first_pixel);
  for (int64_t y = 0; y < slice->plane.height; ++y) {
    const std::span<uint16_t> row = image.subspan(y * instance->format.columns, slice->plane.width);
    const int64_t start = layout.Start(i) + y * layout.steps[1];
    if (layout.steps[0] == 1) {
      visit(row, start, std::integral_constant<int64_t, 1>());
    } else {
      visit(row, start, layout.steps[0]);
    }
  }
}

// True values as floats, or the stored ones as they are.
template <typename Voxel>
absl::StatusOr<std::vector<Voxel>> Gather(const Stack& stack, const Layout& layout,
                                          PixelStore& pixels, const std::stop_token& stop) {
  const Plane& plane = stack.first().plane;
  std::vector<Voxel> voxels(stack.members.size() * plane.width * plane.height);
  ABSL_RETURN_IF_ERROR(ParallelFor(stack.members.size(), stop, [&](size_t i) {
    const PixelFormat format = stack.members[i].instance->format;
    const double slope = stack.members[i].slice->slope;
    const double intercept = stack.members[i].slice->intercept;
    ForEachRow(stack, i, layout, pixels, [&](std::span<uint16_t> row, int64_t start, auto step) {
      Voxel* out = voxels.data() + start;
      for (int64_t x = 0; x < std::ssize(row); ++x) {
        if constexpr (std::is_same_v<Voxel, float>) {
          out[x * step] = static_cast<float>(format.Value(row[x]) * slope + intercept);
        } else {
          out[x * step] = row[x];
        }
      }
    });
    return absl::OkStatus();
  }));
  return voxels;
}

// Rounds true values into the files' pixels. Returns how many were beyond what those can hold.
absl::StatusOr<uint64_t> Scatter(std::span<const float> voxels, const Stack& stack,
                                 const Layout& layout, PixelStore& pixels,
                                 const std::stop_token& stop) {
  std::atomic<uint64_t> total = 0;
  ABSL_RETURN_IF_ERROR(ParallelFor(stack.members.size(), stop, [&](size_t i) {
    const auto [instance, slice] = stack.members[i];
    const PixelFormat& format = instance->format;
    const bool fixed = format.mapped || slice->type.component == Component::kPhase;
    const int bits = fixed ? format.bits_stored : format.bits_allocated;
    const int lowest = format.Lowest(bits);
    const auto span = static_cast<float>(format.Highest(bits) - lowest);
    // Counted from the lowest value and a half, so that truncation rounds.
    const double scale = 1 / slice->slope;
    const double offset = 0.5 - lowest - slice->intercept * scale;
    // A padding of zero cannot be told from dark air, and the server keeps a flat background.
    const int padding = format.padding.value_or(0) != 0 ? *format.padding & UINT16_MAX : -1;
    uint64_t clamped = 0;
    ForEachRow(stack, i, layout, pixels, [&](std::span<uint16_t> row, int64_t start, auto step) {
      const float* in = voxels.data() + start;
      int beyond = 0;
      for (int64_t x = 0; x < std::ssize(row); ++x) {
        const auto value = static_cast<float>(in[x * step] * scale + offset);
        const int rounded = static_cast<int>(std::min(span, std::max(0.0F, value))) + lowest;
        const int old = row[x];
        const bool keep = std::isnan(value) | (old == padding);
        beyond += (old != padding) & ((value < 0) | (value >= span + 1));
        row[x] = keep ? old : rounded;
      }
      clamped += beyond;
    });
    total += clamped;
    return absl::OkStatus();
  }));
  return total.load();
}

// The type of the stored values, if they are the true ones.
std::optional<VoxelType> IntegerType(const Stack& stack) {
  const bool is_signed = stack.members[0].instance->format.is_signed;
  for (const auto [instance, slice] : stack.members) {
    if (slice->slope != 1 || slice->intercept != 0 || instance->format.is_signed != is_signed) {
      return std::nullopt;
    }
  }
  return is_signed ? VoxelType::kInt16 : VoxelType::kUint16;
}

absl::StatusOr<FoundPhaseRange> FindTurn(const ArrayView& values, const Member& member) {
  const Slice& slice = *member.slice;
  absl::StatusOr<FoundPhaseRange> found =
      FindPhaseRange(values, {.slope = slice.slope, .intercept = slice.intercept});
  if (found.ok() && !found->ambiguous) return found;
  // A scale that centres the stored range on zero was made to span one turn.
  const PixelFormat& format = member.instance->format;
  const double period = slice.slope * (1 << format.bits_stored);
  if (!format.is_signed && std::abs(period + 2 * slice.intercept) < 1e-3 * period) {
    return FoundPhaseRange{{slice.intercept, period, slice.intercept + period - slice.slope}};
  }
  return found;
}

class StackJob {
 public:
  StackJob(const Stack& stack, const FolderSettings& settings, const Denoiser& denoise,
           PixelStore& pixels)
      : stack_(stack),
        layout_(Layout::Of(stack)),
        settings_(settings),
        denoise_(denoise),
        pixels_(pixels) {}

  absl::StatusOr<StackResult> Run(const Stack* phase) {
    result_.shape = layout_.shape;
    if (phase != nullptr) {
      ABSL_RETURN_IF_ERROR(RunWithPhase(*phase));
      if (result_.phase_set_aside == nullptr) return result_;
    }
    ABSL_RETURN_IF_ERROR(RunAlone());
    return result_;
  }

 private:
  absl::Status RunAlone() {
    if (const std::optional<VoxelType> type = IntegerType(stack_)) {
      ABSL_ASSIGN_OR_RETURN(const auto voxels,
                            Gather<uint16_t>(stack_, layout_, pixels_, settings_.stop));
      return RunReal({layout_.shape, *type, std::as_bytes(std::span(voxels))});
    }
    ABSL_ASSIGN_OR_RETURN(const auto voxels,
                          Gather<float>(stack_, layout_, pixels_, settings_.stop));
    return RunReal(View(voxels, layout_.shape));
  }

  absl::Status RunReal(const ArrayView& image) {
    if (stack_.first().type.component == Component::kUnstated && !settings_.not_phase &&
        FindPhaseSign(image) != PhaseSign::kNone) {
      result_.set_aside = &kLooksLikePhase;
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(const Output output, Denoise(image, VoxelType::kFloat32));
    return Store(output.As<float>(), stack_);
  }

  absl::Status RunWithPhase(const Stack& phase) {
    Polar input;
    ABSL_ASSIGN_OR_RETURN(input.phase, Gather<float>(phase, layout_, pixels_, settings_.stop));
    const absl::StatusOr<FoundPhaseRange> turn =
        FindTurn(View(input.phase, layout_.shape), phase.members[0]);
    if (!turn.ok() || turn->ambiguous) {
      result_.phase_set_aside = &kPhaseUnits;
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(input.magnitude, Gather<float>(stack_, layout_, pixels_, settings_.stop));
    const PhasePair pair(std::move(input), turn->range);
    ABSL_ASSIGN_OR_RETURN(const Output output,
                          Denoise(View(pair.voxels(), layout_.shape), VoxelType::kComplex64));
    const Polar denoised = pair.Split(output.As<std::complex<float>>());
    ABSL_RETURN_IF_ERROR(Store(denoised.magnitude, stack_));
    return Store(denoised.phase, phase);
  }

  absl::StatusOr<Output> Denoise(const ArrayView& image, VoxelType expected) {
    Job job = settings_.job;
    job.image = image;
    job.spacing = layout_.spacing;
    ABSL_ASSIGN_OR_RETURN(const Result result, denoise_(job));
    if (result.outputs.empty() || result.outputs[0].shape != image.shape ||
        result.outputs[0].type != expected) {
      return Invalid("the model '", result.model, "' does not return an image like its input");
    }
    result_.provenance = Provenance::Of(job, result);
    result_.warnings.insert(result_.warnings.end(), result.warnings.begin(), result.warnings.end());
    return result.outputs[0];
  }

  absl::Status Store(std::span<const float> voxels, const Stack& stack) {
    ABSL_ASSIGN_OR_RETURN(const uint64_t clamped,
                          Scatter(voxels, stack, layout_, pixels_, settings_.stop));
    if (clamped > 0) {
      result_.warnings.push_back(
          absl::StrCat(clamped, " voxels were clamped to the range that its files can store"));
    }
    return absl::OkStatus();
  }

  const Stack& stack_;
  const Layout layout_;
  const FolderSettings& settings_;
  const Denoiser& denoise_;
  PixelStore& pixels_;
  StackResult result_;
};

}  // namespace

absl::StatusOr<StackResult> DenoiseStack(const Stack& stack, const Stack* phase,
                                         const FolderSettings& settings, const Denoiser& denoise,
                                         PixelStore& pixels) {
  return StackJob(stack, settings, denoise, pixels).Run(phase);
}

}  // namespace stillvox::client::dicom
