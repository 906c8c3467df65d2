#ifndef STILLVOX_CLIENT_DICOM_CSA_HEADER_H_
#define STILLVOX_CLIENT_DICOM_CSA_HEADER_H_

#include <optional>
#include <string_view>

namespace stillvox::client::dicom {

// The first value of a field in Siemens's CSA header (SV10), if it has one and that is an integer.
std::optional<int> FindCsaInteger(std::string_view header, std::string_view name);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_CSA_HEADER_H_
