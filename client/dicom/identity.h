// How results are named and recognised.
#ifndef STILLVOX_CLIENT_DICOM_IDENTITY_H_
#define STILLVOX_CLIENT_DICOM_IDENTITY_H_

#include <string>
#include <string_view>

class DcmItem;

namespace stillvox::client::dicom {

// The manufacturer in a result's Contributing Equipment Sequence.
inline constexpr char kEquipmentName[] = "Stillvox";

// Whether Stillvox made this object. Reads nothing after group 0018.
bool IsOwnResult(DcmItem& dataset);

// A UID under the root 2.25 that depends only on the two strings.
std::string DeriveUid(std::string_view seed, std::string_view source_uid);

// A seed that no other run has.
std::string RandomSeed();

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_IDENTITY_H_
