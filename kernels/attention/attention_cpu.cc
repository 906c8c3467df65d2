// The CPU twin. It takes one head of one item at a time, packed in the arithmetic type. Threads
// take fixed splits of the voxels, so their number changes no result.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/attention/passes.h"
#include "kernels/attention/window.h"
#include "kernels/common/cpu_scalar.h"

namespace stillvox::kernels::attention {
namespace {

constexpr int kLanes = 8;
// On a short axis, every query of 2 * window - 1 may see the same key.
constexpr int kMaxSpan = 2 * kMaxWindow - 1;
constexpr int kMaxColumns = kMaxSpan * kMaxSpan * kMaxSpan + kLanes;

template <typename Real>
using Row = std::array<Real, kMaxHeadSize>;

// One head of one item.
template <typename Real>
struct Head {
  Head(const AttentionSpec& spec, const AttentionInputs& inputs, int64_t item, int64_t head)
      : windows(spec),
        type(spec.type),
        size(static_cast<int>(spec.head_size)),
        scale(1 / std::sqrt(static_cast<Real>(size))),
        item(item),
        head(head),
        first_voxel((item * spec.heads + head) * windows.voxels()) {
    if (inputs.bias) bias = static_cast<const Real*>(inputs.bias) + head * windows.bias_count();
    if (inputs.key_mask) mask = inputs.key_mask + item * windows.voxels();
  }

  void Load(const HeadArray<const void*>& array, int index, Real* row) const {
    cpu::WithType(type, [&]<typename T>(T) {
      const T* source = RowOf<const T>(array, item, head, windows.VoxelAt(index));
      for (int c = 0; c < size; ++c) row[c] = static_cast<cpu::Accumulator<T>>(source[c]);
    });
  }

  void Store(const Row<Real>& row, Real factor, const HeadArray<void*>& array, int index) const {
    cpu::WithType(type, [&]<typename T>(T) {
      T* target = RowOf<T>(array, item, head, windows.VoxelAt(index));
      for (int c = 0; c < size; ++c) {
        target[c] = static_cast<T>(static_cast<cpu::Accumulator<T>>(row[c] * factor));
      }
    });
  }

  void Pack(const HeadArray<const void*>& array, Real* rows) const {
#pragma omp parallel for
    for (int i = 0; i < windows.voxels(); ++i) Load(array, i, rows + int64_t{i} * size);
  }

  bool IsLive(int key) const { return mask == nullptr || mask[key] != 0; }

  Windows windows;
  DataType type;
  int size;
  Real scale;
  int64_t item;
  int64_t head;
  int64_t first_voxel;  // In a (batch, heads, z, y, x) array.
  const Real* bias = nullptr;
  const uint8_t* mask = nullptr;
};

// The live columns of one row of the score matrix, and arithmetic over their channels.
template <typename Real>
class Columns {
 public:
  using Values = std::array<Real, kMaxColumns>;

  explicit Columns(const Head<Real>& head) : head_(head) {}

  template <RowType kRowType>
  void Find(int row_index) {
    const Windows windows = head_.windows;
    // Away from the ends of a line, a voxel's columns are the previous voxel's, moved by one.
    const int x = row_index % windows.extent[2];
    const int64_t margin =
        int64_t{windows.dilation[2]} * (windows.window[2] / (windows.shift ? 1 : 2));
    const bool follows = std::exchange(row_, row_index) == row_index - 1;
    if (follows && head_.mask == nullptr && x > margin && x < windows.extent[2] - margin) {
      for (int i = 0, end = count; i < end; ++i) ++voxel[i];
      return;
    }
    int found = 0;
    if (kRowType == RowType::kQuery || head_.IsLive(row_index)) {
      windows.ForEachColumn<kRowType>(windows.VoxelAt(row_index), [&](const Voxel& at, int entry) {
        const int index = windows.IndexOf(at);
        voxel[found] = index;
        bias_index[found] = entry;
        found += kRowType == RowType::kKey || head_.IsLive(index);
      });
    }
    count = found;
    for (int i = 0; i < count; ++i) bias_[i] = head_.bias ? head_.bias[bias_index[i]] : 0;
  }

