#include "client/dicom/derived_object.h"

#include <algorithm>
#include <limits>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/dicom/attributes.h"
#include "client/dicom/file.h"
#include "client/dicom/identity.h"
#include "client/library/errors.h"
#include "dcmtk/dcmdata/dcdeftag.h"
#include "dcmtk/dcmdata/dcmetinf.h"
#include "dcmtk/dcmdata/dcsequen.h"

namespace stillvox::client::dicom {
namespace {

// From PS3.16.
struct Code {
  const char* value;
  const char* meaning;
};
constexpr Code kSourceImage{"121322", "Source image for image processing operation"};
constexpr Code kNoiseReduction{"113087", "Smoothing"};
constexpr Code kProcessingEquipment{"109102", "Processing Equipment"};

// Setting a standard attribute to a value of its own type fails only for want of memory.
void Check(const OFCondition& status) {
  if (status.bad()) throw std::bad_alloc();
}

void Set(DcmItem& item, const DcmTagKey& tag, std::string_view text) {
  Check(item.putAndInsertOFStringArray(tag, OFString(text.data(), text.size())));
}

DcmItem& Append(DcmItem& item, const DcmTagKey& sequence) {
  if (Attributes(item).Items(sequence).empty()) delete item.remove(sequence);
  DcmItem* added = nullptr;
  Check(item.findOrCreateSequenceItem(sequence, added, -2));
  return *added;
}

DcmItem& Replace(DcmItem& item, const DcmTagKey& sequence) {
  delete item.remove(sequence);
  DcmItem* added = nullptr;
  Check(item.findOrCreateSequenceItem(sequence, added));
  return *added;
}

void SetCode(DcmItem& item, const Code& code) {
  Set(item, DCM_CodeValue, code.value);
  Set(item, DCM_CodingSchemeDesignator, "DCM");
  Set(item, DCM_CodeMeaning, code.meaning);
}

// Enhanced images must stay PRIMARY.
void MarkDerived(DcmItem& item, const DcmTagKey& tag, bool enhanced) {
  std::vector<std::string> values = absl::StrSplit(Attributes(item).Text(tag), '\\');
  if (values.size() < 3) values = {"", "PRIMARY", "OTHER"};
  values[0] = "DERIVED";
  if (!enhanced) values[1] = "SECONDARY";
  Set(item, tag, absl::StrJoin(values, "\\"));
}

// Within the 64 bytes of a long string, and never cut inside a character or an escape sequence.
std::string DescribeSeries(std::string text, const std::string& character_set) {
  constexpr std::string_view kSuffix = " denoised";
  size_t length = 64 - kSuffix.size();
  if (text.size() > length) {
    if (character_set == "ISO_IR 192") {
      while (length > 0 && (text[length] & 0xC0) == 0x80) --length;
    } else if (!character_set.starts_with("ISO_IR") &&
               !std::all_of(text.data(), &text[length], absl::ascii_isprint)) {
      return text;
    }
    text.resize(length);
  }
  return absl::StrCat(text, kSuffix.substr(text.empty() ? 1 : 0));
}

// PS3.3 requires these of an original enhanced image, and allows them in a derived one, where
// dciodvfy does not. dcm2niix needs some of them, and finds them in a private sequence too.
void SetAsideAcquisition(DcmItem& dataset) {
  constexpr uint16_t kGroup = 0x0017;
  uint16_t block = 0x10;
  while (block < 0xFF && dataset.tagExists(DcmTagKey(kGroup, block))) ++block;
  Check(dataset.putAndInsertString(DcmTag(kGroup, block, EVR_LO), kEquipmentName));
  auto sequence = std::make_unique<DcmSequenceOfItems>(DcmTag(kGroup, block << 8 | 1, EVR_SQ));
  auto* item = new DcmItem;
  Check(sequence->append(item));
  for (const DcmTagKey& tag : {DCM_MRAcquisitionType,
                               DCM_PulseSequenceName,
                               DCM_EchoPulseSequence,
                               DCM_MultipleSpinEcho,
                               DCM_MultiPlanarExcitation,
                               DCM_PhaseContrast,
                               DCM_VelocityEncodingAcquisitionSequence,
                               DCM_TimeOfFlightContrast,
                               DCM_SteadyStatePulseSequence,
                               DCM_EchoPlanarPulseSequence,
                               DCM_SaturationRecovery,
                               DCM_SpectrallySelectedSuppression,
                               DCM_OversamplingPhase,
                               DCM_GeometryOfKSpaceTraversal,
                               DCM_RectilinearPhaseEncodeReordering,
                               DCM_SegmentedKSpaceTraversal,
                               DCM_CoverageOfKSpace,
                               DCM_NumberOfKSpaceTrajectories,
                               DCM_BulkMotionCompensationTechnique,
                               DCM_BulkMotionSignalSource,
                               DCM_CardiacRRIntervalSpecified,
                               DCM_IntervalsAcquired,
                               DCM_IntervalsRejected}) {
    if (DcmElement* element = dataset.remove(tag)) Check(item->insert(element));
  }
  Check(dataset.insert(sequence.release(), OFTrue));
}

class Deriver {
 public:
  Deriver(DcmDataset& dataset, const Instance& source, const Derivation& derivation)
      : dataset_(dataset),
        source_(source),
        derivation_(derivation),
        sop_class_(Attributes(dataset).Text(DCM_SOPClassUID)) {}

