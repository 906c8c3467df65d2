// The `denoise` command for a folder of DICOM files.
#ifndef STILLVOX_CLIENT_CLI_DICOM_FOLDER_H_
#define STILLVOX_CLIENT_CLI_DICOM_FOLDER_H_

#include <stop_token>

#include "client/cli/connection.h"
#include "client/cli/denoise.h"

namespace stillvox::client {

// Whether the command has one input, and that is a folder.
bool NamesDicomFolder(const FileSettings& files);

// Prints its own results and errors. Says whether a series was denoised, and nothing failed.
bool DenoiseDicomFolder(const DenoiseSettings& settings, Connection& connection,
                        const std::stop_token& stop);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_DICOM_FOLDER_H_
