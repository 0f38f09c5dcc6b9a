"""The failures that we expect. A load falls back to storage on these; anything else is a bug."""


class ModelExpressError(Exception):
    """Base class. The message names the cause and, where there is one, the remedy."""

    kind = "error"  # The `reason` label of a load that this sends to storage. There are only a few.

    def __init__(self, *args: object, kind: str = "") -> None:
        super().__init__(*args)
        self.kind = kind or self.kind


class SettingsError(ModelExpressError, ValueError):
    """A setting or an argument has a value that we cannot use."""

    kind = "settings"


class IdentityError(ModelExpressError, ValueError):
    """We cannot establish which weights these are."""

    kind = "identity"


class WeightsError(ModelExpressError):
    """This process holds weights that cannot be described, sent or filled."""

    kind = "weights"


class RegistryError(ModelExpressError, RuntimeError):
    """The registry did not answer, or refused the request."""

    kind = "registry"


class OutageError(RegistryError):
    """The registry did not answer. It may be back soon."""


class TokenError(RegistryError):
    """The registry demands a token that the caller does not have."""


class StoreError(RegistryError):
    """The registry's store did not answer."""


class ReviewError(RegistryError):
    """The registry cannot tell for now whether a ServiceAccount token is good."""


class LimitError(ModelExpressError):
    """Something is larger than modelexpress.limits allows."""


class TransportError(ModelExpressError):
    """This process cannot use a transport."""

    kind = "transport"


class SourceError(ModelExpressError):
    """One source failed or does not match. Another may do."""


class ConnectionLostError(SourceError):
    """The connection to a source broke. A new one may hold."""


class UnprovenError(ConnectionLostError):
    """While the registry is silent, we cannot tell whether to trust a source. That is no fault of the source."""


class BusyError(SourceError):
    """A source has all the readers that it takes, and they are reading."""


class LoadError(ModelExpressError):
    """The weights could not be loaded from peers."""


class CacheError(ModelExpressError):
    """Compile caches cannot be shared or installed. The engine compiles as usual."""


class FilesError(ModelExpressError):
    """A model's small files or an adapter cannot be shared or installed, or a download has failed."""


class DiskError(ModelExpressError):
    """A holder cannot read or write its folder."""


class RefitError(ModelExpressError):
    """A version could not be published, pulled or installed."""

    kind = "refit"


class NoSourceError(LoadError):
    """No usable source is left, though a new one may yet appear."""

    kind = "source_failed"
