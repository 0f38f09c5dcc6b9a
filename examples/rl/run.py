"""Runs one GRPO job twice against a vLLM server: with refits, and with reloads from disk.

make demo-rl
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from examples.refit.run import check
from examples.rl.server_weights import digest
from examples.rl.train import make_trainer
from examples.tiny_moe import add_byte_tokenizer
from modelexpress.cli.verify.replica import Replica
from modelexpress.frameworks import trl_refit
from modelexpress.registry.server.app import embedded
from modelexpress.settings import Settings

FLAGS = [
    '--weight-transfer-config={"backend": "modelexpress"}',
    "--worker-extension-cls=examples.rl.server_weights.Digests",
    # One request at a time, so that a seed decides every sample.
    *("--max-num-seqs=1", "--no-enable-prefix-caching", "--logprobs-mode=processed_logprobs"),
    *("--enforce-eager", "--max-model-len=128", "--kv-cache-memory-bytes=8M"),
]
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def make_model(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, bos_token_id=0, eos_token_id=1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    add_byte_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.eos_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)
    tokenizer.save_pretrained(folder)
    return folder


def holds(server, model):
    (theirs,), ours = server.request("/collective_rpc", {"method": "weight_digests"})["results"], model.state_dict()

    def expected(name):
        layer = name.split(".")[-2]
        return digest(torch.cat([ours[name.replace(layer, part)] for part in FUSED.get(layer, [layer])]).bfloat16())

    return bool(theirs) and theirs == {name: expected(name) for name in theirs}


def train(model, server, folder, steps, *, from_disk):
    """Returns each step's reward, and whether the server held the trainer's weights after each update."""
    trainer, equal = make_trainer(model, server.url, folder / "output", steps), []
    generation, refit = trainer.vllm_generation, trainer.vllm_generation.sync_weights

    def reload():
        trainer.model.save_pretrained(folder / "step")
        server.request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": f"{folder}/step"}})

    def update_and_compare():
        reload() if from_disk else refit()
        equal.append(holds(server, trainer.model))

    generation.sync_weights = update_and_compare
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry], equal


@contextlib.contextmanager
def serving(model, registry, log):
    settings = {"VLLM_SERVER_DEV_MODE": "1", "MX_SERVER_ADDRESS": registry}
    with contextlib.closing(Replica([str(model), *FLAGS], os.environ | settings, log, "")) as server:
        server.wait_until_ready(500, lambda: None)
        yield server


def main(folder, registry, steps=20):
    model = make_model(folder / "model")
    print(f"Starting vLLM; its log is in {folder}", flush=True)
    with serving(model, registry, folder / "log") as server:
        trl_refit.enable(server_address=registry)  # This is all that a job needs to add.
        rewards, equal = train(model, server, folder, steps, from_disk=False)
        version = server.request("/weight_info")["weight_version"]
        from_disk, _ = train(model, server, folder, steps, from_disk=True)
    print("rewards:", " ".join(f"{reward:.2f}" for reward in rewards))
    results = [
        check(f"after each of {steps} refits, the server's weights equal the trainer's", equal == [True] * steps),
        check("the server names the last version", version == str(steps - 1)),
        check("the rewards equal those of a job that reloads from disk", rewards == from_disk),
        check("the model has learned", rewards[-1] > rewards[0]),
    ]
    return all(results)


if __name__ == "__main__":
    with embedded(Settings()) as address:
        sys.exit(not main(Path(tempfile.mkdtemp(prefix="modelexpress-rl-")), str(address)))
