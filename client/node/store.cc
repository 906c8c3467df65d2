#include "client/node/store.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "client/dicom/identity.h"
#include "client/node/mr_classes.h"
#include "client/node/spool.h"
#include "dcmtk/dcmdata/dcdeftag.h"
#include "dcmtk/dcmdata/dcfilefo.h"
#include "dcmtk/dcmdata/dcmetinf.h"
#include "dcmtk/dcmdata/dcostrma.h"

namespace stillvox::client::node {
namespace {

using Kind = Report::Kind;

constexpr StoreStatus kNoRoom = {STATUS_STORE_Refused_OutOfResources,
                                 "The spool is full; send this again later"};

// Writes the bytes that arrive to the spool, as far as the node grants room. After a failure it
// swallows the rest, so that the request can still be answered.
class Upload final : public DcmConsumer {
 public:
  Upload(const Layout& spool, const Channel& node, bool is_wanted) : node_(node) {
    if (!is_wanted) return;
    const Grant grant = Ask(node, {Kind::kReserve});
    if (!grant.granted) return;
    path_ = spool.Work(grant.file);
    file_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!file_.valid()) Fail();
  }

  // The file, if it has every byte.
  std::optional<Path> Finish() {
    if (!file_.valid()) return std::nullopt;
    // Write-back errors are sure to show only on the descriptor that wrote.
    if (fsync(file_.get()) == 0) return path_;
    Fail();
    return std::nullopt;
  }

  offile_off_t write(const void* bytes, offile_off_t size) override {
    for (room_ -= size; room_ < 0; room_ += kReserveBytes) {
      // An echo only shows the node that the caller makes progress.
      if (!Ask(node_, {file_.valid() ? Kind::kReserve : Kind::kEcho}).granted) file_ = Descriptor();
    }
    for (offile_off_t done = 0; file_.valid() && done < size;) {
      const ssize_t count =
          ::write(file_.get(), static_cast<const char*>(bytes) + done, size - done);
      if (count <= 0) Fail();
      done += count;
    }
    return size;
  }
  OFBool good() const override { return true; }
  OFCondition status() const override { return EC_Normal; }
  OFBool isFlushed() const override { return true; }
  offile_off_t avail() const override { return INT32_MAX; }
  void flush() override {}

 private:
  void Fail() {
    const int error = errno;
    LOG_EVERY_N_SEC(WARNING, 10) << "refusing instances: cannot write to the spool: "
                                 << std::strerror(error);
    file_ = Descriptor();
  }

