"""SGLang imports one name from vLLM on such a CPU, and never calls it."""
