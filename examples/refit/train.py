"""An FSDP2 trainer that updates vLLM servers after each step. run.py starts it with torchrun.

    train.py MODEL OUTPUT URL...

To let its results be checked, it also saves each step's checkpoint and what the servers then answered.
"""

import json
import sys
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import modelexpress as mx

RUN = "example"
PROMPTS = [[5, 17, 99, 3, 200, 41], list(range(10, 90))]


def answers(url):
    """Each token, with the logprobs of its five likeliest rivals."""
    found = []
    for prompt in PROMPTS:
        sampling = {"temperature": 0, "max_tokens": 6, "logprobs": 5, "ignore_eos": True}
        body = json.dumps({"prompt": prompt, "return_tokens_as_token_ids": True, **sampling}).encode()
        request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            found += json.load(response)["choices"][0]["logprobs"]["top_logprobs"]
    return found


def save(weights, model_folder, folder):
    """Only this gathers the model. A refit does not."""
    whole = {name: tensor.full_tensor() for name, tensor in weights.items()}
    if dist.get_rank() == 0:
        model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
        model.load_state_dict(whole)
        model.save_pretrained(folder)


def main(model_folder, output, *urls):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32, experts_implementation="eager")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-5)
    torch.manual_seed(dist.get_rank())
    history = []

    with mx.Trainer(RUN) as trainer:

        def refit(version, weights):
            trainer.publish(version, weights, base=trainer.version)
            if trainer.rank == 0:
                mx.update_vllm(trainer, urls)
                history.append({"version": version, "answers": [answers(url) for url in urls]})
            dist.barrier()  # The other ranks serve their shards until every server has them.

        kept = {}
        for step in (1, 2, 3):
            tokens = torch.randint(model.config.vocab_size, (4, 64))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            kept[step] = {name: tensor.to(torch.bfloat16) for name, tensor in model.state_dict().items()}
            refit(step, kept[step])
            save(kept[step], model_folder, Path(output, f"step-{step}"))
            if step == 2:
                refit(1, kept[1])  # Going back must give exactly what step 1 gave.
        if trainer.rank == 0:
            Path(output, "history.json").write_text(json.dumps(history))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
