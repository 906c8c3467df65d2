// Single volumes that stand for a whole series.
#ifndef STILLVOX_CLIENT_CLI_SERIES_MAPS_H_
#define STILLVOX_CLIENT_CLI_SERIES_MAPS_H_

#include <cstdint>
#include <vector>

#include "stillvox/array.h"

namespace stillvox::client {

// The values of one volume, or their magnitudes if they are complex.
std::vector<float> VolumeOf(const ArrayView& series, uint64_t volume);

// The volume of median brightness. In a diffusion scan it is a weighted one.
uint64_t TypicalVolume(const ArrayView& series);

// Each voxel's median over the volumes in which it is positive, or 0 if there are none.
std::vector<float> SeriesNoiseMap(const ArrayView& sigma);

// The root mean square of each voxel's finite differences.
std::vector<float> ResidualRms(const ArrayView& before, const ArrayView& after);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_SERIES_MAPS_H_
