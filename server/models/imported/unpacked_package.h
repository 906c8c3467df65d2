#ifndef STILLVOX_SERVER_MODELS_IMPORTED_UNPACKED_PACKAGE_H_
#define STILLVOX_SERVER_MODELS_IMPORTED_UNPACKED_PACKAGE_H_

namespace stillvox::imported {

// libtorch unpacks an AOTInductor package into a temporary folder, and removes that only in a
// destructor, which a server that ends never runs. This removes the files of every package that the
// process has loaded, except GPU kernels: each of those is read at its first launch.
void RemoveUnpackedPackages();

}  // namespace stillvox::imported

#endif  // STILLVOX_SERVER_MODELS_IMPORTED_UNPACKED_PACKAGE_H_
