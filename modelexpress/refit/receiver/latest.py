"""Which version a new replica of a run starts at."""

import dataclasses

from modelexpress import p2p_pb2
from modelexpress.errors import RefitError
from modelexpress.identity.difference import difference_text
from modelexpress.identity.source import SourceIdentity
from modelexpress.refit import names
from modelexpress.refit.names import Publication
from modelexpress.refit.run.stored import run_for
from modelexpress.registry.client.catalog import identity_of, listed
from modelexpress.serve.worker import Worker


def resolve(setting: str, identity: SourceIdentity, worker: Worker) -> Publication:
    """The newest version that the run's replicas serve, if one that is like us has it, else the trainer's.
    `setting` is MX_RUN, which may name a version."""
    run, pinned, version = setting.partition("@")
    run, version = names.checked("MX_RUN", run), names.checked("the version in MX_RUN", version) if pinned else ""
    served: dict[Publication, str] = {}  # How its replicas differ from us. Empty if one does not.
    groups = listed(worker.registry, model_name_filter=identity.model_name, status_filter=p2p_pb2.SOURCE_STATUS_READY)
    for refs in groups.values():
        publication = Publication.of(theirs.revision) if (theirs := identity_of(worker.registry, refs[0])) else None
        if theirs and publication and publication.run == run and version in ("", publication.version):
            ours = dataclasses.replace(identity, revision=publication.revision)
            difference = "" if ours.mx_source_id == theirs.mx_source_id else difference_text(ours, theirs)
            served[publication] = min(served.get(publication, difference), difference, key=len)
    newest = max(served, key=lambda publication: publication.published_ms, default=None)
    if newest and not served[newest]:
        return newest
    try:
        return run_for(run, worker).find(version or None).publication
    except RefitError as error:
        peers = f"no replica serves {setting}"
        if newest:
            peers = f"{newest} is served only by replicas with other settings ({served[newest]})"
        raise RefitError(
            f"{peers}, and {error}. "
            "Start this replica when the run has a version, or unset MX_RUN to serve the checkpoint."
        ) from None
