#ifndef STILLVOX_PROTO_VERSION_H_
#define STILLVOX_PROTO_VERSION_H_

#include <string>

namespace stillvox {

// MAJOR.MINOR.PATCH, from VERSION.txt. It is a function so that a new number recompiles one file.
std::string Version();

}  // namespace stillvox

#endif  // STILLVOX_PROTO_VERSION_H_
