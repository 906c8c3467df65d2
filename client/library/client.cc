#include "stillvox/client.h"

#include <malloc.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/library/buffer_pool.h"
#include "client/library/credentials.h"
#include "client/library/endpoint.h"
#include "client/library/errors.h"
#include "client/library/protocol.h"
#include "client/library/retry.h"
#include "client/library/validate.h"
#include "client/library/warnings.h"

namespace stillvox::client {
namespace {

absl::StatusOr<std::string> CurrentToken(const Options& options) {
  std::string token = options.token;
  if (!options.token_file.empty()) {
    ABSL_ASSIGN_OR_RETURN(token, ReadCredential("the token file", options.token_file));
    absl::StripAsciiWhitespace(&token);
    if (token.empty()) return Invalid("the token file ", options.token_file, " is empty");
  }
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return Invalid("the token must be one word of printable ASCII");
  }
  return token;
}

void Sleep(absl::Duration duration, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, absl::ToChronoNanoseconds(duration),
                                         [] { return false; });
}

double Random() {
  thread_local std::minstd_rand generator(std::random_device{}());
  return std::uniform_real_distribution<>()(generator);
}

}  // namespace

class Client::Impl {
 public:
  Impl(const Options& options, std::vector<Endpoint> endpoints)
      : options_(options),
        endpoints_(std::move(endpoints)),
        pool_(std::make_shared<BufferPool>(options.buffer_cache_bytes)),
        shared_pool_(std::make_shared<BufferPool>(options.buffer_cache_bytes, /*shared=*/true)),
        running_(endpoints_.size()),
        turn_(std::random_device()() % endpoints_.size()) {}

  const std::vector<Endpoint>& endpoints() const { return endpoints_; }
  int stripes() const { return options_.stripes; }
  BufferPool& pool(const Endpoint& endpoint) const {
    return endpoint.shares_memory() ? *shared_pool_ : *pool_;
  }

  absl::StatusOr<CallContext> NewContext(const CallOptions& call) const {
    ABSL_ASSIGN_OR_RETURN(std::string token, CurrentToken(options_));
    return CallContext{absl::Now() + call.timeout, call.stop, std::move(token)};
  }

  // Calls `try_once(endpoint, context, attempt number)` until it succeeds or the policy gives up.
  template <typename Function>
  absl::Status Retry(const CallOptions& call, const Function& try_once) {
    ABSL_ASSIGN_OR_RETURN(const CallContext context, NewContext(call));
    RetryState retry(options_.retry, absl::Now());
    std::vector<bool> tried(endpoints_.size());
    for (int number = 1; !call.stop.stop_requested(); ++number) {
      const size_t index = Acquire(tried);
      const Attempt attempt = try_once(endpoints_[index], context, number);
      Release(index);
      if (attempt.status.ok()) return absl::OkStatus();
      if (call.stop.stop_requested()) break;

      tried[index] = true;
      const bool untried = std::ranges::count(tried, false) > 0;
      if (!untried) tried.flip();
      std::string where = endpoints_[index].address();
      if (number > 1) absl::StrAppend(&where, ", attempt ", number);
      absl::Status failure = About(where, attempt.status);
      const auto wait = retry.AfterFailure(attempt, absl::Now(), untried, Random());
      if (!wait) return failure;
      if (absl::Now() + *wait >= context.deadline) {
        return absl::DeadlineExceededError(
            absl::StrCat("the deadline leaves no time to retry after ", failure.message()));
      }
      Sleep(*wait, call.stop);
    }
    return absl::CancelledError("the call was cancelled");
  }

 private:
  // Picks the untried endpoint that is reachable and least busy; equals take turns.
  size_t Acquire(const std::vector<bool>& tried) {
    const std::lock_guard lock(mutex_);
    const auto cost = [&](size_t i) {
      return std::tuple(tried[i], endpoints_[i].Unreachable(), running_[i]);
    };
    size_t best = turn_;
    for (size_t step = 1; step < endpoints_.size(); ++step) {
      const size_t other = (turn_ + step) % endpoints_.size();
      if (cost(other) < cost(best)) best = other;
    }
    turn_ = (best + 1) % endpoints_.size();
    ++running_[best];
    return best;
  }

