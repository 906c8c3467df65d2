#include "client/cli/bids/record.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/strip.h"
#include "client/cli/bids/files.h"
#include "client/cli/bids/pictures.h"
#include "client/formats/names.h"
#include "client/library/errors.h"

namespace stillvox::client::bids {
namespace {

fs::path SidecarOf(const Scan& scan) {
  return absl::StrCat(WithoutExtension(scan.Result().native()), ".json");
}

// A file that has a result is referred to by that, and any other in the source dataset.
void Redirect(const Study& study, const Scan& scan, bool intended_for, Json& value) {
  const std::string text = TextOf(value);
  std::string_view rest = text;
  fs::path path;
  if (absl::ConsumePrefix(&rest, "bids::")) {
    path = rest;
  } else if (intended_for && !text.empty() && !text.starts_with("bids:")) {
    path = text.starts_with("sub-") ? fs::path(text) : fs::path(scan.Participant()) / text;
  } else {
    return;
  }
  // Other participants' results depend on the labels that a command was given.
  const bool has_result = study.results.contains(path) && *path.begin() == scan.Participant();
  value = has_result ? "bids::" + study.results.at(path).string()
                     : absl::StrCat(kRawUri, path.string());
}

// Of all but the sidecars. `locate` says where a file can be read.
template <typename Locate>
absl::StatusOr<std::string> ChecksumOfResults(const fs::path& out, const Run& run, Locate locate) {
  std::vector<fs::path> paths;
  for (const Scan* scan : run.Scans()) {
    paths.push_back(scan->Result());
    for (const auto& [table, copy] : scan->tables) paths.push_back(copy);
  }
  for (const Echo& echo : run.echoes) {
    for (const char* picture : kPictures) paths.push_back(PictureOf(echo.image.Result(), picture));
  }
  std::string all;
  for (const fs::path& path : paths) {
    ABSL_ASSIGN_OR_RETURN(const std::string checksum, ChecksumOfFile(locate(out / path)));
    all += checksum;
  }
  return ChecksumOfText(all);
}

}  // namespace

absl::StatusOr<Sources> Sources::Read(const Folders& folders, const Study& study, const Run& run) {
  Sources sources;
  for (const Scan* scan : run.Scans()) {
    ABSL_ASSIGN_OR_RETURN(Json metadata, ReadMetadata(folders.in, *scan));
    for (const auto& item : metadata.items()) {
      // A value that is no list iterates over itself.
      for (Json& value : item.value()) Redirect(study, *scan, item.key() == "IntendedFor", value);
    }
    sources.metadata[scan->path] = FormatJson(metadata);
    ABSL_ASSIGN_OR_RETURN(sources.checksums[scan->path], ChecksumOfFile(folders.in / scan->path));
    for (const auto& [table, copy] : scan->tables) {
      ABSL_ASSIGN_OR_RETURN(sources.checksums[copy], ChecksumOfFile(folders.in / table));
    }
  }
  return sources;
}

std::string Sources::Checksum(const std::string& recipe) const {
  std::string all = recipe;
  for (const auto& [path, text] : metadata) absl::StrAppend(&all, path.string(), text);
  for (const auto& [path, checksum] : checksums) absl::StrAppend(&all, path.string(), checksum);
  return ChecksumOfText(all);
}

bool IsUpToDate(const fs::path& out, const Run& run, const std::string& checksum) {
  std::vector<std::string> recorded;
  for (const Scan* scan : run.Scans()) {
    const Json sidecar = ReadJson(out / SidecarOf(*scan)).value_or(Json());
    const Json& record = Field(sidecar, kRecordKey);
    if (TextOf(Field(record, "InputChecksum")) != checksum) return false;
    recorded.push_back(TextOf(Field(record, "OutputChecksum")));
  }
  const absl::StatusOr<std::string> found = ChecksumOfResults(out, run, std::identity());
  return found.ok() && std::ranges::count(recorded, *found) == std::ssize(recorded);
}

absl::Status AddSidecars(const fs::path& out, const Run& run, const Sources& sources,
                         const std::string& checksum, const std::vector<Findings>& findings,
                         OutputFiles& files) {
  ABSL_ASSIGN_OR_RETURN(
      const std::string results,
      ChecksumOfResults(out, run, [&](const fs::path& path) { return files.Locate(path); }));
  for (size_t i = 0; i < run.echoes.size(); ++i) {
    const Run alone{{run.echoes[i]}};
    for (const Scan* scan : alone.Scans()) {
      Json sidecar = Json::parse(sources.metadata.at(scan->path));
      Json& uris = sidecar["Sources"] = Json::array({absl::StrCat(kRawUri, scan->path.string())});
      for (const Scan* other : run.Scans()) {
        if (other->path != scan->path) uris.push_back(absl::StrCat(kRawUri, other->path.string()));
      }
      sidecar.emplace("Description", "Denoised by stillvox");
      sidecar.emplace("SkullStripped", false);
      Json& record = sidecar[kRecordKey] = Json::parse(findings[i].provenance.ToJson());
      if (scan == &alone.echoes[0].image) record["SignalLevel"] = findings[i].signal;
      record["InputChecksum"] = checksum;
      record["OutputChecksum"] = results;
      ABSL_RETURN_IF_ERROR(files.Add(out / SidecarOf(*scan), Concatenate(FormatJson(sidecar))));
    }
  }
  return absl::OkStatus();
}

}  // namespace stillvox::client::bids
