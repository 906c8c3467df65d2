// The way of a volume's voxels to a network and back: copying boxes, converting, and blending.
#ifndef STILLVOX_KERNELS_VOLUME_QUEUE_H_
#define STILLVOX_KERNELS_VOLUME_QUEUE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "kernels/volume/box.h"
#include "kernels/volume/voxel_type.h"

struct CUstream_st;

namespace stillvox::kernels::volume {

// Packed voxels, as a client sends them: an array of `box` for each channel.
struct Voxels {
  const std::byte* data = nullptr;
  VoxelType type = VoxelType::kFloat32;
  Box box;

  friend bool operator==(const Voxels&, const Voxels&) = default;
};

// Converts one part (0, or 1 for the imaginary one) of a box within `input` to floats.
struct Cut {
  Voxels input;
  int part = 0;
  Box box;
  float* values = nullptr;
};

// Sets the values outside a mask to NaN, so that FillHoles does not read them.
struct Exclude {
  Box box;
  float* values = nullptr;
  // An array of `mask_box`, which holds `box`, that is not 0 inside.
  const uint8_t* mask = nullptr;
  Box mask_box;
};

// Multiplies values by a positive factor. A product beyond float32 becomes the largest float.
struct Scale {
  Box box;
  float* values = nullptr;
  float factor = 1;
  // Takes every value for 1, without reading it.
  bool fill = false;
};

//               inside the mask                          outside it   where the input is not finite
//   kDenoised   input + strength * (value - input)       the input    the input
//   kResidual   the input minus kDenoised
//   kSigma      the mean of the parts' values            0
//   kMap        the value                                0            NaN
//   kMask       1                                        0
enum class OutputKind { kDenoised, kResidual, kSigma, kMap, kMask };

// Makes a box of one channel of an output from a network's values.
struct Finish {
  OutputKind kind = OutputKind::kDenoised;
  Box box;
  // Integers are rounded to even and clamped, and NaN becomes 0.
  VoxelType type = VoxelType::kFloat32;
  std::byte* output = nullptr;

  // An array of `values_box` from each tile that shares the box, x fastest, and all of them again
  // `part_stride` floats later for an imaginary part. Only voxels inside the mask are read.
  const float* values = nullptr;
  Box values_box;
  int64_t part_stride = 0;
  // 1 or 2 along each axis. Two fade into each other from one face of the box to the other, first
  // along x, then y, then z. Where they agree the result is exactly their value.
  Extent tiles{1, 1, 1};

  Voxels input;
  // A map looks for voxels that are not finite in this many channels.
  int64_t input_channels = 1;
  // Null, or an array of `input.box` that is not 0 inside.
  const uint8_t* mask = nullptr;
  float strength = 1;

  friend bool operator==(const Finish&, const Finish&) = default;
};

// What became of the work on a queue since it was last waited for.
struct Outcome {
  // Empty unless a step failed.
  std::string error;
  bool device_lost = false;
  // Whether every value that a Finish blended was finite.
  bool finite = true;
};

// Runs steps in order on one device, whose memory their pointers lie in. Each kind of device gives
// the same bits, apart from the payload of a NaN that was converted or computed. Boxes may be
// empty, and have fewer than 2^31 voxels in device memory. Only one thread may use a queue at a
// time.
class Queue {
 public:
  virtual ~Queue() = default;

  // Copies the voxels that two arrays have in common. Either may lie in host memory.
  virtual void Copy(void* to, const Box& to_box, const void* from, const Box& from_box,
                    int64_t voxel_bytes) = 0;
  virtual void Run(const Cut& cut) = 0;
  virtual void Run(const Exclude& exclude) = 0;
  virtual void Run(const Scale& scale) = 0;
  virtual void Run(const Finish& finish) = 0;
  // Makes every value finite. NaN and infinite voxels near finite ones take the mean of their
  // neighbours. Those deeper inside a hole become zero, which a network treats as background, so
  // that a large hole does not pass for tissue without noise. `scratch` is as large as `values`.
  virtual void FillHoles(const Extent& extent, float* values, float* scratch) = 0;

  // Until this returns, the queue may still use any memory that a step named.
  virtual Outcome Wait() = 0;

  // Lets every device copy to and from host memory directly, for as long as the result lives. Null
  // if that is of no use or the system refuses; copies then go through the driver's buffers.
  virtual std::shared_ptr<void> PageLock(std::span<std::byte> memory) = 0;
};

std::unique_ptr<Queue> NewCpuQueue();
// Only in a build with CUDA. Throws std::bad_alloc.
std::unique_ptr<Queue> NewCudaQueue(int device, CUstream_st* stream);

}  // namespace stillvox::kernels::volume

#endif  // STILLVOX_KERNELS_VOLUME_QUEUE_H_
