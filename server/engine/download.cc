#include "server/engine/download.h"

#include <algorithm>
#include <span>

namespace stillvox {

Download::Download(const JobData& data, int64_t stripe_chunk_bytes, std::span<const MaskRun> runs)
    : data_(data),
      plan_(data.plan()),
      stripe_chunk_bytes_(stripe_chunk_bytes),
      cursors_(plan_.outputs.size()) {
  if (!runs.empty()) packing_.emplace(runs, plan_.extent.voxels());
}

int Download::Laggard(int64_t tiles) const {
  int laggard = -1;
  for (int i = 0; i < std::ssize(cursors_); ++i) {
    if (cursors_[i].voxel >= VoxelsFinishedBy(tiles, plan_.outputs[i])) continue;
    if (laggard < 0 || cursors_[i].voxel < cursors_[laggard].voxel) laggard = i;
  }
  return laggard;
}

int64_t Download::VoxelsFinishedBy(int64_t tiles, const Output& output) const {
  if (tiles == 0) return 0;
  int64_t voxels = plan_.SlicesFinishedBy(tiles, output) * plan_.extent.y * plan_.extent.x;
  if (packing_) voxels = packing_->MarkedBefore(voxels);
  if (stripe_chunk_bytes_ == 0 || tiles == plan_.tiles()) return voxels;
  return voxels - voxels % (stripe_chunk_bytes_ / VoxelBytes(output.type));
}

Download::Piece Download::NextPiece(int64_t tiles) {
  const int index = Laggard(tiles);
  const Output& output = plan_.outputs[index];
  Cursor& cursor = cursors_[index];
  const int64_t voxel_bytes = VoxelBytes(output.type);
  const int64_t most = stripe_chunk_bytes_ > 0 ? stripe_chunk_bytes_ : kMaxOutputChunkBytes;
  const int64_t voxels =
      std::min(VoxelsFinishedBy(tiles, output) - cursor.voxel, most / voxel_bytes);
  const int64_t offset = cursor.voxel * voxel_bytes;
  cursor.voxel += voxels;
  return {index, offset, voxels * voxel_bytes};
}

std::span<const std::byte> Download::BytesOf(const Piece& piece) const {
  const Region& region = plan_.outputs[piece.output].region;
  return data_.array<const std::byte>(region).subspan(piece.offset, piece.size);
}

OutputChunk Download::Copy(const Piece& piece) {
  const auto size = static_cast<size_t>(piece.size);
  OutputChunk chunk{piece.output, std::make_unique_for_overwrite<std::byte[]>(size), piece.size};
  if (packing_) {
    const Output& output = plan_.outputs[piece.output];
    const int64_t voxel_bytes = VoxelBytes(output.type);
    packing_->Pack(data_.array<const std::byte>(output.region), voxel_bytes,
                   piece.offset / voxel_bytes, {chunk.data.get(), size});
  } else {
    std::ranges::copy(BytesOf(piece), chunk.data.get());
  }
  if (stripe_chunk_bytes_ == 0) {
    cursors_[piece.output].checksum.Add({chunk.data.get(), size});
    return chunk;
  }
  Checksum checksum;
  checksum.Add({chunk.data.get(), size});
  chunk.stamp = {static_cast<uint64_t>(piece.offset / stripe_chunk_bytes_), checksum.value()};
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
