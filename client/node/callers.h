#ifndef STILLVOX_CLIENT_NODE_CALLERS_H_
#define STILLVOX_CLIENT_NODE_CALLERS_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace stillvox::client::node {

// An IPv6 address, or an IPv4 address mapped into IPv6.
using Address = std::array<uint8_t, 16>;

absl::StatusOr<Address> PeerOf(int socket);
std::string ToString(const Address& address);

// The title without the spaces around it, which mean nothing.
absl::StatusOr<std::string> ParseAeTitle(std::string_view text);

// The allow-list. An empty one admits everybody.
class Callers {
 public:
  // Takes AE, AE@ADDRESS or AE@ADDRESS/BITS. The title `*` is any.
  absl::Status Add(std::string_view entry);

  // Whether some title may call from there.
  bool Admits(const Address& address) const;
  bool Admits(const Address& address, std::string_view title) const;
  // Whether there are entries, and each has an address. A title alone is no secret.
  bool RestrictsAddresses() const;

 private:
  struct Entry {
    bool Covers(const Address& address) const;

    std::string title;
    Address network = {};
    int bits = 0;
    bool has_address = false;
  };

  std::vector<Entry> entries_;
};

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_CALLERS_H_
