#include "client/mrd/connection.h"

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "client/library/errors.h"
#include "client/mrd/exam.h"
#include "client/mrd/volume.h"

namespace stillvox::client::mrd {
namespace {

using Messages = std::vector<std::string>;

constexpr size_t kVolumesAtOnce = 3;
constexpr absl::Duration kPauseInsideMessage = absl::Minutes(1);

template <typename Item>
class Queue {
 public:
  void Push(Item item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    changed_.notify_one();
  }

  // Nothing once `last` is requested and the queue is empty.
  std::optional<Item> Pop(const std::stop_token& last) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait(lock, last, [this] { return !items_.empty(); })) return std::nullopt;
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Item> items_;
};

// The calling thread reads, workers denoise, and a writer sends the replies in the order in which
// their parcels became whole. The log gets no text from the scanner, which may name a patient.
class Connection {
 public:
  Connection(uint64_t id, Socket socket, const Settings& settings, Denoiser& denoiser)
      : name_(absl::StrCat("connection ", id, ": ")),
        socket_(std::move(socket)),
        settings_(settings),
        denoiser_(denoiser),
        exam_(settings.defaults, [this](Parcel parcel) { Dispatch(std::move(parcel)); }) {}

  void Run(const std::stop_token& hurry, const std::stop_token& abandon,
           const std::function<void()>& on_finished) {
    const std::stop_callback on_hurry(hurry, [this] { stop_.request_stop(); });
    const std::stop_source input_ended;
    std::array<std::jthread, kVolumesAtOnce> workers;
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        while (auto task = volumes_.Pop(input_ended.get_token())) (*task)();
      });
    }
    absl::Status status;
    const auto writer = std::async(std::launch::async, [&] {
      const bool connected = WriteReplies(input_ended.get_token(), abandon);
      on_finished();
      if (connected) socket_.Write(Farewell(status), settings_.idle_timeout, abandon).IgnoreError();
      socket_.EndWriting();
    });

    status = Read();
    if (!status.ok()) LOG(WARNING) << name_ << status.message();
    exam_.Flush();
    input_ended.request_stop();

    // A peer that is still writing might otherwise never come to read.
    absl::Time deadline = absl::InfiniteFuture();
    while (absl::Now() < deadline && socket_.Discard()) {
      if (writer.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
        deadline = std::min(deadline, absl::Now() + kLinger);
      }
    }
  }

 private:
  struct Reply {
    std::future<Messages> messages;
    uint64_t memory = 0;
  };

  static std::future<Messages> Ready(Messages messages) {
    std::promise<Messages> promise;
    promise.set_value(std::move(messages));
    return promise.get_future();
  }

  absl::Status Read() {
    for (bool first = true;; first = false) {
      const absl::Time deadline = exam_.deadline();
      if (deadline != absl::InfiniteFuture() && !socket_.AwaitInput(deadline)) exam_.StopWaiting();
      absl::Duration patience = settings_.idle_timeout;
      const auto read = [&](std::span<char> into) {
        return socket_.Read(into, std::exchange(patience, std::min(patience, kPauseInsideMessage)),
                            stop_.get_token());
      };
      ABSL_ASSIGN_OR_RETURN(std::optional<MessageStart> start, ReadMessageStart(read));
      if (!start)
        return first ? absl::OkStatus()
                     : absl::DataLossError("the stream ends with no close message");
      if (IdOf(start->bytes) == MessageId::kClose) return absl::OkStatus();
      ABSL_RETURN_IF_ERROR(MakeRoom(*start));
      ABSL_ASSIGN_OR_RETURN(std::string message, ReadMessageRest(*std::move(start), read));
      if (const auto warning = exam_.Add(std::move(message))) LOG(WARNING) << name_ << *warning;
    }
  }

  absl::Status MakeRoom(const MessageStart& start) {
    const uint64_t limit = settings_.connection_memory_mib << 20;
    const uint64_t memory = MemoryFor(start);
    if (memory > limit) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a message of ", start.bytes.size() + start.remaining, " bytes needs ",
                       (memory >> 20) + 1, " MiB; the limit, --connection-memory, is ",
                       settings_.connection_memory_mib, " MiB"));
    }
    if (const auto warning = exam_.Shrink(limit - memory)) LOG(WARNING) << name_ << *warning;
    std::unique_lock lock(mutex_);
    replied_.wait(lock, stop_.get_token(),
                  [&] { return queued_memory_ + exam_.memory() + memory <= limit; });
    return absl::OkStatus();
  }

  void Dispatch(Parcel parcel) {
    const uint64_t memory = MemoryFor(parcel);
    if (!parcel.is_volume) return Send(Ready(AsTheyCame(std::move(parcel.messages))), memory);
    std::packaged_task<Messages()> task(
        [this, parcel = std::move(parcel), queued = absl::Now()]() mutable {
          return Denoise(std::move(parcel), queued);
        });
    Send(task.get_future(), memory);
    volumes_.Push(std::move(task));
  }

  void Send(std::future<Messages> messages, uint64_t memory) {
    const std::lock_guard lock(mutex_);
    queued_memory_ += memory;
    replies_.Push({std::move(messages), memory});
  }

  // A measurement's volumes are alike, and may be thousands.
  void WarnOnlyOnce(std::vector<std::string>& warnings) {
    if (!warnings.empty() && has_warned_.exchange(true)) warnings.clear();
    for (const std::string& warning : warnings) LOG(WARNING) << name_ << warning;
  }

  Messages Denoise(Parcel volume, absl::Time queued) {
    absl::StatusOr<Messages> replies = DenoiseVolume(volume, [&](const Job& job) {
      absl::StatusOr<Result> result = denoiser_.Denoise(
          job, queued, {queued + settings_.volume_timeout - absl::Now(), stop_.get_token()});
      LOG_IF(INFO, result.ok()) << name_ << "denoised " << ToString(job.image.shape)
                                << " as request " << result->request_id;
      if (result.ok()) WarnOnlyOnce(result->warnings);
      return result;
    });
    if (replies.ok()) return *std::move(replies);

    const absl::Status& status = replies.status();
    const std::string outcome =
        absl::StrCat(volume.messages.size(), " images of series ",
                     ImageMessage(volume.messages[0]).Get(ImageMessage::kSeriesIndex),
                     " go back NOT denoised: ");
    // Other errors may quote the scanner's parameters or voxels.
    const bool about_the_link = absl::IsUnavailable(status) || absl::IsUnauthenticated(status);
    LOG(WARNING) << name_ << outcome << absl::StatusCodeToString(status.code()) << " "
                 << (about_the_link ? status.message() : "");
    if (volume.parameters.send_warnings) {
      volume.messages.insert(volume.messages.begin(),
                             WarningMessage(absl::StrCat(outcome, status.message())));
    }
    return AsTheyCame(std::move(volume.messages));
  }

  // Whether the scanner took them all.
  bool WriteReplies(const std::stop_token& input_ended, const std::stop_token& abandon) {
    absl::Status status;
    while (std::optional<Reply> reply = replies_.Pop(input_ended)) {
      for (const std::string& message : reply->messages.get()) {
        if (!status.ok()) break;
        status = socket_.Write(message, settings_.idle_timeout, abandon);
        if (status.ok()) continue;
        LOG(WARNING) << name_ << "cannot send the replies: " << status.message();
        stop_.request_stop();
      }
      const std::lock_guard lock(mutex_);
      queued_memory_ -= reply->memory;
      replied_.notify_one();
    }
    return status.ok();
  }

  const std::string name_;
  const Socket socket_;
  const Settings& settings_;
  Denoiser& denoiser_;
  const std::stop_source stop_;  // Ends reading and denoising.
  Exam exam_;
  Queue<std::packaged_task<Messages()>> volumes_;
  Queue<Reply> replies_;
  std::mutex mutex_;
  std::condition_variable_any replied_;
  uint64_t queued_memory_ = 0;
  std::atomic<bool> has_warned_ = false;
};

}  // namespace

void ServeConnection(uint64_t id, Socket socket, const Settings& settings, Denoiser& denoiser,
                     const std::stop_token& hurry, const std::stop_token& abandon,
                     const std::function<void()>& on_finished) {
  Connection(id, std::move(socket), settings, denoiser).Run(hurry, abandon, on_finished);
}

}  // namespace stillvox::client::mrd
