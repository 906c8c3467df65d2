#ifndef STILLVOX_CLIENT_DICOM_TOOLKIT_H_
#define STILLVOX_CLIENT_DICOM_TOOLKIT_H_

#include <string>

#include "absl/status/status.h"

namespace stillvox::client::dicom {

// Gives DCMTK its data dictionary and decoders, and silences its log, which quotes patient data.
// Call it once, before any other use of DCMTK, and while no other thread uses the environment.
absl::Status InitialiseToolkit();

// What the JPEG decoder has said of corrupt data on this thread since the last call. It only logs
// that, and goes on.
std::string TakeJpegComplaint();

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_TOOLKIT_H_
