"""Which files of a checkpoint decide its weights, and a cheap fingerprint of them."""

import hashlib
import os
from pathlib import Path

from modelexpress.identity.checkpoint.inodes import inode_state

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
# Trainers leave these beside the weights, and no engine loads them.
_TRAINING_STATE = ("training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state")

_SAMPLES = 16
_SAMPLE_BYTES = 4096
_LONGEST_HEADER = 100_000_000


def holds_weights(name: str) -> bool:
    return name.endswith(_WEIGHT_SUFFIXES) and not name.rpartition("/")[2].startswith(_TRAINING_STATE)


def decides_weights(name: str) -> bool:
    """True for weight files and for the indexes that choose among them. `name` is a relative path."""
    hidden = any(part.startswith(".") for part in name.split("/"))
    return not hidden and holds_weights(name.removesuffix(".index.json"))


def is_inside(name: str) -> bool:
    """Whether a path from the network stays inside the folder that it is joined to."""
    return name.isprintable() and not {"", ".", ".."} & set(name.split("/"))


def safetensors_header(path: Path) -> bytes:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return file.read(length if length <= min(path.stat().st_size, _LONGEST_HEADER) else 0)


def list_files(folder: Path) -> list[str]:
    names = []
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".") and os.path.realpath(os.path.join(parent, name)) not in seen
        ]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
    return sorted(filter(decides_weights, names))


def fingerprint(folder: Path, names: list[str]) -> str | None:
    """Equal only for the very same files, or None where the file system cannot show that.

    It covers their names, inodes and safetensors headers, and 64 KiB of each.
    """
    digest = hashlib.sha256()
    for name in names:
        if not (state := inode_state(folder / name)):
            return None
        size = (folder / name).stat().st_size
        digest.update(os.fsencode(f"{name}\0{state}\0"))
        with open(folder / name, "rb", buffering=0) as file:
            if name.endswith(".safetensors"):
                digest.update(safetensors_header(folder / name))
            last = max(size - _SAMPLE_BYTES, 0)
            for offset in sorted({last * step // (_SAMPLES - 1) for step in range(_SAMPLES)}):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:32]
