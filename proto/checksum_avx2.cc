// xxHash chooses its instructions as it is compiled, and is more than twice as fast with AVX2. This
// file uses no inline function of C++, which the linker might give to code that runs without AVX2.
#include "proto/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace stillvox {

void Checksum::AddWithAvx2(void* state, const void* bytes, size_t size) {
  XXH3_64bits_update(static_cast<XXH3_state_t*>(state), bytes, size);
}

}  // namespace stillvox
