#ifndef STILLVOX_SERVER_ENGINE_MODEL_STORE_H_
#define STILLVOX_SERVER_ENGINE_MODEL_STORE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/backend.h"

namespace stillvox {

// The models in a folder. A job keeps the model that it started with, whatever happens to the
// folder afterwards. Thread-safe, except that only one thread may refresh.
class ModelStore {
 public:
  using ModelPtr = std::shared_ptr<const Model>;
  using Loader = std::function<absl::StatusOr<ModelPtr>(const std::filesystem::path&)>;

  struct Changes {
    std::vector<ModelPtr> loaded;
    std::vector<ModelPtr> dropped;
    std::vector<absl::Status> errors;
  };

  // `root` is a model folder, or holds model folders one or two levels down. If `default_name` is
  // empty, the default is the model called "default", or else the first models' only name. Once
  // there is a default it never changes, so that no other model takes its jobs.
  ModelStore(std::filesystem::path root, std::string default_name);

  // Loads the folders that have changed and drops those that are gone. A folder that fails keeps
  // its previous model, and is tried again when it changes or when `retry` is set, as it must be
  // the first time.
  Changes Refresh(const Loader& load, bool retry);

  // An empty name selects the default model; version 0 selects the highest.
  absl::StatusOr<ModelPtr> Find(std::string_view name, uint32_t version) const;

  // Empty while there is none.
  std::string default_name() const;

  // Sorted by name and version.
  std::vector<ModelPtr> List() const;

 private:
  struct Folder {
    std::string fingerprint;
    bool failed = false;
    ModelPtr model;
  };
  using Folders = std::map<std::filesystem::path, Folder>;

  static absl::Status CheckUnique(const Model& model, const std::filesystem::path& path,
                                  const Folders& folders);

  const std::filesystem::path root_;
  Folders folders_;
  std::vector<std::filesystem::path> last_paths_;

  mutable std::mutex mutex_;
  std::string default_name_;
  std::vector<ModelPtr> models_;
};

}  // namespace stillvox

#endif  // STILLVOX_SERVER_ENGINE_MODEL_STORE_H_
