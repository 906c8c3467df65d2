// The loop that the three tensor-core passes share.
//
// A block owns a stack of bricks in one head. For each brick, it streams the planes of the halo
// through two stages of shared memory. A warp owns a 4x4 patch in each of a few consecutive planes,
// and meets a plane of partners 16 at a time, so a window of 5 costs a patch 8 * 8 logits a plane
// where 25 count. All of a warp's patches meet every chunk, seen or not: code without branches lets
// one patch's products overlap another's exponentials.
#ifndef STILLVOX_KERNELS_ATTENTION_SWEEP_CUH_
#define STILLVOX_KERNELS_ATTENTION_SWEEP_CUH_

#include <cstdint>
#include <numbers>
#include <utility>

#include "kernels/attention/chunk.cuh"
#include "kernels/attention/query_scalars.cuh"
#include "kernels/attention/sweep_plan.h"
#include "kernels/attention/sweep_tables.cuh"
#include "kernels/attention/window.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/warp_tile.cuh"

namespace stillvox::kernels::attention {

// kMasked says that the partners are keys under a mask.
template <typename T, int kSize, Pass kPass, bool kMasked>
class Sweep {
 public:
  static constexpr Owner kOwner = OwnerIn(kPass);
  static constexpr int kPatches = TuningFor(kPass, kSize).patches;
  static constexpr int kTiles = kSize / 16;
  using Rows = PackedTile[kPatches][kTiles];
  using Sums = FloatTile[kPatches][kTiles];

  // The partners' rows come from `first` and `second`. Where keys own, `scalars` has the queries'.
  __device__ __forceinline__ Sweep(const SweepPlan& plan, const AttentionSpec& spec,
                                   const AttentionInputs& inputs,
                                   const HeadArray<const void*>& first,
                                   const HeadArray<const void*>& second,
                                   const QueryScalars* scalars = nullptr)
      : plan_(plan), windows_(plan.windows), spec_(spec), inputs_(inputs), scalars_(scalars) {
    unsigned block = blockIdx.x;
    unsigned warp = gpu::Warp();
    const auto take = [](unsigned& digits, unsigned base) {
      return gpu::Uniform(std::exchange(digits, digits / base) % base);
    };
    head_ = take(block, spec.heads);
    Voxel residue;
    Voxel place;  // Of the warp in the brick.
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
    brick_z_ = stack[0].begin;
    end_z_ = gpu::Uniform(stack[1].size() > 0 && stack[2].size() > 0 ? stack[0].end : 0);
    if (!HasBrick()) return;

    const Range ys = axes[1].Partners<kOwner>(stack[1]);
    const Range xs = axes[2].Partners<kOwner>(stack[2]);
    lines_ = gpu::Uniform(ys.size());
    width_ = gpu::Uniform(xs.size());
    const auto in_volume = [&](int a, int i) { return residue[a] + i * windows_.dilation[a]; };
    halo_corner_ = {residue[0], gpu::Uniform(in_volume(1, ys.begin)),
                    gpu::Uniform(in_volume(2, xs.begin))};
    const int y = stack[1].begin + place[1] * kPatch;
    const int x = stack[2].begin + place[2] * kPatch;
    const int own_y = y + gpu::WideLane::row() / kPatch;
    const int own_x = x + gpu::WideLane::row() % kPatch;
    own_y_ = own_y < stack[1].end && own_x < stack[2].end ? in_volume(1, own_y) : -1;
    own_x_ = in_volume(2, own_x);
    if (SkipsDead()) FindLiveBricks();
    if (!HasBrick()) return;
    AimCopies(threadIdx.x % kPieces < kPieces / 2 ? first : second);
    CopyPlane(AxisZ().template Partners<kOwner>(brick_z_).begin);

    // Divided by the scale, the bias can seed the accumulator of q . k.
    const auto* bias = static_cast<const float*>(inputs.bias);
    FillBias(plan, bias ? bias + int64_t{head_} * windows_.bias_count() : nullptr,
             sqrtf(head_size()));

    tables_ = reinterpret_cast<ChunkTable*>(gpu::Uniform(
        gpu::DynamicShared() + plan.chunk_tables_start +
        (place[1] * plan.warps[2] + place[2]) * plan.max_chunks * int{sizeof(ChunkTable)}));
    // The warps that lie above each other share the work and the result.
    if (y < stack[1].end && x < stack[2].end) {
      chunks_ = FillChunkTables<kOwner>(plan, PartnerBytes(kSize), {axes[1], y, ys.begin},
                                        {axes[2], x, xs.begin}, place[0], plan.warps[0], tables_);
    }
    chunks_ = gpu::Uniform(chunks_);
  }

