// What the study's page shows of a scan.
#ifndef STILLVOX_CLIENT_CLI_BIDS_PICTURES_H_
#define STILLVOX_CLIENT_CLI_BIDS_PICTURES_H_

#include <array>
#include <string>

#include "absl/status/statusor.h"
#include "client/cli/bids/dataset.h"
#include "client/formats/image.h"

namespace stillvox::client::bids {

inline constexpr std::array<const char*, 3> kPictures = {"before", "after", "residual"};
inline constexpr int kPictureWidth = 480;
inline constexpr int kPictureHeight = 320;

// From the derivative's root, as `result` is.
fs::path PictureOf(const fs::path& result, const char* picture);

struct Pictures {
  std::array<std::string, kPictures.size()> pngs;
  double signal = 0;  // The mean magnitude of tissue.
};

// Three planes through the middle of the volume of median brightness. A complex image shows its
// magnitude.
absl::StatusOr<Pictures> DrawPictures(const Image& input, const ArrayView& result, double sigma);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_PICTURES_H_
