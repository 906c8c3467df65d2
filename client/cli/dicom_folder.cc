#include "client/cli/dicom_folder.h"

#include <filesystem>
#include <map>
#include <utility>

#include "client/cli/batch.h"
#include "client/dicom/folder.h"
#include "client/dicom/toolkit.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

const std::string& OutFolder(const FileSettings& files) {
  return files.out_dir.empty() ? files.paths[1] : files.out_dir;
}

absl::Status CheckFlags(const DenoiseSettings& settings) {
  const FileSettings& files = settings.files;
  const std::pair<const char*, bool> flags[] = {
      {"--sigma-map", !files.sigma_map.empty()},
      {"--mask FILE", !files.mask.empty()},
      {"--g-factor", !files.g_factor.empty()},
      {"--phase", !files.phase.empty()},
      {"--noise-map", !files.noise_map.empty()},
      {"--residual", !files.residual.empty()},
      {"--map", !files.maps.empty()},
      {"--report", !files.report.empty()},
      {"--type", settings.type.value_or(Scalar::kFloat32) != Scalar::kFloat32}};
  for (const auto& [flag, given] : flags) {
    if (!given) continue;
    return Invalid(flag, " does not apply to a DICOM folder; leave it out, or convert the series ",
                   "with dcm2niix");
  }
  const std::string& out = OutFolder(files);
  if (WithoutExtension(out) != out) {
    return Invalid(files.paths[0], " is a folder, so its results are DICOM and go into a folder, ",
                   "not into ", out, "; dcm2niix converts DICOM to NIfTI");
  }
  return absl::OkStatus();
}

// Prints what becomes of each series, and counts those that are denoised and those that fail.
absl::Status Denoise(const DenoiseSettings& settings, const std::stop_token& stop, Batch& batch,
                     std::map<dicom::Outcome::Kind, int>& counts) {
  std::stop_source end;
  const std::stop_callback forward(stop, [&] { end.request_stop(); });
  dicom::FolderSettings folder{.job = settings.job,
                               .stop = end.get_token(),
                               .not_phase = settings.inputs.not_phase,
                               .derived = settings.derived};
  folder.job.frame_mode = settings.frames.value_or(FrameMode::kJointIfSupported);
  absl::Status last;
  const auto denoise = [&](const Job& job) {
    const absl::Status ready = batch.Model().status();
    absl::StatusOr<Result> result = ready.ok() ? batch.Send(job, 0, "the server") : ready;
    last = result.status();
    if (batch.ended_early()) end.request_stop();
    return result;
  };
  const auto print = [&](const dicom::Outcome& outcome) {
    ++counts[outcome.kind];
    for (const std::string& warning : outcome.warnings) batch.console().Warn(warning);
    if (outcome.kind == dicom::Outcome::Kind::kFailed) {
      batch.console().Complain(absl::AbortedError(outcome.message));
    } else {
      batch.console().Say(outcome.message);
    }
  };
  const absl::Status status = dicom::DenoiseFolder(
      settings.files.paths[0], OutFolder(settings.files), folder, denoise, print);
  return batch.ended_early() && !last.ok() ? last : status;
}

}  // namespace

bool NamesDicomFolder(const FileSettings& files) {
  std::error_code ignored;
  return files.paths.size() == (files.out_dir.empty() ? 2 : 1) &&
         std::filesystem::is_directory(files.paths[0], ignored);
}

bool DenoiseDicomFolder(const DenoiseSettings& settings, Connection& connection,
                        const std::stop_token& stop) {
  absl::Status status = CheckFlags(settings);
  if (status.ok()) status = connection.Start();
  if (status.ok()) status = dicom::InitialiseToolkit();
  if (!status.ok()) {
    PrintError(status);
    return false;
  }
  using enum dicom::Outcome::Kind;
  std::map<dicom::Outcome::Kind, int> counts;
  Batch batch(1, settings, connection, stop);
  const auto task = [&](size_t) -> absl::Status {
    ABSL_RETURN_IF_ERROR(Denoise(settings, stop, batch, counts));
    if (counts[kDenoised] + counts[kFailed] > 0) return absl::OkStatus();
    return Invalid(settings.files.paths[0], ": the folder has no DICOM MR series to denoise");
  };
  return batch.Run(task) == 1 && counts[kFailed] == 0;
}

}  // namespace stillvox::client
