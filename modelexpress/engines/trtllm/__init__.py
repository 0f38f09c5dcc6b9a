"""TensorRT-LLM's `checkpoint_format="MX"` imports its loader from here."""

from modelexpress.engines.trtllm.loader import MxModelLoader

__all__ = ["MxModelLoader"]
