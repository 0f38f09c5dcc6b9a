"""Reads single blocks of a checkpoint's safetensors files, for the tensors that peers do not have."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from modelexpress.errors import LoadError
from modelexpress.parts import boxes
from modelexpress.parts.boxes import Box
from modelexpress.parts.slices import Form

_INDEX, _ONLY_FILE = "model.safetensors.index.json", "model.safetensors"


class Files:
    """`location` is a folder, or a Hub id with its `commit`. Only the files that hold those tensors are downloaded."""

    def __init__(self, location: str, commit: str, hub_cache: str | None, forms: Mapping[str, Form]) -> None:
        from safetensors import safe_open

        self._location, self._commit, self._hub_cache = location, commit, hub_cache
        index = self._path(_INDEX)
        file_of = json.loads(index.read_bytes())["weight_map"] if index else dict.fromkeys(forms, _ONLY_FILE)
        opened, self._tensors = {}, {}
        for name, form in forms.items():
            if (file := file_of.get(name, "")) not in opened:
                path = self._path(file) if file.endswith(".safetensors") else None
                handle: Any = safe_open(path, "pt") if path else None
                opened[file] = handle, set(handle.keys() if handle else ())
            handle, names = opened[file]
            # Its pages are mapped, and are read only when a block is copied.
            tensor = handle.get_tensor(name) if handle and name in names else None
            if tensor is None or (tensor.dtype, tuple(tensor.shape)) != form:
                raise LoadError(f"no safetensors file of {location} has {name} as the engine reads it", kind="layout")
            self._tensors[name] = tensor

    def _path(self, file: str) -> Path | None:
        if os.path.exists(self._location):
            return path if (path := Path(self._location, file)).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        with contextlib.suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(self._location, file, revision=self._commit, cache_dir=self._hub_cache))
        return None

    def block(self, name: str, box: Box) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name]
        return tensor[boxes.within(box, boxes.whole(tensor.shape))]
