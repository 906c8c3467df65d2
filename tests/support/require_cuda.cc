// Linked into every C++ test. With STILLVOX_REQUIRE_CUDA=1, a test fails if it is skipped for a
// reason that names a GPU or CUDA.
#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <string_view>

namespace stillvox {
namespace {

class FailSkippedCudaTests : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& test) override {
    const char* variable = std::getenv("STILLVOX_REQUIRE_CUDA");
    const std::string_view setting = variable == nullptr ? "" : variable;
    const testing::TestResult& result = *test.result();
    if (setting.empty() || setting == "0" || !result.Skipped()) return;
    std::string reason;
    for (int i = 0; i < result.total_part_count(); ++i) {
      if (result.GetTestPartResult(i).skipped()) reason += result.GetTestPartResult(i).message();
    }
    if (reason.find("GPU") != std::string::npos || reason.find("CUDA") != std::string::npos) {
      ADD_FAILURE() << "STILLVOX_REQUIRE_CUDA is set, but this CUDA test did not run: " << reason;
    }
  }
};

// GoogleTest takes ownership of the listener.
[[maybe_unused]] const bool kRegistered = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new FailSkippedCudaTests);
  return true;
}();

}  // namespace
}  // namespace stillvox
