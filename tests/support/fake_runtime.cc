#include "tests/support/fake_runtime.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <numeric>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "server/models/residual_unet/noise_policy.h"
#include "server/schedule/time.h"
#include "server/volume/voxels.h"
#include "tests/support/late_queue.h"

namespace stillvox {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TileRule, multiple, overlap, max_voxels)

namespace testing {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(FakeModelSpec, name, version, estimates_sigma,
                                                tiling, shift, rician_shift, mean_gain,
                                                voxels_per_second, load_seconds, kind,
                                                supports_controls, takes_mask)

namespace {

class FakeModel : public Model {
 public:
  FakeModel(const FakeModelSpec& spec, FakeKind kind)
      : spec_(spec),
        kind_(std::move(kind)),
        info_{spec.name, spec.version, "A fake", kind_.signature, spec.tiling} {
    info_.untrained = true;
  }

  const ModelInfo& info() const override { return info_; }
  const FakeModelSpec& spec() const { return spec_; }
  const FakeKind& kind() const { return kind_; }

 private:
  const FakeModelSpec spec_;
  const FakeKind kind_;
  ModelInfo info_;
};

double Mean(std::span<const float> values) {
  return std::reduce(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Returns how many voxels they have.
int64_t SpoilDeadBricks(TileTask& tile) {
  if (tile.bricks.empty()) return 0;
  const auto [nx, ny, nz] = tile.extent;
  const Box grid{{}, {(nx - 1) / kBrick + 1, (ny - 1) / kBrick + 1, (nz - 1) / kBrick + 1}};
  int64_t dead = 0;
  for (int64_t i = 0; i < tile.extent.voxels(); ++i) {
    const Extent brick{i % nx / kBrick, i / nx % ny / kBrick, i / (nx * ny) / kBrick};
    if (tile.bricks[grid.IndexOf(brick)] != 0) continue;
    tile.image[i] = kDeadBrickVoxel;
    ++dead;
  }
  return dead;
}

absl::Status Denoise(const FakeModelSpec& spec, TileTask& tile) {
  if (std::ssize(tile.image) != tile.extent.voxels() || !AllFinite(tile.image)) {
    return absl::InternalError("the engine broke the backend's contract");
  }
  const float first = tile.image[0];
  while (first == kHangVoxel) std::this_thread::sleep_for(std::chrono::hours(1));
  if (first == kOutOfMemoryVoxel) return absl::ResourceExhaustedError("out of fake memory");
  if (first == kLoseDeviceVoxel) return absl::UnavailableError("the fake device fell off the bus");

  float shift = spec.shift + (tile.noise_model == NoiseModel::kRician ? spec.rician_shift : 0);
  if (spec.mean_gain != 0) shift += spec.mean_gain * static_cast<float>(Mean(tile.image));
  shift += static_cast<float>(tile.coils());
  if (first == kNanResultVoxel) shift = NAN;
  if (shift != 0) {
    for (float& value : tile.image) value += shift;
  }
  tile.live_voxels = tile.extent.voxels() - SpoilDeadBricks(tile);
  const float estimate = kFakeEstimatedSigma * tile.sigma_scale();
  if (tile.sigma_map.empty() && tile.g_factor.empty()) {
    tile.mean_sigma = tile.given_sigma() > 0 ? tile.given_sigma() : estimate;
    std::ranges::fill(tile.applied_sigma, tile.mean_sigma);
  } else {
    const std::span<const float> map = tile.g_factor.empty() ? tile.sigma_map : tile.g_factor;
    const float level = tile.g_factor.empty() ? 1 : estimate;
    tile.mean_sigma = level * static_cast<float>(Mean(map));
    for (size_t i = 0; i < tile.applied_sigma.size(); ++i) tile.applied_sigma[i] = level * map[i];
  }
  return absl::OkStatus();
}

}  // namespace

struct FakeRuntime::Device {
  std::mutex mutex;
  Time busy_until;
};

class FakeRuntime::FakeBackend : public Backend {
 public:
  FakeBackend(FakeRuntime& runtime, Device& device, int64_t bytes)
      : runtime_(runtime),
        device_(device),
        memory_(std::make_unique_for_overwrite<std::byte[]>(bytes)),
        staging_(memory_.get(), bytes) {}

  std::span<std::byte> staging() override { return staging_; }
  kernels::volume::Queue& queue() override { return queue_; }

  absl::Status Run(const Model& model, std::span<TileTask> tiles) override {
    const FakeModelSpec& spec = static_cast<const FakeModel&>(model).spec();
    const FakeKind& kind = static_cast<const FakeModel&>(model).kind();
    queue_.CatchUp();
    absl::Status status = runtime_.BeforeBatch(tiles);
    const Time end = Book(spec, tiles);
    for (TileTask& tile : tiles) {
      if (status.ok() && kind.run) kind.run(tile);
      if (status.ok() && !kind.run) status = Denoise(spec, tile);
    }
    if (!status.ok()) {
      for (TileTask& tile : tiles) std::ranges::fill(tile.image, NAN);
    }
    std::this_thread::sleep_until(end);
    return status;
  }

  absl::Status Conclude(const Model& model, const FirstPass& pass) override {
    return static_cast<const FakeModel&>(model).kind().conclude(pass);
  }

 private:
  // Returns when the device will have done the batch.
  Time Book(const FakeModelSpec& spec, std::span<const TileTask> tiles) {
    if (spec.voxels_per_second == 0) return {};
    Seconds time{};
    for (const TileTask& tile : tiles)
      time += Seconds(tile.extent.voxels() / spec.voxels_per_second);
    const std::lock_guard lock(device_.mutex);
    device_.busy_until = std::max(device_.busy_until, Time::clock::now()) +
                         std::chrono::duration_cast<Time::duration>(time);
    return device_.busy_until;
  }

  FakeRuntime& runtime_;
  Device& device_;
  const std::unique_ptr<std::byte[]> memory_;
  const std::span<std::byte> staging_;
  LateQueue queue_{[this](kernels::volume::Outcome& outcome) { runtime_.AfterWait(outcome); }};
};

void WriteFakeModel(const std::filesystem::path& folder, const FakeModelSpec& spec) {
  std::filesystem::create_directories(folder);
  std::ofstream(folder / ".new") << nlohmann::json(spec);
  std::filesystem::rename(folder / ".new", folder / "manifest.json");
}

FakeRuntime::FakeRuntime(int devices, bool gpu) : devices_(devices), gpu_(gpu) {}
FakeRuntime::~FakeRuntime() = default;

void FakeRuntime::SetHook(Hook hook) {
  const std::lock_guard lock(mutex_);
  hook_ = std::move(hook);
}

void FakeRuntime::SetWaitHook(WaitHook hook) {
  const std::lock_guard lock(mutex_);
  wait_hook_ = std::move(hook);
}

void FakeRuntime::AfterWait(kernels::volume::Outcome& outcome) {
  std::unique_lock lock(mutex_);
  const WaitHook hook = wait_hook_;
  lock.unlock();
  if (hook) hook(outcome);
}

void FakeRuntime::Hold() {
  const std::lock_guard lock(mutex_);
  holding_ = true;
  passes_ = 0;
}

void FakeRuntime::LetThrough(int batches) {
  const std::lock_guard lock(mutex_);
  passes_ += batches;
  changed_.notify_all();
}

void FakeRuntime::Release() {
  const std::lock_guard lock(mutex_);
  holding_ = false;
  changed_.notify_all();
}

void FakeRuntime::AwaitHeld(int batches) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return held_ - passes_ >= batches; });
}

