#include "client/cli/denoise.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/console.h"
#include "client/cli/report.h"
#include "client/formats/image.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

// A mask or sigma map: one volume of the image's size or, if `per_frame` allows, as many as it has.
absl::StatusOr<std::vector<float>> ReadCompanion(const std::string& path, std::string_view what,
                                                 bool per_frame, const Image& image) {
  if (path.empty()) return std::vector<float>();
  ABSL_ASSIGN_OR_RETURN(const Image map, ReadImage(path));
  Shape volume = image.voxels.shape;
  volume.frames = 1;
  if (map.voxels.shape != volume && !(per_frame && map.voxels.shape == image.voxels.shape)) {
    return Invalid("the ", what, " ", path, " is ", DescribeExtents(map.info.extents),
                   ", but the image ", image.info.files.voxels, " is ",
                   DescribeExtents(image.info.extents), "; give one that is ", ToString(volume));
  }
  if (map.voxels.type == VoxelType::kComplex64) {
    return Invalid("the ", what, " ", path, " is complex; give a real one");
  }
  return ToFloats(map.voxels);
}

struct Inputs {
  Image image;
  std::vector<float> sigma_map;
  std::vector<uint8_t> mask;
};

absl::StatusOr<Inputs> ReadInputs(const Task& task) {
  Inputs inputs;
  ABSL_ASSIGN_OR_RETURN(inputs.image, ReadImage(task.input));
  ABSL_ASSIGN_OR_RETURN(inputs.sigma_map,
                        ReadCompanion(task.sigma_map, "sigma map", true, inputs.image));
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> mask,
                        ReadCompanion(task.mask, "mask", false, inputs.image));
  inputs.mask.resize(mask.size());
  std::ranges::transform(mask, inputs.mask.begin(), [](float v) { return std::abs(v) > 0; });
  return inputs;
}

absl::StatusOr<Encoding> ChooseEncoding(const DenoiseSettings& settings, const Task& task,
                                        const Image& image) {
  if (!settings.type) return image.info.encoding;
  const bool floating = settings.type == Scalar::kFloat32 || settings.type == Scalar::kFloat64;
  if (!floating && (image.voxels.type == VoxelType::kComplex64 ||
                    task.outputs[0].files.format == Format::kBart)) {
    return Invalid(task.outputs[0].path, " is complex, so its --type cannot be an integer");
  }
  return Encoding{*settings.type, floating && image.info.encoding.complex};
}

absl::StatusOr<const ModelInfo*> FindModel(const std::vector<ModelInfo>& models, const Job& job) {
  const auto standard = std::ranges::find_if(models, &ModelInfo::is_default);
  const std::string& name =
      job.model.empty() && standard != models.end() ? standard->name : job.model;
  const ModelInfo* found = nullptr;
  std::string known;
  for (const ModelInfo& model : models) {
    absl::StrAppend(&known, known.empty() ? "" : ", ", model.name, " version ", model.version);
    if (model.name == name && (job.model_version == 0 || job.model_version == model.version)) {
      found = &model;
    }
  }
  if (found != nullptr && !found->outputs.empty()) return found;
  return absl::NotFoundError(
      absl::StrCat("the server has no model '", name, "'",
                   job.model_version == 0 ? "" : absl::StrCat(" of version ", job.model_version),
                   "; it has ", known));
}

Job MakeJob(Job job, const Task& task, const Inputs& inputs, const ModelInfo& model) {
  const ImageInfo& info = inputs.image.info;
  job.image = inputs.image.voxels;
  Shape& shape = job.image.shape;
  if (model.input_channels > 1 && shape.frames > 1) {
    shape.channels =
        *std::find_if(info.extents.begin() + 3, info.extents.end(), [](auto n) { return n > 1; });
    shape.frames /= shape.channels;
  }
  if (info.nifti) job.spacing = info.nifti->Spacing();
  job.sigma_map = inputs.sigma_map;
  job.mask = inputs.mask;
  const auto request = [&](const std::string& name) {
    if (std::ranges::count(job.outputs, name, &OutputRequest::name) == 0) {
      job.outputs.push_back({name});
    }
  };
  request(model.outputs[0]);
  for (const MapFile& map : std::span(task.outputs).subspan(1)) request(map.name);
  if (!task.report.empty()) request("sigma");
  return job;
}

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

