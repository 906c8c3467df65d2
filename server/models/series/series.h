// Denoises the frames of a tile together, with a model of single volumes. docs/series.md gives the
// steps. Errors are torch's exceptions.
#ifndef STILLVOX_SERVER_MODELS_SERIES_SERIES_H_
#define STILLVOX_SERVER_MODELS_SERIES_SERIES_H_

#include <c10/core/Device.h>

#include "server/engine/backend.h"
#include "server/models/series/volume_model.h"

namespace stillvox::series {

// Replica::Run for one tile of a joint job. It may have holes, and both parts if it is complex.
void Denoise(const VolumeModel& model, c10::Device device, TileTask& task);

}  // namespace stillvox::series

#endif  // STILLVOX_SERVER_MODELS_SERIES_SERIES_H_
