#include "client/node/callers.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/library/errors.h"

namespace stillvox::client::node {
namespace {

constexpr std::string_view kMappedPrefix = "::ffff:";

}  // namespace

absl::StatusOr<Address> PeerOf(int socket) {
  sockaddr_storage peer = {};
  socklen_t size = sizeof(peer);
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) != 0) {
    return absl::ErrnoToStatus(errno, "the caller has gone");
  }
  Address address = {};
  if (peer.ss_family == AF_INET6) {
    std::memcpy(address.data(), &reinterpret_cast<sockaddr_in6*>(&peer)->sin6_addr, 16);
  } else {
    address[10] = address[11] = 0xff;
    std::memcpy(&address[12], &reinterpret_cast<sockaddr_in*>(&peer)->sin_addr, 4);
  }
  return address;
}

std::string ToString(const Address& address) {
  std::array<char, INET6_ADDRSTRLEN> text = {};
  inet_ntop(AF_INET6, address.data(), text.data(), text.size());
  return std::string(absl::StripPrefix(text.data(), kMappedPrefix));
}

absl::StatusOr<std::string> ParseAeTitle(std::string_view text) {
  const std::string_view title = absl::StripAsciiWhitespace(text);
  const auto allowed = [](char c) { return absl::ascii_isprint(c) && c != '\\'; };
  if (title.empty() || title.size() > 16 || !std::ranges::all_of(title, allowed)) {
    return Invalid("'", text, "' is no AE title, which has 1 to 16 ASCII characters and no \\");
  }
  return std::string(title);
}

absl::Status Callers::Add(std::string_view entry) {
  const size_t at = entry.rfind('@');
  Entry added = {.has_address = at != std::string_view::npos};
  ABSL_ASSIGN_OR_RETURN(added.title, ParseAeTitle(entry.substr(0, at)));
  if (added.has_address) {
    const std::vector<std::string> parts =
        absl::StrSplit(entry.substr(at + 1), absl::MaxSplits('/', 1));
    const bool is_ipv4 = parts[0].find(':') == std::string::npos;
    const int width = is_ipv4 ? 32 : 128;
    const std::string text = absl::StrCat(is_ipv4 ? kMappedPrefix : "", parts[0]);
    int bits = width;
    if (inet_pton(AF_INET6, text.c_str(), added.network.data()) != 1 ||
        (is_ipv4 && parts[0].find('.') == std::string::npos) ||
        (parts.size() > 1 && !absl::SimpleAtoi(parts[1], &bits)) || bits < 0 || bits > width) {
      return Invalid("'", entry.substr(at + 1),
                     "' is no numeric address or range, such as 192.0.2.7 or 192.0.2.0/24");
    }
    added.bits = 128 - width + bits;
  }
  entries_.push_back(std::move(added));
  return absl::OkStatus();
}

bool Callers::Entry::Covers(const Address& address) const {
  for (int bit = 0; bit < bits; ++bit) {
    if (((address[bit / 8] ^ network[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
  }
  return true;
}

bool Callers::Admits(const Address& address) const {
  return entries_.empty() ||
         std::ranges::any_of(entries_, [&](const Entry& entry) { return entry.Covers(address); });
}

bool Callers::Admits(const Address& address, std::string_view title) const {
  title = absl::StripAsciiWhitespace(title);
  return entries_.empty() || std::ranges::any_of(entries_, [&](const Entry& entry) {
           return entry.Covers(address) && (entry.title == "*" || entry.title == title);
         });
}

bool Callers::RestrictsAddresses() const {
  return !entries_.empty() && std::ranges::all_of(entries_, &Entry::has_address);
}

}  // namespace stillvox::client::node
