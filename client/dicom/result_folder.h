#ifndef STILLVOX_CLIENT_DICOM_RESULT_FOLDER_H_
#define STILLVOX_CLIENT_DICOM_RESULT_FOLDER_H_

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "client/dicom/catalogue.h"

namespace stillvox::client::dicom {

// Starts the name of a folder that is being written.
inline constexpr std::string_view kPartialPrefix = ".stillvox-";

// The folder of one derived series. It is written under a hidden name, which is removed on
// destruction.
class ResultFolder {
 public:
  ResultFolder(const std::filesystem::path& parent, const Series& source);
  ResultFolder(const ResultFolder&) = delete;
  ResultFolder& operator=(const ResultFolder&) = delete;
  ~ResultFolder();

  // Fails if the folder cannot be made, or exists and holds anything but results.
  absl::Status Open() const;
  // Takes the place of an earlier result.
  absl::Status Commit() const;

  const std::filesystem::path& path() const { return path_; }
  // Where the files go until Commit().
  std::filesystem::path partial() const { return scratch_ / "new"; }

 private:
  absl::Status CheckReplaceable() const;

  const std::filesystem::path path_;
  const std::filesystem::path scratch_;
};

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_RESULT_FOLDER_H_
