"""Who may reach the node, what it does with bad input, and what it keeps private."""

import socket
import ssl
import stat
import struct
from pathlib import Path

import pytest
from deploy.programs import attempt, make_certificate
from node.peers import associate, echoes, series, store
from pynetdicom import _config
from support.server_process import PATIENCE, eventually


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for authority in ("ca", "other-ca"):
        make_certificate(folder, authority)
    make_certificate(folder, "good", "ca", "localhost")
    make_certificate(folder, "misnamed", "ca", "pacs.example")
    make_certificate(folder, "foreign", "other-ca", "localhost")
    return folder


def tls(keys, side, name=None):
    context = ssl.SSLContext(side)
    context.load_verify_locations(keys / "ca.crt")
    context.verify_mode = ssl.CERT_REQUIRED
    if name:
        context.load_cert_chain(keys / f"{name}.crt", keys / f"{name}.key")
    return context


def rejection(port, **options):
    """The result, source and reason of A-ASSOCIATE-RJ."""
    with associate(port, **options) as association:
        assert association.is_rejected
        answer = association.acceptor.primitive
        return answer.result, answer.result_source, answer.diagnostic


def test_only_listed_callers_are_admitted(start):
    node = start("--allow=MR1@127.0.0.1", "--allow=*@127.0.0.4/30")
    assert echoes(node.port, title="MR1")
    assert echoes(node.port, title="ANY", bind_address=("127.0.0.6", 0))
    assert rejection(node.port, title="MR2") == (1, 1, 3)
    assert rejection(node.port, title="MR1", bind_address=("127.0.0.2", 0)) == (1, 1, 1)
    node.await_metric("associations_total", 2, outcome="not_allowed")


def test_callers_need_tls_and_a_certificate_from_the_authority(start, keys, archive):
    node = start(
        listen_cert=keys / "good.crt",
        listen_key=keys / "good.key",
        listen_client_ca=keys / "ca.crt",
    )

    def showing(name):
        return {"tls_args": (tls(keys, ssl.PROTOCOL_TLS_CLIENT, name), "localhost")}

    for stranger in ({}, showing(None), showing("foreign")):
        assert not echoes(node.port, **stranger)
    node.await_metric("associations_total", 3, outcome="failed")
    node.send(images := series(), **showing("good"))
    archive.assert_has_results(images)


@pytest.mark.parametrize("impostor", ["foreign", "misnamed"])
def test_results_go_only_to_a_verified_destination(start, keys, archive, impostor):
    archive.start(tls=tls(keys, ssl.PROTOCOL_TLS_SERVER, impostor))
    node = start(
        forward=f"PACS@localhost:{archive.port}",
        forward_ca=keys / "ca.crt",
        forward_cert=keys / "good.crt",
        forward_key=keys / "good.key",
    )
    node.send(images := series())
    node.await_metric("postponements_total", stage="deliver")
    assert not archive.offered
    archive.start(tls=tls(keys, ssl.PROTOCOL_TLS_SERVER, "good"))
    archive.assert_has_results(images)


def test_connections_are_bounded(start):
    node = start(max_connections=2)
    with associate(node.port), associate(node.port):
        assert rejection(node.port) == (2, 3, 2)
        assert len(node.children()) == node.metric("open_associations") == 2
    eventually(lambda: node.metric("open_associations") == 0)
    assert echoes(node.port)


def test_silence_and_noise_are_dropped(start):
    node = start(idle_timeout=1)
    sent = [b"", b"\1\0\0\0\1\0", b"GET /Secret HTTP/1.0\r\n\r\n", b"\1\0\xff\xff\xff\xff"]
    callers = [socket.create_connection(("127.0.0.1", node.port), PATIENCE) for _ in sent]
    for caller, text in zip(callers, sent, strict=True):
        caller.sendall(text)
    node.await_metric("associations_total", len(sent), outcome="failed")
    for caller in callers:
        caller.close()
    eventually(lambda: not node.children())


