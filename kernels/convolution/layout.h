// Where each weight lies once it is packed.
//
// A packed weight is a row of operands for warpgroup products, each 16 values deep. Rows and depths
// are shuffled so that the values which one thread holds are neighbouring channels, and go to and
// from memory in one access.
#ifndef STILLVOX_KERNELS_CONVOLUTION_LAYOUT_H_
#define STILLVOX_KERNELS_CONVOLUTION_LAYOUT_H_

#include <cstdint>

#include "kernels/convolution/convolution.h"

namespace stillvox::kernels::convolution {

// A patch is 8x8 voxels of one plane: the 64 rows of a product.
constexpr int kPatch = 8;
constexpr int kDepth = 16;
// The outputs of one product, for all kinds but kCube.
constexpr int kPointOutputs = 64;

// The output channels that one block computes of a kCube: as many as have room for their weights.
constexpr int SliceOf(const ConvolutionShape& shape) {
  return shape.out == 1 ? 8 : shape.in == 128 ? 16 : 32;
}

// The products that one slice of a kCube takes for a plane. With four channels, the three x taps
// fit in the depth of one.
constexpr int OperandsOf(int in) { return in == 4 ? 3 : 9 * in / kDepth; }

// Of the weight before it is packed.
constexpr int RowsOf(const ConvolutionShape& shape) {
  return shape.out * (shape.kind == ConvolutionKind::kUp ? 8 : 1);
}

constexpr int ColumnsOf(const ConvolutionShape& shape) {
  if (shape.kind == ConvolutionKind::kCube) return 27 * shape.in;
  return shape.in * (shape.kind == ConvolutionKind::kDown ? 8 : 1);
}

constexpr int PackedCount(const ConvolutionShape& shape) {
  if (shape.kind != ConvolutionKind::kCube) return RowsOf(shape) * ColumnsOf(shape);
  const int slice = SliceOf(shape);
  return CeilDiv(shape.out, slice) * slice * 3 * OperandsOf(shape.in) * kDepth;
}

// The column of a product that gives lane q of a quad the q-th quarter of `width` channels.
constexpr int ColumnOfChannel(int channel, int width) {
  const int place = channel % (width / 4);
  return place / 2 * 8 + channel / (width / 4) * 2 + place % 2;
}

constexpr int IndexInOperands(int operand, int columns, int column, int depth) {
  return ((operand * 2 + depth / 8) * columns + column) * 8 + depth % 8;
}

constexpr int PackedIndex(const ConvolutionShape& shape, int row, int column) {
  if (shape.kind == ConvolutionKind::kCube) {
    // The three z taps lie side by side, the one for the earliest output plane first.
    const int slice = SliceOf(shape);
    const int place = column % (9 * shape.in);
    const int depths = 9 * shape.in / OperandsOf(shape.in);
    return IndexInOperands(
        row / slice * OperandsOf(shape.in) + place / depths, 3 * slice,
        (2 - column / (9 * shape.in)) * slice + ColumnOfChannel(row % slice, slice),
        place % depths);
  }
  // Of each 32 inputs a lane loads eight, which are its share of two products.
  const int operand =
      row / kPointOutputs * (ColumnsOf(shape) / kDepth) + column / 32 * 2 + column / 4 % 2;
  const int depth = column / 2 % 2 * 8 + column % 32 / 8 * 2 + column % 2;
  return IndexInOperands(operand, kPointOutputs,
                         row % kPointOutputs / 32 * 32 + ColumnOfChannel(row % 32, 32), depth);
}

}  // namespace stillvox::kernels::convolution

#endif  // STILLVOX_KERNELS_CONVOLUTION_LAYOUT_H_
