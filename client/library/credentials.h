#ifndef STILLVOX_CLIENT_LIBRARY_CREDENTIALS_H_
#define STILLVOX_CLIENT_LIBRARY_CREDENTIALS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "stillvox/options.h"

namespace stillvox::client {

// The contents of a small file, such as a certificate or a token.
absl::StatusOr<std::string> ReadCredential(std::string_view what, const std::string& path);

// Each is PEM, or empty if no file was named.
struct TlsFiles {
  std::string authorities;
  std::string chain;
  std::string key;
};

// Refuses files that TLS cannot use: with those, gRPC neither connects nor fails.
absl::StatusOr<TlsFiles> ReadTlsFiles(const TlsOptions& tls);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_CREDENTIALS_H_
