#ifndef STILLVOX_PROTO_CHECKSUM_H_
#define STILLVOX_PROTO_CHECKSUM_H_

#include <cstddef>
#include <cstdint>
#include <span>

namespace stillvox {

// The protocol's checksum, XXH3 (64 bits, seed 0), of bytes that come in pieces.
class Checksum {
 public:
  Checksum();

  void Add(std::span<const std::byte> bytes);
  uint64_t value() const;

 private:
  static void AddWithAvx2(void* state, const void* bytes, size_t size);

  // xxHash's state, whose header would bring all of its code along.
  alignas(64) std::byte state_[576];
};

}  // namespace stillvox

#endif  // STILLVOX_PROTO_CHECKSUM_H_
