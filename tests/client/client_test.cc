#include "stillvox/client.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <latch>
#include <numeric>
#include <set>

#include "client/library/chunk_codec.h"
#include "tests/client/scripted_server.h"

namespace stillvox::client {
namespace {

using ::testing::HasSubstr;

class ClientTest : public testing::Test {
 protected:
  ClientTest() { std::iota(voxels_.begin(), voxels_.end(), 0.0F); }

  static Client Connect(std::vector<std::string> addresses, Options options = {}) {
    options.addresses = std::move(addresses);
    options.retry.initial_backoff = absl::Milliseconds(1);
    return Client::Create(options).value();
  }

  bool Echoed(const absl::StatusOr<Result>& result) const {
    EXPECT_EQ(result.status(), absl::OkStatus());
    return result.ok() && std::ranges::all_of(result->outputs, [&](const Output& output) {
             return std::ranges::equal(output.As<float>(), voxels_);
           });
  }

  // Three chunks, the last of them short.
  std::vector<float> voxels_ = std::vector<float>(101 * 103 * 53);
  Job job_{.image = View(voxels_, {101, 103, 53})};
};

absl::Status AcceptAndWait(Peer& peer) {
  Accept(peer);
  for (v1::DenoiseRequest request; peer.read(request) && !request.has_trailer();) {
  }
  return absl::OkStatus();
}

// A server that accepts, reads nothing, and holds the call until it is destroyed.
struct StuckServer {
  ~StuckServer() { release.count_down(); }
  std::latch release{1};
  ScriptedServer server{[this](Peer& peer) {
    Accept(peer);
    release.wait();
    return absl::OkStatus();
  }};
};

TEST_F(ClientTest, RefusesAPackedJobThatItCannotUnpack) {
  const std::vector<float> image(size_t{128} * 128 * 128);
  const std::vector<uint8_t> mask(image.size(), 1);
  const Job masked{.image = View(image, {128, 128, 128}), .mask = mask};
  const auto message = [](const Job& job, const std::function<void(v1::JobAccepted&)>& change) {
    const ScriptedServer server([&](Peer& peer) {
      return Echo(peer, [&](v1::DenoiseResponse& response) {
        if (!response.has_accepted()) return;
        response.mutable_accepted()->set_packed(true);
        response.mutable_accepted()->set_stripe_key("key");
        change(*response.mutable_accepted());
      });
    });
    return Connect({server.address()}).Denoise(job).status().ToString();
  };
  EXPECT_THAT(message({.image = masked.image}, [](auto&) {}), HasSubstr("did not ask"));
  EXPECT_THAT(message(masked, [](auto& to) { to.clear_stripe_key(); }), HasSubstr("no stripes"));
  EXPECT_THAT(message(masked, [](auto& to) { to.mutable_outputs(0)->mutable_shape()->set_z(1); }),
              HasSubstr("cannot be packed"));
  EXPECT_THAT(message(masked, [](auto& to) { to.mutable_outputs(0)->set_name("residual"); }),
              HasSubstr("cannot be packed"));
}

TEST_F(ClientTest, ReturnsEveryOutputAndReportsProgress) {
  const ScriptedServer server;
  std::vector<float> own(voxels_.size());
  job_.outputs = {{"denoised"}, {"residual", {}, std::as_writable_bytes(std::span(own))}};
  job_.sigma = 2.5;
  std::vector<double> fractions;
  const auto result =
      Connect({server.address()}).Denoise(job_, {.on_progress = [&](auto progress) {
                                            fractions.push_back(progress.Fraction());
                                          }});
  ASSERT_TRUE(Echoed(result));
  EXPECT_EQ(own, voxels_);
  EXPECT_EQ(result->Find("residual")->As<float>().data(), own.data());
  EXPECT_EQ(result->sigma, 2.5);
  EXPECT_EQ(result->request_id, "scripted");
  EXPECT_TRUE(std::ranges::is_sorted(fractions));
  EXPECT_EQ(fractions.back(), 1);
}

TEST_F(ClientTest, ReusesABufferOnlyOnceItIsReleased) {
  const ScriptedServer server;
  const Client client = Connect({server.address()});
  auto first = client.Denoise(job_);
  const std::byte* memory = first->outputs[0].bytes.data();
  const auto second = client.Denoise(job_);
  EXPECT_NE(second->outputs[0].bytes.data(), memory);
  first->outputs.clear();
  EXPECT_EQ(client.Denoise(job_)->outputs[0].bytes.data(), memory);
}

TEST_F(ClientTest, RefusesArraysThatDoNotFit) {
  const ScriptedServer server;
  const Client client = Connect({server.address()});
  const auto error = [&](const Job& job) { return client.Denoise(job).status().ToString(); };
  std::vector<uint8_t> few(5);
  EXPECT_THAT(error({View(voxels_, {4, 4, 4})}), HasSubstr("4x4x4 of float32 takes 256"));
  EXPECT_THAT(error({View(voxels_, {4, 0, 4})}), HasSubstr("zero extent"));
  EXPECT_THAT(error({View(voxels_, {1UL << 40, 1UL << 40})}), HasSubstr("too large"));
  EXPECT_THAT(error({.image = job_.image, .mask = few}), HasSubstr("mask has 5 values"));
  job_.outputs = {{.destination = std::as_writable_bytes(std::span(voxels_))}};
  EXPECT_THAT(error(job_), HasSubstr("overlaps"));
  EXPECT_EQ(server.calls(), 0);
  job_.outputs = {{.destination = std::as_writable_bytes(std::span(few))}};
  EXPECT_THAT(error(job_), HasSubstr("has 5 bytes"));
}

TEST_F(ClientTest, RetriesRefusalsBeyondTheCapOnRuns) {
  const ScriptedServer server([](Peer& peer) {
    if (peer.number > 5) return Echo(peer);
    peer.push_back(1);
    return absl::UnavailableError("busy");
  });
  // Only the hint keeps this client trying.
  const auto result =
      Connect({server.address()}, {.retry = {.unreachable_timeout = {}}}).Denoise(job_);
  ASSERT_TRUE(Echoed(result));
  EXPECT_EQ(result->attempts, 6);
}

TEST_F(ClientTest, NeverReturnsADamagedResult) {
  const std::function<void(v1::DenoiseResponse&)> faults[] = {
      [](auto& message) {
        if (message.has_chunk()) message.mutable_chunk()->mutable_data()->back() ^= 1;
      },
      [](auto& message) {
        if (message.has_chunk()) message.mutable_chunk()->mutable_data()->pop_back();
      },
      [](auto& message) {
        if (message.has_summary()) message.Clear();
      }};
  for (const auto& fault : faults) {
    const ScriptedServer server([&](Peer& peer) { return Echo(peer, fault); });
    EXPECT_TRUE(absl::IsDataLoss(Connect({server.address()}).Denoise(job_).status()));
    EXPECT_EQ(server.calls(), RetryPolicy().max_runs);
  }
}

TEST_F(ClientTest, RefusesBytesBeyondAnOutput) {
  const ScriptedServer server([](Peer& peer) {
    return Echo(peer, [](auto& message) {
      if (message.has_chunk()) message.mutable_chunk()->mutable_data()->push_back(0);
    });
  });
  EXPECT_THAT(Connect({server.address()}).Denoise(job_).status().message(),
              HasSubstr("too many bytes"));
}

TEST_F(ClientTest, ReadsChunksWithUnknownFields) {
  const ScriptedServer server([](Peer& peer) {
    return Echo(peer, [](auto& message) {
      if (message.has_chunk()) message.mutable_chunk()->mutable_unknown_fields()->AddVarint(9, 1);
    });
  });
  EXPECT_TRUE(Echoed(Connect({server.address()}).Denoise(job_)));
}

TEST_F(ClientTest, DoesNotRetryABadRequest) {
  const ScriptedServer server([](Peer&) { return absl::InvalidArgumentError("sigma is -1"); });
  EXPECT_THAT(Connect({server.address()}).Denoise(job_).status().message(),
              HasSubstr(server.address() + ": sigma is -1"));
  EXPECT_EQ(server.calls(), 1);
}

TEST_F(ClientTest, BalancesAndLeavesAServerThatFails) {
  const ScriptedServer a;
  const ScriptedServer b;
  const Client both = Connect({a.address(), b.address()});
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(Echoed(both.Denoise(job_)));
  EXPECT_EQ(a.calls(), 2);

  const ScriptedServer lost([](Peer& peer) {
    AcceptAndWait(peer).IgnoreError();
    return absl::UnavailableError("device lost");
  });
  const Client client =
      Connect({"unix:" + testing::TempDir() + "none", lost.address(), a.address()});
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(Echoed(client.Denoise(job_)));
  EXPECT_GT(lost.calls(), 0);
}

TEST_F(ClientTest, SpreadsJobsOverTheAddressesOfOneName) {
  const ScriptedServer a;
  const ScriptedServer b;
  const Client client = Connect({"ipv4:" + a.address() + "," + b.address()});
  job_.image = View(std::span(voxels_).first(1), {});
  for (int i = 0; i < 10'000 && a.calls() * b.calls() == 0; ++i) {
    ASSERT_TRUE(client.Denoise(job_).ok());
  }
  EXPECT_GT(a.calls() * b.calls(), 0);
}

TEST_F(ClientTest, NamesAnUnreachableServer) {
  const std::string nobody = "unix:" + testing::TempDir() + "none";
  const absl::Status status =
      Connect({nobody}, {.retry = {.max_attempts = 3}}).Denoise(job_).status();
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_THAT(status.message(), testing::AllOf(HasSubstr(nobody), HasSubstr("cannot reach")));
}

TEST_F(ClientTest, EndsAtTheDeadline) {
  const StuckServer stuck;
  const auto result =
      Connect({stuck.server.address()}).Denoise(job_, {.timeout = absl::Milliseconds(50)});
  EXPECT_TRUE(absl::IsDeadlineExceeded(result.status())) << result.status();
}

TEST_F(ClientTest, CancelsByTokenByHandleAndByDestruction) {
  const StuckServer stuck;
  const Client client = Connect({stuck.server.address()});
  std::stop_source source;
  const CallOptions stopping{.stop = source.get_token(),
                             .on_progress = [&](auto) { source.request_stop(); }};
  EXPECT_TRUE(absl::IsCancelled(client.DenoiseAsync(job_, stopping).Wait().status()));
  EXPECT_EQ(stuck.server.calls(), 1);

  Call call = client.DenoiseAsync(job_);
  EXPECT_FALSE(call.Done());
  call.Cancel();
  EXPECT_TRUE(absl::IsCancelled(call.Wait().status()));

  absl::Status seen;
  std::ignore = client.DenoiseAsync(job_, {}, [&](const auto& result) { seen = result.status(); });
  EXPECT_TRUE(absl::IsCancelled(seen));
}

TEST_F(ClientTest, CallsRunAtOnceAndOutliveTheirClient) {
  std::latch all_arrived(4);
  const ScriptedServer server([&](Peer& peer) {
    all_arrived.arrive_and_wait();
    return Echo(peer);
  });
  std::vector<Call> calls;
  calls.reserve(4);
  for (int i = 0; i < 4; ++i) calls.push_back(Connect({server.address()}).DenoiseAsync(job_));
  for (const Call& call : calls) EXPECT_TRUE(Echoed(call.Wait()));
}

TEST_F(ClientTest, OwnConnectionsAreNotShared) {
  std::set<std::string> peers;
  const ScriptedServer server([&](Peer& peer) {
    peers.insert(peer.address);
    return Echo(peer);
  });
  const Client a = Connect({server.address()}, {.own_connection = true});
  const Client b = Connect({server.address()}, {.own_connection = true});
  EXPECT_TRUE(Echoed(a.Denoise(job_)) && Echoed(b.Denoise(job_)) && Echoed(a.Denoise(job_)));
  EXPECT_EQ(peers.size(), 2);
}

TEST_F(ClientTest, FollowsARotatedToken) {
  const ScriptedServer server(
      [](Peer& peer) { return absl::UnauthenticatedError(peer.authorization); });
  const std::string path = testing::TempDir() + "token" + server.address();
  std::ofstream(path) << "first\n";
  const Client client = Connect({server.address()}, {.token_file = path});
  EXPECT_THAT(client.Denoise(job_).status().message(), testing::EndsWith("Bearer first"));
  std::ofstream(path) << "second";
  EXPECT_THAT(client.Denoise(job_).status().message(), testing::EndsWith("Bearer second"));
  std::remove(path.c_str());
  EXPECT_THAT(client.Denoise(job_).status().message(), HasSubstr("cannot read the token file"));
  EXPECT_FALSE(Client::Create({.token = "two\nlines"}).ok());
}

TEST_F(ClientTest, ListsModelsAndChecksHealth) {
  ScriptedServer server;
  const Client client = Connect({server.address()});
  EXPECT_EQ(client.ListModels().value().at(0).version, 7);
  EXPECT_EQ(client.CheckHealth().at(0).status, absl::OkStatus());
  server.SetReady(false);
  EXPECT_THAT(client.CheckHealth().at(0).status.message(), HasSubstr("not ready"));
}

TEST(ChunkCodecTest, AgreesWithGeneratedCode) {
  for (const size_t size : {1, 122, 127, 128, 16383, 16384, 1 << 20}) {
    const std::string data(size, 'x');
    v1::DenoiseRequest request;
    ASSERT_TRUE(request.ParseFromString(EncodeChunkHead(v1::INPUT_MASK, size) + data));
    EXPECT_EQ(request.chunk().input(), v1::INPUT_MASK);
    EXPECT_EQ(request.chunk().data(), data);
    for (const uint32_t output : {0, 1, 300}) {
      v1::DenoiseResponse response;
      response.mutable_chunk()->set_output(output);
      response.mutable_chunk()->set_data(data);
      const std::string wire = response.SerializeAsString();
      const std::string_view all = wire;
      const auto head = DecodeChunkHead(std::array{all.substr(0, 2), all.substr(2)});
      ASSERT_TRUE(head);
      EXPECT_EQ(head->output, output);
      EXPECT_EQ(all.substr(head->size), data);
    }
  }
}

TEST(ClientDeathTest, OpenSslIsNotTornDownAtExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto end = [] {
    OPENSSL_init_crypto(OPENSSL_INIT_LOAD_CRYPTO_STRINGS, nullptr);
    OPENSSL_atexit([] { std::_Exit(1); });
    std::exit(0);
  };
  EXPECT_EXIT(end(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace stillvox::client
