#include "client/dicom/catalogue.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <tuple>

#include "client/dicom/parallel.h"
#include "client/dicom/pixels.h"
#include "client/dicom/result_folder.h"
#include "client/library/errors.h"

namespace stillvox::client::dicom {
namespace {

namespace fs = std::filesystem;

struct Listing {
  std::vector<std::string> files;
  std::vector<Instance> unreadable;
  std::set<fs::path> folders;  // Links may lead to one twice.
};

absl::Status List(const fs::path& folder, Listing& listing) {
  std::error_code error;
  if (!listing.folders.insert(fs::canonical(folder, error)).second && !error) {
    return absl::OkStatus();
  }
  for (fs::directory_iterator at(folder, error); !error && at != fs::directory_iterator();
       at.increment(error)) {
    std::error_code ignored;
    if (at->is_directory(ignored)) {
      if (at->path().filename().string().starts_with(kPartialPrefix)) continue;
      if (absl::Status status = List(at->path(), listing); !status.ok()) {
        listing.unreadable.push_back({.path = at->path(), .damage = std::move(status)});
      }
    } else if (at->is_regular_file(ignored) || !at->exists(ignored)) {
      // A link to nothing is a file that cannot be read.
      listing.files.push_back(at->path());
    }
  }
  if (error) return Invalid(folder.string(), ": cannot read the folder: ", error.message());
  return absl::OkStatus();
}

// Empty for a file of no series.
std::string SeriesUid(const Instance& instance) {
  if (!instance.series_uid.empty() || instance.slices.empty()) return instance.series_uid;
  return absl::StrCat("/", fs::path(instance.path).parent_path().string());
}

// A UID alone does not tell: some anonymisers give one to all files, and others a new one to each
// copy.
void MarkDuplicates(std::vector<Instance>& instances) {
  using Key = std::tuple<Vector, Vector, double, decltype(Slice::order), Component, Dixon, size_t>;
  std::map<Key, const Instance*> seen;
  for (Instance& instance : instances) {
    if (!instance.damage.ok() || instance.left_out != nullptr) continue;
    const Slice& first = instance.slices[0];
    const auto [earlier, added] =
        seen.emplace(Key{first.plane.position, first.plane.Normal(), first.echo_time, first.order,
                         first.type.component, first.type.dixon, instance.format.Count()},
                     &instance);
    if (added) continue;
    const auto pixels = ReadPixels(instance);
    // Empty slices of different volumes are equal too.
    if (pixels.ok() && pixels == ReadPixels(*earlier->second) &&
        (instance.uid == earlier->second->uid ||
         std::ranges::min(*pixels) != std::ranges::max(*pixels))) {
      instance.left_out = &kDuplicate;
    }
  }
}

}  // namespace

std::string Series::Name() const {
  const Instance& first = instances[0];
  std::string name = "series";
  if (first.series_number) absl::StrAppend(&name, " ", *first.series_number);
  if (!first.description.empty()) absl::StrAppend(&name, " \"", first.description, "\"");
  return name;
}

std::vector<const Instance*> Series::Images() const {
  std::vector<const Instance*> images;
  for (const Instance& instance : instances) {
    if (instance.damage.ok() && instance.left_out == nullptr) images.push_back(&instance);
  }
  return images;
}

absl::StatusOr<Catalogue> ReadCatalogue(const std::string& folder, const std::stop_token& stop) {
  Listing listing;
  ABSL_RETURN_IF_ERROR(List(folder, listing));
  std::ranges::sort(listing.files);
  // Parsing takes most of the time. This much spares a second parse of some 500 files, in 100 MB.
  std::atomic<int64_t> room = 400'000;
  std::vector<Instance> instances(listing.files.size());
  ABSL_RETURN_IF_ERROR(ParallelFor(instances.size(), stop, [&](size_t i) {
    instances[i] = ReadInstance(listing.files[i], &room);
    return absl::OkStatus();
  }));

  Catalogue catalogue{.strays = std::move(listing.unreadable)};
  // Some anonymisers give several series one UID.
  std::map<std::tuple<std::string, std::string, int>, std::vector<Instance>> groups;
  for (Instance& instance : instances) {
    const std::string uid = SeriesUid(instance);
    (uid.empty() ? catalogue.strays
                 : groups[{uid, instance.study_uid, instance.series_number.value_or(0)}])
        .push_back(std::move(instance));
  }
  std::set<std::string> keys;
  for (auto& [names, members] : groups) {
    const auto& [uid, study, number] = names;
    const std::string key =
        keys.insert(uid).second ? uid : absl::StrCat(uid, "/", study, "/", number);
    std::ranges::stable_sort(members, {}, [](const Instance& instance) {
      return std::pair(!instance.damage.ok(), instance.number);
    });
    MarkDuplicates(members);
    catalogue.series.push_back({key, std::move(members)});
  }
  std::ranges::stable_sort(catalogue.series, {}, [](const Series& series) {
    return std::tie(series.instances[0].study_uid, series.instances[0].series_number);
  });
  return catalogue;
}

}  // namespace stillvox::client::dicom
