// The child that denoises one batch through the server.
#include <map>

#include "absl/log/log.h"
#include "client/dicom/folder.h"
#include "client/library/errors.h"
#include "client/node/children.h"
#include "client/node/messages.h"
#include "client/node/spool.h"
#include "stillvox/client.h"

namespace stillvox::client::node {
namespace {

using Fate = Verdict::Fate;
using dicom::Outcome;

constexpr absl::Duration kListTimeout = absl::Seconds(10);
// Only for a server that hangs: a long series on a CPU takes hours.
constexpr absl::Duration kJobTimeout = absl::Hours(12);

void Tell(const Channel& node, const std::vector<Key>& keys, Fate fate) {
  auto remaining = static_cast<uint32_t>(keys.size());
  for (const Key& key : keys) node.Send(Verdict{key, fate, --remaining});
}

// Names the model and its version in the job, since the results' UIDs depend on them.
absl::StatusOr<Job> PinModel(const Client& client, Job job) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<ModelInfo> models,
                        client.ListModels({.timeout = kListTimeout}));
  const ModelInfo* chosen = nullptr;
  for (const ModelInfo& model : models) {
    const bool fits = job.model.empty() ? model.is_default : model.name == job.model;
    if (fits && (chosen == nullptr || model.version > chosen->version)) chosen = &model;
  }
  if (chosen == nullptr) return absl::NotFoundError("the server has no model '" + job.model + "'");
  job.model = chosen->name;
  job.model_version = chosen->version;
  return job;
}

// All that shapes a result, and nothing else: any node then gives one result the same UIDs.
std::string UidSeed(const Job& job) {
  return absl::StrCat("stillvox-dicom/", job.model, "/", job.model_version, "/", job.strength, "/",
                      job.sigma_scale, "/", job.frame_mode == FrameMode::kSeparate ? 0 : 1);
}

// `bytes` is the size of the batch's sources.
Fate FateOf(const Outcome& outcome, const Layout& spool, int64_t bytes) {
  if (outcome.kind == Outcome::Kind::kDenoised) return Fate::kDenoised;
  if (outcome.kind == Outcome::Kind::kLeftOut) return Fate::kLeftOut;
  if (outcome.cause == "server") return Fate::kFailed;
  if (outcome.cause != "output") return Fate::kHeld;
  // A full disk is no reason to give a series up. Decoding can multiply its size.
  return DiskHasRoom(spool.root, 16 * bytes) ? Fate::kFailed : Fate::kPostponed;
}

// An outcome's message and warnings may hold patient data, and so are not logged.
void Log(uint64_t series, int instances, Fate fate, const Outcome& outcome) {
  const std::string& cause = outcome.cause;
  const std::string start = absl::StrCat("series ", Hex(series), ": ", instances, " instances ");
  if (fate == Fate::kDenoised && !outcome.warnings.empty()) {
    LOG(WARNING) << start << "denoised, with " << outcome.warnings.size()
                 << " warnings that `stillvox denoise` prints for a copy of the series";
  } else if (fate == Fate::kDenoised) {
    LOG(INFO) << start << "denoised";
  } else if (fate == Fate::kLeftOut) {
    LOG(INFO) << start << "left out: " << cause;
  } else if (fate == Fate::kHeld) {
    LOG(WARNING) << start << "held: " << cause;
  } else {
    LOG(ERROR) << start << "to be tried again: " << cause;
  }
}

// Gives each result the name of its source, and tells the node.
void HandOver(const Outcome& outcome, Fate fate, const Path& results, const Channel& node) {
  std::vector<Key> keys;
  std::map<uint64_t, int> series;
  for (size_t i = 0; i < outcome.sources.size(); ++i) {
    const Path name = Path(outcome.sources[i]).filename();
    const std::optional<Key> key = Key::FromFileName(name.string());
    if (!key) continue;
    keys.push_back(*key);
    ++series[key->series];
    if (fate == Fate::kDenoised && !Rename(outcome.files.at(i), results / name).ok()) {
      fate = Fate::kPostponed;
    }
  }
  for (const auto& [id, instances] : series) Log(id, instances, fate, outcome);
  Tell(node, keys, fate);
}

}  // namespace

absl::Status RunDenoiser(const Settings& settings, const Channel& node) {
  const std::optional<uint64_t> number = node.Receive<uint64_t>();
  if (!number) return absl::OkStatus();
  const Layout spool = {settings.spool};
  std::vector<Key> sources;
  int64_t bytes = 0;
  for (const auto& [key, charge] : FilesIn(spool.Sources(*number))) {
    sources.push_back(key);
    bytes += charge;
  }
  // Ends a decoder that loops. The slowest codec needs a small part of this.
  AllowCpuTime(absl::Minutes(1) + absl::Seconds(2) * (bytes >> 20));

  const auto run = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const Client client, Client::Create(settings.server));
    ABSL_ASSIGN_OR_RETURN(const Job job, PinModel(client, settings.job));
    const auto denoise = [&](const Job& each) {
      absl::StatusOr<Result> result = client.Denoise(each, {.timeout = kJobTimeout});
      if (!result.ok()) LOG(ERROR) << "a job failed: " << result.status().message();
      return result;
    };
    const auto report = [&](const Outcome& outcome) {
      HandOver(outcome, FateOf(outcome, spool, bytes), spool.Results(*number), node);
    };
    const dicom::FolderSettings how = {
        .job = job, .uid_seed = UidSeed(job), .derived = settings.derived};
    const absl::Status status = dicom::DenoiseFolder(
        spool.Sources(*number), spool.Work(*number) / "series", how, denoise, report);
    return status.ok() ? status : absl::Status(status.code(), "the spool cannot be used");
  };
  const absl::Status status = run();
  if (!status.ok()) Tell(node, sources, Fate::kPostponed);
  return About("denoising is postponed", status);
}

}  // namespace stillvox::client::node