  void Run() {
    const Attributes before(dataset_);
    const std::vector<DcmItem*> frames = before.Items(DCM_PerFrameFunctionalGroupsSequence);
    const std::vector<DcmItem*> shared = before.Items(DCM_SharedFunctionalGroupsSequence);
    std::string description = before.Text(DCM_SeriesDescription);
    if (description.empty()) description = before.Text(DCM_ProtocolName);
    description = DescribeSeries(description, before.Text(DCM_SpecificCharacterSet));

    Set(dataset_, DCM_SOPInstanceUID, derivation_.uid);
    Set(dataset_, DCM_SeriesInstanceUID, derivation_.series_uid);
    Set(dataset_, DCM_SeriesNumber, absl::StrCat(DerivedSeriesNumber(source_.series_number)));
    Set(dataset_, DCM_SeriesDescription, description);
    Renew(dataset_, DCM_ConcatenationUID);
    Renew(dataset_, DCM_SOPInstanceUIDOfConcatenationSource);
    MarkDerived(dataset_, DCM_ImageType, !frames.empty());
    if (frames.empty()) {
      DescribeDerivation(dataset_, std::nullopt);
    } else {
      for (DcmItem* groups : shared) MarkGroups(*groups);
      for (int i = 0; i < std::min<int>(frames.size(), source_.format.frames); ++i) {
        MarkGroups(*frames[i]);
        DescribeDerivation(Replace(*frames[i], DCM_DerivationImageSequence), i);
      }
      AddEvidence();
      SetAsideAcquisition(dataset_);
    }
    AddEquipment();
    RemoveStale();
    SetPixels();
  }

 private:
  void Renew(DcmItem& item, const DcmTagKey& tag) const {
    OFString uid;
    if (item.findAndGetOFString(tag, uid).good() && !uid.empty()) {
      Set(item, tag, DeriveUid(derivation_.uid_seed, uid.c_str()));
    }
  }

  void MarkGroups(DcmItem& item) const {
    delete item.remove(DCM_DerivationImageSequence);
    const Attributes groups(item);
    for (DcmItem* type : groups.Items(DCM_MRImageFrameTypeSequence)) {
      MarkDerived(*type, DCM_FrameType, true);
    }
    // Philips makes classic images from these.
    for (DcmItem* classic : groups.Items(kPhilipsPerFrame)) {
      Renew(*classic, DCM_SOPInstanceUID);
      if (classic->tagExists(DCM_ImageType)) MarkDerived(*classic, DCM_ImageType, false);
    }
  }

  void Refer(DcmItem& item) const {
    Set(item, DCM_ReferencedSOPClassUID, sop_class_);
    Set(item, DCM_ReferencedSOPInstanceUID, source_.uid);
  }

  void DescribeDerivation(DcmItem& item, std::optional<int> frame) const {
    Set(item, DCM_DerivationDescription, derivation_.descriptions[frame.value_or(0)]);
    SetCode(Append(item, DCM_DerivationCodeSequence), kNoiseReduction);
    DcmItem& image = Replace(item, DCM_SourceImageSequence);
    Refer(image);
    if (frame && source_.format.frames > 1) {
      Set(image, DCM_ReferencedFrameNumber, absl::StrCat(*frame + 1));
    }
    Set(image, DCM_SpatialLocationsPreserved, "YES");
    SetCode(Replace(image, DCM_PurposeOfReferenceCodeSequence), kSourceImage);
  }

  void AddEvidence() const {
    DcmItem& study = Replace(dataset_, DCM_SourceImageEvidenceSequence);
    Set(study, DCM_StudyInstanceUID, source_.study_uid);
    DcmItem& series = Replace(study, DCM_ReferencedSeriesSequence);
    Set(series, DCM_SeriesInstanceUID, source_.series_uid);
    Refer(Replace(series, DCM_ReferencedSOPSequence));
  }

