#include "client/cli/outputs.h"

#include <algorithm>
#include <functional>

#include "client/cli/report.h"
#include "client/cli/series_maps.h"
#include "client/formats/integer_fit.h"
#include "client/formats/signature.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

// The input's header, adapted to a map that may have other channels or units.
ImageInfo InfoFor(const Output& output, const Job& job, ImageInfo info) {
  if (info.nifti && output.name != "denoised") info.nifti->ForgetMeaning();
  if (const Shape& shape = output.shape; shape != job.image.shape) {
    info.extents = {shape.x, shape.y, shape.z};
    for (const uint64_t extent : {shape.channels, shape.frames}) {
      if (extent > 1) info.extents.push_back(extent);
    }
  }
  return info;
}

void Replace(Output& output, std::vector<float> values) {
  const auto storage = std::make_shared<const std::vector<float>>(std::move(values));
  output = {View(*storage, output.shape), output.name, storage};
}

// Writes the phase under its own file's header, and leaves the magnitude's maps in `result`.
absl::Status SplitOffPhase(const Task& task, const PhaseInput& input, const Encoding& encoding,
                           std::string_view provenance, Result& result, OutputFiles& files) {
  Output& denoised = result.outputs[0];
  const auto voxels = denoised.As<std::complex<float>>();
  if (voxels.size() != input.pair.voxels().size()) {
    return Invalid("--phase needs a model that returns its input denoised");
  }
  Polar polar = input.pair.Split(voxels);
  const Reorientation back = input.reorientation.Inverse();
  const std::vector<float> phase = back.Apply(std::move(polar.phase), denoised.shape);
  ABSL_RETURN_IF_ERROR(WriteImage(task.phase_out.files, input.info,
                                  View(phase, back.Apply(denoised.shape)), encoding, files,
                                  provenance));
  for (Output& output : result.outputs) {
    if (output.name != "residual") continue;
    std::vector<float> residual(voxels.size());
    std::ranges::transform(input.pair.input().magnitude, polar.magnitude, residual.begin(),
                           std::minus<>());
    Replace(output, std::move(residual));
  }
  Replace(denoised, std::move(polar.magnitude));
  return absl::OkStatus();
}

// How OUT is stored. Adds a warning for whatever of it that changes.
Encoding FitEncoding(const Task& task, const Encoding& input, const OutputEncodings& encodings,
                     const Result& result, std::vector<std::string>& warnings) {
  const std::span<const float> values = result.outputs[0].As<float>();
  const std::string& path = task.outputs[0].path;
  Encoding encoding = encodings.image;
  if (task.outputs[0].files.format == Format::kBart) return encoding;
  if (encodings.free_slope) {
    // A step does no harm if it is within the noise, or the input had it too.
    const bool was_whole = std::isfinite(RangeOf(input.scalar).second) && !input.Scaled();
    const double tolerance = result.outputs[0].name != "denoised" ? 0
                             : was_whole                          ? 1
                                                                  : result.sigma;
    encoding.slope = ChooseSlope(encoding.scalar, values, tolerance);
    if (encoding.Scaled()) {
      warnings.push_back(absl::StrCat(path, ": plain integers would lose the image, so they are ",
                                      "stored with a scale of ", encoding.slope));
    }
  }
  const Losses losses = CountLosses(encoding, values);
  if (losses.clamped > 0) {
    warnings.push_back(
        absl::StrCat(path, ": ", losses.clamped, " of ", values.size(),
                     " voxels were clamped to the type's range; float32 keeps them"));
  }
  if (losses.nan > 0) {
    warnings.push_back(absl::StrCat(path, ": ", losses.nan, " NaN voxels are stored as 0"));
  }
  return encoding;
}

// Copies the sidecars, and warns of whatever cannot follow an MRtrix image into another format.
absl::Status AddSidecars(const MapFile& map, const ImageInfo& input, OutputFiles& files,
                         std::vector<std::string>& warnings) {
  const bool leaves_mif = input.mif && map.files.format != Format::kMif;
  if (leaves_mif && input.mif->HasSchemes()) {
    warnings.push_back(absl::StrCat(map.path,
                                    " cannot hold the gradient or phase-encoding table in ",
                                    input.files.header, "; a .mif would"));
  }
  for (const Sidecar& sidecar : map.sidecars) {
    if (leaves_mif && !input.mif->StoresSpaceInOrder() && sidecar.source.ends_with(".json")) {
      warnings.push_back(
          absl::StrCat(sidecar.source, " is not copied, because ", map.path,
                       " has other axes than its directions refer to; write a .mif"));
      continue;
    }
    ABSL_RETURN_IF_ERROR(CopySidecar(sidecar, files));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<OutputEncodings> ChooseEncodings(std::optional<Scalar> type, const Task& task,
                                                const Inputs& inputs) {
  const Image& image = inputs.image;
  // Another integer type than its own would round a phase in radians to seven values.
  const Encoding own_phase = inputs.phase ? inputs.phase->info.encoding : Encoding();
  if (!type) return OutputEncodings{image.info.encoding, own_phase};
  if (type == Scalar::kFloat32 || type == Scalar::kFloat64) {
    return OutputEncodings{{*type, image.info.encoding.complex}, {*type}};
  }
  if (image.voxels.type == VoxelType::kComplex64 || task.outputs[0].files.format == Format::kBart) {
    return Invalid(task.outputs[0].path, " is complex, so its --type cannot be an integer");
  }
  return OutputEncodings{{*type}, own_phase, true};
}

Provenance ProvenanceOf(const Inputs& inputs, const Job& job, const Result& result) {
  Provenance provenance = Provenance::Of(job, result);
  if (inputs.phase) provenance.phase_turn = inputs.phase->pair.range().ToString();
  return provenance;
}

absl::StatusOr<std::vector<std::string>> WriteOutputs(const Task& task, const Inputs& inputs,
                                                      const OutputEncodings& encodings,
                                                      const Job& job, Result result,
                                                      OutputFiles& files) {
  const std::string provenance = task.provenance ? ProvenanceOf(inputs, job, result).ToJson() : "";
  std::vector<std::string> warnings;
  ABSL_RETURN_IF_ERROR(AddSidecars(task.outputs[0], inputs.image.info, files, warnings));
  if (inputs.phase) {
    ABSL_RETURN_IF_ERROR(AddSidecars(task.phase_out, inputs.phase->info, files, warnings));
    ABSL_RETURN_IF_ERROR(
        SplitOffPhase(task, *inputs.phase, encodings.phase, provenance, result, files));
  }
  for (Output& output : result.outputs) {
    if (!result.joint_frames || output.name != "sigma") continue;
    std::vector<float> map = SeriesNoiseMap(output);
    output.shape.channels = output.shape.frames = 1;
    Replace(output, std::move(map));
  }
  const Encoding encoding =
      FitEncoding(task, inputs.image.info.encoding, encodings, result, warnings);
  for (const MapFile& map : task.outputs) {
    const bool main = map.name.empty();
    const Output& output = main ? result.outputs[0] : *result.Find(map.name);
    ABSL_RETURN_IF_ERROR(WriteImage(map.files, InfoFor(output, job, inputs.image.info), output,
                                    main ? encoding : Encoding(), files, provenance));
  }
  if (task.report.empty()) return warnings;
  ABSL_ASSIGN_OR_RETURN(std::string png, DrawReport(inputs.image, result));
  ABSL_RETURN_IF_ERROR(files.Add(task.report, Concatenate(SignPng(std::move(png)))));
  return warnings;
}

}  // namespace stillvox::client
