// Address conversion, prefetch, and predicated loads and stores.
#ifndef STILLVOX_KERNELS_PTX_LD_ST_CUH_
#define STILLVOX_KERNELS_PTX_LD_ST_CUH_

#include <bit>
#include <cstdint>

namespace stillvox::kernels::ptx {

// From a generic pointer to an address in shared memory, and back.
__device__ __forceinline__ uint32_t cvta_to_shared(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ const char* cvta_shared(uint32_t address) {
  return static_cast<const char*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ void prefetch_global_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// These use a predicate where C++ would branch. A branch serialises consecutive loads, and stops
// the compiler from treating the code after it as warp-uniform.
__device__ __forceinline__ float ld_global_nc_if(bool predicate, const float* source,
                                                 float otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.f32 %0, [%1]; }"
               : "+f"(otherwise)
               : "l"(source), "r"(int{predicate}));
  return otherwise;
}

__device__ __forceinline__ double ld_global_nc_if(bool predicate, const double* source,
                                                  double otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.f64 %0, [%1]; }"
               : "+d"(otherwise)
               : "l"(source), "r"(int{predicate}));
  return otherwise;
}

__device__ __forceinline__ uint32_t ld_global_nc_if(bool predicate, const uint8_t* source,
                                                    uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u8 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(source), "r"(int{predicate}));
  return otherwise;
}

template <typename EightBytes>
__device__ __forceinline__ void st_global_b64_if(bool predicate, EightBytes* target,
                                                 EightBytes value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b64 [%0], %1; }" ::"l"(target),
               "l"(std::bit_cast<uint64_t>(value)), "r"(int{predicate})
               : "memory");
}

// Leaves nothing in L1. Unless `predicate`, `r` keeps its values.
__device__ __forceinline__ void ld_global_v4_if(bool predicate, uint32_t (&r)[4],
                                                const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, "
      "[%4]; }"
      : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3])
      : "l"(source), "r"(int{predicate})
      : "memory");
}

__device__ __forceinline__ void st_global_v4_if(bool predicate, void* target,
                                                const uint32_t (&r)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(
          r[0]),
      "r"(r[1]), "r"(r[2]), "r"(r[3]), "l"(target), "r"(int{predicate})
      : "memory");
}

}  // namespace stillvox::kernels::ptx

#endif  // STILLVOX_KERNELS_PTX_LD_ST_CUH_
