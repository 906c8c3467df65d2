#include "server/models/manifest.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace stillvox {
namespace {

constexpr int64_t kFormatVersion = 1;
constexpr int64_t kMaxChannels = 1024;
constexpr int64_t kMaxTileSide = 1024;

// A JSON value and the path that leads to it. A failed check throws, as the parser does.
class Field {
 public:
  Field(const nlohmann::json& value, std::string path) : value_(value), path_(std::move(path)) {}

  void Require(bool holds, std::string_view what) const {
    if (holds) return;
    const std::string shown = value_.is_primitive() ? value_.dump().substr(0, 80)
                                                    : absl::StrCat("an ", value_.type_name());
    throw std::invalid_argument(
        absl::StrCat(path_.empty() ? "the text" : path_, " is ", shown, "; it must be ", what));
  }

  Field operator[](const char* key) const {
    Require(value_.is_object(), "an object");
    std::string path = absl::StrCat(path_, path_.empty() ? "" : ".", key);
    if (!value_.contains(key)) throw std::invalid_argument(path + " is missing");
    return {value_[key], std::move(path)};
  }

  bool Has(const char* key) const { return value_.contains(key); }

  std::vector<Field> List(size_t most) const {
    Require(value_.is_array() && !value_.empty() && value_.size() <= most,
            absl::StrCat("a list of 1 to ", most));
    std::vector<Field> fields;
    fields.reserve(value_.size());
    for (const auto& entry : value_) {
      fields.emplace_back(entry, absl::StrCat(path_, "[", fields.size(), "]"));
    }
    return fields;
  }

  std::vector<Field> Tuple(size_t size) const {
    Require(value_.is_array() && value_.size() == size, absl::StrCat("a list of ", size));
    return List(size);
  }

  bool Boolean() const {
    Require(value_.is_boolean(), "true or false");
    return value_.get<bool>();
  }

  double Number() const {
    Require(value_.is_number() && std::abs(value_.get<double>()) <= 1e30, "a number within 1e30");
    return value_.get<double>();
  }

  // The word's place in `words`.
  template <typename Result>
  Result Choice(std::initializer_list<std::string_view> words) const {
    const auto* word = std::ranges::find(words, value_.is_string() ? Text(1000) : "");
    Require(word != words.end(), absl::StrCat("one of ", absl::StrJoin(words, ", ")));
    return static_cast<Result>(word - words.begin());
  }

  int64_t Integer(int64_t least, int64_t most) const {
    Require(value_.is_number_unsigned() && std::cmp_less_equal(value_.get<uint64_t>(), most) &&
                value_.get<int64_t>() >= least,
            absl::StrCat("an integer from ", least, " to ", most));
    return value_.get<int64_t>();
  }

  int64_t OddInteger(int64_t most) const {
    const int64_t value = Integer(1, most);
    Require(value % 2 == 1, "odd");
    return value;
  }

  std::string Text(size_t most) const {
    Require(value_.is_string() && value_.get<std::string>().size() <= most,
            absl::StrCat("a string of at most ", most, " bytes"));
    return value_.get<std::string>();
  }

