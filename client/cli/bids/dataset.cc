#include "client/cli/bids/dataset.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "client/library/errors.h"

namespace stillvox::client::bids {
namespace {

// Participant, session and datatype. The limit also ends a loop of links.
constexpr size_t kMaxDepth = 3;

struct Folder {
  fs::path path;
  std::vector<std::string> folders;
  std::vector<std::string> images;
  std::vector<Name> others;  // Those with the fewest entities first.
};

absl::StatusOr<Folder> ReadFolder(const fs::path& root, const fs::path& path) {
  Folder folder{path};
  std::error_code error;
  for (fs::directory_iterator entry(root / path, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string text = entry->path().filename();
    if (text.starts_with('.')) continue;
    // A participant or session that is a broken link must fail, not vanish.
    const bool named_as_folder =
        text.starts_with(path.empty() ? "sub-" : "ses-") && text.find_first_of("._") == text.npos;
    if (std::error_code ignored;
        entry->is_directory(ignored) || (named_as_folder && !entry->exists(ignored))) {
      folder.folders.push_back(text);
    } else if (HasImageExtension(text)) {
      folder.images.push_back(text);
    } else if (std::optional<Name> name = Name::Parse(text)) {
      folder.others.push_back(*std::move(name));
    }
  }
  if (error) {
    return Invalid((path.empty() ? root : root / path).string(),
                   ": cannot read the folder: ", error.message());
  }
  std::ranges::sort(folder.folders);
  std::ranges::sort(folder.images);
  std::ranges::sort(folder.others, {},
                    [](const Name& name) { return std::pair(name.entities.size(), name.Stem()); });
  return folder;
}

void Inherit(const std::vector<Folder>& levels, Scan& scan) {
  for (const Folder& level : levels) {
    for (const Name& other : level.others) {
      const bool own = other.suffix == scan.name.suffix;
      const bool context =
          scan.name.suffix == "asl" && other.suffix == "aslcontext" && other.extension == ".tsv";
      if (!(own || context) || !other.AppliesTo(scan.name)) continue;
      const fs::path path = level.path / (other.Stem() + other.extension);
      if (other.extension == ".json") {
        scan.sidecars.push_back(path);
      } else if (other.extension == ".bval" || other.extension == ".bvec" || context) {
        // BIDS allows a context neither a description nor an echo or a part.
        Name copy = context ? scan.name.Without({"desc", "echo", "part"}) : scan.name.Denoised();
        copy.suffix = other.suffix;
        std::erase_if(scan.tables, [&](const auto& table) {
          return table.first.extension() == other.extension;
        });
        scan.tables[path] = scan.path.parent_path() / (copy.Stem() + other.extension);
      }
    }
  }
}

void Walk(const fs::path& root, const fs::path& path, std::vector<Folder>& levels,
          Listing& listing) {
  const absl::StatusOr<Folder> folder = ReadFolder(root, path);
  if (!folder.ok()) return listing.failed.push_back({path, std::string(folder.status().message())});
  levels.push_back(*folder);
  for (const std::string& image : folder->images) {
    const std::optional<Name> name = Name::Parse(image);
    if (std::ranges::any_of((path / image).string(), absl::ascii_iscntrl)) {
      listing.left.push_back(
          {absl::Utf8SafeCEscape((path / image).string()), "its name has a control character"});
    } else if (!name || !name->IsImage() || name->Label("sub").empty()) {
      listing.left.push_back({path / image, "its name is not a BIDS name"});
    } else {
      Inherit(levels, listing.scans.emplace_back(Scan{path / image, *name}));
    }
  }
  for (const std::string& inner : folder->folders) {
    if (levels.size() <= kMaxDepth) Walk(root, path / inner, levels, listing);
  }
  levels.pop_back();
}

}  // namespace

fs::path Scan::Result() const {
  const Name result = name.Denoised();
  return path.parent_path() / (result.Stem() + result.extension);
}

absl::StatusOr<std::vector<std::string>> ListParticipants(const fs::path& root) {
  ABSL_ASSIGN_OR_RETURN(Folder top, ReadFolder(root, ""));
  std::erase_if(top.folders, [](const std::string& name) { return !name.starts_with("sub-"); });
  return std::move(top.folders);
}

Listing ListImages(const fs::path& root, const std::vector<std::string>& participants) {
  absl::StatusOr<Folder> top = ReadFolder(root, "");
  if (!top.ok()) return {.failed = {{".", std::string(top.status().message())}}};
  std::vector<Folder> levels = {*std::move(top)};
  Listing listing;
  for (const std::string& participant : participants) Walk(root, participant, levels, listing);
  return listing;
}

}  // namespace stillvox::client::bids
