#include "server/app/flags.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <string_view>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "proto/version.h"

namespace stillvox {
namespace {

// How one kind of value is read. `parse` stores it, or returns false.
struct Value {
  const char* type;
  std::string expectation;
  std::function<bool(std::string_view)> parse;
};

Value Text(std::string& to, const char* type) {
  return {type, "", [&to](std::string_view text) { return to = text, true; }};
}

template <typename Integer>
Value Count(Integer& to, Integer most) {
  return {"N", absl::StrCat("a whole number from 1 to ", most), [&to, most](std::string_view text) {
            return absl::SimpleAtoi(text, &to) && to >= 1 && to <= most;
          }};
}

Value Size(int64_t& to) {
  return {"BYTES", "a positive size such as 65536, 512MiB or 8GB", [&to](std::string_view text) {
            absl::ConsumeSuffix(&text, "B");
            const double base = absl::ConsumeSuffix(&text, "i") ? 1024 : 1000;
            const size_t prefix =
                text.empty() ? std::string_view::npos : std::string_view("KMGT").find(text.back());
            const bool has_prefix = prefix != std::string_view::npos;
            double number = 0;
            if (!absl::SimpleAtod(text.substr(0, text.size() - has_prefix), &number)) return false;
            if (has_prefix) number *= std::pow(base, prefix + 1);
            if (!(number >= 1 && number < 1e18)) return false;
            to = static_cast<int64_t>(number);
            return true;
          }};
}

Value Duration(Seconds& to) {
  return {"TIME", "a time from 1ms to 240h, such as 500ms, 30s or 2m",
          [&to](std::string_view text) {
            absl::Duration time;
            if (!absl::ParseDuration(text, &time)) return false;
            to = Seconds(absl::ToDoubleSeconds(time));
            return time >= absl::Milliseconds(1) && time <= absl::Hours(240);
          }};
}

bool ParseAddress(std::string_view text, Address& to) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || colon == 0) return false;
  to.host = text.substr(0, colon);
  const bool bracketed = to.host.starts_with('[') && to.host.ends_with(']');
  const bool plain = std::ranges::all_of(
      to.host, [](char c) { return absl::ascii_isalnum(c) || c == '.' || c == '-'; });
  return (bracketed || plain) && absl::SimpleAtoi(text.substr(colon + 1), &to.port) &&
         to.port >= 0 && to.port <= 65535;
}

Value HostPort(Address& to) {
  return {"HOST:PORT", "HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051",
          [&to](std::string_view text) { return ParseAddress(text, to); }};
}

Value HostPortOrOff(std::optional<Address>& to) {
  return {"HOST:PORT", "HOST:PORT or off", [&to](std::string_view text) {
            to.reset();
            return text == "off" || ParseAddress(text, to.emplace());
          }};
}

Value Level(LogLevel& to) {
  return {"LEVEL", "info, warning or error", [&to](std::string_view text) {
            const auto* name = std::ranges::find(kLogLevelNames, text);
            if (name == std::end(kLogLevelNames)) return false;
            to = static_cast<LogLevel>(name - kLogLevelNames);
            return true;
          }};
}

Value PrecisionName(Precision& to) {
  return {"NAME", "auto, fp8 or fp16", [&to](std::string_view text) {
            const std::optional<Precision> named = PrecisionNamed(text);
            to = named.value_or(to);
            return named.has_value();
          }};
}

std::string VariableOf(std::string_view flag) {
  return "STILLVOX_SERVER_" +
         absl::AsciiStrToUpper(absl::StrReplaceAll(flag.substr(2), {{"-", "_"}}));
}

