"""TensorRT-LLM's `checkpoint_format="MX"` imports its loader from here.

It may use TensorRT-LLM, and is the only code that does.
"""

from modelexpress.engines.trtllm.loader import MxModelLoader

__all__ = ["MxModelLoader"]
