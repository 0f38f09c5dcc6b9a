"""The MX_* settings: reads them as people and Kubernetes write them, and refuses what is invalid or ambiguous.

It may use only the errors, the limits and the text helpers.
"""

from modelexpress.settings.address import DEFAULT_REGISTRY_PORT, Address
from modelexpress.settings.fields import Settings, StorageSettings

__all__ = ["DEFAULT_REGISTRY_PORT", "Address", "Settings", "StorageSettings"]
