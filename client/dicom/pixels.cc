#include "client/dicom/pixels.h"

#include <algorithm>
#include <fstream>
#include <span>

#include "client/dicom/compressed_frames.h"
#include "client/dicom/file.h"
#include "client/dicom/jpeg2000.h"
#include "client/dicom/toolkit.h"
#include "client/library/errors.h"
#include "dcmtk/dcmdata/dcdeftag.h"
#include "dcmtk/dcmdata/dcpixel.h"
#include "dcmtk/dcmdata/dcpixseq.h"
#include "dcmtk/dcmdata/dcpxitem.h"

namespace stillvox::client::dicom {
namespace {

// Joins the fragments of each frame.
absl::StatusOr<std::vector<std::string>> ReadFrames(DcmPixelData& data, E_TransferSyntax syntax,
                                                    int count) {
  DcmPixelSequence* sequence = nullptr;
  if (data.getEncapsulatedRepresentation(syntax, nullptr, sequence).bad() || sequence->card() < 2) {
    return Invalid("it is damaged: it has no compressed frames");
  }
  std::vector<std::string> frames;
  // The first item is the offset table, which may be empty.
  DcmObject* item = sequence->nextInContainer(nullptr);
  while ((item = sequence->nextInContainer(item)) != nullptr) {
    Uint8* bytes = nullptr;
    if (static_cast<DcmPixelItem*>(item)->getUint8Array(bytes).bad()) {
      return Invalid("it is damaged: a compressed frame cannot be read");
    }
    const std::string_view fragment(reinterpret_cast<const char*>(bytes), item->getLengthField());
    const bool starts =
        syntax == EXS_RLELossless || fragment.starts_with("\xFF\xD8") || StartsJpeg2000(fragment);
    if (frames.empty() || (count > 1 && starts)) frames.emplace_back();
    frames.back() += fragment;
  }
  if (std::ssize(frames) == count) return frames;
  return Invalid("it is damaged: it has ", frames.size(), " compressed frames and claims ", count);
}

absl::Status CopyPlain(DcmElement& data, const PixelFormat& format, std::span<uint16_t> pixels) {
  Uint8* bytes = nullptr;
  Uint16* words = nullptr;
  const bool narrow = format.bits_allocated == 8;
  if ((narrow ? data.getUint8Array(bytes) : data.getUint16Array(words)).bad() ||
      data.getLength() < pixels.size() * (format.bits_allocated / 8)) {
    return Invalid("its pixel data are too short");
  }
  if (narrow) {
    std::copy_n(bytes, pixels.size(), pixels.begin());
  } else {
    std::copy_n(words, pixels.size(), pixels.begin());
  }
  return absl::OkStatus();
}

absl::Status Decode(DcmDataset& dataset, const PixelFormat& format, std::span<uint16_t> pixels) {
  DcmElement* element = nullptr;
  dataset.findAndGetElement(DCM_PixelData, element);
  auto* data = dynamic_cast<DcmPixelData*>(element);
  if (data == nullptr) return Invalid("it has no pixel data");
  const E_TransferSyntax syntax = dataset.getOriginalXfer();
  if (!DcmXfer(syntax).usesEncapsulatedFormat()) return CopyPlain(*data, format, pixels);

  ABSL_ASSIGN_OR_RETURN(const auto frames, ReadFrames(*data, syntax, format.frames));
  if (StartsJpeg2000(frames[0])) {
    const size_t size = pixels.size() / frames.size();
    for (size_t i = 0; i < frames.size(); ++i) {
      ABSL_RETURN_IF_ERROR(
          DecodeJpeg2000(frames[i], format.columns, pixels.subspan(i * size, size)));
    }
    return absl::OkStatus();
  }
  const char* name = DcmXfer(syntax).getXferName();
  for (const std::string& frame : frames) {
    if (syntax == EXS_RLELossless ? IsWholeRle(frame, format) : IsWholeJpeg(frame, format))
      continue;
    return Invalid("its pixels, in ", name, ", are damaged or cannot be decoded");
  }
  // An icon has pixel data of its own, which need not be decoded.
  delete dataset.remove(DCM_IconImageSequence);
  TakeJpegComplaint();
  const OFCondition status = dataset.chooseRepresentation(EXS_LittleEndianExplicit, nullptr);
  if (const std::string complaint = TakeJpegComplaint(); status.bad() || !complaint.empty()) {
    return Invalid("its pixels, in ", name,
                   ", cannot be decoded: ", status.bad() ? status.text() : complaint);
  }
  // The decoder may have found fewer bits than the header has.
  PixelFormat decoded = format;
  Uint16 bits = 0;
  if (dataset.findAndGetUint16(DCM_BitsAllocated, bits).good()) decoded.bits_allocated = bits;
  return CopyPlain(*data, decoded, pixels);
}

absl::Status ReadRaw(const Instance& instance, std::span<uint16_t> pixels) {
  if (instance.format.offset && instance.format.bits_allocated == 16) {
    std::ifstream file(instance.path, std::ios::binary);
    file.seekg(*instance.format.offset);
    file.read(reinterpret_cast<char*>(pixels.data()), pixels.size_bytes());
    return file ? absl::OkStatus() : Invalid("cannot read its pixels");
  }
  DcmFileFormat file;
  ABSL_RETURN_IF_ERROR(Load(instance.path, file));
  return Decode(*file.getDataset(), instance.format, pixels);
}

}  // namespace

absl::StatusOr<std::vector<uint16_t>> ReadPixels(const Instance& instance) {
  const PixelFormat& format = instance.format;
  std::vector<uint16_t> pixels(format.Count());
  ABSL_RETURN_IF_ERROR(About(instance.path, ReadRaw(instance, pixels)));
  if (format.bits_stored == 16) return pixels;
  // The bits around the stored ones may hold anything.
  const int shift = format.high_bit + 1 - format.bits_stored;
  const uint16_t mask = (1 << format.bits_stored) - 1;
  const uint16_t sign = -format.Lowest(format.bits_stored);
  for (uint16_t& pixel : pixels) pixel = ((pixel >> shift & mask) ^ sign) - sign;
  return pixels;
}

}  // namespace stillvox::client::dicom
