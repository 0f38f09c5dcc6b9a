"""vLLM's real connector classes, chosen as its flags choose them."""

from types import SimpleNamespace

import pytest
from vllm.config import ECTransferConfig, KVTransferConfig

import modelexpress as mx
from modelexpress.engines.vllm.refit.connectors import refuse_lasting_stores


def with_kv(name, *children, **extra):
    extra |= {"connectors": [{"kv_connector": child, "kv_role": "kv_both"} for child in children]}
    config = KVTransferConfig(kv_connector=name, kv_role="kv_both", kv_connector_extra_config=extra)
    return SimpleNamespace(kv_transfer_config=config, ec_transfer_config=None)


def test_only_a_store_that_a_pause_cannot_empty_is_refused():
    refuse_lasting_stores(with_kv("MultiConnector", "NixlConnector", "OffloadingConnector"))
    encoder = ECTransferConfig(ec_connector="ECExampleConnector", ec_role="ec_consumer")
    for config, cause in [
        (with_kv("OffloadingConnector", secondary_tiers=[{"type": "fs"}]), "without secondary_tiers"),
        (with_kv("LMCacheConnectorV1"), "LMCacheConnectorV1 has no reset_cache"),
        (with_kv("MultiConnector", "NixlConnector", "ExampleConnector"), "ExampleConnector has no reset_cache"),
        (SimpleNamespace(kv_transfer_config=None, ec_transfer_config=encoder), "ECExampleConnector has no reset"),
    ]:
        with pytest.raises(mx.RefitError, match=cause):
            refuse_lasting_stores(config)
