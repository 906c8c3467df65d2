// The CPU twin. Threads take chunks whose bounds depend on the shape alone, so their number does
// not change the result.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/common/cpu_scalar.h"
#include "kernels/group_norm/algebra.h"
#include "kernels/group_norm/passes.h"

namespace stillvox::kernels::group_norm {
namespace {

// A run of one item's voxels, small enough to stay in cache between two visits.
class Chunk {
 public:
  static int64_t Length(const GroupNormProblem& problem) {
    return std::max<int64_t>(64, 32768 / problem.channels);
  }
  static int64_t PerItem(const GroupNormProblem& problem) {
    return CeilDiv(problem.voxels, Length(problem));
  }

  Chunk(const GroupNormProblem& problem, int64_t index)
      : item(index / PerItem(problem)),
        channels_last_(problem.channels_last),
        channels_(problem.channels),
        voxels_(problem.voxels),
        begin_(index % PerItem(problem) * Length(problem)),
        end_(std::min(begin_ + Length(problem), voxels_)),
        mask_(problem.mask == nullptr ? nullptr : problem.mask + item * voxels_) {}

  // Calls visit(channel, index into x) for the live elements, or else for the masked ones.
  template <typename Visit>
  STILLVOX_CPU_CLONES void ForEach(Visit visit, bool live = true) const {
    if (mask_ == nullptr && !live) return;
    const auto is_wanted = [&](int64_t v) { return mask_ == nullptr || (mask_[v] != 0) == live; };
    const int64_t base = item * channels_ * voxels_;
    if (channels_last_) {
      for (int64_t v = begin_; v < end_; ++v) {
        if (!is_wanted(v)) continue;
#pragma omp simd
        for (int64_t c = 0; c < channels_; ++c) visit(c, base + v * channels_ + c);
      }
      return;
    }
    for (int64_t c = 0; c < channels_; ++c) {
      for (int64_t v = begin_; v < end_; ++v) {
        if (is_wanted(v)) visit(c, base + c * voxels_ + v);
      }
    }
  }

  double LiveVoxels() const {
    return end_ - begin_ - (mask_ == nullptr ? 0 : std::count(mask_ + begin_, mask_ + end_, 0));
  }

  const int64_t item;

 private:
  const bool channels_last_;
  const int64_t channels_, voxels_, begin_, end_;
  const uint8_t* const mask_;
};

// Runs work(chunk, partials) on every chunk, with a Partial for each channel, and returns their
// merged values as (items, channels).
template <typename Partial, typename Work>
std::vector<Partial> ReduceChunks(const GroupNormProblem& problem, const Work& work) {
  const int64_t channels = problem.channels;
  const int64_t per_item = Chunk::PerItem(problem);
  const int64_t chunks = problem.items * per_item;
  std::vector<Partial> partials(chunks * channels);
#pragma omp parallel for if (chunks > 1)
  for (int64_t i = 0; i < chunks; ++i) work(Chunk(problem, i), &partials[i * channels]);
  std::vector<Partial> merged(problem.items * channels);
  for (int64_t i = 0; i < chunks; ++i) {
    for (int64_t c = 0; c < channels; ++c) {
      merged[i / per_item * channels + c].Merge(partials[i * channels + c]);
    }
  }
  return merged;
}

// Sets out[i] = value(item * channels + channel, i) for live elements, and 0 for the others.
template <typename T, typename Value>
void MapChunks(const GroupNormProblem& problem, T* out, const Value& value) {
  const int64_t chunks = problem.items * Chunk::PerItem(problem);
#pragma omp parallel for if (chunks > 1)
  for (int64_t index = 0; index < chunks; ++index) {
    const Chunk chunk(problem, index);
    const int64_t row = chunk.item * problem.channels;
    chunk.ForEach([=](int64_t c, int64_t i) { out[i] = static_cast<T>(value(row + c, i)); });
    chunk.ForEach([=](int64_t, int64_t i) { out[i] = static_cast<T>(0.0F); }, /*live=*/false);
  }
}

// ChannelMaps for (items, channels), a field at a time so that a row of them loads as vectors.
template <typename Real>
struct MapTable {
  explicit MapTable(int64_t size) : centre(size), gain(size), offset(size) {}

  void Set(int64_t row, const ChannelMap<Real>& map) {
    centre[row] = map.centre;
    gain[row] = map.gain;
    offset[row] = map.offset;
  }

