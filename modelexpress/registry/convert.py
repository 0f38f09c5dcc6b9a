"""Between SourceIdentity and its message."""

from modelexpress import p2p_pb2
from modelexpress.identity.source import FIELD_TYPES, SourceIdentity


def to_wire(identity: SourceIdentity | p2p_pb2.SourceIdentity) -> p2p_pb2.SourceIdentity:
    return p2p_pb2.SourceIdentity(**identity.to_dict()) if isinstance(identity, SourceIdentity) else identity


def from_wire(message: p2p_pb2.SourceIdentity) -> SourceIdentity:
    values = {name: getattr(message, name) for name in FIELD_TYPES}
    return SourceIdentity(**{**values, "extra_parameters": dict(message.extra_parameters)})
