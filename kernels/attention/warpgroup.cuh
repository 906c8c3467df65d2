// Hopper's matrix products, which four warps take together. All of it needs sm_90a.
#ifndef STILLVOX_KERNELS_ATTENTION_WARPGROUP_CUH_
#define STILLVOX_KERNELS_ATTENTION_WARPGROUP_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/common/warp_tile.cuh"

namespace stillvox::kernels::attention {

#define STILLVOX_OPERANDS_64                                                           \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "  \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, " \
  "%34, %35}, %36, %37, 1, 1, %38;"
#define STILLVOX_OPERANDS_112                                                             \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "     \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, " \
  "%35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
  "%52, %53, %54, %55}, {%56, %57, %58, %59}, %60, %61, 1, 1, %62;"
#define STILLVOX_TILE(as, i)                                                                      \
  as(c[i].at[0]), as(c[i].at[1]), as(c[i].at[2]), as(c[i].at[3]), as(c[i].at[4]), as(c[i].at[5]), \
      as(c[i].at[6]), as(c[i].at[7])
#define STILLVOX_TILES_64(as) \
  STILLVOX_TILE(as, 0), STILLVOX_TILE(as, 1), STILLVOX_TILE(as, 2), STILLVOX_TILE(as, 3)
#define STILLVOX_TILES_112(as) \
  STILLVOX_TILES_64(as), STILLVOX_TILE(as, 4), STILLVOX_TILE(as, 5), STILLVOX_TILE(as, 6)
#define STILLVOX_PRODUCT(n, type, as)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type           \
               " " STILLVOX_OPERANDS_##n                                                 \
               : STILLVOX_TILES_##n(as)                                                  \
               : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "l"(b), \
                 "n"(int{kAdd}), "n"(int{kRowsAreDepth}))
#define STILLVOX_PRODUCTS(n)                                          \
  if constexpr (16 * kTiles == n) {                                   \
    if constexpr (kHalf && kAdd) STILLVOX_PRODUCT(n, "f16", "+f");    \
    if constexpr (kHalf && !kAdd) STILLVOX_PRODUCT(n, "f16", "=f");   \
    if constexpr (!kHalf && kAdd) STILLVOX_PRODUCT(n, "bf16", "+f");  \
    if constexpr (!kHalf && !kAdd) STILLVOX_PRODUCT(n, "bf16", "=f"); \
  }

// Starts c = a * b, or c += a * b. Each warp has its own 16 rows of a and c. b lies at `address` in
// shared memory, in rows of 128 bytes as the copy engine swizzles them.
template <typename T, bool kAdd, bool kRowsAreDepth, int kTiles>
__device__ __forceinline__ void StartProduct(gpu::FloatTile (&c)[kTiles], const gpu::PackedTile& a,
                                             uint32_t address, int offset) {
  static_assert(kTiles == 4 || kTiles == 7);
  constexpr bool kHalf = std::is_same_v<T, __half>;
  // The swizzle's width, and for both directions the step from eight rows to the next.
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{64} << 32;
  const uint64_t b = kLayout | (address / 16 + (64 << 16) + offset / 16);
  STILLVOX_PRODUCTS(64)
  STILLVOX_PRODUCTS(112)
}

#undef STILLVOX_OPERANDS_64
#undef STILLVOX_OPERANDS_112
#undef STILLVOX_TILE
#undef STILLVOX_TILES_64
#undef STILLVOX_TILES_112
#undef STILLVOX_PRODUCT
#undef STILLVOX_PRODUCTS

// Keeps the compiler from moving a use of tiles across the start or the end of a product.
__device__ __forceinline__ void Pin(gpu::FloatTile& tile) {
#pragma unroll
  for (int i = 0; i < 8; ++i) asm volatile("" : "+f"(tile.at[i]));
}

__device__ __forceinline__ void Pin(gpu::PackedTile& tile) {
#pragma unroll
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(tile.pair[i]));
}

template <typename Tiles, int kCount>
__device__ __forceinline__ void Pin(Tiles (&all)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) Pin(all[i]);
}

// Comes between ordinary writes to `operands` and the products that take them.
template <typename... Operands>
__device__ __forceinline__ void BeginProducts(Operands&... operands) {
  (Pin(operands), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Closes a batch of products.
__device__ __forceinline__ void EndProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until all but the newest kPending batches have written `results`.
template <int kPending, typename... Results>
__device__ __forceinline__ void WaitForProducts(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (Pin(results), ...);
}

// dots[owner, partner] = own[owner] . partner's row
template <typename T, int kChunks>
__device__ __forceinline__ void StartDots(gpu::FloatTile (&dots)[kChunks],
                                          const gpu::PackedTile (&own)[4], uint32_t partners) {
  StartProduct<T, false, false>(dots, own[0], partners, 0);
#pragma unroll
  for (int i = 1; i < 4; ++i) StartProduct<T, true, false>(dots, own[i], partners, 32 * i);
}

// sums[owner] += weights[owner, partner] * partner's row
template <typename T, int kChunks>
__device__ __forceinline__ void StartBlend(gpu::FloatTile (&sums)[4],
                                           const gpu::PackedTile (&weights)[kChunks],
                                           uint32_t partners) {
#pragma unroll
  for (int c = 0; c < kChunks; ++c)
    StartProduct<T, true, true>(sums, weights[c], partners, 16 * 128 * c);
}

// Lets a block's first two warpgroups take turns at something, on barriers 2 and 3.
struct Turns {
  __device__ __forceinline__ void Wait() const {
    asm volatile("bar.sync %0, 256;" ::"r"(2 + group) : "memory");
  }
  __device__ __forceinline__ void Pass() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(3 - group) : "memory");
  }

  int group;
};

}  // namespace stillvox::kernels::attention

#endif  // STILLVOX_KERNELS_ATTENTION_WARPGROUP_CUH_
