#include "client/dicom/image_type.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace stillvox::client::dicom {
namespace {

using Words = std::vector<std::string_view>;

bool HasAny(const Words& words, std::initializer_list<std::string_view> wanted) {
  return std::ranges::find_first_of(words, wanted) != words.end();
}

// `words` are the values, split also at spaces and underscores.
const Reason* WhyNotAScan(const Words& values, const Words& words) {
  if (HasAny(words, {"LOCALIZER", "SCOUT", "SURVEY"})) return &kLocaliser;
  if (HasAny(words, {"TRACE", "TRACEW", "ISODWI"})) return &kTrace;
  if (HasAny(words, {"MIP", "MNIP", "MINIP", "MPR", "PROJECTION", "PJN", "REFORMATTED", "COLLAPSE",
                     "SCREEN"})) {
    return &kProjection;
  }
  // Philips calls a plain phase image PHASE MAP.
  const bool map = std::ranges::any_of(values, [](std::string_view value) {
    return value.ends_with("MAP") && value != "PHASE MAP";
  });
  if (map ||
      HasAny(values, {"T1_UNSPECIFIED", "T2_UNSPECIFIED", "B0_UNSPECIFIED", "B1_UNSPECIFIED"}) ||
      HasAny(words,
             {"ADC",         "EADC", "FA",   "COLFA",    "TENSOR",   "EXP",     "CALC", "CBF",
              "RCBF",        "CBV",  "RCBV", "MTT",      "TTP",      "TTEST",   "GLM",  "SUB",
              "SUBTRACTION", "FF",   "FRAC", "FRACTION", "QUANTITY", "VELOCITY"})) {
    return &kMap;
  }
  return nullptr;
}

}  // namespace

ImageType ImageType::Parse(std::string_view text) {
  const std::string upper = absl::AsciiStrToUpper(text);
  const Words values = absl::StrSplit(upper, '\\');
  ImageType type;
  type.component = HasAny(values, {"P", "PHASE", "PHASE MAP"}) ? Component::kPhase
                   : HasAny(values, {"R", "REAL", "CR"})       ? Component::kReal
                   : HasAny(values, {"I", "IMAGINARY"})        ? Component::kImaginary
                   : HasAny(values, {"M", "MAGNITUDE"})        ? Component::kMagnitude
                                                               : Component::kUnstated;
  type.dixon = HasAny(values, {"W", "WATER"})       ? Dixon::kWater
               : HasAny(values, {"F", "FAT"})       ? Dixon::kFat
               : HasAny(values, {"IP", "IN_PHASE"}) ? Dixon::kInPhase
               : HasAny(values, {"OP", "OPP_PHASE", "OUT_PHASE", "OUT_OF_PHASE"})
                   ? Dixon::kOpposedPhase
                   : Dixon::kNone;
  type.mosaic = HasAny(values, {"MOSAIC"});
  type.not_a_scan = WhyNotAScan(values, absl::StrSplit(upper, absl::ByAnyChar("\\ _")));
  // Dixon images are marked as derived, but they are the scan, and nothing else of it is kept.
  if (type.not_a_scan == nullptr && values[0] == "DERIVED" && type.dixon == Dixon::kNone) {
    type.not_a_scan = &kDerived;
  }
  return type;
}

bool NamesLocaliser(std::string_view name) {
  const std::string lower = absl::AsciiStrToLower(name);
  return std::ranges::any_of(
             Words{"localizer", "localiser", "scout", "survey", "locator", "scanogram"},
             [&](std::string_view word) { return absl::StrContains(lower, word); }) ||
         HasAny(absl::StrSplit(lower, absl::ByAnyChar(" _-.")), {"loc"});
}

}  // namespace stillvox::client::dicom
