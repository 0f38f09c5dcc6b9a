"""What the chart renders, and its containers run on loopback."""

from pathlib import Path

import grpc
import pytest
import trustme
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

import modelexpress as mx
from modelexpress.errors import RegistryError
from modelexpress.version import VERSION
from tests.support.manifests import (
    CHART,
    ChartError,
    Installation,
    of_kind,
    pod_of,
    pods,
    render,
    replica_of,
    secret,
    secrets_in,
    selects,
)
from tests.support.processes import fork_command, wait_until
from tests.support.servers import Valkey, certificates

pytestmark = pytest.mark.manifests

AWKWARD = 'a: "b" #c, $(MX_METRICS_PORT) $$ {{ .Release.Name }} \\ é\n---\nkind: Pod'


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == VERSION


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"registry": {"replica": 3}}, "replica"),
        ({"monitor": {"enabled": True}}, "monitor"),
        ({"registry": {"resources": {"limits": {"memory": "2GB"}}}}, "memory"),
        ({"registry": {"replicas": 0}}, "replicas"),
        ({"monitoring": {"enabled": "false"}}, "enabled"),
        ({"image": {"repository": "a/b", "tag": 1.10}}, "tag"),
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"image": {"repository": "host:5000/b:1.0"}}, "Move that to image.tag"),
        ({"auth": {"serviceAccounts": ["inference"]}}, "serviceAccounts"),
        ({"auth": {"serviceAccounts": ["a:b,c:d"]}}, "serviceAccounts"),
        ({"networkPolicy": {"servingFrom": [{"podselector": {}}]}}, "podselector"),
        ({"store": {"type": "redis"}}, "type"),
        ({"store": {"type": "memory"}}, "registry.replicas=1"),
        ({"store": {"url": "redis://store"}}, "store.type=external"),
        ({"store": {"type": "external"}}, "exactly one"),
        ({"store": {"type": "external", "url": "redis://store", "existingSecret": "store"}}, "exactly one"),
        ({"registry": {"env": {"MX_AUTH_TOKEN": "x"}}}, "Remove registry.env.MX_AUTH_TOKEN"),
        ({"release": "1st"}, "start it with a letter"),
    ],
)
def test_a_misspelt_or_wrong_value_is_refused(values, message):
    with pytest.raises(ChartError, match=message):
        render(**values)


def test_a_key_with_nothing_under_it_counts_as_empty():
    """That is what is left when the lines below a key are commented out, and Helm then drops the key's default."""

    def emptied(values):
        is_empty = {key: value in ("", [], {}) for key, value in values.items()}
        return {k: None if is_empty[k] else emptied(v) if isinstance(v, dict) else v for k, v in values.items()}

    values = yaml.safe_load((CHART / "values.yaml").read_text())
    values["image"]["repository"], values["auth"]["existingSecret"], values["monitoring"]["enabled"] = "a/b", "s", True
    assert render(**emptied(values)) == render(**values)


def test_values_as_kubernetes_writes_them():
    items = render(
        imagePullSecrets=[{"name": "a"}, "b"], auth={"serviceAccounts": ["system:serviceaccount:a:b", "c/d"]}
    )
    for deployment in of_kind(items, "Deployment"):
        assert deployment["spec"]["template"]["spec"]["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    assert mx.Settings(service_accounts=pod_of(items, "registry").env["MX_SERVICE_ACCOUNTS"]).accounts == ["a:b", "c:d"]


def test_values_stay_text():
    items = render(
        release="no",
        namespace="123",
        registry={"env": {"TEXT": AWKWARD, "ON": True, "NUMBER": 10_000_000}, "podAnnotations": {"note": AWKWARD}},
        auth={"serviceAccounts": ["1:2", "a:b"], "audience": '$(X)",#'},
        store={"type": "external", "url": AWKWARD},
        monitoring={"enabled": True},
    )
    env = pod_of(items, "registry").env
    assert [env[name] for name in ("TEXT", "REDIS_URL", "ON", "NUMBER")] == [AWKWARD, AWKWARD, "true", "10000000"]
    assert (env["MX_SERVICE_ACCOUNTS"], env["MX_TOKEN_AUDIENCE"]) == ("1:2,a:b", '$(X)",#')
    assert of_kind(items, "Deployment")[0]["spec"]["template"]["metadata"]["annotations"]["note"] == AWKWARD
    assert {item["metadata"].get("namespace") for item in items} == {"123", None} and "no" in secrets_in(items)


def test_with_an_existing_secret_the_chart_renders_the_same_each_time():
    def twice(**auth):
        # The second differs only in a default that is written out, which gets it past the cache.
        return render(auth=auth), render(auth=auth, registry={"replicas": 2})

    first, second = twice(existingSecret="ours")
    assert first == second and not of_kind(first, "Secret")
    first, second = (secrets_in(items)["modelexpress"] for items in twice())
    assert len({*first.values(), *second.values()}) == 4


def test_a_new_store_url_restarts_the_registry_and_shows_only_in_a_secret():
    first, second = (render(store={"type": "external", "url": f"redis://:{word}@store"}) for word in ("sesame", "b"))
    assert of_kind(first, "Deployment") != of_kind(second, "Deployment")
    assert "sesame" not in str(first)


def test_the_network_policies_let_in_the_fleet_and_no_stranger():
    gateway = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "gateway"}}}

    def reachable(source, **policy):
        items = render(workers={"namespaces": ["a", "b"]}, networkPolicy=policy)
        registry, valkey, worker = pod_of(items, "registry"), pod_of(items, "valkey"), replica_of("one-node")[0]
        places = {
            "registry": ("modelexpress", registry.labels, registry.ports.values()),
            "valkey": ("modelexpress", valkey.labels, valkey.ports.values()),
            "worker": ("a", worker.labels, [*worker.ports.values(), 40_000]),
            "other worker": ("b", worker.labels, []),
            "worker elsewhere": ("c", worker.labels, []),
            "neighbour": ("a", {}, []),
            "prometheus": ("monitoring", {}, []),
            "gateway": ("gateway", {}, []),
        }
        return {
            port
            for namespace, labels, ports in places.values()
            for port in ports
            if admits(of_kind(items, "NetworkPolicy"), places[source][:2], (namespace, labels), port)
        }

    assert reachable("other worker") == {8000, 8001, 9402, 40_000}
    assert reachable("registry") == {6379, 8000, 8001, 9402, 40_000}
    assert reachable("prometheus", servingFrom=[gateway]) == {8000, 9401, 9402}
    assert reachable("neighbour") == reachable("worker elsewhere") == {8000}
    assert reachable("gateway", servingFrom=[gateway]) == {8000}
    assert reachable("neighbour", servingFrom=[gateway]) == reachable("neighbour", servingPorts=[]) == set()
    assert 6379 in reachable("neighbour", enabled=False)


