// Finds the slices in classic, enhanced, mosaic and grid images.
#ifndef STILLVOX_CLIENT_DICOM_SLICES_H_
#define STILLVOX_CLIENT_DICOM_SLICES_H_

#include "absl/status/status.h"
#include "client/dicom/attributes.h"
#include "client/dicom/instance.h"

namespace stillvox::client::dicom {

// Sets `instance.slices`, or `instance.left_out`, given `instance.format`.
absl::Status FindSlices(const Attributes& dataset, Instance& instance);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_SLICES_H_
