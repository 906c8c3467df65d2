#include "server/rpc/certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <span>
#include <sstream>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"

namespace stillvox {
namespace {

template <auto kFree>
struct Deleter {
  void operator()(auto* object) const { kFree(object); }
};

template <typename Type, auto kFree>
using Owned = std::unique_ptr<Type, Deleter<kFree>>;
using Certificate = Owned<X509, X509_free>;
using Chain = std::vector<Certificate>;

absl::Status Invalid(std::string_view flag, const std::string& file, std::string_view fault) {
  ERR_clear_error();
  return absl::InvalidArgumentError(absl::StrCat(flag, " ", file, " ", fault));
}

// Empty if the file cannot be read.
std::string ReadFile(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

Owned<BIO, BIO_free> Open(const std::string& text) {
  return Owned<BIO, BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

// OpenSSL's default would ask on the terminal.
int NoPassword(char*, int, int, void*) { return -1; }

// None if any is damaged.
Chain Parse(const std::string& text) {
  const auto bio = Open(text);
  Chain chain;
  while (X509* next = PEM_read_bio_X509(bio.get(), nullptr, NoPassword, nullptr)) {
    chain.emplace_back(next);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) chain.clear();
  ERR_clear_error();
  return chain;
}

bool HasExpired(const Certificate& certificate) {
  return X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0;
}

bool IsEarly(const Certificate& certificate) {
  return X509_cmp_current_time(X509_get0_notBefore(certificate.get())) > 0;
}

// Null unless it is one of the chain's later certificates.
X509* IssuerIn(const Chain& chain, X509* certificate) {
  for (const Certificate& candidate : std::span(chain).subspan(1)) {
    if (X509_check_issued(candidate.get(), certificate) == X509_V_OK) return candidate.get();
  }
  return nullptr;
}

std::string OpenSslReason() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  return reason == nullptr ? "the handshake failed" : reason;
}

// Connects a client to a server in memory. Returns why that failed, or nothing.
std::string HandshakeFault(const Chain& chain, EVP_PKEY* key) {
  X509* own = chain[0].get();
  const Owned<SSL_CTX, SSL_CTX_free> serving(SSL_CTX_new(TLS_server_method()));
  bool usable = SSL_CTX_use_certificate(serving.get(), own) == 1 &&
                SSL_CTX_use_PrivateKey(serving.get(), key) == 1;
  for (const Certificate& link : std::span(chain).subspan(1)) {
    usable = usable && SSL_CTX_add1_chain_cert(serving.get(), link.get()) == 1;
  }
  if (!usable) return OpenSslReason();

  // Which roots the clients trust is unknown, so this one trusts the nearest issuer that there is.
  const Owned<SSL_CTX, SSL_CTX_free> calling(SSL_CTX_new(TLS_client_method()));
  X509* issuer = IssuerIn(chain, own);
  X509_STORE_add_cert(SSL_CTX_get_cert_store(calling.get()), issuer != nullptr ? issuer : own);
  X509_STORE_set_flags(SSL_CTX_get_cert_store(calling.get()), X509_V_FLAG_PARTIAL_CHAIN);
  SSL_CTX_set_verify(calling.get(), SSL_VERIFY_PEER, nullptr);
  // gRPC clients would not fall back to TLS 1.2 for a key that 1.3 has no signatures for.
  SSL_CTX_set_min_proto_version(calling.get(), TLS1_3_VERSION);

  const Owned<SSL, SSL_free> server(SSL_new(serving.get()));
  const Owned<SSL, SSL_free> client(SSL_new(calling.get()));
  BIO* up = BIO_new(BIO_s_mem());
  BIO* down = BIO_new(BIO_s_mem());
  BIO_up_ref(up);
  BIO_up_ref(down);
  SSL_set_bio(server.get(), up, down);
  SSL_set_bio(client.get(), down, up);
  // The client's hello, the server's answer, and the client's verdict on it.
  SSL_connect(client.get());
  SSL_accept(server.get());
  if (ERR_peek_error() == 0 && SSL_connect(client.get()) == 1) return "";
  const int64_t verdict = SSL_get_verify_result(client.get());
  return verdict == X509_V_OK ? OpenSslReason() : X509_verify_cert_error_string(verdict);
}

// Whether `other` is good for any of the host names or addresses that `certificate` lists.
bool CoversANameOf(X509* other, X509* certificate) {
  const Owned<GENERAL_NAMES, GENERAL_NAMES_free> names(static_cast<GENERAL_NAMES*>(
      X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)));
  for (int i = 0; i < sk_GENERAL_NAME_num(names.get()); ++i) {
    int type = 0;
    const auto* name = static_cast<const ASN1_STRING*>(
        GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(names.get(), i), &type));
    if (type != GEN_DNS && type != GEN_IPADD) continue;
    const unsigned char* bytes = ASN1_STRING_get0_data(name);
    const size_t size = ASN1_STRING_length(name);
    const auto* host = reinterpret_cast<const char*>(bytes);
    if ((type == GEN_DNS ? X509_check_host(other, host, size, 0, nullptr)
                         : X509_check_ip(other, bytes, size, 0)) == 1) {
      return true;
    }
  }
  return false;
}

// Why clients that accept `running` would refuse `next`, or nothing.
std::string_view SuccessionFault(const Chain& running, const Chain& next) {
  X509* old = running[0].get();
  X509* own = next[0].get();
  // Either may have a wildcard that covers the other's name.
  if (X509_get_ext_by_NID(old, NID_subject_alt_name, -1) >= 0 && !CoversANameOf(own, old) &&
      !CoversANameOf(old, own)) {
    return "has none of the running certificate's names; restart the server to rename it";
  }
  if (X509* issuer = IssuerIn(running, own);
      issuer != nullptr && X509_self_signed(issuer, 0) != 1 && IssuerIn(next, own) == nullptr) {
    return "lacks the intermediate certificate of its issuer; give the whole chain";
  }
  return "";
}

}  // namespace

