"""The chart as Helm renders it, the worker examples, and their containers as a kubelet would start them."""

import base64
import functools
import json
import os
import re
import subprocess
from typing import NamedTuple

import yaml

from tests.support.processes import ROOT, TOOLS, RegistryProcess, free_port

CHART = ROOT / "charts/modelexpress"
EXAMPLES = ROOT / "examples/kubernetes"
WORKER_EXAMPLES = ["one-node", "leader-worker-set"]
IMAGE = {"image": {"repository": "registry.example.com/modelexpress-registry"}}
REGISTRY_ADDRESS = "modelexpress-registry.modelexpress:8001"


class ChartError(Exception):
    pass


@functools.cache
def _template(values, release, namespace):
    command = [TOOLS / "helm", "template", release, CHART, f"--namespace={namespace}", "--values=-"]
    done = subprocess.run(command, input=values, capture_output=True, text=True, env={"KUBECONFIG": os.devnull})
    if done.returncode:
        raise ChartError(done.stderr)
    return done.stdout


def render(release="modelexpress", namespace="modelexpress", **values):
    return list(filter(None, yaml.safe_load_all(_template(json.dumps(IMAGE | values), release, namespace))))


def example(name):
    return list(yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text()))


def of_kind(items, kind):
    return [item for item in items if item["kind"] == kind]


def secret(name, **texts):
    data = {key: base64.b64encode(text.encode()).decode() for key, text in texts.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}


def secrets_in(items):
    return {
        item["metadata"]["name"]: {key: base64.b64decode(data).decode() for key, data in item["data"].items()}
        for item in of_kind(items, "Secret")
    }


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert all(expression["operator"] == "In" for expression in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(expression["key"]) in expression["values"] for expression in expressions
    )


class Pod(NamedTuple):
    labels: dict
    spec: dict
    secrets: dict
    injected: dict  # The variables that a LeaderWorkerSet's webhook puts first.

    @property
    def container(self):
        (container,) = self.spec["containers"]
        return container

    @property
    def ports(self):
        return {port["name"]: port["containerPort"] for port in self.container["ports"]}

    @property
    def env(self):
        values = dict(self.injected)
        for entry in self.container["env"]:
            match entry.get("valueFrom"):
                case None:
                    values[entry["name"]] = _expand(entry["value"], values)
                case {"secretKeyRef": {"name": name, "optional": True}} if name not in self.secrets:
                    pass
                case {"secretKeyRef": {"name": name, "key": key}}:
                    values[entry["name"]] = self.secrets[name][key]
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    values[entry["name"]] = "127.0.0.1"
                case source:
                    label = re.fullmatch(r"metadata\.labels\['(.*)'\]", source["fieldRef"]["fieldPath"])[1]
                    values[entry["name"]] = self.labels.get(label, "")
        return values

    @property
    def args(self):
        return [_expand(text, self.env) for text in self.container["args"]]

    def local_env(self, folder, addresses):
        """Its environment, with its volumes under `folder`, and each key of `addresses` replaced by its value."""
        replacements = dict(addresses)
        for mount in self.container["volumeMounts"]:
            (volume,) = (volume for volume in self.spec["volumes"] if volume["name"] == mount["name"])
            (local := folder / mount["name"]).mkdir(parents=True, exist_ok=True)
            replacements[mount["mountPath"]] = str(local)
            if source := volume.get("secret"):
                texts = self.secrets[source["secretName"]]
                for item in source.get("items") or [{"key": key, "path": key} for key in texts]:
                    (local / item["path"]).write_text(texts[item["key"]])
        pattern = "|".join(rf"(?<!\w){re.escape(old)}(?![\w-])" for old in replacements)
        return {name: re.sub(pattern, lambda found: replacements[found[0]], text) for name, text in self.env.items()}


def _expand(text, values):
    """Unlike the kubelet, this fails on a name that is not set."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: values[found[1]] if found[1] else "$", text)


def pods(items):
    """One for each workload, and one group for each LeaderWorkerSet. They can read the Secrets among `items`."""
    secrets = secrets_in(items)
    templates = [
        item["spec"]["template"] for item in items if item["kind"] in ("Deployment", "DaemonSet", "StatefulSet")
    ]
    found = [Pod(template["metadata"]["labels"], template["spec"], secrets, {}) for template in templates]
    for item in of_kind(items, "LeaderWorkerSet"):
        group = item["spec"]["leaderWorkerTemplate"]
        for index in range(group["size"]):
            template = group["workerTemplate" if index else "leaderTemplate"]
            labels = {**template["metadata"]["labels"], "leaderworkerset.sigs.k8s.io/worker-index": str(index)}
            injected = {"LEADER_ADDRESS": "127.0.0.1", "GROUP_SIZE": group["size"], "WORKER_INDEX": index}
            found.append(Pod(labels, template["spec"], secrets, {f"LWS_{k}": str(v) for k, v in injected.items()}))
    return found


def pod_of(items, container):
    (pod,) = (pod for pod in pods(items) if pod.container["name"] == container)
    return pod


def replica_of(name, installed=None):
    """The pods of one replica of an example, beside what is installed."""
    return [pod for pod in pods([*(installed or render()), *example(name)]) if pod.container["name"] == "vllm"]


class Installation:
    """The registry and any Valkey among `items`, with their own arguments and settings, moved to loopback."""

    def __init__(self, stack, folder, items, env=None):
        from tests.support.servers import Valkey

        self._folder, self.items, self.pod, self.metrics_port = folder, items, pod_of(items, "registry"), free_port()
        addresses = {"9401": str(self.metrics_port)}
        for pod in pods(items):
            if pod.container["command"] == ["valkey-server"]:
                self.valkey = Valkey(*pod.args)
                stack.callback(self.valkey.kill)
                self.valkey.url = self.valkey.url.replace("//", f"//:{pod.env['VALKEY_PASSWORD']}@")
                self.valkey.skip_recovery()
                addresses["modelexpress-valkey:6379"] = f"127.0.0.1:{self.valkey.port}"
        port = free_port()
        addresses["modelexpress-registry:8001"] = f"127.0.0.1:{port}"
        self.env = self.pod.local_env(folder / "registry", addresses) | (env or {})
        assert self.pod.container["command"] == ["modelexpress", "serve"]
        self.registry = RegistryProcess(port, env=self.env, arguments=self.pod.args)
        stack.callback(self.registry.kill)

    def worker_env(self, pod):
        addresses = {REGISTRY_ADDRESS: self.registry.address, "9402": str(free_port())}
        return pod.local_env(self._folder / "worker", addresses) | {"MX_WORKER_HOST": "127.0.0.1"}