def admits(policies, source, target, port):
    """Stands in for a network plugin. Each side is a namespace and a pod's labels."""

    def is_source(peer):
        own = {"matchLabels": {"kubernetes.io/metadata.name": target[0]}}
        is_there = selects(peer.get("namespaceSelector", own), {"kubernetes.io/metadata.name": source[0]})
        return is_there and selects(peer.get("podSelector", {}), source[1])

    specs = [policy["spec"] for policy in policies if policy["metadata"]["namespace"] == target[0]]
    specs = [spec for spec in specs if selects(spec["podSelector"], target[1])]
    return not specs or any(
        (not rule.get("from") or any(map(is_source, rule["from"])))
        and (not rule.get("ports") or {"port": port} in rule["ports"])
        for spec in specs
        for rule in spec["ingress"]
    )


@pytest.mark.slow
def test_the_registry_pods_run_and_answer_their_probes(stack, tmp_path, monkeypatch):
    installed = Installation(stack, tmp_path, render())
    address = installed.registry.address

    def probes():
        asked = (installed.pod.container[f"{kind}Probe"]["grpc"] for kind in ("startup", "liveness", "readiness"))
        with grpc.insecure_channel(address) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            replies = [check(health_pb2.HealthCheckRequest(service=probe.get("service"))) for probe in asked]
        return [reply.status == reply.SERVING for reply in replies]

    assert probes() == [True, True, True]
    with pytest.raises(RegistryError, match="token"):
        mx.MxClient(address).list_sources()
    monkeypatch.setenv("MX_AUTH_TOKEN", secrets_in(installed.items)["modelexpress"]["token"])
    assert not mx.MxClient(address).list_sources().instances
    installed.valkey.kill()
    wait_until(lambda: probes() == [True, True, False])


def lists_sources(installed, **env):
    """As `kubectl exec` would run it in a registry pod."""
    return fork_command("sources", env=installed.env | env).returncode == 0


def test_a_registry_runs_with_no_store_and_with_a_secret_of_ones_own(stack, tmp_path):
    items = render(store={"type": "memory"}, registry={"replicas": 1}, auth={"existingSecret": "ours"})
    items.append(secret("ours", token="as-an-editor-saves-it\n"))
    assert len(pods(items)) == 1 and lists_sources(Installation(stack, tmp_path, items))


@pytest.mark.parametrize("given", ["url", "existingSecret"])
def test_a_registry_runs_on_an_external_store(stack, tmp_path, given):
    valkey = Valkey("--requirepass", "$$A/$$")
    stack.callback(valkey.kill)
    url = valkey.url.replace("//", "//:$$A%2F$$@")
    items = render(store={"type": "external", given: url if given == "url" else "ours"})
    assert lists_sources(Installation(stack, tmp_path, [*items, secret("ours", url=url + "\n")]))


@pytest.mark.slow
def test_with_tls_the_registry_demands_a_certificate_and_the_probes_only_connect(stack, tmp_path):
    authority = trustme.CA()
    files = Path(certificates(tmp_path / "issued", authority)).iterdir()
    items = [*render(tls={"existingSecret": "tls"}), secret("tls", **{file.name: file.read_text() for file in files})]
    installed = Installation(stack, tmp_path, items)
    assert lists_sources(installed)
    nameless = certificates(tmp_path / "nameless", authority, names=())
    assert not lists_sources(installed, MX_TLS_DIR=nameless, MX_TLS_MUTUAL="false")
    for kind in ("startup", "liveness", "readiness"):
        assert installed.pod.ports[installed.pod.container[f"{kind}Probe"]["tcpSocket"]["port"]] == 8001
