"""A stand-in for TensorRT-LLM, written from the sources that docs/trtllm.md lists.

It passes the engine's keywords in the engine's order, and raises where the engine raises. No object answers to a name
that the engine's lacks. Gloo takes the place of MPI.
"""

import dataclasses
import enum
import hashlib
import inspect
import json
import types
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

from tests.engines.trtllm.model import Model

FORMAT_VERSION, PROTOCOL = 4, 1
LoadFormat = enum.Enum("LoadFormat", ["AUTO", "GMS"])


@dataclasses.dataclass(kw_only=True)
class Mapping:
    rank: int = 0
    gpus_per_node: int = 8
    tp_size: int = 1
    pp_size: int = 1
    cp_size: int = 1
    moe_ep_size: int = 1
    moe_cluster_size: int = 1
    attn_cp_size: int = 1
    pp_partition: list | None = None
    cp_config: dict = dataclasses.field(default_factory=dict)
    enable_attention_dp: bool = False
    enable_lm_head_tp_in_adp: bool = False
    dwdp_size: int = 0

    def __post_init__(self):
        self.world_size = self.tp_size * self.pp_size * self.cp_size
        self.attn_tp_size = self.tp_size * self.cp_size // self.attn_cp_size
        self.moe_tp_size = self.tp_size * self.cp_size // self.moe_ep_size // self.moe_cluster_size
        self.pp_rank, within = divmod(self.rank, self.tp_size * self.cp_size)
        self.tp_rank, self.cp_rank = divmod(within, self.cp_size)
        self.moe_ep_rank = within % self.moe_ep_size

    def pp_layers(self, count):
        stages = self.pp_partition or count // self.pp_size
        return torch.arange(count).split(stages)[self.pp_rank].tolist()


class Distributed:
    @staticmethod
    def get(mapping):
        return Distributed()

    def allgather(self, obj):
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, obj)
        return everyones


def _hash(value):
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class SourceIdentity:
    format_version: int
    artifact_identity: dict
    model_fingerprint: str
    quant_fingerprint: str
    backend_fingerprint: str
    parallel_fingerprint: str
    rank: int
    shard_fingerprint: str
    model_name: str
    tp_size: int
    pp_size: int
    ep_size: int
    dtype: str
    transform_abi_id: str | None

    @classmethod
    def of(cls, config, model, folder, abi):
        mapping, path = config.mapping, Path(folder)
        if path.parent.name == "snapshots":
            scheme, content = "hf_snapshot_revision", path.name
        else:
            scheme = "checkpoint_manifest_sha256"
            content = [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in sorted(path.iterdir())]
        sizes = "world gpus_per_node tp pp cp moe_tp moe_ep moe_cluster attn_tp attn_cp enable_attention_dp".split()  # noqa: SIM905
        tensors = [(name, t.shape, t.dtype) for name, t in (*model.named_parameters(), *model.named_buffers())]
        return cls(
            format_version=FORMAT_VERSION,
            artifact_identity={"format_version": 1, "scheme": scheme, "digest": _hash(content)},
            model_fingerprint=_hash(type(model).__name__),
            quant_fingerprint=_hash(config.quant_config.quant_algo),
            backend_fingerprint=_hash(config.moe_backend),
            parallel_fingerprint=_hash([v for k, v in vars(mapping).items() if k.removesuffix("_size") in sizes]),
            rank=mapping.rank,
            shard_fingerprint=_hash([mapping.rank, tensors]),
            model_name=folder,
            tp_size=mapping.tp_size,
            pp_size=mapping.pp_size,
            ep_size=mapping.moe_ep_size,
            dtype="torch.float32",
            transform_abi_id=abi,
        )

    def to_dict(self):
        return dataclasses.asdict(self)


class HfCheckpointLoader:
    reads = 0

    def load_weights(self, checkpoint_dir, mapping, *, use_consolidated=False):
        files = list(Path(checkpoint_dir).glob("*.bin"))
        if not files:
            raise RuntimeError(f"no weight files in {checkpoint_dir}")
        if mapping.world_size > 1 and dist.is_initialized():
            # The engine's ranks agree on prefetching here, so one that reads storage alone hangs.
            if set(Distributed().allgather("prefetch")) != {"prefetch"}:
                raise RuntimeError("the ranks are in different collectives")
            dist.barrier()
        self.reads += 1
        return torch.load(files[0])


