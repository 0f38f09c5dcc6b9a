"""Checks an engine's table of private names against the engine, and against our own code."""

import ast
import importlib.util
import re
from pathlib import Path

from modelexpress.engines.patching import PrivateName

# These are torch's, and not an engine's.
OF_TORCH = {"_artifacts", "_buffers", "_cdata", "_modules", "_non_persistent_buffers_set", "_parameters", "_schema"}


def missing_from_the_engine(table, version):
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    values = [each for value in vars(table).values() for each in (value if type(value) is tuple else [value])]
    names = [name for name in values if isinstance(name, PrivateName)]
    return [
        name
        for name in names
        if name.since <= release <= name.until and not re.search(rf"\b{name.name}\b", _source_of(name.module))
    ]


def _source_of(module):
    """Without importing its packages, some of which need a GPU."""
    top, *rest = module.split(".")
    path = Path(importlib.util.find_spec(top).origin).parent.joinpath(*rest)
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()


def used_outside(table):
    """As an attribute, in an import, or as a string such as `getattr` takes."""
    found = set()
    for path in set(Path(table.__file__).parent.rglob("*.py")) - {Path(table.__file__)}:
        nodes = set(ast.walk(ast.parse(path.read_text())))
        nodes -= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        used = {name for node in nodes for name in _names_in(node) if re.fullmatch(r"_[a-zA-Z]\w*", name)}
        found |= used - {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    return {name for name in found - OF_TORCH if not name.startswith("_modelexpress")}


def _names_in(node):
    match node:
        case ast.Attribute() if ast.unparse(node.value) != "self":
            return [node.attr]
        case ast.alias(name=name) | ast.ImportFrom(module=name) | ast.Constant(value=str(name)):
            return [] if name.startswith("torch.") else re.split(r"[.|]", name)
    return []
