"""Every kind of cache, as data. Patterns match a whole path, relative to the cache's root."""

import getpass
import os
import re
import string
import tempfile
from dataclasses import dataclass
from pathlib import Path

from modelexpress.identity.source import Framework

STAGING_PREFIX = ".modelexpress-"
_NOTHING = "(?!)"
# Locks, logs and what is still being written, by the name of a file or of any folder above it.
_UNFINISHED = re.compile(r"\.?(locks?|tmp|staging)|\.?tmp[._].*|.*\.(lock|tmp|partial|log)|\.(modelexpress|staging)-.*")
_TRITON_GROUPS = r"(.*/)?__grp__[^/]*"
_TRITON_FINISHED = rf"{_TRITON_GROUPS}|.*\.(so|autotune\.json)"  # A kernel, a launcher or a tuning result.
_INNER_TRITON = r".*/triton(_cache|/\d+)/[^/]+"


@dataclass(frozen=True)
class Kind:
    name: str
    roots: tuple[str, ...]  # The first whose variables are all set. $ENGINE is the engine's own cache folder.
    entries: str = _NOTHING  # Folders that are of use only whole. Any other file is an entry of its own.
    finished: str = ""  # Such a folder is shared only once it has a file of this name.
    skipped: str = _NOTHING
    rewritten: str = _NOTHING  # Text files that hold absolute paths.
    is_movable: bool = True
    only_used: bool = False  # Whether its folders are for one model each, of which an engine may say which it uses.
    follows_engine: bool = False  # Whether it is keyed on the engine's settings, and not on each kernel's source.
    engine: Framework | None = None  # Set where engines lay out one folder differently.

    def root(self, engine_root: Path) -> Path | None:
        known = {"ENGINE": str(engine_root), "TMP": tempfile.gettempdir(), "USER": _user()}
        values = {**{name: value for name, value in os.environ.items() if value}, **known}
        for template in self.roots:
            if all(name in values for name in re.findall(r"\$(\w+)", template)):
                return Path(os.path.abspath(os.path.expanduser(string.Template(template).substitute(values))))
        return None

    def skips(self, path: str) -> bool:
        return bool(any(map(_UNFINISHED.fullmatch, path.split("/"))) or re.fullmatch(self.skipped, path))

    def is_entry(self, folder: str) -> bool:
        return bool(re.fullmatch(self.entries, folder))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name. This is what Inductor then calls it.
        return f"uid_{os.getuid()}"


_FLASHINFER = ("$FLASHINFER_WORKSPACE_BASE/.cache/flashinfer", "~/.cache/flashinfer")

KINDS = [
    Kind(
        "torch.compile",
        ("$ENGINE/torch_compile_cache",),
        entries=rf".*/rank_\d+_\d+|{_INNER_TRITON}",
        finished=rf".*/(model|vllm_compile_cache\.py)|{_TRITON_FINISHED}",
        rewritten=rf"{_TRITON_GROUPS}|.*/vllm_compile_cache\.py",
        only_used=True,
        follows_engine=True,
        engine=Framework.VLLM,
    ),
    Kind(
        "sglang-compile",  # Every rank and model uses rank_0_0, which holds Inductor's and Triton's own folders.
        ("$ENGINE/torch_compile_cache",),
        entries=_INNER_TRITON,
        finished=_TRITON_FINISHED,
        rewritten=_TRITON_GROUPS,
        follows_engine=True,
        engine=Framework.SGLANG,
    ),
    Kind(
        "flashinfer-autotune",
        ("$VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", "$ENGINE/flashinfer_autotune_cache"),
        follows_engine=True,
    ),
    Kind("sglang-autotune", ("$ENGINE/flashinfer/autotune",), follows_engine=True),
    Kind(
        "inductor",
        ("$TORCHINDUCTOR_CACHE_DIR", "$TMP/torchinductor_$USER"),
        entries=r"triton/\d+/[^/]+",
        finished=_TRITON_FINISHED,
        skipped="precompiled_headers",  # They are large, and serve only to compile.
        rewritten=_TRITON_GROUPS,
    ),
    Kind(
        "triton",
        ("$TRITON_CACHE_DIR", "$TRITON_HOME/.triton/cache", "~/.triton/cache"),
        entries=r"[^/]+",
        finished=_TRITON_FINISHED,
        rewritten=_TRITON_GROUPS,
    ),
    Kind(
        "deep_gemm",
        ("$SGLANG_DG_CACHE_DIR", "$DG_JIT_CACHE_DIR", "$ENGINE/deep_gemm"),
        entries=r"cache/[^/]+",
        finished=r".*\.cubin",
    ),
    Kind(
        "flashinfer",
        _FLASHINFER,
        entries=r".*/cached_ops/[^/]+",
        finished=r".*\.so",
        skipped="cubins|autotune|.*_cute_dsl",
        is_movable=False,  # Ninja rebuilds when a command differs, and the commands hold absolute paths.
    ),
    Kind(
        "flashinfer-cute",
        _FLASHINFER,
        entries=r".*_cute_dsl",
        finished=r".*/meta\.json",
        skipped=r"cubins|autotune|.*/generated|.*/cached_ops/[^/]+(?<!_cute_dsl)",
    ),
    Kind("flashinfer-tactics", ("$FLASHINFER_AUTOTUNE_CACHE_DIR", *(f"{root}/autotune" for root in _FLASHINFER))),
    Kind("flashinfer-cubins", ("$FLASHINFER_CUBIN_DIR", *(f"{root}/cubins" for root in _FLASHINFER))),
    Kind("tilelang", ("$TILELANG_CACHE_DIR", "~/.tilelang/cache"), entries=r"(.*/)?[0-9a-f]{64}"),
    Kind("cute", ("$CUTE_DSL_CACHE_DIR", "$TMP/$USER/cutlass_python_cache")),
    Kind("cute-attention", ("$FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "$TMP/$USER/flash_attention_cute_dsl_cache")),
    Kind("sglang-jit", ("$SGLANG_JIT_CACHE_DIR", "~/.cache/sglang/jit"), entries=r".*/deps-[^/]+", finished=r".*\.so"),
    Kind("sglang-cute", ("$SGLANG_CUTE_AOT_CACHE_DIR", "$ENGINE/cute_aot")),
]


def kind_named(name: str) -> Kind:
    return next(kind for kind in KINDS if kind.name == name)
