#include "client/mrd/exam.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/mrd/attributes.h"

namespace stillvox::client::mrd {
namespace {

using enum ImageMessage::Field;

constexpr size_t kMaxSlices = 4096;
constexpr size_t kMaxOpenSeries = 256;
constexpr size_t kMaxSeriesVolumes = 4096;

// Gadgetron's roles for maps, beside those that end in "MAP".
constexpr std::string_view kGadgetronMaps[] = {
    "T1",  "T1SD", "T2",  "T2SD",    "T2STAR", "T2STARSD",           "R2STAR",
    "MTT", "Gd",   "AHA", "AIFMASK", "Phase",  "INTERSTITIALVOLUME", "VASCULARVOLUME"};

bool HasRole(const Attributes& attributes, std::string_view role) {
  return std::ranges::count(attributes.Values("DataRole"), role) > 0 ||
         std::ranges::count(attributes.Values("GADGETRON_DataRole"), role) > 0;
}

bool IsMap(const Attributes& attributes) {
  const auto names_map = [](std::string_view role) {
    return absl::EndsWithIgnoreCase(role, "map") || std::ranges::count(kGadgetronMaps, role) > 0;
  };
  return HasRole(attributes, "Gfactor") || HasRole(attributes, "STD_MAP") ||
         HasRole(attributes, "Quantitative") ||
         std::ranges::any_of(attributes.Values("GADGETRON_DataRole"), names_map);
}

// Gadgetron may split a complex g-factor into the same parts as an image.
bool IsGFactor(const ImageMessage& image, const Attributes& attributes) {
  const uint16_t type = image.Get(kImageType);
  return type <= ImageMessage::kComplex && type != ImageMessage::kPhaseImage &&
         type != ImageMessage::kImaginary && image.samples() > 0 && HasRole(attributes, "Gfactor");
}

bool IsAnatomy(const ImageMessage& image, const Attributes& attributes) {
  const uint16_t type = image.Get(kImageType);
  return type <= ImageMessage::kComplex && type != ImageMessage::kPhaseImage &&
         image.samples() > 0 && !IsMap(attributes);
}

// A localiser has several stacks in one series.
bool SameStack(const ImageMessage& a, const ImageMessage& b) {
  const std::array<double, 3> u = a.GetVector(kSliceDirection);
  const std::array<double, 3> v = b.GetVector(kSliceDirection);
  return a.shape() == b.shape() && a.Get(kDataType) == b.Get(kDataType) &&
         std::hypot(u[0] - v[0], u[1] - v[1], u[2] - v[2]) < 0.02;
}

// In hundredths of a millimetre.
std::multiset<std::array<double, 3>> PositionsOf(std::span<const std::string> volume) {
  std::multiset<std::array<double, 3>> positions;
  for (const std::string& message : volume) {
    std::array<double, 3> position = ImageMessage(message).GetVector(kPosition);
    for (double& coordinate : position) coordinate = std::round(100 * coordinate);
    positions.insert(position);
  }
  return positions;
}

bool Continues(const Parcel& series, const Parcel& volume) {
  const ImageMessage a(series.messages[0]);
  const ImageMessage b(volume.messages[0]);
  return a.Get(kSeriesIndex) == b.Get(kSeriesIndex) && a.Get(kImageType) == b.Get(kImageType) &&
         SameStack(a, b) && series.volumes < kMaxSeriesVolumes &&
         series.FirstVolume().size() == volume.messages.size() &&
         PositionsOf(series.FirstVolume()) == PositionsOf(volume.messages);
}

Parcel ParcelOf(std::string message) {
  Parcel parcel;
  parcel.messages.push_back(std::move(message));
  return parcel;
}

}  // namespace

std::optional<std::string_view> Exam::Add(std::string message) {
  std::vector<std::string> warnings;
  switch (IdOf(message)) {
    case MessageId::kHeader:
      warnings = ReadHeader(TextOf(message), parameters_);
      break;
    case MessageId::kConfigText:
      warnings = ReadConfig(TextOf(message), parameters_);
      break;
    case MessageId::kText:
      warnings = ReadJson(TextOf(message), parameters_);
      break;
    case MessageId::kImage:
      AddImage(std::move(message));
      break;
    case MessageId::kAcquisition:
    case MessageId::kWaveform:
    case MessageId::kArray:
      outbox_.Add(ParcelOf(std::move(message)));
      break;
    case MessageId::kConfigName:
    case MessageId::kClose:
      break;
  }
  if (warnings.empty()) return std::nullopt;
  for (const std::string& warning : warnings) Warn(warning);
  return parameters_.unreadable ? "the parameters cannot be read, so images go back NOT denoised"
                                : "some of the scanner's parameters are faulty, and are ignored";
}

void Exam::AddImage(std::string message) {
  const ImageMessage image(message);
  const Attributes attributes(image.attributes());
  if (parameters_.g_factor != GFactorUse::kNone && IsGFactor(image, attributes)) {
    outbox_.AddGFactor(message);
  }
  if (parameters_.unreadable || !IsAnatomy(image, attributes)) {
    return outbox_.Add(ParcelOf(std::move(message)));
  }
  if (!attributes.valid()) {
    Warn("an image's attributes are not MRD's XML, so it goes back as it came");
    return outbox_.Add(ParcelOf(std::move(message)));
  }
  if (image.shape().z > 1) {
    return AddVolume({ParcelOf(std::move(message)).messages, true, parameters_});
  }
  // Limits that the images contradict would cut volumes to pieces.
  if (image.Get(kSlice) >= parameters_.first_slice + parameters_.slices_per_volume) {
    parameters_.slices_per_volume = 0;
  }
  const Key key = {
      image.Get(kSeriesIndex), std::max<uint16_t>(image.Get(kImageType), ImageMessage::kMagnitude),
      image.Get(kContrast),    image.Get(kPhase),
      image.Get(kRepetition),  image.Get(kSet),
      image.Get(kAverage)};
  const auto [entry, added] = by_key_.try_emplace(key);
  if (added) entry->second = groups_.insert(groups_.end(), {key});
  std::vector<std::string>& images = entry->second->images;
  memory_ += MemoryFor(message);
  images.push_back(std::move(message));
  if (images.size() == parameters_.slices_per_volume || images.size() == kMaxSlices) {
    Dispatch(entry->second);
  }
}

std::optional<std::string_view> Exam::Shrink(uint64_t memory) {
  std::optional<std::string_view> warning;
  while (this->memory() > memory) {
    if (outbox_.ForceFirst()) continue;
    if (outbox_.g_factors().memory() > memory / 2) {
      outbox_.g_factors().DropOldest();
      continue;
    }
    if (!series_.empty()) {
      DispatchOldestSeries();
      continue;
    }
    if (!std::exchange(warned_of_memory_, true)) {
      warning = "--connection-memory is full, so volumes may be denoised in parts";
      Warn(*warning);
    }
    Dispatch(groups_.begin());
  }
  return warning;
}

void Exam::Flush() {
  while (!groups_.empty()) Dispatch(groups_.begin());
  while (!series_.empty()) DispatchOldestSeries();
  Shrink(0);
  if (const uint64_t missed = outbox_.missed(); missed > 0) {
    Warn(absl::StrCat(missed,
                      " of the volumes had no g-factor: none with their matrix and "
                      "position came in time. gfactor=wait waits for a late one"));
  }
}

void Exam::Warn(std::string_view warning) {
  if (parameters_.send_warnings) outbox_.Add(ParcelOf(WarningMessage(warning)));
}

void Exam::Dispatch(std::list<Group>::iterator group) {
  std::vector<Parcel> stacks;
  for (std::string& image : group->images) {
    memory_ -= MemoryFor(image);
    auto stack = std::ranges::find_if(stacks, [&](const Parcel& other) {
      return SameStack(ImageMessage(other.messages[0]), ImageMessage(image));
    });
    if (stack == stacks.end()) stack = stacks.insert(stack, {{}, true, parameters_});
    stack->messages.push_back(std::move(image));
  }
  by_key_.erase(group->key);
  groups_.erase(group);
  for (Parcel& stack : stacks) AddVolume(std::move(stack));
}

void Exam::AddVolume(Parcel volume) {
  if (volume.parameters.job.frame_mode == FrameMode::kSeparate)
    return outbox_.Add(std::move(volume));
  memory_ += MemoryFor(volume);
  const auto series =
      std::ranges::find_if(series_, [&](const Parcel& open) { return Continues(open, volume); });
  if (series != series_.end()) {
    std::ranges::move(volume.messages, std::back_inserter(series->messages));
    ++series->volumes;
    return;
  }
  series_.push_back(std::move(volume));
  if (series_.size() > kMaxOpenSeries) DispatchOldestSeries();
}

void Exam::DispatchOldestSeries() {
  memory_ -= MemoryFor(series_.front());
  outbox_.Add(std::move(series_.front()));
  series_.pop_front();
}

}  // namespace stillvox::client::mrd
