from modelexpress.engines.vllm.transfer import (
    ModelExpressWeightTransferEngine,
    ModelExpressWeightTransferInitInfo,
    ModelExpressWeightTransferUpdateInfo,
)

__all__ = [
    "ModelExpressWeightTransferEngine",
    "ModelExpressWeightTransferInitInfo",
    "ModelExpressWeightTransferUpdateInfo",
]
