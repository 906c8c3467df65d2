// Draws planes through the middle of a volume.
#ifndef STILLVOX_CLIENT_CLI_PANELS_H_
#define STILLVOX_CLIENT_CLI_PANELS_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "client/cli/canvas.h"
#include "client/formats/image.h"

namespace stillvox::client {

// One direction of the picture: right, anterior or superior if the file says which is which.
struct Axis {
  int64_t extent = 1;
  int64_t stride = 1;
  double millimetres = 1;
  bool reversed = false;

  double Length() const { return static_cast<double>(extent) * millimetres; }
  // Of the voxel at `fraction` of the way along.
  int64_t Offset(double fraction) const {
    const int64_t i =
        std::min(static_cast<int64_t>(fraction * static_cast<double>(extent)), extent - 1);
    return (reversed ? extent - 1 - i : i) * stride;
  }
};

std::array<Axis, 3> FindAxes(const Image& image, const std::vector<Affine>& affines);

// Of the finite values; zero if there are none.
double Quantile(std::vector<float> values, double fraction);

// A volume, and the values at the ends of its grey scale.
struct Column {
  const char* title;
  const std::vector<float>& values;
  double black;
  double white;
};

struct Plane {
  size_t across;
  size_t up;
  size_t through;
  const char* name;
  const char* unoriented_name;
};

inline constexpr Plane kPlanes[] = {{0, 1, 2, "axial, R on the right", "x right, y up"},
                                    {0, 2, 1, "coronal, R on the right", "x right, z up"},
                                    {1, 2, 0, "sagittal, A on the right", "y right, z up"}};

void DrawPanel(Canvas& canvas, int left, int top, int width, int height, const Column& column,
               const std::array<Axis, 3>& axes, const Plane& plane);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_CLI_PANELS_H_
