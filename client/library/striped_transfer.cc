#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "absl/strings/str_join.h"
#include "client/library/packed_job.h"
#include "client/library/transfer.h"
#include "proto/checksum.h"
#include "proto/stripe_chunk.h"
#include "stillvox/v1/denoise.pb.h"

namespace stillvox::client {
namespace {

// Each stream takes the next chunk whenever it can send one. So a stripe that is slow carries
// little, and one that never joins, as behind a load balancer, is not missed.
class StripedTransfer final : public Transfer {
 public:
  StripedTransfer(JobArrays arrays, const Endpoint& endpoint, const CallContext& context,
                  std::stop_source attempt, int stripes, PackedJob* packed)
      : arrays_(std::move(arrays)),
        packed_(packed),
        pool_(endpoint.chunk_pool()),
        attempt_(std::move(attempt)),
        next_chunks_(arrays_.inputs.size()),
        running_(stripes) {
    for (const JobArrays::Output& output : arrays_.outputs) {
      claimed_.emplace_back((BytesOf(output) + kChunkBytes - 1) / kChunkBytes);
      to_receive_ += BytesOf(output);
    }
    for (int i = 1; i <= stripes; ++i) {
      threads_.emplace_back(&StripedTransfer::RunStripe, this, std::cref(endpoint), context, i);
    }
  }

  ~StripedTransfer() override { attempt_.request_stop(); }

  OutgoingMessage Next() override { return NextChunk(/*for_stripe=*/false); }

  absl::StatusOr<bool> TakeChunk(IncomingMessage message) override {
    std::vector<std::span<const std::byte>> pieces;
    pieces.reserve(message.size());
    for (const std::string_view piece : message) pieces.push_back(std::as_bytes(std::span(piece)));
    const std::optional<StripeChunk> chunk = DecodeStripeChunk(pieces);
    if (chunk) {
      ABSL_RETURN_IF_ERROR(Place(*chunk));
    }
    return chunk.has_value();
  }

  absl::Status OnChunk(const v1::DenoiseResponse& response) override {
    if (!response.has_stripe_chunk()) return Broken("it sent a plain chunk in a striped job");
    return Place(response.stripe_chunk());
  }

  void Report(const std::function<void(uint64_t, uint64_t)>& report) override {
    const std::lock_guard lock(mutex_);
    report(sent_, received_);
  }

  absl::Status Finish(const absl::Status& status, std::span<const uint64_t> /*sums*/) override {
    std::unique_lock lock(mutex_);
    // The summary can overtake the last chunks of the other connections.
    if (status.ok()) changed_.wait(lock, [&] { return received_ == to_receive_ || running_ == 0; });
    if (status.ok() && received_ == to_receive_) return status;
    if (!status.ok() && !absl::IsCancelled(status)) return status;
    ABSL_RETURN_IF_ERROR(failure_);
    return status.ok() ? absl::DataLossError("the outputs are incomplete") : status;
  }

  int connections() override {
    const std::lock_guard lock(mutex_);
    return 1 + joined_;
  }

 private:
  class Stripe final : public Conversation {
   public:
    explicit Stripe(StripedTransfer& transfer) : transfer_(transfer) {}

    bool joined() const { return joined_; }

    std::optional<OutgoingMessage> Next() override {
      return joined_ ? std::optional(transfer_.NextChunk(/*for_stripe=*/true)) : std::nullopt;
    }

    absl::Status Receive(IncomingMessage message) override {
      ABSL_ASSIGN_OR_RETURN(const bool taken, transfer_.TakeChunk(message));
      if (taken) return absl::OkStatus();
      v1::StripeResponse response;
      if (!response.ParseFromString(absl::StrJoin(message, ""))) {
        return Broken("a message is not a ", response.GetTypeName());
      }
      if (response.has_stripe_chunk()) return transfer_.Place(response.stripe_chunk());
      if (response.has_joined() && !std::exchange(joined_, true)) {
        const std::lock_guard lock(transfer_.mutex_);
        ++transfer_.joined_;
      }
      return absl::OkStatus();
    }

   private:
    StripedTransfer& transfer_;
    bool joined_ = false;
  };

  // As they are sent.
  size_t BytesOf(const JobArrays::Input& input) const {
    return IsPackedImage(input) ? packed_->image_bytes() : input.bytes.size();
  }
  size_t BytesOf(const JobArrays::Output& output) const {
    return packed_ != nullptr ? packed_->PackedBytes(output.type) : output.bytes.size();
  }
  bool IsPackedImage(const JobArrays::Input& input) const {
    return packed_ != nullptr && input.kind == v1::INPUT_IMAGE;
  }

