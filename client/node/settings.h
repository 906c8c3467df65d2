#ifndef STILLVOX_CLIENT_NODE_SETTINGS_H_
#define STILLVOX_CLIENT_NODE_SETTINGS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/node/callers.h"
#include "client/node/series_rule.h"
#include "stillvox/options.h"

namespace stillvox::client::node {

// PEM files for one end of DICOM's TLS.
struct TlsFiles {
  std::string cert;
  std::string key;
  std::string ca;
};

struct Destination {
  std::string ae_title;
  std::string host;
  uint16_t port = 0;
};

// The flags. The node and each of its children parse the same command line.
struct Settings {
  // As DCMTK takes it.
  int IdleSeconds() const { return static_cast<int>(absl::ToInt64Seconds(idle_timeout)); }

  std::string listen = "127.0.0.1:11112";
  std::string metrics_listen = "off";
  std::string ae_title = "STILLVOX";
  std::string spool;
  Destination forward;
  Options server;
  Job job = {.frame_mode = FrameMode::kJointIfSupported};
  SeriesRule rule;
  bool derived = false;

  Callers callers;
  TlsFiles listen_tls;
  TlsFiles forward_tls;
  bool allow_plaintext = false;
  bool allow_unauthenticated = false;

  absl::Duration quiet_time = absl::Seconds(10);
  absl::Duration hold_time = absl::Hours(24);
  absl::Duration idle_timeout = absl::Seconds(60);
  absl::Duration drain_timeout = absl::Seconds(10);
  int max_connections = 16;
  int64_t max_spool_mib = 16384;
  int64_t series_memory_mib = 8192;
};

// Reads AE@HOST:PORT.
absl::StatusOr<Destination> ParseDestination(std::string_view text);

// Refuses settings that leave the node open, or its traffic readable, unless a flag accepts that.
absl::Status CheckExposure(const Settings& settings);

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_SETTINGS_H_
