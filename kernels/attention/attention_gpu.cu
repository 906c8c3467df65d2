// Chooses a march, a sweep or the plain kernels, in that order, and finishes the bias gradient.
#include <algorithm>
#include <cstdlib>
#include <limits>

#include "kernels/attention/launchers.cuh"
#include "kernels/attention/march_plan.cuh"
#include "kernels/attention/overlap.cuh"
#include "kernels/common/hopper.h"
#include "kernels/common/launch.cuh"

namespace stillvox::kernels::attention {
namespace {

constexpr char kName[] = "neighbourhood attention";
constexpr int kSumWarps = 32;

// A block takes 32 taps of one head. Each warp sums every 32nd share, and the first adds those up.
template <typename Real>
__global__ void SumSharesKernel(const __grid_constant__ Windows windows, const Real* shares,
                                int64_t count, int64_t heads, Real* gradient) {
  __shared__ double sums[kSumWarps][32];
  const int taps = windows.tap_count();
  const int64_t head = blockIdx.x;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int tap = blockIdx.y * 32 + lane;
  double sum = 0;
  if (tap < taps) {
#pragma unroll 8
    for (int64_t i = warp; i < count; i += kSumWarps)
      sum += shares[(i * heads + head) * taps + tap];
  }
  sums[warp][lane] = sum;
  __syncthreads();
  Real* const of_head = gradient + head * windows.bias_count();
  if (warp == 0 && tap < taps) {
    for (int i = 1; i < kSumWarps; ++i) sum += sums[i][lane];
    of_head[windows.BiasIndex(windows.TapAt(tap))] = sum;
  }
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < windows.bias_count();
       i += gridDim.y * blockDim.x) {
    if (!windows.IsTap(i)) of_head[i] = 0;
  }
  WaitForPreviousKernel();
}

// If `early`, the kernel before the latest has written the shares, and the sum need not wait.
template <typename Real>
void SumShares(const BackwardCall& call, const void* shares, int64_t count, bool early,
               cudaStream_t stream) {
  const Windows windows(call.spec);
  const int64_t heads = call.spec.heads;
  LaunchEarlyIf(early, SumSharesKernel<Real>,
                {dim3(heads, CeilDiv(windows.tap_count(), 32)), 32 * kSumWarps}, stream, windows,
                static_cast<const Real*>(shares), count, heads,
                static_cast<Real*>(call.gradients.bias));
}

// A sweep counts its way through a volume in 16-byte pieces, in 32 bits.
template <typename... Arrays>
bool AreWithinReach(const AttentionSpec& spec, const Arrays&... arrays) {
  const auto reach = [&](const HeadArray<const void*>& array) {
    int64_t elements = 0;
    for (int a = 0; a < 3; ++a) elements += std::abs(array.stride[a]) * spec.extent[a];
    return elements / 8;
  };
  return ((reach(arrays) <= std::numeric_limits<int>::max()) && ...);
}

Card CurrentCard() {
  return {gpu::DeviceAttribute(cudaDevAttrMultiProcessorCount), gpu::SharedBytesLimit()};
}

size_t QueryScalarBytes(const AttentionSpec& spec) {
  const Voxel extent = Windows(spec).extent;
  return spec.batch * spec.heads * extent[0] * extent[1] * ScalarPitch(extent[2]) * 8;
}

}  // namespace

Status ForwardOnGpu(const ForwardCall& call, cudaStream_t stream) {
  if (UseHopper() && MarchForward(call, stream)) return gpu::LaunchStatus(kName);
  const auto plan = PlanSweep(call.spec, Pass::kForward, false, CurrentCard());
  if (plan && AreWithinReach(call.spec, call.inputs.k, call.inputs.v)) {
    SweepForward(call, *plan, stream);
  } else {
    PlainForward(call, stream);
  }
  return gpu::LaunchStatus(kName);
}

size_t BackwardWorkspaceBytesOnGpu(const AttentionSpec& spec) {
  if (spec.bias == AttentionBias::kNone) return QueryScalarBytes(spec);
  const auto plan = PlanSweep(spec, Pass::kQueryGradients, true, CurrentCard());
  const int64_t shares = std::max({plan ? plan->blocks : 0, kPlainBiasShares * spec.heads,
                                   (UseHopper() ? MarchBiasShares(spec) : 0) * spec.heads});
  return QueryScalarBytes(spec) +
         shares * Windows(spec).tap_count() * std::max(SizeOf(spec.type), 4);
}

Status BackwardOnGpu(const BackwardCall& call, void* memory, cudaStream_t stream) {
  const AttentionSpec& spec = call.spec;
  const BackwardWorkspace workspace = {memory, static_cast<char*>(memory) + QueryScalarBytes(spec)};
  const bool want_bias = call.gradients.bias != nullptr;
  const Card card = CurrentCard();
  const auto queries = PlanSweep(spec, Pass::kQueryGradients, want_bias, card);
  const auto keys = PlanSweep(spec, Pass::kKeyGradients, false, card);
  int64_t shares = kPlainBiasShares;
  const bool marched = UseHopper() && MarchQueryGradients(call, workspace, stream) &&
                       MarchKeyGradients(call, workspace, stream);
  if (marched) {
    shares = MarchBiasShares(spec);
  } else if (queries && keys &&
             AreWithinReach(spec, call.inputs.q, call.inputs.k, call.inputs.v,
                            call.gradients.out)) {
    SweepQueryGradients(call, *queries, workspace, stream);
    SweepKeyGradients(call, *keys, workspace, stream);
    shares = queries->blocks / spec.heads;
  } else {
    PlainBackward(call, workspace, stream);
  }
  if (want_bias) {
    const auto sum = spec.type == DataType::kFloat64 ? SumShares<double> : SumShares<float>;
    sum(call, workspace.bias_shares, shares, marched, stream);
  }
  return gpu::LaunchStatus(kName);
}

}  // namespace stillvox::kernels::attention
