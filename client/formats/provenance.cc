#include "client/formats/provenance.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "proto/version.h"

namespace stillvox::client {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxTextBytes = 1024;

const char* NameOf(NoiseModel model) {
  return model == NoiseModel::kAuto ? "auto" : model == NoiseModel::kRician ? "rician" : "gaussian";
}

const char* NameOf(FrameMode mode) {
  return mode == FrameMode::kJoint ? "joint" : mode == FrameMode::kSeparate ? "separate" : "auto";
}

}  // namespace

std::string SettingsToJson(const Job& job) {
  Json settings = {{"noise", NameOf(job.noise_model)},
                   {"frames", NameOf(job.frame_mode)},
                   {"strength", job.strength},
                   {"sigma-scale", job.sigma_scale}};
  if (job.sigma) settings["sigma"] = *job.sigma;
  if (!job.volume_sigmas.empty()) settings["sigma"] = job.volume_sigmas;
  if (!job.sigma_map.empty()) settings["sigma-map"] = "given";
  if (!job.g_factor.empty()) settings["g-factor"] = "given";
  if (!job.mask.empty()) settings["mask"] = "given";
  if (job.automatic_mask) settings["mask"] = "auto";
  if (job.coils > 0) settings["coils"] = job.coils;
  if (job.raw) settings["raw"] = true;
  return settings.dump();
}

Provenance Provenance::Of(const Job& job, const Result& result) {
  return {.version = Version(),
          .model = result.model,
          .model_version = result.model_version,
          .settings = SettingsToJson(job),
          .sigma = result.sigma,
          .sigma_estimated = result.sigma_estimated,
          .noise_model = result.noise_model,
          .joint_frames = result.joint_frames,
          .complex = job.image.type == VoxelType::kComplex64};
}

std::string Provenance::ToJson() const {
  Json record = {{"Program", "stillvox"},
                 {"Version", version},
                 {"Model", model},
                 {"ModelVersion", model_version},
                 {"Settings", Json::parse(settings)},
                 {"NoiseLevel", sigma},
                 {"NoiseLevelEstimated", sigma_estimated},
                 {"NoiseModel", NameOf(noise_model)},
                 {"JointFrames", joint_frames},
                 {"Complex", complex}};
  if (!phase_turn.empty()) record["PhaseTurn"] = phase_turn;
  return absl::StrReplaceAll(record.dump(-1, ' ', true, Json::error_handler_t::replace),
                             {{"#", "\\u0023"}});
}

std::string Provenance::ToText() const {
  std::string text = absl::StrCat(
      "Denoised by stillvox ", version, ", model ", model, " version ", model_version, "; ",
      NameOf(noise_model), " noise, sigma ", sigma, sigma_estimated ? " (estimated)" : "",
      joint_frames ? ", joint frames" : "", complex ? ", with phase" : "", "; settings:");
  const Json all = Json::parse(settings);
  for (const auto& [name, value] : all.items()) {
    absl::StrAppend(&text, " ", name, "=",
                    value.is_array()    ? "per-volume"
                    : value.is_string() ? value.get<std::string>()
                                        : value.dump());
  }
  std::ranges::replace_if(text, [](char c) { return !absl::ascii_isprint(c) || c == '\\'; }, '?');
  return text.substr(0, kMaxTextBytes);
}

}  // namespace stillvox::client
