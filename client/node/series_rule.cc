#include "client/node/series_rule.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "client/library/errors.h"
#include "dcmtk/dcmdata/dcelem.h"
#include "dcmtk/dcmdata/dcitem.h"

namespace stillvox::client::node {

absl::Status SeriesRule::Add(std::string_view rule, Rules& rules) {
  std::vector<Condition> conditions;
  for (const std::string_view text : absl::StrSplit(rule, '&')) {
    const size_t equals = text.find('=');
    if (equals == std::string_view::npos) {
      return Invalid("write '", text, "' as KEYWORD=PATTERN, such as SeriesDescription=*t1*");
    }
    const std::string keyword(absl::StripAsciiWhitespace(text.substr(0, equals)));
    DcmTag tag;
    if (DcmTag::findTagFromName(keyword.c_str(), tag).bad()) {
      return Invalid("'", keyword, "' is no DICOM keyword, such as SeriesDescription");
    }
    conditions.push_back({tag.getGroup(), tag.getElement(),
                          std::string(absl::StripAsciiWhitespace(text.substr(equals + 1)))});
  }
  rules.push_back(std::move(conditions));
  return absl::OkStatus();
}

bool SeriesRule::Condition::Holds(DcmItem& dataset) const {
  const DcmTagKey tag(group, element);
  OFString text;
  // Enhanced images keep many attributes in sequences.
  dataset.findAndGetOFStringArray(tag, text, /*searchIntoSub=*/!dataset.tagExists(tag));
  const std::vector<std::string> values = absl::StrSplit(text.c_str(), '\\');
  return std::ranges::any_of(values, [&](const std::string& value) {
    const std::string bare(absl::StripAsciiWhitespace(value));
    return fnmatch(pattern.c_str(), bare.c_str(), FNM_CASEFOLD) == 0;
  });
}

bool SeriesRule::Takes(DcmItem& dataset) const {
  const auto is_met = [&](const std::vector<Condition>& rule) {
    return std::ranges::all_of(rule, [&](const Condition& each) { return each.Holds(dataset); });
  };
  return std::ranges::none_of(skip_, is_met) &&
         (take_.empty() || std::ranges::any_of(take_, is_met));
}

}  // namespace stillvox::client::node
