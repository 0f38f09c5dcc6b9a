"""Checks an engine's table of private names against the engine, and against our own code."""

import ast
import importlib.util
import re
from pathlib import Path

from modelexpress.engines.patching import PrivateName

# These are torch's, and not an engine's.
OF_TORCH = {"_artifacts", "_buffers", "_cdata", "_non_persistent_buffers_set", "_parameters", "_schema"}


def missing_from_the_engine(table, version):
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    names = [name for name in vars(table).values() if isinstance(name, PrivateName)]
    return [
        name
        for name in names
        if name.since <= release <= name.until
        and not re.search(rf"\b{name.name}\b", Path(importlib.util.find_spec(name.module).origin).read_text())
    ]


def used_outside(table):
    found = set()
    for path in Path(table.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_own = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
            name = node.attr if isinstance(node, ast.Attribute) else node.name if isinstance(node, ast.alias) else ""
            if re.match(r"_[a-zA-Z]", name) and not is_own:
                found.add(name)
    return found - OF_TORCH
