#include "client/dicom/folder.h"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <map>
#include <new>
#include <set>

#include "absl/strings/str_format.h"
#include "client/dicom/denoise_stack.h"
#include "client/dicom/derived_object.h"
#include "client/dicom/identity.h"
#include "client/dicom/outcomes.h"
#include "client/dicom/parallel.h"
#include "client/dicom/phase_pairs.h"
#include "client/dicom/pixels.h"
#include "client/dicom/result_folder.h"
#include "client/formats/image.h"
#include "client/library/errors.h"

namespace stillvox::client::dicom {
namespace {

namespace fs = std::filesystem;

using Reporter = std::function<void(const Outcome&)>;

// Reads, denoises and writes the series of one batch.
class BatchRun {
 public:
  BatchRun(const Batch& batch, const std::string& out, const FolderSettings& settings,
           const Denoiser& denoise, const Reporter& report, std::set<std::string>& uids)
      : batch_(batch), settings_(settings), denoise_(denoise), report_(report), uids_(uids) {
    for (const SeriesPlan* plan : batch.plans) folders_.emplace_back(out, *plan->series);
  }

  void Run() {
    absl::Status status;
    try {
      status = Steps();
    } catch (const std::bad_alloc&) {
      cause_ = "memory";
      status = absl::ResourceExhaustedError("out of memory");
    }
    if (settings_.stop.stop_requested()) return;
    for (size_t i = finished_; i < batch_.plans.size(); ++i) {
      report_(DescribeFailure(*batch_.plans[i]->series, cause_, status));
    }
  }

 private:
  absl::Status Steps() {
    const bool has_scan = std::ranges::any_of(batch_.plans[0]->stacks, [](const Stack& stack) {
      return stack.first().type.component != Component::kPhase;
    });
    if (has_scan) {
      cause_ = "output";
      for (const ResultFolder& folder : folders_) ABSL_RETURN_IF_ERROR(folder.Open());
      ABSL_RETURN_IF_ERROR(Read());
      cause_ = "server";
      ABSL_RETURN_IF_ERROR(Denoise());
    }
    cause_ = "output";
    for (; finished_ < batch_.plans.size(); ++finished_) {
      ABSL_RETURN_IF_ERROR(Finish(*batch_.plans[finished_], folders_[finished_]));
    }
    return absl::OkStatus();
  }