absl::Status FakeRuntime::BeforeBatch(std::span<TileTask> tiles) {
  std::unique_lock lock(mutex_);
  ++held_;
  changed_.notify_all();
  changed_.wait(lock, [&] { return !holding_ || passes_ > 0; });
  --held_;
  if (holding_) --passes_;
  const Hook hook = hook_;
  lock.unlock();
  return hook ? hook(tiles) : absl::OkStatus();
}

int FakeRuntime::device_count() const { return static_cast<int>(devices_.size()); }

std::string FakeRuntime::device_name(int device) const { return absl::StrCat("fake:", device); }

absl::StatusOr<std::shared_ptr<const Model>> FakeRuntime::LoadModel(
    const std::filesystem::path& folder) {
  try {
    const FakeModelSpec spec = nlohmann::json::parse(std::ifstream(folder / "manifest.json"));
    std::this_thread::sleep_for(Seconds(spec.load_seconds));
    if (!spec.kind.empty()) return std::make_shared<FakeModel>(spec, kinds_.at(spec.kind));
    const Signature signature{
        .sigma = spec.estimates_sigma ? SigmaUse::kGivenOrEstimated : SigmaUse::kGiven,
        .takes_mask = spec.takes_mask,
        .noise_policy = spec.takes_mask ? nullptr : residual_unet::RicianUnlessNegative,
        .supports_coils = spec.supports_controls,
        .supports_g_factor = spec.supports_controls,
        .supports_sigma_scale = spec.supports_controls};
    return std::make_shared<FakeModel>(spec, FakeKind{signature});
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("manifest.json: ", error.what()));
  }
}

absl::StatusOr<std::unique_ptr<Backend>> FakeRuntime::NewBackend(int device,
                                                                 int64_t staging_bytes) {
  return std::make_unique<FakeBackend>(*this, devices_[device], staging_bytes);
}

}  // namespace testing
}  // namespace stillvox
