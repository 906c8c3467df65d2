#ifndef STILLVOX_CLIENT_MRD_PARCEL_H_
#define STILLVOX_CLIENT_MRD_PARCEL_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/mrd/message.h"
#include "client/mrd/parameters.h"

namespace stillvox::client::mrd {

// Messages that go back together.
struct Parcel {
  std::vector<std::string> messages;
  // If true, they are the images of one volume, in the order they came, and are to be denoised.
  bool is_volume = false;
  Parameters parameters;
  // The g-factor image of each of a volume's images, or none.
  std::vector<std::shared_ptr<const std::string>> g_factors;
  // Above 1 in a joint series. Each volume then has as many messages, and the g-factors are those
  // of the first.
  size_t volumes = 1;

  std::span<const std::string> FirstVolume() const {
    return std::span(messages).first(messages.size() / volumes);
  }
};

// The most memory that a message takes on its way through the gateway.
uint64_t MemoryFor(const MessageStart& start);
uint64_t MemoryFor(std::string_view message);
uint64_t MemoryFor(const Parcel& parcel);

}  // namespace stillvox::client::mrd

#endif  // STILLVOX_CLIENT_MRD_PARCEL_H_
