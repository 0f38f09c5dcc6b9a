"""Builds the source identity of any engine, and applies the rules for settings that all engines share."""

from collections.abc import Iterable, Mapping

from modelexpress.errors import IdentityError
from modelexpress.identity.source import Framework, SourceIdentity
from modelexpress.identity.values import setting_text


def engine_identity(
    engine: Framework,
    version: str,
    *,
    checkpoint: tuple[str, str],
    sizes: tuple[int, int, int],
    dtype: object,
    quantization: str | None,
    settings: Mapping[str, object],
    gpu_arch: str = "",
) -> SourceIdentity:
    """`checkpoint` is its name and revision, `sizes` are tp, pp and ep, and `settings` are all that change bytes."""
    return SourceIdentity(
        model_name=checkpoint[0],
        revision=checkpoint[1],
        backend_framework=engine.value,
        backend_framework_version=version,
        tensor_parallel_size=sizes[0],
        pipeline_parallel_size=sizes[1],
        expert_parallel_size=sizes[2],
        dtype=str(dtype or "").removeprefix("torch."),
        quantization=quantization or "",
        gpu_arch=gpu_arch,
        extra_parameters={name: setting_text(name, value) for name, value in settings.items()},
    )


def refuse_unshareable(causes: Iterable[str]) -> None:
    """Each cause is a clause, such as "enable_eplb moves experts while serving"."""
    for cause in causes:
        raise IdentityError(f"{cause}, so these weights are not shared")
