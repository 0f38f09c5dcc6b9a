"""What our workers add to a record's topology labels, which any registry passes on."""

from collections.abc import Mapping

from modelexpress.swarm import members

CALL_ID = "modelexpress.call"  # Of the worker's open Attend call.
ENDPOINT = "modelexpress.endpoint"
HOLDER = members.HOLDER
LAYOUT = "modelexpress.layout"
MANIFEST = "modelexpress.manifest"
SINCE = "modelexpress.since"  # When it was offered, in seconds since 1970.
STORE = "modelexpress.store"  # Where a trainer uploads its versions.
VERSION = "modelexpress.version"

# For an archive of files.
SLOTS = "modelexpress.slots"  # Whom it suits: places in a replica, or revisions.
DATED = "modelexpress.dated"  # When its branch was last seen to move, in seconds since 1970.
FILES = "modelexpress.files"  # How many it has.

# For a worker that shares by part.
EXPERTS = "modelexpress.experts"  # JSON: the experts that it was loaded with, and how many a layer has.
FAMILY = "modelexpress.family"
MOVES = "modelexpress.moves"  # Set if its experts can move.
REPLICA = "modelexpress.replica"

# How the worker got its weights.
ORIGIN = "modelexpress.origin"
REASON = "modelexpress.reason"
SECONDS = "modelexpress.seconds"
SOURCES = "modelexpress.sources"  # JSON: the bytes from each of the sources that gave the most.


def number(notes: Mapping[str, str], label: str) -> float:
    """Zero if the label is missing, or is no number."""
    text = notes.get(label, "")
    return float(text) if text.replace(".", "", 1).isdecimal() and len(text) < 16 else 0