absl::StatusOr<Identity> ReadIdentity(const std::string& chain_file, const std::string& key_file,
                                      const Identity* running) {
  Identity read{ReadFile(chain_file), ReadFile(key_file)};
  const auto invalid = [&](std::string_view fault) {
    return Invalid("--tls-cert", chain_file, fault);
  };
  const Chain chain = Parse(read.chain);
  if (chain.empty()) return invalid("cannot be read as PEM certificates");
  if (HasExpired(chain[0])) return invalid("has expired; renew it");
  if (IsEarly(chain[0])) return invalid("is not valid yet; check its dates and this host's clock");
  const Owned<EVP_PKEY, EVP_PKEY_free> key(
      PEM_read_bio_PrivateKey(Open(read.key).get(), nullptr, NoPassword, nullptr));
  if (key == nullptr) return Invalid("--tls-key", key_file, "cannot be read as a plain PEM key");
  if (X509_check_private_key(chain[0].get(), key.get()) != 1) {
    return Invalid("--tls-key", key_file, "is not the key that belongs to --tls-cert");
  }
  ERR_clear_error();
  if (const std::string fault = HandshakeFault(chain, key.get()); !fault.empty()) {
    return invalid(absl::StrCat("or its chain cannot serve TLS: ", fault));
  }
  if (running != nullptr && *running != read) {
    const std::string_view fault = SuccessionFault(Parse(running->chain), chain);
    if (!fault.empty()) return invalid(fault);
  }
  return read;
}

absl::StatusOr<std::string> ReadClientAuthorities(const std::string& file) {
  if (file.empty()) return "";
  std::string text = ReadFile(file);
  const Chain authorities = Parse(text);
  if (authorities.empty()) {
    return Invalid("--tls-client-ca", file, "cannot be read as PEM certificates");
  }
  // A client's own certificate can be trusted directly if it is self-signed.
  const auto can_vouch = [](const Certificate& each) {
    return !HasExpired(each) && !IsEarly(each) &&
           (X509_check_ca(each.get()) != 0 || X509_self_signed(each.get(), 0) == 1);
  };
  if (std::ranges::none_of(authorities, can_vouch)) {
    return Invalid("--tls-client-ca", file, "holds no authority that is valid now");
  }
  return text;
}

}  // namespace stillvox