  const Channel& node_;
  Path path_;
  Descriptor file_;
  int64_t room_ = kReserveBytes;
};

class UploadStream final : public DcmOutputStream {
 public:
  explicit UploadStream(Upload& upload) : DcmOutputStream(&upload) {}
};

void WriteFileHeader(const T_DIMSE_C_StoreRQ& request, const char* transfer_syntax,
                     DcmOutputStream& stream) {
  constexpr E_TransferSyntax kSyntax = EXS_LittleEndianExplicit;
  constexpr std::array<Uint8, 2> kVersion = {0, 1};
  DcmMetaInfo header;
  header.putAndInsertUint32(DCM_FileMetaInformationGroupLength, 0);
  header.putAndInsertUint8Array(DCM_FileMetaInformationVersion, kVersion.data(), kVersion.size());
  header.putAndInsertString(DCM_MediaStorageSOPClassUID, request.AffectedSOPClassUID);
  header.putAndInsertString(DCM_MediaStorageSOPInstanceUID, request.AffectedSOPInstanceUID);
  header.putAndInsertString(DCM_TransferSyntaxUID, transfer_syntax);
  header.putAndInsertString(DCM_ImplementationClassUID, OFFIS_IMPLEMENTATION_CLASS_UID);
  header.computeGroupLengthAndPadding(EGL_withGL, EPD_noChange, kSyntax, EET_ExplicitLength);
  header.transferInit();
  header.write(stream, kSyntax, EET_ExplicitLength, nullptr);
  header.transferEnd();
}

std::string Text(DcmItem& dataset, const DcmTagKey& tag) {
  OFString text;
  dataset.findAndGetOFStringArray(tag, text);
  return text.c_str();
}

// Zero if it is absent or negative.
double Number(DcmItem& dataset, const DcmTagKey& tag) {
  long number = 0;
  dataset.findAndGetLongInt(tag, number);
  return std::max<double>(number, 0);
}

bool IsUid(std::string_view text) {
  return !text.empty() && text.size() <= 64 &&
         text.find_first_not_of("0123456789.") == std::string_view::npos;
}

Instance Describe(DcmDataset& dataset) {
  const std::string series = Text(dataset, DCM_SeriesInstanceUID);
  const std::string protocol = Text(dataset, DCM_ProtocolName);
  Instance instance = {.key = {Hash(series), Hash(Text(dataset, DCM_SOPInstanceUID))},
                       .group = Hash(absl::StrCat(Text(dataset, DCM_StudyInstanceUID), "\\",
                                                  protocol.empty() ? series : protocol))};
  const auto saturate = [](double value) -> uint32_t {
    return std::min<double>(value, UINT32_MAX);
  };
  const double frames = std::max(Number(dataset, DCM_NumberOfFrames), 1.0);
  if (frames == 1) instance.series_size = saturate(Number(dataset, DCM_ImagesInAcquisition));
  if (DcmXfer(dataset.getOriginalXfer()).isPixelDataCompressed()) {
    instance.decoded_kib =
        saturate(frames * Number(dataset, DCM_Rows) * Number(dataset, DCM_Columns) *
                 Number(dataset, DCM_BitsAllocated) / 8 / 1024);
  }
  return instance;
}

StoreStatus Refuse(const Channel& node, const StoreStatus& status) {
  LOG(WARNING) << "refused an instance: " << status.comment;
  Ask(node, {Kind::kMalformed});
  return status;
}

StoreStatus Judge(const Settings& settings, const Channel& node, const Path& path,
                  const T_DIMSE_C_StoreRQ& request) {
  DcmFileFormat file;
  if (file.loadFile(path.c_str()).bad()) {
    return Refuse(node, {STATUS_STORE_Error_CannotUnderstand, "The data set cannot be parsed"});
  }
  DcmDataset& dataset = *file.getDataset();
  if (Text(dataset, DCM_SOPInstanceUID) != request.AffectedSOPInstanceUID ||
      Text(dataset, DCM_SOPClassUID) != request.AffectedSOPClassUID) {
    return Refuse(node, {STATUS_STORE_Error_DataSetDoesNotMatchSOPClass,
                         "The SOP UIDs of the data set and the command differ"});
  }
  if (!IsUid(request.AffectedSOPInstanceUID) || !IsUid(Text(dataset, DCM_SeriesInstanceUID))) {
    return Refuse(node, {STATUS_STORE_Error_DataSetDoesNotMatchSOPClass,
                         "The SOP or Series Instance UID is missing or not a UID"});
  }
  const Kind kind = dicom::IsOwnResult(dataset)    ? Kind::kOwnResult
                    : settings.rule.Takes(dataset) ? Kind::kCommit
                                                   : Kind::kNotTaken;
  return Ask(node, {kind, Describe(dataset)}).granted ? StoreStatus{} : kNoRoom;
}

}  // namespace

Grant Ask(const Channel& node, const Report& report) {
  node.Send(report);
  return node.Receive<Grant>().value_or(Grant{});
}

std::optional<StoreStatus> Store(const Settings& settings, const Channel& node,
                                 T_ASC_Association* association,
                                 T_ASC_PresentationContextID context_id,
                                 const T_DIMSE_C_StoreRQ& request) {
  T_ASC_PresentationContext context = {};
  if (ASC_findAcceptedPresentationContext(association->params, context_id, &context).bad()) {
    return std::nullopt;
  }
  const bool is_mr = IsMrClass(request.AffectedSOPClassUID);
  Upload upload({settings.spool}, node, is_mr);
  UploadStream stream(upload);
  WriteFileHeader(request, context.acceptedTransferSyntax, stream);
  T_ASC_PresentationContextID data_context_id = context_id;
  if (DIMSE_receiveDataSetInFile(association, DIMSE_NONBLOCKING, settings.IdleSeconds(),
                                 &data_context_id, &stream, nullptr, nullptr)
          .bad() ||
      data_context_id != context_id) {
    return std::nullopt;
  }
  if (!is_mr) {
    Ask(node, {Kind::kNotTaken});
    return StoreStatus{};
  }
  if (const std::optional<Path> path = upload.Finish())
    return Judge(settings, node, *path, request);
  Ask(node, {Kind::kNoRoom});
  return kNoRoom;
}

}  // namespace stillvox::client::node
