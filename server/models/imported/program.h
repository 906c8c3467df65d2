// Networks that come as code. Errors are torch's exceptions.
#ifndef STILLVOX_SERVER_MODELS_IMPORTED_PROGRAM_H_
#define STILLVOX_SERVER_MODELS_IMPORTED_PROGRAM_H_

#include <filesystem>

#include "server/models/imported/network.h"

namespace stillvox::imported {

// The `forward` of a module that torch.jit.save wrote.
Network LoadTorchScript(const std::filesystem::path& path, at::Device device);

// A package that torch._inductor.aoti_compile_and_package wrote for this kind of device. One thread
// at a time may load.
Network LoadAotInductor(const std::filesystem::path& path, at::Device device);

}  // namespace stillvox::imported

#endif  // STILLVOX_SERVER_MODELS_IMPORTED_PROGRAM_H_
