// What each step of a Queue does to one voxel. The CPU and the GPU differ only in their loops.
#ifndef STILLVOX_KERNELS_VOLUME_STEPS_H_
#define STILLVOX_KERNELS_VOLUME_STEPS_H_

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/common/types.h"
#include "kernels/volume/convert.h"
#include "kernels/volume/queue.h"

namespace stillvox::kernels::volume {

// Each step below is for the voxel at `at` in the volume, which is number `index` of its box. It
// returns false if it met a network's value that is not finite.

STILLVOX_HOST_DEVICE bool Step(const Cut& cut, const Extent& at, int64_t index) {
  cut.values[index] = Load(cut.input.type, cut.input.data, cut.input.box.IndexOf(at), cut.part);
  return true;
}

STILLVOX_HOST_DEVICE bool Step(const Exclude& exclude, const Extent& at, int64_t index) {
  if (exclude.mask[exclude.mask_box.IndexOf(at)] == 0) exclude.values[index] = NAN;
  return true;
}

STILLVOX_HOST_DEVICE bool Step(const Scale& scale, const Extent& /*at*/, int64_t index) {
  const float product = scale.fill ? scale.factor : scale.factor * scale.values[index];
  scale.values[index] = product > FLT_MAX ? FLT_MAX : product;
  return true;
}

// One layer of FillHoles. It writes to another array than it reads, so the fill has no direction.
struct FillLayer {
  Box box;
  const float* from;
  float* to;
  // Sets what is left of the holes to zero instead.
  bool last;
};

template <typename Run>
void ForEachFillLayer(const Extent& extent, float* values, float* scratch, const Run& run) {
  run(FillLayer{{{}, extent}, values, scratch, false});
  run(FillLayer{{{}, extent}, scratch, values, false});
  run(FillLayer{{{}, extent}, values, scratch, false});
  run(FillLayer{{{}, extent}, scratch, values, true});
}

// The mean of the finite voxels that share a face with this one; NaN if there is none.
STILLVOX_HOST_DEVICE float NeighbourMean(const Extent& extent, const float* voxel,
                                         const Extent& at) {
  double sum = 0;
  int count = 0;
  const auto add = [&](bool inside, int64_t step) {
    if (!inside || !IsFinite(voxel[step])) return;
    sum += voxel[step];
    ++count;
  };
  const auto add_both = [&](int64_t position, int64_t size, int64_t stride) {
    add(position > 0, -stride);
    add(position + 1 < size, stride);
  };
  add_both(at.x, extent.x, 1);
  add_both(at.y, extent.y, extent.x);
  add_both(at.z, extent.z, extent.x * extent.y);
  return count == 0 ? NAN : static_cast<float>(sum / count);
}

STILLVOX_HOST_DEVICE bool Step(const FillLayer& layer, const Extent& at, int64_t index) {
  const float value = layer.from[index];
  layer.to[index] = IsFinite(value) ? value
                    : layer.last    ? 0
                                    : NeighbourMean(layer.box.extent, layer.from + index, at);
  return true;
}

// read(0), or that faded into read(1) if there are two tiles.
template <typename Read>
STILLVOX_HOST_DEVICE float Fade(int64_t tiles, int64_t position, int64_t width, const Read& read) {
  const float earlier = read(0);
  if (tiles == 1) return earlier;
  // Smoothstep, which gives little weight to the voxels at a tile's face: they lack context.
  const float t = (static_cast<float>(position) + 0.5F) / static_cast<float>(width);
  return earlier + t * t * (3 - 2 * t) * (read(1) - earlier);
}

STILLVOX_HOST_DEVICE float Blend(const Finish& finish, const Extent& at, int part) {
  const float* first = finish.values + part * finish.part_stride + finish.values_box.IndexOf(at);
  const Extent& tiles = finish.tiles;
  const Box& box = finish.box;
  return Fade(tiles.z, at.z - box.origin.z, box.extent.z, [&](int z) {
    return Fade(tiles.y, at.y - box.origin.y, box.extent.y, [&](int y) {
      return Fade(tiles.x, at.x - box.origin.x, box.extent.x, [&](int x) {
        return first[((z * tiles.y + y) * tiles.x + x) * finish.values_box.voxels()];
      });
    });
  });
}

STILLVOX_HOST_DEVICE bool InputIsFinite(const Voxels& input, int64_t channels, int64_t index) {
  bool finite = true;
  for (int64_t channel = 0; channel < channels; ++channel, index += input.box.voxels()) {
    for (int part = 0; part < Parts(input.type); ++part) {
      finite &= IsFinite(Load(input.type, input.data, index, part));
    }
  }
  return finite;
}

STILLVOX_HOST_DEVICE bool FinishImage(const Finish& finish, const Extent& at, int64_t index,
                                      int64_t source, bool inside) {
  const Voxels& input = finish.input;
  const bool untouched = !inside || finish.strength == 0 || !InputIsFinite(input, 1, source);
  if (untouched && finish.kind == OutputKind::kDenoised && input.type == VoxelType::kFloat16 &&
      finish.type == VoxelType::kFloat16) {
    // The way through a float would change a NaN's bits.
    reinterpret_cast<uint16_t*>(finish.output)[index] =
        reinterpret_cast<const uint16_t*>(input.data)[source];
    return true;
  }
  bool finite = true;
  for (int part = 0; part < Parts(input.type); ++part) {
    const float before = Load(input.type, input.data, source, part);
    float value = before;
    if (!untouched) {
      value = Blend(finish, at, part);
      finite &= IsFinite(value);
      if (finish.strength != 1) value = before + finish.strength * (value - before);
    }
    if (finish.kind == OutputKind::kResidual) value = before - value;
    Store(finish.type, finish.output, index, part, value);
  }
  return finite;
}

STILLVOX_HOST_DEVICE bool Step(const Finish& finish, const Extent& at, int64_t index) {
  const int64_t source = finish.input.box.IndexOf(at);
  const bool inside = finish.mask == nullptr || finish.mask[source] != 0;
  if (finish.kind == OutputKind::kDenoised || finish.kind == OutputKind::kResidual) {
    return FinishImage(finish, at, index, source, inside);
  }
  float value = !inside ? 0 : finish.kind == OutputKind::kMask ? 1 : Blend(finish, at, 0);
  if (inside && finish.kind == OutputKind::kSigma && Parts(finish.input.type) == 2) {
    value += 0.5F * (Blend(finish, at, 1) - value);
  }
  const bool unknown = inside && finish.kind == OutputKind::kMap &&
                       !InputIsFinite(finish.input, finish.input_channels, source);
  Store(finish.type, finish.output, index, 0, unknown ? NAN : value);
  return IsFinite(value);
}

}  // namespace stillvox::kernels::volume

#endif  // STILLVOX_KERNELS_VOLUME_STEPS_H_
