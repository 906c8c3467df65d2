// stillvox-dicom: a DICOM node that denoises what scanners and archives send it.
#include <CLI/CLI.hpp>
#include <cstdlib>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "client/common/connection_flags.h"
#include "client/common/stop_on_signal.h"
#include "client/dicom/toolkit.h"
#include "client/library/errors.h"
#include "client/node/children.h"
#include "client/node/node.h"
#include "client/node/tls.h"
#include "proto/version.h"
#include "stillvox/client.h"

namespace stillvox::client::node {
namespace {

constexpr char kFooter[] = R"(Example:
  stillvox-dicom --listen 127.0.0.1:11112 --server 127.0.0.1:50051 --forward PACS@127.0.0.1:4242 --spool spool)";

// A child that speaks DICOM holds the attributes of one instance, and never its pixels.
constexpr int64_t kNetworkChildMib = 1024;

// A flag whose text goes to `take`, which returns a status.
template <typename Take>
CLI::Option* AddParsed(CLI::App& app, const char* flag, const char* type, const std::string& help,
                       Take take) {
  const auto check = [take](const std::string& text) { return std::string(take(text).message()); };
  return app.add_option(flag, help)->type_name(type)->check(check);
}

void AddAddresses(CLI::App& app, Settings& settings) {
  app.add_option("--listen", settings.listen, "Where callers connect, under any called AE title")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  AddParsed(app, "--forward", "AE@HOST:PORT", "Where results go", [&](const std::string& text) {
    const absl::StatusOr<Destination> destination = ParseDestination(text);
    settings.forward = destination.value_or(Destination{});
    return destination.status();
  })->required();
  app.add_option("--spool", settings.spool, "A folder for the node alone, on a lasting disk")
      ->type_name("FOLDER")
      ->required();
  AddParsed(app, "--ae-title", "AE", "The title under which results are sent",
            [&](const std::string& text) {
              const absl::StatusOr<std::string> title = ParseAeTitle(text);
              settings.ae_title = title.value_or("");
              return title.status();
            })
      ->default_str(settings.ae_title);
  app.add_option("--metrics-listen", settings.metrics_listen, "Where Prometheus finds /metrics")
      ->type_name("HOST:PORT")
      ->capture_default_str();
}

void AddSeries(CLI::App& app, Settings& settings) {
  app.option_defaults()->group("Series");
  AddParsed(app, "--take", "KEYWORD=PATTERN", "Denoise only series that meet one of these rules",
            [&](const std::string& text) { return settings.rule.Take(text); })
      ->take_all();
  AddParsed(app, "--skip", "KEYWORD=PATTERN", "Drop series that meet one of these",
            [&](const std::string& text) { return settings.rule.Skip(text); })
      ->take_all();
  app.add_flag("--derived", settings.derived, "Also denoise scans that are marked as derived");
  Job& job = settings.job;
  app.add_option("--model", job.model, "Instead of the server's default")->type_name("NAME");
  app.add_option("--strength", job.strength, "From 0 (the input) to 1 (the model's result)")
      ->check(CLI::Range(0.0, 1.0).description(""))
      ->type_name("S")
      ->capture_default_str();
  app.add_option("--sigma-scale", job.sigma_scale, "Multiplies the estimated noise level")
      ->check(CLI::Range(0.01, 100.0).description(""))
      ->type_name("K")
      ->capture_default_str();
  const auto set_frames = [&job](const std::string& mode) {
    job.frame_mode = mode == "joint" ? FrameMode::kJointIfSupported : FrameMode::kSeparate;
  };
  app.add_option_function<std::string>("--frames", set_frames, "How to denoise a series' volumes")
      ->check(CLI::IsMember({"joint", "separate"}).description(""))
      ->type_name("joint|separate")
      ->default_str("joint");
}

void AddSecurity(CLI::App& app, Settings& settings) {
  app.option_defaults()->group("Security");
  AddParsed(app, "--allow", "AE[@ADDRESS[/BITS]]", "Admit only these callers; the title * is any",
            [&](const std::string& text) { return settings.callers.Add(text); })
      ->take_all();
  const auto add_file = [&](const char* flag, std::string& file, const char* help) {
    return app.add_option(flag, file, help)->type_name("FILE");
  };
  auto* cert = add_file("--listen-cert", settings.listen_tls.cert, "Speak TLS to callers");
  auto* key = add_file("--listen-key", settings.listen_tls.key, "That certificate's key");
  cert->needs(key);
  key->needs(cert);
  add_file("--listen-client-ca", settings.listen_tls.ca, "Demand certificates from this authority")
      ->needs(cert);
  auto* ca = add_file("--forward-ca", settings.forward_tls.ca,
                      "Speak TLS to the destination, and verify it with this authority");
  cert = add_file("--forward-cert", settings.forward_tls.cert, "Show the destination this");
  key = add_file("--forward-key", settings.forward_tls.key, "That certificate's key");
  cert->needs(key, ca);
  key->needs(cert);
  app.add_flag("--allow-plaintext", settings.allow_plaintext, "Talk to other machines without TLS");
  app.add_flag("--allow-unauthenticated", settings.allow_unauthenticated,
               "Listen beyond loopback for any caller");
}

void AddLimits(CLI::App& app, Settings& settings) {
  app.option_defaults()->group("Limits");
  const auto add_seconds = [&](const char* flag, absl::Duration& duration, double least,
                               const char* help) {
    const auto assign = [&duration](double seconds) { duration = absl::Seconds(seconds); };
    app.add_option_function<double>(flag, assign, help)
        ->check(CLI::Range(least, 1e6).description(""))
        ->type_name("SECONDS")
        ->default_str(absl::StrCat(absl::ToDoubleSeconds(duration)));
  };
  add_seconds("--quiet-time", settings.quiet_time, 0, "A series is complete after this silence");
  add_seconds("--hold-time", settings.hold_time, 0, "Keep an incomplete or failing series so long");
  add_seconds("--idle-timeout", settings.idle_timeout, 1, "Drop a silent caller or destination");
  add_seconds("--drain-timeout", settings.drain_timeout, 0, "Let callers go on after SIGTERM");
  const auto add_count = [&](const char* flag, auto& value, int least, int most, const char* type,
                             const char* help) {
    app.add_option(flag, value, help)
        ->check(CLI::Range(least, most).description(""))
        ->type_name(type)
        ->capture_default_str();
  };
  add_count("--max-connections", settings.max_connections, 1, 256, "N", "Associations at once");
  add_count("--max-spool", settings.max_spool_mib, 1, 1 << 30, "MIB", "Refuse instances past this");
  add_count("--series-memory", settings.series_memory_mib, 512, 1 << 30, "MIB",
            "For the process that reads and writes a series");
}

absl::Status RunChild(const std::string& role, const Settings& settings) {
  const bool denoises = role == "denoise";
  ABSL_ASSIGN_OR_RETURN(const Channel node,
                        BecomeChild(denoises ? settings.series_memory_mib : kNetworkChildMib));
  const absl::Status status = denoises            ? RunDenoiser(settings, node)
                              : role == "receive" ? RunReceiver(settings, node)
                                                  : RunSender(settings, node);
  // The node kills a child whose channel has closed, so this cannot wait until then.
  if (!status.ok()) LOG(WARNING) << status.message();
  return absl::OkStatus();
}

absl::Status Run(const Settings& settings, const CommandLine& command) {
  const std::stop_token stop = StopOnSignal();
  ABSL_RETURN_IF_ERROR(CheckExposure(settings));
  // The children read these files again; a mistake in them should show now.
  ABSL_RETURN_IF_ERROR(ListeningTls(settings).status());
  ABSL_RETURN_IF_ERROR(ForwardingTls(settings).status());
  ABSL_RETURN_IF_ERROR(Client::Create(settings.server).status());
  return RunNode(settings, command, stop);
}

int Finish(const absl::Status& status) {
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "stillvox-dicom: error: " << status.message() << '\n';
  return EXIT_FAILURE;
}

int Main(int argc, char** argv) {
  if (const absl::Status status = dicom::InitialiseToolkit(); !status.ok()) return Finish(status);
  CLI::App app("Receives MR series by DICOM, denoises them through a server, and sends them on.",
               "stillvox-dicom");
  app.set_version_flag("--version", "stillvox-dicom " + stillvox::Version());
  app.get_formatter()->enable_footer_formatting(false);
  app.footer(kFooter);
  Settings settings;
  settings.server.buffer_cache_bytes = 0;
  std::string role;
  app.add_option("--child", role)->group("")->check(CLI::IsMember({"receive", "denoise", "send"}));
  AddAddresses(app, settings);
  AddSeries(app, settings);
  AddSecurity(app, settings);
  AddLimits(app, settings);
  AddConnectionFlags(app, settings.server);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : 2;
  }

  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  return Finish(role.empty() ? Run(settings, {argv, argv + argc}) : RunChild(role, settings));
}

}  // namespace
}  // namespace stillvox::client::node

int main(int argc, char** argv) { return stillvox::client::node::Main(argc, argv); }
