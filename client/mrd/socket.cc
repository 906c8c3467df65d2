#include "client/mrd/socket.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/library/errors.h"

namespace stillvox::client::mrd {
namespace {

// Waits are this short so that a stop is noticed.
constexpr int kPollMilliseconds = 100;

bool Poll(int fd, int16_t events) {
  pollfd entry{fd, events, 0};
  return poll(&entry, 1, kPollMilliseconds) > 0;
}

void Enable(int fd, int level, int option) {
  const int on = 1;
  setsockopt(fd, level, option, &on, sizeof(on));
}

bool WouldBlock(ssize_t count) { return count < 0 && (errno == EAGAIN || errno == EINTR); }

// Repeats a non-blocking `transfer(bytes done)` until `size` bytes are done or the stream ends.
template <typename Transfer>
absl::StatusOr<size_t> Repeat(int fd, int16_t event, size_t size, absl::Duration patience,
                              const std::stop_token& stop, const Transfer& transfer) {
  size_t done = 0;
  for (absl::Time last = absl::Now(); done < size;) {
    if (stop.stop_requested()) return absl::UnavailableError("the gateway is shutting down");
    const ssize_t count = transfer(done);
    if (count == 0) break;
    if (count > 0) {
      done += count;
      last = absl::Now();
    } else if (!WouldBlock(count)) {
      return absl::ErrnoToStatus(errno, "the connection failed");
    } else if (!Poll(fd, event) && absl::Now() - last > patience) {
      return absl::DeadlineExceededError(
          absl::StrCat("the scanner ", event == POLLIN ? "sent" : "read", " nothing for ",
                       absl::FormatDuration(patience)));
    }
  }
  return done;
}

}  // namespace

Socket::Socket(Descriptor fd) : fd_(std::move(fd)) {
  Enable(fd_.get(), IPPROTO_TCP, TCP_NODELAY);
  Enable(fd_.get(), SOL_SOCKET, SO_KEEPALIVE);
}

absl::StatusOr<size_t> Socket::Read(std::span<char> into, absl::Duration patience,
                                    const std::stop_token& stop) const {
  return Repeat(fd_.get(), POLLIN, into.size(), patience, stop, [&](size_t done) {
    return recv(fd_.get(), &into[done], into.size() - done, MSG_DONTWAIT);
  });
}

bool Socket::AwaitInput(absl::Time deadline) const {
  pollfd entry{fd_.get(), POLLIN, 0};
  const int64_t milliseconds = absl::ToInt64Milliseconds(deadline - absl::Now());
  return poll(&entry, 1, static_cast<int>(std::max<int64_t>(milliseconds, 0))) != 0;
}

absl::Status Socket::Write(std::string_view bytes, absl::Duration patience,
                           const std::stop_token& stop) const {
  return Repeat(fd_.get(), POLLOUT, bytes.size(), patience, stop,
                [&](size_t done) {
                  return send(fd_.get(), &bytes[done], bytes.size() - done,
                              MSG_DONTWAIT | MSG_NOSIGNAL);
                })
      .status();
}

void Socket::EndWriting() const { shutdown(fd_.get(), SHUT_WR); }

bool Socket::Discard() const {
  if (!Poll(fd_.get(), POLLIN)) return true;
  std::array<char, 1 << 16> scratch;
  const ssize_t count = recv(fd_.get(), scratch.data(), scratch.size(), MSG_DONTWAIT);
  return count > 0 || WouldBlock(count);
}

absl::StatusOr<Listener> Listener::Create(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(address.substr(colon + 1), &port) ||
      port > UINT16_MAX) {
    return Invalid("cannot listen on '", address, "'; write it as HOST:PORT");
  }
  const std::string host = address.substr(0, colon);
  const std::string bare(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int code = getaddrinfo(bare.c_str(), std::to_string(port).c_str(), &hints, &list)) {
    return Invalid("cannot listen on ", address, ": ", gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> found(list, &freeaddrinfo);
  // For a name with both kinds of address, scanners will come by IPv4.
  const addrinfo* chosen = list;
  while (chosen->ai_family != AF_INET && chosen->ai_next != nullptr) chosen = chosen->ai_next;
  Descriptor fd(socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.valid()) Enable(fd.get(), SOL_SOCKET, SO_REUSEADDR);
  sockaddr_in6 bound = {};  // The port lies at the same place for IPv4.
  socklen_t size = sizeof(bound);
  if (!fd.valid() || bind(fd.get(), chosen->ai_addr, chosen->ai_addrlen) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return absl::ErrnoToStatus(errno, "cannot listen on " + address);
  }
  return Listener(std::move(fd), absl::StrCat(host, ":", ntohs(bound.sin6_port)));
}

Descriptor Listener::Accept() const {
  if (!Poll(fd_.get(), POLLIN)) return Descriptor();
  Descriptor fd(accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  // With no descriptor to spare the connection stays pending, and polling would spin.
  if (!fd.valid()) absl::SleepFor(absl::Milliseconds(kPollMilliseconds));
  return fd;
}

}  // namespace stillvox::client::mrd
