#include "proto/version.h"

namespace stillvox {

std::string Version() { return STILLVOX_VERSION; }

}  // namespace stillvox
