#include "proto/packing.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

const uint8_t* SkipZeros(const uint8_t* at, const uint8_t* end) {
  for (uint64_t word = 0; end - at >= 8; at += 8) {
    std::memcpy(&word, at, 8);
    if (word != 0) break;
  }
  return std::find_if(at, end, [](uint8_t value) { return value != 0; });
}

}  // namespace

std::vector<MaskRun> FindMaskRuns(std::span<const uint8_t> mask, size_t most) {
  if (mask.size() > UINT32_MAX) return {};
  std::vector<MaskRun> runs;
  uint32_t total = 0;
  const uint8_t* const end = mask.data() + mask.size();
  for (const uint8_t* at = SkipZeros(mask.data(), end); at != end;) {
    if (runs.size() == most) return {};
    const auto* zero = static_cast<const uint8_t*>(std::memchr(at, 0, end - at));
    if (zero == nullptr) zero = end;
    total += static_cast<uint32_t>(zero - at);
    runs.push_back({static_cast<uint32_t>(at - mask.data()), total});
    at = SkipZeros(zero, end);
  }
  return runs;
}

absl::Status Packing::Check() const {
  if (runs_.empty()) return absl::InvalidArgumentError("the mask has no runs");
  int64_t end = 0;
  for (int64_t i = 0; i < std::ssize(runs_); ++i) {
    const int64_t start = runs_[i].start;
    const int64_t length = runs_[i].total - TotalBefore(i);
    if (length < 1 || start < end || start + length > volume_voxels_) {
      return absl::InvalidArgumentError(absl::StrCat(
          "run ", i, " of the mask has ", length, " voxels from index ", start,
          "; it must have at least one, and lie between ", end, " and ", volume_voxels_));
    }
    end = start + length;
  }
  return absl::OkStatus();
}

int64_t Packing::RunOf(int64_t packed) const {
  return std::ranges::upper_bound(runs_, packed, {}, &MaskRun::total) - runs_.begin();
}

int64_t Packing::MarkedBefore(int64_t voxel) const {
  const int64_t earlier = voxel / volume_voxels_ * runs_.back().total;
  const int64_t at = voxel % volume_voxels_;
  const int64_t run = std::ranges::upper_bound(runs_, at, {}, &MaskRun::start) - runs_.begin() - 1;
  if (run < 0) return earlier;
  return earlier + std::min<int64_t>(TotalBefore(run) + at - runs_[run].start, runs_[run].total);
}

int64_t Packing::ShareStart(int64_t packed) const {
  const int64_t origin = packed / runs_.back().total * volume_voxels_;
  const int64_t at = packed % runs_.back().total;
  if (at == 0) return origin;
  const int64_t run = RunOf(at);
  return origin + runs_[run].start + at - TotalBefore(run);
}

void Packing::Walk(int64_t first, int64_t count, Visitor marked, Visitor unmarked) const {
  const int64_t end = ShareStart(first + count);
  int64_t at = ShareStart(first);
  int64_t origin = at - at % volume_voxels_;
  for (int64_t run = RunOf(first % runs_.back().total); at < end;) {
    const int64_t start = origin + runs_[run].start;
    const int64_t stop = std::min(start + runs_[run].total - TotalBefore(run), end);
    if (at < start) unmarked(at, start - at);
    at = std::max(at, start);
    if (at < stop) marked(at, stop - at);
    at = stop;
    if (++run < std::ssize(runs_) || at == end) continue;
    run = 0;
    origin += volume_voxels_;
    if (at < origin) unmarked(at, origin - at);
    at = origin;
  }
}

void Packing::Pack(std::span<const std::byte> array, int64_t voxel_bytes, int64_t first,
                   std::span<std::byte> to) const {
  std::byte* next = to.data();
  const auto gather = [&](int64_t voxel, int64_t length) {
    next = std::copy_n(&array[voxel * voxel_bytes], length * voxel_bytes, next);
  };
  Walk(first, std::ssize(to) / voxel_bytes, gather, [](int64_t, int64_t) {});
}

std::span<std::byte> Packing::Landing(std::span<std::byte> array, int64_t voxel_bytes,
                                      int64_t first, int64_t count) const {
  return array.subspan((ShareStart(first + count) - count) * voxel_bytes, count * voxel_bytes);
}

void Packing::Unpack(std::span<std::byte> array, int64_t voxel_bytes, int64_t first, int64_t count,
                     Visitor fill) const {
  // Voxels only move down, so nothing is overwritten before it has moved.
  const std::byte* next = Landing(array, voxel_bytes, first, count).data();
  const auto scatter = [&](int64_t voxel, int64_t length) {
    std::memmove(&array[voxel * voxel_bytes], next, length * voxel_bytes);
    next += length * voxel_bytes;
  };
  Walk(first, count, scatter, fill);
}

}  // namespace stillvox
