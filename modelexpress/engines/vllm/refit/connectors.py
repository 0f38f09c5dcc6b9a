"""Refuses connectors that would hand back, after a refit, what the old weights have computed.

A pause asks each connector to forget what it holds. vLLM takes it for a success if the connector has no such method.
"""

import re
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase
from vllm.distributed.ec_transfer.ec_connector.factory import ECConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1

from modelexpress.engines.vllm import private
from modelexpress.errors import RefitError

# These only move the KV entries that vLLM's own cache accounts for, such as from prefill to decode.
_HAS_NO_STORE = re.compile(r"(Nixl(Pull|Push)?|Mooncake|MoRIIO|HiSparse|DecodeBench|ExampleHiddenStates)Connector")


def refuse_lasting_stores(config: Any) -> None:
    if config.kv_transfer_config:
        _check_kv_connector(config.kv_transfer_config)
    if (encoder := config.ec_transfer_config) and encoder.ec_connector:
        _require_own("reset", ECConnectorFactory.get_connector_class(encoder), ECConnectorBase)


def _check_kv_connector(config: Any) -> None:
    if config.kv_connector == "MultiConnector":
        for child in config.kv_connector_extra_config["connectors"]:
            _check_kv_connector(KVTransferConfig(**child))
    elif config.kv_connector_extra_config.get(private.SECONDARY_TIERS.name):
        raise RefitError(
            "a pause leaves the secondary tiers of KV offloading as they are, so requests would go on using what "
            "the old weights computed. Start vLLM without secondary_tiers."
        )
    elif config.kv_connector and not _HAS_NO_STORE.fullmatch(config.kv_connector):
        _require_own("reset_cache", KVConnectorFactory.get_connector_class(config), KVConnectorBase_V1)


def _require_own(method: str, connector: type, base: type) -> None:
    if not any(method in vars(kind) for kind in connector.__mro__ if kind not in base.__mro__):
        raise RefitError(
            f"{connector.__name__} has no {method}, so requests would go on using what the old weights computed. "
            "Start vLLM without it, or with a connector that has one."
        )