absl::Status WriteOutputs(const Task& task, const Image& image, const Encoding& encoding,
                          const Job& job, const Result& result, OutputFiles& files) {
  for (const MapFile& map : task.outputs) {
    const bool main = map.name.empty();
    const Output& output = main ? result.outputs[0] : *result.Find(map.name);
    ABSL_RETURN_IF_ERROR(WriteImage(map.files, InfoFor(output, job, image.info), output,
                                    main ? encoding : Encoding(), files));
  }
  if (task.report.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(std::string png, DrawReport(image, result));
  return files.Add(task.report, Concatenate(std::move(png)));
}

std::string Summarise(const Task& task, const Image& image, const Result& result,
                      absl::Duration elapsed) {
  // A model that has no use for sigma reports none.
  const std::string noise =
      result.sigma == 0 && !result.sigma_estimated
          ? ""
          : absl::StrFormat("%s noise, sigma %.4g%s, ",
                            result.noise_model == NoiseModel::kRician ? "Rician" : "Gaussian",
                            result.sigma, result.sigma_estimated ? " (estimated)" : "");
  std::string line = absl::StrFormat("%s: %s, %smodel %s version %d, %.2f s", task.outputs[0].path,
                                     DescribeExtents(image.info.extents), noise, result.model,
                                     result.model_version, absl::ToDoubleSeconds(elapsed));
  if (result.non_finite_voxels > 0) {
    absl::StrAppend(&line, "; ", result.non_finite_voxels,
                    " NaN or infinite voxels were not denoised");
  }
  return line;
}

class Batch {
 public:
  Batch(const DenoiseSettings& settings, std::vector<absl::StatusOr<Task>> tasks,
        Connection& connection, std::stop_token stop)
      : settings_(settings),
        tasks_(std::move(tasks)),
        connection_(connection),
        stop_(std::move(stop)),
        console_(tasks_.size(), settings.quiet) {}

  bool Run() {
    {
      // With several files under way, one is read or written while another is on the server.
      std::vector<std::jthread> workers(std::min<size_t>(settings_.files_at_once, tasks_.size()));
      for (std::jthread& worker : workers) worker = std::jthread([this] { Work(); });
    }
    if (succeeded_ == tasks_.size()) return true;
    if (stop_.stop_requested()) console_.Complain(absl::CancelledError("interrupted"));
    if (tasks_.size() > 1) {
      console_.Complain(absl::AbortedError(absl::StrCat(
          tasks_.size() - succeeded_, " of ", tasks_.size(), " files were not denoised")));
    }
    return false;
  }

 private:
  void Work() {
    for (size_t i = next_++; i < tasks_.size() && !hopeless_ && !stop_.stop_requested();
         i = next_++) {
      const absl::Status status = tasks_[i].ok() ? RunTask(*tasks_[i], i) : tasks_[i].status();
      console_.SetProgress(i, 1);
      if (status.ok()) {
        ++succeeded_;
      } else if (!stop_.stop_requested() && !status.message().empty()) {
        console_.Complain(status);
      }
    }
  }

  // An error that every file would meet ends the batch, and is told once.
  absl::Status GiveUp(const absl::Status& status) {
    return hopeless_.exchange(true) ? absl::AbortedError("") : status;
  }

  absl::Status RunTask(const Task& task, size_t index) {
    const absl::Time start = absl::Now();
    ABSL_ASSIGN_OR_RETURN(const Inputs inputs, ReadInputs(task));
    ABSL_ASSIGN_OR_RETURN(const Encoding encoding, ChooseEncoding(settings_, task, inputs.image));
    const absl::StatusOr<Service>& service = connection_.Get();
    if (!service.ok()) return GiveUp(service.status());
    const absl::StatusOr<const ModelInfo*> model = FindModel(service->models, settings_.job);
    if (!model.ok()) return GiveUp(model.status());

    if (!task.report.empty() && std::ranges::count((*model)->outputs, "sigma") == 0) {
      return GiveUp(Invalid("--report draws a noise map, and the model '", (*model)->name,
                            "' returns none; leave --report out"));
    }

    const Job job = MakeJob(settings_.job, task, inputs, **model);
    const absl::StatusOr<Result> result = service->client.Denoise(
        job, {settings_.timeout, stop_,
              [&](const Progress& progress) { console_.SetProgress(index, progress.Fraction()); }});
    if (!result.ok()) return About(task.input, connection_.Explain(result.status()));

    OutputFiles files;
    ABSL_RETURN_IF_ERROR(WriteOutputs(task, inputs.image, encoding, job, *result, files));
    if (stop_.stop_requested()) return absl::CancelledError("");
    ABSL_RETURN_IF_ERROR(files.Commit());
    console_.Say(Summarise(task, inputs.image, *result, absl::Now() - start));
    return absl::OkStatus();
  }

  const DenoiseSettings& settings_;
  const std::vector<absl::StatusOr<Task>> tasks_;
  Connection& connection_;
  const std::stop_token stop_;
  Console console_;
  std::atomic<size_t> next_ = 0;
  std::atomic<size_t> succeeded_ = 0;
  std::atomic<bool> hopeless_ = false;
};

}  // namespace

bool DenoiseFiles(const DenoiseSettings& settings, Connection& connection,
                  const std::stop_token& stop) {
  absl::StatusOr<std::vector<absl::StatusOr<Task>>> tasks = Plan(settings.files);
  absl::Status status = tasks.status();
  if (status.ok() && std::ranges::any_of(*tasks, [](const auto& task) { return task.ok(); })) {
    status = connection.Start();
  }
  if (!status.ok()) {
    PrintError(status);
    return false;
  }
  return Batch(settings, *std::move(tasks), connection, stop).Run();
}

}  // namespace stillvox::client
