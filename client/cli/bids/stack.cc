#include "client/cli/bids/stack.h"

#include <algorithm>

#include "client/formats/samples.h"

namespace stillvox::client::bids {
namespace {

Output Own(std::vector<float> samples, const Shape& shape, bool complex, const std::string& name) {
  const auto storage = std::make_shared<const std::vector<float>>(std::move(samples));
  const VoxelType type = complex ? VoxelType::kComplex64 : VoxelType::kFloat32;
  return {{shape, type, std::as_bytes(std::span(*storage))}, name, storage};
}

std::span<const float> SamplesOf(const Output& output) {
  return {reinterpret_cast<const float*>(output.bytes.data()), output.bytes.size() / sizeof(float)};
}

}  // namespace

Output StackEchoes(const std::vector<ArrayView>& echoes) {
  Shape shape = echoes[0].shape;
  std::vector<float> stack;
  for (size_t echo = 0; echo < echoes.size(); ++echo) {
    const std::vector<float> samples = ToFloats(echoes[echo]);
    const size_t volume = samples.size() / shape.frames;
    stack.resize(samples.size() * echoes.size());
    for (size_t frame = 0; frame < shape.frames; ++frame) {
      std::copy_n(&samples[frame * volume], volume,
                  &stack[(frame * echoes.size() + echo) * volume]);
    }
  }
  shape.frames *= echoes.size();
  return Own(std::move(stack), shape, echoes[0].type == VoxelType::kComplex64, "");
}

Output EchoOf(const Output& stack, size_t echo, size_t echoes) {
  if (echoes == 1) return stack;
  Shape shape = stack.shape;
  shape.frames = shape.frames * std::exchange(shape.channels, 1) / echoes;
  const std::span<const float> all = SamplesOf(stack);
  std::vector<float> samples(all.size() / echoes);
  const size_t volume = samples.size() / shape.frames;
  for (size_t frame = 0; frame < shape.frames; ++frame) {
    std::copy_n(&all[(frame * echoes + echo) * volume], volume, &samples[frame * volume]);
  }
  return Own(std::move(samples), shape, stack.type == VoxelType::kComplex64, stack.name);
}

Output JoinParts(const ArrayView& real, const ArrayView& imaginary) {
  std::vector<float> samples;
  for (size_t part = 0; part < 2; ++part) {
    const std::vector<float> values = ToFloats(part == 0 ? real : imaginary);
    samples.resize(2 * values.size());
    for (size_t i = 0; i < values.size(); ++i) samples[2 * i + part] = values[i];
  }
  return Own(std::move(samples), real.shape, true, "");
}

Output PartOf(const Output& complex, size_t part) {
  const std::span<const float> samples = SamplesOf(complex);
  std::vector<float> values(samples.size() / 2);
  for (size_t i = 0; i < values.size(); ++i) values[i] = samples[2 * i + part];
  return Own(std::move(values), complex.shape, false, complex.name);
}

}  // namespace stillvox::client::bids