  // dots[i] = row . rows[voxel[i]]
  void DotProducts(const Row<Real>& row, const Real* rows, Values& dots) const {
    std::fill_n(dots.begin(), CeilDiv(count, kLanes) * kLanes, 0);
    head_.size % (4 * kLanes) == 0 ? DotProductsBy<4>(row, rows, dots)
                                   : DotProductsBy<1>(row, rows, dots);
  }

  void Logits(const Row<Real>& row, const Real* rows, Values& logits) const {
    DotProducts(row, rows, logits);
    const Real scale = head_.scale;
    for (int i = 0; i < count; ++i) logits[i] = logits[i] * scale + bias_[i];
  }

  // sum = the sum over i of probs[i] * rows[voxel[i]]
  void WeightedSum(const Values& probs, const Real* rows, Row<Real>& sum) const {
    head_.size % (4 * kLanes) == 0 ? WeightedSumBy<4>(probs, rows, sum)
                                   : WeightedSumBy<1>(probs, rows, sum);
  }

  int count = 0;
  std::array<int, kMaxColumns> voxel;
  std::array<int, kMaxColumns> bias_index;

 private:
  using Vector
      [[gnu::vector_size(kLanes * sizeof(Real)), gnu::aligned(sizeof(Real)), gnu::may_alias]] =
          Real;

  static const Vector& At(const Real* row, int c) {
    return *reinterpret_cast<const Vector*>(row + c);
  }

  const Real* RowAt(const Real* rows, int i) const { return rows + int64_t{voxel[i]} * head_.size; }

  // Adds neighbouring lanes: those of `a` land in lanes 0, 1, 4 and 5, those of `b` in the others.
  static void AddPairs(Vector& a, const Vector& b) {
    a = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
        __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  }

  // Eight columns at a time share the shuffles that add up their lanes.
  template <int kVectors>
  void DotProductsBy(const Row<Real>& row, const Real* rows, Values& dots) const {
    for (int c = 0; c < head_.size; c += kVectors * kLanes) {
      for (int first = 0; first < count; first += kLanes) {
        Vector sums[kLanes];
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) {
          const Real* other = RowAt(rows, std::min(first + i, count - 1)) + c;
          sums[i] = At(&row[c], 0) * At(other, 0);
          for (int j = kLanes; j < kVectors * kLanes; j += kLanes) {
            sums[i] += At(&row[c], j) * At(other, j);
          }
        }
        for (int i = 0; i < kLanes; i += 2) AddPairs(sums[i], sums[i + 1]);
        for (int i = 0; i < kLanes; i += 4) AddPairs(sums[i], sums[i + 2]);
        *reinterpret_cast<Vector*>(&dots[first]) +=
            __builtin_shufflevector(sums[0], sums[4], 0, 1, 2, 3, 8, 9, 10, 11) +
            __builtin_shufflevector(sums[0], sums[4], 4, 5, 6, 7, 12, 13, 14, 15);
      }
    }
  }

  // Two sets of sums hide the adder's latency, and halve the length of each chain of roundings.
  template <int kVectors>
  void WeightedSumBy(const Values& probs, const Real* rows, Row<Real>& sum) const {
    for (int c = 0; c < head_.size; c += kVectors * kLanes) {
      Vector even[kVectors] = {};
      Vector odd[kVectors] = {};
      const auto add = [&](Vector* sums, int i) {
        const Real* other = RowAt(rows, i) + c;
        for (int j = 0; j < kVectors; ++j) sums[j] += probs[i] * At(other, j * kLanes);
      };
      for (int i = 0; i + 1 < count; i += 2) {
        add(even, i);
        add(odd, i + 1);
      }
      if (count % 2 != 0) add(even, count - 1);
      for (int j = 0; j < kVectors; ++j) {
        *reinterpret_cast<Vector*>(&sum[c + j * kLanes]) = even[j] + odd[j];
      }
    }
  }

