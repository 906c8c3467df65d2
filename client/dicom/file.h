// Opens DICOM files with DCMTK.
#ifndef STILLVOX_CLIENT_DICOM_FILE_H_
#define STILLVOX_CLIENT_DICOM_FILE_H_

#include <string>

#include "absl/status/statusor.h"
#include "dcmtk/dcmdata/dcfilefo.h"

namespace stillvox::client::dicom {

// Whether the file is DICOM, with or without a preamble, or is what is left of such a file.
absl::StatusOr<bool> LooksLikeDicom(const std::string& path);

// Long values stay in the file until they are asked for. After a failure, `file` holds the elements
// that could be read.
absl::Status Load(const std::string& path, DcmFileFormat& file);

// Removes the pixel data and the elements that follow it.
void KeepHeader(DcmDataset& dataset);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_FILE_H_
