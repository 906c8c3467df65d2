#include "server/schedule/job_spec.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

constexpr size_t kMaxNameLength = 64;

}  // namespace

std::vector<Control> ControlsOf(const JobSpec& spec) {
  std::vector<Control> controls;
  if (spec.volume_sigmas) controls.push_back(Control::kVolumeSigmas);
  if (spec.coils != 0) controls.push_back(Control::kCoils);
  if (spec.g_factor != MapMode::kNone) controls.push_back(Control::kGFactor);
  if (spec.sigma_scale != 1) controls.push_back(Control::kSigmaScale);
  if (spec.frame_mode == FrameMode::kJoint) controls.push_back(Control::kJointFrames);
  return controls;
}

bool IsPlainName(std::string_view text) {
  return !text.empty() && text.size() <= kMaxNameLength && std::ranges::all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  });
}

std::string Quoted(std::string_view text) {
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, kMaxNameLength)),
                      text.size() > kMaxNameLength ? "...'" : "'");
}

}  // namespace stillvox
