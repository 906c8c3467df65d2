// The few bytes of Protobuf that precede a chunk's data. Generated code would copy the data once
// more in each direction.
#ifndef STILLVOX_CLIENT_LIBRARY_CHUNK_CODEC_H_
#define STILLVOX_CLIENT_LIBRARY_CHUNK_CODEC_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace stillvox::client {

// With `size` bytes of data after it, this is a DenoiseRequest that holds an InputChunk.
std::string EncodeChunkHead(int input, size_t size);

struct ChunkHead {
  uint64_t output = 0;
  size_t size = 0;  // Of the head; the rest of the message is the data.
};

// Recognises a DenoiseResponse that holds an OutputChunk in the usual encoding and nothing else.
// Any other message is left to the generated parser.
std::optional<ChunkHead> DecodeChunkHead(std::span<const std::string_view> pieces);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_CHUNK_CODEC_H_
