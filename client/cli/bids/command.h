#ifndef STILLVOX_CLIENT_CLI_BIDS_COMMAND_H_
#define STILLVOX_CLIENT_CLI_BIDS_COMMAND_H_

#include <stop_token>
#include <string>
#include <vector>

#include "client/cli/connection.h"
#include "client/cli/denoise.h"

namespace stillvox::client::bids {

struct StudySettings {
  std::string in;
  std::string out;
  std::vector<std::string> labels;  // With or without "sub-". None means all participants.
};

// The `bids` command. Prints its own results and errors, and says whether every scan succeeded.
bool DenoiseStudy(const StudySettings& study, const DenoiseSettings& settings,
                  Connection& connection, const std::stop_token& stop);

}  // namespace stillvox::client::bids

#endif  // STILLVOX_CLIENT_CLI_BIDS_COMMAND_H_
