// Takes a stack's pixels through the denoiser and back.
#ifndef STILLVOX_CLIENT_DICOM_DENOISE_STACK_H_
#define STILLVOX_CLIENT_DICOM_DENOISE_STACK_H_

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "client/dicom/folder.h"
#include "client/dicom/stacks.h"
#include "client/formats/provenance.h"

namespace stillvox::client::dicom {

// Each file's stored values, as ReadPixels() gives them.
using PixelStore = std::unordered_map<const Instance*, std::vector<uint16_t>>;

struct StackResult {
  // If set, nothing was denoised.
  const Reason* set_aside = nullptr;
  // If set, the magnitude was denoised alone.
  const Reason* phase_set_aside = nullptr;
  Shape shape;
  Provenance provenance;
  std::vector<std::string> warnings;
};

// Replaces the pixels of `stack`, and those of its `phase` if that is not null. Each slice keeps
// its scale.
absl::StatusOr<StackResult> DenoiseStack(const Stack& stack, const Stack* phase,
                                         const FolderSettings& settings, const Denoiser& denoise,
                                         PixelStore& pixels);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_DENOISE_STACK_H_
