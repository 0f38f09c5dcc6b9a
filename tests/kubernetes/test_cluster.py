"""The chart and the examples against a real API server.

It runs no operators. Their kinds get definitions that take any fields, unless KUBERNETES_CRDS names a folder of the
real ones.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.kubernetes import ApiServer, KubernetesError
from tests.support.manifests import (
    CHART,
    EXAMPLES,
    IMAGE,
    WORKER_EXAMPLES,
    Installation,
    example,
    pod_of,
    pods,
    replica_of,
    secret,
    secrets_in,
)
from tests.support.processes import fork_command
from tests.support.workers import IDENTITY, Worker
from tests.test_docs import blocks

pytestmark = [pytest.mark.manifests, pytest.mark.slow]

KINDS = "deployments,services,secrets,configmaps,poddisruptionbudgets,networkpolicies,serviceaccounts"
OPERATORS_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com",
    "PodMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io",
}


def open_definition(kind, group):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster():
    server = ApiServer()
    try:
        definitions = "\n".join(json.dumps(open_definition(*pair)) for pair in OPERATORS_KINDS.items())
        server.kubectl("create", f"--filename={os.environ.get('KUBERNETES_CRDS', '-')}", input=definitions)
        server.kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
        yield server
    finally:
        server.kill()


class Namespace:
    """One that admits only pods of the `restricted` security standard."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        cluster.token(name, "default")
        cluster.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")

    def kubectl(self, *args, input=None):
        return self.cluster.kubectl(f"--namespace={self.name}", *args, input=input)

    def helm(self, action, **values):
        arguments = [] if action == "uninstall" else [CHART, "--values=-"]
        values = json.dumps(IMAGE | values)
        return self.cluster.helm(action, "modelexpress", *arguments, f"--namespace={self.name}", input=values)

    def items(self, kinds=KINDS):
        items = json.loads(self.kubectl("get", kinds, "--output=json"))["items"]
        return [item for item in items if item["metadata"]["name"].startswith("modelexpress")]

    def admit(self, pod):
        item = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod", "labels": pod.labels}, "spec": pod.spec}
        self.kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", input=json.dumps(item))


