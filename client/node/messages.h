// What the node and its children tell each other. All are plain numbers, so the node itself parses
// nothing that came from the network.
#ifndef STILLVOX_CLIENT_NODE_MESSAGES_H_
#define STILLVOX_CLIENT_NODE_MESSAGES_H_

#include <cstdint>

#include "client/node/key.h"

namespace stillvox::client::node {

// What a received instance says of itself.
struct Instance {
  Key key;
  // Series of one study and protocol are denoised in one batch, so that a magnitude meets its
  // phase.
  uint64_t group = 0;
  // How many instances its series has at least; zero if it does not say.
  uint32_t series_size = 0;
  // The size of its pixels once decoded, if they are compressed.
  uint32_t decoded_kib = 0;
};

// A receiving child may write this much to its file for each kReserve that is granted.
inline constexpr int64_t kReserveBytes = 256 << 10;

// From a receiving child. The node answers each with a Grant.
struct Report {
  enum class Kind : uint32_t {
    kAssociated,
    kNotAllowed,
    kEcho,
    kReserve,
    // Each of these five ends an instance.
    kCommit,
    kOwnResult,
    kNotTaken,
    kNoRoom,
    kMalformed,
    kReleased,
  };

  Kind kind = Kind::kEcho;
  Instance instance;  // With kCommit.
};

struct Grant {
  bool granted = false;
  // The file in the spool's work folder that takes the current instance.
  uint64_t file = 0;
};

// A denoising child is sent the number of its work folder, and answers with one of these a file.
struct Verdict {
  enum class Fate : uint32_t {
    kDenoised,
    kLeftOut,
    kHeld,      // Only more files, or better ones, can help.
    kFailed,    // Another attempt may succeed.
    kPostponed  // The server or the disk is at fault, whatever the files.
  };

  Key key;
  Fate fate = Fate::kFailed;
  // Zero for the last file of a series, or of a part of one.
  uint32_t remaining = 0;
};

// A sending child is sent the number of a parcel, and then a Key for each result, which it answers.
enum class Receipt : uint32_t { kStored, kRefused };

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_MESSAGES_H_
