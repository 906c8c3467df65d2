#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "client/load/rate_search.h"
#include "tests/support/temp_folder.h"

namespace stillvox::load {
namespace {

TEST(DistributionTest, QuantilesAreNearestRanks) {
  std::vector<double> values(100);
  std::iota(values.rbegin(), values.rend(), 1);
  const Distribution distribution(values);
  EXPECT_EQ(distribution.Quantile(0), 1);
  EXPECT_EQ(distribution.Quantile(0.5), 50);
  EXPECT_EQ(distribution.Quantile(0.99), 99);
  EXPECT_EQ(distribution.Quantile(0.991), 100);
  EXPECT_TRUE(std::isnan(Distribution().Quantile(0.5)));
}

TEST(SummaryTest, RefusalsCountAgainstTheTargetAndCancellationsDoNot) {
  std::deque<Workload> workloads;
  workloads.emplace_back(*ParseJobKind("2"), 1, 1);
  std::vector<Sample> samples(10, {.outcome = Outcome::kOk, .latency = 0.5});
  samples.push_back({.outcome = Outcome::kCancelled});
  EXPECT_EQ(Summarize({}, samples, workloads).strict_p99, 500);
  samples.push_back({.outcome = Outcome::kRefused});
  EXPECT_EQ(Summarize({}, samples, workloads).strict_p99, INFINITY);
}

TEST(WorkloadTest, SendsTheImageAndTheMaskOfItsFiles) {
  const testing::TempFolder folder;
  const std::string image = folder.path() / "image";
  const std::string mask = folder.path() / "mask";
  std::ofstream(image) << "abcdefgh";
  std::ofstream(mask) << "xy";
  const JobKind kind = *ParseJobKind("2x1x1x2,type=int16,image=" + image + ",mask=" + mask);
  const Workload workload(kind, 3, 1, *ReadJobFiles(kind));
  const client::Job job = workload.MakeJob(0);
  EXPECT_EQ(workload.inputs(), 1);
  EXPECT_TRUE(std::ranges::equal(job.image.bytes, std::as_bytes(std::span("abcdefgh", 8))));
  EXPECT_TRUE(std::ranges::equal(job.mask, std::string_view("xy")));
  EXPECT_FALSE(job.automatic_mask);
  EXPECT_TRUE(Workload(*ParseJobKind("2,mask=auto"), 1, 1).MakeJob(0).automatic_mask);
}

TEST(RateSearchTest, FindsTheKneeFromAboveAndBelow) {
  // A queue that serves 100 jobs a second, whose p99 reaches 50 ms at 80.
  const auto queue = [](const Plan& plan) {
    return Summary{.plan = plan,
                   .all = {.jobs_per_second = 100},
                   .strict_p99 = plan.rate < 100 ? 1000 / (100 - plan.rate) : INFINITY};
  };
  for (const double start : {0, 7, 900}) {
    const Report report = *SearchRate({.rate = start}, 50, 12, queue);
    EXPECT_LE(report.main_run().plan.rate, 80);
    EXPECT_GE(report.main_run().plan.rate, 76);
  }
}

}  // namespace
}  // namespace stillvox::load
