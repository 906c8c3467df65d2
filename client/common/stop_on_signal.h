#ifndef STILLVOX_CLIENT_COMMON_STOP_ON_SIGNAL_H_
#define STILLVOX_CLIENT_COMMON_STOP_ON_SIGNAL_H_

#include <csignal>
#include <cstdlib>
#include <stop_token>
#include <thread>

namespace stillvox::client {

// Turns the first SIGINT, SIGTERM or SIGHUP into a stop request; a second ends the process. Call it
// once, before any other thread exists. Failed writes then give errors instead of signals.
inline std::stop_token StopOnSignal() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // nohup must keep its effect.
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    if (number != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&signals, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  const std::stop_source source;
  std::thread([signals, source] {
    int number = 0;
    sigwait(&signals, &number);
    source.request_stop();
    sigwait(&signals, &number);
    std::_Exit(128 + number);
  }).detach();
  return source.get_token();
}

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_COMMON_STOP_ON_SIGNAL_H_
