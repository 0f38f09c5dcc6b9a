"""Trains a tiny MoE on two FSDP2 ranks, updates two vLLM servers after each step, and checks what they answer.

make demo-refit
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.refit.train import RUN, answers
from examples.tiny_moe import make_model
from modelexpress.cli.verify.replica import Replica
from modelexpress.registry.server.app import embedded
from modelexpress.settings import Settings

LAYOUTS = {
    "dp2-ep": ["--data-parallel-size=2", "--enable-expert-parallel"],
    "tp2": ["--tensor-parallel-size=2"],
}
FLAGS = [
    '--weight-transfer-config={"backend": "modelexpress"}',
    *("--enforce-eager", "--skip-tokenizer-init", "--max-model-len=128", "--kv-cache-memory-bytes=8M"),
]


def serve(model, layout, log, **settings):
    environment = {**os.environ, "VLLM_SERVER_DEV_MODE": "1", **settings}
    return contextlib.closing(Replica([str(model), *LAYOUTS[layout], *FLAGS], environment, log, api_key=""))


def ready(server):
    server.wait_until_ready(500, lambda: None)
    return server


def fresh_answers(checkpoint, layout):
    with serve(checkpoint, layout, checkpoint / f"{layout}.log", MX_SERVER_ADDRESS="") as server:
        return answers(ready(server).url)


def check(what, holds):
    print(f"{'ok' if holds else 'FAILED'}: {what}", flush=True)
    return holds


def main(folder, registry, fresh_answers=fresh_answers):
    model, results = make_model(folder / "tiny-moe"), []
    with contextlib.ExitStack() as stack:
        print(f"Starting {' and '.join(LAYOUTS)}; the logs are in {folder}", flush=True)
        servers = [
            stack.enter_context(serve(model, n, folder / f"{n}.log", MX_SERVER_ADDRESS=registry)) for n in LAYOUTS
        ]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        arguments = ["--nproc-per-node=2", Path(__file__).with_name("train.py"), model, folder]
        urls = [ready(server).url for server in servers]
        subprocess.run([*torchrun, *arguments, *urls], env={**os.environ, "MX_SERVER_ADDRESS": registry}, check=True)
        history = json.loads((folder / "history.json").read_text())

        print("The trainer has gone. Starting one more replica of the run", flush=True)
        with serve(model, "tp2", folder / "late.log", MX_SERVER_ADDRESS=registry, MX_RUN=RUN) as late:
            versions = {ready(server).request("/weight_info")["weight_version"] for server in (*servers, late)}
            results.append(check("every replica reports step 3", versions == {"3"}))
            results.append(check("the new one answers like its peer", answers(late.url) == history[-1]["answers"][1]))

    for number, layout in enumerate(LAYOUTS):
        fresh = {step: fresh_answers(folder / f"step-{step}", layout) for step in (1, 2, 3)}
        results.append(check(f"{layout}: each step changes the answers", fresh[1] != fresh[2] != fresh[3]))
        for update, entry in enumerate(history, 1):
            step, given = entry["version"], entry["answers"][number]
            what = f"{layout}: update {update}, to step {step}, gives the logprobs of a fresh engine"
            results.append(check(what, given == fresh[step]))
    return all(results)


if __name__ == "__main__":
    with embedded(Settings()) as address:
        sys.exit(not main(Path(tempfile.mkdtemp(prefix="modelexpress-refit-")), str(address)))
