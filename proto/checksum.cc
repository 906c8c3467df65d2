#include "proto/checksum.h"

#include <new>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace stillvox {

Checksum::Checksum() {
  static_assert(sizeof(XXH3_state_t) <= sizeof(state_) && alignof(XXH3_state_t) <= 64);
  XXH3_64bits_reset(new (state_) XXH3_state_t{});
}

void Checksum::Add(std::span<const std::byte> bytes) {
  if (__builtin_cpu_supports("avx2")) return AddWithAvx2(state_, bytes.data(), bytes.size());
  XXH3_64bits_update(reinterpret_cast<XXH3_state_t*>(state_), bytes.data(), bytes.size());
}

uint64_t Checksum::value() const {
  return XXH3_64bits_digest(reinterpret_cast<const XXH3_state_t*>(state_));
}

}  // namespace stillvox
