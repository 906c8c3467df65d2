#include "client/formats/bart_header.h"

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/formats/signature.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

constexpr size_t kAxes = 16;

absl::StatusOr<std::vector<uint64_t>> ParseExtents(std::string_view line) {
  std::vector<uint64_t> extents;
  for (std::string_view word : absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty())) {
    uint64_t extent = 0;
    if (!absl::SimpleAtoi(word, &extent) || extent == 0) {
      return Invalid("its BART header has '", absl::CHexEscape(word.substr(0, 24)),
                     "' where a size of at least 1 belongs");
    }
    if (extents.size() < kAxes) {
      extents.push_back(extent);
    } else if (extent != 1) {
      return Invalid("its BART header has more than ", kAxes, " axes");
    }
  }
  return extents;
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> ParseBartHeader(std::string_view text) {
  std::vector<uint64_t> extents;
  std::string_view section;
  for (std::string_view line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    line = absl::StripAsciiWhitespace(line);
    if (line.starts_with('#')) {
      section = absl::StripAsciiWhitespace(line.substr(1));
    } else if (section == "Dimensions" && extents.empty()) {
      ABSL_ASSIGN_OR_RETURN(extents, ParseExtents(line));
    }
  }
  if (extents.empty()) {
    return Invalid("it is not NIfTI, nor a BART header with sizes under '# Dimensions'");
  }
  return extents;
}

std::string FormatBartHeader(std::vector<uint64_t> extents, std::string_view provenance) {
  extents.resize(kAxes, 1);
  return absl::StrCat("# Dimensions\n", absl::StrJoin(extents, " "), "\n# Creator\n",
                      kBlankSignature, "\n",
                      provenance.empty() ? "" : absl::StrCat("# Provenance\n", provenance, "\n"));
}

}  // namespace stillvox::client
