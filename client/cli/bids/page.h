#ifndef STILLVOX_CLIENT_CLI_BIDS_PAGE_H_
#define STILLVOX_CLIENT_CLI_BIDS_PAGE_H_

#include "absl/status/status.h"
#include "client/cli/bids/dataset.h"

namespace stillvox::client::bids {

// Writes the study's page from all that the derivative holds, whichever command put it there.
absl::Status WritePage(const fs::path& out);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_PAGE_H_
