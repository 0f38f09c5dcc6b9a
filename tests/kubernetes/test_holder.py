"""The chart's holders and its volume for downloads."""

import pytest

from tests.support.manifests import ChartError, Installation, of_kind, pod_of, pods, render, replica_of, selects
from tests.support.processes import HolderProcess, free_port, wait_until
from tests.support.workers import Worker

pytestmark = pytest.mark.manifests

MODELS = {"models": ["org/model", "--versions"]}


@pytest.mark.slow
def test_the_holder_runs_with_the_charts_arguments_and_settings(stack, spawn, tmp_path):
    items = render(holder=MODELS | {"maxBytes": 2_000_000_000_000}, store={"type": "memory"}, registry={"replicas": 1})
    installed, pod = Installation(stack, tmp_path, items), pod_of(items, "holder")
    addresses = {"modelexpress-registry:8001": installed.registry.address, "9402": str(free_port())}
    assert pod.args[:2] == ["--dir=/var/lib/modelexpress", "--max-bytes=2000000000000"]
    holder = HolderProcess(tmp_path / "held", *pod.args[1:], env=pod.local_env(tmp_path / "pod", addresses))
    stack.callback(holder.kill)
    (engine,) = replica_of("one-node", items)
    (source := spawn(Worker, env=installed.worker_env(engine))).share(1)
    wait_until(lambda: "pulled in" in holder.log)
    source.kill()
    assert spawn(Worker, env=installed.worker_env(engine)).load().transport == "file"


def test_there_is_a_holder_for_each_node_or_each_zone_or_none():
    assert not any(pod.container["name"] == "holder" for pod in pods(render()))
    (on_nodes,) = of_kind(render(holder=MODELS), "DaemonSet")
    assert on_nodes["spec"]["template"]["spec"]["volumes"][0]["hostPath"]["path"] == "/var/lib/modelexpress"
    items = render(holder=MODELS | {"zones": ["eu-1a", "Eu_1a"], "nodeSelector": {"disk": "fast"}})
    in_zones = of_kind(items, "StatefulSet")
    assert len({item["metadata"]["name"] for item in in_zones}) == 2 and not of_kind(items, "DaemonSet")
    for zone, pod in zip(["eu-1a", "Eu_1a"], pods(in_zones), strict=True):
        assert pod.spec["nodeSelector"] == {"disk": "fast", "topology.kubernetes.io/zone": zone}
        assert (pod.env["MX_TOPOLOGY"], "initContainers" in pod.spec) == (f"zone={zone}", False)
        assert [selects(item["spec"]["selector"], pod.labels) for item in in_zones].count(True) == 1


def test_holders_are_of_the_fleet_and_are_monitored():
    items = render(holder=MODELS, workers={"namespaces": ["inference"]}, monitoring={"enabled": True})
    labels = pod_of(items, "holder").labels
    policies = {item["metadata"]["name"]: item["spec"] for item in of_kind(items, "NetworkPolicy")}
    for name in ("registry", "workers", "holder"):
        allowed = policies[f"modelexpress-{name}"]["ingress"][0]["from"]
        assert any(selects(peer["podSelector"], labels) for peer in allowed)
    assert selects(policies["modelexpress-holder"]["podSelector"], labels)
    assert any(selects(item["spec"]["selector"], labels) for item in of_kind(items, "PodMonitor"))


@pytest.mark.parametrize(
    "values, message",
    [({"maxBytes": "lots"}, "maxBytes"), ({"hostPath": "/var"}, "hostPath"), ({"env": {"MX_TLS_DIR": "x"}}, "Remove")],
)
def test_a_wrong_value_is_refused(values, message):
    with pytest.raises(ChartError, match=message):
        render(holder=MODELS | values)


def test_the_registry_downloads_to_a_claim():
    pod = pod_of(render(registry={"downloads": {"existingClaim": "models"}}), "registry")
    assert {"name": "downloads", "mountPath": pod.env["MX_CACHE_DIRECTORY"]} in pod.container["volumeMounts"]
    assert {"name": "downloads", "persistentVolumeClaim": {"claimName": "models"}} in pod.spec["volumes"]