  OutgoingMessage NextChunk(bool for_stripe) {
    std::unique_lock lock(mutex_);
    for (size_t i = 0; i < arrays_.inputs.size(); ++i) {
      const JobArrays::Input& input = arrays_.inputs[i];
      const size_t offset = next_chunks_[i] * kChunkBytes;
      // The server reads no stripe before it has a packed job's mask.
      const bool barred = for_stripe && packed_ != nullptr && input.kind == v1::INPUT_MASK;
      if (barred || offset >= BytesOf(input)) continue;
      const size_t size = std::min(BytesOf(input) - offset, kChunkBytes);
      ++next_chunks_[i];
      sent_ += size;
      lock.unlock();
      return ChunkOf(input, offset, size);
    }
    return {.last = true, .is_message = false};
  }

  OutgoingMessage ChunkOf(const JobArrays::Input& input, size_t offset, size_t size) {
    OutgoingMessage message;
    if (IsPackedImage(input)) {
      // A block this small comes from the heap, which has no error to return.
      message.storage = pool_.Take(kChunkBytes).value();
      packed_->PackImage(offset, {message.storage.get(), size});
      message.tail = {message.storage.get(), size};
    } else {
      message.tail = input.bytes.subspan(offset, size);
    }
    Checksum checksum;
    checksum.Add(message.tail);
    message.head = EncodeStripeChunkHead(input.kind, offset / kChunkBytes, checksum.value(), size);
    return message;
  }

  void RunStripe(const Endpoint& endpoint, const CallContext& context, int connection) {
    Stripe stripe(*this);
    const absl::Status status =
        endpoint.Converse("/stillvox.v1.DenoiseService/Stripe", context, stripe, connection).status;
    const bool failed = stripe.joined() && !status.ok();
    {
      const std::lock_guard lock(mutex_);
      if (failed) failure_.Update(status);
      --running_;
    }
    changed_.notify_all();
    if (failed) attempt_.request_stop();
  }

  absl::Status Place(const v1::StripeChunk& chunk) {
    return Place(StripeChunk{
        chunk.array(), chunk.index(), chunk.checksum(), {std::as_bytes(std::span(chunk.data()))}});
  }

  absl::Status Place(const StripeChunk& chunk) {
    if (chunk.array >= claimed_.size() || chunk.index >= claimed_[chunk.array].size()) {
      return Broken("it sent chunk ", chunk.index, " of output ", chunk.array, ", which has none");
    }
    const JobArrays::Output& output = arrays_.outputs[chunk.array];
    const size_t offset = chunk.index * kChunkBytes;
    const size_t size = std::min(BytesOf(output) - offset, kChunkBytes);
    const std::span<std::byte> place = packed_ != nullptr ? packed_->Landing(output, offset, size)
                                                          : output.bytes.subspan(offset, size);
    std::unique_lock lock(mutex_);
    if (chunk.size() != place.size() || claimed_[chunk.array][chunk.index]) {
      return Broken("it sent chunk ", chunk.index, " of '", output.name,
                    "' twice or with the wrong size");
    }
    claimed_[chunk.array][chunk.index] = true;
    lock.unlock();
    if (!chunk.CopyVerified(place)) {
      return absl::DataLossError(
          absl::StrCat("the output '", output.name, "' does not match the server's checksum"));
    }
    if (packed_ != nullptr) packed_->Unpack(output, offset, size, chunk.array == 0);
    lock.lock();
    received_ += place.size();
    if (received_ == to_receive_) changed_.notify_all();
    return absl::OkStatus();
  }

  const JobArrays arrays_;
  PackedJob* const packed_;
  BufferPool& pool_;
  std::stop_source attempt_;
  uint64_t to_receive_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  // For each input.
  std::vector<uint64_t> next_chunks_;
  std::vector<std::vector<bool>> claimed_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  int running_;
  int joined_ = 0;
  // The first of a stripe that had joined.
  absl::Status failure_;
  // Last, so that they end before anything that they use.
  std::vector<std::jthread> threads_;
};

}  // namespace

std::unique_ptr<Transfer> NewStripedTransfer(JobArrays arrays, const Endpoint& endpoint,
                                             const CallContext& context, std::stop_source attempt,
                                             int stripes, PackedJob* packed) {
  return std::make_unique<StripedTransfer>(std::move(arrays), endpoint, context, std::move(attempt),
                                           stripes, packed);
}

}  // namespace stillvox::client
