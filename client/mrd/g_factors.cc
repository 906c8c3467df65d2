#include "client/mrd/g_factors.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <tuple>

namespace stillvox::client::mrd {
namespace {

using enum ImageMessage::Field;

// Bounds the time to choose among them.
constexpr size_t kMaxAtOnePlace = 256;
constexpr uint64_t kBookkeeping = 512;

bool SameCounters(const ImageMessage& a, const ImageMessage& b) {
  return std::ranges::all_of(std::array{kContrast, kPhase, kRepetition, kSet, kAverage},
                             [&](auto field) { return a.Get(field) == b.Get(field); });
}

}  // namespace

GFactors::Place GFactors::PlaceOf(const ImageMessage& image) {
  Place place = {};
  size_t next = 0;
  for (size_t axis = 0; axis < 3; ++axis) {
    place[next++] = image.Get(kMatrixSize, axis);
    for (const auto field : {kPosition, kReadDirection, kSliceDirection}) {
      place[next++] = std::round(100 * image.GetVector(field)[axis]);
    }
  }
  return place;
}

void GFactors::Add(std::string message) {
  const Place place = PlaceOf(ImageMessage(message));
  const uint16_t slice = ImageMessage(message).Get(kSlice);
  for (const uint64_t number : std::vector(by_place_[place])) {
    const Entry& old = entries_.at(number);
    const bool replaced = old.used && ImageMessage(*old.message).Get(kSlice) == slice;
    if (replaced || by_place_[place].size() == kMaxAtOnePlace) Drop(number);
  }
  memory_ += message.size() + kBookkeeping;
  by_place_[place].push_back(next_number_);
  entries_[next_number_++] = {place, std::make_shared<const std::string>(std::move(message))};
}

GFactors::Choice GFactors::Choose(std::span<const std::string> volume) const {
  Choice choice{Match::kOwn};
  std::set<uint64_t> taken;
  for (const std::string& message : volume) {
    const ImageMessage image(message);
    const auto candidates = by_place_.find(PlaceOf(image));
    if (candidates == by_place_.end()) return {};
    // The same slice, then the oldest of the image's own, then the newest with its counters.
    std::optional<std::tuple<bool, bool, bool, uint64_t, uint64_t>> best;
    for (const uint64_t number : candidates->second) {
      const Entry& entry = entries_.at(number);
      const ImageMessage map(*entry.message);
      if (map.Get(kChannels) != 1 && map.Get(kChannels) != image.Get(kChannels)) continue;
      const bool same = SameCounters(map, image);
      const bool own = same && !entry.used;
      const std::tuple rank(map.Get(kSlice) == image.Get(kSlice), own, same,
                            own ? next_number_ - number : number, number);
      if (!best || rank > *best) best = rank;
    }
    // Slices that neither position nor number tells apart cannot be given their own maps.
    if (!best || !taken.insert(std::get<4>(*best)).second) return {};
    if (!std::get<1>(*best)) choice.match = Match::kBorrowed;
    choice.numbers.push_back(std::get<4>(*best));
  }
  return choice;
}

GFactors::Match GFactors::Look(std::span<const std::string> volume) const {
  return Choose(volume).match;
}

GFactors::Images GFactors::Use(std::span<const std::string> volume) {
  Images images;
  for (const uint64_t number : Choose(volume).numbers) {
    Entry& entry = entries_.at(number);
    entry.used = true;
    images.push_back(entry.message);
  }
  return images;
}

void GFactors::DropOldest() { Drop(entries_.begin()->first); }

void GFactors::Drop(uint64_t number) {
  const Entry& entry = entries_.at(number);
  memory_ -= entry.message->size() + kBookkeeping;
  std::vector<uint64_t>& neighbours = by_place_.at(entry.place);
  std::erase(neighbours, number);
  if (neighbours.empty()) by_place_.erase(entry.place);
  entries_.erase(number);
}

}  // namespace stillvox::client::mrd
