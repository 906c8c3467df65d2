#include "client/mrd/volume.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "absl/strings/numbers.h"
#include "client/library/errors.h"
#include "client/mrd/attributes.h"

namespace stillvox::client::mrd {
namespace {

using enum ImageMessage::Field;

// Without it, a Siemens scanner may flip or transpose an image that it gets back.
constexpr char kKeepGeometry[] = "Keep_image_geometry";

// Gadgetron has keys of its own for MRD's.
bool IsGadgetrons(const Attributes& attributes) {
  return !attributes.Values("GADGETRON_DataRole").empty();
}

void AddHistory(Attributes& attributes, const char* step) {
  attributes.Append("ImageProcessingHistory", step);
  if (IsGadgetrons(attributes)) attributes.Append("GADGETRON_ImageProcessingHistory", step);
}

// Where each image lies in the job's array, which is indexed [volume][channel][z][y][x].
class Stack {
 public:
  explicit Stack(const Parcel& parcel)
      : images_(parcel.messages.begin(), parcel.messages.end()),
        shape_(images_[0].shape()),
        channels_(shape_.frames),
        depth_(parcel.FirstVolume().size()),
        places_(images_.size()) {
    const std::array<double, 3> normal = images_[0].GetVector(kSliceDirection);
    std::vector<std::tuple<double, uint16_t, uint16_t, size_t>> order;
    for (const ImageMessage& image : images_) {
      const std::array<double, 3> position = image.GetVector(kPosition);
      const double height = std::inner_product(normal.begin(), normal.end(), position.begin(), 0.0);
      order.emplace_back(std::round(height * 1000) / 1000, image.Get(kSlice),
                         image.Get(kImageIndex), order.size());
    }
    for (size_t first = 0; first < order.size(); first += depth_) {
      std::ranges::sort(std::span(order).subspan(first, depth_));
    }
    for (size_t place = 0; place < order.size(); ++place)
      places_[std::get<3>(order[place])] = place;

    const std::array<double, 3> view = images_[0].GetVector(kFieldOfView);
    const std::array extents = {shape_.x, shape_.y, shape_.z};
    for (size_t i = 0; i < 3; ++i)
      spacing_[i] = std::abs(view[i]) / static_cast<double>(extents[i]);
    const double span = std::get<0>(order[depth_ - 1]) - std::get<0>(order.front());
    if (span > 0) spacing_[2] = span / static_cast<double>(depth_ - 1);
    shape_.z *= depth_;
    shape_.frames *= parcel.volumes;
  }

  const std::vector<ImageMessage>& images() const { return images_; }
  const Shape& shape() const { return shape_; }
  size_t channels() const { return channels_; }
  const std::array<double, 3>& spacing() const { return spacing_; }

  // The samples of one channel of one image, in an array of this shape.
  template <typename Float>
  std::span<Float> Part(std::span<Float> samples, size_t image, size_t channel) const {
    const size_t size = samples.size() / channels_ / images_.size();
    const size_t volume = places_[image] / depth_;
    return samples.subspan(
        ((volume * channels_ + channel) * depth_ + places_[image] % depth_) * size, size);
  }

