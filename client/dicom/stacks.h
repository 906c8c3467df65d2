// Sorts slices into volumes.
#ifndef STILLVOX_CLIENT_DICOM_STACKS_H_
#define STILLVOX_CLIENT_DICOM_STACKS_H_

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "client/dicom/instance.h"

namespace stillvox::client::dicom {

struct Member {
  const Instance* instance = nullptr;
  const Slice* slice = nullptr;
};

// Parallel, evenly spaced slices of one kind, with as many images of each.
struct Stack {
  size_t volumes() const { return members.size() / depth; }
  const Slice& first() const { return *members[0].slice; }

  // Volume after volume, by echo and then by time; in each, along the slices' normal.
  std::vector<Member> members;
  size_t depth = 0;
  double spacing = 0;  // Between slices; zero if unknown.
  // Whether a change of spacing cut it from parallel slices.
  bool cut = false;
};

// Puts each member in one stack. Fails if a slice or an image is missing, or is there twice.
absl::StatusOr<std::vector<Stack>> BuildStacks(const std::vector<Member>& members);

// Whether the two are of one size and orientation, but for rounding.
bool Parallel(const Plane& a, const Plane& b);

bool SameEcho(const Slice& a, const Slice& b);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_STACKS_H_