 private:
  const nlohmann::json& value_;
  std::string path_;
};

// Names become metric labels and log fields.
std::string ReadName(const Field& field) {
  std::string name = field.Text(64);
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  field.Require(!name.empty() && std::ranges::all_of(name, is_plain),
                "letters, digits, '-', '_' and '.'");
  return name;
}

void RequireKernelHeadSize(const Field& heads, int64_t channels, int64_t count) {
  const uint64_t size = channels / count;
  heads.Require(channels % count == 0 && std::has_single_bit(size) && size >= 8 && size <= 128,
                "such that a head has 8, 16, 32, 64 or 128 channels");
}

UNetSpec ReadUNet(const Field& field) {
  UNetSpec spec = {.groups = field["groups"].Integer(1, 256),
                   .embedding = field["embedding"].Integer(1, 4096),
                   .window = field["window"].OddInteger(9)};
  for (const Field& entry : field["levels"].List(6)) {
    const UNetLevel level = {.channels = entry["channels"].Integer(1, 4096),
                             .blocks = entry["blocks"].Integer(1, 16),
                             .heads = entry["heads"].Integer(0, 512)};
    entry["channels"].Require(level.channels % spec.groups == 0, "a multiple of the groups");
    if (level.heads > 0) RequireKernelHeadSize(entry["heads"], level.channels, level.heads);
    spec.levels.push_back(level);
  }
  return spec;
}

TileRule ReadTiling(const Field& field, int64_t multiple) {
  return {.multiple = multiple,
          .overlap = field["overlap"].Integer(0, 64),
          .max_voxels = field["max_voxels"].Integer(1, INT32_MAX)};
}

void ReadResidualModel(const Field& root, Manifest& manifest) {
  manifest.unet = ReadUNet(root["unet"]);
  const Field estimator = root["sigma_estimator"];
  manifest.sigma_estimator = {.filters = estimator["filters"].Integer(1, 256),
                              .channels = estimator["channels"].Integer(1, 256),
                              .smoothing = estimator["smoothing"].OddInteger(63)};
  const int64_t coarsest = int64_t{1} << (manifest.unet.levels.size() - 1);
  manifest.info.tiling = ReadTiling(root["tiling"], std::max(coarsest, SigmaEstimatorSpec::kCell));
  manifest.info.tiling.column = 8 * coarsest;
}

DiffusionLevel ReadDiffusionLevel(const Field& field, int64_t channels, int64_t blocks) {
  DiffusionLevel level = {channels, blocks, field["heads"].Integer(0, channels)};
  if (level.heads == 0) return level;
  field["heads"].Require(channels % level.heads == 0, "a divisor of the channels");
  if (field.Has("window")) {
    level.window = field["window"].OddInteger(9);
    RequireKernelHeadSize(field["heads"], channels, level.heads);
  }
  return level;
}

DiffusionUNetSpec ReadDiffusionUNet(const Field& field) {
  DiffusionUNetSpec spec = {
      .groups = field["groups"].Integer(1, 4096),
      .epsilon = field["epsilon"].Number(),
      .embedding = field["embedding"].Integer(1, 16384),
      .scale_shift = field["conditioning"].Choice<bool>({"add", "scale_shift"}),
      .resampling_blocks = field["resampling"].Choice<bool>({"convolution", "block"}),
      .float32 = field.Has("precision") && field["precision"].Choice<bool>({"float16", "float32"})};
  field["epsilon"].Require(spec.epsilon > 0, "positive");
  for (const Field& entry : field["levels"].List(8)) {
    const int64_t channels = entry["channels"].Integer(2, 4096);
    entry["channels"].Require(channels % spec.groups == 0, "a multiple of the groups");
    spec.levels.push_back(ReadDiffusionLevel(entry, channels, entry["blocks"].Integer(1, 16)));
  }
  spec.middle = ReadDiffusionLevel(field["middle"], spec.levels.back().channels, 2);
  if (spec.middle.window > 0 || std::ranges::any_of(spec.levels, &DiffusionLevel::window)) {
    spec.shift_windows = field["edge"].Choice<bool>({"cut", "shift"});
    spec.bias = field["bias"].Choice<DiffusionUNetSpec::Bias>({"none", "relative", "slot"});
  }
  return spec;
}

// A window that shifts needs as many voxels as it is wide, at its own resolution.
int64_t MinSide(const DiffusionUNetSpec& spec) {
  if (!spec.shift_windows) return 1;
  int64_t side = spec.middle.window << (spec.levels.size() - 1);
  for (size_t i = 0; i < spec.levels.size(); ++i) side = std::max(side, spec.levels[i].window << i);
  return side;
}

void ReadInput(const Field& field, Signature& signature, Convention& convention) {
  signature.input_channels = field["channels"].Integer(1, kMaxChannels);
  convention.x_first = field["axes"].Choice<bool>({"zyx", "xyz"});
  signature.needs_intensity_scale = field.Has("range");
  if (!signature.needs_intensity_scale) return;
  const std::vector<Field> ends = field["range"].Tuple(2);
  convention.low = ends[0].Number();
  convention.high = ends[1].Number();
  ends[1].Require(convention.high > convention.low, "above the start of the range");
}

void ReadCondition(const Field& field, Convention& convention) {
  using enum Convention::Condition;
  convention.condition = field["kind"].Choice<Convention::Condition>(
      {"none", "constant", "sigma", "log_sigma", "timestep"});
  if (convention.condition == kTimestep) {
    for (double last = 0; const Field& entry : field["sigmas"].List(10'000)) {
      entry.Require(entry.Number() > last, "positive, and above the one before");
      last = convention.sigmas.emplace_back(entry.Number());
    }
  } else if (convention.condition != kNone) {
    convention.condition_value =
        field[convention.condition == kConstant ? "value" : "gain"].Number();
  }
}

void ReadMaps(const Field& field, Signature& signature, Convention& convention) {
  for (const Field& entry : field.List(kMaxChannels)) {
    std::string name = ReadName(entry["name"]);
    entry["name"].Require(std::ranges::count(signature.maps, name, &MapInfo::name) == 0,
                          "another name than those of the maps before it");
    signature.maps.push_back({std::move(name), entry["channels"].Integer(1, kMaxChannels)});
    convention.image_units.push_back(entry.Has("image_units") && entry["image_units"].Boolean());
  }
  field.Require(signature.output_channels() <= kMaxChannels,
                absl::StrCat("at most ", kMaxChannels, " channels in all"));
}

TileRule ReadFixedTiling(const Field& field, int64_t multiple, int64_t min_side) {
  std::vector<int64_t> sides;
  for (const Field& entry : field["shape"].Tuple(3)) {
    sides.push_back(entry.Integer(min_side, kMaxTileSide));
    entry.Require(sides.back() % multiple == 0, absl::StrCat("a multiple of ", multiple));
  }
  const Extent shape{sides[0], sides[1], sides[2]};
  return {multiple, field["overlap"].Integer(0, 64), shape.voxels(), shape};
}

void ReadImportedModel(const Field& root, Manifest& manifest) {
  using Condition = Convention::Condition;
  using Prediction = Convention::Prediction;
  ModelInfo& info = manifest.info;
  Convention& convention = manifest.convention;
  info.imported = true;
  info.device_bound = manifest.architecture != Architecture::kDiffusionUNet;
  info.signature.removes_rician_bias = false;

  ReadInput(root["input"], info.signature, convention);
  ReadCondition(root["condition"], convention);
  convention.prediction = root["prediction"].Choice<Prediction>(
      {"sample", "residual", "epsilon", "v_prediction", "maps"});
  if (convention.prediction == Prediction::kMaps)
    ReadMaps(root["maps"], info.signature, convention);
  root["condition"]["kind"].Require(convention.prediction != Prediction::kVelocity ||
                                        convention.condition == Condition::kTimestep,
                                    "timestep, for a v_prediction");
  const bool blind =
      (convention.condition == Condition::kNone || convention.condition == Condition::kConstant) &&
      convention.prediction != Prediction::kEpsilon;
  info.signature.sigma = blind ? SigmaUse::kNone : SigmaUse::kGiven;
  info.signature.sparse = false;

  const Field tiling = root["tiling"];
  int64_t multiple = 1;
  if (manifest.architecture == Architecture::kDiffusionUNet) {
    root["condition"]["kind"].Require(convention.condition != Condition::kNone,
                                      "another kind, since a diffusion_unet takes a timestep");
    manifest.diffusion_unet = ReadDiffusionUNet(root["unet"]);
    multiple <<= manifest.diffusion_unet.levels.size() - 1;
    convention.min_side = MinSide(manifest.diffusion_unet);
  } else {
    if (tiling.Has("multiple")) multiple = tiling["multiple"].Integer(1, kMaxTileSide);
    if (tiling.Has("min_side")) convention.min_side = tiling["min_side"].Integer(1, 128);
  }
  info.tiling = tiling.Has("shape") ? ReadFixedTiling(tiling, multiple, convention.min_side)
                                    : ReadTiling(tiling, multiple);
}

Manifest Read(const Field& root) {
  root["format_version"].Require(root["format_version"].Integer(0, INT32_MAX) == kFormatVersion,
                                 absl::StrCat(kFormatVersion, ", or the server be upgraded"));
  Manifest manifest;
  manifest.architecture = root["architecture"].Choice<Architecture>(
      {"residual_unet", "diffusion_unet", "torchscript", "aotinductor"});
  manifest.info.name = ReadName(root["name"]);
  manifest.info.version = static_cast<uint32_t>(root["version"].Integer(1, UINT32_MAX));
  manifest.info.description = root["description"].Text(1000);
  if (manifest.architecture == Architecture::kResidualUNet) {
    ReadResidualModel(root, manifest);
  } else {
    ReadImportedModel(root, manifest);
  }
  // libtorch skips a zip file's own checksums, and would run damaged code.
  if (manifest.info.device_bound || root.Has("crc32")) {
    manifest.crc32 = static_cast<uint32_t>(root["crc32"].Integer(0, UINT32_MAX));
  }
  return manifest;
}

}  // namespace

absl::StatusOr<Manifest> ParseManifest(std::string_view text) {
  try {
    const auto json = nlohmann::json::parse(text);
    return Read(Field(json, ""));
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("not valid JSON: ", error.what()));
  } catch (const std::invalid_argument& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

}  // namespace stillvox
