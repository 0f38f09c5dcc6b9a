"""The private names of TensorRT-LLM's that we use."""

import importlib.util

import pytest

from modelexpress.engines.patching import PrivateName
from modelexpress.engines.trtllm import private
from tests.engines.trtllm import engine
from tests.support.private_names import missing_from_the_engine, used_outside

NAMES = [name for name in vars(private).values() if isinstance(name, PrivateName)]


def test_the_stand_in_has_exactly_those_modules_and_names():
    modules = engine.modules()
    assert {name.module for name in NAMES} == modules.keys() - {"tensorrt_llm"}
    assert all(hasattr(modules[name.module], name.name) for name in NAMES)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_llm"), reason="TensorRT-LLM is not installed")
def test_the_installed_release_has_each_of_them():
    assert missing_from_the_engine(private, importlib.import_module("tensorrt_llm").__version__) == []


def test_none_is_used_outside_the_table():
    assert used_outside(private) == set()
