#include "server/engine/download.h"

#include <algorithm>
#include <span>

namespace stillvox {

Download::Download(const JobData& data)
    : data_(data), plan_(data.plan()), cursors_(plan_.outputs.size()) {}

int Download::Laggard(int64_t tiles) const {
  int laggard = -1;
  for (int i = 0; i < std::ssize(cursors_); ++i) {
    if (cursors_[i].voxel >= VoxelsFinishedBy(tiles, plan_.outputs[i])) continue;
    if (laggard < 0 || cursors_[i].voxel < cursors_[laggard].voxel) laggard = i;
  }
  return laggard;
}

int64_t Download::VoxelsFinishedBy(int64_t tiles, const Output& output) const {
  return plan_.SlicesFinishedBy(tiles, output) * plan_.extent.y * plan_.extent.x;
}

OutputChunk Download::NextChunk(int64_t tiles) {
  const int index = Laggard(tiles);
  const Output& output = plan_.outputs[index];
  Cursor& cursor = cursors_[index];
  const int64_t voxel_bytes = VoxelBytes(output.type);
  const int64_t voxels =
      std::min(VoxelsFinishedBy(tiles, output) - cursor.voxel, kMaxOutputChunkBytes / voxel_bytes);
  const std::span<const std::byte> bytes =
      data_.array<const std::byte>(output.region)
          .subspan(cursor.voxel * voxel_bytes, voxels * voxel_bytes);
  cursor.voxel += voxels;

  OutputChunk chunk{index, std::make_unique_for_overwrite<std::byte[]>(bytes.size()),
                    std::ssize(bytes)};
  std::ranges::copy(bytes, chunk.data.get());
  cursor.checksum.Add({chunk.data.get(), bytes.size()});
  return chunk;
}

std::vector<uint64_t> Download::checksums() const {
  std::vector<uint64_t> values(cursors_.size());
  std::ranges::transform(cursors_, values.begin(),
                         [](const Cursor& cursor) { return cursor.checksum.value(); });
  return values;
}

double Download::MeanSigma() const {
  if (plan_.spec.sigma && plan_.spec.g_factor == MapMode::kNone) return plan_.GivenSigma(0);
  double sum = 0;
  double voxels = 0;
  for (const TileNoise& tile : data_.array<const TileNoise>(plan_.tile_noise)) {
    sum += tile.sigma;
    voxels += static_cast<double>(tile.live_voxels);
  }
  return voxels == 0 ? 0 : sum / voxels;
}

NoiseModel Download::ChosenNoiseModel() const {
  const std::span<const TileNoise> tiles = data_.array<const TileNoise>(plan_.tile_noise);
  return std::ranges::any_of(tiles, &TileNoise::gaussian) ? NoiseModel::kGaussian
                                                          : NoiseModel::kRician;
}

}  // namespace stillvox
