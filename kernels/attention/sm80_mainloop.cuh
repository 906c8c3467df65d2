// The mainloop of the sm80 forward, dQ and dK/dV kernels. window.h defines rows, columns and halos.
//
// Tiling. A patch is 4x4 rows in one plane: the M of an mma.sync. A warp has a patch in each of one
// or two consecutive planes, the patches of a block's warps make a tile, and a block works through
// a stack of tiles along z in one head. A warp takes each plane of its halo in N tiles of 16
// columns, so with a window of 5 each row computes 8 * 8 scores in a plane, of which 25 count.
// Every patch takes every N tile, masked or not: without branches, one patch's MMAs overlap
// another's exponentials.
//
// Pipeline. cp.async double-buffers the planes of the tile's halo, with one __syncthreads a plane.
//
// Shared memory. The two stages, the bias table, the N tile tables, and in the dQ pass each warp's
// part of the bias gradient. sm80_plan.h has the layout.
#ifndef STILLVOX_KERNELS_ATTENTION_SM80_MAINLOOP_CUH_
#define STILLVOX_KERNELS_ATTENTION_SM80_MAINLOOP_CUH_

#include <cstdint>
#include <numbers>
#include <utility>

#include "kernels/attention/sm80_n_tile.cuh"
#include "kernels/attention/sm80_plan.h"
#include "kernels/attention/sm80_tables.cuh"
#include "kernels/attention/softmax_stats.cuh"
#include "kernels/attention/window.h"
#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp.cuh"
#include "kernels/ptx/cp_async.cuh"

namespace stillvox::kernels::attention {

// kMasked says that the columns are keys under a mask.
template <typename T, int kHeadSize, Pass kPass, bool kMasked>
class Sm80Mainloop {
 public:
  static constexpr RowType kRowType = RowTypeOf(kPass);
  static constexpr int kPatches = TuningFor(kPass, kHeadSize).patches;
  static constexpr int kHeadFragments = kHeadSize / 16;
  using RowFragments = OperandFragment[kPatches][kHeadFragments];
  using Accumulators = AccumFragment[kPatches][kHeadFragments];

  // The columns' operands come from `first` and `second`. Only the dK/dV pass needs `stats`.
  __device__ __forceinline__ Sm80Mainloop(const Sm80Plan& plan, const AttentionSpec& spec,
                                          const AttentionInputs& inputs,
                                          const HeadArray<const void*>& first,
                                          const HeadArray<const void*>& second,
                                          const SoftmaxStats* stats = nullptr)
      : plan_(plan), windows_(plan.windows), spec_(spec), inputs_(inputs), stats_(stats) {
    unsigned block = blockIdx.x;
    unsigned warp = gpu::WarpIndex();
    const auto take = [](unsigned& digits, unsigned base) {
      return gpu::Uniform(std::exchange(digits, digits / base) % base);
    };
    head_ = take(block, spec.heads);
    Voxel residue;
    Voxel place;  // Of the warp in the tile.
    Axis axes[3];
    Range stack[3];
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      residue[a] = windows_.dilation[a] > 1 ? take(block, windows_.dilation[a]) : 0;
      axes[a] = windows_.AxisOf(a, residue[a]);
      const int begin = take(block, plan.stacks[a]) * plan.stack_extent[a];
      stack[a] = {begin, min(begin + plan.stack_extent[a], axes[a].length)};
      place[a] = take(warp, plan.warps[a]);
    }
    item_ = gpu::Uniform(block);
    length_z_ = gpu::Uniform(axes[0].length);
    depth_ = place[0] * kPatches;
    tile_z_ = stack[0].begin;
    end_z_ = gpu::Uniform(stack[1].size() > 0 && stack[2].size() > 0 ? stack[0].end : 0);
    if (!HasTile()) return;

    const Range ys = axes[1].Columns<kRowType>(stack[1]);
    const Range xs = axes[2].Columns<kRowType>(stack[2]);
    lines_ = gpu::Uniform(ys.size());
    width_ = gpu::Uniform(xs.size());
    const auto in_volume = [&](int a, int i) { return residue[a] + i * windows_.dilation[a]; };
    halo_corner_ = {residue[0], gpu::Uniform(in_volume(1, ys.begin)),
                    gpu::Uniform(in_volume(2, xs.begin))};
    const int y = stack[1].begin + place[1] * kPatch;
    const int x = stack[2].begin + place[2] * kPatch;
    const int row_y = y + gpu::VectorLane::row() / kPatch;
    const int row_x = x + gpu::VectorLane::row() % kPatch;
    row_y_ = row_y < stack[1].end && row_x < stack[2].end ? in_volume(1, row_y) : -1;
    row_x_ = in_volume(2, row_x);
    if (SkipsDead()) FindLiveTiles();
    if (!HasTile()) return;
    SetUpCopies(threadIdx.x % kVectors < kVectors / 2 ? first : second);
    CopyPlane(AxisZ().template Columns<kRowType>(tile_z_).begin);

