"""Which model answers a job that names none, as models come and go."""

import shutil

import numpy as np
import pytest
from support.protocol import Code, Connection, noisy
from support.server_process import ServerProcess, eventually, write_fake_model

IMAGE = np.round(noisy(3, 4, 5))


class Site:
    """A server whose models are named as "NAME" or "NAME-VERSION"."""

    def __init__(self, bin_dir, folder, models, *flags):
        self.folder = folder
        for model in models:
            self._write(model)
        flags = ["--models", folder, "--reload-interval", "20ms", *flags]
        self.server = ServerProcess(bin_dir / "stillvox-fake-server", *flags)
        self.client = Connection(self.server.address)

    def _write(self, model):
        name, _, version = model.partition("-")
        write_fake_model(self.folder / model, name=name, version=int(version or 1))

    def _settle(self):
        eventually(lambda: len(self.client.models()) == len(list(self.folder.iterdir())))

    def add(self, model):
        self._write(model)
        self._settle()

    def remove(self, model):
        shutil.rmtree(self.folder / model)
        self._settle()

    def answerer(self, **fields):
        """The name and version, or the refusal."""
        answer = self.client.denoise(IMAGE, **fields)
        listed = [(m.name, m.version) for m in self.client.models() if m.is_default]
        if answer.code != Code.OK:
            assert (answer.code, listed) == (Code.NOT_FOUND, [])
            return answer.message
        found = answer.summary.model, answer.summary.model_version
        assert fields or listed == [found]
        return found


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("clinical", ["--default-model", "clinical"]),
        ("default", ["--default-model", "default"]),
        ("default", []),
    ],
)
def test_no_other_model_takes_the_jobs_of_a_default_that_is_gone(bin_dir, tmp_path, name, flags):
    site = Site(bin_dir, tmp_path, [name, "trial"], *flags)
    with site.server as server:
        site.remove(name)
        assert f"there is no model '{name}'" in site.answerer()
        eventually(lambda: any("is gone" in e["message"] for e in server.events("reload_failed")))
        site.add(f"{name}-2")
        assert site.answerer() == (name, 2)


def test_a_lone_model_stays_the_default_whatever_joins_it(bin_dir, tmp_path):
    site = Site(bin_dir, tmp_path, ["mine-1", "mine-2"])
    with site.server:
        for other in "another", "default-9":
            site.add(other)
            assert site.answerer() == ("mine", 2)
        assert site.answerer(model_version=1) == ("mine", 1)
        site.remove("mine-2")
        assert site.answerer() == ("mine", 1)
        site.remove("mine-1")
        assert "there is no model 'mine'" in site.answerer()


def test_the_last_of_several_does_not_become_the_default(bin_dir, tmp_path):
    site = Site(bin_dir, tmp_path, ["a", "b"])
    with site.server:
        site.remove("a")
        assert "--default-model is not set" in site.answerer()
        site.add("default")
        assert site.answerer() == ("default", 1)


def test_a_named_default_must_be_there_at_the_start(fake_server):
    server = fake_server("--default-model", "default", model={"name": "mine"}, wait=False)
    assert server.wait() == 1
    assert "--default-model is wrong" in server.events("failed")[0]["message"]
