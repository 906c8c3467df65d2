#ifndef STILLVOX_CLIENT_MRD_OUTBOX_H_
#define STILLVOX_CLIENT_MRD_OUTBOX_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "client/mrd/g_factors.h"
#include "client/mrd/parcel.h"

namespace stillvox::client::mrd {

// Dispatches parcels in order, and holds a volume back while its g-factor may still follow it.
// Nothing in MRD announces one, so a volume waits briefly; once one has waited in vain, no more do
// until a g-factor image shows that the scanner sends them.
class Outbox {
 public:
  explicit Outbox(std::function<void(Parcel)> dispatch) : dispatch_(std::move(dispatch)) {}

  void Add(Parcel parcel);
  void AddGFactor(std::string message);

  // When to call StopWaiting, unless more has arrived.
  absl::Time deadline() const;
  void StopWaiting();
  // Dispatches the first parcel that is held, ready or not. False if there is none.
  bool ForceFirst();

  // The volumes that went without a g-factor, if that is not what the scanner meant.
  uint64_t missed() const { return g_factor_expected_ ? without_ : 0; }
  uint64_t memory() const { return held_memory_ + g_factors_.memory(); }
  GFactors& g_factors() { return g_factors_; }

 private:
  bool IsReady(const Parcel& parcel) const;
  void DispatchReady();
  void DispatchFirst();

  const std::function<void(Parcel)> dispatch_;
  GFactors g_factors_;
  std::deque<Parcel> held_;
  uint64_t held_memory_ = 0;
  bool patient_ = true;
  absl::Time waiting_since_;
  bool g_factor_expected_ = false;
  uint64_t without_ = 0;
};

}  // namespace stillvox::client::mrd

#endif  // STILLVOX_CLIENT_MRD_OUTBOX_H_