class MXCheckpointLoader(HfCheckpointLoader):
    def __init__(self, *, mx_server_url):
        self.url, self.session, self.preloaded = mx_server_url, None, False

    def load_weights(self, checkpoint_dir, mapping, **kwargs):
        model, identity = kwargs.pop("model", None), kwargs.pop("source_identity", None)
        config, llm_args = kwargs.pop("model_config", None), kwargs.pop("load_config", None)
        allowed = kwargs.pop("allow_post_transform_weights", False)
        prepare = kwargs.pop("prepare_post_transform_receiver", lambda model: None)
        protocol = kwargs.pop("post_transform_protocol_version", None)
        if not kwargs.pop("_preserve_mx_session", False):
            self.preloaded = False
            self.cleanup()
        if None in (self.url, model, identity, config):
            return super().load_weights(checkpoint_dir, mapping=mapping, **kwargs)
        self.session = import_module("modelexpress.engines.trtllm").MxModelLoader(
            model_config=config,
            load_config=llm_args,
            checkpoint_loader=self,
            checkpoint_dir=checkpoint_dir,
            native_loader_kwargs=kwargs,
            mapping=mapping,
            source_identity=identity,
            prepare_post_transform_receiver=prepare,
            transform_protocol_version=protocol,
            p2p_enabled=allowed,
            mx_server_url=self.url,
        )
        weights = self.session.load_model(model)
        self.preloaded, reported = self.session.p2p_succeeded, self.session.transform_protocol_version
        if self.preloaded and weights:
            raise RuntimeError("a peer load also returned a checkpoint")
        if self.preloaded and (protocol is None or reported != protocol or not identity.transform_abi_id):
            raise RuntimeError("a peer load has no matching transform protocol")
        return weights

    def publish_as_source(self, model):
        if self.session:
            self.session.publish_model(model)

    def cleanup(self):
        session, self.session = self.session, None
        if session:
            session.cleanup()


def walk(model, hook):
    for module in model.modules():
        if hasattr(module, hook):
            getattr(module, hook)()


def prepare_receiver(model):
    walk(model, "setup_aliases")
    walk(model, "setup_post_transform_receiver_aliases")


def _weights_under(path, weights):
    return {name.removeprefix(f"{path}."): weight for name, weight in weights.items() if name.startswith(f"{path}.")}


def _call_load_weights(model, weights):
    wanted = inspect.getfullargspec(model.load_weights).args
    model.load_weights(weights, **({"weight_mapper": _weights_under} if "weight_mapper" in wanted else {}))


class ModelLoader:
    """One rank. `load` is `read` and then `finish`, which a test may call apart."""

    def __init__(self, folder, url, *, quirk="", qualified=True, draft=None, **mapping):
        self.folder, self.qualified, self.draft = folder, qualified and not draft, draft
        self.mapping = Mapping(**mapping)
        self.llm_args = types.SimpleNamespace(load_format=LoadFormat.AUTO, sleep_config=None)
        self.config = types.SimpleNamespace(
            mapping=self.mapping,
            quant_config=types.SimpleNamespace(quant_algo=None),
            moe_backend="CUTLASS",
            moe_load_balancer=None,
        )
        self.checkpoint_loader = MXCheckpointLoader(mx_server_url=url)
        self.model = Model(self.mapping, quirk)
        self.abi, self.protocol, self.prepare, self.native_kwargs = "layout-v1", PROTOCOL, prepare_receiver, {}

    def identity(self):
        return SourceIdentity.of(self.config, self.model, self.folder, self.abi if self.qualified else None)

    def load(self):
        return self.read().finish()

    def read(self):
        loader = self.checkpoint_loader
        weights = loader.load_weights(
            self.folder,
            mapping=self.mapping,
            model=self.model,
            source_identity=self.identity(),
            model_config=self.config,
            load_config=self.llm_args,
            post_transform_protocol_version=self.protocol,
            allow_post_transform_weights=self.qualified,
            **({"prepare_post_transform_receiver": self.prepare} if self.qualified else {}),
            **self.native_kwargs,
        )
        if weights or not loader.preloaded:
            _call_load_weights(self.model, weights)
        if self.draft:
            loader.load_weights(self.draft, mapping=self.mapping, _preserve_mx_session=True)
        return self

    def finish(self):
        if self.checkpoint_loader.preloaded:
            if not self.qualified:
                raise RuntimeError("a model that is not qualified was given transformed weights")
            walk(self.model, "setup_aliases")
            self._mark(transformed=True)
            walk(self.model, "cache_derived_state")
        else:
            walk(self.model, "post_load_weights")
        if self.qualified:
            self.checkpoint_loader.publish_as_source(self.model)
        return self

    def reload(self, weights):
        self._mark(transformed=False)
        _call_load_weights(self.model, weights)

    def _mark(self, transformed):
        for module in self.model.modules():
            if hasattr(module, "_weights_transformed"):
                module._weights_transformed = transformed

    def cleanup(self):
        self.checkpoint_loader.cleanup()


def modules():
    """For `sys.modules`: the only names that the adapter may import."""
    contents = {
        "tensorrt_llm": {"__version__": "1.4.0rc1"},
        "tensorrt_llm._torch.distributed.communicator": {"Distributed": Distributed},
        "tensorrt_llm._torch.models.checkpoints.hf.checkpoint_loader": {"HfCheckpointLoader": HfCheckpointLoader},
    }
    made = {name: types.ModuleType(name) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name])
    return made
