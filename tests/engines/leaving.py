"""Stops a real server in the middle of a pull. The reader is a real engine that may not read storage."""

import contextlib
import re

import modelexpress as mx
from modelexpress.p2p_pb2 import SOURCE_STATUS_READY
from tests.support.processes import wait_until
from tests.support.workers import listed_loads

READER = {"MX_REQUIRE_PEERS": "true"}


def ready():
    with contextlib.closing(mx.MxClient()) as client:
        return {ref.worker_id for ref in client.list_sources(None, SOURCE_STATUS_READY).instances}


def stop_in_mid_pull(reader, stop):
    """`reader` is a replica that is starting. Returns once it has loaded, and the source's ranks are unlisted."""
    sources = ready()

    def is_pulling():
        return sum(bool(load["bytes"]) for load in listed_loads()) == len(reader.ranks)

    wait_until(lambda: is_pulling() or not all(rank.is_busy() for rank in reader.ranks), 150)
    stop()
    wait_until(lambda: not sources & ready())
    assert is_pulling(), "the source stayed listed for the whole pull"
    reader.wait()
    named = [re.search(r'loaded: origin=peer .* sources="(\S+) [^,"]+"', str(log)) for log in reader.log()]
    assert {source[1] for source in named} == sources
