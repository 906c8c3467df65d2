#include "client/cli/bids/command.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/cli/bids/files.h"
#include "client/cli/bids/page.h"
#include "client/cli/bids/run.h"
#include "client/library/errors.h"
#include "proto/version.h"

namespace stillvox::client::bids {
namespace {

absl::StatusOr<std::vector<std::string>> ChooseParticipants(const StudySettings& study) {
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> all, ListParticipants(study.in));
  if (all.empty()) return Invalid(study.in, " has no sub-* folder, so it is no BIDS dataset");
  if (study.labels.empty()) return all;
  std::set<std::string> chosen;
  std::vector<std::string> unknown;
  for (const std::string& label : study.labels) {
    const std::string name =
        absl::StrCat("sub-", absl::StripSuffix(absl::StripPrefix(label, "sub-"), "/"));
    if (chosen.insert(name).second && !std::ranges::binary_search(all, name)) {
      unknown.push_back(name);
    }
  }
  if (!unknown.empty()) {
    return Invalid(study.in, " has no participant ", absl::StrJoin(unknown, ", "),
                   "; its first is ", all[0]);
  }
  return std::vector(chosen.begin(), chosen.end());
}

// Training a model again changes neither its name nor its version.
std::string ChecksumOfModels(const std::string& folder) {
  std::set<std::string> checksums;
  std::error_code error;
  for (fs::recursive_directory_iterator
           entry(folder, fs::directory_options::follow_directory_symlink, error),
       end;
       !error && entry != end; entry.increment(error)) {
    checksums.insert(ChecksumOfFile(entry->path()).value_or(""));
  }
  return absl::StrJoin(checksums, "");
}

// All but the sources that decides a result.
std::string RecipeOf(const DenoiseSettings& settings, const ModelInfo& model) {
  Job job = settings.job;
  job.frame_mode = settings.frames.value_or(FrameMode::kJointIfSupported);
  const InputSettings& inputs = settings.inputs;
  return absl::StrJoin(
      std::tuple(Version(), model.name, model.version, model.description, SettingsToJson(job),
                 settings.type ? static_cast<int>(*settings.type) : -1, inputs.ignore_geometry,
                 inputs.phase_range ? inputs.phase_range->ToString() : ""),
      "\n");
}

// Results whose scans are gone, or are no longer scans. Nothing is ever removed.
std::vector<Note> FindOrphans(const fs::path& out, const Study& study,
                              const std::vector<std::string>& participants) {
  std::set<fs::path> planned;
  for (const auto& [scan, result] : study.results) planned.insert(result);
  std::vector<Note> orphans;
  for (const Scan& scan : ListImages(out, participants).scans) {
    if (scan.name.IsDenoised() && !planned.contains(scan.path)) {
      orphans.push_back({scan.path, "this earlier result no longer has a scan in the source"});
    }
  }
  return orphans;
}

// A run keeps all of its results open until they appear, and may have dozens of echoes.
void RaiseOpenFileLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

class Command {
 public:
  Command(const Folders& folders, const Study& study, const DenoiseSettings& settings,
          Connection& connection, const std::stop_token& stop)
      : folders_(folders),
        study_(study),
        settings_(settings),
        models_checksum_(ChecksumOfModels(connection.settings().models)),
        batch_(study.runs.size(), settings, connection, stop),
        outcomes_(study.runs.size()) {}

