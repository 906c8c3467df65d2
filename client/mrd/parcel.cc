#include "client/mrd/parcel.h"

namespace stillvox::client::mrd {
namespace {

uint64_t MemoryOf(std::string_view start, uint64_t size) {
  constexpr uint64_t kBookkeeping = 2048;
  if (IdOf(start) != MessageId::kImage) return size + kBookkeeping;
  // The image, its three replies, and its input, result and noise map as floats.
  return 4 * size + 3 * sizeof(float) * ImageMessage(start).samples() + kBookkeeping;
}

}  // namespace

uint64_t MemoryFor(const MessageStart& start) {
  return MemoryOf(start.bytes, start.bytes.size() + start.remaining);
}

uint64_t MemoryFor(std::string_view message) { return MemoryOf(message, message.size()); }

uint64_t MemoryFor(const Parcel& parcel) {
  uint64_t memory = 0;
  for (const std::string& message : parcel.messages) {
    memory += MemoryFor(message);
    if (!parcel.g_factors.empty()) memory += sizeof(float) * ImageMessage(message).samples();
  }
  return memory;
}

}  // namespace stillvox::client::mrd
