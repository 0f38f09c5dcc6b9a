"""The chart's alerts and dashboard, through promtool and against what real processes export."""

import base64
import json
import re
import subprocess
import urllib.request

import grpc
import pytest
import trustme
import yaml
from prometheus_client.parser import text_string_to_metric_families

import modelexpress as mx
from modelexpress import p2p_pb2
from modelexpress.p2p_pb2_grpc import P2pServiceStub
from tests.support.manifests import WORKER_EXAMPLES, Installation, of_kind, pod_of, render, replica_of, selects
from tests.support.processes import ROOT, TOOLS, RemoteError, free_port
from tests.support.servers import certificates
from tests.support.workers import IDENTITY, Worker

pytestmark = pytest.mark.manifests

FLEET = "modelexpress/modelexpress"
TARGET_LABELS = {"fleet": FLEET, "namespace": "n", "pod": "a"}


def monitoring(kind):
    (item,) = of_kind(render(monitoring={"enabled": True}), kind)
    return item


def rules():
    return [rule for group in monitoring("PrometheusRule")["spec"]["groups"] for rule in group["rules"]]


def dashboard():
    return json.loads(monitoring("ConfigMap")["data"]["modelexpress.json"])


def panel_queries():
    queries = [target["expr"] for panel in dashboard()["panels"] for target in panel["targets"]]
    return [query.replace("$fleet", FLEET).replace("$__rate_interval", "5m") for query in queries]


