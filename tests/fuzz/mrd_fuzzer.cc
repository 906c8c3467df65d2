// Feeds a stream through the gateway's parser, sorter and replies. No image may be lost, and every
// reply must itself be a well-formed message.
#include <algorithm>
#include <cstdlib>

#include "client/mrd/exam.h"
#include "client/mrd/volume.h"

namespace stillvox::client::mrd {
namespace {

constexpr uint64_t kMemoryLimit = 1 << 16;

// Consumes one message, unless there is none or it is damaged or too large.
std::optional<std::string> Take(std::string_view& stream) {
  const auto read = [&](std::span<char> into) -> absl::StatusOr<size_t> {
    const size_t count = stream.copy(into.data(), into.size());
    stream.remove_prefix(count);
    return count;
  };
  auto start = ReadMessageStart(read);
  if (!start.ok() || !*start || MemoryFor(**start) > 64 * kMemoryLimit) return std::nullopt;
  auto message = ReadMessageRest(**std::move(start), read);
  return message.ok() ? std::optional(*std::move(message)) : std::nullopt;
}

absl::StatusOr<Result> Echo(const Job& job) {
  Result result;
  for (const OutputRequest& request : job.outputs) {
    const auto bytes = job.image.bytes.first(ByteCount(job.image.shape, *request.type).value());
    result.outputs.push_back({{job.image.shape, *request.type, bytes}, request.name});
  }
  return result;
}

void Run(std::string_view stream) {
  int64_t images_held = 0;
  Exam exam({}, [&](const Parcel& parcel) {
    images_held -= std::ranges::count(parcel.messages, MessageId::kImage, IdOf);
    const auto replies =
        parcel.is_volume ? DenoiseVolume(parcel, Echo) : AsTheyCame(parcel.messages);
    if (!replies.ok()) return;
    if (replies->size() < parcel.messages.size()) std::abort();
    for (std::string_view reply : *replies) {
      if (!Take(reply) || !reply.empty()) std::abort();
    }
  });
  while (std::optional<std::string> message = Take(stream)) {
    images_held += IdOf(*message) == MessageId::kImage;
    exam.Add(*std::move(message));
    exam.Shrink(kMemoryLimit);
  }
  exam.Flush();
  if (images_held != 0) std::abort();
}

}  // namespace
}  // namespace stillvox::client::mrd

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  stillvox::client::mrd::Run({reinterpret_cast<const char*>(data), size});
  return 0;
}
