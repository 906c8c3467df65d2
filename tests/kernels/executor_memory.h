// What the tests of the models' tile kernels share.
#ifndef STILLVOX_TESTS_KERNELS_EXECUTOR_MEMORY_H_
#define STILLVOX_TESTS_KERNELS_EXECUTOR_MEMORY_H_

#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "kernels/common/types.h"
#include "server/models/tiles/tile_extent.h"

#ifdef STILLVOX_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace stillvox::kernels {

inline bool HasGpu() {
  int count = 0;
#ifdef STILLVOX_WITH_CUDA
  if (cudaGetDeviceCount(&count) != cudaSuccess) return false;
#endif
  return count > 0;
}

// An executor's memory. Each array is an allocation of its own, so that a sanitizer sees overruns.
class Memory {
 public:
  explicit Memory(Executor executor) : cuda_(executor.cuda) {}

  template <typename T>
  T* Put(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    void* array = Allocate(values.size() * sizeof(T));
    Copy(array, values.data(), values.size() * sizeof(T));
    return static_cast<T*>(array);
  }

  // Every float in it is NaN.
  template <typename T>
  T* Poisoned(size_t count) {
    return reinterpret_cast<T*>(Put(std::vector<uint8_t>(count * sizeof(T), 0xff)));
  }

  template <typename T>
  std::vector<T> Get(const T* array, size_t count) const {
    std::vector<T> values(count);
    Copy(values.data(), array, count * sizeof(T));
    return values;
  }

 private:
  void* Allocate(size_t bytes) {
#ifdef STILLVOX_WITH_CUDA
    if (cuda_) {
      void* array = nullptr;
      EXPECT_EQ(cudaMalloc(&array, bytes), cudaSuccess);
      return arrays_.emplace_back(array, cudaFree).get();
    }
#endif
    return arrays_.emplace_back(std::malloc(bytes), std::free).get();
  }

  void Copy(void* target, const void* source, size_t bytes) const {
#ifdef STILLVOX_WITH_CUDA
    if (cuda_) {
      EXPECT_EQ(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), cudaSuccess);
      return;
    }
#endif
    std::memcpy(target, source, bytes);
  }

  [[maybe_unused]] bool cuda_;
  std::vector<std::shared_ptr<void>> arrays_;
};

inline TileExtent InCells(const TileExtent& extent) {
  return {CeilDiv(extent.x, 4) * 4, CeilDiv(extent.y, 4) * 4, CeilDiv(extent.z, 4) * 4};
}

inline std::vector<float> Normal(size_t count, float mean, float deviation, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

}  // namespace stillvox::kernels

#endif  // STILLVOX_TESTS_KERNELS_EXECUTOR_MEMORY_H_
