// The three ways in which an accepted job's voxels reach the server and come back.
#ifndef STILLVOX_CLIENT_LIBRARY_TRANSFER_H_
#define STILLVOX_CLIENT_LIBRARY_TRANSFER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/library/endpoint.h"
#include "client/library/errors.h"

namespace stillvox::v1 {
class DenoiseResponse;
}

namespace stillvox::client {

class PackedJob;

inline constexpr size_t kChunkBytes = size_t{1} << 20;

template <typename... Parts>
absl::Status Broken(const Parts&... parts) {
  return absl::InternalError(absl::StrCat("the server broke the protocol: ", parts...));
}

struct JobArrays {
  struct Input {
    // A value of the protocol's Input.
    int kind = 0;
    std::span<const std::byte> bytes;
  };
  struct Output {
    std::string name;
    std::span<std::byte> bytes;
    // Whether the bytes are a block of the client's pool, and not the caller's.
    bool pooled = false;
    VoxelType type = VoxelType::kFloat32;
  };

  // In the order of sending.
  std::vector<Input> inputs;
  std::vector<Output> outputs;
};

// Its functions run on the call's thread.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // The Denoise stream's next message. Not called after the last.
  virtual OutgoingMessage Next() = 0;
  // Takes the message if it is a chunk in the usual encoding, and says whether it was.
  virtual absl::StatusOr<bool> TakeChunk(IncomingMessage message) = 0;
  // Takes a chunk in any other encoding.
  virtual absl::Status OnChunk(const v1::DenoiseResponse& response) = 0;
  // Calls `report` with the bytes sent and received so far. Nothing moves meanwhile.
  virtual void Report(const std::function<void(uint64_t, uint64_t)>& report) = 0;
  // Given how the Denoise stream ended and its summary's checksums, says how the job did. OK means
  // that the outputs are whole and verified.
  virtual absl::Status Finish(const absl::Status& status, std::span<const uint64_t> checksums) = 0;
  // Those that have carried the job so far.
  virtual int connections() { return 1; }
};

// In order, on the Denoise stream.
std::unique_ptr<Transfer> NewStreamTransfer(JobArrays arrays);

// In numbered chunks, on the Denoise stream and on those of `stripes` more connections that reach
// the job. If one of these fails, it asks `attempt` to stop, as `context.stop` must see. Unless
// `packed` is null, it outlives the transfer, and the job is packed.
std::unique_ptr<Transfer> NewStripedTransfer(JobArrays arrays, const Endpoint& endpoint,
                                             const CallContext& context, std::stop_source attempt,
                                             int stripes, PackedJob* packed);

// In shared memory. An array that lies elsewhere goes through a block of `pool`.
absl::StatusOr<std::unique_ptr<Transfer>> NewSharedTransfer(const JobArrays& arrays,
                                                            BufferPool& pool);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_TRANSFER_H_
