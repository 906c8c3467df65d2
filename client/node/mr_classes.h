#ifndef STILLVOX_CLIENT_NODE_MR_CLASSES_H_
#define STILLVOX_CLIENT_NODE_MR_CLASSES_H_

#include <algorithm>
#include <array>
#include <string_view>

#include "dcmtk/dcmdata/dcuid.h"

namespace stillvox::client::node {

// The SOP classes that are denoised. A result has its source's.
inline constexpr std::array<std::string_view, 3> kMrClasses = {
    UID_MRImageStorage, UID_EnhancedMRImageStorage, UID_LegacyConvertedEnhancedMRImageStorage};

inline bool IsMrClass(std::string_view uid) { return std::ranges::count(kMrClasses, uid) > 0; }

}  // namespace stillvox::client::node

#endif  // STILLVOX_CLIENT_NODE_MR_CLASSES_H_
