#include "client/cli/plan.h"

#include <filesystem>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/formats/image.h"
#include "client/formats/signature.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

namespace fs = std::filesystem;

// The same string for every spelling of a path, through links too.
std::string Identity(const std::string& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : resolved.string();
}

// The name beside a magnitude's, as BIDS has it or else with _phase at its end.
std::string PhaseNameFor(const std::string& magnitude) {
  const std::string name = fs::path(magnitude).filename();
  const std::string_view stem = WithoutExtension(name);
  const std::string changed =
      absl::StrContains(stem, "_part-mag")
          ? absl::StrReplaceAll(stem, {{"_part-mag", "_part-phase"}})
          : absl::StrCat(absl::StripSuffix(absl::StripSuffix(stem, "_magnitude"), "_mag"),
                         "_phase");
  return fs::path(magnitude).replace_filename(changed + name.substr(stem.size()));
}

class Planner {
 public:
  explicit Planner(const FileSettings& settings) : settings_(settings) {}

  // Notes the files that `input` makes the command read, and says what format it has.
  absl::StatusOr<Format> AddInputs(const std::string& input) {
    for (const std::string& pattern :
         {settings_.sigma_map, settings_.mask, settings_.g_factor, settings_.phase}) {
      if (!pattern.empty()) AddInput(Expand(pattern, input)).IgnoreError();
    }
    return AddInput(input);
  }

  absl::StatusOr<Task> MakeTask(const std::string& input, Format format, const std::string& out) {
    Task task{input, Expand(settings_.sigma_map, input), Expand(settings_.mask, input),
              Expand(settings_.g_factor, input), Expand(settings_.phase, input)};
    std::vector<MapFile> maps = {{"", out}};
    if (!settings_.noise_map.empty()) maps.push_back({"sigma", settings_.noise_map});
    if (!settings_.residual.empty()) maps.push_back({"residual", settings_.residual});
    for (const std::string& map : settings_.maps) {
      const size_t equals = map.find('=');
      if (equals == 0 || equals == std::string::npos) {
        return Invalid("--map is '", map, "'; write it as NAME=FILE");
      }
      maps.push_back({map.substr(0, equals), map.substr(equals + 1)});
    }
    for (MapFile& map : maps) {
      if (!map.name.empty()) map.path = Expand(map.path, input);
      ABSL_RETURN_IF_ERROR(ClaimImage(map, format, input));
    }
    ABSL_RETURN_IF_ERROR(ClaimSidecars(maps[0], input));
    if (!task.phase.empty()) {
      task.phase_out.path =
          settings_.phase_out.empty() ? PhaseNameFor(out) : Expand(settings_.phase_out, input);
      ABSL_RETURN_IF_ERROR(ClaimImage(task.phase_out, format, input));
      ABSL_RETURN_IF_ERROR(ClaimSidecars(task.phase_out, task.phase));
    }
    task.outputs = std::move(maps);
    task.provenance = settings_.provenance;
    task.report = Expand(settings_.report, input);
    if (!task.report.empty()) {
      if (!absl::EndsWithIgnoreCase(task.report, ".png")) {
        return Invalid(task.report, ": the report is a picture; end its name with .png");
      }
      ABSL_RETURN_IF_ERROR(Claim(task.report, input));
      ABSL_RETURN_IF_ERROR(CheckNotForeign(task.report, task.report));
    }
    return task;
  }

 private:
  static std::string Expand(const std::string& pattern, const std::string& input) {
    const std::string name = fs::path(input).filename();
    return absl::StrReplaceAll(pattern, {{"{}", WithoutExtension(name)}});
  }

  absl::StatusOr<Format> AddInput(const std::string& path) {
    inputs_.insert(Identity(path));
    // A pipe can be read only once.
    if (std::error_code ignored; fs::is_fifo(path, ignored)) return Format::kNifti;
    ABSL_ASSIGN_OR_RETURN(const ImageInfo info, ReadImageInfo(path));
    inputs_.insert({Identity(info.files.header), Identity(info.files.voxels)});
    return info.files.format;
  }

