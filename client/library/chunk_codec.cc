#include "client/library/chunk_codec.h"

namespace stillvox::client {
namespace {

// A tag is the field's number times 8, plus 0 for a varint or 2 for a length and bytes.
constexpr uint64_t kRequestChunkTag = 2 * 8 + 2;
constexpr uint64_t kResponseChunkTag = 3 * 8 + 2;
constexpr uint64_t kArrayTag = 1 * 8 + 0;
constexpr uint64_t kDataTag = 2 * 8 + 2;
constexpr size_t kLongestHead = 32;

std::string Varints(std::initializer_list<uint64_t> values) {
  std::string bytes;
  for (uint64_t value : values) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  }
  return bytes;
}

std::optional<uint64_t> ReadVarint(std::string_view bytes, size_t& position) {
  uint64_t value = 0;
  for (int shift = 0; shift < 35 && position < bytes.size(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes[position++]);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  return std::nullopt;
}

}  // namespace

std::string EncodeChunkHead(int input, size_t size) {
  const std::string fields = Varints({kArrayTag, static_cast<uint64_t>(input), kDataTag, size});
  return Varints({kRequestChunkTag, fields.size() + size}) + fields;
}

std::optional<ChunkHead> DecodeChunkHead(std::span<const std::string_view> pieces) {
  std::string start;
  size_t total = 0;
  for (std::string_view piece : pieces) {
    start += piece.substr(0, kLongestHead - start.size());
    total += piece.size();
  }
  ChunkHead head;
  const auto next = [&] { return ReadVarint(start, head.size); };
  const auto length_reaches_end = [&] {
    const std::optional<uint64_t> length = next();
    return length == total - head.size;
  };
  if (next() != kResponseChunkTag || !length_reaches_end()) return std::nullopt;
  std::optional<uint64_t> tag = next();
  if (tag == kArrayTag) {
    const std::optional<uint64_t> output = next();
    if (!output) return std::nullopt;
    head.output = *output;
    tag = next();
  }
  if (tag != kDataTag || !length_reaches_end()) return std::nullopt;
  return head;
}

}  // namespace stillvox::client