 private:
  std::vector<ImageMessage> images_;
  Shape shape_;
  size_t channels_;
  // The images in one volume.
  size_t depth_;
  std::vector<size_t> places_;
  std::array<double, 3> spacing_ = {};
};

// The g-factor of every voxel of the stack, or nothing if the volume has none.
absl::StatusOr<std::vector<float>> StackGFactors(const Parcel& volume, const Stack& stack) {
  const Shape& shape = stack.shape();
  std::vector<float> stacked(volume.g_factors.empty() ? 0
                                                      : shape.x * shape.y * shape.z * shape.frames);
  for (size_t i = 0; i < volume.g_factors.size(); ++i) {
    const ImageMessage map(*volume.g_factors[i]);
    std::vector<float> samples(map.samples());
    ABSL_RETURN_IF_ERROR(DecodeSamples(
        map.encoding(), reinterpret_cast<const std::byte*>(map.pixels().data()), samples));
    // Gadgetron scales its maps to suit integer pixels.
    const Attributes attributes(map.attributes());
    const std::vector<std::string_view> stated = attributes.Values("GADGETRON_ScaleRatio");
    float ratio = 0;
    if (stated.empty() || !absl::SimpleAtof(stated[0], &ratio) || !std::isnormal(ratio)) ratio = 1;
    const bool complex = map.encoding().complex;
    for (size_t channel = 0; channel < stack.channels(); ++channel) {
      const std::span part = stack.Part(std::span(stacked), i, channel);
      const size_t first = map.Get(kChannels) == 1 ? 0 : channel * part.size();
      for (size_t v = 0; v < part.size(); ++v) {
        const size_t at = first + v;
        part[v] =
            (complex ? std::hypot(samples[2 * at], samples[2 * at + 1]) : samples[at]) / ratio;
      }
    }
  }
  const size_t per_volume = stacked.size() / volume.volumes;
  for (size_t i = per_volume; i < stacked.size(); ++i) stacked[i] = stacked[i - per_volume];
  return stacked;
}

struct Range {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
};

// What 16-bit pixels may hold. If the scanner's own exceed BitsStored, they are believed instead.
Range RangeOf(int bits, float lowest, float highest) {
  const bool is_signed = lowest < 0;
  double limit = std::ldexp(1, is_signed ? bits - 1 : bits);
  while (limit <= highest || -limit > lowest) limit *= 2;
  return {is_signed ? -limit : 0, limit - 1};
}

class Replies {
 public:
  Replies(const Stack& stack, std::span<const float> input, int bits_stored)
      : stack_(stack), encoding_(stack.images()[0].encoding()), bits_stored_(bits_stored) {
    if (encoding_.SampleSize() == 2) extremes_ = std::ranges::minmax(input);
  }

  void AddWarning(std::string_view warning) { messages_.push_back(WarningMessage(warning)); }

  void AddDenoised(const Output& output) {
    for (size_t i = 0; i < stack_.images().size(); ++i) {
      Attributes attributes(stack_.images()[i].attributes());
      AddHistory(attributes, "STILLVOX_DENOISED");
      Add(i, attributes, output, encoding_);
    }
  }

  void AddNoiseMap(const Output& output) {
    // A scanner that sends 16-bit pixels may take no others.
    const Encoding encoding = extremes_ ? encoding_ : Encoding();
    for (size_t i = 0; i < stack_.images().size(); ++i) {
      Attributes attributes(stack_.images()[i].attributes());
      AddHistory(attributes, "STILLVOX_NOISE_MAP");
      if (IsGadgetrons(attributes)) attributes.Append("GADGETRON_SeqDescription", "NOISE_MAP");
      for (const char* key : {"DataRole", "GADGETRON_DataRole"}) attributes.Set(key, "STD_MAP");
      attributes.Set("SequenceDescriptionAdditional", "NOISE_MAP");
      for (const char* key :
           {"WindowCenter", "WindowWidth", "GADGETRON_WindowCenter", "GADGETRON_WindowWidth"}) {
        attributes.Remove(key);
      }
      std::string& reply = Add(i, attributes, output, encoding);
      if (!extremes_) ImageMessage::Set(reply, kDataType, ImageMessage::kFloatData);
      ImageMessage::Set(reply, kImageType, ImageMessage::kMagnitude);
      MoveSeries(reply, kNoiseMapSeries);
    }
  }

  void AddOriginals() {
    for (const ImageMessage& image : stack_.images()) {
      Attributes attributes(image.attributes());
      MoveSeries(Start(image, attributes, 0).append(image.pixels()), kOriginalSeries);
    }
  }

  std::vector<std::string> Take() { return std::move(messages_); }

 private:
  static void MoveSeries(std::string& reply, uint16_t offset) {
    ImageMessage::Set(reply, kSeriesIndex, ImageMessage(reply).Get(kSeriesIndex) + offset);
  }

  std::string& Start(const ImageMessage& image, Attributes& attributes, size_t pixel_bytes) {
    attributes.Set(kKeepGeometry, "1");
    return messages_.emplace_back(image.CopyWith(attributes.ToXml(), pixel_bytes));
  }

  std::string& Add(size_t index, Attributes& attributes, const Output& output,
                   const Encoding& encoding) {
    Range range;
    if (extremes_) {
      const std::vector<std::string_view> stated = attributes.Values("BitsStored");
      int bits = 0;
      if (stated.empty() || !absl::SimpleAtoi(stated[0], &bits) || bits < 1 || bits > 16)
        bits = bits_stored_;
      range = RangeOf(bits, extremes_->min, extremes_->max);
    }
    const std::span samples(reinterpret_cast<const float*>(output.bytes.data()),
                            output.bytes.size() / sizeof(float));
    const size_t channels = stack_.channels();
    const size_t channel_bytes = stack_.Part(samples, index, 0).size() * encoding.SampleSize();
    std::string& reply = Start(stack_.images()[index], attributes, channels * channel_bytes);
    const auto pixels = std::as_writable_bytes(std::span(reply).last(channels * channel_bytes));
    for (size_t channel = 0; channel < channels; ++channel) {
      EncodeSamples(encoding, stack_.Part(samples, index, channel),
                    &pixels[channel * channel_bytes], range.low, range.high);
    }
    return reply;
  }

