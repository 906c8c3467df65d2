#ifndef STILLVOX_CLIENT_NODE_SERIES_RULE_H_
#define STILLVOX_CLIENT_NODE_SERIES_RULE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

class DcmItem;

namespace stillvox::client::node {

// Which series to take: those that meet no skip rule, and one of the take rules if there is any.
// A rule is KEYWORD=PATTERN, or several with & between them that must all hold. A pattern has the
// shell's wildcards, ignores case, and must match one whole value of the attribute.
class SeriesRule {
 public:
  // These need DCMTK's dictionary.
  absl::Status Take(std::string_view rule) { return Add(rule, take_); }
  absl::Status Skip(std::string_view rule) { return Add(rule, skip_); }

  bool Takes(DcmItem& dataset) const;

 private:
  struct Condition {
    bool Holds(DcmItem& dataset) const;

    uint16_t group = 0;
    uint16_t element = 0;
    std::string pattern;
  };
  using Rules = std::vector<std::vector<Condition>>;

  static absl::Status Add(std::string_view rule, Rules& rules);

  Rules take_;
  Rules skip_;
};

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_SERIES_RULE_H_
