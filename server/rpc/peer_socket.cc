#include "server/rpc/peer_socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <chrono>
#include <filesystem>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace stillvox {
namespace {

// "HOST:PORT" without brackets, or empty if the descriptor is no connected socket.
std::string RemoteAddress(int descriptor) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  char host[NI_MAXHOST];
  char port[NI_MAXSERV];
  if (getpeername(descriptor, address, &size) != 0 ||
      getnameinfo(address, size, host, sizeof(host), port, sizeof(port),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return "";
  }
  // gRPC listens on IPv6 sockets, and names their IPv4 peers as IPv4.
  return absl::StrCat(absl::StripPrefix(host, "::ffff:"), ":", port);
}

int FindDescriptor(const std::string& address) {
  std::error_code error;
  for (std::filesystem::directory_iterator it("/proc/self/fd", error), end; !error && it != end;
       it.increment(error)) {
    int descriptor = -1;
    if (absl::SimpleAtoi(it->path().filename().string(), &descriptor) &&
        RemoteAddress(descriptor) == address) {
      return descriptor;
    }
  }
  return -1;
}

}  // namespace

std::optional<PeerSocket::Silence> PeerSocket::Measure(std::string_view peer) {
  // From "ipv4:192.0.2.1:80" or "ipv6:%5B::1%5D:80".
  const std::string address =
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", ""}, {"%5D", ""}});
  if (RemoteAddress(descriptor_) != address) descriptor_ = FindDescriptor(address);
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return std::nullopt;
  return Silence{std::chrono::milliseconds(info.tcpi_last_data_recv),
                 std::chrono::milliseconds(info.tcpi_last_data_sent)};
}

}  // namespace stillvox