  absl::Status Run(const std::vector<std::string>& participants) {
    Console& console = batch_.console();
    for (const Note& note : study_.left) {
      console.Say(absl::StrCat((folders_.in / note.path).string(), ": left alone: ", note.text));
    }
    for (const std::string& warning : study_.warnings) console.Warn(warning);
    for (const Note& note : study_.failed) console.Complain(Invalid(note.text));
    const size_t succeeded = batch_.Run([&](size_t index) {
      const fs::path first = folders_.in / study_.runs[index].echoes[0].image.path;
      outcomes_[index] = CatchOutOfMemory(first, [&] { return Update(index); });
      if (!outcomes_[index].ok()) ++finished_;
      return outcomes_[index];
    });
    {
      const Descriptor lock = LockDerivative(folders_.out);
      if (!batch_.ended_early()) {
        ABSL_RETURN_IF_ERROR(SaveNotes(folders_.out, participants, TakeNotes(participants)));
      }
      ABSL_RETURN_IF_ERROR(WritePage(folders_.out));
    }
    console.Say(absl::StrFormat("Runs denoised: %d. Up to date: %d. Images left alone: %d. See %s",
                                succeeded - current_, current_.load(), study_.left.size(),
                                (folders_.out / kPageName).string()));
    const size_t total = study_.runs.size() + study_.failed.size();
    if (succeeded == total) return absl::OkStatus();
    return absl::AbortedError(
        absl::StrCat(total - succeeded, " of ", total, " runs were not denoised"));
  }

 private:
  absl::Status Update(size_t index) {
    const bids::Run& run = study_.runs[index];
    ABSL_ASSIGN_OR_RETURN(const Sources sources, Sources::Read(folders_, study_, run));
    ABSL_ASSIGN_OR_RETURN(const ModelInfo* model, batch_.Model());
    if (model->outputs[0] != "denoised") {
      return batch_.GiveUp(Invalid("the model '", model->name, "' returns maps, not its input ",
                                   "denoised; use `stillvox denoise` for it"));
    }
    const std::string checksum = sources.Checksum(RecipeOf(settings_, *model) + models_checksum_);
    std::string line = (folders_.out / run.echoes[0].image.Result()).string() + ": up to date";
    if (!settings_.files.force && IsUpToDate(folders_.out, run, checksum)) {
      ++current_;
    } else {
      ABSL_ASSIGN_OR_RETURN(
          line, DenoiseRun({folders_, settings_, batch_}, run, sources, checksum, index));
    }
    batch_.console().Say(absl::StrCat("[", ++finished_, "/", study_.runs.size(), "] ", line));
    return absl::OkStatus();
  }

  Notes TakeNotes(const std::vector<std::string>& participants) {
    Notes notes{study_.failed, study_.left};
    for (size_t i = 0; i < outcomes_.size(); ++i) {
      if (outcomes_[i].ok()) continue;
      for (const Scan* scan : study_.runs[i].Scans()) {
        const std::string own = (folders_.in / scan->path).string() + ": ";
        notes.failed.push_back(
            {scan->path, std::string(absl::StripPrefix(outcomes_[i].message(), own))});
      }
    }
    for (const Note& note : FindOrphans(folders_.out, study_, participants)) {
      batch_.console().Warn(absl::StrCat((folders_.out / note.path).string(), ": ", note.text));
      notes.left.push_back(note);
    }
    return notes;
  }

  const Folders& folders_;
  const Study& study_;
  const DenoiseSettings& settings_;
  const std::string models_checksum_;
  Batch batch_;
  std::vector<absl::Status> outcomes_;  // Of each run.
  std::atomic<size_t> finished_ = 0;
  std::atomic<size_t> current_ = 0;
};

absl::Status TryStudy(const StudySettings& request, const DenoiseSettings& settings,
                      Connection& connection, const std::stop_token& stop) {
  const Folders folders{request.in, request.out};
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> participants, ChooseParticipants(request));
  const Study study = PlanStudy(folders.in, participants);
  if (!study.runs.empty()) {
    ABSL_RETURN_IF_ERROR(connection.Start());
  } else if (study.failed.empty()) {
    // A participant may have nothing but EEG, and must not fail a cluster's array of jobs.
    Console(0, false).Warn(request.in + " has no MR scan to denoise for these participants");
  }
  ABSL_RETURN_IF_ERROR(PrepareDerivative(folders));
  RaiseOpenFileLimit();
  return Command(folders, study, settings, connection, stop).Run(participants);
}

}  // namespace

bool DenoiseStudy(const StudySettings& study, const DenoiseSettings& settings,
                  Connection& connection, const std::stop_token& stop) {
  const absl::Status status = TryStudy(study, settings, connection, stop);
  if (!status.ok()) PrintError(status);
  return status.ok();
}

}  // namespace stillvox::client::bids
