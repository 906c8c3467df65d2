#include "server/models/runtime/devices.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

#ifdef STILLVOX_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#endif

namespace stillvox {
namespace {

int CountGpus() {
  int count = 0;
#ifdef STILLVOX_WITH_CUDA
  if (cudaGetDeviceCount(&count) != cudaSuccess) return 0;
#endif
  return count;
}

absl::Status NoSuchGpu(std::string_view name) {
#ifdef STILLVOX_WITH_CUDA
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  const std::string reason =
      error == cudaSuccess ? absl::StrCat("there are ", count, " GPUs") : cudaGetErrorString(error);
#else
  const std::string reason = "this server was built without CUDA";
#endif
  return absl::InvalidArgumentError(absl::StrCat("no device ", name, ": ", reason));
}

}  // namespace

absl::StatusOr<std::vector<c10::Device>> FindDevices(std::string_view names) {
  const int gpus = names == "cpu" ? 0 : CountGpus();
  if (names == "cpu" || (names == "auto" && gpus == 0)) return {{c10::Device(c10::kCPU)}};
  std::vector<c10::Device> devices;
  if (names == "auto") {
    for (int index = 0; index < gpus; ++index) devices.emplace_back(c10::kCUDA, index);
    return devices;
  }
  for (const std::string_view name : absl::StrSplit(names, ',')) {
    int index = 0;
    if (!name.starts_with("cuda:") || !absl::SimpleAtoi(name.substr(5), &index) || index < 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the device is '", names, "'; it must be auto, cpu, cuda:N or a list of cuda:N"));
    }
    if (index >= gpus) return NoSuchGpu(name);
    if (std::ranges::count(devices, index, &c10::Device::index) > 0) {
      return absl::InvalidArgumentError(absl::StrCat("device ", name, " is listed twice"));
    }
    devices.emplace_back(c10::kCUDA, index);
  }
  return devices;
}

std::string DescribeDevice(c10::Device device) {
#ifdef STILLVOX_WITH_CUDA
  cudaDeviceProp properties;
  if (device.is_cuda() && cudaGetDeviceProperties(&properties, device.index()) == cudaSuccess) {
    return absl::StrCat(device.str(), " (", properties.name, ")");
  }
#endif
  return device.str();
}

int64_t ReservedBytes([[maybe_unused]] c10::Device device) {
#ifdef STILLVOX_WITH_CUDA
  if (device.is_cuda()) {
    return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index())
        .reserved_bytes[0]
        .current;
  }
#endif
  return 0;
}

c10::Stream NewStream(c10::Device device) {
#ifdef STILLVOX_WITH_CUDA
  if (device.is_cuda()) {
    // By default a thread spins while it waits. The other workers keep the GPU busy while one
    // wakes, and the cores are better spent on gRPC.
    if (cudaSetDevice(device.index()) != cudaSuccess ||
        cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync) != cudaSuccess) {
      cudaGetLastError();
    }
    return c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index());
  }
#endif
  return c10::Stream(c10::Stream::DEFAULT, device);
}

std::unique_ptr<kernels::volume::Queue> NewQueue([[maybe_unused]] c10::Stream stream) {
#ifdef STILLVOX_WITH_CUDA
  if (stream.device().is_cuda()) {
    return kernels::volume::NewCudaQueue(stream.device_index(),
                                         c10::cuda::CUDAStream(stream).stream());
  }
#endif
  return kernels::volume::NewCpuQueue();
}

int64_t PeakBytes([[maybe_unused]] c10::Device device, const std::function<void()>& work) {
#ifdef STILLVOX_WITH_CUDA
  if (device.is_cuda()) {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    allocator::resetPeakStats(device.index());
    work();
    const auto allocated = allocator::getDeviceStats(device.index()).allocated_bytes[0];
    return allocated.peak - allocated.current;
  }
#endif
  work();
  return 0;
}

void KeepForStreams([[maybe_unused]] std::span<const c10::Stream> streams,
                    [[maybe_unused]] int64_t bytes) {
#ifdef STILLVOX_WITH_CUDA
  if (bytes == 0) return;
  // torch keeps what a stream frees for that stream, and cuts later tensors out of it. Tensors of
  // up to 1 MiB come from a pool of their own.
  constexpr int64_t kSmallBytes = 1 << 20;
  constexpr int kSmallTensors = 128;
  namespace allocator = c10::cuda::CUDACachingAllocator;
  allocator::emptyCache();
  for (const c10::Stream stream : streams) {
    const c10::cuda::CUDAStreamGuard guard(stream);
    std::vector<c10::DataPtr> held;
    held.push_back(allocator::get()->allocate(bytes));
    for (int i = 0; i < kSmallTensors; ++i) held.push_back(allocator::get()->allocate(kSmallBytes));
  }
#endif
}

bool Recover([[maybe_unused]] c10::Stream stream) {
#ifdef STILLVOX_WITH_CUDA
  if (stream.device().is_cuda()) {
    return cudaStreamSynchronize(c10::cuda::CUDAStream(stream).stream()) == cudaSuccess;
  }
#endif
  return true;
}

}  // namespace stillvox
