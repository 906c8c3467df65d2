#include "client/cli/denoise.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/console.h"
#include "client/cli/outputs.h"
#include "client/formats/image.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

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
  if (name.empty()) {
    return absl::NotFoundError(
        absl::StrCat("the server has no default model now; give --model. It has ", known));
  }
  return absl::NotFoundError(
      absl::StrCat("the server has no model '", name, "'",
                   job.model_version == 0 ? "" : absl::StrCat(" of version ", job.model_version),
                   "; it has ", known));
}

Job MakeJob(const DenoiseSettings& settings, const Task& task, const Inputs& inputs,
            const ModelInfo& model) {
  const ImageInfo& info = inputs.image.info;
  Job job = settings.job;
  // BART's further axes may count coils, slices or unrelated images.
  job.frame_mode = settings.frames.value_or(
      info.files.format == Format::kBart ? FrameMode::kSeparate : FrameMode::kJointIfSupported);
  job.image = inputs.image.voxels;
  Shape& shape = job.image.shape;
  if (inputs.phase) job.image = View(inputs.phase->pair.voxels(), shape);
  if (model.input_channels > 1 && shape.frames > 1) {
    shape.channels =
        *std::find_if(info.extents.begin() + 3, info.extents.end(), [](auto n) { return n > 1; });
    shape.frames /= shape.channels;
  }
  job.spacing = info.Spacing();
  job.sigma_map = inputs.sigma_map;
  job.g_factor = inputs.g_factor;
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

std::string Summarise(const Task& task, const Inputs& inputs, const Job& job, const Result& result,
                      absl::Duration elapsed) {
  const std::string kind = job.coils > 1 ? absl::StrCat(job.coils, "-coil")
                           : result.noise_model == NoiseModel::kRician ? "Rician"
                                                                       : "Gaussian";
  // A model that has no use for sigma reports none.
  const std::string noise = result.sigma == 0 && !result.sigma_estimated
                                ? ""
                                : absl::StrFormat("%s noise, sigma %.4g%s, ", kind, result.sigma,
                                                  result.sigma_estimated ? " (estimated)" : "");
  std::string line = absl::StrFormat(
      "%s: %s, %smodel %s version %d, %.2f s", task.outputs[0].path,
      DescribeExtents(inputs.image.info.extents) + (result.joint_frames ? " joint" : ""), noise,
      result.model, result.model_version, absl::ToDoubleSeconds(elapsed));
  if (inputs.phase) {
    absl::StrAppend(&line, "; phase in ", task.phase_out.path, ", one turn being ",
                    inputs.phase->pair.range().ToString());
  }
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
      const absl::Status status = tasks_[i].ok() ? TryTask(*tasks_[i], i) : tasks_[i].status();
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

  // One file that is too large for the memory must not end the others.
  absl::Status TryTask(const Task& task, size_t index) {
    try {
      return RunTask(task, index);
    } catch (const std::bad_alloc&) {
      return absl::ResourceExhaustedError(task.input + ": out of memory");
    }
  }

  absl::Status RunTask(const Task& task, size_t index) {
    const absl::Time start = absl::Now();
    ABSL_ASSIGN_OR_RETURN(const Inputs inputs, ReadInputs(task, settings_.inputs));
    if (!inputs.warning.empty()) console_.Warn(inputs.warning);
    ABSL_ASSIGN_OR_RETURN(const OutputEncodings encodings,
                          ChooseEncodings(settings_.type, task, inputs));
    const absl::StatusOr<Service>& service = connection_.Get();
    if (!service.ok()) return GiveUp(service.status());
    const absl::StatusOr<const ModelInfo*> model = FindModel(service->models, settings_.job);
    if (!model.ok()) return GiveUp(model.status());

    if (!task.report.empty() && std::ranges::count((*model)->outputs, "sigma") == 0) {
      return GiveUp(Invalid("--report draws a noise map, and the model '", (*model)->name,
                            "' returns none; leave --report out"));
    }

    const Job job = MakeJob(settings_, task, inputs, **model);
    const absl::StatusOr<Result> result = service->client.Denoise(
        job, {settings_.timeout, stop_,
              [&](const Progress& progress) { console_.SetProgress(index, progress.Fraction()); }});
    if (const absl::Status lost = connection_.CheckLost(result.status()); !lost.ok()) {
      return GiveUp(lost);
    }
    if (!result.ok()) return About(task.input, result.status());

    OutputFiles files;
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> warnings,
                          WriteOutputs(task, inputs, encodings, job, *result, files));
    if (stop_.stop_requested()) return absl::CancelledError("");
    ABSL_RETURN_IF_ERROR(files.Commit());
    for (const std::string& warning : warnings) console_.Warn(warning);
    console_.Say(Summarise(task, inputs, job, *result, absl::Now() - start));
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
