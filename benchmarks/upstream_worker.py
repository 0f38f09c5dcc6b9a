"""Upstream's transfer code as a black box. Run with its package first on the path; it talks in pickles."""

import os
import pickle
import sys
import time
from unittest import mock

import torch
from modelexpress.nixl_transfer import NixlTransferManager

replies = os.fdopen(os.dup(1), "wb", buffering=0)
os.dup2(2, 1)
role, nbytes, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
tensors = {f"t{n}": torch.full((nbytes // count,), role == "source", dtype=torch.uint8) for n in range(count)}
# It has no CPU back end. With this in place of a GPU's, it moves host memory.
manager = NixlTransferManager(f"{role}-{os.getpid()}", 0, accelerator_backend=mock.Mock(nixl_mem_type="DRAM"))
manager.initialize()

if role == "source":
    pickle.dump((manager.register_tensors(tensors), pickle.dumps(manager.tensor_descriptors)), replies)
    seconds = pickle.load(sys.stdin.buffer)
    before = time.process_time()
    time.sleep(seconds)
    pickle.dump((time.process_time() - before) / seconds, replies)
else:
    pickle.dump("ready", replies)
    metadata, descriptors = pickle.load(sys.stdin.buffer)
    started = time.monotonic()
    manager.register_tensors(tensors)
    manager.receive_from_source(metadata, pickle.loads(descriptors))
    seconds = time.monotonic() - started
    pickle.dump(seconds if all(tensor.all() for tensor in tensors.values()) else float("nan"), replies)
sys.stdin.read()
