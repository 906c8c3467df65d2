// Shorthand for making and passing on errors.
#ifndef STILLVOX_CLIENT_LIBRARY_ERRORS_H_
#define STILLVOX_CLIENT_LIBRARY_ERRORS_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace stillvox::client {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts "subject: " before an error's message.
inline absl::Status About(std::string_view subject, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(subject, ": ", status.message())};
}

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_ERRORS_H_
