#include "server/models/imported/program.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "server/models/imported/unpacked_package.h"

namespace stillvox::imported {
namespace {

using torch::inductor::AOTIModelPackageLoader;

// Without this a package trusts its input's shape, and reads past the end of a smaller one. It is
// set before main, while there is one thread.
[[maybe_unused]] const int kChecksInputs = setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", 1);

// The interpreter puts the module's source in front of an error. That is not for clients to read,
// and can be longer than a gRPC status may be.
[[noreturn]] void ThrowLastLine(std::string_view message) {
  message = message.substr(0, message.find_last_not_of('\n') + 1);
  const std::string line(message.substr(message.rfind('\n') + 1).substr(0, 1000));
  const bool memory = line.find("out of memory") != std::string::npos ||
                      line.find("can't allocate memory") != std::string::npos;
  TORCH_CHECK_WITH(OutOfMemoryError, !memory, line);
  TORCH_CHECK(false, "the TorchScript module failed: ", line);
}

// libtorch's own words for a wrong file speak of its archive's parts.
template <typename Function>
auto Opened(const char* kind, const Function& open) {
  std::string reason;
  try {
    return open();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    reason = error.msg();
  } catch (const std::runtime_error& error) {
    reason = error.what();
  }
  TORCH_CHECK_VALUE(false, "it is not ", kind,
                    " that this server can load: ", reason.substr(0, 1000));
}

std::vector<at::Tensor> Forward(const torch::jit::Module& module,
                                const std::vector<at::Tensor>& inputs) {
  const torch::jit::GraphOptimizerEnabledGuard as_written(false);
  c10::IValue result;
  try {
    result = module.get_method("forward")({inputs.begin(), inputs.end()});
  } catch (const std::runtime_error& error) {
    ThrowLastLine(error.what());
  }
  if (result.isTensorList()) return result.toTensorVector();
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value :
       result.isTuple() ? result.toTupleRef().elements().vec() : std::vector{result}) {
    TORCH_CHECK(value.isTensor(), "the TorchScript module returned a ", value.tagKind(),
                "; it must return a tensor, or a tuple or list of tensors");
    tensors.push_back(value.toTensor());
  }
  return tensors;
}

}  // namespace

Network LoadTorchScript(const std::filesystem::path& path, at::Device device) {
  // After a few runs the profiler would compile fused kernels, which round in another way.
  torch::jit::getProfilingMode() = false;
  at::globalContext().setDeterministicCuDNN(true);
  torch::jit::Module module = Opened("a TorchScript module", [&] {
    return torch::jit::load(path.string(), device, /*load_debug_files=*/false);
  });
  TORCH_CHECK_VALUE(module.find_method("forward"), "the module has no method forward");
  module.eval();
  return [module](const std::vector<at::Tensor>& inputs) { return Forward(module, inputs); };
}

Network LoadAotInductor(const std::filesystem::path& path, at::Device device) {
  const std::string built_for = Opened("an AOTInductor package", [&] {
    return AOTIModelPackageLoader::load_metadata_from_package(path.string(), "model");
  })["AOTI_DEVICE_KEY"];
  TORCH_CHECK_VALUE(built_for == c10::DeviceTypeName(device.type(), /*lower_case=*/true),
                    "it was compiled for '", built_for, "', but the server computes on ", device,
                    "; compile it there, or change --device");
  at::globalContext().setDeterministicCuDNN(true);
  const c10::DeviceGuard guard(device);
  // Workers take turns on the one runner, each on its current stream.
  const auto package = std::make_shared<AOTIModelPackageLoader>(
      path.string(), "model", /*run_single_threaded=*/false, /*num_runners=*/1, device.index());
  RemoveUnpackedPackages();
  return [package](const std::vector<at::Tensor>& inputs) {
    try {
      return package->run(inputs);
    } catch (const std::runtime_error& error) {
      TORCH_CHECK(false, "the AOTInductor package failed on an image of ", inputs[0].sizes(),
                  inputs.size() > 1 ? " and a condition" : " and no condition",
                  "; the manifest's channels, condition and tiling must fit what was exported (",
                  error.what(), ")");
    }
  };
}

}  // namespace stillvox::imported
