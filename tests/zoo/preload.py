"""What every process of the zoo imports, so that the fork server does it once."""

import gc

import vllm.model_executor.models.transformers  # noqa: F401

import modelexpress.cli.app
import modelexpress.cli.serve
import modelexpress.engines.vllm.loader  # noqa: F401
import tests.engines.vllm.preload
import tests.zoo.cases  # noqa: F401

gc.freeze()
