"""Between SourceIdentity and its message."""

from dataclasses import fields

from modelexpress import p2p_pb2
from modelexpress.identity.source import SourceIdentity


def to_wire(identity: SourceIdentity | p2p_pb2.SourceIdentity) -> p2p_pb2.SourceIdentity:
    return p2p_pb2.SourceIdentity(**identity.to_dict()) if isinstance(identity, SourceIdentity) else identity


def from_wire(message: p2p_pb2.SourceIdentity) -> SourceIdentity:
    values = {spec.name: getattr(message, spec.name) for spec in fields(SourceIdentity)}
    return SourceIdentity(**{**values, "extra_parameters": dict(message.extra_parameters)})
