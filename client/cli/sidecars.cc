#include "client/cli/sidecars.h"

#include <filesystem>
#include <fstream>

#include "client/formats/names.h"
#include "client/library/errors.h"

namespace stillvox::client {

namespace fs = std::filesystem;

absl::StatusOr<std::string> ReadText(const std::string& path) {
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error) return Invalid(path, ": cannot read it: ", error.message());
  if (size > uintmax_t{64} << 20) return Invalid(path, ": a sidecar may have 64 MiB at most");
  std::string text(size, '\0');
  if (!std::ifstream(path).read(text.data(), std::ssize(text))) {
    return About(path, absl::ErrnoToStatus(errno, "cannot read it"));
  }
  return text;
}

std::vector<Sidecar> FindSidecars(const std::string& input, const std::string& output) {
  std::vector<Sidecar> sidecars;
  for (const char* extension : {".bval", ".bvec", ".json"}) {
    Sidecar sidecar{absl::StrCat(WithoutExtension(input), extension),
                    absl::StrCat(WithoutExtension(output), extension)};
    if (std::error_code ignored; !fs::is_regular_file(sidecar.source, ignored)) continue;
    const absl::StatusOr<std::string> old = ReadText(sidecar.copy);
    if (!old.ok() || old != ReadText(sidecar.source)) sidecars.push_back(std::move(sidecar));
  }
  return sidecars;
}

absl::Status CopySidecar(const Sidecar& sidecar, OutputFiles& files) {
  ABSL_ASSIGN_OR_RETURN(std::string text, ReadText(sidecar.source));
  return files.Add(sidecar.copy, Concatenate(std::move(text)));
}

}  // namespace stillvox::client
