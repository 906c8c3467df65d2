#include "client/cli/bids/page.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/cli/bids/files.h"
#include "client/cli/bids/pictures.h"
#include "client/cli/bids/record.h"
#include "client/library/errors.h"

namespace stillvox::client::bids {
namespace {

constexpr size_t kMinPeers = 3;
constexpr double kOutlierScore = 3;
// Of the logarithm of SNR, so that a small difference in a very even study is no outlier.
constexpr double kMinSpread = 0.1;

constexpr char kHead[] = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="script-src 'none'">
<style>
body { max-width: 1464px; margin: 2em auto; padding: 0 1em; background: #141414; color: #ddd;
       font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h2 { margin-top: 1.6em; }
h3 { margin: 0; font-size: 1em; }
h3, code { font-family: ui-monospace, monospace; }
article { margin: 1.2em 0; padding-left: 12px; border-left: 4px solid #444; }
article p { margin: .2em 0 .4em; }
article div { display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); gap: 4px; }
figure { margin: 0; }
figcaption, small { color: #999; font-size: .9em; }
img { display: block; width: 100%; height: auto; }
.outlier { border-color: #fb4; }
.outlier strong, #failed { color: #fb4; }
</style>
)";

constexpr char kGuide[] = R"(<p><small>Sigma is the noise level, in the scan's own units. SNR is the
mean of the tissue over sigma. An outlier's SNR is far from that of the study's other scans of its
kind; the rest follow from the lowest SNR up. The residual is before minus after, from &minus;3 to +3
sigma. It should look like noise: anatomy in it was removed. Air is bright in it where the Rician
bias was taken off.</small></p>
)";

struct Entry {
  Scan result;
  std::string source;
  Json record;
  double sigma = 0;
  double snr = INFINITY;
  double usual_snr = 0;  // Among scans of its kind.
  double score = 0;      // Zero unless it is an outlier.
};

std::string Escape(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

double NumberOf(const Json& value) { return value.is_number() ? value.get<double>() : 0; }

absl::StatusOr<std::vector<Entry>> ReadEntries(const fs::path& out, const Notes& notes) {
  std::set<fs::path> noted;
  for (const Note& note : notes.failed) noted.insert(note.path);
  for (const Note& note : notes.left) noted.insert(note.path);
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> participants, ListParticipants(out));
  std::vector<Entry> entries;
  for (const Scan& scan : ListImages(out, participants).scans) {
    if (scan.sidecars.empty()) continue;
    const Json sidecar = ReadJson(out / scan.sidecars.back()).value_or(Json());
    const Json& record = Field(sidecar, kRecordKey);
    const Json& sources = Field(sidecar, "Sources");
    if (!record.contains("SignalLevel") || sources.empty()) continue;
    Entry entry{scan, std::string(absl::StripPrefix(TextOf(sources.front()), kRawUri)), record,
                NumberOf(Field(record, "NoiseLevel"))};
    // Such a result is left from an earlier run.
    if (noted.contains(entry.source) || noted.contains(scan.path)) continue;
    if (entry.sigma > 0) entry.snr = NumberOf(record["SignalLevel"]) / entry.sigma;
    entries.push_back(std::move(entry));
  }
  return entries;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// Scanners scale each scan as they like, and each protocol has an SNR of its own.
void Rank(std::vector<Entry>& entries) {
  std::map<std::string, std::vector<Entry*>> kinds;
  for (Entry& entry : entries) {
    const Name kind = entry.result.name.Without({"sub", "ses", "run"});
    kinds[entry.result.Datatype() + "/" + kind.Stem()].push_back(&entry);
  }
  for (const auto& [kind, peers] : kinds) {
    if (peers.size() < kMinPeers) continue;
    std::vector<double> distances;
    for (const Entry* peer : peers) distances.push_back(std::log(std::clamp(peer->snr, 1e-3, 1e6)));
    const double median = Median(distances);
    for (double& distance : distances) distance = std::abs(distance - median);
    const double spread = std::max(1.4826 * Median(distances), kMinSpread);
    for (size_t i = 0; i < peers.size(); ++i) {
      peers[i]->usual_snr = std::exp(median);
      if (distances[i] > kOutlierScore * spread) peers[i]->score = distances[i] / spread;
    }
  }
  std::ranges::stable_sort(entries, {},
                           [](const Entry& entry) { return std::pair(-entry.score, entry.snr); });
}

void AddEntry(const Entry& entry, std::string& page) {
  const Json& record = entry.record;
  absl::StrAppend(&page, entry.score > 0 ? "<article class=\"outlier\">" : "<article>", "\n<h3>",
                  Escape(entry.source), "</h3>\n<p>");
  if (entry.score > 0) {
    absl::StrAppendFormat(&page, "<strong>Outlier: the median SNR of its kind is %.1f.</strong> ",
                          entry.usual_snr);
  }
  absl::StrAppend(&page, entry.sigma > 0
                             ? absl::StrFormat("Sigma %.4g, SNR %.1f", entry.sigma, entry.snr)
                             : "No noise level");
  absl::StrAppendFormat(
      &page, " <small>%s, %s noise%s%s; model %s version %.0f</small></p>\n<div>\n",
      Field(record, "NoiseLevelEstimated") == true ? "estimated" : "given",
      Field(record, "NoiseModel") == "rician" ? "Rician" : "Gaussian",
      Field(record, "Complex") == true ? ", with its phase" : "",
      Field(record, "JointFrames") == true ? ", joint frames" : "",
      Escape(TextOf(Field(record, "Model"))), NumberOf(Field(record, "ModelVersion")));
  for (const char* picture : kPictures) {
    absl::StrAppendFormat(&page,
                          "<figure><img loading=\"lazy\" width=\"%d\" height=\"%d\" alt=\"%s\" "
                          "src=\"%s\"><figcaption>%s</figcaption></figure>\n",
                          kPictureWidth, kPictureHeight, picture,
                          PercentEncode(PictureOf(entry.result.path, picture)), picture);
  }
  page += "</div>\n</article>\n";
}

void AddNotes(std::string_view heading, const std::vector<Note>& notes, std::string& page) {
  if (notes.empty()) return;
  absl::StrAppend(&page, heading, "\n<ul>\n");
  for (const Note& note : notes) {
    absl::StrAppend(&page, "<li><code>", Escape(note.path.native()), "</code>: ", Escape(note.text),
                    "</li>\n");
  }
  page += "</ul>\n";
}

}  // namespace

absl::Status WritePage(const fs::path& out) {
  const Notes notes = LoadNotes(out);
  ABSL_ASSIGN_OR_RETURN(std::vector<Entry> entries, ReadEntries(out, notes));
  Rank(entries);
  const std::string title =
      Escape(TextOf(Field(ReadJson(out / "dataset_description.json").value_or(Json()), "Name")));
  std::string page = absl::StrCat(kHead, "<title>", title, "</title>\n<h1>", title, "</h1>\n");
  absl::StrAppendFormat(
      &page, "<p>Scans: %d. Outliers: %d. Failed: %d. Left alone: %d.</p>\n%s", entries.size(),
      std::ranges::count_if(entries, [](const Entry& entry) { return entry.score > 0; }),
      notes.failed.size(), notes.left.size(), kGuide);
  AddNotes("<h2 id=\"failed\">Failed</h2>", notes.failed, page);
  page += "<h2>Scans</h2>\n";
  for (const Entry& entry : entries) AddEntry(entry, page);
  AddNotes("<h2 id=\"left\">Left alone</h2>", notes.left, page);
  return UpdateFile(out / kPageName, page + "</html>\n");
}

}  // namespace stillvox::client::bids
