// The node's rules, without a network and with the time as an argument.
#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <random>

#include "client/node/inbox.h"
#include "client/node/outbox.h"
#include "tests/support/temp_folder.h"

namespace stillvox::client::node {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Fate = Verdict::Fate;

absl::Time At(double seconds) { return absl::UnixEpoch() + absl::Seconds(seconds); }

Address Parse(const char* text) {
  Address address = {};
  EXPECT_EQ(inet_pton(AF_INET6, text, address.data()), 1);
  return address;
}

TEST(Callers, AnEntryBindsItsTitleToItsRange) {
  Callers callers;
  for (const char* entry : {"MR 1@192.0.2.64/27", "*@2001:db8::/33", "PACS@198.51.100.7"}) {
    ASSERT_TRUE(callers.Add(entry).ok());
  }
  for (int last = 0; last < 256; ++last) {
    const Address address = Parse(("::ffff:192.0.2." + std::to_string(last)).c_str());
    EXPECT_EQ(callers.Admits(address, " MR 1 "), last >= 64 && last < 96) << last;
    EXPECT_FALSE(callers.Admits(address, "PACS"));
  }
  EXPECT_TRUE(callers.Admits(Parse("2001:db8:7fff::1"), "ANY"));
  EXPECT_FALSE(callers.Admits(Parse("2001:db8:8000::1")));
  EXPECT_FALSE(callers.Admits(Parse("::ffff:198.51.100.6")));
  for (const char* entry : {"", "@192.0.2.1", "A@", "A@7", "A@host", "A@192.0.2.1/33",
                            "A@192.0.2.1/", "A@::1/-1", "SEVENTEEN_LETTERS"}) {
    EXPECT_FALSE(callers.Add(entry).ok()) << entry;
  }
}

TEST(Exposure, EachLinkBeyondLoopbackNeedsItsGuard) {
  const auto objection = [](const Settings& settings) {
    return std::string(CheckExposure(settings).message());
  };
  const Settings local = {.forward = *ParseDestination("PACS@[::1]:104")};
  EXPECT_EQ(objection(local), "");

  Settings settings = local;
  settings.forward.host = "127.0.0.1.example";
  EXPECT_THAT(objection(settings), HasSubstr("--forward-ca"));
  settings.forward_tls.ca = "ca.pem";
  settings.server.addresses = {"gpu.example:50051"};
  EXPECT_THAT(objection(settings), HasSubstr("--tls-ca"));
  settings.server.tls.enabled = true;
  settings.listen = "0.0.0.0:11112";
  EXPECT_THAT(objection(settings), HasSubstr("--listen-cert"));
  settings.allow_plaintext = true;
  EXPECT_THAT(objection(settings), HasSubstr("--allow-unauthenticated"));
  ASSERT_TRUE(settings.callers.Add("MR1@192.0.2.7").ok());
  EXPECT_EQ(objection(settings), "");
  ASSERT_TRUE(settings.callers.Add("MR2").ok());
  EXPECT_THAT(objection(settings), HasSubstr("an address for each caller"));
  settings.listen_tls.ca = "ca.pem";
  EXPECT_EQ(objection(settings), "");
}

TEST(History, AnInstanceIsDeliveredAgainOnlyWithItsWholeSeries) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    History history(100);
    std::set<uint64_t> done;
    for (int round = 0; round < 8; ++round) {
      std::vector<uint64_t> present;
      for (uint64_t i = 0; i < 5; ++i) {
        if (random() % 3 != 0) present.push_back(i);
      }
      const History::Plan plan = history.PlanFor(1, present);
      ASSERT_EQ(plan.drop.size() + plan.denoise.size(), present.size());
      const bool is_repeat = std::ranges::equal(present, done);
      for (const uint64_t i : present) {
        const bool delivered =
            std::ranges::count(plan.denoise, i) > std::ranges::count(plan.withhold, i);
        ASSERT_EQ(delivered, is_repeat || !done.contains(i));
      }
      for (const uint64_t i : plan.denoise) history.Record({1, i}, true);
      done.insert(plan.denoise.begin(), plan.denoise.end());
    }
  }
}

TEST(History, ForgetsTheOldestSeries) {
  History history(3);
  for (const Key key : {Key{1, 1}, Key{1, 2}, Key{2, 1}, Key{2, 2}}) history.Record(key, true);
  EXPECT_THAT(history.PlanFor(1, {1}).drop, IsEmpty());
  EXPECT_THAT(history.PlanFor(2, {1}).drop, ElementsAre(1));
}

class InboxTest : public ::testing::Test {
 protected:
  InboxTest() { Restart(0); }

  void Restart(double seconds) {
    spool_.reset();
    spool_ = *Spool::Open(folder_.path() / "spool", 1 << 20);
    outbox_.emplace(*spool_, At(seconds));
    inbox_.emplace(settings_, *spool_, metrics_, outbox_->Unsent(), At(seconds));
  }

  void Add(const Instance& instance, double seconds) {
    const Path file = spool_->Work(spool_->NewNumber());
    std::ofstream(file) << "bytes";
    ASSERT_TRUE(inbox_->Add(file, instance, open_, At(seconds)).ok());
  }

