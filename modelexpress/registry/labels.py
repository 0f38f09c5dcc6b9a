"""What our workers add to a record's topology labels, which any registry passes on."""

MANIFEST = "modelexpress.manifest"
ORIGIN = "modelexpress.origin"
REASON = "modelexpress.reason"
SLOTS = "modelexpress.slots"
