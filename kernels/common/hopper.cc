#include "kernels/common/hopper.h"

#ifdef STILLVOX_WITH_CUDA
#include <cstdlib>
#include <string_view>
#endif

namespace stillvox::kernels {

#ifdef STILLVOX_WITH_CUDA
bool RunsHopperCode();

bool UseHopper() {
  const char* setting = std::getenv("STILLVOX_HOPPER");
  return (setting == nullptr || std::string_view(setting) != "off") && RunsHopperCode();
}
#else
bool UseHopper() { return false; }
#endif

}  // namespace stillvox::kernels
