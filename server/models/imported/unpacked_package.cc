#include "server/models/imported/unpacked_package.h"

#include <link.h>

#include <filesystem>
#include <regex>
#include <string>
#include <vector>

namespace stillvox::imported {
namespace {

namespace fs = std::filesystem;

// libtorch does not tell the folders' names, but each holds a library that is now loaded.
std::vector<fs::path> FindFolders() {
  std::vector<std::string> libraries;
  const auto note = [](dl_phdr_info* library, size_t /*size*/, void* names) {
    static_cast<std::vector<std::string>*>(names)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &libraries);
  const std::regex unpacked(R"((/tmp/\w{6})/+([^/]+/+)?data/aotinductor/model/[^/]+\.so)");
  std::vector<fs::path> folders;
  for (const std::string& library : libraries) {
    if (std::smatch match; std::regex_match(library, match, unpacked)) {
      folders.emplace_back(match.str(1));
    }
  }
  return folders;
}

// A folder that still holds something stays, and a failure costs only space.
void RemoveAllButKernels(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(fs::symlink_status(path, error))) {
    for (fs::directory_iterator it(path, error), end; !error && it != end; it.increment(error)) {
      RemoveAllButKernels(it->path());
    }
  }
  const fs::path extension = path.extension();
  if (extension != ".cubin" && extension != ".fatbin") fs::remove(path, error);
}

}  // namespace

void RemoveUnpackedPackages() {
  for (const fs::path& folder : FindFolders()) RemoveAllButKernels(folder);
}

}  // namespace stillvox::imported
