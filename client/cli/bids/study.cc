#include "client/cli/bids/study.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/bids/files.h"
#include "client/cli/sidecars.h"
#include "client/formats/reorientation.h"

namespace stillvox::client::bids {
namespace {

using Words = std::set<std::string>;

// Whatever is not known to be an acquired image is left alone.
const std::map<std::string, Words> kScans = {
    {"anat",
     {"T1w", "T2w", "PDw", "T2starw", "FLAIR", "inplaneT1", "inplaneT2", "PDT2", "angio", "FLASH",
      "MEGRE", "MESE", "VFA", "IRT1", "MP2RAGE", "MPM", "MTS", "MTR"}},
    {"dwi", {"dwi", "sbref"}},
    {"fmap", {"epi", "m0scan"}},
    {"func", {"bold", "cbv", "sbref", "phase"}},
    {"perf", {"asl", "m0scan"}}};
const Words kMasks = {"mask", "defacemask", "dseg", "probseg", "roi"};
const Words kMaps = {"ADC", "FA", "colFA", "expADC", "trace", "MTsat", "T1rho", "UNIT1"};
// By which DICOM's ImageType marks what a scanner has computed.
const Words kMapTypes = {"ADC", "EADC", "EXP", "FA", "COLFA", "TENSOR", "TRACEW", "CBF", "RCBF"};

// Empty for a scan that is to be denoised. An unreadable sidecar fails later, with its run.
std::string ReasonToLeave(const fs::path& root, const Scan& scan) {
  const std::string& suffix = scan.name.suffix;
  if (kMasks.contains(suffix)) return "it is a mask or a segmentation";
  if (scan.Datatype() == "fmap" && !kScans.at("fmap").contains(suffix)) {
    return "it is part of a field map";
  }
  if (kMaps.contains(suffix) || suffix.ends_with("map")) return "it is a fitted or computed map";
  if (suffix == "T2star" || suffix == "PD") return "its deprecated suffix may mean a fitted map";
  if (!kScans.contains(scan.Datatype()) || !kScans.at(scan.Datatype()).contains(suffix)) {
    return absl::StrCat("BIDS has no MR scan '", suffix, "' in a folder '", scan.Datatype(), "'");
  }
  if (scan.name.IsDenoised()) return "it is denoised already";
  const Json metadata = ReadMetadata(root, scan).value_or(Json());
  for (const Json& value : Field(metadata, "ImageType")) {
    const std::string type = absl::AsciiStrToUpper(TextOf(value));
    if (kMapTypes.contains(type) || type == "T1 MAP" || type == "T2 MAP") {
      return absl::StrCat("its ImageType, ", type, ", is that of a computed map");
    }
  }
  for (const auto& [table, copy] : scan.tables) {
    if (table.extension() == ".tsv" &&
        absl::StrContains(ReadText(root / table).value_or(""), "\ncbf")) {
      return "it holds a fitted map of blood flow";
    }
  }
  return "";
}

// The paths of the images that this one could be the second part of, the likeliest first. They have
// no extension.
std::vector<fs::path> FirstPartsOf(const Scan& scan) {
  std::vector<Name> names;
  const auto with_part = [&](const char* label) {
    for (auto& entity : names.emplace_back(scan.name).entities) {
      if (entity.first == "part") entity.second = label;
    }
  };
  if (scan.name.Label("part") == "imag") with_part("real");
  if (scan.name.Label("part") == "phase") {
    with_part("mag");
    names.push_back(scan.name.Without({"part"}));
  }
  // As BIDS named it before it had parts.
  if (scan.name.suffix == "phase") names.emplace_back(scan.name).suffix = "bold";
  std::vector<fs::path> paths;
  paths.reserve(names.size());
  for (const Name& name : names) paths.push_back(scan.path.parent_path() / name.Stem());
  return paths;
}

// By path without extension.
std::map<fs::path, Echo> PairParts(const fs::path& root, std::vector<Scan> scans, Study& study) {
  std::map<fs::path, Echo> echoes;
  for (Scan& scan : scans) {
    const fs::path stem = scan.path.parent_path() / scan.name.Stem();
    if (const std::string reason = ReasonToLeave(root, scan); !reason.empty()) {
      study.left.push_back({scan.path, reason});
    } else if (echoes.contains(stem)) {
      study.failed.push_back(
          {scan.path,
           absl::StrCat((root / scan.path).string(), ": it is a second image with the name of ",
                        echoes[stem].image.path.filename().string(), "; remove one of them")});
    } else {
      echoes[stem].image = std::move(scan);
    }
  }
  for (auto second = echoes.begin(); second != echoes.end();) {
    const Scan& scan = second->second.image;
    const bool is_phase = scan.name.Label("part") == "phase" || scan.name.suffix == "phase";
    const std::vector<fs::path> firsts = FirstPartsOf(scan);
    const auto first = std::ranges::find_if(
        firsts, [&](const fs::path& path) { return echoes.contains(path) && !echoes[path].phase; });
    if (first != firsts.end()) {
      (is_phase ? echoes[*first].phase : echoes[*first].imaginary) = scan;
    } else if (is_phase) {
      study.left.push_back({scan.path, "it is a phase without a magnitude"});
    }
    second = is_phase || first != firsts.end() ? echoes.erase(second) : std::next(second);
  }
  return echoes;
}

// A header that cannot be read fails later, with its run.
bool CanJoin(const fs::path& root, const Echo& one, const Echo& other) {
  if (one.phase.has_value() != other.phase.has_value() ||
      one.imaginary.has_value() != other.imaginary.has_value()) {
    return false;
  }
  const absl::StatusOr<ImageInfo> a = ReadImageInfo(root / one.image.path);
  const absl::StatusOr<ImageInfo> b = ReadImageInfo(root / other.image.path);
  return !a.ok() || !b.ok() ||
         (DescribeExtents(a->extents) == DescribeExtents(b->extents) &&
          a->encoding.complex == b->encoding.complex &&
          FindReorientation(*a, *b) == Reorientation());
}

void AddRuns(const fs::path& root, std::vector<Echo> echoes, Study& study) {
  std::ranges::sort(echoes, {}, [](const Echo& echo) {
    const std::string label = echo.image.name.Label("echo");
    return std::pair(label.size(), label);
  });
  std::vector<Run> runs;
  for (Echo& echo : echoes) {
    auto run = std::ranges::find_if(
        runs, [&](const Run& known) { return CanJoin(root, known.echoes[0], echo); });
    if (run == runs.end() && !runs.empty()) {
      study.warnings.push_back(absl::StrCat(
          (root / echo.image.path).string(), " has another grid, length or set of parts than ",
          runs[0].echoes[0].image.path.filename().string(), ", so they are denoised apart"));
    }
    (run == runs.end() ? runs.emplace_back() : *run).echoes.push_back(std::move(echo));
  }
  std::ranges::move(runs, std::back_inserter(study.runs));
}

}  // namespace

std::vector<const Scan*> Run::Scans() const {
  std::vector<const Scan*> scans;
  for (const Echo& echo : echoes) {
    scans.push_back(&echo.image);
    if (echo.phase) scans.push_back(&*echo.phase);
    if (echo.imaginary) scans.push_back(&*echo.imaginary);
  }
  return scans;
}

Study PlanStudy(const fs::path& root, const std::vector<std::string>& participants) {
  Listing listing = ListImages(root, participants);
  Study study{.left = std::move(listing.left), .failed = std::move(listing.failed)};
  std::map<std::pair<fs::path, bool>, std::vector<Echo>> acquisitions;
  for (auto& [stem, echo] : PairParts(root, std::move(listing.scans), study)) {
    // An image without an echo, beside some with one, was combined from those.
    const Name& name = echo.image.name;
    acquisitions[{stem.parent_path() / name.Without({"echo"}).Stem(), name.Label("echo").empty()}]
        .push_back(std::move(echo));
  }
  for (auto& [key, echoes] : acquisitions) AddRuns(root, std::move(echoes), study);
  for (const Run& run : study.runs) {
    for (const Scan* scan : run.Scans()) study.results[scan->path] = scan->Result();
  }
  std::ranges::sort(study.left, {}, &Note::path);
  return study;
}

}  // namespace stillvox::client::bids
