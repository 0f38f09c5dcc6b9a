"""What the manifests must show without an engine. tests/engines/vllm/test_manifests.py has the rest."""

import copy
import re
import shutil

import grpc
import kubernetes_validate
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import modelexpress as mx
from modelexpress.errors import RegistryError
from tests.support.manifests import K8S, LAYOUTS, SECRETS, pods, render, start_registry_pods
from tests.support.processes import ROOT, wait_until

pytestmark = pytest.mark.manifests


@pytest.fixture(scope="module", params=["plain", "tls"])
def everything(request, tmp_path_factory):
    """The installation with every layout, so that names may not collide either."""
    folder = shutil.copytree(K8S, tmp_path_factory.mktemp("k8s") / "k8s")
    text = (folder / "kustomization.yaml").read_text()
    text = text.replace("  - vllm/ep2\n", "".join(f"  - vllm/{layout}\n" for layout in LAYOUTS))
    (folder / "kustomization.yaml").write_text(
        text.replace("# components", "components") if request.param == "tls" else text
    )
    for pod in pods(folder):
        assert ("MX_TLS_DIR" in pod.env) == (request.param == "tls" and pod.container["name"] != "valkey")
    return folder


def validate(item):
    kubernetes_validate.validate(item, kubernetes_validate.latest_version(), strict=True)


def selects(selector, pod):
    return selector.items() <= pod.labels.items()


def test_the_layouts_on_offer():
    assert LAYOUTS == ["dp2", "dp2-ep", "ep2", "single", "tp2", "tp2-two-nodes"]


def test_every_manifest_passes_the_kubernetes_schemas(everything):
    for item in render(everything):
        validate(item)
        assert re.fullmatch(r"[a-z0-9-]{1,63}", item["metadata"]["name"])


def test_the_schemas_catch_a_misspelt_field():
    item = copy.deepcopy(next(item for item in render("registry") if item["kind"] == "Deployment"))
    item["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(item)


def test_pods_are_unprivileged_behind_a_policy_and_have_only_real_settings(everything):
    policies = [item["spec"] for item in render(everything) if item["kind"] == "NetworkPolicy"]
    for pod in pods(everything):
        assert pod.spec["securityContext"]["runAsNonRoot"] and pod.spec["securityContext"]["runAsUser"] > 0
        assert pod.container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert sum(selects(policy["podSelector"]["matchLabels"], pod) for policy in policies) == 1
        assert "readinessProbe" in pod.container or "--headless" in pod.args
        ours = {name[3:].lower(): value for name, value in pod.env.items() if name.startswith("MX_")}
        ours.pop("metadata_backend", None)
        assert mx.Settings(**ours).auth_token_path or pod.container["name"] == "valkey"
        if pod.container["name"] == "vllm":
            assert pod.container["resources"]["limits"]["rdma/ib"] == 1


def test_each_service_selects_one_deployment_and_each_address_is_a_service(everything):
    services = {item["metadata"]["name"]: item["spec"] for item in render(everything) if item["kind"] == "Service"}
    selected = {}
    for name, service in services.items():
        (selected[name],) = (pod for pod in pods(everything) if selects(service["selector"], pod))
        listening = {port["containerPort"] for port in selected[name].container["ports"]}
        assert {port["port"] for port in service.get("ports", ())} <= listening
    for pod in pods(everything):
        for name, port in re.findall(r"(modelexpress-\w+):(\d+)", str(pod.env)):
            assert services[name]["ports"][0]["port"] == int(port)
        for name in re.findall(r"--master-addr=(\S+)", " ".join(pod.args)):
            assert "--node-rank=0" in selected[name].args
            assert selected[name].labels["modelexpress/role"] == pod.labels["modelexpress/role"]


def test_the_two_nodes_of_a_replica_repel_only_each_other():
    everyone = [pod for layout in LAYOUTS for pod in pods(f"vllm/{layout}")]
    for pod in pods("vllm/tp2-two-nodes"):
        (term,) = pod.spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        fixed, own = term["labelSelector"]["matchLabels"], {key: pod.labels[key] for key in term["matchLabelKeys"]}
        assert not fixed.keys() & own.keys()  # The API server refuses that, though the schema does not.
        repelled = [other for other in everyone if selects(fixed | own, other)]
        assert repelled == pods("vllm/tp2-two-nodes", role=pod.labels["modelexpress/role"])


def test_the_registry_pods_run_and_answer_their_probes(stack, tmp_path, monkeypatch):
    registry, valkey, pod = start_registry_pods(stack, tmp_path)

    def probes():
        with grpc.insecure_channel(registry.address) as channel:
            asked = (
                pod.container[f"{kind}Probe"]["grpc"].get("service") for kind in ("startup", "liveness", "readiness")
            )
            replies = [
                health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=s)) for s in asked
            ]
        return [reply.status == reply.SERVING for reply in replies]

    assert probes() == [True, True, True]
    with pytest.raises(RegistryError, match="token"):
        mx.MxClient(registry.address).list_sources()
    monkeypatch.setenv("MX_AUTH_TOKEN", SECRETS["token"])
    assert not mx.MxClient(registry.address).list_sources().instances
    valkey.kill()
    wait_until(lambda: probes() == [True, True, False])


def test_the_test_plan_names_only_tests_and_benchmarks_that_exist():
    rows = [line for line in (ROOT / "ci/TEST_PLAN.md").read_text().splitlines() if line.startswith("| ")]
    claims = [row for row in rows if not row.startswith("| Claim")]
    assert len(claims) > 40
    for row in claims:
        named = re.findall(r"`((?:tests|benchmarks)/[\w/]+\.py)(?:::(\w+))?`", row)
        assert named or row.endswith("| None |"), row
        for path, name in named:
            assert f"\ndef {name or 'run'}(" in (ROOT / path).read_text(), (path, name)
