// The vendors' private attributes that bear on how images are sorted and scaled.
#ifndef STILLVOX_CLIENT_DICOM_PRIVATE_TAGS_H_
#define STILLVOX_CLIENT_DICOM_PRIVATE_TAGS_H_

#include <cstdint>

#include "dcmtk/dcmdata/dcvr.h"

namespace stillvox::client::dicom {

struct PrivateTag {
  uint16_t group;
  // In the block that the vendor uses. A file may reserve another block for the creator.
  uint16_t element;
  const char* creator;
  DcmEVR vr;
};

inline constexpr char kPhilips001[] = "Philips MR Imaging DD 001";
inline constexpr char kPhilips005[] = "Philips MR Imaging DD 005";
inline constexpr char kPhilipsImaging[] = "Philips Imaging DD 001";
inline constexpr char kSiemensHeader[] = "SIEMENS MR HEADER";
inline constexpr char kUihHeader[] = "Image Private Header";

inline constexpr PrivateTag kGeImageType{0x0043, 0x102F, "GEMS_PARM_01", EVR_SS};
inline constexpr PrivateTag kPhilipsBValue{0x2001, 0x1003, kPhilipsImaging, EVR_FL};
inline constexpr PrivateTag kPhilipsDirection{0x2001, 0x1004, kPhilipsImaging, EVR_CS};
inline constexpr PrivateTag kPhilipsCardiacPhase{0x2001, 0x1008, kPhilipsImaging, EVR_IS};
inline constexpr PrivateTag kPhilipsSlices{0x2001, 0x1018, kPhilipsImaging, EVR_SL};
inline constexpr PrivateTag kPhilipsScaleSlope{0x2005, 0x100E, kPhilips001, EVR_FL};
inline constexpr PrivateTag kPhilipsPerFrame{0x2005, 0x140F, kPhilips005, EVR_SQ};
inline constexpr PrivateTag kPhilipsBValueNumber{0x2005, 0x1412, kPhilips005, EVR_IS};
inline constexpr PrivateTag kPhilipsGradientNumber{0x2005, 0x1413, kPhilips005, EVR_IS};
inline constexpr PrivateTag kPhilipsLabelType{0x2005, 0x1429, kPhilips005, EVR_CS};
inline constexpr PrivateTag kSiemensMosaicTiles{0x0019, 0x100A, kSiemensHeader, EVR_US};
inline constexpr PrivateTag kSiemensBValue{0x0019, 0x100C, kSiemensHeader, EVR_IS};
inline constexpr PrivateTag kSiemensDirectionality{0x0019, 0x100D, kSiemensHeader, EVR_CS};
inline constexpr PrivateTag kSiemensCsaImage{0x0029, 0x1010, "SIEMENS CSA HEADER", EVR_OB};
inline constexpr PrivateTag kUihBValue{0x0065, 0x1009, kUihHeader, EVR_FD};
inline constexpr PrivateTag kUihDirection{0x0065, 0x1037, kUihHeader, EVR_FD};
inline constexpr PrivateTag kUihGridTiles{0x0065, 0x1050, kUihHeader, EVR_DS};
inline constexpr PrivateTag kUihGridSequence{0x0065, 0x1051, kUihHeader, EVR_SQ};

// These enter the dictionary, since a file in implicit VR does not give their types.
inline constexpr PrivateTag kPrivateTags[] = {
    kGeImageType,           kPhilipsBValue,     kPhilipsDirection,   kPhilipsCardiacPhase,
    kPhilipsSlices,         kPhilipsScaleSlope, kPhilipsPerFrame,    kPhilipsBValueNumber,
    kPhilipsGradientNumber, kPhilipsLabelType,  kSiemensMosaicTiles, kSiemensBValue,
    kSiemensDirectionality, kSiemensCsaImage,   kUihBValue,          kUihDirection,
    kUihGridTiles,          kUihGridSequence};

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_PRIVATE_TAGS_H_
