"""Renders the chart as the release `stillvox` in the namespace `imaging`."""

import json
from pathlib import Path

from deploy.programs import attempt, run

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/stillvox"
VARIANTS = sorted(path.stem for path in CHART.glob("ci/*.yaml"))
NAMESPACE = "imaging"


def value_flags(variant, *settings):
    """A file of ci/, and changes to it as --set takes them, or as whole flags."""
    changes = [each if each.startswith("--") else f"--set={each}" for each in settings]
    return [f"--values={CHART}/ci/{variant}.yaml", *changes]


def template(variant, *settings, release="stillvox"):
    flags = value_flags(variant, *settings)
    return attempt("helm", "template", release, CHART, f"--namespace={NAMESPACE}", *flags)


class Release:
    def __init__(self, variant, *settings, **options):
        done = template(variant, *settings, **options)
        assert done.returncode == 0, done.stderr
        self.text = done.stdout
        lines = run("yq", "--output-format=json", "--indent=0", ".", input=self.text).splitlines()
        self.objects = [each for each in map(json.loads, lines) if each]

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def get(self, kind, name="stillvox"):
        (found,) = [each for each in self.all(kind) if each["metadata"]["name"] == name]
        return found

    def pod_templates(self):
        """Each by its component: server, gateway, dicom or load-test."""
        found = [each["spec"]["template"] for each in self.all("Deployment") + self.all("Job")]
        return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in found}

    def pod(self, component):
        return self.pod_templates()[component]["spec"]