  const Head<Real>& head_;
  int row_ = -1;
  Values bias_;
};

template <typename Real>
STILLVOX_CPU_CLONES void Attend(const ForwardCall& call, const Head<Real>& head, const Real* keys,
                                const Real* values, Range queries) {
  constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  double* log_sum_exp = call.outputs.log_sum_exp;
  Columns<Real> columns(head);
  typename Columns<Real>::Values probs;
  Row<Real> row;
  for (int query = queries.begin; query < queries.end; ++query) {
    if (call.inputs.skip_dead_queries && !head.IsLive(query)) continue;
    columns.template Find<RowType::kQuery>(query);
    head.Load(call.inputs.q, query, row.data());
    columns.Logits(row, keys, probs);
    // Padding to whole vectors spares the loops below their scalar remainders.
    const int padded = CeilDiv(columns.count, kLanes) * kLanes;
    std::fill_n(&probs[columns.count], kLanes, -kInfinity);
    Real row_max = std::numeric_limits<Real>::lowest();
#pragma omp simd reduction(max : row_max)
    for (int i = 0; i < padded; ++i) row_max = probs[i] > row_max ? probs[i] : row_max;
    Real row_sum = 0;
#pragma omp simd reduction(+ : row_sum)
    for (int i = 0; i < padded; ++i) row_sum += probs[i] = cpu::Exp(probs[i] - row_max);
    columns.WeightedSum(probs, values, row);
    head.Store(row, row_sum == 0 ? 0 : 1 / row_sum, call.outputs.out, query);
    if (log_sum_exp) {
      log_sum_exp[head.first_voxel + query] =
          row_sum == 0 ? kInfinity : double{row_max} + std::log(row_sum);
    }
  }
}

// With P = softmax(logits), their gradient is dS = P * (dO . v - delta), where delta is the mean of
// dO . v over the query's keys, weighted by P.
template <typename Real>
STILLVOX_CPU_CLONES void BackwardDq(const BackwardCall& call, const Head<Real>& head,
                                    const Real* keys, const Real* values, Range queries,
                                    Real* delta, double* bias_sums) {
  const double* log_sum_exp = call.outputs.log_sum_exp + head.first_voxel;
  Columns<Real> columns(head);
  typename Columns<Real>::Values probs;
  typename Columns<Real>::Values d_scores;
  Row<Real> row;
  for (int query = queries.begin; query < queries.end; ++query) {
    columns.template Find<RowType::kQuery>(query);
    head.Load(call.inputs.q, query, row.data());
    columns.Logits(row, keys, probs);
    head.Load(call.gradients.out, query, row.data());
    columns.DotProducts(row, values, d_scores);
    const int count = columns.count;
    for (int i = 0; i < count; ++i)
      probs[i] = cpu::Exp(static_cast<Real>(probs[i] - log_sum_exp[query]));
    Real row_sum = 0;
    Real mean = 0;
#pragma omp simd reduction(+ : row_sum, mean)
    for (int i = 0; i < count; ++i) {
      row_sum += probs[i];
      mean += probs[i] * d_scores[i];
    }
    // The row sum is 1 but for the rounding of the log-sum-exp, which this division cancels.
    delta[query] = mean = row_sum == 0 ? 0 : mean / row_sum;
    for (int i = 0; i < count; ++i) d_scores[i] = probs[i] * (d_scores[i] - mean);
    columns.WeightedSum(d_scores, keys, row);
    head.Store(row, head.scale, call.gradients.q, query);
    if (call.gradients.bias == nullptr) continue;
    for (int i = 0; i < count; ++i) bias_sums[columns.bias_index[i]] += d_scores[i];
  }
}

template <typename Real>
STILLVOX_CPU_CLONES void BackwardDkDv(const BackwardCall& call, const Head<Real>& head,
                                      const Real* queries, const Real* out_gradients, Range keys,
                                      const Real* delta) {
  const double* log_sum_exp = call.outputs.log_sum_exp + head.first_voxel;
  Columns<Real> columns(head);
  typename Columns<Real>::Values probs;
  typename Columns<Real>::Values d_scores;
  Row<Real> row;
  for (int key = keys.begin; key < keys.end; ++key) {
    columns.template Find<RowType::kKey>(key);
    head.Load(call.inputs.k, key, row.data());
    columns.Logits(row, queries, probs);
    head.Load(call.inputs.v, key, row.data());
    columns.DotProducts(row, out_gradients, d_scores);
    for (int i = 0; i < columns.count; ++i) {
      probs[i] = cpu::Exp(static_cast<Real>(probs[i] - log_sum_exp[columns.voxel[i]]));
      d_scores[i] = probs[i] * (d_scores[i] - delta[columns.voxel[i]]);
    }
    columns.WeightedSum(probs, out_gradients, row);
    head.Store(row, 1, call.gradients.v, key);
    columns.WeightedSum(d_scores, queries, row);
    head.Store(row, head.scale, call.gradients.k, key);
  }
}

constexpr int kMaxSplits = 256;

// Calls work(split, voxels) in parallel, on splits that depend on the volume alone.
template <typename Work>
void ForEachSplit(const Windows& windows, Work&& work) {
  const int step = std::max(CeilDiv(windows.voxels(), kMaxSplits), 64);
#pragma omp parallel for schedule(dynamic)
  for (int begin = 0; begin < windows.voxels(); begin += step) {
    work(begin / step, Range{begin, std::min(begin + step, windows.voxels())});
  }
}

template <typename Real>
std::unique_ptr<Real[]> AllocateHead(const AttentionSpec& spec) {
  return std::make_unique_for_overwrite<Real[]>(Windows(spec).voxels() * spec.head_size);
}

template <typename Real>
void Forward(const ForwardCall& call) {
  const auto keys = AllocateHead<Real>(call.spec);
  const auto values = AllocateHead<Real>(call.spec);
  for (int64_t item = 0; item < call.spec.batch; ++item) {
    for (int64_t h = 0; h < call.spec.heads; ++h) {
      const Head<Real> head(call.spec, call.inputs, item, h);
      head.Pack(call.inputs.k, keys.get());
      head.Pack(call.inputs.v, values.get());
      ForEachSplit(head.windows, [&](int, Range queries) {
        Attend(call, head, keys.get(), values.get(), queries);
      });
    }
  }
}

template <typename Real>
void Backward(const BackwardCall& call) {
  const Windows windows(call.spec);
  const auto first = AllocateHead<Real>(call.spec);
  const auto second = AllocateHead<Real>(call.spec);
  std::vector<Real> delta(windows.voxels());
  const int64_t entries = call.gradients.bias ? windows.bias_count() : 0;
  for (int64_t h = 0; h < call.spec.heads; ++h) {
    std::vector<double> bias_sums(kMaxSplits * entries);
    for (int64_t item = 0; item < call.spec.batch; ++item) {
      const Head<Real> head(call.spec, call.inputs, item, h);
      head.Pack(call.inputs.k, first.get());
      head.Pack(call.inputs.v, second.get());
      ForEachSplit(windows, [&](int split, Range queries) {
        BackwardDq(call, head, first.get(), second.get(), queries, delta.data(),
                   bias_sums.data() + split * entries);
      });
      head.Pack(call.inputs.q, first.get());
      head.Pack(call.gradients.out, second.get());
      ForEachSplit(windows, [&](int, Range keys) {
        BackwardDkDv(call, head, first.get(), second.get(), keys, delta.data());
      });
    }
    for (int64_t i = 0; i < entries; ++i) {
      double sum = 0;
      for (int split = 0; split < kMaxSplits; ++split) sum += bias_sums[split * entries + i];
      static_cast<Real*>(call.gradients.bias)[h * entries + i] = static_cast<Real>(sum);
    }
  }
}

}  // namespace

void ForwardOnCpu(const ForwardCall& call) {
  call.spec.type == DataType::kFloat64 ? Forward<double>(call) : Forward<float>(call);
}

void BackwardOnCpu(const BackwardCall& call) {
  call.spec.type == DataType::kFloat64 ? Backward<double>(call) : Backward<float>(call);
}

}  // namespace stillvox::kernels::attention
