#ifndef STILLVOX_CLIENT_LIBRARY_WARNINGS_H_
#define STILLVOX_CLIENT_LIBRARY_WARNINGS_H_

#include <string>
#include <vector>

#include "stillvox/job.h"

namespace stillvox::client {

// Result::warnings for a job that has succeeded. Python's _warnings.py has the same rules.
std::vector<std::string> WarningsAbout(const Job& job, const Result& result);

}  // namespace stillvox::client

#endif  // STILLVOX_CLIENT_LIBRARY_WARNINGS_H_
