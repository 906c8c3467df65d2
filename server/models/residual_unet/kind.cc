#include "server/models/residual_unet/kind.h"

#include <algorithm>

#include "server/models/residual_unet/noise_policy.h"

namespace stillvox::residual_unet {

Kind Kind::Read(const Field& root, ModelInfo& info) {
  Kind kind = {.unet = ReadUNet(root["unet"])};
  const Field estimator = root["sigma_estimator"];
  kind.sigma_estimator = {.filters = estimator["filters"].Integer(1, 256),
                          .channels = estimator["channels"].Integer(1, 256),
                          .smoothing = estimator["smoothing"].OddInteger(63)};
  const int64_t coarsest = int64_t{1} << (kind.unet.levels.size() - 1);
  info.tiling = ReadTiling(root["tiling"], std::max(coarsest, SigmaEstimatorSpec::kCell));
  info.tiling.column = 8 * coarsest;
  info.signature.noise_policy = RicianUnlessNegative;
  return kind;
}

}  // namespace stillvox::residual_unet
