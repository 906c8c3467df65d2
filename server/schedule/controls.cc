#include "server/schedule/controls.h"

#include <limits>

#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

constexpr uint32_t kMaxCoils = 128;
constexpr double kMaxSigmaScale = 100;

template <typename... Words>
absl::Status Invalid(const Words&... words) {
  return absl::InvalidArgumentError(absl::StrCat(words...));
}

// A backend takes sigma as a float, and zero as a request to estimate it.
bool IsSigma(double value) {
  return value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
}

absl::Status CheckSigmaScale(const JobSpec& spec, const Signature& signature) {
  const double scale = spec.sigma_scale;
  if (scale == 1) return absl::OkStatus();
  if (!(scale >= 1 / kMaxSigmaScale && scale <= kMaxSigmaScale)) {
    return Invalid("sigma_scale is ", scale, "; it must be from ", 1 / kMaxSigmaScale, " to ",
                   kMaxSigmaScale);
  }
  if (spec.sigma && !IsSigma(*spec.sigma * scale)) {
    return Invalid("sigma times sigma_scale is ", *spec.sigma * scale, ", beyond float32");
  }
  if (signature.sigma == SigmaUse::kNone) {
    return Invalid("sigma_scale is set, but this model takes no sigma; leave it out");
  }
  if (!spec.gives_sigma() && !signature.supports_sigma_scale) {
    return Invalid(
        "sigma_scale is set, but this model cannot scale its own estimate; give sigma too, or "
        "choose another model");
  }
  return absl::OkStatus();
}

absl::Status CheckVolumeSigmas(const JobSpec& spec, const Signature& signature) {
  if (!spec.volume_sigmas) return absl::OkStatus();
  const std::vector<double>& sigmas = *spec.volume_sigmas;
  if (spec.sigma || spec.sigma_map != MapMode::kNone) {
    return Invalid("volume_sigmas is set beside sigma or sigma_map; set only one");
  }
  if (sigmas.size() != spec.channels * spec.frames) {
    return Invalid("volume_sigmas has ", sigmas.size(),
                   " values; give one for each of the image's ", spec.channels * spec.frames,
                   " volumes");
  }
  for (size_t i = 0; i < sigmas.size(); ++i) {
    if (IsSigma(sigmas[i]) && IsSigma(sigmas[i] * spec.sigma_scale)) continue;
    return Invalid("volume_sigmas is ", sigmas[i], " at index ", i,
                   "; it must be a positive, finite float32, also after sigma_scale");
  }
  if (signature.sigma == SigmaUse::kNone) {
    return Invalid("volume_sigmas is set, but this model takes no sigma; leave it out");
  }
  return absl::OkStatus();
}

absl::Status CheckCoils(const JobSpec& spec, const Signature& signature) {
  if (spec.coils == 0) return absl::OkStatus();
  if (spec.coils > kMaxCoils) {
    return Invalid("coils is ", spec.coils, "; it must be from 1 to ", kMaxCoils);
  }
  const char* conflict = Parts(spec.voxel_type) == 2                 ? "the image is complex"
                         : spec.raw                                  ? "raw is set"
                         : spec.noise_model == NoiseModel::kGaussian ? "noise_model is Gaussian"
                                                                     : nullptr;
  if (conflict != nullptr) {
    return Invalid("coils describes a root sum of squares, but ", conflict, "; leave coils out");
  }
  if (!signature.supports_coils) {
    return Invalid("coils is set, which this model does not support; choose another model");
  }
  return absl::OkStatus();
}

absl::Status CheckGFactor(const JobSpec& spec, const Signature& signature) {
  if (spec.g_factor == MapMode::kNone) return absl::OkStatus();
  if (spec.sigma_map != MapMode::kNone) {
    return Invalid("g_factor and sigma_map both say how the noise varies; set only one");
  }
  if (!signature.supports_g_factor) {
    return Invalid("g_factor is set, which this model does not support; choose another model");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckControls(const JobSpec& spec, const Signature& signature) {
  absl::Status status = CheckSigmaScale(spec, signature);
  status.Update(CheckVolumeSigmas(spec, signature));
  status.Update(CheckCoils(spec, signature));
  status.Update(CheckGFactor(spec, signature));
  if (spec.frame_mode == FrameMode::kJoint && !signature.supports_joint_frames) {
    status.Update(
        Invalid("frame_mode is joint, which this model does not support; choose another model, or "
                "separate frames"));
  }
  return status;
}

}  // namespace stillvox