  void Release(bool cut_short = false) { inbox_->Close(*std::exchange(open_, {}), cut_short); }

  void Send(const Instance& instance, double seconds) {
    Add(instance, seconds);
    Release();
  }

  // The batch that falls due at just that time.
  Batch DueAt(double seconds) {
    EXPECT_FALSE(inbox_->Next(At(seconds - 0.01)));
    return inbox_->Next(At(seconds)).value();
  }

  void ExpectEmpty() {
    EXPECT_EQ(spool_->used(), 0);
    EXPECT_TRUE(std::filesystem::is_empty(spool_->Incoming()));
  }

  static constexpr double kDay = 86400;
  static constexpr Key kFirst = {1, 1};
  static constexpr Key kSecond = {1, 2};
  static constexpr Key kPhase = {2, 1};

  stillvox::testing::TempFolder folder_;
  Settings settings_;
  Metrics metrics_;
  std::unique_ptr<Spool> spool_;
  std::optional<Outbox> outbox_;
  std::optional<Inbox> inbox_;
  std::optional<uint64_t> open_;
};

TEST_F(InboxTest, EachArrivalStartsTheQuietTimeAnew) {
  Send({kFirst}, 0);
  Send({kSecond}, 9);
  Send({kSecond}, 18);
  const Batch batch = DueAt(28);
  EXPECT_THAT(batch.sources, ElementsAre(kFirst, kSecond));
  inbox_->Finish(batch, {{kFirst, Fate::kDenoised}, {kSecond, Fate::kLeftOut}}, At(28));
  ExpectEmpty();
}

TEST_F(InboxTest, AnOpenAssociationHoldsOnlyTheGroupThatItIsSending) {
  Add({kFirst, 1}, 0);
  EXPECT_FALSE(inbox_->Next(At(1000)));
  Add({kPhase, 2}, 1000);
  EXPECT_THAT(inbox_->Next(At(2000))->sources, ElementsAre(kFirst));
}

TEST_F(InboxTest, ASeriesThatWasCutShortWaitsLonger) {
  Add({kFirst}, 0);
  Release(/*cut_short=*/true);
  DueAt(30);
  Send({kSecond}, 30);
  DueAt(40);
}

TEST_F(InboxTest, ASeriesThatAnnouncesMoreWaitsLonger) {
  Send({.key = kFirst, .series_size = 2}, 0);
  DueAt(30);
  Send({.key = kSecond, .series_size = 2}, 30);
  DueAt(40);
}

TEST_F(InboxTest, AnIncompleteSeriesKeepsItsPhaseUntilBothAreGivenUp) {
  Send({kFirst}, 0);
  Send({kPhase}, 0);
  const Fates fates = {{kFirst, Fate::kHeld}, {kPhase, Fate::kLeftOut}};
  inbox_->Finish(DueAt(10), fates, At(10));
  EXPECT_EQ(inbox_->backlog(At(10)).held, 2);
  const Batch last = DueAt(10 + kDay);
  EXPECT_THAT(last.sources, ElementsAre(kFirst, kPhase));
  inbox_->Finish(last, fates, At(10 + kDay));
  ExpectEmpty();
}

TEST_F(InboxTest, FailuresBackOffButAnOutageNeverEndsASeries) {
  Send({kFirst}, 0);
  for (const double time : {10, 11, 13, 17}) inbox_->Finish(DueAt(time), {}, At(time));
  for (const double time : {25.0, 2 * kDay, 9 * kDay}) {
    inbox_->Finish(inbox_->Next(At(time)).value(), {{kFirst, Fate::kPostponed}}, At(time));
  }
  EXPECT_THAT(inbox_->Next(At(9 * kDay))->sources, ElementsAre(kFirst));
}

TEST_F(InboxTest, AnInstanceThatComesDuringABatchIsKept) {
  Send({kFirst}, 0);
  const Batch batch = DueAt(10);
  Send({kSecond}, 11);
  inbox_->Finish(batch, {{kFirst, Fate::kDenoised}}, At(12));
  EXPECT_THAT(DueAt(21).sources, ElementsAre(kSecond));
}

TEST_F(InboxTest, ARestartDropsSourcesWhoseResultsWereCommitted) {
  Send({kFirst}, 0);
  Send({kPhase}, 0);
  ASSERT_TRUE(MakeFolder(spool_->Parcel(5)).ok());
  std::ofstream(spool_->Parcel(5) / kFirst.FileName()) << "result";
  std::ofstream(spool_->Work(6)) << "half an instance";
  const int64_t used = spool_->used();
  Restart(100);
  EXPECT_THAT(DueAt(110).sources, ElementsAre(kPhase));
  EXPECT_THAT(outbox_->Next(At(100))->unsent, ElementsAre(kFirst));
  EXPECT_TRUE(std::filesystem::is_empty(spool_->Work()));
  EXPECT_EQ(spool_->used(), used);
}

}  // namespace
}  // namespace stillvox::client::node
