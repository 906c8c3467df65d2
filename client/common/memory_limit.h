#ifndef STILLVOX_CLIENT_COMMON_MEMORY_LIMIT_H_
#define STILLVOX_CLIENT_COMMON_MEMORY_LIMIT_H_

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <string_view>

namespace stillvox::client {

// For a process under `ulimit -v` or `-d`, as batch schedulers set; otherwise it does nothing. Such
// a limit counts reserved addresses, so this reserves few. gRPC aborts or faults when it gets no
// memory or no thread, which then becomes an error message and exit status 1. Call it before any
// thread exists.
inline void LiveWithinMemoryLimit() {
  rlimit addresses = {};
  rlimit data = {};
  getrlimit(RLIMIT_AS, &addresses);
  getrlimit(RLIMIT_DATA, &data);
  if (addresses.rlim_cur == RLIM_INFINITY && data.rlim_cur == RLIM_INFINITY) return;

  // By default each thread reserves 64 MiB for its heap and 8 MiB for its stack.
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_TOP_PAD, 1 << 20);
  pthread_attr_t threads;
  pthread_attr_init(&threads);
  pthread_attr_setstacksize(&threads, size_t{1} << 20);
  pthread_setattr_default_np(&threads);
  pthread_attr_destroy(&threads);

  static constexpr auto kExit = [] {
    constexpr std::string_view kMessage =
        "stillvox: error: aborted, probably out of memory; raise the limit that ulimit -v or -d "
        "shows\n";
    static std::atomic_flag told;
    while (told.test_and_set()) pause();
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    std::_Exit(EXIT_FAILURE);
  };
  std::set_terminate(kExit);
  // The main thread's stack may be what could not grow.
  static std::array<char, size_t{64} << 10> spare;
  const stack_t stack = {.ss_sp = spare.data(), .ss_flags = 0, .ss_size = spare.size()};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_handler = [](int) { kExit(); };
  action.sa_flags = SA_ONSTACK;
  for (const int number : {SIGABRT, SIGSEGV}) sigaction(number, &action, nullptr);
}

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_COMMON_MEMORY_LIMIT_H_
