"""modelexpress download, list and clear"""

import json
import re
import sys
from pathlib import Path

from modelexpress.errors import FilesError, RegistryError
from modelexpress.files.download import Download
from modelexpress.registry.client.connection import for_commands
from modelexpress.registry.models.cache import CachedModel
from modelexpress.settings import Settings, environment
from modelexpress.text import plain, size_text, table
from modelexpress.wire import model_pb2 as pb

_DELETE_SECONDS = 600


def download(model: str, revision: str, cache: Path | None, ignore_weights: bool, copies: bool) -> None:
    said = ""

    def say(text: str) -> None:
        nonlocal said
        if text != said:
            print(plain(said := text), file=sys.stderr, flush=True)

    revision = environment.clean(revision)
    request = pb.ModelDownloadRequest(
        model_name=_name(model), ignore_weights=ignore_weights, revision=revision or "main"
    )
    folder = str(cache.expanduser().absolute()) if cache else None
    try:
        snapshot = Download(for_commands(Settings()), request, say).run(folder, copies=copies)
    except OSError as error:
        raise FilesError(f"cannot write to the Hub cache: {error}. Give another with --cache-dir.") from None
    print(snapshot.path if copies else snapshot.commit)


def show(as_json: bool) -> None:
    registry = for_commands(Settings())
    if (listed := registry.call_models("ListModels", pb.ListModelsRequest())) is None:
        raise RegistryError(
            f"the registry at {registry.address} cannot list its models. Run `modelexpress serve` there."
        )
    if as_json:
        fields = ("model_name", "commit", "bytes", "total_bytes")
        print(json.dumps({"models": [{name: getattr(entry, name) for name in fields} for entry in listed.entries]}))
    elif listed.entries:
        rows = [(e.model_name, e.commit, size_text(e.bytes), size_text(e.total_bytes)) for e in listed.entries]
        print("\n".join(table([("model", "commit", "downloaded", "of"), *rows])))
    else:
        print(f"the registry at {registry.address} has downloaded no model")


def clear(model: str) -> None:
    registry, request = for_commands(Settings()), pb.DeleteModelRequest(model_name=_name(model))
    answer = registry.call_models("DeleteModel", request, _DELETE_SECONDS)
    if answer is None or not answer.success:
        raise FilesError(answer.message if answer else f"the registry at {registry.address} downloads no models")
    print(f"the registry has deleted {request.model_name}")


def _name(model: str) -> str:
    """People also paste the address of a model's page."""
    name = re.sub(r"^(hf://|(https?://)?(huggingface\.co|hf\.co)/)", "", environment.clean(model)).rstrip("/")
    return CachedModel(Path(), name).name