// CLI11 ignores a variable that fails one of its validators, so values are checked here instead.
void AddFlags(CLI::App& app, Settings& s) {
  std::string group;
  const auto add = [&](const std::string& flag, const Value& value, const std::string& help) {
    const auto store = [flag, value](const std::string& text) {
      if (value.parse(text)) return;
      throw CLI::ValidationError(absl::StrCat(flag, " (or ", VariableOf(flag), ") is ",
                                              Quoted(text), "; it must be ", value.expectation));
    };
    app.add_option_function<std::string>(flag, store, help)
        ->type_name(value.type)
        ->envname(VariableOf(flag))
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
        ->group(group);
  };
  const auto add_switch = [&](const std::string& flag, bool& to, const std::string& help) {
    app.add_flag(flag, to, help)->envname(VariableOf(flag))->group(group);
  };

  group = "Network";
  add("--listen", HostPort(s.listen),
      "The gRPC address; port 0 takes a free one [127.0.0.1:50051]");
  add("--metrics-listen", HostPortOrOff(s.metrics_listen),
      "The address of /metrics, or off [127.0.0.1:9464]");
  add("--shared-memory", Text(s.shared_memory, "SOCKET"),
      "Also take jobs in shared memory, through a Unix socket at this path or @NAME [off]");
  add("--max-connection-age", Duration(s.max_connection_age),
      "Have clients reconnect this often, so that they find new replicas [never]");

  group = "Models";
  add("--models", Text(s.models, "DIR"), "A folder of models [the bundled ones]");
  add("--default-model", Text(s.default_model, "NAME"),
      "The model for jobs that name none [default, or the only one at the start]");
  add("--reload-interval", Duration(s.reload_interval),
      "How often to look for changed models, tokens and certificates [10s]");

  group = "Computing";
  add("--device", Text(s.device, "DEVICE"), "auto, cpu, or cuda:N with commas between [auto]");
  add("--precision", PrecisionName(s.precision),
      "How much of the network a Hopper GPU computes in 8 bits: auto, fp8 or fp16 [auto]");
  add("--workers-per-device", Count(s.engine.workers_per_device, 64),
      "Batches in flight on each device [as many as fit on a GPU, up to 3; 1 on the CPU]");
  add("--max-batch-voxels", Count<int64_t>(s.engine.batch.voxels, 1 << 26),
      "The most voxels in a batch of several tiles [4194304 on a GPU, 262144 on the CPU]");
  add("--max-batch-tiles", Count<int64_t>(s.engine.batch.tiles, 4096),
      "The most tiles in a batch; 1 turns batching off [32]");
  add("--watchdog-timeout", Duration(s.engine.watchdog_timeout),
      "Exit if a batch takes longer than this [20s on a GPU, 15m on the CPU]");

  group = "Limits";
  add("--memory-budget", Size(s.memory_budget),
      "Host memory for the inputs and results of all jobs [half of what there is]");
  add("--max-calls", Count<int64_t>(s.max_calls, 1 << 20), "The most open calls [1024]");
  add("--stall-timeout", Duration(s.stall.timeout),
      "End a call whose client falls this far behind --min-transfer-rate [30s]");
  add("--min-transfer-rate", Size(s.stall.min_bytes_per_second), "Bytes a second [32KiB]");
  add("--drain-timeout", Duration(s.drain_timeout),
      "How long admitted jobs may take after SIGTERM [2m]");
  add("--exit-with-parent", Count(s.parent, 1 << 22),
      "Exit at once when the process with this id, which started the server, has ended [never]");

  group = "Security";
  add("--tls-cert", Text(s.tls_cert, "FILE"), "The server's certificate chain, as PEM");
  add("--tls-key", Text(s.tls_key, "FILE"), "Its private key");
  add("--tls-client-ca", Text(s.tls_client_ca, "FILE"),
      "Demand a client certificate from one of these authorities");
  add("--token-file", Text(s.token_file, "FILE"), "Demand one of these bearer tokens, one a line");
  add_switch("--allow-plaintext", s.allow_plaintext, "Serve without TLS beyond loopback");
  add_switch("--allow-unauthenticated", s.allow_unauthenticated,
             "Serve without tokens or client certificates beyond loopback");

  group = "Logging";
  add("--log-level", Level(s.log_level), "info, warning or error [info]");
}

std::string BundledModels() {
  std::error_code error;
  const auto program = std::filesystem::read_symlink("/proc/self/exe", error);
  return program.parent_path().parent_path() / "share/stillvox/models";
}

}  // namespace

std::variant<Settings, int> ParseFlags(int argc, const char* const* argv) {
  Settings settings;
  settings.models = BundledModels();
  settings.memory_budget = AvailableMemory() / 2;

  CLI::App app("Denoises 3D MRI for gRPC clients.", "stillvox-server");
  app.set_version_flag("--version", "stillvox-server " + Version());
  AddFlags(app, settings);
  std::string fault;
  try {
    app.parse(argc, argv);
    fault = CheckSettings(settings).message();
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    fault = error.what();
  }
  if (fault.empty()) return settings;
  std::fprintf(stderr, "stillvox-server: %s\n", fault.c_str());
  return kUsageExitCode;
}

}  // namespace stillvox
