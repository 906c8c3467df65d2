// What an image shows, from the words that vendors put in Image Type and Frame Type.
#ifndef STILLVOX_CLIENT_DICOM_IMAGE_TYPE_H_
#define STILLVOX_CLIENT_DICOM_IMAGE_TYPE_H_

#include <string_view>

#include "client/dicom/reason.h"

namespace stillvox::client::dicom {

// An unstated component is taken for a magnitude.
enum class Component { kUnstated, kMagnitude, kPhase, kReal, kImaginary };

enum class Dixon { kNone, kWater, kFat, kInPhase, kOpposedPhase };

struct ImageType {
  // `text` has backslashes between its values.
  static ImageType Parse(std::string_view text);

  Component component = Component::kUnstated;
  Dixon dixon = Dixon::kNone;
  bool mosaic = false;
  const Reason* not_a_scan = nullptr;
};

// Whether a series description or protocol name is one that sites give to localisers.
bool NamesLocaliser(std::string_view name);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_IMAGE_TYPE_H_