@pytest.fixture
def send_bytes(tmp_path, monkeypatch):
    """Sends an image whose encoding `change` has altered, and returns the status."""
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)

    def send(node, image, change):
        path = tmp_path / "sent.dcm"
        image.save_as(path, enforce_file_format=True)
        path.write_bytes(change(path.read_bytes()))
        with associate(node.port, [image]) as association:
            return association.send_c_store(path).get("Status")

    return send


def test_damaged_data_sets_are_refused(start, send_bytes):
    node, (image,) = start(), series(1, 64)
    assert send_bytes(node, image, lambda data: data[:-1000]) == 0xC000
    own = image.SOPInstanceUID.encode()
    assert send_bytes(node, image, lambda data: data.replace(own, own[:-2] + b".0", 1)) == 0xA900
    del image.SeriesInstanceUID
    assert store(node.port, [image]) == [0xA900]
    assert node.metric("instances_total", outcome="malformed") == 3
    assert node.contents() == []


def test_endless_nesting_ends_only_its_own_association(start, send_bytes, archive):
    sequence = struct.pack("<HH2sHI", 0xFFFA, 0xFFFA, b"SQ", 0, 0xFFFFFFFF)
    item = struct.pack("<HHI", 0xFFFE, 0xE000, 0xFFFFFFFF)
    node, images = start(), series()
    with associate(node.port, images) as bystander:
        status = send_bytes(node, series(1)[0], lambda data: data + (sequence + item) * 100_000)
        assert status in (None, 0xC000)
        assert [bystander.send_c_store(image).Status for image in images] == [0] * 4
    archive.assert_has_results(images)
    node.wait_until_empty()


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
@pytest.mark.parametrize("keyword", ["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"])
def test_no_uid_becomes_a_path(start, tmp_path, keyword):
    node, (image,) = start(quiet_time=600), series(1)
    setattr(image, keyword, "../../../Secret")
    assert store(node.port, [image]) == [0 if keyword == "StudyInstanceUID" else 0xA900]
    assert not list(tmp_path.rglob("Secret*"))


def test_the_spool_is_private_and_a_child_has_limits(start, tmp_path):
    (tmp_path / "spool").mkdir(0o755)
    node, images = start(), series(2)
    with associate(node.port, images) as association:
        assert association.send_c_store(images[0]).Status == 0
        paths = [node.spool, *node.spool.rglob("*")]
        assert any(path.suffix == ".dcm" for path in paths)
        assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
        (child,) = node.children()
        lines = Path(f"/proc/{child}/limits").read_text().splitlines()
    limits = {line[:26].strip(): line[26:].split()[0] for line in lines}
    assert (limits["Max core file size"], limits["Max data size"]) == ("0", str(1 << 30))
    assert int(limits["Max cpu time"]) < 100


def test_a_bad_start_names_its_cause(start, bin_dir, fake, archive, keys, tmp_path):
    node = start()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    usual = {"listen": "127.0.0.1:0", "server": fake.address, "spool": tmp_path / "other"}
    usual["forward"] = f"PACS@127.0.0.1:{archive.port}"
    for change, cause in [
        ({"spool": node.spool}, "another node uses"),
        ({"spool": tmp_path / "shared"}, "is a shared folder"),
        ({"listen": node.address}, "cannot listen on"),
        ({"metrics-listen": node.metrics_address}, "cannot serve metrics"),
        ({"forward": f"127.0.0.1:{archive.port}"}, "AE@HOST:PORT"),
        ({"take": "SeriesDescriptoin=t1"}, "no DICOM keyword"),
        ({"allow": "MR1@scanner"}, "no numeric address"),
        ({"listen-cert": keys / "good.crt", "listen-key": keys / "foreign.key"}, "key"),
        ({"forward-ca": keys / "good.key"}, "cannot read PEM certificates"),
    ]:
        flags = [f"--{name}={value}" for name, value in (usual | change).items()]
        done = attempt(bin_dir / "stillvox-dicom", *flags)
        assert done.returncode in (1, 2) and cause in done.stderr, (change, done.stderr)
