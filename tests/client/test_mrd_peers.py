"""What Gadgetron, FIRE and OpenRecon send to the gateway, and what they need back."""

import json
import struct

import numpy as np
import pytest
from client.fake_server import expected
from client.images import noise
from client.scanner import exam, header, image, run_gateway, untouched
from ismrmrd.serialization import ConfigText

VOLUME = noise(7, 5, 4)


@pytest.fixture
def gateway(bin_dir, fake):
    with run_gateway(bin_dir, "--server", fake.address) as gateway:
        yield gateway


def text(body, message_id=5):
    return struct.pack("<HI", message_id, len(body)) + body


@pytest.mark.parametrize(
    "body",
    [
        b'{"parameters": {"strength": 0.5, "list": [1, ],\n},}',
        b'{"note": "\\",} 5 \xb5T", "parameters": {"strength": "0.5"}}',
        b'\xef\xbb\xbf{"parameters": { // edited\r\n "strength": 0.5 /* was 1 */}}\0',
    ],
    ids=["last commas", "latin-1", "byte order mark and comments"],
)
def test_json_that_was_edited_by_hand_applies(gateway, fake, body):
    (reply,) = exam(gateway, text(body), image(VOLUME))
    assert fake.jobs[0].header.strength == 0.5 and "ImageProcessingHistory" in reply.meta


@pytest.mark.parametrize(
    "body",
    [
        b'{"parameters": {"strength": 0',
        b"{'parameters': {'strength': 0}}",
        b'"parameters": {"strength": 0}',
        b'{"parameters": [{"strength": 0}]}',
        b'{"Parameters": {"strength": 0}}',
        b'{"strength": 0}',
        '{"parameters": {"strength": 0}}'.encode("utf-16"),
    ],
)
def test_unreadable_parameters_stop_the_denoising_aloud(gateway, fake, body):
    sent = [image(VOLUME)]
    warning, *replies = exam(gateway, text(body), *sent)
    assert warning.startswith("WARNING") and "NOT denoised" in warning
    assert untouched(replies, sent) and fake.calls == 0
    assert "NOT denoised" in gateway.log()


def test_other_json_is_no_fault(gateway, fake):
    assert len(exam(gateway, '{"version": "1.1.0"}', "[1]", image(VOLUME))) == fake.calls == 1


def test_a_broken_header_keeps_its_parameters_and_warns(gateway, fake):
    xml = header(strength=0.5).toXML().encode().replace(b"</userParameters>", b"<</userParameters>")
    warning, _ = exam(gateway, text(xml, 3), image(VOLUME))
    assert "not XML" in warning and fake.jobs[0].header.strength == 0.5


def test_gadgetron_gives_properties_and_gets_no_text(gateway, fake):
    node = """<?xml version="1.0"?><configuration><property name="strength" value="0.5"/>
        <property><name>sigma</name><value>4</value></property>
        <property name="noise" value="pink"/></configuration>"""
    (reply,) = exam(gateway, ConfigText(node), image(VOLUME))
    assert np.array_equal(reply.data[0].T, expected(VOLUME))
    assert (fake.jobs[0].header.strength, fake.jobs[0].header.sigma) == (0.5, 4)
    assert "faulty" in gateway.log()


def test_gadgetrons_maps_pass_and_its_keys_are_kept_up(gateway, fake):
    roles = ["SNR_MAP", "T1", "T2STAR", "Flow_Map", "B1MAP", "Phase", "AIFMASK"]
    maps = [image(VOLUME, {"GADGETRON_DataRole": ["Image", role]}) for role in roles]
    assert untouched(exam(gateway, *maps), maps) and fake.calls == 0

    meta = {"GADGETRON_DataRole": ["Image", "T2W"], "GADGETRON_WindowWidth": 900}
    denoised, sigma = exam(gateway, header(sendnoisemap=1), image(VOLUME, meta))
    assert denoised.meta["GADGETRON_ImageProcessingHistory"] == "STILLVOX_DENOISED"
    assert sigma.meta["GADGETRON_DataRole"] == "STD_MAP"
    assert "GADGETRON_WindowWidth" not in sigma.meta


def test_the_openrecon_label_offers_parameters_that_the_gateway_has(bin_dir, fake, root):
    offered = json.loads((root / "examples/openrecon/label.json").read_text())["parameters"]
    assert 0 < len(offered) <= 14 and all(each["id"].isalnum() for each in offered)
    ends = ("minimum", "maximum", "default")
    flags = [f"--set={each['id']}={each[end]}" for each in offered for end in ends if end in each]
    with run_gateway(bin_dir, "--server", fake.address, *flags) as gateway:
        assert len(exam(gateway, image(VOLUME))) == 2
