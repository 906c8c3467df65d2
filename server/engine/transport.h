// What a call needs from whatever carries its messages.
#ifndef STILLVOX_SERVER_ENGINE_TRANSPORT_H_
#define STILLVOX_SERVER_ENGINE_TRANSPORT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "server/engine/download.h"
#include "server/engine/observer.h"
#include "server/schedule/job_plan.h"

namespace stillvox {

struct Accepted {
  std::string request_id;
  std::string model;
  uint32_t model_version = 0;
  Extent extent;
  // An output has its channels once for each.
  uint64_t stacks_per_frame = 0;
  uint64_t frames = 0;
  std::vector<Output> outputs;
  int64_t tiles = 0;
  std::vector<Control> controls;
  // Empty unless the job is striped.
  std::string stripe_key;
  bool packed = false;
};

// A stripe's first message.
struct Joined {};

struct Progress {
  int64_t tiles_done = 0;
  int64_t tiles = 0;
};

struct Summary {
  std::vector<uint64_t> checksums;
  std::string model;
  uint32_t model_version = 0;
  double sigma = 0;
  bool sigma_estimated = false;
  NoiseModel noise_model = NoiseModel::kUnspecified;
  int64_t non_finite_voxels = 0;
  StageTimes times;
};

using Response = std::variant<Accepted, Progress, OutputChunk, Summary, Joined>;

struct Ending {
  absl::Status status;
  std::string request_id;
  std::optional<Seconds> retry_after;
};

// One stream of a call. It has at most one read and one write in flight. No method blocks or calls
// back into the Call before it returns.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void Read() = 0;
  virtual void Write(Response response) = 0;
  // Whether the connection has carried anything within `time`, to the client if `outward` and
  // otherwise from it. False for a transport whose messages take no time.
  virtual bool CarriedWithin(Seconds /*time*/, bool /*outward*/) { return false; }
  // Makes the write in flight fail.
  virtual void Abort() = 0;
  // Called once, with no write in flight, and last: the transport may be gone when it returns.
  virtual void Close(const Ending& ending) = 0;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_TRANSPORT_H_