    // Divided by the scale, the bias can be the initial value of the Q K^T accumulators.
    const auto* bias = static_cast<const float*>(inputs.bias);
    FillBias(plan, bias ? bias + int64_t{head_} * windows_.bias_count() : nullptr,
             sqrtf(head_size()));

    tables_ = reinterpret_cast<NTileTable*>(gpu::Uniform(
        gpu::DynamicShared() + plan.n_tile_tables_start +
        (place[1] * plan.warps[2] + place[2]) * plan.max_n_tiles * int{sizeof(NTileTable)}));
    // Warps with the same y and x share their tables, and the work of filling them.
    if (y < stack[1].end && x < stack[2].end) {
      n_tiles_ =
          FillNTileTables<kRowType>(plan, ColumnBytes(kHeadSize), {axes[1], y, ys.begin},
                                    {axes[2], x, xs.begin}, place[0], plan.warps[0], tables_);
    }
    n_tiles_ = gpu::Uniform(n_tiles_);
  }

  // With dilation, a shorter residue class may leave its last block with no tile at all.
  __device__ __forceinline__ bool HasTile() const { return tile_z_ < end_z_; }
  __device__ __forceinline__ void NextTile() {
    tile_z_ = NextTileZ();
    if constexpr (kCanSkip) later_tiles_ = later_tiles_ >> (__ffs(later_tiles_) - 1 & 31) >> 1;
  }

  __device__ __forceinline__ int head_size() const {
    return kHeadSize > 16 ? kHeadSize : spec_.head_size;
  }
  __device__ __forceinline__ float scale() const { return rsqrtf(head_size()); }
  __device__ __forceinline__ float log2_scale() const {
    return scale() * std::numbers::log2e_v<float>;
  }

  // Row VectorLane::row of a patch, which is the one that this lane loads and stores.
  struct Row {
    bool exists;  // A skipped query does not.
    Voxel voxel;
    int64_t index;  // In a (batch, heads, z, y, x) array.
  };

  __device__ __forceinline__ Row LaneRow(int patch) const {
    const int z = tile_z_ + depth_ + patch;
    const Voxel voxel = {halo_corner_[0] + z * windows_.dilation[0], row_y_, row_x_};
    bool exists = z < end_z_ && row_y_ >= 0;
    if (SkipsDead() && exists) exists = __ldg(KeyMask() + windows_.IndexOf(voxel)) != 0;
    return {exists, voxel, FirstOfHead() + windows_.IndexOf(voxel)};
  }

  // Loads the rows' channels. They need gpu::TransposeQuads before an MMA.
  __device__ __forceinline__ void LoadRows(RowFragments& rows,
                                           const HeadArray<const void*>& array) const {
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const Row row = LaneRow(p);
      gpu::LoadFragments(rows[p], RowOf<const T>(array, item_, head_, row.voxel),
                         row.exists ? head_size() : 0);
    }
  }

  __device__ __forceinline__ void Store(const Accumulators& acc,
                                        const HeadArray<void*>& array) const {
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const Row row = LaneRow(p);
      gpu::StoreFragments(acc[p], RowOf<T>(array, item_, head_, row.voxel),
                          row.exists ? head_size() : 0);
    }
  }

  __device__ __forceinline__ const uint8_t* KeyMask() const {
    return inputs_.key_mask + int64_t{item_} * windows_.voxels();
  }

  // Runs the mainloop of one tile. Calls on_n_tile(N tile, each patch's plane of the bias table)
  // for each of the warp's N tiles, and after_plane(each patch's z tap) after those of a plane. A
  // patch that does not see the plane gets the tap after the last, which is all -infinity.
  template <typename OnNTile, typename AfterPlane>
  __device__ __forceinline__ void Run(OnNTile&& on_n_tile, AfterPlane&& after_plane) {
    const Axis axis = AxisZ();
    const int tile_end = min(tile_z_ + plan_.warps[0] * kPatches, end_z_);
    const Range halo = axis.Columns<kRowType>(Range{tile_z_, tile_end});
    const int first_z = gpu::Uniform(halo.begin);
    const int planes = gpu::Uniform(halo.size());
    const int next_z =
        gpu::Uniform(NextTileZ() < end_z_ ? axis.Columns<kRowType>(NextTileZ()).begin : -1);
    // Lane i works out the taps for plane i, a byte for each patch.
    const int lane = gpu::LaneIndex();
    int lane_taps = 0;
    bool seen = false;
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const int row = tile_z_ + depth_ + p;
      const bool sees = (row < end_z_) & axis.Columns<kRowType>(row).contains(first_z + lane);
      lane_taps |= (sees ? axis.Tap<kRowType>(row, first_z + lane) : windows_.taps[0]) << (8 * p);
      seen |= sees;
    }
    const uint32_t seen_planes = __ballot_sync(gpu::kFullMask, seen && n_tiles_ > 0);

