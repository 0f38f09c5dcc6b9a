"""Drives a registry through whichever `modelexpress` is first on the path, and prints what it saw."""

import json
import sys

import modelexpress
from modelexpress import MxClient, p2p_pb2

client = MxClient(server_url=sys.argv[1])
identity = p2p_pb2.SourceIdentity(
    mx_version="0.5.0",
    model_name="deepseek-ai/DeepSeek-V3",
    backend_framework=p2p_pb2.BACKEND_FRAMEWORK_VLLM,
    tensor_parallel_size=8,
    pipeline_parallel_size=1,
    dtype="bfloat16",
)
tensors = [p2p_pb2.TensorDescriptor(name=f"t{n}" * 200, addr=2**47 + n, size=n, dtype="bf16") for n in range(10_000)]
worker = p2p_pb2.WorkerMetadata(worker_rank=3, nixl_metadata=b"\0agent", tensors=tensors)
source_id = client.publish_metadata(identity, worker, "w")
seen = {
    "package": modelexpress.__file__,
    "id": source_id,
    "ready at first": len(client.list_sources(identity, p2p_pb2.SOURCE_STATUS_READY).instances),
    "beats": [client.update_status(source_id, name, 3, p2p_pb2.SOURCE_STATUS_READY) for name in ("w", "other")],
    "ready": [ref.worker_rank for ref in client.list_sources(identity, p2p_pb2.SOURCE_STATUS_READY).instances],
    "all": len(client.list_sources().instances),
    "missing": client.get_metadata(source_id, "other").found,
}
got = client.get_metadata(source_id, "w")
seen["intact"] = (
    got.identity == identity
    and got.worker.nixl_metadata == b"\0agent"
    and list(got.worker.tensors) == list(got.worker.tensor_source.tensors) == tensors
)
client.close()

file = p2p_pb2.DESCRIPTOR
seen["schema"] = {
    **{name: {value.name: value.number for value in enum.values} for name, enum in file.enum_types_by_name.items()},
    **{
        name: {
            field.name: [
                field.number,
                field.type,
                field.has_presence,
                getattr(field.message_type or field.enum_type, "full_name", None),
                getattr(field.containing_oneof, "name", None),
            ]
            for field in message.fields
        }
        for name, message in file.message_types_by_name.items()
    },
}
print(json.dumps(seen))
