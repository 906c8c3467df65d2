#include "client/mrd/outbox.h"

#include "absl/time/clock.h"

namespace stillvox::client::mrd {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(1);

// A scanner may scale its g-factor for display, so it multiplies a given sigma only if asked to.
bool WantsGFactor(const Parcel& parcel) {
  const Job& job = parcel.parameters.job;
  const GFactorUse use = parcel.parameters.g_factor;
  return parcel.is_volume && (use == GFactorUse::kWait || (use == GFactorUse::kAuto && !job.sigma &&
                                                           job.volume_sigmas.empty()));
}

}  // namespace

void Outbox::Add(Parcel parcel) {
  if (held_.empty()) waiting_since_ = absl::Now();
  held_memory_ += MemoryFor(parcel);
  held_.push_back(std::move(parcel));
  if (held_.size() == 1) DispatchReady();
}

void Outbox::AddGFactor(std::string message) {
  g_factors_.Add(std::move(message));
  patient_ = g_factor_expected_ = true;
  waiting_since_ = absl::Now();
  DispatchReady();
}

absl::Time Outbox::deadline() const {
  return patient_ && !held_.empty() ? waiting_since_ + kPatience : absl::InfiniteFuture();
}

void Outbox::StopWaiting() {
  patient_ = false;
  DispatchReady();
}

bool Outbox::IsReady(const Parcel& parcel) const {
  if (!WantsGFactor(parcel)) return true;
  const GFactors::Match match = g_factors_.Look(parcel.FirstVolume());
  if (match == GFactors::Match::kNone && parcel.parameters.g_factor == GFactorUse::kWait) {
    return false;
  }
  return match == GFactors::Match::kOwn || !patient_;
}

void Outbox::DispatchReady() {
  while (!held_.empty() && IsReady(held_.front())) DispatchFirst();
}

bool Outbox::ForceFirst() {
  if (held_.empty()) return false;
  DispatchFirst();
  DispatchReady();
  return true;
}

void Outbox::DispatchFirst() {
  Parcel parcel = std::move(held_.front());
  held_.pop_front();
  held_memory_ -= MemoryFor(parcel);
  if (WantsGFactor(parcel)) {
    parcel.g_factors = g_factors_.Use(parcel.FirstVolume());
    without_ += parcel.g_factors.empty() ? 1 : 0;
    g_factor_expected_ |= parcel.parameters.g_factor == GFactorUse::kWait;
  }
  dispatch_(std::move(parcel));
}

}  // namespace stillvox::client::mrd