  void Release(size_t index) {
    const std::lock_guard lock(mutex_);
    --running_[index];
  }

  const Options options_;
  const std::vector<Endpoint> endpoints_;
  const std::shared_ptr<BufferPool> pool_;
  const std::shared_ptr<BufferPool> shared_pool_;
  std::mutex mutex_;
  std::vector<int> running_;
  size_t turn_;
};

absl::StatusOr<Client> Client::Create(const Options& options) {
  ABSL_RETURN_IF_ERROR(Validate(options));
  ABSL_RETURN_IF_ERROR(CurrentToken(options).status());
  std::vector<Endpoint> endpoints;
  for (const std::string& address : options.addresses) {
    ABSL_ASSIGN_OR_RETURN(Endpoint endpoint, Endpoint::Create(address, options));
    endpoints.push_back(std::move(endpoint));
  }
  return Client(std::make_shared<Impl>(options, std::move(endpoints)));
}

absl::StatusOr<Result> Client::Denoise(const Job& job, const CallOptions& options) const {
  ABSL_RETURN_IF_ERROR(Validate(job));
  Result result;
  int stripes = impl_->stripes();
  const auto try_once = [&](const Endpoint& endpoint, const CallContext& context, int number) {
    const auto report = [&](Progress progress) {
      progress.attempt = number;
      if (options.on_progress) options.on_progress(progress);
    };
    Attempt attempt =
        TryDenoise(endpoint, context, job, stripes, report, impl_->pool(endpoint), result);
    // Something on the way may be what breaks stripes.
    if (attempt.accepted) stripes = 1;
    result.attempts = number;
    return attempt;
  };
  ABSL_RETURN_IF_ERROR(impl_->Retry(options, try_once));
  result.warnings = WarningsAbout(job, result);
  return result;
}

Call Client::DenoiseAsync(Job job, CallOptions options,
                          std::function<void(const absl::StatusOr<Result>&)> on_done) const {
  std::promise<absl::StatusOr<Result>> promise;
  auto future = promise.get_future().share();
  std::jthread thread([client = *this, job = std::move(job), options = std::move(options),
                       on_done = std::move(on_done),
                       promise = std::move(promise)](const std::stop_token& own_stop) mutable {
    std::stop_source either;
    const auto stop = [&either] { either.request_stop(); };
    const std::stop_callback by_call(own_stop, stop);
    const std::stop_callback by_caller(std::exchange(options.stop, either.get_token()), stop);
    absl::StatusOr<Result> result = client.Denoise(job, options);
    if (on_done) on_done(result);
    promise.set_value(std::move(result));
  });
  return {std::move(future), std::move(thread)};
}

absl::StatusOr<std::vector<ModelInfo>> Client::ListModels(const CallOptions& options) const {
  std::vector<ModelInfo> models;
  ABSL_RETURN_IF_ERROR(
      impl_->Retry(options, [&](const Endpoint& endpoint, const CallContext& context, int) {
        return TryListModels(endpoint, context, models);
      }));
  return models;
}

std::vector<Health> Client::CheckHealth(const CallOptions& options) const {
  std::vector<Health> report;
  for (const Endpoint& endpoint : impl_->endpoints()) {
    const absl::StatusOr<CallContext> context = impl_->NewContext(options);
    report.push_back(
        {endpoint.address(), context.ok() ? TryCheckHealth(endpoint, *context) : context.status()});
  }
  return report;
}

bool Call::WaitFor(absl::Duration timeout) const {
  // Longer waits overflow the standard clock.
  const absl::Duration bounded = std::min(timeout, absl::Hours(24 * 365 * 100));
  return result_.wait_for(absl::ToChronoNanoseconds(bounded)) == std::future_status::ready;
}

void KeepFreedMemory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  mallopt(M_TOP_PAD, 64 << 20);
#endif
}

}  // namespace stillvox::client
