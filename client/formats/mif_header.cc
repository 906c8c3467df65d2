#include "client/formats/mif_header.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/formats/signature.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

using enum Scalar;

constexpr size_t kMaxHeaderBytes = size_t{4} << 20;
constexpr size_t kMaxAxes = 16;
constexpr std::string_view kSignatureKey = "denoised_by";

struct Datatype {
  std::string_view name;
  Scalar scalar;
  bool complex = false;
};
constexpr Datatype kDatatypes[] = {{"UInt8", kUint8},
                                   {"Int8", kInt8},
                                   {"UInt16", kUint16},
                                   {"Int16", kInt16},
                                   {"UInt32", kUint32},
                                   {"Int32", kInt32},
                                   {"UInt64", kUint64},
                                   {"Int64", kInt64},
                                   {"Float32", kFloat32},
                                   {"Float64", kFloat64},
                                   {"CFloat32", kFloat32, true},
                                   {"CFloat64", kFloat64, true}};

absl::Status Impossible(std::string_view key, std::string_view value) {
  if (value.empty()) return Invalid("its MRtrix header has no '", key, "'");
  return Invalid("its MRtrix header is impossible: '", key, "' is '",
                 absl::CHexEscape(value.substr(0, 80)), "'");
}

absl::StatusOr<std::string> ReadLine(InputFile& file) {
  std::string line;
  while (file.position() < kMaxHeaderBytes) {
    char letter = 0;
    ABSL_ASSIGN_OR_RETURN(const size_t got,
                          file.Read(std::as_writable_bytes(std::span(&letter, 1))));
    if (got == 0) return absl::DataLossError("it is truncated: its MRtrix header has no END");
    if (letter == '\n') return std::string(absl::StripAsciiWhitespace(line));
    line += letter;
  }
  return Invalid("its MRtrix header has no END within ", kMaxHeaderBytes >> 20, " MiB");
}

// "Key: value # comment". The key is in lower case, and a line without a colon is all key.
std::pair<std::string, std::string_view> SplitLine(std::string_view line) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(line.substr(0, line.find('#')), absl::MaxSplits(':', 1));
  return {absl::AsciiStrToLower(absl::StripAsciiWhitespace(parts.first)),
          absl::StripAsciiWhitespace(parts.second)};
}

bool IsScheme(std::string_view line) {
  const std::string key = SplitLine(line).first;
  return key == "dw_scheme" || key == "pe_scheme";
}

// Empty unless all are numbers. NaN is one.
std::vector<double> ParseList(std::string_view text) {
  std::vector<double> numbers;
  for (const std::string_view word : absl::StrSplit(text, ',')) {
    if (!absl::SimpleAtod(word, &numbers.emplace_back())) return {};
  }
  return numbers;
}

// With the fewest digits that give the same numbers back.
std::string FormatList(std::span<const double> numbers) {
  return absl::StrJoin(numbers, ",", [](std::string* text, double number) {
    std::array<char, 32> digits;
    text->append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  });
}

absl::StatusOr<std::optional<Affine>> ParseTransform(const std::vector<std::string>& rows) {
  if (rows.empty()) return std::nullopt;
  if (rows.size() < 3) return Invalid("its MRtrix header's 'transform' has under three rows");
  Affine transform = {};
  bool finite = true;
  for (size_t row = 0; row < 3; ++row) {
    const std::vector<double> numbers = ParseList(rows[row]);
    if (numbers.size() != 4) return Impossible("transform", rows[row]);
    std::ranges::copy(numbers, transform[row].begin());
    finite &= std::ranges::all_of(numbers, [](double number) { return std::isfinite(number); });
  }
  return finite ? std::optional(transform) : std::nullopt;
}

double OrZero(double spacing) { return std::isfinite(spacing) ? spacing : 0; }

}  // namespace

absl::StatusOr<MifHeader> MifHeader::Read(InputFile& file) {
  MifHeader header;
  std::map<std::string, std::string> fields = {{"dim", ""},      {"vox", ""},     {"layout", ""},
                                               {"datatype", ""}, {"scaling", ""}, {"file", ""}};
  std::vector<std::string> transform;
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const std::string line, ReadLine(file));
    const auto [key, value] = SplitLine(line);
    if (key == "end" && value.empty()) break;
    if (key.empty() || value.empty() || key == kSignatureKey) continue;
    if (fields.contains(key)) {
      fields[key] = value;
    } else if (key == "transform") {
      transform.emplace_back(value);
    } else {
      header.other_lines_.push_back(line);
    }
  }
  ABSL_RETURN_IF_ERROR(header.ParseAxes(fields["dim"], fields["vox"], fields["layout"]));
  ABSL_RETURN_IF_ERROR(header.ParseEncoding(fields["datatype"], fields["scaling"]));
  ABSL_ASSIGN_OR_RETURN(header.transform_, ParseTransform(transform));

  const std::vector<std::string_view> place =
      absl::StrSplit(fields["file"], absl::ByAnyChar(" \t"), absl::SkipEmpty());
  if (!place.empty() && place[0] != ".") {
    return Invalid("its voxels are in another file, as a .mih's are; mrconvert makes a .mif of it");
  }
  if (place.size() != 2 || !absl::SimpleAtoi(place[1], &header.voxel_offset_) ||
      header.voxel_offset_ < file.position()) {
    return Impossible("file", fields["file"]);
  }
  return header;
}

