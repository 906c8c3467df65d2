// The child that sends one parcel, as an SCU of storage.
#include <cstdlib>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "client/library/errors.h"
#include "client/node/children.h"
#include "client/node/messages.h"
#include "client/node/mr_classes.h"
#include "client/node/spool.h"
#include "client/node/tls.h"
#include "dcmtk/dcmnet/dcmtrans.h"
#include "dcmtk/dcmnet/scu.h"

namespace stillvox::client::node {
namespace {

constexpr int kConnectSeconds = 10;
constexpr absl::Duration kCpuTimePerRequest = absl::Seconds(60);

absl::Status Associate(const Settings& settings, DcmTransportLayer* tls, DcmSCU& scu) {
  const Destination& to = settings.forward;
  // DCMTK's switch for TCP_NODELAY. Without it each instance waits for a delayed acknowledgement.
  setenv("TCP_NODELAY", "1", /*replace=*/0);
  dcmSocketReceiveTimeout.set(settings.IdleSeconds());
  dcmSocketSendTimeout.set(settings.IdleSeconds());
  scu.setAETitle(settings.ae_title.c_str());
  scu.setPeerAETitle(to.ae_title.c_str());
  scu.setPeerHostName(to.host.c_str());
  scu.setPeerPort(to.port);
  scu.setProtocolVersion(to.host.find(':') == std::string::npos ? ASC_AF_INET : ASC_AF_INET6);
  scu.setConnectionTimeout(kConnectSeconds);
  scu.setACSETimeout(settings.IdleSeconds());
  scu.setDIMSEBlockingMode(DIMSE_NONBLOCKING);
  scu.setDIMSETimeout(settings.IdleSeconds());
  // A context for each syntax, so that a result travels in its own if the destination takes that.
  for (const std::string_view sop_class : kMrClasses) {
    for (const char* syntax :
         {UID_LittleEndianExplicitTransferSyntax, UID_LittleEndianImplicitTransferSyntax}) {
      OFList<OFString> syntaxes;
      syntaxes.push_back(syntax);
      scu.addPresentationContext(OFString(sop_class.data(), sop_class.size()), syntaxes);
    }
  }
  OFCondition condition = scu.initNetwork();
  if (condition.good() && tls != nullptr) condition = scu.useSecureConnection(tls);
  if (condition.good()) condition = scu.negotiateAssociation();
  if (condition.good()) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("delivery is postponed: no association with ",
                                             to.ae_title, "@", to.host, ":", to.port, ": ",
                                             absl::CHexEscape(condition.text())));
}

// Why the destination has not stored the file, or nothing. Its own comment may name the patient.
absl::StatusOr<std::string> Send(const Path& path, DcmSCU& scu) {
  DcmFileFormat file;
  if (file.loadFile(path.c_str()).bad()) return "the file cannot be read";
  DcmDataset* dataset = file.getDataset();
  OFString sop_class;
  dataset->findAndGetOFString(DCM_SOPClassUID, sop_class);
  const T_ASC_PresentationContextID context =
      scu.findAnyPresentationContextID(sop_class, DcmXfer(dataset->getOriginalXfer()).getXferID());
  if (context == 0) {
    return absl::StrCat("the destination does not take ",
                        dcmFindNameOfUID(sop_class.c_str(), "its SOP class"));
  }
  Uint16 status = 0;
  if (scu.sendSTORERequest(context, "", dataset, status).bad()) {
    return absl::UnavailableError(
        "delivery is postponed: the destination broke off or fell silent");
  }
  if (DICOM_SUCCESS_STATUS(status) || DICOM_WARNING_STATUS(status)) return "";
  return absl::StrCat("the destination answered with status ", absl::Hex(status, absl::kZeroPad4));
}

}  // namespace

absl::Status RunSender(const Settings& settings, const Channel& node) {
  const std::optional<uint64_t> number = node.Receive<uint64_t>();
  if (!number) return absl::OkStatus();
  const Path parcel = Layout{settings.spool}.Parcel(*number);
  AllowCpuTime(kCpuTimePerRequest);
  ABSL_ASSIGN_OR_RETURN(const auto tls, ForwardingTls(settings));
  DcmSCU scu;
  ABSL_RETURN_IF_ERROR(Associate(settings, tls.get(), scu));
  while (const std::optional<Key> key = node.Receive<Key>()) {
    AllowCpuTime(kCpuTimePerRequest);
    ABSL_ASSIGN_OR_RETURN(const std::string refusal, Send(parcel / key->FileName(), scu));
    if (!refusal.empty()) {
      LOG_FIRST_N(ERROR, 1) << "series " << Hex(key->series) << ": a result stays in "
                            << parcel.string() << ": " << refusal;
    }
    node.Send(refusal.empty() ? Receipt::kStored : Receipt::kRefused);
  }
  scu.releaseAssociation();
  return absl::OkStatus();
}

}  // namespace stillvox::client::node
