#include "server/models/imported/kinds.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace stillvox::imported {
namespace {

constexpr int64_t kMaxChannels = 1024;
constexpr int64_t kMaxTileSide = 1024;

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
    std::string name = entry["name"].Name();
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

Convention ReadConvention(const Field& root, ModelInfo& info) {
  using Condition = Convention::Condition;
  using Prediction = Convention::Prediction;
  Convention convention;
  info.imported = true;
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
  return convention;
}

TileRule ReadAnyTiling(const Field& tiling, int64_t multiple, int64_t min_side) {
  return tiling.Has("shape") ? ReadFixedTiling(tiling, multiple, min_side)
                             : ReadTiling(tiling, multiple);
}

// A network that comes as code.
Convention ReadProgram(const Field& root, ModelInfo& info) {
  Convention convention = ReadConvention(root, info);
  info.device_bound = true;
  const Field tiling = root["tiling"];
  const int64_t multiple = tiling.Has("multiple") ? tiling["multiple"].Integer(1, kMaxTileSide) : 1;
  if (tiling.Has("min_side")) convention.min_side = tiling["min_side"].Integer(1, 128);
  info.tiling = ReadAnyTiling(tiling, multiple, convention.min_side);
  return convention;
}

}  // namespace

DiffusionUNetKind DiffusionUNetKind::Read(const Field& root, ModelInfo& info) {
  DiffusionUNetKind kind = {ReadConvention(root, info)};
  root["condition"]["kind"].Require(kind.convention.condition != Convention::Condition::kNone,
                                    "another kind, since a diffusion_unet takes a timestep");
  kind.unet = ReadDiffusionUNet(root["unet"]);
  kind.convention.min_side = MinSide(kind.unet);
  info.tiling = ReadAnyTiling(root["tiling"], int64_t{1} << (kind.unet.levels.size() - 1),
                              kind.convention.min_side);
  return kind;
}

TorchScriptKind TorchScriptKind::Read(const Field& root, ModelInfo& info) {
  return {ReadProgram(root, info)};
}

AotInductorKind AotInductorKind::Read(const Field& root, ModelInfo& info) {
  return {ReadProgram(root, info)};
}

}  // namespace stillvox::imported