  // With dilation, a shorter residue class may leave its last block without any.
  __device__ __forceinline__ bool HasBrick() const { return brick_z_ < end_z_; }
  __device__ __forceinline__ void NextBrick() {
    brick_z_ = NextBrickZ();
    if constexpr (kCanSkip) later_bricks_ = later_bricks_ >> (__ffs(later_bricks_) - 1 & 31) >> 1;
  }

  __device__ __forceinline__ int head_size() const { return kSize > 16 ? kSize : spec_.head_size; }
  __device__ __forceinline__ float scale() const { return rsqrtf(head_size()); }
  __device__ __forceinline__ float log2_scale() const {
    return scale() * std::numbers::log2e_v<float>;
  }

  // The owner in row WideLane::row of a patch, which is the one that this lane loads and stores.
  struct Own {
    bool exists;  // A skipped query does not.
    Voxel voxel;
    int64_t index;  // In a (batch, heads, z, y, x) array.
  };

  __device__ __forceinline__ Own OwnerOf(int patch) const {
    const int z = brick_z_ + depth_ + patch;
    const Voxel voxel = {halo_corner_[0] + z * windows_.dilation[0], own_y_, own_x_};
    bool exists = z < end_z_ && own_y_ >= 0;
    if (SkipsDead() && exists) exists = __ldg(KeyMask() + windows_.IndexOf(voxel)) != 0;
    return {exists, voxel, FirstOfHead() + windows_.IndexOf(voxel)};
  }

  // Starts to load the owners' rows. They need gpu::TransposeQuads before they are multiplied.
  __device__ __forceinline__ void Fetch(Rows& rows, const HeadArray<const void*>& array) const {
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const Own own = OwnerOf(p);
      gpu::FetchTiles(rows[p], RowOf<const T>(array, item_, head_, own.voxel),
                      own.exists ? head_size() : 0);
    }
  }

