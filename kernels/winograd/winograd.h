// A 3x3x3 convolution in float32 for the CPU, with a quarter of the multiplications: Winograd's
// F(4x4, 3x3) within each plane, and plain taps across planes. It pads with zeros, and its bits do
// not depend on the number of threads.
#ifndef STILLVOX_KERNELS_WINOGRAD_WINOGRAD_H_
#define STILLVOX_KERNELS_WINOGRAD_WINOGRAD_H_

#include <cstdint>
#include <vector>

namespace stillvox::kernels {

class WinogradConvolution {
 public:
  // Whether it can take these channel counts, and its fourfold weights stay in cache.
  static bool Suits(int64_t in, int64_t out);

  // `weight` is (out, z, y, x, in).
  WinogradConvolution(const float* weight, int64_t in, int64_t out);

  // From (depth, height, width, in) to (depth, height, width, out). Thread-safe.
  void Run(const float* x, int64_t depth, int64_t height, int64_t width, float* y) const;

 private:
  int64_t in_;
  int64_t out_;
  std::vector<float> weight_;
};

}  // namespace stillvox::kernels

#endif  // STILLVOX_KERNELS_WINOGRAD_WINOGRAD_H_
