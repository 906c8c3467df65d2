// The layers that networks are built of, and how they get their weights. Errors are torch's
// exceptions. Activations are (n, c, z, y, x) with the channels last in memory.
#ifndef STILLVOX_SERVER_MODELS_LAYERS_LAYERS_H_
#define STILLVOX_SERVER_MODELS_LAYERS_LAYERS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "kernels/winograd/winograd.h"
#include "server/models/files/safetensors.h"

namespace stillvox {

// Hands out a file's tensors, each once, on one device.
class Weights {
 public:
  Weights(StoredTensors tensors, at::Device device)
      : tensors_(std::move(tensors)), device_(device) {}

  at::Device device() const { return device_; }

  // The type of the large activations: float16 on a GPU and float32 on the CPU.
  at::ScalarType compute_type() const { return device_.is_cpu() ? at::kFloat : at::kHalf; }

  // Throws unless the tensor is there, has that shape and is finite.
  at::Tensor Take(const std::string& name, at::IntArrayRef shape, at::ScalarType type = at::kFloat);

  // Throws if the file has a tensor that nothing took.
  void CheckAllTaken() const;

 private:
  StoredTensors tensors_;
  at::Device device_;
};

// Libraries choose their algorithm, and so their rounding, by the batch size. Convolution and
// Linear therefore call them an item at a time.
class Convolution {
 public:
  struct Shape {
    int64_t in;
    int64_t out;
    int64_t kernel = 3;
    int64_t stride = 1;
  };

  Convolution(Weights& weights, const std::string& name, Shape shape, at::ScalarType type);

  // Has no bias, and pads with zeros so that the extents are divided by the stride.
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  Shape shape_;
  at::Tensor weight_;
  // On the CPU, for the layers that it suits.
  std::shared_ptr<const kernels::WinogradConvolution> winograd_;
};

// Doubles a volume by repeating its voxels, then convolves it as Convolution does at kernel 3.
// A fine voxel meets only 2x2x2 coarse ones, so this takes 8/27 of the arithmetic.
class DoublingConvolution {
 public:
  DoublingConvolution(Weights& weights, const std::string& name, int64_t in, int64_t out,
                      at::ScalarType type);

  at::Tensor operator()(const at::Tensor& x) const;

 private:
  // Of the same operation as a transposed convolution, with kernel 4 and stride 2.
  at::Tensor weight_;
};

class Linear {
 public:
  Linear(Weights& weights, const std::string& name, int64_t in, int64_t out, at::ScalarType type);

  // Acts on the last axis of (n, ..., in).
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  at::Tensor weight_;
  at::Tensor bias_;
};

class Norm {
 public:
  Norm(Weights& weights, const std::string& name, int64_t channels, int64_t groups, bool silu);

  // `modulation`, if defined, is (n, 2c): the scale, then the shift. `mask`, if defined, is boolean
  // (n, z, y, x); the other voxels stay out of the statistics and come out as zero.
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& modulation = {},
                        const at::Tensor& mask = {}) const;

 private:
  int64_t groups_;
  bool silu_;
  at::Tensor weight_;
  at::Tensor bias_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_MODELS_LAYERS_LAYERS_H_
