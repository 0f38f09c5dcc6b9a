"""The private names of vLLM's that we use."""

import pytest
import vllm

from modelexpress.engines.vllm import private
from tests.support.private_names import missing_from_the_engine, used_outside

pytestmark = pytest.mark.vllm


def test_the_installed_release_has_each_of_them():
    assert missing_from_the_engine(private, vllm.__version__) == []


def test_none_is_used_outside_the_table():
    assert used_outside(private) == set()
