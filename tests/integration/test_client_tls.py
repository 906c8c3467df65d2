"""The clients' own certificates, and the authorities that they trust."""

import shutil
import subprocess

import pytest
from client.images import noise
from faults.test_security import pki, tls_flags  # noqa: F401
from support.server_process import PATIENCE

import stillvox
from stillvox import _tls

ONCE = stillvox.Retry(max_attempts=1)


@pytest.fixture(scope="module")
def files(pki):  # noqa: F811
    lock = "openssl pkey -in client.key -aes128 -passout pass:secret -out locked.key"
    subprocess.run(lock.split(), cwd=pki, check=True)
    (pki / "cut.pem").write_bytes((pki / "client.pem").read_bytes()[:200])
    return pki


@pytest.mark.parametrize(
    ("ca", "cert", "key", "culprit"),
    [
        ("ca.pem", "client.pem", "server.key", "server.key"),
        ("ca.pem", "client.pem", "locked.key", "locked.key"),
        ("ca.pem", "client.key", "client.pem", "client.key"),
        ("ca.pem", "cut.pem", "client.key", "cut.pem"),
        ("ca.key", "client.pem", "client.key", "ca.key"),
    ],
)
def test_files_that_tls_cannot_use_are_named_at_once(bin_dir, files, ca, cert, key, culprit):
    with pytest.raises(ValueError, match=culprit):
        stillvox.Client(tls=stillvox.Tls(files / ca, files / cert, files / key))
    flags = ["--server", "unix:nobody", "--tls-ca", ca, "--tls-cert", cert, "--tls-key", key]
    for program, *words in (
        ["stillvox", "models"],
        ["stillvox", "health"],
        ["stillvox-mrd", "--listen", "127.0.0.1:0"],
    ):
        command = [bin_dir / program, *words, *flags]
        done = subprocess.run(command, cwd=files, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 1 and culprit in done.stdout + done.stderr


@pytest.mark.parametrize("store", ["bundle", "SSL_CERT_FILE", "GRPC_SYSTEM_SSL_ROOTS_DIR"])
def test_python_trusts_the_systems_authorities(fake_server, files, tmp_path, monkeypatch, store):
    monkeypatch.delenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", raising=False)
    address = fake_server(*tls_flags(files)).address
    with pytest.raises(stillvox.StillvoxError, match="UNAVAILABLE"):
        stillvox.Client(address, tls=True, retry=ONCE).models()

    (tmp_path / "roots").mkdir()
    bundle = shutil.copy(files / "ca.pem", tmp_path / "roots")
    if store == "bundle":
        monkeypatch.setattr(_tls, "_SYSTEM_BUNDLES", (tmp_path / "absent", bundle))
    else:
        monkeypatch.setenv(store, bundle if store == "SSL_CERT_FILE" else str(tmp_path / "roots"))
    assert stillvox.Client(address, tls=True).denoise(noise(3, 4, 5)).shape == (3, 4, 5)
    with pytest.raises(stillvox.StillvoxError, match="UNAVAILABLE"):
        stillvox.Client(address, tls=stillvox.Tls(files / "other-ca.pem"), retry=ONCE).models()
