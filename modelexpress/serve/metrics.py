"""What a worker process counts. Every label has a few fixed values."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from modelexpress.serve.metrics_port import join
from modelexpress.settings import Settings
from modelexpress.wire.peer_pb2 import Summary

_DEFAULT_PORT = 9402
_ALL = CollectorRegistry()

LOADS = Counter("mx_loads", "Loads, by origin and by the reason for storage.", ["origin", "reason"], registry=_ALL)
_LOADED = Counter("mx_loaded_bytes", "Bytes of finished loads.", ["origin"], registry=_ALL)
_SECONDS = Histogram(
    "mx_load_seconds",
    "Whole loads, with waiting.",
    ["origin"],
    buckets=[1, 3, 10, 30, 100, 300, 1000, 3000],
    registry=_ALL,
)
_RATE = Gauge("mx_load_bytes_per_second", "The rate of the last pull or storage read.", ["origin"], registry=_ALL)
_PULLED = Counter("mx_pulled_bytes", "Verified bytes from peers, as they arrive.", ["transport"], registry=_ALL)
PULLED = {transport: _PULLED.labels(transport) for transport in ("file", "ipc", "nixl", "tcp")}
_SERVED = Counter("mx_served_bytes", "Bytes that readers have taken and verified.", ["transport"], registry=_ALL)
SERVED = {transport: _SERVED.labels(transport) for transport in PULLED}
_LOADING = Gauge("mx_loading", "Loads under way, by what they are doing.", ["state"], registry=_ALL)
LOADING = {state: _LOADING.labels(state) for state in ("waiting", "pulling", "storage")}
FAILOVERS = Counter("mx_failovers", "Upstreams that failed during a pull.", registry=_ALL)
DIGEST_FAILURES = Counter("mx_digest_failures", "Pieces that failed their digest check.", registry=_ALL)
LEASES = Gauge("mx_leases", "Readers that hold a lease now.", registry=_ALL)
LEASES_GRANTED = Counter("mx_leases_granted", "Leases granted.", registry=_ALL)
SHARES = Gauge("mx_shares", "Shards on offer.", registry=_ALL)

HELD_BYTES = Gauge("mx_holder_bytes", "The bytes of a holder's copies, whole or not.", registry=_ALL)
HELD_LIMIT = Gauge("mx_holder_limit_bytes", "The bytes that a holder may keep.", registry=_ALL)
HELD_LACKING = Gauge("mx_holder_lacking", "Listed shards and archives that a holder does not have.", registry=_ALL)
_HELD = Counter("mx_holder_copies", "What has happened to a holder's copies.", ["event"], registry=_ALL)
HELD = {event: _HELD.labels(event) for event in ("stored", "failed", "damaged", "evicted")}

_CACHES = Counter("mx_caches", "What has happened to sets of compile caches.", ["event"], registry=_ALL)
CACHES = {event: _CACHES.labels(event) for event in ("installed", "present", "missed", "failed", "shared")}
CACHE_WAIT = Counter("mx_cache_wait_seconds", "Time spent waiting for another replica to compile.", registry=_ALL)

_REFITS = Counter("mx_refits", "Updates to a version, by result.", ["result"], registry=_ALL)
REFITS = {result: _REFITS.labels(result) for result in ("installed", "failed")}
_REFIT_SECONDS = Histogram(
    "mx_refit_seconds", "The steps of refits.", ["step"], buckets=[0.1, 0.3, 1, 3, 10, 30, 100, 300], registry=_ALL
)
REFIT_SECONDS = {step: _REFIT_SECONDS.labels(step) for step in ("publish", "pull", "install")}


def count_load(summary: Summary, reason: str) -> None:
    LOADS.labels(summary.origin, reason).inc()
    if summary.bytes_from_storage and summary.bytes_by_source:  # Other layouts had only some of the weights.
        _LOADED.labels("storage").inc(summary.bytes_from_storage)
        _LOADED.labels("peer").inc(max(summary.bytes - summary.bytes_from_storage, 0))
    else:
        _LOADED.labels(summary.origin).inc(summary.bytes)
    _SECONDS.labels(summary.origin).observe(summary.seconds)
    _RATE.labels(summary.origin).set(summary.bytes / summary.transfer_seconds if summary.transfer_seconds else 0)


def expose(settings: Settings) -> None:
    if port := settings.port_for_metrics(_DEFAULT_PORT):
        join(_ALL, settings.worker_host, port)
