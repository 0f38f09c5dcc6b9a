"""The worker examples, without an engine. tests/engines/vllm/servers/test_manifests.py has the rest."""

import pytest

import modelexpress as mx
from tests.support.manifests import (
    REGISTRY_ADDRESS,
    WORKER_EXAMPLES,
    example,
    of_kind,
    pods,
    render,
    replica_of,
    selects,
)

pytestmark = pytest.mark.manifests


def number(arguments, flag):
    (value,) = (word.partition("=")[2] for word in arguments if word.startswith(f"{flag}="))
    return int(value)


def everything():
    return [*render(), *example("model"), *(item for name in WORKER_EXAMPLES for item in example(name))]


def test_each_service_and_budget_selects_its_own_pods_and_each_name_leads_somewhere():
    items = everything()
    services = {item["metadata"]["name"]: item["spec"] for item in of_kind(items, "Service")}
    for service in services.values():
        (pod,) = (pod for pod in pods(items) if selects({"matchLabels": service["selector"]}, pod.labels))
        assert {port["port"] for port in service["ports"]} <= set(pod.ports.values())
    assert not services.keys() & {item["metadata"]["name"] for item in of_kind(items, "LeaderWorkerSet")}
    name, port = REGISTRY_ADDRESS.split(".modelexpress:")
    assert services[name]["ports"][0]["port"] == int(port)

    names = {(item["kind"], item["metadata"]["name"]) for item in items}
    for pod in pods(items):
        assert pod.spec["enableServiceLinks"] is False
        if pod.container["name"] != "valkey":
            assert sum(selects(b["spec"]["selector"], pod.labels) for b in of_kind(items, "PodDisruptionBudget")) == 1
            assert ("ServiceAccount", pod.spec["serviceAccountName"]) in names
        for claim in filter(None, (volume.get("persistentVolumeClaim") for volume in pod.spec.get("volumes", ()))):
            assert ("PersistentVolumeClaim", claim["claimName"]) in names


@pytest.mark.parametrize("name", WORKER_EXAMPLES)
@pytest.mark.parametrize("zone", ["eu-west-1a", ""])
def test_the_settings_are_valid_whether_or_not_the_cluster_names_the_zone(name, zone):
    for pod in replica_of(name):
        if zone:
            pod.labels["topology.kubernetes.io/zone"] = zone
        settings = mx.Settings(**{key[3:].lower(): value for key, value in pod.env.items() if key.startswith("MX_")})
        assert settings.labels == ({"zone": zone} if zone else {})
        assert settings.server_address == REGISTRY_ADDRESS and not settings.is_closed
        assert settings.metrics_port == pod.ports["mx-metrics"]


@pytest.mark.parametrize("name", WORKER_EXAMPLES)
def test_the_limits_allow_for_a_first_load_that_is_taken_over_and_for_a_whole_drain(name):
    replica, needed = replica_of(name), (20 + 20 + 10) * 60
    probe = replica[0].container["startupProbe"]
    for pod in replica:
        ready = int(pod.env["VLLM_ENGINE_READY_TIMEOUT_S"])
        assert needed < ready < probe["periodSeconds"] * probe["failureThreshold"]
        assert number(pod.args, "--distributed-timeout-seconds") > needed
        assert number(pod.args, "--cpu-distributed-timeout-seconds") > needed
        hook = number(pod.container["lifecycle"]["preStop"]["exec"]["command"], "--timeout")
        stopping = hook + mx.Settings().drain_timeout + number(pod.args, "--shutdown-timeout")
        assert stopping < pod.spec["terminationGracePeriodSeconds"]
    for item in of_kind(example(name), "Deployment"):
        assert item["spec"]["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]


def test_a_groups_pods_differ_only_in_the_http_server():
    leader, worker = pods(example("leader-worker-set"))
    container = leader.container
    container["args"] = [word.replace("--port=8000", "--headless") for word in container["args"]]
    container["ports"] = [port for port in container["ports"] if port["name"] != "http"]
    del container["startupProbe"], container["readinessProbe"], container["livenessProbe"]
    assert leader.spec == worker.spec
