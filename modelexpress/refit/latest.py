"""Which version a new replica of a run starts at."""

import dataclasses

from modelexpress import p2p_pb2
from modelexpress.errors import RefitError
from modelexpress.identity.source import SourceIdentity
from modelexpress.peer.node import Node
from modelexpress.refit import names
from modelexpress.refit.names import Stamp
from modelexpress.refit.run import Run
from modelexpress.registry.catalog import identity_of, listed


def resolve(setting: str, identity: SourceIdentity, node: Node) -> Stamp:
    """The newest version that the run's replicas serve, if one that is like us has it, else the trainer's.
    `setting` is MX_RUN, which may name a version."""
    run, pinned, version = setting.partition("@")
    run, version = names.checked("MX_RUN", run), names.checked("the version in MX_RUN", version) if pinned else ""
    served: dict[Stamp, bool] = {}  # Whether a replica with our identity has it.
    groups = listed(node.registry, model_name_filter=identity.model_name, status_filter=p2p_pb2.SOURCE_STATUS_READY)
    for source_id, refs in groups.items():
        stamp = Stamp.of(theirs.revision) if (theirs := identity_of(node.registry, refs[0])) else None
        if stamp and stamp.run == run and version in ("", stamp.version):
            is_ours = dataclasses.replace(identity, revision=stamp.revision).mx_source_id == source_id
            served[stamp] = served.get(stamp, False) or is_ours
    newest = max(served, key=lambda stamp: stamp.published_ms, default=None)
    if newest and served[newest]:
        return newest
    try:
        return Run(run, node).find(version or None).stamp
    except RefitError as error:
        peers = f"{newest} is served only by replicas with other settings" if newest else f"no replica serves {setting}"
        raise RefitError(
            f"{peers}, and {error}. "
            "Start this replica when the run has a version, or unset MX_RUN to serve the checkpoint."
        ) from None
