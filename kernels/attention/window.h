// Which keys a query sees and which bias entry each pair takes. Shared by the CPU and the GPU.
//
// All the kernels speak of the rows and columns of the score matrix. A row is a voxel whose result
// is being accumulated, and its columns are the voxels that contribute to it. Of the volume itself,
// a plane has one z, and a line has one z and one y. A halo is the box that holds all the columns
// of some rows, and a tap is a position in the window.
#ifndef STILLVOX_KERNELS_ATTENTION_WINDOW_H_
#define STILLVOX_KERNELS_ATTENTION_WINDOW_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/attention/attention.h"
#include "kernels/common/types.h"

namespace stillvox::kernels::attention {

constexpr int kMaxWindow = 9;
constexpr int kMaxHeadSize = 128;

using Voxel = std::array<int, 3>;

// In the forward and dQ passes the rows are queries, and their columns are the keys that they see.
// The dK/dV pass works on the transpose: its rows are keys, and their columns the queries that see
// them.
enum class RowType { kQuery, kKey };

struct Range {
  STILLVOX_HOST_DEVICE int size() const { return end - begin; }
  STILLVOX_HOST_DEVICE bool contains(int i) const { return (i >= begin) & (i < end); }

  int begin;
  int end;
};

// One residue class of one axis, in which dilation has become 1.
struct Axis {
  template <RowType kRowType>
  STILLVOX_HOST_DEVICE Range Columns(int i) const {
    const int radius = window / 2;
    if (!shift) return {std::max(i - radius, 0), std::min(i + radius + 1, length)};
    if (kRowType == RowType::kKey) {
      return {i < window ? 0 : i - radius, i >= length - window ? length : i + radius + 1};
    }
    const int start = std::max(std::min(i - radius, length - window), 0);
    return {start, start + window};
  }

  // The columns of any of `rows`, which must not be empty.
  template <RowType kRowType>
  STILLVOX_HOST_DEVICE Range Columns(Range rows) const {
    return {Columns<kRowType>(rows.begin).begin, Columns<kRowType>(rows.end - 1).end};
  }

  // A pair's tap, from 0 to Windows::taps, is key - TapOrigin(query).
  STILLVOX_HOST_DEVICE int TapOrigin(int query) const {
    if (!shift) return query - window / 2;
    return relative ? query - (window - 1) : Columns<RowType::kQuery>(query).begin;
  }

  template <RowType kRowType>
  STILLVOX_HOST_DEVICE int Tap(int row, int column) const {
    return kRowType == RowType::kQuery ? column - TapOrigin(row) : row - TapOrigin(column);
  }

  int length;
  int window;
  bool shift;
  bool relative;
};

// The geometry of a checked spec. Taps are the bias entries that can occur: all of them, except
// that cut windows reach only the middle of a relative bias.
struct Windows {
  explicit Windows(const AttentionSpec& spec)
      : shift(spec.edge == AttentionEdge::kShift), relative(spec.bias == AttentionBias::kRelative) {
    for (int a = 0; a < 3; ++a) {
      extent[a] = static_cast<int>(spec.extent[a]);
      window[a] = static_cast<int>(spec.window[a]);
      // Beyond the extent, more dilation changes nothing: each voxel is alone in its class.
      dilation[a] = static_cast<int>(std::min(spec.dilation[a], spec.extent[a]));
      bias_extent[a] = relative ? 2 * window[a] - 1 : window[a];
      taps[a] = shift ? bias_extent[a] : window[a];
    }
  }

  STILLVOX_HOST_DEVICE Axis AxisOf(int a, int residue) const {
    const int length = dilation[a] == 1 ? extent[a] : CeilDiv(extent[a] - residue, dilation[a]);
    return {length, window[a], shift, relative};
  }

  STILLVOX_HOST_DEVICE int voxels() const { return extent[0] * extent[1] * extent[2]; }
  STILLVOX_HOST_DEVICE int tap_count() const { return taps[0] * taps[1] * taps[2]; }
  STILLVOX_HOST_DEVICE int bias_count() const {
    return bias_extent[0] * bias_extent[1] * bias_extent[2];
  }

