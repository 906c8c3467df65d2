#ifndef STILLVOX_CLIENT_MRD_G_FACTORS_H_
#define STILLVOX_CLIENT_MRD_G_FACTORS_H_

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/mrd/message.h"

namespace stillvox::client::mrd {

// A connection's g-factor images. One serves an image of the same matrix, position and directions.
// Scanners send them in a series of their own, so the series index says nothing.
class GFactors {
 public:
  enum class Match {
    kNone,
    // Some were made for other counters or have served before, so a better one may yet come.
    kBorrowed,
    kOwn,
  };
  using Images = std::vector<std::shared_ptr<const std::string>>;

  // It takes the place of those of its slice that have served.
  void Add(std::string message);
  Match Look(std::span<const std::string> volume) const;
  // One for each of the volume's images, or none at all.
  Images Use(std::span<const std::string> volume);
  void DropOldest();

  uint64_t memory() const { return memory_; }

 private:
  using Place = std::array<double, 12>;
  struct Entry {
    Place place;
    std::shared_ptr<const std::string> message;
    bool used = false;
  };
  struct Choice {
    Match match = Match::kNone;
    std::vector<uint64_t> numbers;
  };

  static Place PlaceOf(const ImageMessage& image);
  Choice Choose(std::span<const std::string> volume) const;
  void Drop(uint64_t number);

  // Numbered as they came.
  std::map<uint64_t, Entry> entries_;
  std::map<Place, std::vector<uint64_t>> by_place_;
  uint64_t next_number_ = 0;
  uint64_t memory_ = 0;
};

}  // namespace stillvox::client::mrd

#endif  // STILLVOX_CLIENT_MRD_G_FACTORS_H_
