#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "kernels/attention/sm90_tensor_map.cuh"

namespace stillvox::kernels::attention {
namespace {

// Axes run from the fastest to the slowest, and the strides, in bytes, leave out the first.
bool Encode(CUtensorMap& map, CUtensorMapDataType type, const void* data,
            const std::array<int64_t, 5>& extent, const std::array<int64_t, 4>& stride,
            const std::array<cuuint32_t, 5>& box, CUtensorMapSwizzle swizzle) {
  // Found at run time, so that the library loads on a host without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr || std::ranges::min(stride) < 0 ||
      extent[4] > std::numeric_limits<int>::max()) {
    return false;
  }
  constexpr cuuint32_t kEveryElement[5] = {1, 1, 1, 1, 1};
  return encode(&map, type, 5, const_cast<void*>(data),
                reinterpret_cast<const cuuint64_t*>(extent.data()),
                reinterpret_cast<const cuuint64_t*>(stride.data()), box.data(), kEveryElement,
                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

bool MakeHeadTensorMap(const AttentionSpec& spec, const HeadArray<const void*>& array, int lines,
                       int width, TensorMap& tensor) {
  const int64_t item_stride = spec.batch > 1 ? array.batch_stride : 0;
  const int64_t head_stride = spec.heads > 1 ? array.head_stride : 0;
  if (item_stride < 0 || head_stride < 0) return false;
  const int64_t unit = std::max<int64_t>(std::gcd(item_stride, head_stride), 8);
  tensor.item_step = item_stride / unit;
  tensor.head_step = head_stride / unit;
  const int64_t last = ((spec.batch - 1) * item_stride + (spec.heads - 1) * head_stride) / unit;
  return Encode(tensor.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, array.data,
                {spec.head_size, spec.extent[2], spec.extent[1], spec.extent[0], last + 1},
                {2 * array.stride[2], 2 * array.stride[1], 2 * array.stride[0], 2 * unit},
                {static_cast<cuuint32_t>(spec.head_size), static_cast<cuuint32_t>(width),
                 static_cast<cuuint32_t>(lines), 1, 1},
                spec.head_size == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
}

bool MakeStatsTensorMap(const AttentionSpec& spec, const void* stats, int used, int pitch,
                        int lines, int width, TensorMap& tensor) {
  const int64_t line = int64_t{8} * pitch;
  const int64_t plane = line * spec.extent[1];
  return Encode(tensor.map, CU_TENSOR_MAP_DATA_TYPE_UINT64, stats,
                {used, spec.extent[1], spec.extent[0], spec.heads, spec.batch},
                {line, plane, plane * spec.extent[0], plane * spec.extent[0] * spec.heads},
                {static_cast<cuuint32_t>(width), static_cast<cuuint32_t>(lines), 1, 1, 1},
                CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace stillvox::kernels::attention
