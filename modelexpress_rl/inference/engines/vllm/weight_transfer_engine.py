from modelexpress.engines.vllm.refit.transfer import (
    ModelExpressWeightTransferEngine,
    ModelExpressWeightTransferInitInfo,
    ModelExpressWeightTransferUpdateInfo,
)

__all__ = [
    "ModelExpressWeightTransferEngine",
    "ModelExpressWeightTransferInitInfo",
    "ModelExpressWeightTransferUpdateInfo",
]
