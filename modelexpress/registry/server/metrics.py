"""What a registry process counts. No label takes its values from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

DEFAULT_PORT = 9401

ALL = CollectorRegistry()
CALLS = Counter("mx_registry_calls", "Calls, by gRPC status.", ["method", "code"], registry=ALL)
SECONDS = Histogram(
    "mx_registry_call_seconds", "Time to answer.", ["method"], buckets=[0.001, 0.01, 0.1, 1], registry=ALL
)
REVIEWS = Counter("mx_registry_token_reviews", "Calls to Kubernetes' TokenReview.", ["result"], registry=ALL)
RECORDS = Gauge("mx_registry_records", "Records in the store, stale ones included.", registry=ALL)
STORE_UP = Gauge("mx_registry_store_up", "Whether the store takes writes.", registry=ALL)
REPORTS = Counter("mx_registry_source_reports", "Times that a reader reported a failed source.", registry=ALL)
