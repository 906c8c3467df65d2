import os

import pytest
from deploy.image import built, installed
from deploy.kubelet import Kubelet
from deploy.node import Node, why_unavailable


@pytest.fixture(scope="session")
def images(request):
    """By the names that the chart's ci/ files give them. scripts/test-image sets the variable."""
    if prefix := os.environ.get("STILLVOX_IMAGES"):
        with built(f"{prefix}-server") as server, built(f"{prefix}-gateway") as gateway:
            yield {"stillvox": server, "stillvox-gateway": gateway}
    else:
        image = installed(request.getfixturevalue("installation"))
        yield {"stillvox": image, "stillvox-gateway": image}


@pytest.fixture
def node():
    if reason := why_unavailable():
        pytest.skip(reason)
    with Node() as running:
        yield running


@pytest.fixture
def kubelet(node, images, tmp_path):
    return Kubelet(node, images, tmp_path)