  const Stack& stack_;
  const Encoding encoding_;
  const int bits_stored_;
  std::optional<std::ranges::minmax_result<float>> extremes_;  // Only of 16-bit pixels.
  std::vector<std::string> messages_;
};

}  // namespace

absl::StatusOr<std::vector<std::string>> DenoiseVolume(
    const Parcel& volume, absl::FunctionRef<absl::StatusOr<Result>(const Job&)> denoise) {
  const Stack stack(volume);
  const ImageMessage& first = stack.images()[0];
  const Encoding encoding = first.encoding();
  std::vector<float> input(first.samples() * stack.images().size());
  for (size_t i = 0; i < stack.images().size(); ++i) {
    const auto* pixels = reinterpret_cast<const std::byte*>(stack.images()[i].pixels().data());
    for (size_t channel = 0; channel < stack.channels(); ++channel) {
      const std::span part = stack.Part(std::span(input), i, channel);
      ABSL_RETURN_IF_ERROR(DecodeSamples(encoding, pixels, part));
      pixels += part.size() * encoding.SampleSize();
    }
  }

  const Parameters& parameters = volume.parameters;
  const VoxelType type = encoding.complex ? VoxelType::kComplex64 : VoxelType::kFloat32;
  Job job = parameters.job;
  job.image = {stack.shape(), type, std::as_bytes(std::span(input))};
  job.spacing = stack.spacing();
  const std::vector<double>& sigmas = parameters.job.volume_sigmas;
  for (size_t i = 1; i < volume.volumes; ++i) {
    job.volume_sigmas.insert(job.volume_sigmas.end(), sigmas.begin(), sigmas.end());
  }
  if (encoding.complex || first.Get(kImageType) >= ImageMessage::kReal) {
    job.noise_model = NoiseModel::kGaussian;
    job.coils = 0;
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> g_factor, StackGFactors(volume, stack));
  job.g_factor = g_factor;
  job.outputs = {{"denoised", type}};
  if (parameters.send_noise_map) job.outputs.push_back({"sigma", VoxelType::kFloat32});
  absl::StatusOr<Result> answer = denoise(job);
  // A g-factor that nobody asked for must not cost a volume its denoising.
  absl::Status refusal;
  if (!g_factor.empty() && parameters.g_factor == GFactorUse::kAuto &&
      (absl::IsInvalidArgument(answer.status()) || absl::IsUnimplemented(answer.status()))) {
    job.g_factor = {};
    refusal = std::exchange(answer, denoise(job)).status();
  }
  ABSL_ASSIGN_OR_RETURN(const Result result, std::move(answer));
  for (const Output& output : result.outputs) {
    if (output.shape != stack.shape()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the model returned ", ToString(output.shape), " for ", ToString(stack.shape())));
    }
  }

  Replies replies(stack, input, parameters.bits_stored);
  if (!refusal.ok() && parameters.send_warnings) {
    replies.AddWarning(absl::StrCat("series ", first.Get(kSeriesIndex),
                                    " is denoised without its g-factor: ", refusal.message()));
  }
  if (parameters.send_warnings) {
    for (const std::string& warning : result.warnings) {
      replies.AddWarning(absl::StrCat("series ", first.Get(kSeriesIndex), ": ", warning));
    }
  }
  replies.AddDenoised(result.outputs[0]);
  if (parameters.send_originals) replies.AddOriginals();
  if (parameters.send_noise_map) replies.AddNoiseMap(result.outputs[1]);
  return replies.Take();
}

std::vector<std::string> AsTheyCame(std::vector<std::string> messages) {
  for (std::string& message : messages) {
    if (IdOf(message) != MessageId::kImage) continue;
    const ImageMessage image(message);
    Attributes attributes(image.attributes());
    if (!attributes.valid()) continue;
    attributes.Set(kKeepGeometry, "1");
    message = std::move(image.CopyWith(attributes.ToXml(), 0).append(image.pixels()));
  }
  return messages;
}

}  // namespace stillvox::client::mrd