  // The version is in the description: dcm2niix would take a Software Versions here for the
  // scanner's, on which its slice times depend.
  void AddEquipment() const {
    DcmItem& equipment = Append(dataset_, DCM_ContributingEquipmentSequence);
    Set(equipment, DCM_Manufacturer, kEquipmentName);
    Set(equipment, DCM_ContributionDescription, derivation_.descriptions[0]);
    SetCode(Replace(equipment, DCM_PurposeOfReferenceCodeSequence), kProcessingEquipment);
  }

  // What was true of the source's pixels or file only.
  void RemoveStale() const {
    for (const DcmTagKey& tag :
         {DCM_InstanceCreationDate, DCM_InstanceCreationTime, DCM_InstanceCreatorUID,
          DCM_IconImageSequence, DCM_SmallestPixelValueInSeries, DCM_LargestPixelValueInSeries,
          DCM_HistogramSequence, DCM_ExtendedOffsetTable, DCM_ExtendedOffsetTableLengths,
          DCM_EncapsulatedPixelDataValueTotalLength, DCM_MACParametersSequence}) {
      delete dataset_.remove(tag);
    }
  }

  void SetPixels() const {
    const PixelFormat& format = source_.format;
    const std::span<const uint16_t> pixels = derivation_.pixels;
    const int bits = derivation_.widen ? format.bits_allocated : format.bits_stored;
    Check(dataset_.putAndInsertUint16(DCM_BitsStored, bits));
    Check(dataset_.putAndInsertUint16(DCM_HighBit, bits - 1));
    if (format.lossy) Set(dataset_, DCM_LossyImageCompression, "01");
    const auto [lowest, highest] = format.Extremes(pixels);
    for (const auto& [tag, value] : {std::pair(DCM_SmallestImagePixelValue, lowest),
                                     std::pair(DCM_LargestImagePixelValue, highest)}) {
      Check(format.is_signed ? dataset_.putAndInsertSint16(DcmTag(tag, EVR_SS), value)
                             : dataset_.putAndInsertUint16(DcmTag(tag, EVR_US), value));
    }
    if (format.bits_allocated == 16) {
      Check(dataset_.putAndInsertUint16Array(DCM_PixelData, pixels.data(), pixels.size()));
    } else {
      const std::vector<uint8_t> bytes(pixels.begin(), pixels.end());
      Check(dataset_.putAndInsertUint8Array(DCM_PixelData, bytes.data(), bytes.size()));
    }
  }

  DcmDataset& dataset_;
  const Instance& source_;
  const Derivation& derivation_;
  const std::string sop_class_;
};

}  // namespace

int DerivedSeriesNumber(std::optional<int> source) {
  // Scanners count series in ones, hundreds or thousands.
  constexpr int kOffset = 10000;
  return std::clamp(source.value_or(0), 0, std::numeric_limits<int>::max() - kOffset) + kOffset;
}

absl::Status WriteDerived(const Instance& source, const Derivation& derivation,
                          const std::string& path) {
  std::shared_ptr<DcmFileFormat> header = std::move(source.header);
  if (header == nullptr) {
    header = std::make_shared<DcmFileFormat>();
    ABSL_RETURN_IF_ERROR(About(source.path, Load(source.path, *header)));
    KeepHeader(*header->getDataset());
  }
  DcmFileFormat& file = *header;
  DcmDataset& dataset = *file.getDataset();
  if (Attributes(dataset).Text(DCM_SOPInstanceUID) != source.uid) {
    return Invalid(source.path, ": it changed while it was being denoised");
  }
  if (!dataset.tagExistsWithValue(DCM_SOPClassUID)) {
    Set(dataset, DCM_SOPClassUID,
        Attributes(*file.getMetaInfo()).Text(DCM_MediaStorageSOPClassUID));
  }
  Deriver(dataset, source, derivation).Run();
  // Explicit VR would turn an implicit file's private attributes into UN, which readers pass over.
  const E_TransferSyntax syntax = dataset.getOriginalXfer() == EXS_LittleEndianImplicit
                                      ? EXS_LittleEndianImplicit
                                      : EXS_LittleEndianExplicit;
  const OFCondition status = file.saveFile(path.c_str(), syntax, EET_UndefinedLength, EGL_withoutGL,
                                           EPD_withoutPadding, 0, 0, EWM_createNewMeta);
  if (status.good()) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(path, ": cannot write it: ", status.text()));
}

}  // namespace stillvox::client::dicom