absl::Status MifHeader::ParseAxes(std::string_view dim, std::string_view vox,
                                  std::string_view layout) {
  for (const std::string_view word : absl::StrSplit(dim, ',')) {
    uint64_t& extent = axes_.emplace_back().extent;
    if (!absl::SimpleAtoi(word, &extent) || extent == 0 || axes_.size() > kMaxAxes) {
      return Impossible("dim", dim);
    }
  }
  std::vector<double> spacing = ParseList(vox);
  if (spacing.size() < std::min<size_t>(axes_.size(), 3) ||
      std::ranges::any_of(spacing, [](double size) { return size < 0; })) {
    return Impossible("vox", vox);
  }
  spacing.resize(axes_.size(), NAN);
  const std::vector<std::string_view> ranks = absl::StrSplit(layout, ',');
  if (ranks.size() != axes_.size()) return Impossible("layout", layout);
  std::vector<bool> taken(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    Axis& axis = axes_[i];
    axis.spacing = spacing[i];
    std::string_view rank = absl::StripAsciiWhitespace(ranks[i]);
    axis.reversed = absl::ConsumePrefix(&rank, "-");
    if (!absl::SimpleAtoi(rank, &axis.rank) || axis.rank >= taken.size() || taken[axis.rank]) {
      return Impossible("layout", layout);
    }
    taken[axis.rank] = true;
  }
  while (axes_.size() < 3) axes_.push_back({.rank = axes_.size()});
  return absl::OkStatus();
}

absl::Status MifHeader::ParseEncoding(std::string_view datatype, std::string_view scaling) {
  const std::string lower = absl::AsciiStrToLower(datatype);
  has_bits_ = lower == "bit";
  std::string_view name = has_bits_ ? std::string_view("uint8") : lower;
  const bool big_endian = absl::ConsumeSuffix(&name, "be");
  absl::ConsumeSuffix(&name, "le");
  const auto* type = std::ranges::find(
      kDatatypes, name, [](const Datatype& known) { return absl::AsciiStrToLower(known.name); });
  if (type == std::end(kDatatypes)) return Impossible("datatype", datatype);
  encoding_ = {type->scalar, type->complex, big_endian};
  // MRtrix scales only integers.
  if (scaling.empty() || std::isinf(RangeOf(type->scalar).second)) return absl::OkStatus();

  const std::vector<double> numbers = ParseList(scaling);
  if (numbers.size() != 2) return Impossible("scaling", scaling);
  if (std::isfinite(numbers[0]) && std::isfinite(numbers[1]) && numbers[1] != 0) {
    encoding_.intercept = numbers[0];
    encoding_.slope = numbers[1];
  }
  return absl::OkStatus();
}

MifHeader MifHeader::Create(const std::optional<Affine>& affine,
                            const std::array<double, 3>& spacing, double frame_spacing) {
  MifHeader header;
  header.transform_ = affine;
  for (size_t i = 0; i < 3; ++i) {
    const double given =
        affine ? std::hypot((*affine)[0][i], (*affine)[1][i], (*affine)[2][i]) : spacing[i];
    const double size = given > 0 ? given : 1;
    header.axes_.push_back({.spacing = size, .rank = i});
    if (!header.transform_) continue;
    for (auto& row : *header.transform_) row[i] /= size;
  }
  header.axes_.push_back({.spacing = frame_spacing > 0 ? frame_spacing : NAN, .rank = 3});
  return header;
}

