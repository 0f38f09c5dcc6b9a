"""The Kubernetes manifests as kustomize renders them, and their containers as a kubelet would start them."""

import functools
import re
import subprocess
from typing import NamedTuple

import yaml

from tests.support.processes import ROOT, TOOLS

K8S = ROOT / "ci/k8s"
LAYOUTS = sorted(path.name for path in (K8S / "vllm").iterdir() if path.name != "base")
SECRETS = {"token": "a-token", "valkey-password": "a-password"}


@functools.cache
def render(folder):
    command = [TOOLS / "kustomize", "build", K8S / folder]
    return list(yaml.safe_load_all(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


class Pod(NamedTuple):
    labels: dict
    annotations: dict
    spec: dict

    @property
    def container(self):
        (container,) = self.spec["containers"]
        return container

    @property
    def env(self):
        fields = {"status.podIP": "127.0.0.1", **{f"metadata.labels['{k}']": v for k, v in self.labels.items()}}
        values = {}
        for entry in self.container["env"]:
            match entry:
                case {"value": text}:
                    values[entry["name"]] = _expand(text, values)
                case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                    values[entry["name"]] = SECRETS[key]
                case _:
                    values[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        return values

    @property
    def args(self):
        return [_expand(text, self.env) for text in self.container["args"]]

    def local_env(self, folder, **addresses):
        """Its environment, with secret volumes under `folder` and each Service's address replaced."""
        replacements = dict(addresses)
        for mount in self.container["volumeMounts"]:
            (volume,) = (volume for volume in self.spec["volumes"] if volume["name"] == mount["name"])
            (local := folder / mount["name"]).mkdir(exist_ok=True)
            replacements[mount["mountPath"]] = str(local)
            for item in volume.get("secret", {}).get("items", ()):
                (local / item["path"]).write_text(SECRETS[item["key"]])
        pattern = "|".join(map(re.escape, replacements))
        return {name: re.sub(pattern, lambda found: replacements[found[0]], text) for name, text in self.env.items()}


def _expand(text, values):
    return re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], text)


def pods(folder, **labels):
    templates = [item["spec"]["template"] for item in render(folder) if item["kind"] == "Deployment"]
    found = [Pod(t["metadata"]["labels"], t["metadata"].get("annotations", {}), t["spec"]) for t in templates]
    return [pod for pod in found if all(pod.labels[f"modelexpress/{k}"] == v for k, v in labels.items())]


def start_registry_pods(stack, folder):
    """Valkey and the registry with the manifests' own arguments and settings, moved to loopback."""
    from tests.support.processes import RegistryProcess, free_port
    from tests.support.servers import Valkey

    by_name = {pod.container["name"]: pod for pod in pods("registry")}
    valkey = Valkey(*by_name["valkey"].args)
    stack.callback(valkey.kill)
    pod = by_name["registry"]
    env = pod.local_env(folder, **{"modelexpress-valkey:6379": f"127.0.0.1:{valkey.port}", "9401": str(free_port())})
    registry = RegistryProcess(env=env, arguments=pod.args)
    stack.callback(registry.kill)
    return registry, valkey, pod
