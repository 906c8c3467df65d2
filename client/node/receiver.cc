// The child that serves one association, as an SCP of verification and storage.
#include <algorithm>
#include <array>
#include <span>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "client/library/errors.h"
#include "client/node/children.h"
#include "client/node/mr_classes.h"
#include "client/node/store.h"
#include "client/node/tls.h"
#include "dcmtk/dcmdata/dcdatset.h"
#include "dcmtk/dcmdata/dcdeftag.h"
#include "dcmtk/dcmnet/dcmtrans.h"

namespace stillvox::client::node {
namespace {

using Kind = Report::Kind;

constexpr absl::Duration kCpuTimePerRequest = absl::Seconds(60);

// How well a transfer syntax suits an MR image: lower is better. Among equals the caller's order
// decides. Implicit VR loses the types of private attributes, and a lossy syntax the noise.
std::optional<int> RankOf(std::string_view syntax) {
  static constexpr auto kRanks = std::to_array<std::pair<std::string_view, int>>({
      {UID_LittleEndianExplicitTransferSyntax, 0},
      {UID_JPEGProcess14SV1TransferSyntax, 0},
      {UID_JPEGProcess14TransferSyntax, 0},
      {UID_JPEGLSLosslessTransferSyntax, 0},
      {UID_JPEG2000LosslessOnlyTransferSyntax, 0},
      {UID_RLELosslessTransferSyntax, 0},
      {UID_LittleEndianImplicitTransferSyntax, 1},
      {UID_BigEndianExplicitTransferSyntax, 2},
      {UID_DeflatedExplicitVRLittleEndianTransferSyntax, 2},
      {UID_JPEG2000TransferSyntax, 3},
      {UID_JPEGLSLossyTransferSyntax, 3},
      {UID_JPEGProcess1TransferSyntax, 3},
      {UID_JPEGProcess2_4TransferSyntax, 3},
  });
  for (const auto& [uid, rank] : kRanks) {
    if (uid == syntax) return rank;
  }
  return std::nullopt;
}

// Other storage classes, private ones too, are accepted so that a whole study can be sent.
bool IsServed(const char* sop_class) {
  const std::string_view uid = sop_class;
  return uid == UID_VerificationSOPClass || dcmIsaStorageSOPClassUID(sop_class, ESSC_All) ||
         !uid.starts_with("1.2.840.10008.");
}

void Negotiate(T_ASC_Parameters* parameters) {
  for (int i = 0; i < ASC_countPresentationContexts(parameters); ++i) {
    T_ASC_PresentationContext context = {};
    if (ASC_getPresentationContext(parameters, i, &context).bad()) continue;
    const T_ASC_PresentationContextID id = context.presentationContextID;
    const std::span proposed(context.proposedTransferSyntaxes, context.transferSyntaxCount);
    const auto best = std::ranges::min_element(
        proposed, {}, [](const char* syntax) { return RankOf(syntax).value_or(INT_MAX); });
    if (!IsServed(context.abstractSyntax)) {
      ASC_refusePresentationContext(parameters, id, ASC_P_ABSTRACTSYNTAXNOTSUPPORTED);
    } else if (best == proposed.end() || DcmXfer(*best).getXfer() == EXS_Unknown ||
               (IsMrClass(context.abstractSyntax) && !RankOf(*best))) {
      ASC_refusePresentationContext(parameters, id, ASC_P_TRANSFERSYNTAXESNOTSUPPORTED);
    } else {
      ASC_acceptPresentationContext(parameters, id, *best, ASC_SC_ROLE_DEFAULT,
                                    /*alwaysAcceptDefaultRole=*/true);
    }
  }
}

bool Respond(T_ASC_Association* association, T_ASC_PresentationContextID context,
             const T_DIMSE_C_StoreRQ& request, const StoreStatus& status) {
  T_DIMSE_C_StoreRSP response = {.DataSetType = DIMSE_DATASET_NULL, .DimseStatus = status.code};
  DcmDataset detail;
  if (status.comment != nullptr) detail.putAndInsertString(DCM_ErrorComment, status.comment);
  return DIMSE_sendStoreResponse(association, context, &request, &response,
                                 status.comment != nullptr ? &detail : nullptr)
      .good();
}

// How the association ended, for the log. DCMTK's own words for it can quote a UID.
const char* ServeRequests(const Settings& settings, const Channel& node,
                          T_ASC_Association* association, int& instances) {
  for (bool good = true; good;) {
    AllowCpuTime(kCpuTimePerRequest);
    T_ASC_PresentationContextID context = 0;
    T_DIMSE_Message message;
    const OFCondition received = DIMSE_receiveCommand(
        association, DIMSE_NONBLOCKING, settings.IdleSeconds(), &context, &message, nullptr);
    if (received == DUL_PEERREQUESTEDRELEASE) {
      Ask(node, {Kind::kReleased});
      ASC_acknowledgeRelease(association);
      return "released the association";
    }
    if (received == DUL_PEERABORTEDASSOCIATION) return "aborted the association";
    if (received == DIMSE_NODATAAVAILABLE) return "was silent for --idle-timeout";
    if (received.good() && message.CommandField == DIMSE_C_ECHO_RQ) {
      Ask(node, {Kind::kEcho});
      good = DIMSE_sendEchoResponse(association, context, &message.msg.CEchoRQ, STATUS_Success,
                                    nullptr)
                 .good();
    } else if (received.good() && message.CommandField == DIMSE_C_STORE_RQ) {
      const T_DIMSE_C_StoreRQ& request = message.msg.CStoreRQ;
      const auto status = Store(settings, node, association, context, request);
      good = status && Respond(association, context, request, *status);
      instances += good && status->code == STATUS_Success ? 1 : 0;
    } else {
      return "sent something other than C-ECHO or C-STORE";
    }
  }
  return "broke off in the middle of a request";
}

}  // namespace

// The process ends with the association, which frees all that DCMTK allocates here.
absl::Status RunReceiver(const Settings& settings, const Channel& node) {
  AllowCpuTime(kCpuTimePerRequest);
  ABSL_ASSIGN_OR_RETURN(const Address peer, PeerOf(kConnectionFd));
  ABSL_ASSIGN_OR_RETURN(const auto tls, ListeningTls(settings));
  // With a socket in hand DCMTK opens no port.
  dcmExternalSocketHandle.set(kConnectionFd);
  dcmDisableGethostbyaddr.set(true);
  dcmSocketReceiveTimeout.set(settings.IdleSeconds());
  dcmSocketSendTimeout.set(settings.IdleSeconds());
  T_ASC_Network* network = nullptr;
  T_ASC_Association* association = nullptr;
  OFCondition condition = ASC_initializeNetwork(NET_ACCEPTOR, 0, settings.IdleSeconds(), &network);
  if (condition.good() && tls) condition = ASC_setTransportLayer(network, tls.get(), 0);
  if (condition.good()) {
    condition = ASC_receiveAssociation(network, &association, ASC_MAXIMUMPDUSIZE, nullptr, nullptr,
                                       tls != nullptr, DUL_NOBLOCK, settings.IdleSeconds());
  }
  // A connection that closes at once, as a port check's does, looks like an empty request.
  if (condition.bad() || ASC_countPresentationContexts(association->params) == 0) {
    return Invalid(ToString(peer), " made no association: ",
                   condition.bad() ? absl::CHexEscape(condition.text()) : "it asked for nothing");
  }

  const std::string_view title =
      absl::StripAsciiWhitespace(association->params->DULparams.callingAPTitle);
  const std::string caller = absl::StrCat(absl::CHexEscape(title), "@", ToString(peer));
  if (!settings.callers.Admits(peer, title)) {
    LOG(WARNING) << "refused " << caller << ": --allow does not list it";
    Ask(node, {Kind::kNotAllowed});
    const T_ASC_RejectParameters reason = {ASC_RESULT_REJECTEDPERMANENT, ASC_SOURCE_SERVICEUSER,
                                           ASC_REASON_SU_CALLINGAETITLENOTRECOGNIZED};
    ASC_rejectAssociation(association, &reason);
    return absl::OkStatus();
  }
  Negotiate(association->params);
  if (ASC_acknowledgeAssociation(association).bad()) return Invalid(caller, " has gone");
  Ask(node, {Kind::kAssociated});
  int instances = 0;
  const char* ending = ServeRequests(settings, node, association, instances);
  LOG(INFO) << caller << " " << ending << "; " << instances << " instances were acknowledged";
  return absl::OkStatus();
}

}  // namespace stillvox::client::node
