#include "client/dicom/instance.h"

#include <algorithm>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "client/dicom/attributes.h"
#include "client/dicom/csa_header.h"
#include "client/dicom/file.h"
#include "client/dicom/identity.h"
#include "client/dicom/slices.h"
#include "client/library/errors.h"
#include "dcmtk/dcmdata/dcdeftag.h"
#include "dcmtk/dcmdata/dcistrmf.h"
#include "dcmtk/dcmdata/dcmetinf.h"
#include "dcmtk/dcmdata/dcspchrs.h"
#include "dcmtk/dcmdata/dcuid.h"

namespace stillvox::client::dicom {
namespace {

std::optional<int> Integer(const Attributes& attributes, const auto& tag) {
  const std::optional<double> number = attributes.Number(tag);
  if (!number || std::abs(*number) > std::numeric_limits<int>::max()) return std::nullopt;
  return static_cast<int>(*number);
}

// Text that is safe on a terminal.
std::string Printable(const Attributes& dataset, std::string text) {
  constexpr size_t kMaxBytes = 256;
  text.resize(std::min(text.size(), kMaxBytes));
  if (std::ranges::all_of(text, absl::ascii_isprint)) return text;
  DcmSpecificCharacterSet converter;
  OFString utf8;
  const bool converted =
      converter.selectCharacterSet(dataset.Text(DCM_SpecificCharacterSet).c_str()).good() &&
      converter.convertString(text.data(), text.size(), utf8).good();
  if (converted) text = utf8.c_str();
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    // U+0080 to U+009F are controls too.
    if (i > 0 && text[i - 1] == '\xC2' && byte < 0xA0) text[i - 1] = text[i] = '?';
    if (absl::ascii_iscntrl(byte) || (!converted && byte > 0x7F)) text[i] = '?';
  }
  return text;
}

void ReadNames(const Attributes& dataset, Instance& instance) {
  instance.uid = dataset.Text(DCM_SOPInstanceUID);
  instance.series_uid = dataset.Text(DCM_SeriesInstanceUID);
  instance.study_uid = dataset.Text(DCM_StudyInstanceUID);
  instance.frame_of_reference = dataset.Text(DCM_FrameOfReferenceUID);
  instance.series_number = Integer(dataset, DCM_SeriesNumber);
  instance.number = Integer(dataset, DCM_InstanceNumber);
  // A protocol's name counts only by itself, since GE gives the whole exam's to each series.
  std::string name = dataset.Text(DCM_SeriesDescription);
  if (name.empty()) name = dataset.Text(DCM_ProtocolName);
  instance.named_localiser = NamesLocaliser(name);
  instance.description = Printable(dataset, std::move(name));
}

const Reason* WhyLeftOut(const std::string& sop_class, const Attributes& dataset) {
  if (sop_class == UID_MediaStorageDirectoryStorage) return &kDirectory;
  if (sop_class == UID_EnhancedMRColorImageStorage) return &kColour;
  if (sop_class == UID_ParametricMapStorage) return &kMap;
  if (sop_class == UID_SecondaryCaptureImageStorage ||
      sop_class.starts_with(UID_SecondaryCaptureImageStorage ".")) {
    return &kSecondaryCapture;
  }
  if (dataset.Has(DCM_ContentSequence) || dataset.Has(DCM_EncapsulatedDocument) ||
      dataset.Text(DCM_Modality) == "SR") {
    return &kReport;
  }
  if (sop_class != UID_MRImageStorage && sop_class != UID_EnhancedMRImageStorage &&
      sop_class != UID_LegacyConvertedEnhancedMRImageStorage) {
    return &kNotMr;
  }
  if (const std::string modality = dataset.Text(DCM_Modality);
      !modality.empty() && modality != "MR") {
    return &kNotMr;
  }
  if (dataset.Number(DCM_SamplesPerPixel) > 1 ||
      dataset.Text(DCM_PhotometricInterpretation) == "PALETTE COLOR") {
    return &kColour;
  }
  if (const auto bits = dataset.Number(DCM_BitsAllocated); bits && bits != 8 && bits != 16) {
    return &kOtherDepth;
  }
  return dataset.Items(DCM_ModalityLUTSequence).empty() ? nullptr : &kLookupTable;
}

absl::StatusOr<PixelFormat> ReadFormat(DcmDataset& item, const Attributes& dataset) {
  DcmElement* pixels = nullptr;
  if (item.findAndGetElement(DCM_PixelData, pixels).bad()) {
    return Invalid("it is damaged: it has no pixel data");
  }
  const DcmXfer syntax(item.getOriginalXfer());
  PixelFormat format;
  format.rows = Integer(dataset, DCM_Rows).value_or(0);
  format.columns = Integer(dataset, DCM_Columns).value_or(0);
  format.frames = Integer(dataset, DCM_NumberOfFrames).value_or(1);
  format.bits_allocated = Integer(dataset, DCM_BitsAllocated).value_or(0);
  format.bits_stored = Integer(dataset, DCM_BitsStored).value_or(format.bits_allocated);
  if (std::min({format.rows, format.columns, format.frames, format.bits_stored}) < 1 ||
      std::max(format.rows, format.columns) > UINT16_MAX ||
      format.bits_stored > format.bits_allocated) {
    return Invalid("it is damaged: it claims ", format.columns, "x", format.rows, "x",
                   format.frames, " pixels of ", format.bits_stored, " bits in ",
                   format.bits_allocated);
  }
  format.high_bit = std::clamp(Integer(dataset, DCM_HighBit).value_or(0), format.bits_stored - 1,
                               format.bits_allocated - 1);
  format.is_signed = dataset.Number(DCM_PixelRepresentation) == 1;
  format.mapped = dataset.Has(DCM_RealWorldValueMappingSequence);
  // The other syntaxes that allow loss need not have any.
  format.lossy = dataset.Text(DCM_LossyImageCompression) == "01" || syntax == EXS_JPEGProcess1 ||
                 syntax == EXS_JPEGProcess2_4;
  if (const std::optional<int> padding = Integer(dataset, DCM_PixelPaddingValue)) {
    format.padding = format.Value(static_cast<uint16_t>(*padding));
  }
  const size_t bytes = format.Count() * (format.bits_allocated / 8);
  if (syntax.usesEncapsulatedFormat()) {
    if (bytes < UINT32_MAX) return format;
    return Invalid("it claims ", bytes, " bytes of pixels, and a file can hold 4 GiB");
  }
  // A row too many means a wrong size, and so a sheared image. Less than that is padding.
  if (const size_t held = pixels->getLengthField();
      held < bytes || held - bytes > std::max<size_t>(1, bytes / format.rows / format.frames - 1)) {
    return Invalid("it is damaged: it has ", held, " bytes of pixel data, and its size needs ",
                   bytes);
  }
  const auto* source = dynamic_cast<const DcmInputFileStreamFactory*>(pixels->getInputStream());
  if (source != nullptr && syntax.isLittleEndian()) format.offset = source->getOffset();
  return format;
}

absl::Status Read(Instance& instance, std::atomic<int64_t>* room) {
  ABSL_ASSIGN_OR_RETURN(const bool is_dicom, LooksLikeDicom(instance.path));
  if (!is_dicom) {
    instance.left_out = &kNotDicom;
    return absl::OkStatus();
  }
  const auto parsed = std::make_shared<DcmFileFormat>();
  DcmFileFormat& file = *parsed;
  const absl::Status loaded = Load(instance.path, file);
  const Attributes dataset(*file.getDataset());
  // The series of a damaged file is not whole.
  ReadNames(dataset, instance);
  ABSL_RETURN_IF_ERROR(loaded);
  std::string sop_class = dataset.Text(DCM_SOPClassUID);
  if (sop_class.empty()) {
    sop_class = Attributes(*file.getMetaInfo()).Text(DCM_MediaStorageSOPClassUID);
  }
  if (sop_class.empty()) return Invalid("it is damaged: it has no SOP class");
  instance.left_out =
      IsOwnResult(*file.getDataset()) ? &kOwnResult : WhyLeftOut(sop_class, dataset);
  if (instance.left_out != nullptr) return absl::OkStatus();

  instance.three_dimensional = dataset.Text(DCM_MRAcquisitionType) == "3D" &&
                               !absl::StrContains(dataset.Text(DCM_ScanningSequence), "EP") &&
                               dataset.Text(DCM_EchoPlanarPulseSequence) != "YES";
  instance.protocol_slice =
      FindCsaInteger(dataset.Bytes(kSiemensCsaImage), "ProtocolSliceNumber").value_or(0);
  instance.announced_slices = Integer(dataset, DCM_ImagesInAcquisition)
                                  .value_or(Integer(dataset, kPhilipsSlices).value_or(0));
  ABSL_ASSIGN_OR_RETURN(instance.format, ReadFormat(*file.getDataset(), dataset));
  ABSL_RETURN_IF_ERROR(FindSlices(dataset, instance));

  constexpr int64_t kElementsPerFrame = 250;
  const int64_t elements = file.getDataset()->card() + kElementsPerFrame * instance.format.frames;
  if (room != nullptr && room->fetch_sub(elements) >= elements) {
    KeepHeader(*file.getDataset());
    instance.header = parsed;
  }
  return absl::OkStatus();
}

}  // namespace

std::pair<int, int> PixelFormat::Extremes(std::span<const uint16_t> pixels) const {
  // With this bit flipped, unsigned values are in the order of signed ones.
  const uint16_t flip = is_signed ? 0 : 0x8000;
  int16_t lowest = INT16_MAX;
  int16_t highest = INT16_MIN;
  for (const uint16_t pixel : pixels) {
    lowest = std::min(lowest, static_cast<int16_t>(pixel ^ flip));
    highest = std::max(highest, static_cast<int16_t>(pixel ^ flip));
  }
  return {lowest + flip, highest + flip};
}

Instance ReadInstance(const std::string& path, std::atomic<int64_t>* room) {
  Instance instance;
  instance.path = path;
  instance.damage = About(path, Read(instance, room));
  return instance;
}

}  // namespace stillvox::client::dicom
