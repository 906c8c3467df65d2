#include <cuda_runtime.h>

#include <new>
#include <utility>

#include "kernels/common/launch.cuh"
#include "kernels/volume/queue.h"
#include "kernels/volume/steps.h"

namespace stillvox::kernels::volume {
namespace {

template <typename Task>
__global__ void ForEachVoxel(const __grid_constant__ Task task, int* not_finite) {
  const Box& box = task.box;
  const auto width = static_cast<uint32_t>(box.extent.x);
  const auto height = static_cast<uint32_t>(box.extent.y);
  bool finite = true;
  gpu::ForEachIndex(box.voxels(), [&](uint32_t index) {
    const uint32_t row = index / width;
    const Extent at{box.origin.x + index % width, box.origin.y + row % height,
                    box.origin.z + row / height};
    finite &= Step(task, at, index);
  });
  // The flag lies in host memory, so a block writes it at most once.
  if (!__syncthreads_and(finite) && threadIdx.x == 0) *not_finite = 1;
}

class CudaQueue final : public Queue {
 public:
  CudaQueue(int device, cudaStream_t stream) : device_(device), stream_(stream) {
    if (cudaSetDevice(device) != cudaSuccess ||
        cudaHostAlloc(&not_finite_, sizeof(int), cudaHostAllocMapped) != cudaSuccess) {
      throw std::bad_alloc();
    }
    *not_finite_ = 0;
  }
  ~CudaQueue() override { cudaFreeHost(not_finite_); }

  void Copy(void* to, const Box& to_box, const void* from, const Box& from_box,
            int64_t voxel_bytes) override {
    const Box box = Intersection(to_box, from_box);
    if (box.voxels() == 0 || !Ready()) return;
    to = static_cast<std::byte*>(to) + to_box.IndexOf(box.origin) * voxel_bytes;
    from = static_cast<const std::byte*>(from) + from_box.IndexOf(box.origin) * voxel_bytes;
    // Whole rows, and then whole slices, join into one longer row, which copies faster.
    Extent size = box.extent;
    Extent to_size = to_box.extent;
    Extent from_size = from_box.extent;
    for (int i = 0; i < 2 && size.x == to_size.x && size.x == from_size.x; ++i) {
      if (size.x * std::max(to_size.y, from_size.y) * voxel_bytes > kMaxPitch) break;
      for (Extent* e : {&size, &to_size, &from_size}) *e = {e->x * e->y, e->z, 1};
    }
    if (size.y * size.z == 1) {
      return Note(cudaMemcpyAsync(to, from, size.x * voxel_bytes, cudaMemcpyDefault, stream_));
    }
    const auto pitched = [&](const void* data, const Extent& array) {
      return make_cudaPitchedPtr(const_cast<void*>(data), array.x * voxel_bytes,
                                 array.x * voxel_bytes, array.y);
    };
    cudaMemcpy3DParms copy = {};
    copy.dstPtr = pitched(to, to_size);
    copy.srcPtr = pitched(from, from_size);
    copy.extent = make_cudaExtent(size.x * voxel_bytes, size.y, size.z);
    copy.kind = cudaMemcpyDefault;
    Note(cudaMemcpy3DAsync(&copy, stream_));
  }

  void Run(const Cut& cut) override { Launch(cut); }
  void Run(const Exclude& exclude) override { Launch(exclude); }
  void Run(const Scale& scale) override { Launch(scale); }
  void Run(const Finish& finish) override { Launch(finish); }

  void FillHoles(const Extent& extent, float* values, float* scratch) override {
    ForEachFillLayer(extent, values, scratch, [&](const FillLayer& layer) { Launch(layer); });
  }

  Outcome Wait() override {
    Ready();
    const cudaError_t waited = cudaStreamSynchronize(stream_);
    Note(waited);
    const cudaError_t error = std::exchange(error_, cudaSuccess);
    return {.error = error == cudaSuccess ? "" : cudaGetErrorString(error),
            .device_lost = waited != cudaSuccess,
            .finite = std::exchange(*not_finite_, 0) == 0};
  }

  std::shared_ptr<void> PageLock(std::span<std::byte> memory) override {
    if (!Ready()) return nullptr;
    if (cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable) != cudaSuccess) {
      cudaGetLastError();
      return nullptr;
    }
    return {memory.data(), [device = device_](void* data) {
              cudaSetDevice(device);
              cudaHostUnregister(data);
            }};
  }

 private:
  // The longest row that a copy of several can step over.
  static constexpr int64_t kMaxPitch = INT32_MAX;
  static constexpr int kVoxelsPerThread = 4;

  void Note(cudaError_t error) {
    if (error == cudaSuccess) return;
    // The runtime keeps an error until it is read, and the next launch would take it for its own.
    cudaGetLastError();
    if (error_ == cudaSuccess) error_ = error;
  }

  // After an error, no step runs on what the failed one left behind.
  bool Ready() {
    Note(cudaSetDevice(device_));
    return error_ == cudaSuccess;
  }

  template <typename Task>
  void Launch(const Task& task) {
    if (task.box.voxels() == 0 || !Ready()) return;
    const gpu::Grid grid = gpu::GridFor(CeilDiv<int64_t>(task.box.voxels(), kVoxelsPerThread));
    gpu::Launch(ForEachVoxel<Task>, grid, stream_, task, not_finite_);
    Note(cudaGetLastError());
  }

  const int device_;
  const cudaStream_t stream_;
  int* not_finite_ = nullptr;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace

std::unique_ptr<Queue> NewCudaQueue(int device, CUstream_st* stream) {
  return std::make_unique<CudaQueue>(device, stream);
}

}  // namespace stillvox::kernels::volume
