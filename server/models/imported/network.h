#ifndef STILLVOX_SERVER_MODELS_IMPORTED_NETWORK_H_
#define STILLVOX_SERVER_MODELS_IMPORTED_NETWORK_H_

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace stillvox::imported {

// A network that was trained elsewhere, on one device. It takes a contiguous float32 image
// (1, c, ...) with three axes of space and, if it has a condition, a float32 (1). It returns its
// channels in one tensor or several. Thread-safe; errors are torch's exceptions.
using Network = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

}  // namespace stillvox::imported

#endif  // STILLVOX_SERVER_MODELS_IMPORTED_NETWORK_H_
