#include "server/models/runtime/nvrtc.h"

#include <dlfcn.h>

#include <climits>
#include <filesystem>

namespace stillvox {

void PreloadNvrtc() {
  // They lie beside cuBLAS, which libtorch_cuda has found by its own search path.
  void* cublas = dlopen("libcublas.so.13", RTLD_LAZY | RTLD_NOLOAD);
  char folder[PATH_MAX];
  if (cublas == nullptr || dlinfo(cublas, RTLD_DI_ORIGIN, folder) != 0) return;
  for (const char* name : {"libnvrtc.so.13", "libnvrtc-builtins.so.13.0"}) {
    dlopen((std::filesystem::path(folder) / name).c_str(), RTLD_LAZY);
  }
}

}  // namespace stillvox