def test_a_release_is_installed_upgraded_and_removed_and_its_token_stays(cluster):
    here = Namespace(cluster, "life")
    assert "MX_SERVER_ADDRESS=modelexpress-registry.life:8001" in here.helm("install")
    generated = secrets_in(here.items())["modelexpress"]
    assert len(generated["token"]) >= 32 and not here.items("clusterroles")

    everything = {
        "auth": {"serviceAccounts": ["life:inference"]},
        "tls": {"existingSecret": "tls"},
        "imagePullSecrets": ["pull"],
        "registry": {
            "replicas": 3,
            "tolerations": [{"operator": "Exists"}],
            "nodeSelector": {"pool": "system"},
            "volumes": [{"name": "authority", "configMap": {"name": "authority"}}],
            "volumeMounts": [{"name": "authority", "mountPath": "/authority"}],
        },
        "workers": {"namespaces": ["life", "default"]},
        "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    }
    here.helm("upgrade", **everything)
    assert secrets_in(here.items())["modelexpress"] == generated
    kinds = f"{KINDS},servicemonitors,podmonitors,prometheusrules,clusterroles,clusterrolebindings"
    assert {item["kind"].lower() + "s" for item in here.items(kinds)} == set(kinds.replace("ies", "ys").split(","))
    manifest = cluster.helm("get", "manifest", "modelexpress", "--namespace=life")
    strictly = ["--server-side", "--field-manager=helm", "--dry-run=server", "--validate=strict"]
    cluster.kubectl("apply", *strictly, "--filename=-", input=manifest)
    for pod in pods(here.items()):
        here.admit(pod)

    rotating = generated | {"token": f"{generated['token']}\nnew"}
    here.kubectl("patch", "secret", "modelexpress", "--patch", json.dumps({"stringData": {"token": rotating["token"]}}))
    here.helm("upgrade", store={"type": "memory"}, registry={"replicas": 1})
    assert secrets_in(here.items())["modelexpress"] == rotating and len(pods(here.items())) == 1

    here.helm("upgrade", **everything)
    here.helm("uninstall")
    assert [item["kind"] for item in here.items(kinds)] == ["Secret"]
    assert not cluster.kubectl("get", "networkpolicies", "--namespace=default")
    here.helm("install")
    assert secrets_in(here.items())["modelexpress"] == rotating
    here.helm("upgrade", auth={"existingSecret": "modelexpress"})
    assert secrets_in(here.items())["modelexpress"] == rotating


def test_a_valkey_password_that_would_not_survive_a_url_is_refused(cluster):
    here = Namespace(cluster, "password")
    for name, password in {"newline": "abc\n", "slash": "ab/c=="}.items():
        here.kubectl("create", "--filename=-", input=json.dumps(secret(name, **{"valkey-password": password})))
        with pytest.raises(KubernetesError, match="letters and digits"):
            here.helm("install", auth={"existingSecret": name})


def test_workers_with_the_manuals_projected_token_load_through_the_charts_registry(cluster, stack, spawn, tmp_path):
    here = Namespace(cluster, "modelexpress")
    here.helm("install", auth={"serviceAccounts": ["modelexpress:inference"]})
    registry = pod_of(here.items(), "registry")
    assert registry.spec["automountServiceAccountToken"]
    (tmp_path / "token").write_text(cluster.token(here.name, registry.spec["serviceAccountName"]))
    shutil.copy(cluster.ca_file, tmp_path)
    in_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    installed = Installation(stack, tmp_path, here.items(), in_pod | {"MX_KUBERNETES_DIR": str(tmp_path)})

    (pod,), (snippet,) = replica_of("one-node", installed.items), blocks("docs/deployment.md", "yaml")
    (volume,) = yaml.safe_load(snippet)
    pod.spec["volumes"] = [volume if old["name"] == volume["name"] else old for old in pod.spec["volumes"]]
    env, projected = installed.worker_env(pod), volume["projected"]["sources"][0]["serviceAccountToken"]
    file = Path(env["MX_AUTH_TOKEN_PATH"]).with_name(projected["path"])
    file.write_text(cluster.token(here.name, pod.spec["serviceAccountName"], projected["audience"]))
    here.admit(pod)
    first, second = (spawn(Worker, env=env, transport="tcp") for _ in range(2))
    assert [first.load(1).origin, second.load().origin] == ["storage", "peer"] and second.holds(1)
    listing = fork_command("sources", env=installed.env)
    assert IDENTITY.mx_source_id in listing.stdout and "from storage" in listing.stdout

    stranger = fork_command(
        "sources",
        env={**env, "MX_AUTH_TOKEN_PATH": "", "MX_AUTH_TOKEN": cluster.token(here.name, "default", "modelexpress")},
    )
    assert stranger.returncode and "MX_SERVICE_ACCOUNTS" in stranger.stderr
    with pytest.raises(KubernetesError, match="Forbidden"):
        here.kubectl("get", "secrets", f"--token={(tmp_path / 'token').read_text()}")


def test_the_examples_pass_strict_validation_and_their_pods_are_admitted(cluster):
    here = Namespace(cluster, "examples")
    here.kubectl("create", "--validate=strict", "--warnings-as-errors", f"--filename={EXAMPLES}")
    for name in WORKER_EXAMPLES:
        for pod in pods(example(name)):
            here.admit(pod)

    pod.container["securityContext"]["allowPrivilegeEscalation"] = True
    with pytest.raises(KubernetesError, match="violates PodSecurity"):
        here.admit(pod)
    pod.container["readynessProbe"] = {}
    with pytest.raises(KubernetesError, match="unknown field"):
        here.admit(pod)