  absl::Status Read() {
    std::vector<const Instance*> images;
    double count = 0;
    for (const SeriesPlan* plan : batch_.plans) {
      for (const Instance* image : plan->series->Images()) {
        images.push_back(image);
        pixels_[image];
        count += static_cast<double>(image->format.Count());
      }
    }
    cause_ = "memory";
    if (count * (sizeof(uint16_t) + sizeof(float)) > static_cast<double>(DefaultMemoryLimit())) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "%s and the files with it claim %.3g voxels, which this machine's memory cannot hold",
          images[0]->path, count));
    }
    const absl::Status status =
        ParallelFor(images.size(), settings_.stop, [&](size_t i) -> absl::Status {
          ABSL_ASSIGN_OR_RETURN(pixels_.at(images[i]), ReadPixels(*images[i]));
          return absl::OkStatus();
        });
    if (!absl::IsResourceExhausted(status)) cause_ = "damaged";
    return status;
  }

  absl::Status Denoise() {
    for (const Stack& stack : batch_.plans[0]->stacks) {
      if (stack.first().type.component == Component::kPhase) continue;
      const auto pair = batch_.phases.find(&stack);
      const Stack* phase = pair == batch_.phases.end() ? nullptr : pair->second;
      ABSL_ASSIGN_OR_RETURN(results_[&stack],
                            DenoiseStack(stack, phase, settings_, denoise_, pixels_));
      if (phase == nullptr) continue;
      results_[phase] = results_[&stack];
      results_[phase].set_aside = results_[phase].phase_set_aside;
      results_[phase].warnings.clear();
    }
    return absl::OkStatus();
  }

  absl::Status Finish(SeriesPlan& plan, const ResultFolder& folder) {
    std::vector<const StackResult*> denoised;
    std::deque<std::string> texts;
    std::map<const Slice*, std::string_view> descriptions;
    for (const Stack& stack : plan.stacks) {
      const auto result = results_.find(&stack);
      const Reason* reason = result == results_.end() ? &kLonePhase : result->second.set_aside;
      if (reason != nullptr) {
        for (const Member& member : stack.members) plan.set_aside[member.slice] = reason;
        continue;
      }
      // A magnitude and its phase were one job.
      if (&plan != batch_.plans[0] || stack.first().type.component != Component::kPhase) {
        denoised.push_back(&result->second);
      }
      texts.push_back(result->second.provenance.ToText());
      for (const Member& member : stack.members) descriptions[member.slice] = texts.back();
    }
    if (denoised.empty()) {
      for (const Outcome& outcome : DescribeLeftOut(plan)) report_(outcome);
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(std::vector<std::string> files, Write(plan, descriptions, folder));
    report_(DescribeResult(plan, denoised, folder.path(), std::move(files)));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> Write(
      const SeriesPlan& plan, const std::map<const Slice*, std::string_view>& descriptions,
      const ResultFolder& folder) {
    const std::vector<const Instance*> images = plan.series->Images();
    const std::string series_uid = DeriveUid(settings_.uid_seed, plan.series->key);
    const bool widen = std::ranges::any_of(images, [&](const Instance* image) {
      const PixelFormat& format = image->format;
      if (format.bits_stored == format.bits_allocated) return false;
      const auto [lowest, highest] = format.Extremes(pixels_.at(image));
      return lowest < format.Lowest(format.bits_stored) ||
             highest > format.Highest(format.bits_stored);
    });
    std::vector<Derivation> derivations;
    std::vector<std::string> files;
    for (const Instance* image : images) {
      // Sources that share a UID still get one each.
      std::string name = image->uid;
      if (name.empty() || !uids_.insert(name).second) {
        absl::StrAppend(&name, "/", plan.series->key, "/", files.size());
      }
      Derivation& derivation = derivations.emplace_back(
          Derivation{settings_.uid_seed, series_uid, DeriveUid(settings_.uid_seed, name),
                     std::vector<std::string_view>(image->format.frames,
                                                   "Copied unchanged by stillvox, not denoised"),
                     pixels_.at(image), widen});
      for (const Slice& slice : image->slices) {
        const auto found = descriptions.find(&slice);
        if (found != descriptions.end()) derivation.descriptions[slice.frame] = found->second;
      }
      files.push_back(folder.path() / absl::StrFormat("%06d.dcm", files.size() + 1));
    }
    ABSL_RETURN_IF_ERROR(ParallelFor(images.size(), settings_.stop, [&](size_t i) {
      return WriteDerived(*images[i], derivations[i],
                          folder.partial() / fs::path(files[i]).filename());
    }));
    ABSL_RETURN_IF_ERROR(folder.Commit());
    return files;
  }

  const Batch& batch_;
  const FolderSettings& settings_;
  const Denoiser& denoise_;
  const Reporter& report_;
  // Of the sources that have a result, in any batch.
  std::set<std::string>& uids_;
  std::deque<ResultFolder> folders_;
  PixelStore pixels_;
  std::map<const Stack*, StackResult> results_;
  // Of a failure in the current step.
  const char* cause_ = "";
  size_t finished_ = 0;
};

}  // namespace

absl::Status DenoiseFolder(const std::string& in, const std::string& out,
                           const FolderSettings& settings, const Denoiser& denoise,
                           const std::function<void(const Outcome&)>& report) {
  std::error_code error;
  if (fs::equivalent(in, out, error)) {
    return Invalid(out, " is the input; choose another folder for the results");
  }
  if (fs::exists(out, error) && !fs::is_directory(out, error)) {
    return Invalid(out, " is not a folder; DICOM results go into one");
  }
  FolderSettings seeded = settings;
  if (seeded.uid_seed.empty()) seeded.uid_seed = RandomSeed();

  ABSL_ASSIGN_OR_RETURN(const Catalogue catalogue, ReadCatalogue(in, settings.stop));
  for (const Outcome& outcome : DescribeFiles(catalogue.strays, nullptr)) report(outcome);
  std::vector<SeriesPlan> plans;
  for (const Series& series : catalogue.series) {
    for (const Outcome& outcome : DescribeFiles(series.instances, &series)) report(outcome);
    SeriesPlan plan = PlanSeries(series, settings.derived);
    if (plan.incomplete.ok()) {
      plans.push_back(std::move(plan));
    } else {
      const bool damaged = !series.instances.back().damage.ok();
      report(DescribeFailure(series, damaged ? "damaged" : "incomplete", plan.incomplete));
    }
  }
  std::set<std::string> uids;
  for (const Batch& batch : PairPhases(plans)) {
    BatchRun(batch, out, seeded, denoise, report, uids).Run();
    if (settings.stop.stop_requested()) return absl::CancelledError("interrupted");
  }
  return absl::OkStatus();
}

}  // namespace stillvox::client::dicom
