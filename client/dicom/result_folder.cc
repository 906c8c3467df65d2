#include "client/dicom/result_folder.h"

#include "absl/strings/ascii.h"
#include "client/dicom/derived_object.h"
#include "client/dicom/identity.h"
#include "client/library/errors.h"

namespace stillvox::client::dicom {
namespace {

namespace fs = std::filesystem;

// The same in every run, and for no other series. No character of a file reaches it unchecked.
std::string NameFor(const Series& source) {
  constexpr size_t kMaxLength = 48;
  constexpr size_t kHashDigits = 12;
  const Instance& first = source.instances[0];
  std::string name = absl::StrCat(DerivedSeriesNumber(first.series_number), "_");
  for (const char c : first.description.substr(0, kMaxLength) + "_") {
    if (absl::ascii_isalnum(c)) {
      name += c;
    } else if (!name.ends_with('_')) {
      name += '_';
    }
  }
  const std::string hash = DeriveUid("folder", source.key);
  return name + hash.substr(hash.size() - kHashDigits);
}

}  // namespace

ResultFolder::ResultFolder(const fs::path& parent, const Series& source)
    : path_(parent / NameFor(source)),
      scratch_(parent / absl::StrCat(kPartialPrefix, RandomSeed())) {}

ResultFolder::~ResultFolder() {
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);
}

absl::Status ResultFolder::CheckReplaceable() const {
  std::error_code error;
  if (!fs::exists(fs::symlink_status(path_, error))) return absl::OkStatus();
  for (fs::directory_iterator at(path_, error); !error && at != fs::directory_iterator();
       at.increment(error)) {
    if (!at->is_regular_file(error) || ReadInstance(at->path()).left_out != &kOwnResult) {
      return Invalid(at->path().string(), " is not a result of stillvox, so its folder is not ",
                     "replaced; move it, or choose another output folder");
    }
  }
  return error ? Invalid(path_.string(), ": cannot replace it: ", error.message())
               : absl::OkStatus();
}

absl::Status ResultFolder::Open() const {
  ABSL_RETURN_IF_ERROR(CheckReplaceable());
  std::error_code error;
  fs::create_directories(partial(), error);
  return error ? Invalid(path_.string(), ": cannot create the folder: ", error.message())
               : absl::OkStatus();
}

absl::Status ResultFolder::Commit() const {
  // A file may have come while the series was denoised.
  ABSL_RETURN_IF_ERROR(CheckReplaceable());
  std::error_code error;
  fs::rename(path_, scratch_ / "old", error);
  fs::rename(partial(), path_, error);
  if (!error) return absl::OkStatus();
  std::error_code ignored;
  fs::rename(scratch_ / "old", path_, ignored);
  return Invalid(path_.string(), ": cannot put it in place: ", error.message());
}

}  // namespace stillvox::client::dicom