def series(name, values, **labels):
    pairs = ",".join(f"{key}={json.dumps(value)}" for key, value in (TARGET_LABELS | labels).items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def promtool(folder, *tests):
    """Checks the rules and runs the tests, in which a series has one value a minute."""
    (folder / "rules.yaml").write_text(yaml.safe_dump(monitoring("PrometheusRule")["spec"]))
    suite = {"rule_files": ["rules.yaml"], "tests": [{"interval": "1m", **test} for test in tests]}
    (folder / "tests.yaml").write_text(yaml.safe_dump(suite))
    for action, file in (("check", "rules.yaml"), ("test", "tests.yaml")):
        done = subprocess.run([TOOLS / "promtool", action, "rules", file], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def expect(query, minute, labels):
    samples = [{"labels": text, "value": 1} for text in labels]
    return {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}


def loads(values, origin="storage", reason="no_source", **labels):
    return series("mx_loads_total", values, origin=origin, reason=reason, **labels)


def loading(state, values, **labels):
    return series("mx_loading", values, state=state, **labels)


def calls(code, method, values):
    return series("mx_registry_calls_total", values, code=code, method=method)


def call_times(fast):
    """Of 100 calls a minute, `fast` take under 0.1 s."""
    counts = {"0.01": fast, "0.1": fast, "1.0": 100, "+Inf": 100}
    return [series("mx_registry_call_seconds_bucket", f"0+{count}x30", le=le) for le, count in counts.items()]


UP = series("mx_registry_store_up", "1x200")
FIVE = "abcde"

# The series, and the one alert that fires at each of some minutes, if any does. `_` is a minute with no sample.
SCENARIOS = {
    "the registry goes": ([series("mx_registry_store_up", "1x9 stale")], {9: None, 11: None, 13: "RegistryDown"}),
    "one of two replicas goes": ([UP, series("mx_registry_store_up", "1 stale", pod="b")], {20: None}),
    "only another fleet has a registry": ([series("mx_registry_store_up", "1x9", fleet="b")], {5: "RegistryDown"}),
    "the store restarts and later goes": (
        [series("mx_registry_store_up", "1 0 0 1 1 0x9")],
        {2: None, 8: "StoreDown"},
    ),
    "the registry is slow": ([UP, *call_times(fast=80)], {5: None, 15: "RegistrySlow"}),
    "a few calls are slow": ([UP, *call_times(fast=95)], {15: None}),
    "a token is wrong": ([UP, calls("UNAUTHENTICATED", "PublishMetadata", "0+12x30")], {5: None, 15: "CallsRefused"}),
    "the registry is full": ([UP, calls("RESOURCE_EXHAUSTED", "PublishMetadata", "0+12x30")], {15: "CallsRefused"}),
    "new workers ask whether a token is demanded": (
        [UP, calls("UNAUTHENTICATED", "GetMetadata", "0+80x30"), calls("OK", "PublishMetadata", "0+80x30")],
        {15: None},
    ),
    "one review fails, and later all do": (
        [UP, series("mx_registry_token_reviews_total", "0 1x19 2+5x20", result="failed")],
        {3: None, 7: None, 30: "TokenReviewsFail"},
    ),
    "a piece is damaged": (
        [UP, series("mx_digest_failures_total", "0x49 1x60")],
        {45: None, 51: "DigestFailures", 85: None},
    ),
    "a piece is damaged before the first scrape": (
        [UP, series("mx_digest_failures_total", "_x50 1x60")],
        {51: "DigestFailures", 85: None},
    ),
    "a replica falls back, and later misses some scrapes": (
        [UP, loads("_x10 1x39 _x10 1x60", reason="registry")],
        {5: None, 11: "FellBackToStorage", 45: None, 88: None},
    ),
    "a first start, and then an upgrade": (
        [
            UP,
            loading("storage", "1x19 0x60"),
            loads("_x20 1x60"),
            loads("_x40 1x40", reason="near_miss", pod="new"),
            *(loading("waiting", "1x19 0x60", pod=pod * 2) for pod in FIVE),
            *(loading("pulling", "0x19 1 0x60", pod=pod * 2) for pod in FIVE),
            *(loads("_x21 1x60", "peer", "none", pod=pod * 2) for pod in FIVE),
            series("mx_shares", "0x19 1x60"),
        ],
        {10: None, 22: None, 41: None, 70: None},
    ),
    "five pods read storage at once": (
        [UP, *(loading("storage", "0 0 1x20", pod=pod) for pod in FIVE)],
        {1: None, 3: "ManyStorageLoads"},
    ),
    "five pods read storage one after another": (
        [UP, *(loads(f"_x{10 * n + 1} 1x99", reason="near_miss", pod=pod) for n, pod in enumerate(FIVE))],
        {35: None, 45: "ManyStorageLoads", 65: None},
    ),
    "the ranks of one pod read storage": ([UP, *(loading("storage", "1x9", process=p) for p in FIVE)], {5: None}),
    "a waiter takes over": (
        [UP, loading("waiting", "1x29 0x40"), loading("storage", "0x29 1x19 0x20")],
        {44: None, 47: "SlowLoad", 55: None},
    ),
    "a rank stops sharing": (
        [UP, loads("1x60", "peer", "none", process="0"), series("mx_shares", "1x9 0x50", process="0")],
        {35: None, 45: "NotSharing"},
    ),
}


@pytest.mark.slow
def test_each_alert_fires_and_stays_quiet_as_it_should(tmp_path):
    firing = 'group by (alertname) (ALERTS{alertstate="firing"})'
    tests = [
        {
            "name": name,
            "input_series": given,
            "promql_expr_test": [
                expect(firing, minute, [f'{{alertname="ModelExpress{alert}"}}'] if alert else [])
                for minute, alert in expected.items()
            ],
        }
        for name, (given, expected) in SCENARIOS.items()
    ]
    promtool(tmp_path, *tests)
    fired = {f"ModelExpress{alert}" for _, expected in SCENARIOS.values() for alert in expected.values() if alert}
    explained = re.findall(r"^\| `(ModelExpress\w+)`", (ROOT / "docs/fleet.md").read_text(), re.MULTILINE)
    assert fired == set(explained) == {rule["alert"] for rule in rules()}


def test_an_alerts_summary_names_only_labels_that_it_has():
    for rule in rules():
        kept = re.search(r"by \((.*?)\)", rule["expr"])
        assert set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) <= set(
            kept[1].split(", ") if kept else ()
        )


def test_the_monitors_find_every_metrics_port_and_name_the_fleet():
    services, workers = monitoring("ServiceMonitor")["spec"], monitoring("PodMonitor")["spec"]
    (endpoint,), (pod_endpoint,) = services["endpoints"], workers["podMetricsEndpoints"]
    (service,) = (s for s in of_kind(render(), "Service") if selects(services["selector"], s["metadata"]["labels"]))
    ports = {port["name"]: port["port"] for port in service["spec"]["ports"]}
    assert str(ports[endpoint["port"]]) == pod_of(render(), "registry").env["MX_METRICS_PORT"]
    for pod in (pod for name in WORKER_EXAMPLES for pod in replica_of(name)):
        assert selects(workers["selector"], pod.labels)
        assert str(pod.ports[pod_endpoint["port"]]) == pod.env["MX_METRICS_PORT"]
    naming = [{"action": "replace", "targetLabel": "fleet", "replacement": FLEET}]
    assert endpoint["relabelings"] == pod_endpoint["relabelings"] == naming


def samples_at(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        return [sample for family in text_string_to_metric_families(reply.read().decode()) for sample in family.samples]


def load_another_revision(worker, fallback):
    other = mx.SourceIdentity(model_name=IDENTITY.model_name, revision="r2", dtype=IDENTITY.dtype)
    return worker.peer.load(other, rank=0, weights=worker.weights, fallback=fallback)


@pytest.fixture
def exported(stack, spawn, tmp_path):
    """The samples of the chart's registry and of a pod with the example's settings, after a few kinds of load."""
    (tmp_path / "token").write_text("the-registrys-own")
    certificates(tmp_path, trustme.CA(), names=())
    # Nothing listens there, so a review fails.
    api_server = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(free_port())}
    items = render(auth={"serviceAccounts": ["n:inference"]})
    installed = Installation(stack, tmp_path, items, api_server | {"MX_KUBERNETES_DIR": str(tmp_path)})
    env = installed.worker_env(replica_of("one-node", installed.items)[0])
    first, second, third = (spawn(Worker, env=env, transport="tcp") for _ in range(3))
    assert [first.load(1).origin, second.load().origin] == ["storage", "peer"]
    with pytest.raises(RemoteError, match="LoadError"):
        third.run(load_another_revision, None)
    assert third.run(load_another_revision, dict).origin == "storage"
    claims = json.dumps({"sub": "system:serviceaccount:n:inference", "aud": ["modelexpress"], "exp": 2**33})
    unsigned = f"e30.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.e30"
    with grpc.insecure_channel(installed.registry.address) as channel:
        for token in ("wrong", unsigned):
            with pytest.raises(grpc.RpcError):
                ask = P2pServiceStub(channel).GetMetadata
                ask(p2p_pb2.GetMetadataRequest(), metadata=[("authorization", f"Bearer {token}")])
    return samples_at(installed.metrics_port) + samples_at(env["MX_METRICS_PORT"])


@pytest.mark.slow
def test_every_metric_and_label_in_a_query_is_exported_and_every_panel_has_data(exported, tmp_path):
    values = {("fleet", FLEET), *(pair for sample in exported for pair in sample.labels.items())}
    labels = {sample.name: {*sample.labels, *TARGET_LABELS} for sample in exported}
    for query in [*panel_queries(), *(rule["expr"] for rule in rules())]:
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        assert [name for name, _ in selectors] == re.findall(r"mx_\w+", query)
        for name, text in selectors:
            matchers = re.findall(r'(\w+)!?="(.*?)"', text)
            assert ("fleet", FLEET) in matchers and set(matchers) <= values, query
            grouped = ", ".join(re.findall(r"(?:by|on) \((.*?)\)", query))
            assert {key for key, _ in matchers} | set(re.findall(r"\w+", grouped)) <= labels[name], query
    for target in (target for panel in dashboard()["panels"] for target in panel["targets"]):
        assert all(
            re.search(rf"by \([^)]*\b{x}\b", target["expr"]) for x in re.findall("{{(.*?)}}", target["legendFormat"])
        )

    given = [series(sample.name, f"{sample.value}x9", **sample.labels) for sample in exported]
    asked = [expect(f"group({query})", 9, ["{}"]) for query in panel_queries()]
    promtool(tmp_path, {"input_series": given, "promql_expr_test": asked})
