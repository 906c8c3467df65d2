// The implementations. Each takes a problem that has been checked and is not empty.
#ifndef STILLVOX_KERNELS_CONVOLUTION_PASSES_H_
#define STILLVOX_KERNELS_CONVOLUTION_PASSES_H_

#include "kernels/convolution/conditioning.h"
#include "kernels/convolution/convolution.h"

namespace stillvox::kernels::convolution {

void ConvolveOnCpu(const ConvolutionProblem& problem);
Status Sm90Conv3d(const ConvolutionProblem& problem, CUstream_st* stream);
// Sm90Conv3d hands on to this if there are four inputs.
Status Sm90Stem(const ConvolutionProblem& problem, CUstream_st* stream);
// Every other kind.
Status Sm90Pointwise(const ConvolutionProblem& problem, CUstream_st* stream);
Status Sm80Conv3d(const ConvolutionProblem& problem, CUstream_st* stream);
// Sm80Conv3d hands on to this if there is one output.
Status Sm80Head(const ConvolutionProblem& problem, CUstream_st* stream);
Status Sm80Pointwise(const ConvolutionProblem& problem, CUstream_st* stream);
Status ConditionOnGpu(const Conditioning& problem, CUstream_st* stream);

}  // namespace stillvox::kernels::convolution

#endif  // STILLVOX_KERNELS_CONVOLUTION_PASSES_H_
