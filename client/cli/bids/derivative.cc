#include "client/cli/bids/derivative.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "client/cli/bids/files.h"
#include "client/cli/sidecars.h"
#include "client/formats/signature.h"
#include "client/library/errors.h"
#include "proto/version.h"

namespace stillvox::client::bids {
namespace {

constexpr char kDescriptionName[] = "dataset_description.json";
constexpr char kStateName[] = ".stillvox";
constexpr char kReadme[] = R"(MR scans that `stillvox bids` has denoised.

Each sidecar names its scan's sources, and has the model, the settings and the noise level under
"Stillvox". report.html shows every scan before and after, and lists the images that have no result.
Events, participants and whatever else was not denoised are in the source dataset.
)";

// Empty if there is none yet.
absl::StatusOr<Json> ReadOwnDescription(const fs::path& out) {
  if (HoldsNothing(out / kDescriptionName)) return Json::object();
  ABSL_ASSIGN_OR_RETURN(Json description, ReadJson(out / kDescriptionName));
  const Json& programs = Field(description, "GeneratedBy");
  if (programs.empty() || Field(programs.front(), "Name") != "stillvox") {
    return Invalid(out.string(), " holds a dataset that stillvox did not write; name a new folder ",
                   "for the results, such as derivatives/stillvox in the source");
  }
  return description;
}

// For a folder without a description, which another command may be filling just now.
absl::Status CheckUnused(const fs::path& out) {
  fs::path foreign = HoldsNothing(out / kPageName) ? "" : kPageName;
  const std::vector<std::string> none;
  for (const Scan& scan : ListImages(out, ListParticipants(out).value_or(none)).scans) {
    if (!scan.name.IsDenoised()) foreign = scan.path;
  }
  if (std::error_code ignored; foreign.empty() || fs::exists(out / kStateName, ignored)) {
    return absl::OkStatus();
  }
  return Invalid((out / foreign).string(),
                 " exists, and stillvox did not write it; name a new folder for the results");
}

// Keys that the user has added or changed stay, but for those that say what made the dataset.
absl::Status Describe(const Folders& folders, const fs::path& way_down, Json description) {
  const Json source = ReadJson(folders.in / kDescriptionName).value_or(Json());
  const std::string name = TextOf(Field(source, "Name"));
  description.emplace("Name", name.empty() ? "Denoised scans" : name + ", denoised");
  description.emplace("BIDSVersion", "1.10.0");
  description["DatasetType"] = "derivative";
  const Json program = {{"Name", "stillvox"}, {"Version", Version()}};
  Json& programs = description["GeneratedBy"];
  if (!programs.is_array()) programs = Json::array();
  programs[0] = program;

  // Inside the source, the link stays true when the study is moved.
  std::error_code ignored;
  const std::string link = *way_down.begin() == ".."
                               ? "file://" + PercentEncode(fs::canonical(folders.in, ignored))
                               : fs::relative(folders.in, folders.out, ignored).string();
  Json& links = description["DatasetLinks"];
  if (!links.is_object()) links = Json::object();
  links["raw"] = link;
  if (const std::string doi = TextOf(Field(source, "DatasetDOI")); !doi.empty()) {
    description.emplace("SourceDatasets", Json::array({{{"DOI", doi}}}));
  }
  return UpdateFile(folders.out / kDescriptionName, FormatJson(description));
}

// BIDS 1.11 has no name for a derivative's gradient tables, and tools look for them under their
// image's. The validator still finds these, and checks them against the image.
absl::Status ListExtras(const fs::path& out) {
  const std::string old = ReadText(out / ".bidsignore").value_or("");
  std::string text = old.empty() || old.ends_with('\n') ? old : old + "\n";
  for (const char* pattern : {kPageName, kFiguresName, "*.bval", "*.bvec"}) {
    if (!absl::StrContains(old, pattern)) absl::StrAppend(&text, pattern, "\n");
  }
  return UpdateFile(out / ".bidsignore", text);
}

}  // namespace

absl::Status PrepareDerivative(const Folders& folders) {
  std::error_code error;
  const fs::path way_down = fs::relative(fs::absolute(folders.out, error), folders.in, error);
  if (way_down.empty()) return Invalid(folders.out.string(), ": cannot use it: ", error.message());
  if (way_down == "." || way_down.string().starts_with("sub-")) {
    return Invalid(folders.out.string(), " is the source dataset, or a part of it; name another ",
                   "folder for the results, such as ",
                   (folders.in / "derivatives/stillvox").string());
  }
  ABSL_ASSIGN_OR_RETURN(Json description, ReadOwnDescription(folders.out));
  if (description.empty()) {
    ABSL_RETURN_IF_ERROR(CheckUnused(folders.out));
  }
  ABSL_RETURN_IF_ERROR(CreateFolder(folders.out / kStateName));
  ABSL_RETURN_IF_ERROR(Describe(folders, way_down, std::move(description)));
  if (HoldsNothing(folders.out / "README") && HoldsNothing(folders.out / "README.md")) {
    ABSL_RETURN_IF_ERROR(UpdateFile(folders.out / "README", kReadme));
  }
  return ListExtras(folders.out);
}

Descriptor LockDerivative(const fs::path& out) {
  Descriptor lock(open((out / kStateName / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  // Where a file system has no locks, the page may lag until the next run. No result is at risk.
  flock(lock.get(), LOCK_EX);
  return lock;
}

absl::Status SaveNotes(const fs::path& out, const std::vector<std::string>& participants,
                       const Notes& notes) {
  std::map<std::string, Json> files;
  for (const Note& note : notes.failed) files[*note.path.begin()]["Failed"][note.path] = note.text;
  for (const Note& note : notes.left) files[*note.path.begin()]["Left"][note.path] = note.text;
  for (const std::string& participant : participants) {
    const fs::path path = out / kStateName / (participant + ".json");
    if (std::error_code ignored; files[participant].empty()) {
      fs::remove(path, ignored);
    } else {
      ABSL_RETURN_IF_ERROR(UpdateFile(path, FormatJson(files[participant])));
    }
  }
  return absl::OkStatus();
}

Notes LoadNotes(const fs::path& out) {
  std::set<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(out / kStateName, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == ".json") paths.insert(entry->path());
  }
  Notes notes;
  for (const fs::path& path : paths) {
    const Json file = ReadJson(path).value_or(Json());
    for (const auto& [key, list] : {std::pair("Failed", &notes.failed), {"Left", &notes.left}}) {
      for (const auto& item : Field(file, key).items()) {
        list->push_back({item.key(), TextOf(item.value())});
      }
    }
  }
  return notes;
}

}  // namespace stillvox::client::bids
