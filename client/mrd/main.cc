// stillvox-mrd: lets scanner software that speaks MRD use a Stillvox server.
#include <CLI/CLI.hpp>
#include <cstdlib>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "client/common/connection_flags.h"
#include "client/common/memory_limit.h"
#include "client/common/stop_on_signal.h"
#include "client/library/errors.h"
#include "client/library/validate.h"
#include "client/mrd/gateway.h"
#include "proto/version.h"

namespace stillvox::client::mrd {
namespace {

constexpr char kFooter[] = R"(Parameters, which the scanner may also set:
  strength=0..1  sigma=auto|S[,S...]  noise=auto|gaussian|rician  mask=none|auto  model=NAME
  sigmascale=K  coils=0..128  gfactor=auto|wait|none  raw=false|true  frames=separate|joint
  priority=urgent|normal|low  bitsstored=1..16
  sendoriginal=false|true  sendnoisemap=false|true  sendwarnings=true|false

Example:
  stillvox-mrd --listen 192.168.2.2:9002 --server gpu-host:50051 --tls-ca ca.pem --set strength=0.8)";

absl::Status Run(const std::string& address, Options options, bool allow_plaintext,
                 const Settings& settings) {
  for (const std::string& server : options.addresses) {
    if (!UsesTls(options.tls) && !IsLocal(server) && !allow_plaintext) {
      return Invalid("images would travel to ", server,
                     " unencrypted; use --tls or --tls-ca, or accept that with --allow-plaintext");
    }
  }
  const std::stop_token stop = StopOnSignal();
  options.buffer_cache_bytes = size_t{256} << 20;
  ABSL_ASSIGN_OR_RETURN(Client patient, Client::Create(options));
  options.retry.unreachable_timeout = absl::ZeroDuration();
  options.buffer_cache_bytes = 0;
  ABSL_ASSIGN_OR_RETURN(Client impatient, Client::Create(options));
  Denoiser denoiser(std::move(patient), std::move(impatient));
  ABSL_ASSIGN_OR_RETURN(Listener listener, Listener::Create(address));
  std::cout << "listening on " << listener.address() << '\n' << std::flush;
  Serve(std::move(listener), settings, denoiser, stop);
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  CLI::App app("Denoises the images of MRD (ISMRMRD) streams from Gadgetron, FIRE or OpenRecon.",
               "stillvox-mrd");
  app.set_version_flag("--version", "stillvox-mrd " + stillvox::Version());
  app.get_formatter()->enable_footer_formatting(false);
  app.footer(kFooter);
  std::string address = "127.0.0.1:9002";
  Options options;
  Settings settings;
  bool allow_plaintext = false;

  app.add_option("--listen", address, "Where scanners connect; MRD itself is never encrypted")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  const auto set = [&](const std::string& text) {
    const size_t equals = text.find('=');
    const bool good =
        equals != std::string::npos &&
        SetParameter(text.substr(0, equals), text.substr(equals + 1), settings.defaults)
            .value_or(false);
    return good ? "" : "'" + text + "' is not one of the parameters that --help lists";
  };
  app.add_option("--set", "A parameter's default")->type_name("NAME=VALUE")->take_all()->check(set);
  app.option_defaults()->group("Limits");
  app.add_option("--max-connections", settings.max_connections, "Scanner connections at once")
      ->check(CLI::Range(1, 1000).description(""))
      ->type_name("N")
      ->capture_default_str();
  app.add_option("--connection-memory", settings.connection_memory_mib,
                 "For one connection's images")
      ->check(CLI::Range(1, 1 << 20).description(""))
      ->type_name("MIB")
      ->capture_default_str();
  const auto add_seconds = [&](const char* flag, absl::Duration& duration, const char* help) {
    const auto assign = [&duration](double seconds) { duration = absl::Seconds(seconds); };
    app.add_option_function<double>(flag, assign, help)
        ->check(CLI::Range(0.001, 1e6).description(""))
        ->type_name("SECONDS")
        ->default_str(absl::StrCat(absl::ToDoubleSeconds(duration)));
  };
  add_seconds("--volume-timeout", settings.volume_timeout,
              "Return a volume's originals after this");
  add_seconds("--idle-timeout", settings.idle_timeout,
              "Drop a scanner that neither sends nor reads");
  add_seconds("--drain-timeout", settings.drain_timeout, "Let exams go on this long after SIGTERM");
  AddConnectionFlags(app, options);
  app.add_flag("--allow-plaintext", allow_plaintext, "Reach another machine without TLS")
      ->group("Connection");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : 2;
  }

  LiveWithinMemoryLimit();
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  const absl::Status status = Run(address, options, allow_plaintext, settings);
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "stillvox-mrd: error: " << status.message() << '\n';
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace stillvox::client::mrd

int main(int argc, char** argv) { return stillvox::client::mrd::Main(argc, argv); }
