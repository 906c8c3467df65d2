#ifndef STILLVOX_CLIENT_MRD_CONNECTION_H_
#define STILLVOX_CLIENT_MRD_CONNECTION_H_

#include <cstdint>
#include <functional>
#include <stop_token>

#include "client/mrd/denoiser.h"
#include "client/mrd/parameters.h"
#include "client/mrd/socket.h"

namespace stillvox::client::mrd {

struct Settings {
  Parameters defaults;
  int max_connections = 8;
  uint64_t connection_memory_mib = 4096;
  // From a volume being whole to its originals going back instead.
  absl::Duration volume_timeout = absl::Minutes(5);
  // Longer than any acquisition, during which a scanner may send nothing.
  absl::Duration idle_timeout = absl::Hours(1);
  absl::Duration drain_timeout = absl::Seconds(20);
};

// How long a peer has to read our last words.
inline constexpr absl::Duration kLinger = absl::Seconds(5);

// Serves one scanner to the end. On `hurry` it stops reading and denoising, and returns the images
// that it holds as they came; on `abandon` it stops writing too. `on_finished` is called once, when
// only the close is left to send, so before the scanner can have seen it.
void ServeConnection(uint64_t id, Socket socket, const Settings& settings, Denoiser& denoiser,
                     const std::stop_token& hurry, const std::stop_token& abandon,
                     const std::function<void()>& on_finished);

}  // namespace stillvox::client::mrd

#endif  // STILLVOX_CLIENT_MRD_CONNECTION_H_
