"""Every private name of TensorRT-LLM's that we use, and why. `reloads.py` lists the public methods that we wrap."""

from modelexpress.engines.patching import PrivateName

# The engine hands us its MX loader, whose `load_weights` would call us again. This is the class that it extends.
STORAGE_LOADER = PrivateName("tensorrt_llm._torch.models.checkpoints.hf.checkpoint_loader", "HfCheckpointLoader")
# The ranks vote through the engine's communicator, which is MPI or torch.distributed, and which it does not hand us.
COMMUNICATOR = PrivateName("tensorrt_llm._torch.distributed.communicator", "Distributed")
