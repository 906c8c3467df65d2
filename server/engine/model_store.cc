#include "server/engine/model_store.h"

#include <sys/stat.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/schedule/job_spec.h"

namespace stillvox {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kUsualDefault = "default";

// Sorted. Hidden entries are left out, so that a folder can be prepared under such a name.
std::vector<fs::path> Children(const fs::path& folder) {
  std::vector<fs::path> children;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (!it->path().filename().string().starts_with('.')) children.push_back(it->path());
  }
  std::ranges::sort(children);
  return children;
}

void FindModelFolders(const fs::path& folder, int levels, std::vector<fs::path>& found) {
  if (std::error_code error; fs::exists(folder / "manifest.json", error)) {
    found.push_back(folder);
  } else if (levels > 0) {
    for (const fs::path& child : Children(folder)) FindModelFolders(child, levels - 1, found);
  }
}

std::string Fingerprint(const fs::path& folder) {
  std::string fingerprint;
  for (const fs::path& file : Children(folder)) {
    struct stat info = {};
    if (stat(file.c_str(), &info) != 0) continue;
    absl::StrAppend(&fingerprint, file.filename().string(), "/", info.st_ino, "/", info.st_size,
                    "/", info.st_ctim.tv_sec, ".", info.st_ctim.tv_nsec, "/");
  }
  return fingerprint;
}

auto Key(const Model& model) { return std::tie(model.info().name, model.info().version); }

}  // namespace

ModelStore::ModelStore(fs::path root, std::string default_name)
    : root_(std::move(root)), default_name_(std::move(default_name)) {}

absl::Status ModelStore::CheckUnique(const Model& model, const fs::path& path,
                                     const Folders& folders) {
  for (const auto& [other_path, other] : folders) {
    if (other_path != path && other.model && Key(*other.model) == Key(model)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "version ", model.info().version, " of ", Quoted(model.info().name), " is also in ",
          other_path.string(), "; give one of them another name or version"));
    }
  }
  return absl::OkStatus();
}

ModelStore::Changes ModelStore::Refresh(const Loader& load, bool retry) {
  Changes changes;
  std::vector<fs::path> paths;
  FindModelFolders(root_, 2, paths);
  if (paths.empty()) {
    // A volume that is away for a moment must not take every model with it.
    if (std::exchange(last_paths_, {}).empty() && !retry) return changes;
    changes.errors.push_back(absl::NotFoundError(absl::StrCat(
        "no model in ", root_.string(), "; --models must hold a folder with a manifest.json")));
    return changes;
  }

  Folders next = folders_;
  std::erase_if(next, [&](const auto& folder) { return !std::ranges::count(paths, folder.first); });
  // A folder that went may have been the reason why another one failed.
  retry |= !std::ranges::includes(paths, last_paths_);
  last_paths_ = paths;
  for (const fs::path& path : paths) {
    Folder& folder = next[path];
    // Taken before loading, so that a file which is still being written is loaded again.
    std::string fingerprint = Fingerprint(path);
    if (fingerprint == folder.fingerprint && !(retry && folder.failed)) continue;
    folder.fingerprint = std::move(fingerprint);
    absl::StatusOr<ModelPtr> model = load(path);
    const absl::Status status = model.ok() ? CheckUnique(**model, path, next) : model.status();
    folder.failed = !status.ok();
    if (folder.failed) {
      changes.errors.emplace_back(
          status.code(),
          absl::StrCat("cannot load the model in ", path.string(), ": ", status.message()));
    } else {
      folder.model = *std::move(model);
      changes.loaded.push_back(folder.model);
    }
  }

  // While a folder is broken it may be the replacement of one that went, so that one stays.
  if (std::ranges::any_of(next, [](const auto& f) { return f.second.failed; })) {
    for (const auto& [path, old] : folders_) {
      if (old.model && CheckUnique(*old.model, path, next).ok()) next.try_emplace(path, old);
    }
  }
  std::vector<ModelPtr> models;
  for (const auto& [path, folder] : next) {
    if (folder.model) models.push_back(folder.model);
  }
  std::ranges::sort(models, [](const ModelPtr& a, const ModelPtr& b) { return Key(*a) < Key(*b); });
  for (const auto& [path, old] : folders_) {
    if (old.model && !std::ranges::count(models, old.model)) changes.dropped.push_back(old.model);
  }
  folders_ = std::move(next);
  const std::lock_guard lock(mutex_);
  if (default_name_.empty() && !models.empty()) {
    const auto name = [](const ModelPtr& model) -> std::string_view { return model->info().name; };
    if (std::ranges::count(models, kUsualDefault, name) > 0) {
      default_name_ = kUsualDefault;
    } else if (models_.empty() && name(models.front()) == name(models.back())) {
      default_name_ = name(models.front());
    }
  }
  models_.swap(models);
  return changes;
}

std::string ModelStore::default_name() const {
  const std::lock_guard lock(mutex_);
  return default_name_;
}

std::vector<ModelStore::ModelPtr> ModelStore::List() const {
  const std::lock_guard lock(mutex_);
  return models_;
}

absl::StatusOr<ModelStore::ModelPtr> ModelStore::Find(std::string_view name,
                                                      uint32_t version) const {
  const std::vector<ModelPtr> models = List();
  const std::string wanted = name.empty() ? default_name() : std::string(name);
  for (auto model = models.rbegin(); model != models.rend(); ++model) {
    const ModelInfo& info = (*model)->info();
    if (info.name == wanted && (version == 0 || info.version == version)) return *model;
  }
  const auto describe = [](std::string* out, const ModelPtr& model) {
    absl::StrAppend(out, model->info().name, " version ", model->info().version);
  };
  const std::string missing =
      wanted.empty() ? "the job names no model, and --default-model is not set"
                     : absl::StrCat("there is no model ", Quoted(wanted),
                                    version == 0 ? "" : absl::StrCat(" with version ", version));
  return absl::NotFoundError(
      absl::StrCat(missing, "; this server has ", absl::StrJoin(models, ", ", describe)));
}

}  // namespace stillvox