  __device__ __forceinline__ void Store(const Sums& sums, const HeadArray<void*>& array) const {
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const Own own = OwnerOf(p);
      gpu::StoreTiles(sums[p], RowOf<T>(array, item_, head_, own.voxel),
                      own.exists ? head_size() : 0);
    }
  }

  __device__ __forceinline__ const uint8_t* KeyMask() const {
    return inputs_.key_mask + int64_t{item_} * windows_.voxels();
  }

  // Calls meet(chunk, each patch's plane of the bias) for each of the warp's chunks in the brick's
  // halo, and after_plane(each patch's z tap) after those of a plane. A patch that does not see the
  // plane has the tap after the last.
  template <typename Meet, typename AfterPlane>
  __device__ __forceinline__ void Run(Meet&& meet, AfterPlane&& after_plane) {
    const Axis axis = AxisZ();
    const int brick_end = min(brick_z_ + plan_.warps[0] * kPatches, end_z_);
    const Range halo = axis.Partners<kOwner>(Range{brick_z_, brick_end});
    const int first_z = gpu::Uniform(halo.begin);
    const int planes = gpu::Uniform(halo.size());
    const int next_z =
        gpu::Uniform(NextBrickZ() < end_z_ ? axis.Partners<kOwner>(NextBrickZ()).begin : -1);
    // Lane i works out the taps for plane i, a byte for each patch.
    const int lane = gpu::Lane();
    int lane_taps = 0;
    bool seen = false;
#pragma unroll
    for (int p = 0; p < kPatches; ++p) {
      const int own = brick_z_ + depth_ + p;
      const bool sees = (own < end_z_) & axis.Partners<kOwner>(own).contains(first_z + lane);
      lane_taps |= (sees ? axis.Tap<kOwner>(own, first_z + lane) : windows_.taps[0]) << (8 * p);
      seen |= sees;
    }
    const uint32_t seen_planes = __ballot_sync(gpu::kWholeWarp, seen && chunks_ > 0);

#pragma unroll 1
    for (int plane = 0; plane < planes; ++plane) {
      const char* stage = gpu::Uniform(Stage());
      const int packed_taps = __shfl_sync(gpu::kWholeWarp, lane_taps, plane);
      int taps[kPatches];
      const char* bias[kPatches];
#pragma unroll
      for (int p = 0; p < kPatches; ++p) {
        taps[p] = packed_taps >> (8 * p) & 0xff;
        bias[p] = gpu::Uniform(shared_ + plan_.bias_start + taps[p] * plan_.bias_plane_bytes);
      }
      gpu::WaitForCopies();
      __syncthreads();
      ChunkEntry entry = EntryOf(0);
      stage_offset_ = plan_.stage_bytes - stage_offset_;
      const int z = plane + 1 < planes ? first_z + plane + 1 : next_z;
      if (z >= 0) CopyPlane(z);
      if ((seen_planes >> plane & 1) == 0) continue;
#pragma unroll 1
      for (int c = 1; c <= chunks_; ++c) {
        Chunk<T, kSize, kPatches> chunk(stage, entry);
        entry = EntryOf(min(c, chunks_ - 1));
        if constexpr (kMasked) {
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            const bool live = chunk.template ScalarsOf<bool>(gpu::ColumnSlotOf(e));
            chunk.bias_offset[e] = live ? chunk.bias_offset[e] : plan_.blocked_tap * 4;
          }
        }
        meet(chunk, bias);
      }
      after_plane(taps);
    }
  }

 private:
  static constexpr int kPieces = kSize / 4;  // Of 16 bytes, in a partner's two rows.

  static constexpr bool kCanSkip = kMasked && kPass == Pass::kForward;

  __device__ __forceinline__ bool SkipsDead() const {
    return kCanSkip && inputs_.skip_dead_queries;
  }

  __device__ __forceinline__ int NextBrickZ() const {
    const int depth = plan_.warps[0] * kPatches;
    if (!SkipsDead()) return brick_z_ + depth;
    return later_bricks_ == 0 ? end_z_ : brick_z_ + __ffs(later_bricks_) * depth;
  }

  // Notes the stack's bricks that have a live query, and moves to the first.
  __device__ __forceinline__ void FindLiveBricks() {
    const int depth = plan_.warps[0] * kPatches;
    const int before = brick_z_ - depth;
    for (int brick = 0; HasBrick(); ++brick, brick_z_ += depth) {
      bool live = false;
#pragma unroll
      for (int p = 0; p < kPatches; ++p) live |= OwnerOf(p).exists;
      if (__syncthreads_or(live)) later_bricks_ |= 1U << brick;
    }
    brick_z_ = before;
    NextBrick();
  }

  __device__ __forceinline__ Axis AxisZ() const {
    return {length_z_, windows_.window[0], windows_.shift, windows_.relative};
  }

  __device__ __forceinline__ int64_t FirstOfHead() const {
    return (item_ * spec_.heads + head_) * windows_.voxels();
  }

  // Where the newest copies go.
  __device__ __forceinline__ char* Stage() const { return shared_ + stage_offset_; }

  __device__ __forceinline__ ChunkEntry EntryOf(int chunk) const {
    const ChunkTable& table = tables_[chunk];
    return {*reinterpret_cast<const uint4*>(table.bias_offsets[lane_]),
            *reinterpret_cast<const uint32_t*>(table.rows[lane_]),
            *reinterpret_cast<const uint2*>(table.columns[lane_ % 4])};
  }

  // A thread copies the same piece of the same array, at the same x, from every line of a plane.
  __device__ __forceinline__ void AimCopies(const HeadArray<const void*>& array) {
    const int column = threadIdx.x % (kPieces / 2) * 8;
    source_ = reinterpret_cast<const uint4*>(RowOf<const T>(array, item_, head_, halo_corner_) +
                                             column % head_size());
#pragma unroll
    for (int a = 0; a < 3; ++a) source_step_[a] = array.stride[a] * windows_.dilation[a] / 8;
  }

  __device__ __forceinline__ void CopyPlane(int z) const {
    const int piece = thread_ % kPieces;
    const bool in_head = kSize > 16 || piece % (kPieces / 2) * 8 < head_size();
    const int line_voxels = windows_.dilation[1] * windows_.extent[2];
#pragma unroll 1
    for (int x = thread_ / kPieces; x < width_; x += blockDim.x / kPieces) {
      const uint4* source = source_ + (z * source_step_[0] + x * source_step_[2]);
      char* const partner = Stage() + x * PartnerBytes(kSize);
      const int voxel =
          windows_.IndexOf({halo_corner_[0] + z * windows_.dilation[0], halo_corner_[1],
                            halo_corner_[2] + x * windows_.dilation[2]});
      // Zeros stand in for a dead key, because a weight of zero would not cancel a NaN.
      uint32_t live_lines = ~0U;
      if constexpr (kMasked) {
#pragma unroll 4
        for (int y = 0; y < lines_; ++y) {
          const bool live = __ldg(KeyMask() + (voxel + y * line_voxels)) != 0;
          live_lines ^= uint32_t{!live} << y;
          if (piece == 0)
            *reinterpret_cast<bool*>(partner + y * plan_.line_bytes + 4 * kSize) = live;
        }
      }
      char* target = partner + 16 * piece;
#pragma unroll 1
      for (int left = lines_; left > 0; left -= 4, live_lines >>= 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i, source += source_step_[1], target += plan_.line_bytes) {
          gpu::CopyAsync16If(i < left, target, source,
                             in_head && (!kMasked || (live_lines >> i & 1) != 0));
        }
      }
      if constexpr (kOwner == Owner::kKey) {
#pragma unroll 1
        for (int y = piece; y < lines_; y += kPieces) {
          gpu::CopyAsync8(partner + y * plan_.line_bytes + 4 * kSize,
                          scalars_ + FirstOfHead() + (voxel + y * line_voxels));
        }
      }
    }
    gpu::CommitCopies();
  }

  const SweepPlan& plan_;
  const Windows& windows_;
  const AttentionSpec& spec_;
  const AttentionInputs& inputs_;
  const QueryScalars* scalars_;
  // These go through a shuffle or a reduction, or the compiler would read them from slow special
  // registers again in every chunk.
  char* const shared_ = gpu::Uniform(gpu::DynamicShared());
  const unsigned thread_ = __shfl_xor_sync(gpu::kWholeWarp, threadIdx.x ^ 1, 1);
  const unsigned lane_ = thread_ % 32;

  int item_;
  int head_;
  // Along z, positions are within the residue class.
  int length_z_;
  int brick_z_;
  int end_z_;
  uint32_t later_bricks_ = 0;  // Where queries are skipped, a bit for each live one after this.
  int depth_;                  // Of the warp's first patch in the brick.
  int own_y_;                  // In the volume; -1 if the lane has no owner.
  int own_x_;
  Voxel halo_corner_;  // In the volume, in the first plane of the class.
  int lines_;
  int width_;
  ChunkTable* tables_;
  int chunks_ = 0;
  int stage_offset_ = 0;
  const uint4* source_;
  int source_step_[3];
};

// Calls launch.operator()<T, kSize>() for the spec's 16-bit type and padded head size.
template <typename Launch>
void WithKernelTypes(const AttentionSpec& spec, Launch&& launch) {
  gpu::WithPackedType(spec.type, [&]<typename T>(T) {
    if (spec.head_size <= 16) return launch.template operator()<T, 16>();
    if (spec.head_size == 32) return launch.template operator()<T, 32>();
    if (spec.head_size == 64) return launch.template operator()<T, 64>();
    return launch.template operator()<T, 128>();
  });
}

inline gpu::Grid GridOf(const SweepPlan& plan) {
  return {static_cast<unsigned>(plan.blocks), plan.threads(), plan.shared_bytes};
}

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_SWEEP_CUH_