  std::vector<Real> centre, gain, offset;
};

template <typename Real>
Real Sigmoid(Real z) {
  return 1 / (1 + cpu::Exp(-z));
}

template <typename T>
void Forward(const GroupNormProblem& problem, const GroupNormOutputs& outputs) {
  using Real = cpu::Accumulator<T>;
  const auto* x = static_cast<const T*>(problem.x);
  const int64_t channels = problem.channels;

  const auto moments = ReduceChunks<Moments<double>>(problem, [&](const Chunk& chunk, auto* out) {
    const double count = chunk.LiveVoxels();
    if (count == 0) return;
    std::vector<double> sums(2 * channels);
    double* mean = sums.data();
    double* m2 = mean + channels;
    chunk.ForEach([=](int64_t c, int64_t i) { mean[c] += static_cast<Real>(x[i]); });
    for (int64_t c = 0; c < channels; ++c) mean[c] /= count;
    chunk.ForEach([=](int64_t c, int64_t i) {
      const double distance = static_cast<Real>(x[i]) - mean[c];
      m2[c] += distance * distance;
    });
    for (int64_t c = 0; c < channels; ++c) out[c] = {count, mean[c], m2[c]};
  });

  MapTable<Real> maps(problem.items * channels);
  for (int64_t index = 0; index < problem.items * problem.groups; ++index) {
    const int64_t item = index / problem.groups;
    const auto [first, count] = ChannelsOf(problem, index % problem.groups);
    Moments<double> total;
    for (int64_t c = first; c < first + count; ++c) {
      Moments<double> part = moments[item * channels + c];
      part.mean += Read(problem.pre, item, c);
      total.Merge(part);
    }
    const double variance = total.count == 0 ? 0 : total.m2 / total.count;
    WriteIfWanted<Real>(outputs.mean, index, total.mean);
    WriteIfWanted<Real>(outputs.variance, index, variance);
    const Group group(total.mean, variance, problem.eps);
    for (int64_t c = first; c < first + count; ++c) {
      maps.Set(item * channels + c, group.Map<Real>(Channel(problem, item, c)));
    }
  }

  const auto normalised = [x, centre = maps.centre.data(), gain = maps.gain.data(),
                           offset = maps.offset.data()](int64_t row, int64_t i) {
    return (static_cast<Real>(x[i]) - centre[row]) * gain[row] + offset[row];
  };
  const auto activated = [normalised](int64_t row, int64_t i) {
    const Real z = normalised(row, i);
    return z * Sigmoid(z);
  };
  auto* y = static_cast<T*>(outputs.y);
  problem.silu ? MapChunks(problem, y, activated) : MapChunks(problem, y, normalised);
}

template <typename T>
void Backward(const GroupNormProblem& problem, const GroupNormGradients& gradients) {
  using Real = GradientReal<T>;
  using Stored = cpu::Accumulator<T>;
  const auto* x = static_cast<const T*>(problem.x);
  const auto* dy = static_cast<const T*>(gradients.y);
  const int64_t channels = problem.channels;
  const int64_t rows = problem.items * channels;
  const auto for_each_group = [&](const auto& visit) {
    for (int64_t index = 0; index < problem.items * problem.groups; ++index) {
      const auto [first, count] = ChannelsOf(problem, index % problem.groups);
      visit(index / problem.groups, first, first + count,
            Group::Saved<Stored>(problem, gradients, index));
    }
  };

  MapTable<Real> maps(rows);
  for_each_group([&](int64_t item, int64_t first, int64_t end, const Group& group) {
    for (int64_t c = first; c < end; ++c) {
      maps.Set(item * channels + c, group.Map<Real>(Channel(problem, item, c)));
    }
  });
  const auto centred = [&](int64_t row, int64_t i) {
    return static_cast<Real>(x[i]) - maps.centre[row];
  };
  const auto dz = [&](int64_t row, int64_t i) {
    if (!problem.silu) return static_cast<Real>(dy[i]);
    const Real z = centred(row, i) * maps.gain[row] + maps.offset[row];
    const Real sigmoid = Sigmoid(z);
    return static_cast<Real>(dy[i]) * sigmoid * (1 + z * (1 - sigmoid));
  };

  const auto sums = ReduceChunks<GradientSums<double>>(problem, [&](const Chunk& chunk, auto* out) {
    chunk.ForEach([&](int64_t c, int64_t i) {
      const double u = centred(chunk.item * channels + c, i);
      const double g = dz(chunk.item * channels + c, i);
      out[c].Merge(GradientSums<double>{1, u, g, g * u});
    });
  });

  std::vector<GradientMap<Real>> gradient_maps(rows);
  std::vector<AffineGradient> terms(rows);
  for_each_group([&](int64_t item, int64_t first, int64_t end, const Group& group) {
    GroupSums total;
    for (int64_t c = first; c < end; ++c) {
      total.Add(Channel(problem, item, c), sums[item * channels + c]);
    }
    for (int64_t c = first; c < end; ++c) {
      const int64_t row = item * channels + c;
      terms[row] = FinishChannel<T>(group, total, Channel(problem, item, c), sums[row], gradients,
                                    row, gradient_maps[row]);
    }
  });
  for (int64_t c = 0; c < channels; ++c) {
    WriteAffineGradient<T>(problem, terms.data(), c, gradients);
  }

  MapChunks(problem, static_cast<T*>(gradients.x), [&](int64_t row, int64_t i) {
    const GradientMap<Real>& map = gradient_maps[row];
    return dz(row, i) * maps.gain[row] + (centred(row, i) * map.slope + map.constant);
  });
}

}  // namespace

void ForwardOnCpu(const GroupNormProblem& problem, const GroupNormOutputs& outputs) {
  cpu::WithType(problem.type, [&]<typename T>(T) { Forward<T>(problem, outputs); });
}

void BackwardOnCpu(const GroupNormProblem& problem, const GroupNormGradients& gradients) {
  cpu::WithType(problem.type, [&]<typename T>(T) { Backward<T>(problem, gradients); });
}

}  // namespace stillvox::kernels::group_norm
