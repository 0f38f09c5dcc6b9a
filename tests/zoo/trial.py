"""Loads one checkpoint from storage and then from that peer, and says whether the two are the same."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import RegistryProcess, Remote, RemoteError
from tests.zoo.replicas import ZooRank
from tests.zoo.state import differing

EQUAL_OUTPUTS, EQUAL_STATE, STORAGE = "equal outputs", "equal state", "reads storage"
NOT_BUILT, DIFFERENT = "cannot be built here", "DIFFERENT"
FAILURES = (RemoteError, EOFError, TimeoutError)


class Result(NamedTuple):
    verdict: str
    why: str = ""


def cause(error, folder):
    """The last line of a traceback that names an exception, without any paths. The whole goes into the log."""
    with open(f"{folder}.log", "a") as log:
        print(error, file=log)
    if not isinstance(error, RemoteError):
        return "it takes too long" if isinstance(error, TimeoutError) else "the process crashes"
    named = re.findall(r"^(?:\w+\.)*(\w*(?:Error|Exception|Iteration)\b.*(?:\n +\S.*)?)", str(error), re.MULTILINE)
    text = " ".join((named or str(error).splitlines())[-1].split())
    text = re.sub(r" If you were trying to load.*", "", text)
    return re.sub(r"(?<![\w:/])/(?:[\w.+-]+/)+", "", text)[:160]


class Trial(contextlib.ExitStack):
    other_layout = False

    def __init__(self, folder, options):
        super().__init__()
        self._folder, self._options = folder, options

    def start(self, how, registry=None, checkpoint=""):
        is_other = self.other_layout and registry is not None
        if not registry:
            self.callback((registry := RegistryProcess()).kill)
        env = {"MX_SERVER_ADDRESS": registry.address, "MX_TRANSPORT": "tcp", "ZOO_MEETING": f"{self._folder}.meet"}
        self.callback((rank := Remote(ZooRank, f"{self._folder}.log", is_other, env=env)).kill)
        folder, options = self._folder / checkpoint, dict(self._options)
        if (folder / "draft").exists():
            options["speculative_config"] = options["speculative_config"] | {"model": str(folder / "draft")}
        rank.begin(how, folder, **options).finish()
        return rank, registry

    def compare(self, *, in_engine=True):
        no_outputs = ""
        if in_engine:
            try:
                source, registry = self.start(how := "start_engine")
                state, expected = source.state(), source.outputs()
            except FAILURES as error:
                in_engine, no_outputs = False, cause(error, self._folder)
                self.close()
        if not in_engine:
            try:
                source, registry = self.start(how := "load_alone")
            except FAILURES as error:
                return Result(NOT_BUILT, cause(error, self._folder))
            state = source.state()
        try:
            target, _ = self.start(how, registry)
        except FAILURES as error:
            return Result(DIFFERENT, f"the target does not start: {cause(error, self._folder)}")
        lines = target.load_lines()
        if not lines or any("origin=peer" not in line for line in lines):
            said = [line for line in source.log() if not line.startswith("load")] + lines
            return Result(STORAGE, "; ".join(line.partition("reason=")[2] or line for line in said)[:400])
        if paths := differing(state, target.state()):
            Path(f"{self._folder}.differences").write_text("\n".join(sorted(paths)))
            # What differs between two storage loads as well, such as a pointer, belongs to the process.
            paths = sorted(paths - differing(state, self.start(how)[0].state()))
        if paths:
            return Result(DIFFERENT, f"{len(paths)} values, such as {', '.join(paths[:3])}")
        if in_engine and target.outputs() != expected:
            return Result(DIFFERENT, "the outputs")
        return Result(EQUAL_OUTPUTS) if in_engine else Result(EQUAL_STATE, no_outputs)
