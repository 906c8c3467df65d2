#include "client/dicom/outcomes.h"

#include <algorithm>
#include <map>
#include <span>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace stillvox::client::dicom {
namespace {

struct Group {
  const Reason* reason = nullptr;
  std::vector<std::string> paths;
};

// By the reason's text, so that the order is fixed.
using Groups = std::map<std::string_view, Group>;

void Add(const Reason* reason, const Instance& instance, Groups& groups) {
  groups.try_emplace(reason->text, Group{reason}).first->second.paths.push_back(instance.path);
}

std::string Several(size_t count, std::string_view thing) {
  return absl::StrCat(count, " ", thing, count == 1 ? "" : "s");
}

std::vector<std::string> PathsOfImages(const Series& series) {
  std::vector<std::string> paths;
  for (const Instance* image : series.Images()) paths.push_back(image->path);
  return paths;
}

std::vector<Outcome> ListLeftOut(const Groups& groups, const Series* series) {
  // Files of no series are known only by their names.
  const size_t max_named = series == nullptr ? 10 : 1;
  std::vector<Outcome> outcomes;
  for (const auto& [text, group] : groups) {
    const size_t named = std::min(max_named, group.paths.size());
    std::string what = absl::StrJoin(std::span(group.paths).first(named), ", ");
    if (named < group.paths.size()) {
      absl::StrAppend(&what, " and ", Several(group.paths.size() - named, "more file"));
    }
    if (series != nullptr) what = absl::StrCat(series->Name(), " (", what, ")");
    outcomes.push_back({.kind = Outcome::Kind::kLeftOut,
                        .cause = group.reason->cause,
                        .message = absl::StrCat(what, ": left out: ", text),
                        .sources = group.paths});
  }
  return outcomes;
}

std::string Summarise(const StackResult& result) {
  const Provenance& made = result.provenance;
  std::string text = absl::StrCat(result.shape.x, "x", result.shape.y, "x", result.shape.z);
  if (result.shape.frames > 1) absl::StrAppend(&text, "x", result.shape.frames);
  absl::StrAppend(&text, made.joint_frames ? " joint" : "", made.complex ? " with phase" : "");
  // A model that has no use for sigma reports none.
  if (made.sigma == 0 && !made.sigma_estimated) return text;
  return absl::StrFormat("%s, %s noise, sigma %.4g%s", text,
                         made.noise_model == NoiseModel::kRician ? "Rician" : "Gaussian",
                         made.sigma, made.sigma_estimated ? " (estimated)" : "");
}

}  // namespace

std::vector<Outcome> DescribeFiles(const std::vector<Instance>& instances, const Series* series) {
  Groups groups;
  for (const Instance& instance : instances) {
    if (instance.left_out != nullptr) Add(instance.left_out, instance, groups);
  }
  std::vector<Outcome> outcomes = ListLeftOut(groups, series);
  for (const Instance& instance : instances) {
    if (instance.damage.ok()) continue;
    outcomes.push_back({.kind = Outcome::Kind::kFailed,
                        .cause = "damaged",
                        .message = std::string(instance.damage.message()),
                        .code = instance.damage.code(),
                        .sources = {instance.path}});
  }
  return outcomes;
}

std::vector<Outcome> DescribeLeftOut(const SeriesPlan& plan) {
  Groups groups;
  for (const Instance* image : plan.series->Images()) {
    Add(plan.set_aside.at(&image->slices[0]), *image, groups);
  }
  return ListLeftOut(groups, plan.series);
}

Outcome DescribeFailure(const Series& series, std::string cause, const absl::Status& error) {
  return {.kind = Outcome::Kind::kFailed,
          .cause = std::move(cause),
          .message = absl::StrCat(series.Name(), " is not denoised: ", error.message()),
          .code = error.code(),
          .sources = PathsOfImages(series)};
}

Outcome DescribeResult(const SeriesPlan& plan, const std::vector<const StackResult*>& results,
                       const std::string& folder, std::vector<std::string> files) {
  constexpr size_t kMaxListed = 4;
  const std::string name = plan.series->Name();
  Outcome outcome{Outcome::Kind::kDenoised, "ok",
                  absl::StrCat(folder, ": ", name, ", ", Several(files.size(), "file"), ": ")};
  outcome.sources = PathsOfImages(*plan.series);
  outcome.files = std::move(files);
  std::vector<std::string> warnings = plan.warnings;
  for (size_t i = 0; i < results.size(); ++i) {
    if (i < kMaxListed) absl::StrAppend(&outcome.message, Summarise(*results[i]), "; ");
    warnings.insert(warnings.end(), results[i]->warnings.begin(), results[i]->warnings.end());
  }
  if (results.size() > kMaxListed) {
    absl::StrAppend(&outcome.message, Several(results.size() - kMaxListed, "more stack"), "; ");
  }
  absl::StrAppend(&outcome.message, "model ", results[0]->provenance.model, " version ",
                  results[0]->provenance.model_version);
  std::map<std::string_view, size_t> copied;
  for (const auto& [slice, reason] : plan.set_aside) ++copied[reason->text];
  for (const auto& [text, count] : copied) {
    warnings.push_back(absl::StrCat(Several(count, "image"),
                                    " left out of denoising and copied unchanged: ", text));
  }
  for (const std::string& warning : warnings) {
    outcome.warnings.push_back(absl::StrCat(name, ": ", warning));
  }
  return outcome;
}

}  // namespace stillvox::client::dicom
