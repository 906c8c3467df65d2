#include "server/engine/submission.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

// Tiles start, and a cancellation is seen, between two chunks.
constexpr size_t kInputChunkBytes = 1 << 20;

}  // namespace

Submission::Submission(CallRegistry& calls, Executor executor, JobRequest request)
    : executor_(std::move(executor)), request_(std::move(request)) {
  calls.Open(*this, "in-process", absl::OkStatus(), call_);
}

Submission::~Submission() {
  Cancel();
  Wait().IgnoreError();
}

void Submission::Cancel() { call_->Fail(absl::CancelledError("the job was cancelled")); }

absl::StatusOr<Summary> Submission::Wait() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [this] { return status_ && running_steps_ == 0; });
  if (status_ && !status_->ok()) return *status_;
  return summary_;
}

void Submission::Post(std::function<void()> step) {
  {
    const std::lock_guard lock(mutex_);
    ++running_steps_;
  }
  // The step may be the last, and this object gone before the executor has returned.
  const Executor executor = executor_;
  executor([this, step = std::move(step)] {
    step();
    const std::lock_guard lock(mutex_);
    if (--running_steps_ == 0 && status_) ended_.notify_all();
  });
}

void Submission::Read() {
  Post([this] { SendNext(); });
}

void Submission::SendNext() {
  if (!std::exchange(sent_header_, true)) return call_->OnHeader(request_.spec);
  // The image goes last, since no tile can start without the others.
  for (const Input input : {Input::kMask, Input::kSigmaMap, Input::kGFactor, Input::kImage}) {
    std::span<const std::byte>& rest = request_.inputs[static_cast<int>(input)];
    if (rest.empty()) continue;
    const std::span<const std::byte> chunk = rest.first(std::min(rest.size(), kInputChunkBytes));
    rest = rest.subspan(chunk.size());
    return call_->OnChunk(input, {&chunk, 1});
  }
  call_->OnEndOfInput();
}

void Submission::Write(Response response) {
  Post([this, held = std::make_shared<Response>(std::move(response))] {
    if (const absl::Status status = Receive(*held); !status.ok()) call_->Fail(status);
    call_->OnWriteDone();
  });
}

absl::Status Submission::Receive(const Response& response) {
  if (const auto* accepted = std::get_if<Accepted>(&response)) return CheckOutputs(*accepted);
  if (const auto* chunk = std::get_if<OutputChunk>(&response)) {
    std::span<std::byte>& rest = request_.outputs[chunk->output];
    std::copy_n(chunk->data.get(), chunk->size, rest.begin());
    rest = rest.subspan(chunk->size);
  } else if (const auto* progress = std::get_if<Progress>(&response)) {
    if (request_.on_progress) request_.on_progress(*progress);
  } else {
    summary_ = std::get<Summary>(response);
  }
  return absl::OkStatus();
}

absl::Status Submission::CheckOutputs(const Accepted& accepted) const {
  if (request_.outputs.size() != accepted.outputs.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the job has ", accepted.outputs.size(),
                                                   " outputs, but ", request_.outputs.size(),
                                                   " buffers for them"));
  }
  for (size_t i = 0; i < accepted.outputs.size(); ++i) {
    const Output& output = accepted.outputs[i];
    if (std::ssize(request_.outputs[i]) == output.region.bytes) continue;
    return absl::InvalidArgumentError(absl::StrCat("the buffer for '", output.name, "' has ",
                                                   request_.outputs[i].size(),
                                                   " bytes; it must have ", output.region.bytes));
  }
  return absl::OkStatus();
}

void Submission::Close(const Ending& ending) {
  const std::lock_guard lock(mutex_);
  status_ = ending.status;
  ended_.notify_all();
}

}  // namespace stillvox
