"""A real SGLang server on loopback."""

import contextlib
import json
import multiprocessing
import os
import random
import runpy
import signal
import socket
import sys
import urllib.request

from tests.engines.sglang.conftest import CORE
from tests.engines.sglang.ranks import SMALL
from tests.support.processes import CONTEXT, WORKER, wait_until

_HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer test"}
PROMPTS = [[5, 17, 99, 3, 200, 41], list(range(10, 90))]


def _launch(arguments, environment, log, fork, before):
    os.setsid()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    if before:
        before()
    if not fork:
        os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *arguments])
    # Each process that SGLang spawns would import it all again, which is most of a start.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    sys.argv[1:] = arguments
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _free_ports():
    """The first of a run, since SGLang counts up from one. They lie below those that the kernel hands out."""
    lowest = 25_000 + 1000 * (WORKER % 4)
    for first in random.sample(range(lowest, lowest + 1000, 40), 25):
        with contextlib.suppress(OSError):
            for port in range(first, first + 40):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise OSError("no free ports")


class Server:
    def __init__(self, model, flags, log, fork=True, env=None, before=None, caches_prefixes=False):
        port, self._log = _free_ports(), log
        self.url = f"http://127.0.0.1:{port}"
        local = ["--host", "127.0.0.1", "--port", port, "--nccl-port", port + 1, "--skip-server-warmup"]
        local += ["--admin-api-key", "test", "--dist-init-addr", f"127.0.0.1:{port + 2}"]
        local += [] if caches_prefixes else ["--disable-radix-cache"]
        arguments = list(map(str, ["--model-path", model, *SMALL, *local, *flags]))
        log.touch()
        environment = {**os.environ, "SGLANG_CPU_OMP_THREADS_BIND": f"{CORE}|{CORE}", **(env or {})}
        self.process = CONTEXT.Process(target=_launch, args=(arguments, environment, log, fork, before))
        self.process.start()

    def wait(self):
        wait_until(
            lambda: all(sign in self.log for sign in ("fired up", "Uvicorn running")) or not self.process.is_alive(),
            300,
        )
        if not self.process.is_alive():
            raise RuntimeError(self.log[-4000:])
        return self

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def version(self):
        return self._request("/model_info", None)["weight_version"]

    def post(self, path, **body):
        return self._request(path, json.dumps(body).encode())

    def _request(self, path, data):
        request = urllib.request.Request(self.url + path, data, _HEADERS)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
                return json.load(reply)
        except OSError as error:
            raise RuntimeError(f"{error}\n{self.log[-4000:]}") from None

    def answers(self, **options):
        """Each token, with the logprobs of its five likeliest rivals. One request at a time."""
        sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
        options = {"sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 5, **options}
        replies = [self.post("/generate", input_ids=prompt, **options) for prompt in PROMPTS]
        return [(reply["output_ids"], reply["meta_info"]["output_top_logprobs"]) for reply in replies]

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