#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane) {
      const char* stage = gpu::Uniform(Stage());
      const int packed_taps = __shfl_sync(gpu::kFullMask, lane_taps, plane);
      int taps[kPatches];
      const char* bias[kPatches];
#pragma unroll
      for (int p = 0; p < kPatches; ++p) {
        taps[p] = packed_taps >> (8 * p) & 0xff;
        bias[p] = gpu::Uniform(shared_ + plan_.bias_start + taps[p] * plan_.bias_plane_bytes);
      }
      ptx::cp_async_wait_group();
      __syncthreads();
      NTileEntry entry = EntryOf(0);
      stage_offset_ = plan_.stage_bytes - stage_offset_;
      const int z = plane + 1 < planes ? first_z + plane + 1 : next_z;
      if (z >= 0) CopyPlane(z);
      if ((seen_planes >> plane & 1) == 0) continue;
#pragma unroll 1
      for (int c = 1; c <= n_tiles_; ++c) {
        NTile<T, kHeadSize, kPatches> n_tile(stage, entry);
        entry = EntryOf(min(c, n_tiles_ - 1));
        if constexpr (kMasked) {
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            const bool live = n_tile.template StatsOf<bool>(gpu::ColumnSlotOf(e));
            n_tile.bias_offset[e] = live ? n_tile.bias_offset[e] : plan_.masked_tap * 4;
          }
        }
        on_n_tile(n_tile, bias);
      }
      after_plane(taps);
    }
  }

 private:
  static constexpr int kVectors = kHeadSize / 4;  // Of 16 bytes, for one column.

  static constexpr bool kCanSkip = kMasked && kPass == Pass::kForward;

  __device__ __forceinline__ bool SkipsDead() const {
    return kCanSkip && inputs_.skip_dead_queries;
  }

  __device__ __forceinline__ int NextTileZ() const {
    const int depth = plan_.warps[0] * kPatches;
    if (!SkipsDead()) return tile_z_ + depth;
    return later_tiles_ == 0 ? end_z_ : tile_z_ + __ffs(later_tiles_) * depth;
  }

  // Notes which of the stack's tiles have a live query, and moves to the first.
  __device__ __forceinline__ void FindLiveTiles() {
    const int depth = plan_.warps[0] * kPatches;
    const int before = tile_z_ - depth;
    for (int tile = 0; HasTile(); ++tile, tile_z_ += depth) {
      bool live = false;
#pragma unroll
      for (int p = 0; p < kPatches; ++p) live |= LaneRow(p).exists;
      if (__syncthreads_or(live)) later_tiles_ |= 1U << tile;
    }
    tile_z_ = before;
    NextTile();
  }

  __device__ __forceinline__ Axis AxisZ() const {
    return {length_z_, windows_.window[0], windows_.shift, windows_.relative};
  }

  __device__ __forceinline__ int64_t FirstOfHead() const {
    return (item_ * spec_.heads + head_) * windows_.voxels();
  }

  // The stage that is being filled.
  __device__ __forceinline__ char* Stage() const { return shared_ + stage_offset_; }

  __device__ __forceinline__ NTileEntry EntryOf(int n_tile) const {
    const NTileTable& table = tables_[n_tile];
    return {*reinterpret_cast<const uint4*>(table.bias_offsets[lane_]),
            *reinterpret_cast<const uint32_t*>(table.ldmatrix_rows[lane_]),
            *reinterpret_cast<const uint2*>(table.columns[lane_ % 4])};
  }

  // A thread copies the same 16-byte vector of the same array, at the same x, from every line of a
  // plane.
  __device__ __forceinline__ void SetUpCopies(const HeadArray<const void*>& array) {
    const int channel = threadIdx.x % (kVectors / 2) * 8;
    source_ = reinterpret_cast<const uint4*>(RowOf<const T>(array, item_, head_, halo_corner_) +
                                             channel % head_size());
#pragma unroll
    for (int a = 0; a < 3; ++a) source_step_[a] = array.stride[a] * windows_.dilation[a] / 8;
  }

  __device__ __forceinline__ void CopyPlane(int z) const {
    const int vector = thread_ % kVectors;
    const bool in_head = kHeadSize > 16 || vector % (kVectors / 2) * 8 < head_size();
    const int line_voxels = windows_.dilation[1] * windows_.extent[2];
#pragma unroll 1
    for (int x = thread_ / kVectors; x < width_; x += blockDim.x / kVectors) {
      const uint4* source = source_ + (z * source_step_[0] + x * source_step_[2]);
      char* const column = Stage() + x * ColumnBytes(kHeadSize);
      const int voxel =
          windows_.IndexOf({halo_corner_[0] + z * windows_.dilation[0], halo_corner_[1],
                            halo_corner_[2] + x * windows_.dilation[2]});
      // Zeros stand in for a dead key, because a probability of zero would not cancel a NaN.
      uint32_t live_lines = ~0U;
      if constexpr (kMasked) {
#pragma unroll 4
        for (int y = 0; y < lines_; ++y) {
          const bool live = __ldg(KeyMask() + (voxel + y * line_voxels)) != 0;
          live_lines ^= uint32_t{!live} << y;
          if (vector == 0)
            *reinterpret_cast<bool*>(column + y * plan_.line_bytes + 4 * kHeadSize) = live;
        }
      }
      char* target = column + 16 * vector;
#pragma unroll 1
      for (int left = lines_; left > 0; left -= 4, live_lines >>= 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i, source += source_step_[1], target += plan_.line_bytes) {
          ptx::cp_async_cg_16_if(i < left, target, source,
                                 in_head && (!kMasked || (live_lines >> i & 1) != 0));
        }
      }
      if constexpr (kRowType == RowType::kKey) {
#pragma unroll 1
        for (int y = vector; y < lines_; y += kVectors) {
          ptx::cp_async_ca_8(column + y * plan_.line_bytes + 4 * kHeadSize,
                             stats_ + FirstOfHead() + (voxel + y * line_voxels));
        }
      }
    }
    ptx::cp_async_commit_group();
  }

  const Sm80Plan& plan_;
  const Windows& windows_;
  const AttentionSpec& spec_;
  const AttentionInputs& inputs_;
  const SoftmaxStats* stats_;
  // These go through a shuffle or a reduction, or the compiler would read them from slow special
  // registers again in every N tile.
  char* const shared_ = gpu::Uniform(gpu::DynamicShared());
  const unsigned thread_ = __shfl_xor_sync(gpu::kFullMask, threadIdx.x ^ 1, 1);
  const unsigned lane_ = thread_ % 32;

  int item_;
  int head_;
  // Along z, positions are within the residue class.
  int length_z_;
  int tile_z_;
  int end_z_;
  uint32_t later_tiles_ = 0;  // Where queries are skipped, a bit for each later live tile.
  int depth_;                 // Of the warp's first patch in the tile.
  int row_y_;                 // In the volume; -1 if the lane has no row.
  int row_x_;
  Voxel halo_corner_;  // In the volume, in the first plane of the class.
  int lines_;
  int width_;
  NTileTable* tables_;
  int n_tiles_ = 0;
  int stage_offset_ = 0;
  const uint4* source_;
  int source_step_[3];
};

// Calls launch.operator()<T, kHeadSize>() for the spec's 16-bit type and padded head size.
template <typename Launch>
void WithKernelTypes(const AttentionSpec& spec, Launch&& launch) {
  gpu::With16BitType(spec.type, [&]<typename T>(T) {
    if (spec.head_size <= 16) return launch.template operator()<T, 16>();
    if (spec.head_size == 32) return launch.template operator()<T, 32>();
    if (spec.head_size == 64) return launch.template operator()<T, 64>();
    return launch.template operator()<T, 128>();
  });
}

inline gpu::Grid GridOf(const Sm80Plan& plan) {
  return {static_cast<unsigned>(plan.blocks), plan.threads(), plan.shared_bytes};
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SM80_MAINLOOP_CUH_
