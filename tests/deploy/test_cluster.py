"""The chart before a real API server."""

import json

import pytest
from deploy.chart import CHART, VARIANTS, Release, value_flags
from deploy.cluster import run_cluster

KINDS = "deployment,service,configmap,pdb,networkpolicy,servicemonitor,prometheusrule,scaledobject"
CLAIM = "PersistentVolumeClaim"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        *((variant, "") for variant in VARIANTS),
        ("everything", "device=cpu"),
        (
            "everything",
            "service.type=NodePort,gateway.service.type=NodePort,dicom.service.type=NodePort",
        ),
        ("gpu", "tls.publicAuthority=true,tls.serverName=stillvox.example"),
        ("gpu", "auth.secretName=,tls.clientSecretName=clients"),
        ("gpu", "disruptionBudget.maxUnavailable=25%,models.claimName=models"),
        ("cpu", "networkPolicy.enabled=true,gateway.enabled=true,gateway.scanners={192.0.2.7/32}"),
    ],
)
def test_strict_validation_accepts(cluster, variant, settings):
    assert cluster.objection(Release(variant, settings).text) is None


def test_the_longest_release_name_works(cluster):
    assert cluster.objection(Release("everything", release="x" * 53).text) is None


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ("readinessProbe:", "readynessProbe:", "readynessProbe"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("maxSurge: 1", "maxSurge: 0", "maxUnavailable"),
        ("minReplicaCount:", "minReplicas:", "minReplicas"),
    ],
)
def test_strict_validation_finds_a_planted_fault(cluster, good, bad, cause):
    assert cause in cluster.objection(Release("everything").text.replace(good, bad))


def test_the_scaling_behavior_is_an_autoscalers(cluster):
    scaled = Release("everything").get("ScaledObject")["spec"]
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment"}
        | scaled["scaleTargetRef"],
        "minReplicas": scaled["minReplicaCount"],
        "maxReplicas": scaled["maxReplicaCount"],
        **scaled["advanced"]["horizontalPodAutoscalerConfig"],
    }
    kind = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
    assert cluster.objection(json.dumps(kind | {"metadata": {"name": "a"}, "spec": spec})) is None


def test_install_upgrade_and_rollback(cluster):
    def identities(objects):
        return {(each["kind"], each["metadata"]["name"]) for each in objects}

    def assert_installed(variant):
        release = Release(variant)
        wanted = [each for each in release.objects if each["kind"] not in ("Job", CLAIM)]
        assert identities(cluster.get(KINDS)["items"]) == identities(wanted)
        spec = cluster.get("deployment", "stillvox")["spec"]
        (container,) = spec["template"]["spec"]["containers"]
        assert container["args"] == release.pod("server")["containers"][0]["args"]
        return spec

    cluster.helm("install", "stillvox", CHART, *value_flags("gpu"))
    first = assert_installed("gpu")
    for variant in ("everything", "cpu"):
        cluster.helm("upgrade", "stillvox", CHART, *value_flags(variant))
        assert assert_installed(variant) != first
    cluster.helm("rollback", "stillvox", 1)
    assert assert_installed("gpu") == first
    cluster.helm("uninstall", "stillvox")
    assert cluster.get(KINDS)["items"] == []
    (spool,) = cluster.get(CLAIM)["items"]
    assert spool["metadata"]["name"] == "stillvox-dicom"
    assert "deletionTimestamp" not in spool["metadata"]