  absl::Status ClaimImage(MapFile& map, Format format, const std::string& input) {
    ABSL_ASSIGN_OR_RETURN(map.files, NameOutput(map.path, format));
    for (const std::string& path : std::set{map.files.header, map.files.voxels}) {
      ABSL_RETURN_IF_ERROR(Claim(path, input));
    }
    return CheckNotForeign(map.files.header, map.files.voxels);
  }

  absl::Status ClaimSidecars(MapFile& map, const std::string& image) {
    map.sidecars = FindSidecars(image, map.path);
    for (const auto& [source, copy] : map.sidecars) {
      // a.nii and a.mif share theirs.
      if (!sidecars_.emplace(Identity(source), Identity(copy)).second) continue;
      ABSL_RETURN_IF_ERROR(Claim(copy, source));
      if (!settings_.force && !HoldsNothing(copy)) {
        return Invalid(copy, " exists, and differs from ", source, "; overwrite it with --force");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Claim(const std::string& path, const std::string& input) {
    const std::string identity = Identity(path);
    if (!settings_.force && inputs_.contains(identity)) {
      return Invalid(path, " is an input; choose another output, or overwrite it with --force");
    }
    const auto [earlier, added] = outputs_.emplace(identity, input);
    if (added) return CheckWritable(path);
    if (earlier->second == input) return Invalid(path, " is named as an output twice");
    return Invalid(path, " would be written for both ", earlier->second, " and ", input,
                   "; give the inputs different names, and put {} in the names of other outputs");
  }

  // `stillvox denoise *.nii` in a folder of two scans must not destroy the second.
  absl::Status CheckNotForeign(const std::string& header, const std::string& voxels) const {
    if (settings_.force || IsReplaceable(header, voxels)) return absl::OkStatus();
    std::error_code ignored;
    return Invalid(fs::exists(voxels, ignored) ? voxels : header,
                   " exists, and is not as stillvox wrote it; overwrite it with --force, or "
                   "denoise several inputs with --out-dir");
  }

  const FileSettings& settings_;
  std::set<std::string> inputs_;
  std::map<std::string, std::string> outputs_;  // Each with the input that it is for.
  std::set<std::pair<std::string, std::string>> sidecars_;
};

}  // namespace

absl::StatusOr<std::vector<absl::StatusOr<Task>>> Plan(const FileSettings& settings) {
  std::vector<std::string> inputs = settings.paths;
  std::string folder = settings.out_dir;
  std::string single_output;
  std::error_code error;
  if (folder.empty()) {
    if (inputs.size() < 2) return Invalid("name an output after the input, or use --out-dir");
    const bool is_folder = inputs.back().ends_with('/') || fs::is_directory(inputs.back(), error);
    if (!is_folder && inputs.size() > 2) {
      return Invalid("with several inputs, name a folder for the results with --out-dir");
    }
    (is_folder ? folder : single_output) = inputs.back();
    inputs.pop_back();
  }

  Planner planner(settings);
  std::vector<absl::StatusOr<Format>> formats;
  formats.reserve(inputs.size());
  for (const std::string& input : inputs) formats.push_back(planner.AddInputs(input));
  std::vector<absl::StatusOr<Task>> tasks;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!formats[i].ok()) {
      tasks.emplace_back(formats[i].status());
      continue;
    }
    std::string out = single_output;
    if (!folder.empty()) {
      fs::create_directories(folder, error);
      if (error) return Invalid(folder, ": cannot create the folder: ", error.message());
      out = fs::path(folder) / fs::path(inputs[i]).filename();
      // A NIfTI input may have been named by its stem, or not be named as NIfTI at all.
      if (*formats[i] != Format::kBart && WithoutExtension(out) == out) out += ".nii.gz";
    }
    ABSL_ASSIGN_OR_RETURN(tasks.emplace_back(), planner.MakeTask(inputs[i], *formats[i], out));
  }
  return tasks;
}

}  // namespace stillvox::client
