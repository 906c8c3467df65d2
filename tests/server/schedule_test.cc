#include <gmock/gmock.h>

#include <deque>
#include <map>
#include <random>
#include <string>

#include "server/schedule/memory_budget.h"
#include "server/schedule/tile_queue.h"

namespace stillvox {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using enum MemoryBudget::Answer;

TEST(MemoryBudgetTest, OneJobOfASizeWaitsAndTheRestAreRefused) {
  MemoryBudget budget(800);
  EXPECT_EQ(budget.Request(1, 400, false), kGranted);
  EXPECT_EQ(budget.Request(2, 400, false), kWaiting);
  EXPECT_EQ(budget.Request(3, 401, false), kRefused);
  EXPECT_THAT(budget.Release(1), ElementsAre(2));
  EXPECT_EQ(budget.reserved(), 400);
}

TEST(MemoryBudgetTest, SmallJobsPassAWaiterOnlyWhileItWouldStillFit) {
  MemoryBudget budget(800);
  ASSERT_EQ(budget.Request(1, 300, false), kGranted);
  ASSERT_EQ(budget.Request(2, 600, false), kWaiting);
  EXPECT_EQ(budget.Request(3, 60, false), kGranted);
  EXPECT_EQ(budget.Request(4, 60, false), kWaiting);
  EXPECT_THAT(budget.Release(3), ElementsAre(4));
  EXPECT_THAT(budget.Release(1), ElementsAre(2));
}

TEST(MemoryBudgetTest, ATinyJobPassesAWaiterThatHasToWaitAnyway) {
  for (const bool urgent : {false, true}) {
    MemoryBudget budget(800);
    ASSERT_EQ(budget.Request(1, 10, urgent), kGranted);
    ASSERT_EQ(budget.Request(2, 795, false), kWaiting);
    EXPECT_EQ(budget.Request(3, 5, false), kGranted);
    EXPECT_EQ(budget.Request(4, 200, false), kWaiting);
    EXPECT_EQ(budget.Request(5, 5, false), kGranted);
    // From now on the waiter waits only for those that passed it, so no more may.
    EXPECT_THAT(budget.Release(1), IsEmpty());
    EXPECT_EQ(budget.Request(6, 5, false), kWaiting);
    EXPECT_EQ(budget.Request(7, 5, true), kWaiting);
    EXPECT_THAT(budget.Release(3), IsEmpty());
    EXPECT_THAT(budget.Release(5), ElementsAre(2, 7));
  }
}

TEST(MemoryBudgetTest, AnUrgentJobFindsRoomOnAFullServer) {
  MemoryBudget budget(800);
  ASSERT_EQ(budget.Request(1, 700, false), kGranted);
  EXPECT_EQ(budget.Request(2, 100, false), kWaiting);
  EXPECT_EQ(budget.Request(3, 100, true), kGranted);
  EXPECT_EQ(budget.Request(4, 100, true), kWaiting);
  EXPECT_THAT(budget.Release(2), IsEmpty());
  EXPECT_THAT(budget.Release(3), ElementsAre(4));
}

TEST(MemoryBudgetTest, NeverOverdrawsAndStarvesNobody) {
  std::mt19937 random(1);
  MemoryBudget budget(1000);
  std::deque<MemoryBudget::Ticket> running;
  std::map<MemoryBudget::Ticket, int> waiting_since;
  int largest_served = 0;
  for (int step = 1; step < 20'000; ++step) {
    const int64_t bytes = step % 50 == 0 ? 1000 : 1 + random() % 60;
    const MemoryBudget::Answer answer = budget.Request(step, bytes, random() % 3 == 0);
    if (answer == kGranted) running.push_back(step);
    if (answer == kWaiting) waiting_since[step] = step;
    if (step % 3 == 0 && !running.empty()) {
      for (const MemoryBudget::Ticket ticket : budget.Release(running.front())) {
        running.push_back(ticket);
        waiting_since.erase(ticket);
        if (ticket % 50 == 0) ++largest_served;
      }
      running.pop_front();
    }
    ASSERT_LE(budget.reserved(), 1000);
    ASSERT_TRUE(waiting_since.empty() || step - waiting_since.begin()->second < 2000) << step;
  }
  EXPECT_GT(largest_served, 10);
}

class TileQueueTest : public ::testing::Test {
 protected:
  // A series with one tile for each frame.
  TileQueue::Entry& Offer(char name, Priority priority, uint64_t tiles, uint64_t side = 8) {
    const JobSpec spec{.x = side, .y = side, .z = side, .frames = tiles, .priority = priority};
    TileQueue::Entry& entry = entries_[name];
    entry.plan = &plans_.emplace_back(*PlanJob(spec, {1, 0, 1 << 24}, {}));
    queue_.Offer(entry, tiles);
    return entry;
  }

