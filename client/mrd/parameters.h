// What the gateway takes from a scanner's header and parameters. Nothing else of them is kept.
#ifndef STILLVOX_CLIENT_MRD_PARAMETERS_H_
#define STILLVOX_CLIENT_MRD_PARAMETERS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stillvox/job.h"

namespace stillvox::client::mrd {

enum class GFactorUse { kAuto, kWait, kNone };

struct Parameters {
  Job job = {.priority = Priority::kUrgent};  // Without its arrays.
  GFactorUse g_factor = GFactorUse::kAuto;
  bool send_originals = false;
  bool send_noise_map = false;
  // Gadgetron ends the reconstruction when an external program sends it text.
  bool send_warnings = true;
  // The last parameters could not be read. They may have asked for no denoising, so there is none.
  bool unreadable = false;
  int bits_stored = 12;
  // From the header's encoding limits; zero if it has none.
  uint64_t slices_per_volume = 0;
  uint64_t first_slice = 0;
};

// Whether the value suits the parameter and was taken; nothing if there is no such parameter.
std::optional<bool> SetParameter(std::string_view name, std::string_view value,
                                 Parameters& parameters);

// Each skips text that is not about parameters, and returns a warning for whatever else it refused.
std::vector<std::string> ReadHeader(std::string_view xml, Parameters& parameters);
std::vector<std::string> ReadConfig(std::string_view text, Parameters& parameters);
std::vector<std::string> ReadJson(std::string_view json, Parameters& parameters);

}  // namespace stillvox::client::mrd

#endif  // STILLVOX_CLIENT_MRD_PARAMETERS_H_