std::vector<size_t> MifHeader::MemoryOrder() const {
  std::vector<size_t> order(axes_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(std::span(order).first(3), {}, [&](size_t i) { return axes_[i].rank; });
  return order;
}

std::vector<uint64_t> MifHeader::Extents() const {
  std::vector<uint64_t> extents;
  for (const size_t i : MemoryOrder()) extents.push_back(axes_[i].extent);
  return extents;
}

std::vector<StridedAxis> MifHeader::Strides() const {
  std::vector<StridedAxis> strides;
  int64_t in_memory = 1;
  for (const size_t i : MemoryOrder()) {
    int64_t in_file = i >= 3 && axes_[i].reversed ? -1 : 1;
    for (const Axis& other : axes_) {
      if (other.rank < axes_[i].rank) in_file *= static_cast<int64_t>(other.extent);
    }
    strides.push_back({static_cast<int64_t>(axes_[i].extent), in_file, in_memory});
    in_memory *= strides.back().extent;
  }
  return strides;
}

std::array<double, 3> MifHeader::Spacing() const {
  const std::vector<size_t> order = MemoryOrder();
  std::array<double, 3> spacing = {};
  for (size_t i = 0; i < 3; ++i) spacing[i] = OrZero(axes_[order[i]].spacing);
  return spacing;
}

double MifHeader::FrameSpacing() const { return axes_.size() > 3 ? OrZero(axes_[3].spacing) : 0; }

Affine MifHeader::VoxelToWorld() const {
  const Affine transform = transform_.value_or(Affine{{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}});
  const std::vector<size_t> order = MemoryOrder();
  Affine affine = transform;
  for (size_t column = 0; column < 3; ++column) {
    const Axis& axis = axes_[order[column]];
    const double size = OrZero(axis.spacing) > 0 ? axis.spacing : 1;
    // Without a transform, MRtrix puts the image's centre at the origin.
    const double first =
        static_cast<double>(axis.extent - 1) * ((axis.reversed ? 1 : 0) - (transform_ ? 0 : 0.5));
    for (size_t row = 0; row < 3; ++row) {
      const double step = transform[row][order[column]] * size;
      affine[row][column] = axis.reversed ? -step : step;
      affine[row][3] += first * step;
    }
  }
  return affine;
}

bool MifHeader::StoresSpaceInOrder() const {
  return std::ranges::is_sorted(MemoryOrder()) &&
         std::ranges::none_of(std::span(axes_).first(3), &Axis::reversed);
}

bool MifHeader::HasSchemes() const { return std::ranges::any_of(other_lines_, IsScheme); }

void MifHeader::Reshape(std::vector<uint64_t> extents) {
  extents.resize(std::max<size_t>(extents.size(), 3), 1);
  if (extents == Extents()) return;
  std::vector<size_t> order = MemoryOrder();
  order.resize(extents.size());
  std::iota(order.begin() + 3, order.end(), 3);
  axes_.resize(extents.size());
  for (size_t i = 0; i < extents.size(); ++i) {
    Axis& axis = axes_[order[i]];
    axis = {extents[i], axis.spacing, i, axis.reversed && i < 3};
  }
  std::erase_if(other_lines_, IsScheme);
}

void MifHeader::AddLine(std::string_view key, std::string_view value) {
  other_lines_.push_back(absl::StrCat(key, ": ", value));
}

std::string MifHeader::Serialise(const Encoding& encoding) const {
  std::vector<uint64_t> extents;
  std::vector<double> spacing;
  std::vector<std::string> layout;
  for (const Axis& axis : axes_) {
    extents.push_back(axis.extent);
    spacing.push_back(axis.spacing);
    layout.push_back(absl::StrCat(axis.reversed ? "-" : "+", axis.rank));
  }
  const auto* type = std::ranges::find_if(kDatatypes, [&](const Datatype& known) {
    return known.scalar == encoding.scalar && known.complex == encoding.complex;
  });
  const char* byte_order = encoding.SampleSize() == 1 ? "" : encoding.big_endian ? "BE" : "LE";
  // MRtrix takes the signature's hash for a comment, and so does not hand it on.
  std::string text = absl::StrCat(kMagic, "\n", kSignatureKey, ": ", kBlankSignature, "\n");
  const auto add = [&](std::string_view key, std::string_view value) {
    absl::StrAppend(&text, key, ": ", value, "\n");
  };
  add("dim", absl::StrJoin(extents, ","));
  add("vox", FormatList(spacing));
  add("layout", absl::StrJoin(layout, ","));
  add("datatype", absl::StrCat(type->name, byte_order));
  for (size_t row = 0; transform_ && row < 3; ++row)
    add("transform", FormatList((*transform_)[row]));
  if (encoding.Scaled()) add("scaling", FormatList(std::array{encoding.intercept, encoding.slope}));
  for (const std::string& line : other_lines_) absl::StrAppend(&text, line, "\n");
  // Room for the last two lines, up to a multiple of the largest voxel.
  const size_t offset = (text.size() + 48) / 16 * 16;
  absl::StrAppend(&text, "file: . ", offset, "\nEND\n");
  text.resize(offset);
  return text;
}

}  // namespace stillvox::client
