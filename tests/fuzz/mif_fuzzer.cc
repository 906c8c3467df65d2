#include "tests/fuzz/image_files.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  stillvox::client::ReadAndRewrite({reinterpret_cast<const char*>(data), size}, "unused",
                                   size % 4 ? "out.mif" : "out.nii");
  return 0;
}
