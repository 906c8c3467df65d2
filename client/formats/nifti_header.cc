#include "client/formats/nifti_header.h"

#include <algorithm>
#include <cmath>

#include "client/formats/bytes.h"
#include "client/formats/signature.h"
#include "client/library/errors.h"

namespace stillvox::client {

// Where a field lies and how it is stored, in NIfTI-1 and in NIfTI-2.
struct NiftiHeader::Field {
  std::array<size_t, 2> offset;
  std::array<Scalar, 2> scalar;
};

namespace {

using enum Scalar;
using Field = NiftiHeader::Field;

constexpr Field kHeaderSize{{0, 0}, {kInt32, kInt32}};
constexpr Field kDim{{40, 16}, {kInt16, kInt64}};
constexpr Field kIntentCode{{68, 504}, {kInt16, kInt32}};
constexpr Field kDatatype{{70, 12}, {kInt16, kInt16}};
constexpr Field kBitpix{{72, 14}, {kInt16, kInt16}};
constexpr Field kPixdim{{76, 104}, {kFloat32, kFloat64}};
constexpr Field kVoxOffset{{108, 168}, {kFloat32, kInt64}};
constexpr Field kSclSlope{{112, 176}, {kFloat32, kFloat64}};
constexpr Field kSclInter{{116, 184}, {kFloat32, kFloat64}};
constexpr Field kUnits{{123, 500}, {kUint8, kInt32}};
constexpr Field kCalMax{{124, 192}, {kFloat32, kFloat64}};
constexpr Field kCalMin{{128, 200}, {kFloat32, kFloat64}};
constexpr Field kQformCode{{252, 344}, {kInt16, kInt32}};
constexpr Field kSformCode{{254, 348}, {kInt16, kInt32}};
constexpr Field kQuaternion{{256, 352}, {kFloat32, kFloat64}};
constexpr Field kQoffset{{268, 376}, {kFloat32, kFloat64}};
constexpr Field kSrow{{280, 400}, {kFloat32, kFloat64}};
constexpr std::array<size_t, 2> kMagicOffset = {344, 4};
// db_name and unused_str, which the standard leaves unused.
constexpr std::array<size_t, 2> kSignatureOffset = {14, 525};
constexpr std::array<size_t, 2> kSize = {348, 540};
constexpr size_t kExtensionFlagBytes = 4;
// Beyond this, NIfTI-1's float32 offset could not be exact.
constexpr size_t kMaxExtensionBytes = size_t{128} << 20;

struct Datatype {
  int code;
  Scalar scalar;
  bool complex = false;
};
constexpr Datatype kDatatypes[] = {{2, kUint8},    {4, kInt16},          {8, kInt32},
                                   {16, kFloat32}, {32, kFloat32, true}, {64, kFloat64},
                                   {256, kInt8},   {512, kUint16},       {768, kUint32},
                                   {1024, kInt64}, {1280, kUint64},      {1792, kFloat64, true}};

std::string_view Magic(bool version2, bool pair) {
  if (version2) return {pair ? "ni2\0\r\n\x1a\n" : "n+2\0\r\n\x1a\n", 8};
  return {pair ? "ni1" : "n+1", 4};
}

// Appends `count` bytes of the file, a little at a time in case it does not have them.
absl::StatusOr<bool> Append(InputFile& file, size_t count, std::string& bytes) {
  while (count > 0) {
    const size_t step = std::min(count, size_t{1} << 20);
    bytes.resize(bytes.size() + step);
    ABSL_ASSIGN_OR_RETURN(const size_t got,
                          file.Read(std::as_writable_bytes(std::span(bytes).last(step))));
    if (got < step) return false;
    count -= step;
  }
  return true;
}

}  // namespace

bool NiftiHeader::Recognises(std::string_view prefix) {
  return prefix.size() >= 4 && std::ranges::any_of(kSize, [&](size_t size) {
           return Load<uint32_t>(prefix.data()) == size ||
                  Load<uint32_t>(prefix.data(), true) == size;
         });
}

absl::StatusOr<NiftiHeader> NiftiHeader::Read(std::string prefix, InputFile& file) {
  NiftiHeader header;
  header.big_endian_ = prefix[0] == 0;
  const size_t size = Load<uint32_t>(prefix.data(), header.big_endian_);
  ABSL_ASSIGN_OR_RETURN(const bool whole, Append(file, size - prefix.size(), prefix));
  if (!whole) {
    return absl::DataLossError(absl::StrCat("it is truncated: it ends after ", file.position(),
                                            " bytes, inside its NIfTI header"));
  }
  header.bytes_ = std::move(prefix);
  const bool version2 = header.version2();
  if (header.bytes_.compare(kMagicOffset[version2], 3, Magic(version2, header.is_pair()), 0, 3)) {
    return Invalid(
        "it lacks NIfTI's magic string, so it is damaged or is ANALYZE 7.5, whose orientation is "
        "ambiguous; convert it to NIfTI");
  }
  const double offset = header.Get(kVoxOffset);
  if (!(offset >= 0 && offset < 0x1p53) ||
      (!header.is_pair() && offset > 0 && offset < static_cast<double>(size))) {
    return Invalid("its header is impossible: vox_offset is ", offset);
  }
  if (const double intent = header.Get(kIntentCode); intent >= 3000 && intent < 3100) {
    return Invalid("it is CIFTI, which holds no volume");
  }
  ABSL_RETURN_IF_ERROR(header.ReadExtensions(file));
  return header;
}

// Keeps the extensions that are whole. Whatever follows them is padding.
absl::Status NiftiHeader::ReadExtensions(InputFile& file) {
  const uint64_t end = is_pair() ? UINT64_MAX : voxel_offset();
  const auto append = [&](size_t count, std::string& bytes) -> absl::StatusOr<bool> {
    if (count > end - file.position()) return false;
    if (extensions_.size() + count > kMaxExtensionBytes) {
      return Invalid("its extensions claim ", extensions_.size() + count, " bytes; the limit is ",
                     kMaxExtensionBytes);
    }
    return Append(file, count, bytes);
  };
  std::string flag;
  ABSL_ASSIGN_OR_RETURN(bool more, append(kExtensionFlagBytes, flag));
  while (more && flag[0] != 0) {
    constexpr int32_t kSizeAndCode = 8;
    std::string extension;
    ABSL_ASSIGN_OR_RETURN(more, append(kSizeAndCode, extension));
    const int32_t size = more ? Load<int32_t>(extension.data(), big_endian_) : 0;
    if (size < kSizeAndCode) break;
    ABSL_ASSIGN_OR_RETURN(more, append(size - kSizeAndCode, extension));
    if (more) extensions_ += extension;
  }
  return absl::OkStatus();
}

NiftiHeader NiftiHeader::Blank(const std::vector<uint64_t>& extents) {
  NiftiHeader header;
  header.bytes_.resize(kSize[std::ranges::max(extents) > INT16_MAX]);
  header.Set(kHeaderSize, static_cast<double>(header.bytes_.size()));
  for (size_t i = 0; i < 8; ++i) {
    header.Set(kDim, 1, i);
    header.Set(kPixdim, 1, i);
  }
  return header;
}

bool NiftiHeader::version2() const { return bytes_.size() == kSize[1]; }

bool NiftiHeader::is_pair() const { return bytes_[kMagicOffset[version2()] + 1] == 'i'; }

uint64_t NiftiHeader::voxel_offset() const {
  const auto offset = static_cast<uint64_t>(Get(kVoxOffset));
  return offset > 0 || is_pair() ? offset : bytes_.size() + kExtensionFlagBytes;
}

absl::StatusOr<std::vector<uint64_t>> NiftiHeader::Extents() const {
  const double rank = Get(kDim);
  if (rank < 1 || rank > 7) return Invalid("its header is impossible: it has ", rank, " axes");
  std::vector<uint64_t> extents;
  for (size_t axis = 1; axis <= static_cast<size_t>(rank); ++axis) {
    const double extent = Get(kDim, axis);
    if (extent < 1) return Invalid("its header is impossible: dim[", axis, "] is ", extent);
    extents.push_back(static_cast<uint64_t>(extent));
  }
  return extents;
}

absl::StatusOr<Encoding> NiftiHeader::VoxelEncoding() const {
  const auto code = static_cast<int>(Get(kDatatype));
  if (code == 128 || code == 2304) {
    return Invalid("its voxels are RGB colours; denoise the image that they were made from");
  }
  const auto* type = std::ranges::find(kDatatypes, code, &Datatype::code);
  if (type == std::end(kDatatypes)) {
    return Invalid("its datatype ", code, " is not supported; convert it to float32");
  }
  Encoding encoding{type->scalar, type->complex, big_endian_};
  if (const double slope = Get(kSclSlope); std::isfinite(slope) && slope != 0) {
    encoding.slope = slope;
    encoding.intercept = std::isfinite(Get(kSclInter)) ? Get(kSclInter) : 0;
  }
  return encoding;
}

std::array<double, 3> NiftiHeader::Spacing() const {
  const int unit = static_cast<int>(Get(kUnits)) & 7;
  const double millimetres = unit == 1 ? 1e3 : unit == 3 ? 1e-3 : 1;
  std::array<double, 3> spacing = {};
  for (size_t axis = 0; axis < 3; ++axis) {
    const double size = std::abs(Get(kPixdim, axis + 1)) * millimetres;
    if (std::isfinite(size)) spacing[axis] = size;
  }
  return spacing;
}

std::vector<Affine> NiftiHeader::Affines() const {
  std::vector<Affine> affines;
  if (Get(kSformCode) > 0) {
    Affine& sform = affines.emplace_back();
    for (size_t i = 0; i < 12; ++i) sform[i / 4][i % 4] = Get(kSrow, i);
  }
  if (Get(kQformCode) > 0) {
    const double b = Get(kQuaternion, 0);
    const double c = Get(kQuaternion, 1);
    const double d = Get(kQuaternion, 2);
    // As in nifti1_io.c, so little is the rounding of half a turn.
    const double rest = 1 - b * b - c * c - d * d;
    const double a = rest < 1e-7 ? 0 : std::sqrt(rest);
    const double z = Get(kPixdim) < 0 ? -1 : 1;
    Affine qform = {{{1 - 2 * (c * c + d * d), 2 * (b * c - a * d), 2 * (b * d + a * c) * z},
                     {2 * (b * c + a * d), 1 - 2 * (b * b + d * d), 2 * (c * d - a * b) * z},
                     {2 * (b * d - a * c), 2 * (c * d + a * b), (1 - 2 * (b * b + c * c)) * z}}};
    for (size_t i = 0; i < 3; ++i) {
      const double size = std::abs(Get(kPixdim, i + 1));
      for (auto& row : qform) row[i] *= size > 0 ? size : 1;
      qform[i][3] = Get(kQoffset, i);
    }
    affines.push_back(qform);
  }
  std::erase_if(affines, [](const Affine& affine) {
    double steps = 0;
    double origins = 0;
    for (const auto& [x, y, z, origin] : affine) {
      steps += std::abs(x) + std::abs(y) + std::abs(z);
      origins += origin;
    }
    return !std::isfinite(steps + origins) || steps == 0;
  });
  return affines;
}

double NiftiHeader::FrameSpacing() const { return Get(kPixdim, 4); }

void NiftiHeader::SetGeometry(const Affine& affine, double frame_spacing) {
  constexpr double kScannerCoordinates = 1;
  constexpr double kMillimetres = 2;
  Set(kSformCode, kScannerCoordinates);
  Set(kUnits, kMillimetres);
  for (size_t i = 0; i < 12; ++i) Set(kSrow, affine[i / 4][i % 4], i);
  for (size_t i = 0; i < 3; ++i) {
    Set(kPixdim, std::hypot(affine[0][i], affine[1][i], affine[2][i]), i + 1);
  }
  if (frame_spacing > 0) Set(kPixdim, frame_spacing, 4);
}

void NiftiHeader::ForgetMeaning() {
  for (const Field& field : {kCalMin, kCalMax, kIntentCode}) Set(field, 0);
}

void NiftiHeader::AddComment(std::string_view text) {
  constexpr int32_t kCommentCode = 6;
  std::string extension = absl::StrCat("sizecode", text);
  extension.resize((extension.size() + 16) / 16 * 16);
  Store(static_cast<int32_t>(extension.size()), &extension[0], big_endian_);
  Store(kCommentCode, &extension[4], big_endian_);
  extensions_ += extension;
}

absl::StatusOr<std::string> NiftiHeader::Serialise(const std::vector<uint64_t>& extents,
                                                   const Encoding& encoding, bool pair) const {
  if (extents.size() > 7 || (!version2() && std::ranges::max(extents) > INT16_MAX)) {
    return Invalid("NIfTI cannot hold these ", extents.size(), " axes; write a .cfl file");
  }
  const auto* type = std::ranges::find_if(kDatatypes, [&](const Datatype& known) {
    return known.scalar == encoding.scalar && known.complex == encoding.complex;
  });
  if (type == std::end(kDatatypes)) return Invalid("NIfTI has no complex integers");

  NiftiHeader copy = *this;
  copy.Set(kDim, static_cast<double>(extents.size()));
  for (size_t i = 0; i < extents.size(); ++i)
    copy.Set(kDim, static_cast<double>(extents[i]), i + 1);
  copy.Set(kDatatype, type->code);
  copy.Set(kBitpix, static_cast<double>(8 * encoding.VoxelSize()));
  copy.Set(kSclSlope, encoding.slope);
  copy.Set(kSclInter, encoding.intercept);
  const size_t used = bytes_.size() + kExtensionFlagBytes + extensions_.size();
  const size_t size = pair ? used : (used + 15) / 16 * 16;
  copy.Set(kVoxOffset, pair ? 0 : static_cast<double>(size));

  std::string bytes = std::move(copy.bytes_);
  const std::string_view magic = Magic(version2(), pair);
  bytes.replace(kMagicOffset[version2()], magic.size(), magic);
  bytes.replace(kSignatureOffset[version2()], kBlankSignature.size() + 1,
                std::string(kBlankSignature) + '\0');
  bytes += {static_cast<char>(!extensions_.empty()), 0, 0, 0};
  bytes += extensions_;
  bytes.resize(size);
  return bytes;
}

double NiftiHeader::Get(const Field& field, size_t index) const {
  const Encoding encoding{.scalar = field.scalar[version2()], .big_endian = big_endian_};
  return LoadSample(encoding, &bytes_[field.offset[version2()] + index * encoding.SampleSize()]);
}

void NiftiHeader::Set(const Field& field, double value, size_t index) {
  const Encoding encoding{.scalar = field.scalar[version2()], .big_endian = big_endian_};
  StoreSample(encoding, value, &bytes_[field.offset[version2()] + index * encoding.SampleSize()]);
}

}  // namespace stillvox::client
