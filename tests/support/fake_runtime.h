// A Runtime without a network, whose answers a test can predict and whose faults it can choose.
#ifndef STILLVOX_TESTS_SUPPORT_FAKE_RUNTIME_H_
#define STILLVOX_TESTS_SUPPORT_FAKE_RUNTIME_H_

#include <condition_variable>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "server/engine/backend.h"

namespace stillvox::testing {

// The fields of a fake model's manifest.json. With the defaults it returns its input.
struct FakeModelSpec {
  std::string name = "default";
  uint32_t version = 1;
  bool estimates_sigma = true;
  TileRule tiling{4, 4, 32768};
  // The result is the input + shift + (rician ? rician_shift : 0) + mean_gain * the tile's mean.
  float shift = 0;
  float rician_shift = 0;
  float mean_gain = 0;
  // A device sleeps through one batch at a time at this rate; zero is at once.
  double voxels_per_second = 0;
  double load_seconds = 0;
  // Unless empty: the name of a FakeKind, which takes the place of the signature and arithmetic
  // above.
  std::string kind;
  // Adds coils to the result, and takes its estimate times the g-factor and the sigma scale.
  bool supports_controls = false;
  // Has no noise policy, and claims to ignore what lies outside a mask, so its jobs can be packed.
  bool takes_mask = false;
};

// A kind of model that a test defines.
struct FakeKind {
  Signature signature;
  std::function<void(TileTask&)> run;
  std::function<absl::Status(const FirstPass&)> conclude;
};

// What a fake model estimates for any tile.
inline constexpr float kFakeEstimatedSigma = 7;

// What it returns in the bricks that a mask leaves out.
inline constexpr float kDeadBrickVoxel = 1e20F;

// A tile that starts with one of these values has that effect on its batch.
inline constexpr float kOutOfMemoryVoxel = -1e30F;
inline constexpr float kLoseDeviceVoxel = -2e30F;
inline constexpr float kHangVoxel = -3e30F;
inline constexpr float kNanResultVoxel = -4e30F;

// Makes `folder` a model folder, or replaces its manifest in one step.
void WriteFakeModel(const std::filesystem::path& folder, const FakeModelSpec& spec);

class FakeRuntime : public Runtime {
 public:
  using Hook = std::function<absl::Status(std::span<TileTask>)>;
  using WaitHook = std::function<void(kernels::volume::Outcome&)>;

  explicit FakeRuntime(int devices = 1, bool gpu = false);
  ~FakeRuntime() override;

  // Before a model of that kind is loaded, on the thread that loads it.
  void AddKind(const std::string& name, FakeKind kind) { kinds_[name] = std::move(kind); }

  // Runs before each batch is computed, on the worker's thread. An error fails the batch.
  void SetHook(Hook hook);
  // Runs at the end of each wait for a backend's queue, and may change the outcome.
  void SetWaitHook(WaitHook hook);

  // From now on batches wait, before the hook, until they are let through.
  void Hold();
  void LetThrough(int batches);
  void Release();
  // Waits until that many batches are held.
  void AwaitHeld(int batches = 1);

  int device_count() const override;
  std::string device_name(int device) const override;
  bool is_gpu(int /*device*/) const override { return gpu_; }
  int64_t device_memory_bytes(int /*device*/) const override { return 0; }
  absl::StatusOr<std::shared_ptr<const Model>> LoadModel(
      const std::filesystem::path& folder) override;
  absl::StatusOr<std::unique_ptr<Backend>> NewBackend(int device, int64_t staging_bytes) override;

 private:
  class FakeBackend;
  struct Device;

  absl::Status BeforeBatch(std::span<TileTask> tiles);
  void AfterWait(kernels::volume::Outcome& outcome);

  std::vector<Device> devices_;
  const bool gpu_;
  std::map<std::string, FakeKind> kinds_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Hook hook_;
  WaitHook wait_hook_;
  bool holding_ = false;
  int held_ = 0;
  int passes_ = 0;
};

}  // namespace stillvox::testing

#endif  // STILLVOX_TESTS_SUPPORT_FAKE_RUNTIME_H_
