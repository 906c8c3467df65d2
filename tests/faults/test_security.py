"""TLS, client certificates and tokens, with certificates made for each test run."""

import shutil
import ssl
import subprocess
from socket import create_connection

import grpc
import pytest
from support.load_process import LoadProcess
from support.protocol import SERVING, Code, Connection, assert_recovered, noisy
from support.server_process import PATIENCE, eventually

IMAGE = noisy(3, 4, 5)
OK = 'stillvox_requests_total{status="OK"}'


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """A folder with NAME.pem and NAME.key for each identity."""
    folder = tmp_path_factory.mktemp("pki")

    def make(name, issuer=None, *extra, key="ec:P-256", host="IP:127.0.0.1"):
        """Without a host it is an authority."""
        kind, size = key.split(":")
        option = {"ec": "ec_paramgen_curve", "rsa": "rsa_keygen_bits"}[kind]
        command = ["openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}", "-newkey", kind]
        command += ["-pkeyopt", f"{option}:{size}", "-keyout", f"{name}.key"]
        if issuer:
            command += ["-CA", f"{issuer}.pem", "-CAkey", f"{issuer}.key"]
        if issuer and host:
            command += ["-addext", f"subjectAltName={host}"]
            command += ["-addext", "basicConstraints=CA:FALSE"]
        command += [*extra, "-out", f"{name}.pem"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    def append(name, issuer):
        with (folder / f"{name}.pem").open("a") as chain:
            chain.write((folder / f"{issuer}.pem").read_text())

    past = ["-not_before", "20200101000000Z", "-not_after", "20200102000000Z"]
    make("ca")
    make("other-ca")
    for name in ["server", "renewed", "client"]:
        make(name, "ca")
    make("stranger", "other-ca")
    make("expired", "ca", *past)
    make("early", "ca", "-not_before", "20900101000000Z", "-not_after", "20910101000000Z")
    make("weak", "ca", key="rsa:1024")
    make("odd-curve", "ca", key="ec:secp256k1")
    make("for-clients", "ca", "-addext", "extendedKeyUsage=clientAuth")
    make("elsewhere", "ca", host="DNS:elsewhere.example")
    make("rsa", "ca", key="rsa:2048", host="DNS:new.example,IP:127.0.0.1")
    make("middle", "ca", host=None)
    make("old-middle", "ca", *past, host=None)
    make("unchained", "middle")
    for name, issuer in [("chained", "middle"), ("old-chain", "old-middle")]:
        make(name, issuer)
        append(name, issuer)
    return folder


def tls_flags(folder, name="server", key=None):
    return ["--tls-cert", folder / f"{name}.pem", "--tls-key", folder / f"{key or name}.key"]


def connect(server, pki, identity=None, authority="ca"):
    files = [f"{authority}.pem", *([f"{identity}.key", f"{identity}.pem"] if identity else [])]
    credentials = grpc.ssl_channel_credentials(*((pki / name).read_bytes() for name in files))
    return Connection(server.address, credentials)


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def test_tls(fake_server, pki):
    server = fake_server(*tls_flags(pki))
    assert Connection(server.address).denoise(IMAGE).code == Code.UNAVAILABLE
    assert connect(server, pki, authority="other-ca").denoise(IMAGE).code == Code.UNAVAILABLE
    assert_recovered(server, connect(server, pki))


def test_mutual_tls(fake_server, pki):
    server = fake_server(*tls_flags(pki), "--tls-client-ca", pki / "ca.pem")
    for identity in [None, "stranger", "expired"]:
        assert connect(server, pki, identity).denoise(IMAGE).code == Code.UNAVAILABLE
    assert server.events("call") == []
    assert_recovered(server, connect(server, pki, "client"))


def test_bad_certificates_stop_the_start(fake_server, pki):
    for flags, text in [
        (tls_flags(pki, "missing"), "missing.pem cannot be read"),
        (tls_flags(pki, "expired"), "has expired"),
        (tls_flags(pki, "weak"), "key too small"),
        (
            [*tls_flags(pki), "--tls-client-ca", pki / "old-middle.pem"],
            "no authority that is valid",
        ),
        ([*tls_flags(pki), "--tls-client-ca", pki / "client.pem"], "no authority that is valid"),
        (tls_flags(pki, key="client"), "key that belongs to --tls-cert"),
        ([*tls_flags(pki), "--tls-client-ca", pki / "ca.key"], "--tls-client-ca"),
        (["--token-file", pki / "missing"], "cannot be read"),
    ]:
        server = fake_server(*flags, wait=False)
        assert server.wait() == 1
        assert text in server.events("failed")[0]["message"]
        assert "PRIVATE KEY" not in server.log()


def served_name(server, pki):
    context = ssl.create_default_context(cafile=pki / "ca.pem")
    context.set_alpn_protocols(["h2"])
    host, port = server.address.split(":")
    plain = create_connection((host, int(port)), timeout=PATIENCE)
    with context.wrap_socket(plain, server_hostname=host) as tls:
        return tls.getpeercert()["subject"][0][0][1]


def test_certificates_rotate_under_load_unseen(bin_dir, fake_server, pki, tmp_path):
    for suffix in [".pem", ".key"]:
        shutil.copy(pki / f"server{suffix}", tmp_path)
    flags = ["--reload-interval", "100ms", "--max-connection-age", "300ms"]
    server = fake_server(*tls_flags(tmp_path), *flags, model={"voxels_per_second": 1e6})
    flags = ["--tls-ca", pki / "ca.pem", "--job", 24, "--clients", 4, "--max-attempts", 30]
    with LoadProcess(bin_dir, server.address, *flags, "--warmup", 0, "--duration", 300) as load:

        def await_traffic():
            done = server.metrics()[OK]
            server.wait_for(lambda m: m[OK] > done + 100 or load.process.poll() is not None)

        assert served_name(server, pki) == "server"
        # Files are seldom replaced in one step, so for a while the two do not belong together.
        shutil.copy(pki / "renewed.pem", tmp_path / "server.pem")
        eventually(lambda: any("belongs" in e["message"] for e in server.events("reload_failed")))
        await_traffic()
        assert served_name(server, pki) == "server"
        shutil.copy(pki / "renewed.key", tmp_path / "server.key")
        eventually(lambda: served_name(server, pki) == "renewed")
        await_traffic()
        figures = load.interrupt()["runs"][0]["all"]
    assert figures["ok"] > 100 and figures["refused"] == 0


def put(pki, name, folder):
    for suffix in [".pem", ".key"]:
        shutil.copy(pki / f"{name}{suffix}", folder / f"server{suffix}")


def await_failure(server, text):
    eventually(lambda: any(text in event["message"] for event in server.events("reload_failed")))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("expired", "has expired"),
        ("early", "is not valid yet"),
        ("weak", "key too small"),
        ("odd-curve", "cannot serve TLS"),
        ("for-clients", "certificate purpose"),
        ("old-chain", "cannot serve TLS: certificate has expired"),
        ("unchained", "lacks the intermediate"),
        ("elsewhere", "none of the running certificate's names"),
    ],
)
def test_a_certificate_that_cannot_serve_replaces_none(fake_server, pki, tmp_path, name, reason):
    put(pki, "chained", tmp_path)
    server = fake_server(*tls_flags(tmp_path), "--reload-interval", "20ms")
    put(pki, name, tmp_path)
    await_failure(server, reason)
    assert served_name(server, pki) == "chained"
    put(pki, "rsa", tmp_path)
    eventually(lambda: served_name(server, pki) == "rsa")
    assert_recovered(server, connect(server, pki))


