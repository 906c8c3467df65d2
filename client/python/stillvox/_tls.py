"""TLS credentials from a Client's files and the system's authorities."""

from __future__ import annotations

import os
import ssl
from pathlib import Path

import grpc

from stillvox._types import Tls

# Where distributions keep their authorities. grpcio has a list of its own, and so may a Python
# from conda; neither knows one that an administrator has added.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def _system_authorities() -> bytes | None:
    """Those that gRPC's C++ library finds, and SSL_CERT_FILE. None leaves the choice to grpcio."""
    if os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
        return None
    if folder := os.environ.get("GRPC_SYSTEM_SSL_ROOTS_DIR"):
        paths = sorted(filter(Path.is_file, Path(folder).glob("*")))
    else:
        paths = [*filter(Path.is_file, map(Path, _SYSTEM_BUNDLES))][:1]
    if (named := Path(os.environ.get("SSL_CERT_FILE", ""))).is_file():
        paths.append(named)
    return b"\n".join(path.read_bytes() for path in paths) or None


def _check(tls: Tls) -> None:
    """Refuses files that TLS cannot use: with those, gRPC neither connects nor fails."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # How strong a key must be is for the server to say.
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    if tls.ca is not None:
        try:
            context.load_verify_locations(tls.ca)
        except ssl.SSLError as error:
            raise ValueError(f"the CA file {tls.ca} is not PEM, or holds no certificate") from error
    if tls.cert is not None:
        try:
            context.load_cert_chain(tls.cert, tls.key, password="")
        except ssl.SSLError as error:
            raise ValueError(
                f"the key {tls.key} does not belong to the certificate {tls.cert}, or one of them "
                "is not PEM or needs a password"
            ) from error


def credentials(tls: Tls) -> grpc.ChannelCredentials:
    """Reads and checks the files."""
    if (tls.cert is None) != (tls.key is None):
        raise ValueError("mutual TLS needs both a certificate and its key")
    ca, key, cert = (
        None if path is None else Path(path).read_bytes() for path in (tls.ca, tls.key, tls.cert)
    )
    _check(tls)
    return grpc.ssl_channel_credentials(ca or _system_authorities(), key, cert)
