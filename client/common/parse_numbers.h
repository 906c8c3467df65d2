#ifndef STILLVOX_CLIENT_COMMON_PARSE_NUMBERS_H_
#define STILLVOX_CLIENT_COMMON_PARSE_NUMBERS_H_

#include <cmath>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace stillvox::client {

// Finite numbers with commas between them; none if the text is anything else.
inline std::vector<double> ParseNumbers(std::string_view text) {
  std::vector<double> numbers;
  for (const std::string_view word : absl::StrSplit(text, ',')) {
    double& number = numbers.emplace_back();
    if (!absl::SimpleAtod(word, &number) || !std::isfinite(number)) return {};
  }
  return numbers;
}

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_COMMON_PARSE_NUMBERS_H_
