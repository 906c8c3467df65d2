#include "server/models/residual_unet/kernels/estimator.h"

#include <algorithm>
#include <cstring>

#include "kernels/common/cpu_scalar.h"
#include "server/models/residual_unet/kernels/work.h"

namespace stillvox::kernels {
namespace {

using tile::kChannelBlock;
using tile::kFilterBlock;
using tile::kFilterTaps;
using tile::kTaps;
using tile::PackedLayout;

std::vector<float> PackSmallLayers(const PackedLayout& layout, const EstimatorWeights& weights) {
  const int channels = layout.shape.channels;
  std::vector<float> packed(layout.convolutions());
  for (int f = 0; f < layout.shape.filters; ++f) {
    for (int tap = 0; tap < kFilterTaps; ++tap) {
      packed[layout.filters(f / kFilterBlock) + tap * kFilterBlock + f % kFilterBlock] =
          weights.filters[f * kFilterTaps + tap];
    }
  }
  const int inputs = layout.inputs() - 1;
  for (int c = 0; c < channels; ++c) {
    for (int i = 0; i <= inputs; ++i) {
      packed[layout.mix() + i * layout.width() + c] =
          i < inputs ? weights.mix[c * inputs + i] : weights.mix_bias[c];
    }
  }
  for (int out = 0; out < 2; ++out) {
    std::copy_n(weights.head + out * channels, channels,
                &packed[layout.head() + out * layout.width()]);
    packed[layout.head_bias() + out] = weights.head_bias[out];
  }
  return packed;
}

template <typename T>
std::vector<T> PackConvolutions(const PackedLayout& layout, const EstimatorWeights& weights,
                                int out_stride, int in_stride) {
  std::vector<T> packed(layout.block(2, 0, 0, 0));
  for (int layer = 0; layer < 2; ++layer) {
    const float* next = weights.convolutions[layer];
    for (int out = 0; out < layout.shape.channels; ++out) {
      for (int tap = 0; tap < kTaps; ++tap) {
        for (int in = 0; in < layout.shape.channels; ++in) {
          packed[layout.block(layer, out / kChannelBlock, tap, in / kChannelBlock) +
                 out % kChannelBlock * out_stride + in % kChannelBlock * in_stride] =
              static_cast<T>(*next++);
        }
      }
    }
  }
  return packed;
}

template <typename T>
void Append(const std::vector<T>& values, std::vector<std::byte>& bytes) {
  const size_t start = bytes.size();
  bytes.resize(start + values.size() * sizeof(T));
  std::memcpy(&bytes[start], values.data(), bytes.size() - start);
}

}  // namespace

std::vector<std::byte> PackEstimator(const EstimatorShape& shape, const EstimatorWeights& weights,
                                     Executor executor) {
  const PackedLayout layout = {shape};
  std::vector<std::byte> bytes;
  Append(PackSmallLayers(layout, weights), bytes);
  if (executor.cuda) {
    Append(PackConvolutions<cpu::Half>(layout, weights, kChannelBlock, 1), bytes);
  } else {
    Append(PackConvolutions<float>(layout, weights, 1, kChannelBlock), bytes);
  }
  return bytes;
}

}  // namespace stillvox::kernels
