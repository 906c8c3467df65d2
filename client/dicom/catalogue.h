// Finds the series in a folder.
#ifndef STILLVOX_CLIENT_DICOM_CATALOGUE_H_
#define STILLVOX_CLIENT_DICOM_CATALOGUE_H_

#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/dicom/instance.h"

namespace stillvox::client::dicom {

struct Series {
  // For example: series 5 "t1_mprage".
  std::string Name() const;
  // The files that are neither damaged nor left out.
  std::vector<const Instance*> Images() const;

  // Its UID, or what stands for one.
  std::string key;
  // By instance number. Never empty.
  std::vector<Instance> instances;
};

struct Catalogue {
  std::vector<Series> series;    // By study and series number.
  std::vector<Instance> strays;  // Files that name no series.
};

// Reads every file's header, in subfolders too. Marks the second copy of a file as left out.
absl::StatusOr<Catalogue> ReadCatalogue(const std::string& folder, const std::stop_token& stop);

}  // namespace stillvox::client::dicom

#endif  // STILLVOX_CLIENT_DICOM_CATALOGUE_H_
