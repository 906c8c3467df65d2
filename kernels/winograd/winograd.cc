#include "kernels/winograd/winograd.h"

#include <omp.h>

#include <algorithm>
#include <memory>

#include "kernels/common/cpu_scalar.h"

namespace stillvox::kernels {
namespace {

// `auto` would drop the alignment, so pointers to it are always spelt out.
using Vector [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
constexpr int64_t kLanes = 8;

const Vector* Vectors(const float* values) { return reinterpret_cast<const Vector*>(values); }
Vector* Vectors(float* values) { return reinterpret_cast<Vector*>(values); }

// A patch of 4x4 outputs comes from 6x6 inputs, as 36 independent GEMMs.
constexpr int64_t kPatch = 4;
constexpr int64_t kSide = 6;
constexpr int64_t kPoints = kSide * kSide;
// The tile of a GEMM that stays in registers: patches by output channels.
constexpr int64_t kRows = 6;
constexpr int64_t kColumns = 2 * kLanes;
// One thread's work tile: these patches of a plane, through these planes.
constexpr int64_t kPatches = 4 * kRows;
constexpr int64_t kPlanes = 32;

// The polynomials are taken at 0, ±a, ±b and infinity. These round less than the usual 1 and 2.
constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kAA = kA * kA;
constexpr float kBB = kB * kB;

// What a tap of the kernel adds to a point, along one axis.
double TapShare(int64_t point, int64_t tap) {
  if (point == kSide - 1) return tap == 2 ? 1 : 0;
  constexpr double kPlaces[] = {0, kA, -kA, kB, -kB};
  const double place = kPlaces[point];
  double share = tap == 0 ? 1 : tap == 1 ? place : place * place;
  for (int64_t other = 0; other < kSide - 1; ++other) {
    if (other != point) share /= place - kPlaces[other];
  }
  return share;
}

// From six inputs to six points.
void Spread(const Vector* d, int64_t from_step, Vector* to, int64_t step) {
  const Vector d1 = d[from_step], d2 = d[2 * from_step], d3 = d[3 * from_step];
  const Vector d4 = d[4 * from_step];
  const Vector even_a = d4 - kBB * d2, odd_a = d3 - kBB * d1;
  const Vector even_b = d4 - kAA * d2, odd_b = d3 - kAA * d1;
  to[0] = kAA * kBB * d[0] - (kAA + kBB) * d2 + d4;
  to[step] = even_a + kA * odd_a;
  to[2 * step] = even_a - kA * odd_a;
  to[3 * step] = even_b + kB * odd_b;
  to[4 * step] = even_b - kB * odd_b;
  to[5 * step] = kAA * kBB * d1 - (kAA + kBB) * d3 + d[5 * from_step];
}

// From six points to four outputs.
void Gather(const Vector* m, int64_t from_step, Vector* to, int64_t step) {
  const Vector even_a = m[from_step] + m[2 * from_step], odd_a = m[from_step] - m[2 * from_step];
  const Vector even_b = m[3 * from_step] + m[4 * from_step];
  const Vector odd_b = m[3 * from_step] - m[4 * from_step];
  to[0] = m[0] + even_a + even_b;
  to[step] = kA * odd_a + kB * odd_b;
  to[2 * step] = kAA * even_a + kBB * even_b;
  to[3 * step] = kAA * kA * odd_a + kBB * kB * odd_b + m[5 * from_step];
}

// Transformed planes are (point, patch, channel). The gap keeps points out of one cache set.
int64_t PointFloats(int64_t channels) { return kPatches * channels + 2 * kLanes; }
int64_t PlaneFloats(int64_t channels) { return kPoints * PointFloats(channels); }

struct Piece {
  const float* x;
  float* y;
  // (point, out / kColumns, z tap, in, kColumns)
  const float* weight;
  int64_t in, out, depth, height, width;
  int64_t first_plane, first_patch;
  // A multiple of kRows; those past the plane's end lie outside the volume.
  int64_t patches;
  // Three transformed input planes in a ring, then one of GEMM results.
  float* scratch;

  float* inputs(int64_t z) const { return scratch + (z + 1) % 3 * PlaneFloats(in); }
  float* products() const { return scratch + 3 * PlaneFloats(in); }

  // The voxel at a place in a patch, or -1 outside the volume.
  void Locate(int64_t z, int64_t patch, int64_t (&voxels)[kSide][kSide]) const {
    const int64_t across = CeilDiv(width, kPatch);
    const int64_t top = (first_patch + patch) / across * kPatch - 1;
    const int64_t left = (first_patch + patch) % across * kPatch - 1;
    for (int64_t i = 0; i < kSide; ++i) {
      const bool has_row = z >= 0 && z < depth && top + i >= 0 && top + i < height;
      for (int64_t j = 0; j < kSide; ++j) {
        const bool inside = has_row && left + j >= 0 && left + j < width;
        voxels[i][j] = inside ? (z * height + top + i) * width + left + j : -1;
      }
    }
  }

  void TransformInputs(int64_t z) const {
    const int64_t step = PointFloats(in) / kLanes;
    for (int64_t patch = 0; patch < patches; ++patch) {
      int64_t voxels[kSide][kSide];
      Locate(z, patch, voxels);
      for (int64_t c = 0; c < in; c += kLanes) {
        Vector half[kPoints];
        for (int64_t i = 0; i < kSide; ++i) {
          Vector row[kSide];
          for (int64_t j = 0; j < kSide; ++j) {
            const int64_t voxel = voxels[i][j];
            row[j] = voxel < 0 ? Vector{} : *Vectors(x + voxel * in + c);
          }
          Spread(row, 1, half + i * kSide, 1);
        }
        Vector* to = Vectors(inputs(z) + patch * in + c);
        for (int64_t j = 0; j < kSide; ++j) Spread(half + j, kSide, to + j * step, kSide * step);
      }
    }
  }

  void MultiplyBlock(int64_t z, int64_t point, int64_t patch, int64_t column) const {
    const Vector* taps = Vectors(weight + (point * out + column) * 3 * in);
    Vector sums[kRows][2] = {};
    for (int64_t plane = z - 1; plane <= z + 1; ++plane) {
      const float* values = inputs(plane) + point * PointFloats(in) + patch * in;
      for (int64_t c = 0; c < in; ++c, taps += 2) {
#pragma GCC unroll 6
        for (int64_t i = 0; i < kRows; ++i) {
          sums[i][0] += values[i * in + c] * taps[0];
          sums[i][1] += values[i * in + c] * taps[1];
        }
      }
    }
#pragma GCC unroll 6
    for (int64_t i = 0; i < kRows; ++i) {
      float* to = products() + point * PointFloats(out) + (patch + i) * out + column;
      Vectors(to)[0] = sums[i][0];
      Vectors(to)[1] = sums[i][1];
    }
  }

  void TransformProducts(int64_t z) const {
    const int64_t step = PointFloats(out) / kLanes;
    for (int64_t patch = 0; patch < patches; ++patch) {
      int64_t voxels[kSide][kSide];
      Locate(z, patch, voxels);
      for (int64_t c = 0; c < out; c += kLanes) {
        const Vector* from = Vectors(products() + patch * out + c);
        Vector half[kPatch * kSide];
        for (int64_t j = 0; j < kSide; ++j) Gather(from + j * step, kSide * step, half + j, kSide);
        for (int64_t i = 0; i < kPatch; ++i) {
          Vector row[kPatch];
          Gather(half + i * kSide, 1, row, 1);
          for (int64_t j = 0; j < kPatch; ++j) {
            const int64_t voxel = voxels[i + 1][j + 1];
            if (voxel >= 0) *Vectors(y + voxel * out + c) = row[j];
          }
        }
      }
    }
  }
};

STILLVOX_CPU_CLONES void Compute(const Piece piece) {
  piece.TransformInputs(piece.first_plane - 1);
  piece.TransformInputs(piece.first_plane);
  for (int64_t z = piece.first_plane; z < std::min(piece.first_plane + kPlanes, piece.depth); ++z) {
    piece.TransformInputs(z + 1);
    for (int64_t point = 0; point < kPoints; ++point) {
      for (int64_t column = 0; column < piece.out; column += kColumns) {
        for (int64_t patch = 0; patch < piece.patches; patch += kRows) {
          piece.MultiplyBlock(z, point, patch, column);
        }
      }
    }
    piece.TransformProducts(z);
  }
}

}  // namespace

bool WinogradConvolution::Suits(int64_t in, int64_t out) {
  return in % kColumns == 0 && out % kColumns == 0 && in * out <= int64_t{128} * 128;
}

WinogradConvolution::WinogradConvolution(const float* weight, int64_t in, int64_t out)
    : in_(in), out_(out), weight_(kPoints * 3 * in * out) {
  float* to = weight_.data();
  for (int64_t point = 0; point < kPoints; ++point) {
    double shares[9];
    for (int64_t tap = 0; tap < 9; ++tap) {
      shares[tap] = TapShare(point / kSide, tap / 3) * TapShare(point % kSide, tap % 3);
    }
    for (int64_t column = 0; column < out; column += kColumns) {
      for (int64_t row = 0; row < 3 * in; ++row) {
        for (int64_t o = column; o < column + kColumns; ++o) {
          const float* taps = weight + (3 * o + row / in) * 9 * in + row % in;
          double sum = 0;
          for (int64_t tap = 0; tap < 9; ++tap) sum += shares[tap] * taps[tap * in];
          *to++ = static_cast<float>(sum);
        }
      }
    }
  }
}

void WinogradConvolution::Run(const float* x, int64_t depth, int64_t height, int64_t width,
                              float* y) const {
  const int64_t patches = CeilDiv(CeilDiv(height, kPatch) * CeilDiv(width, kPatch), kRows) * kRows;
  const int64_t across = CeilDiv(patches, kPatches);
  const int64_t pieces = across * CeilDiv(depth, kPlanes);
  const int threads = static_cast<int>(std::clamp<int64_t>(pieces, 1, omp_get_max_threads()));
  const int64_t floats = 3 * PlaneFloats(in_) + PlaneFloats(out_);
  const auto scratch = std::make_unique_for_overwrite<float[]>(threads * floats);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t index = 0; index < pieces; ++index) {
    const int64_t first_patch = index % across * kPatches;
    Compute({x, y, weight_.data(), in_, out_, depth, height, width, index / across * kPlanes,
             first_patch, std::min(kPatches, patches - first_patch),
             scratch.get() + omp_get_thread_num() * floats});
  }
}

}  // namespace stillvox::kernels
