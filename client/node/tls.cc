#include "client/node/tls.h"

#include <openssl/ssl.h>

#include "client/library/errors.h"

namespace stillvox::client::node {
namespace {

constexpr DcmTLSSecurityProfile kProfile = TSP_Profile_BCP_195_RFC_8996;

absl::Status Check(const OFCondition& condition, const std::string& file) {
  if (condition.good()) return absl::OkStatus();
  return Invalid("cannot use ", file, " for TLS: ", condition.text());
}

absl::StatusOr<std::unique_ptr<DcmTLSTransportLayer>> MakeLayer(T_ASC_NetworkRole role,
                                                                const TlsFiles& files) {
  auto layer = std::make_unique<DcmTLSTransportLayer>(role, nullptr, /*initializeOpenSSL=*/true);
  // Otherwise OpenSSL asks the terminal for the password of an encrypted key.
  layer->setPrivateKeyPasswd("");
  ABSL_RETURN_IF_ERROR(Check(layer->setTLSProfile(kProfile), "the BCP 195 profile"));
  if (!files.cert.empty()) {
    ABSL_RETURN_IF_ERROR(
        Check(layer->setPrivateKeyFile(files.key.c_str(), DCF_Filetype_PEM), files.key));
    ABSL_RETURN_IF_ERROR(Check(
        layer->setCertificateFile(files.cert.c_str(), DCF_Filetype_PEM, kProfile), files.cert));
    if (!layer->checkPrivateKeyMatchesCertificate()) {
      return Invalid(files.key, " is not the key of ", files.cert);
    }
  }
  ABSL_RETURN_IF_ERROR(Check(layer->activateCipherSuites(), "the BCP 195 ciphers"));
  // DCMTK's own call reads only the first certificate of a file.
  if (!files.ca.empty() &&
      SSL_CTX_load_verify_file(layer->getNativeHandle(), files.ca.c_str()) != 1) {
    return Invalid("cannot read PEM certificates from ", files.ca);
  }
  layer->setCertificateVerification(files.ca.empty() ? DCV_ignoreCertificate
                                                     : DCV_requireCertificate);
  return layer;
}

}  // namespace

absl::StatusOr<std::unique_ptr<DcmTLSTransportLayer>> ListeningTls(const Settings& settings) {
  if (settings.listen_tls.cert.empty()) return nullptr;
  return MakeLayer(NET_ACCEPTOR, settings.listen_tls);
}

absl::StatusOr<std::unique_ptr<DcmTLSTransportLayer>> ForwardingTls(const Settings& settings) {
  if (settings.forward_tls.ca.empty()) return nullptr;
  ABSL_ASSIGN_OR_RETURN(auto layer, MakeLayer(NET_REQUESTOR, settings.forward_tls));
  // DCMTK checks who signed a certificate, but not whose it is.
  X509_VERIFY_PARAM* expected = SSL_CTX_get0_param(layer->getNativeHandle());
  const char* host = settings.forward.host.c_str();
  if (X509_VERIFY_PARAM_set1_ip_asc(expected, host) != 1) {
    if (X509_VERIFY_PARAM_set1_host(expected, host, 0) != 1) {
      return Invalid("no certificate can name the host '", host, "'");
    }
    layer->setClientSNI(host);
  }
  return layer;
}

}  // namespace stillvox::client::node
