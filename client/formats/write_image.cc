#include <algorithm>
#include <cmath>

#include "client/formats/bart_header.h"
#include "client/formats/image.h"
#include "client/formats/signature.h"
#include "client/library/errors.h"

namespace stillvox::client {
namespace {

constexpr size_t kBlockSamples = size_t{1} << 18;

Contents Encode(const ArrayView& voxels, const Encoding& encoding) {
  const std::span samples(reinterpret_cast<const float*>(voxels.bytes.data()),
                          voxels.bytes.size() / sizeof(float));
  const bool as_they_are = encoding.IsWireFormat() && encoding.WireType() == voxels.type;
  const bool widen = encoding.complex && voxels.type != VoxelType::kComplex64;
  const auto block = [=](size_t index, std::vector<std::byte>& scratch) {
    std::span values = samples.subspan(index * kBlockSamples);
    values = values.first(std::min(values.size(), kBlockSamples));
    if (as_they_are) return std::as_bytes(values);
    std::vector<float> pairs;
    if (widen) {
      pairs.resize(2 * values.size());
      for (size_t i = 0; i < values.size(); ++i) pairs[2 * i] = values[i];
      values = pairs;
    }
    scratch.resize(values.size() * encoding.SampleSize());
    EncodeSamples(encoding, values, scratch.data());
    return std::span<const std::byte>(scratch);
  };
  return {(samples.size() + kBlockSamples - 1) / kBlockSamples, block};
}

// NIfTI has seven axes to BART's sixteen. Axes keep their places if they can.
std::vector<uint64_t> FitToNifti(std::vector<uint64_t> extents) {
  while (extents.size() > 3 && extents.back() == 1) extents.pop_back();
  if (extents.size() > 7)
    extents.erase(std::remove(extents.begin() + 3, extents.end(), 1), extents.end());
  return extents;
}

absl::Status AddSigned(const ImageFiles& files, std::string header, const Contents& voxels,
                       OutputFiles& out) {
  header = Sign(std::move(header), voxels);
  if (files.header == files.voxels) {
    return out.Add(files.header, Concatenate(std::move(header), voxels));
  }
  ABSL_RETURN_IF_ERROR(out.Add(files.voxels, voxels));
  return out.Add(files.header, Concatenate(std::move(header)));
}

MifHeader MifHeaderFor(const ImageInfo& like) {
  if (like.mif) return *like.mif;
  const std::vector<Affine> affines = like.Affines();
  return MifHeader::Create(affines.empty() ? std::nullopt : std::optional(affines[0]),
                           like.Spacing(), like.nifti ? like.nifti->FrameSpacing() : 0);
}

absl::Status AddMif(const ImageFiles& files, const ImageInfo& like, ArrayView voxels,
                    Encoding encoding, std::string_view provenance, OutputFiles& out) {
  // MRtrix scales only integers.
  if (std::isinf(RangeOf(encoding.scalar).second)) encoding = {encoding.scalar, encoding.complex};
  MifHeader header = MifHeaderFor(like);
  if (!provenance.empty()) header.AddLine("stillvox_provenance", provenance);
  header.Reshape(like.mif || like.nifti ? like.extents : FitToNifti(like.extents));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> ordered,
                        Reorder(voxels, header.Strides(), Order::kFile));
  if (ordered != nullptr) voxels.bytes = {ordered.get(), voxels.bytes.size()};
  return AddSigned(files, header.Serialise(encoding), Encode(voxels, encoding), out);
}

}  // namespace

absl::Status WriteImage(const ImageFiles& files, const ImageInfo& like, const ArrayView& voxels,
                        Encoding encoding, OutputFiles& out, std::string_view provenance) {
  if (files.format == Format::kBart) {
    return AddSigned(files, FormatBartHeader(like.extents, provenance),
                     Encode(voxels, {.complex = true}), out);
  }
  encoding.complex |= voxels.type == VoxelType::kComplex64;
  if (files.format == Format::kMif) return AddMif(files, like, voxels, encoding, provenance, out);
  const std::vector<uint64_t> extents = like.nifti ? like.extents : FitToNifti(like.extents);
  NiftiHeader header = like.nifti ? *like.nifti : NiftiHeader::Blank(extents);
  if (like.mif) header.SetGeometry(like.mif->VoxelToWorld(), like.mif->FrameSpacing());
  if (!provenance.empty()) header.AddComment(provenance);
  encoding.big_endian = header.big_endian();
  const bool pair = files.format == Format::kNiftiPair;
  absl::StatusOr<std::string> bytes = header.Serialise(extents, encoding, pair);
  ABSL_RETURN_IF_ERROR(About(files.header, bytes.status()));
  return AddSigned(files, *std::move(bytes), Encode(voxels, encoding), out);
}

}  // namespace stillvox::client