  STILLVOX_HOST_DEVICE int IndexOf(const Voxel& voxel) const {
    return (voxel[0] * extent[1] + voxel[1]) * extent[2] + voxel[2];
  }

  STILLVOX_HOST_DEVICE Voxel VoxelAt(int index) const {
    return {index / extent[2] / extent[1], index / extent[2] % extent[1], index % extent[2]};
  }

  STILLVOX_HOST_DEVICE Voxel TapAt(int index) const {
    return {index / taps[2] / taps[1], index / taps[2] % taps[1], index % taps[2]};
  }

  // The key that `query` meets at `tap`, if there is one.
  STILLVOX_HOST_DEVICE bool FindKey(const Voxel& query, const Voxel& tap, Voxel& key) const {
    for (int a = 0; a < 3; ++a) {
      const Axis axis = AxisOf(a, query[a] % dilation[a]);
      const int in_class = query[a] / dilation[a];
      const int column = axis.TapOrigin(in_class) + tap[a];
      if (!axis.Columns<RowType::kQuery>(in_class).contains(column)) return false;
      key[a] = query[a] + (column - in_class) * dilation[a];
    }
    return true;
  }

  // Where a tap is in one head's bias.
  STILLVOX_HOST_DEVICE int BiasIndex(const Voxel& tap) const {
    int index = 0;
    for (int a = 0; a < 3; ++a) {
      index = index * bias_extent[a] + tap[a] + (bias_extent[a] - taps[a]) / 2;
    }
    return index;
  }

  // Whether any tap has this index in the bias.
  STILLVOX_HOST_DEVICE bool IsTap(int index) const {
    for (int a = 2; a >= 0; index /= bias_extent[a--]) {
      if (!Range{0, taps[a]}.contains(index % bias_extent[a] - (bias_extent[a] - taps[a]) / 2))
        return false;
    }
    return true;
  }

  // Calls visit(column, bias index) for each column of `row`, x fastest.
  template <RowType kRowType, typename Visit>
  STILLVOX_HOST_DEVICE void ForEachColumn(const Voxel& row, Visit&& visit) const {
    std::array<Axis, 3> axis;
    std::array<Range, 3> range;
    Voxel in_class;
    for (int a = 0; a < 3; ++a) {
      axis[a] = AxisOf(a, row[a] % dilation[a]);
      in_class[a] = row[a] / dilation[a];
      range[a] = axis[a].Columns<kRowType>(in_class[a]);
    }
    for (int z = range[0].begin; z < range[0].end; ++z) {
      for (int y = range[1].begin; y < range[1].end; ++y) {
        for (int x = range[2].begin; x < range[2].end; ++x) {
          visit(Voxel{row[0] + (z - in_class[0]) * dilation[0],
                      row[1] + (y - in_class[1]) * dilation[1],
                      row[2] + (x - in_class[2]) * dilation[2]},
                BiasIndex({axis[0].Tap<kRowType>(in_class[0], z),
                           axis[1].Tap<kRowType>(in_class[1], y),
                           axis[2].Tap<kRowType>(in_class[2], x)}));
        }
      }
    }
  }

  bool shift;
  bool relative;
  Voxel extent;
  Voxel window;
  Voxel dilation;
  Voxel bias_extent;
  Voxel taps;
};

// The row of `array` at a voxel. T is const for an input.
template <typename T, typename Pointer>
STILLVOX_HOST_DEVICE T* RowOf(const HeadArray<Pointer>& array, int64_t item, int64_t head,
                              const Voxel& voxel) {
  return static_cast<T*>(array.data) + item * array.batch_stride + head * array.head_stride +
         voxel[0] * array.stride[0] + voxel[1] * array.stride[1] + voxel[2] * array.stride[2];
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_WINDOW_H_
