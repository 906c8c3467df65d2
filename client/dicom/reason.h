// Why something is not denoised.
#ifndef STILLVOX_CLIENT_DICOM_REASON_H_
#define STILLVOX_CLIENT_DICOM_REASON_H_

namespace stillvox::client::dicom {

struct Reason {
  const char* cause;  // As in Outcome.
  const char* text;
};

inline constexpr Reason kNotDicom{"not-dicom", "not DICOM"};
inline constexpr Reason kDirectory{"directory", "a DICOMDIR, which only lists other files"};
inline constexpr Reason kReport{"not-mr", "a report or document, not an MR image"};
inline constexpr Reason kSecondaryCapture{"not-mr", "a secondary capture, not an MR image"};
inline constexpr Reason kNotMr{"not-mr", "not an MR image"};
inline constexpr Reason kColour{"colour", "a colour (RGB or palette) image"};
inline constexpr Reason kOtherDepth{"unsupported", "pixels of neither 8 nor 16 bits"};
inline constexpr Reason kLookupTable{"unsupported", "values that a lookup table gives"};
inline constexpr Reason kNoGeometry{"no-geometry", "no position, orientation or pixel spacing"};
inline constexpr Reason kNoTileCount{"no-geometry", "a mosaic that has lost its number of slices"};
inline constexpr Reason kOwnResult{"denoised", "already denoised by stillvox"};
inline constexpr Reason kDuplicate{"duplicate", "a duplicate of another file"};
inline constexpr Reason kLocaliser{"localiser", "a localiser"};
inline constexpr Reason kMap{"map", "a derived map, not a scan"};
inline constexpr Reason kProjection{"projection", "a derived projection or reformat"};
inline constexpr Reason kDerived{"derived", "derived from other images; --derived takes it"};
inline constexpr Reason kTrace{"trace", "a trace image, derived from the diffusion directions"};
inline constexpr Reason kLonePhase{
    "phase", "a phase or phase difference without a magnitude of the same slices and echoes"};
inline constexpr Reason kPhaseUnits{"phase",
                                    "a phase whose units neither its scale nor its wraps tell"};
inline constexpr Reason kLooksLikePhase{
    "phase", "a phase, by the look of its values; use --not-phase if it is none"};

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_REASON_H_
