#include <cuda_runtime.h>

#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "kernels/common/launch.cuh"
#include "kernels/volume/host_copy.h"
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

template <typename T>
using PageLocked = std::unique_ptr<T, cudaError_t (*)(void*)>;

template <typename T>
PageLocked<T> AllocatePageLocked(int device, size_t count) {
  T* data = nullptr;
  if (cudaSetDevice(device) != cudaSuccess ||
      cudaHostAlloc(&data, count * sizeof(T), cudaHostAllocMapped) != cudaSuccess) {
    throw std::bad_alloc();
  }
  return {data, cudaFreeHost};
}

// Pageable memory goes through a page-locked bounce buffer. The driver has its own, but makes the
// caller wait for the GPU in every such copy, and a tile of a series has hundreds.
class CudaQueue final : public Queue {
 public:
  CudaQueue(int device, cudaStream_t stream)
      : device_(device),
        stream_(stream),
        not_finite_(AllocatePageLocked<int>(device, 1)),
        bounce_(AllocatePageLocked<std::byte>(device, kBounceBytes)) {
    *not_finite_ = 0;
  }

  void Copy(void* to, const Box& to_box, const void* from, const Box& from_box,
            int64_t voxel_bytes) override {
    const Box box = Intersection(to_box, from_box);
    if (box.voxels() == 0 || !Ready()) return;
    const bool from_pageable = IsPageable(from);
    // An earlier step may have written what this one reads.
    if (from_pageable && !downloads_.empty()) Drain();
    if (IsPageable(to)) {
      ForEachPiece(box, kPieceBytes / voxel_bytes, [&](const Box& piece) {
        std::byte* room = TakeRoom(piece.voxels() * voxel_bytes);
        CopyDirectly(room, piece, from, from_box, voxel_bytes);
        downloads_.push_back({to, to_box, room, piece, voxel_bytes});
      });
    } else if (from_pageable) {
      ForEachPiece(box, kPieceBytes / voxel_bytes, [&](const Box& piece) {
        std::byte* room = TakeRoom(piece.voxels() * voxel_bytes);
        CopyOnHost(room, piece, from, from_box, voxel_bytes);
        CopyDirectly(to, to_box, room, piece, voxel_bytes);
      });
    } else {
      CopyDirectly(to, to_box, from, from_box, voxel_bytes);
    }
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
    const cudaError_t waited = Drain();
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
  // A piece that is on its way to the bounce buffer, and its place in pageable memory.
  struct Download {
    void* to;
    Box to_box;
    const std::byte* room;
    Box piece;
    int64_t voxel_bytes;
  };

  static constexpr int64_t kBounceBytes = 32 << 20;
  // One piece crosses the bus while the host packs the next.
  static constexpr int64_t kPieceBytes = 2 << 20;
  static constexpr int64_t kRoomAlignment = 256;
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

  bool IsPageable(const void* data) {
    cudaPointerAttributes attributes = {};
    Note(cudaPointerGetAttributes(&attributes, data));
    return attributes.type == cudaMemoryTypeUnregistered;
  }

  std::byte* TakeRoom(int64_t bytes) {
    bytes = CeilDiv(bytes, kRoomAlignment) * kRoomAlignment;
    if (bounce_used_ + bytes > kBounceBytes) Drain();
    return bounce_.get() + std::exchange(bounce_used_, bounce_used_ + bytes);
  }

  // Waits for the stream, and empties the bounce buffer.
  cudaError_t Drain() {
    const cudaError_t waited = cudaStreamSynchronize(stream_);
    Note(waited);
    if (error_ != cudaSuccess) downloads_.clear();
    for (const auto& [to, to_box, room, piece, voxel_bytes] : downloads_) {
      CopyOnHost(to, to_box, room, piece, voxel_bytes);
    }
    downloads_.clear();
    bounce_used_ = 0;
    return waited;
  }

  void CopyDirectly(void* to, const Box& to_box, const void* from, const Box& from_box,
                    int64_t voxel_bytes) {
    const Box box = Intersection(to_box, from_box);
    if (error_ != cudaSuccess) return;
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

  template <typename Task>
  void Launch(const Task& task) {
    if (task.box.voxels() == 0 || !Ready()) return;
    const gpu::Grid grid = gpu::GridFor(CeilDiv<int64_t>(task.box.voxels(), kVoxelsPerThread));
    gpu::Launch(ForEachVoxel<Task>, grid, stream_, task, not_finite_.get());
    Note(cudaGetLastError());
  }

  const int device_;
  const cudaStream_t stream_;
  const PageLocked<int> not_finite_;
  const PageLocked<std::byte> bounce_;
  int64_t bounce_used_ = 0;
  std::vector<Download> downloads_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace

std::unique_ptr<Queue> NewCudaQueue(int device, CUstream_st* stream) {
  return std::make_unique<CudaQueue>(device, stream);
}

}  // namespace stillvox::kernels::volume
