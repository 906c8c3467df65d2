#include "kernels/winograd/winograd.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

namespace stillvox::kernels {
namespace {

struct Shape {
  int64_t in, out, depth, height, width;
};

std::vector<float> Random(int64_t count) {
  std::mt19937 generator(count);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(generator); });
  return values;
}

double Direct(const Shape& s, const float* image, const float* taps, int64_t voxel) {
  double sum = 0;
  for (int64_t tap = 0; tap < 27; ++tap) {
    const int64_t z = voxel / s.width / s.height + tap / 9 - 1;
    const int64_t y = voxel / s.width % s.height + tap / 3 % 3 - 1;
    const int64_t x = voxel % s.width + tap % 3 - 1;
    if (std::min({z, y, x}) < 0 || z >= s.depth || y >= s.height || x >= s.width) continue;
    const float* values = image + ((z * s.height + y) * s.width + x) * s.in;
    for (int64_t c = 0; c < s.in; ++c) sum += double{values[c]} * taps[tap * s.in + c];
  }
  return sum;
}

TEST(WinogradTest, MatchesTheDefinitionAcrossPatchesAndPieces) {
  for (const Shape s : {Shape{16, 16, 1, 1, 1}, Shape{16, 32, 35, 5, 3}, Shape{32, 16, 2, 19, 26},
                        Shape{128, 128, 3, 4, 8}}) {
    ASSERT_TRUE(WinogradConvolution::Suits(s.in, s.out));
    const int64_t voxels = s.depth * s.height * s.width;
    const std::vector<float> image = Random(voxels * s.in);
    const std::vector<float> weight = Random(s.out * 27 * s.in);
    std::vector<float> result(voxels * s.out, NAN);
    WinogradConvolution(weight.data(), s.in, s.out)
        .Run(image.data(), s.depth, s.height, s.width, result.data());
    const double typical = std::sqrt(27.0 * s.in);
    for (int64_t i = 0; i < voxels * s.out; ++i) {
      const double expected = Direct(s, image.data(), &weight[i % s.out * 27 * s.in], i / s.out);
      ASSERT_NEAR(result[i], expected, 2e-5 * typical) << s.in << " channels, element " << i;
    }
  }
}

}  // namespace
}  // namespace stillvox::kernels
