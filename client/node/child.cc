#include "client/node/child.h"

#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <ctime>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "client/node/clock.h"

namespace stillvox::client::node {
namespace {

void SetSoftLimit(int resource, rlim_t value) {
  rlimit limit = {};
  getrlimit(resource, &limit);
  limit.rlim_cur = std::min(value, limit.rlim_max);
  setrlimit(resource, &limit);
}

}  // namespace

void Channel::SendBytes(const void* bytes, size_t size) const {
  send(fd_.get(), bytes, size, MSG_NOSIGNAL);
}

bool Channel::ReceiveBytes(void* bytes, size_t size, absl::Duration patience,
                           const std::stop_token& stop) const {
  for (const absl::Time deadline = Now() + patience; !stop.stop_requested() && Now() < deadline;) {
    pollfd entry = {fd_.get(), POLLIN, 0};
    if (poll(&entry, 1, static_cast<int>(absl::ToInt64Milliseconds(kTick))) > 0) {
      return recv(fd_.get(), bytes, size, MSG_TRUNC) == static_cast<ssize_t>(size);
    }
  }
  return false;
}

absl::StatusOr<std::unique_ptr<Child>> Child::Start(const CommandLine& command, const char* role,
                                                    const Descriptor& connection) {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot start a child process");
  }
  Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  CommandLine words = command;
  words.insert(words.begin() + 1, absl::StrCat("--child=", role));
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  if (connection.valid()) {
    posix_spawn_file_actions_adddup2(&actions, connection.get(), kConnectionFd);
  }
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, "/proc/self/exe", &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start a child process");
  return std::make_unique<Child>(pid, std::move(ours));
}

Child::~Child() {
  kill(pid_, SIGKILL);
  int status = 0;
  waitpid(pid_, &status, 0);
  if (WIFSIGNALED(status) && WTERMSIG(status) != SIGKILL) {
    LOG(ERROR) << "a child process crashed or passed a limit: " << strsignal(WTERMSIG(status));
  }
}

absl::StatusOr<Channel> BecomeChild(int64_t memory_mib) {
  prctl(PR_SET_DUMPABLE, 0);
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A node that died before that call sends no signal.
  pollfd link = {STDIN_FILENO, 0, 0};
  if (poll(&link, 1, 0) != 0) return absl::CancelledError("the node has gone");
  SetSoftLimit(RLIMIT_CORE, 0);
  SetSoftLimit(RLIMIT_DATA, static_cast<rlim_t>(memory_mib) << 20);
  // Sequences that nest without end overflow this, also where the node's own stack has no limit.
  SetSoftLimit(RLIMIT_STACK, rlim_t{8} << 20);
  return Channel(Descriptor(STDIN_FILENO));
}

void AllowCpuTime(absl::Duration more) {
  SetSoftLimit(RLIMIT_CPU, std::clock() / CLOCKS_PER_SEC + absl::ToInt64Seconds(more) + 1);
}

}  // namespace stillvox::client::node