  // The job of each tile of the next batches, with a space after each batch if `tiles` is not 1.
  std::string Next(int batches, const BatchLimits& limits = {1 << 30, 1}) {
    std::string names;
    for (int i = 0; i < batches; ++i) {
      for (const TileQueue::Pick& pick : queue_.NextBatch(limits)) {
        for (const auto& [name, entry] : entries_) names.append(&entry == pick.entry, name);
      }
      names.append(limits.tiles != 1, ' ');
    }
    return names;
  }

  std::deque<JobPlan> plans_;
  std::map<char, TileQueue::Entry> entries_;
  TileQueue queue_;
};

TEST_F(TileQueueTest, HigherPrioritiesOvertakeAtOnceAndLowerOnesStillAdvance) {
  Offer('l', Priority::kLow, 99);
  EXPECT_EQ(Next(1), "l");
  Offer('n', Priority::kNormal, 99);
  EXPECT_EQ(Next(8), "nnnnnnnn");
  Offer('u', Priority::kUrgent, 18);
  EXPECT_EQ(Next(22), "uuuuuuuuluuuuuuuunuunn");
}

TEST_F(TileQueueTest, ABatchMixesJobsOfOnePriorityAndModelWithinItsLimits) {
  Offer('a', Priority::kNormal, 2);
  Offer('m', Priority::kNormal, 1).model = this;
  Offer('B', Priority::kNormal, 2, 16);
  Offer('c', Priority::kNormal, 4);
  Offer('l', Priority::kLow, 1);
  EXPECT_EQ(Next(6, {6 * 512, 5}), "aaccc m B B c l ");
  EXPECT_EQ(queue_.tiles(), 0);
}

TEST_F(TileQueueTest, PaddingCountsInABatch) {
  const JobSpec line{.x = 8192, .y = 1, .z = 1, .frames = 32};
  for (const TileRule rule : {TileRule{4, 8, 1 << 22}, TileRule{1, 0, 1 << 22, {8192, 4, 4}}}) {
    TileQueue::Entry& entry = entries_['a'] = {&plans_.emplace_back(*PlanJob(line, rule, {}))};
    queue_.Offer(entry, 32);
    EXPECT_EQ(Next(1, {1 << 18, 32}), "aa ");
    queue_.Remove(entry);
  }
}

TEST_F(TileQueueTest, AHugeJobTakesTurnsWithThoseBehindIt) {
  Offer('H', Priority::kNormal, 5, 256);
  Offer('s', Priority::kNormal, 2);
  EXPECT_EQ(Next(7), "HHssHHH");
}

TEST_F(TileQueueTest, ARemovedJobGivesNoTile) {
  TileQueue::Entry& gone = Offer('a', Priority::kNormal, 5);
  Offer('b', Priority::kNormal, 1);
  EXPECT_EQ(Next(1), "a");
  queue_.Remove(gone);
  EXPECT_EQ(queue_.tiles(), 1);
  EXPECT_EQ(Next(3), "b");
}

TEST(JobPlanTest, ATileWaitsForEveryChannelAndForAScaleThatIsMeasured) {
  Signature signature{.sigma = SigmaUse::kNone, .input_channels = 3, .maps = {{"a", 1}, {"b", 4}}};
  JobSpec spec{.x = 8, .y = 8, .z = 16, .channels = 3, .frames = 2, .outputs = {{"b"}}};
  const TileRule cubes{1, 0, 512, {8, 8, 8}};
  const JobPlan plan = *PlanJob(spec, cubes, signature);
  EXPECT_EQ(plan.tiles(), 4);
  EXPECT_EQ(plan.TilesWithin(39), 0);
  EXPECT_EQ(plan.TilesWithin(40), 1);
  EXPECT_EQ(plan.TilesWithin(87), 2);
  EXPECT_EQ(plan.SlicesFinishedBy(1, plan.outputs[0]), 8);
  EXPECT_EQ(plan.SlicesFinishedBy(2, plan.outputs[0]), 64);
  EXPECT_EQ(plan.outputs[0].region.bytes, 4 * 512 * 4 * 4);

  signature.needs_intensity_scale = true;
  EXPECT_EQ(PlanJob(spec, cubes, signature)->TilesWithin(47), 0);
  EXPECT_EQ(PlanJob(spec, cubes, signature)->TilesWithin(48), 2);
  spec.intensity_scale = 100;
  EXPECT_EQ(PlanJob(spec, cubes, signature)->TilesWithin(47), 1);
}

}  // namespace
}  // namespace stillvox