def test_a_faulty_certificate_keeps_no_removed_authority_trusted(fake_server, pki, tmp_path):
    put(pki, "server", tmp_path)
    authorities = shutil.copy(pki / "ca.pem", tmp_path)
    flags = ["--tls-client-ca", authorities, "--reload-interval", "20ms"]
    server = fake_server(*tls_flags(tmp_path), *flags)
    put(pki, "expired", tmp_path)
    await_failure(server, "has expired")
    shutil.copy(pki / "other-ca.pem", authorities)
    eventually(lambda: connect(server, pki, "stranger").denoise(IMAGE).code == Code.OK)
    assert connect(server, pki, "client").denoise(IMAGE).code == Code.UNAVAILABLE


@pytest.mark.parametrize(
    ("text", "valid", "failure"),
    [
        ("kept # room 2\n# revoked\n", {"kept"}, None),
        ("\ufeffkept\t#room 2\r\nwith#sign\r\n", {"kept", "with#sign"}, None),
        ("two words\nkept\n", {"kept"}, "line 1"),
        ("# kept\n# revoked\n", set(), "holds no token"),
        ("", set(), "holds no token"),
        (None, set(), "cannot be read"),
    ],
)
def test_a_token_that_left_the_file_is_never_valid(fake_server, tmp_path, text, valid, failure):
    tokens = tmp_path / "tokens"
    tokens.write_text("kept\nrevoked\n")
    server = fake_server("--token-file", tokens, "--reload-interval", "20ms")
    client = Connection(server.address)

    def accepted():
        offered = ["kept", "revoked", "with#sign", "with", "two", "words", "room", "#", ""]
        return {t for t in offered if client.denoise(IMAGE, metadata=bearer(t)).code == Code.OK}

    assert accepted() == {"kept", "revoked"}
    if text is None:
        tokens.unlink()
    else:
        (tmp_path / "new").write_text(text, encoding="utf-8")
        (tmp_path / "new").replace(tokens)
    eventually(lambda: "revoked" not in accepted())
    assert accepted() == valid
    if failure:
        await_failure(server, failure)
    else:
        assert server.events("reload_failed") == []


def test_tokens_are_demanded_rotated_and_never_logged(fake_server, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("# scanner room\nfirst-secret\r\n\nsecond-secret")
    server = fake_server("--token-file", tokens, "--reload-interval", "20ms")
    client = Connection(server.address)

    def code(metadata):
        return client.denoise(IMAGE, metadata=metadata).code

    wrong = ["", "first-secre", "first-secretfirst-secret", "third-secret", "# scanner room"]
    for metadata in [None, [("authorization", "first-secret")], *map(bearer, wrong)]:
        assert code(metadata) == Code.UNAUTHENTICATED
    assert server.metrics()['stillvox_refusals_total{reason="unauthenticated"}'] == 7
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        client.models()
    assert client.health() == SERVING
    assert code(bearer("first-secret")) == code(bearer("second-secret")) == Code.OK
    assert len(client.models(bearer("first-secret"))) == 1

    tokens.write_text("third-secret\n")
    eventually(lambda: code(bearer("third-secret")) == Code.OK)
    assert code(bearer("first-secret")) == Code.UNAUTHENTICATED
    tokens.write_text("a broken secret\n")
    eventually(lambda: any("line 1" in e["message"] for e in server.events("reload_failed")))
    assert code(bearer("third-secret")) == code(None) == Code.UNAUTHENTICATED
    assert "secre" not in server.log().replace(str(tmp_path), "")
