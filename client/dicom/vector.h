// Points and directions in the patient's frame, in millimetres.
#ifndef STILLVOX_CLIENT_DICOM_VECTOR_H_
#define STILLVOX_CLIENT_DICOM_VECTOR_H_

#include <array>
#include <cmath>

namespace stillvox::client::dicom {

using Vector = std::array<double, 3>;

inline double Dot(const Vector& a, const Vector& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

inline Vector Cross(const Vector& a, const Vector& b) {
  return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

// a + factor * b.
inline Vector AddScaled(const Vector& a, double factor, const Vector& b) {
  return {a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]};
}

inline double Distance(const Vector& a, const Vector& b) {
  const Vector difference = AddScaled(a, -1, b);
  return std::sqrt(Dot(difference, difference));
}

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_VECTOR_H_
