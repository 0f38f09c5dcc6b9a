"""Where settings come from: a pasted command, or a YAML file."""

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import yaml

from modelexpress.errors import SettingsError
from modelexpress.planning.options import Options, Vocabulary

_ENGINE = re.compile(r"(^|vllm |sglang )serve$|(vllm|sglang\w*)\.[\w.]*server$|(^| )\S*/vllm-openai\S*$")
_SEPARATORS = ("&&", "||", "|", "&", ";")


def words_of(arguments: Sequence[str]) -> list[str]:
    """Splits what is still a piece of a command line. Left whole, its flags would be ignored in silence."""
    given = [arguments] if isinstance(arguments, str) else list(map(str, arguments))
    words = []
    for before, word in zip(["", *given], given, strict=False):
        is_command = before in ("-c", "-lc") or (len(given) == 1 and not word.startswith("/"))
        if is_command or re.match(r"COMMAND=|\s*--?[A-Za-z][\w-]*\s", word):
            inner = _split(word.removeprefix("COMMAND="))
            words += inner if len(inner) < 2 else words_of(inner)
        elif word.strip():
            words.append(word.strip())
    return words


def _split(command: str) -> list[str]:
    try:
        # shlex would also take a # inside a word for a comment.
        bare = re.sub(r"""('[^']*'|"[^"]*")|\\\r?\n|(?<!\S)#.*""", lambda found: found[1] or " ", command)
        return shlex.split(bare)
    except ValueError as error:
        raise SettingsError(f"cannot split the command into words: {str(error).lower()}. Check its quotes.") from None


def read_yaml(path: Path, label: str, load: Callable[[IO[bytes]], object] = yaml.safe_load) -> dict[str, object]:
    """`label` says which option named the file."""
    try:
        with path.expanduser().open("rb") as file:  # As bytes, so that the parser sees a byte order mark.
            document = load(file)
    except OSError as error:
        raise SettingsError(f"cannot read {path}, named by {label}: {error.strerror or error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict):
        raise SettingsError(f"{path} must hold `name: value` lines, with a space after each colon")
    return document


def serve_options(vocabulary: Vocabulary, words: Sequence[str], model_option: str) -> Options:
    """An engine's own command line. Its flags win over its `--config` file."""
    # What comes before the engine's name belongs to docker, srun or the like.
    starts = [n + 1 for n, word in enumerate(words) if _ENGINE.search(" ".join(words[: n + 1][-2:]))]
    words = words[starts[0] :] if starts else words
    # What comes after the end of its command belongs to the next.
    ends = [n + (word not in _SEPARATORS) for n, word in enumerate(words) if word in _SEPARATORS or word.endswith(";")]
    words = [word.removesuffix(";") for word in words[: ends[0] if ends else None]]
    flags, options = Options(vocabulary), Options(vocabulary)
    flags.read_flags(words)
    if "config" in flags:
        path = Path(flags.text("config"))
        options.read_mapping(read_yaml(path, "--config"), f"{{}} in {path}")
    loose = [word for word in options.read_flags(words) if not re.match(r"\w+=", word)]
    # A word further on may be the second value of some flag, so it counts only if nothing else names a model.
    if loose and (model_option not in options or (loose[0] == words[0] and model_option not in flags)):
        options.set(model_option, loose[0])
    return options
