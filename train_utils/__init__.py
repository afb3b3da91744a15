"""What the SDXL training scripts share. The names exported here also work alone in any diffusers script."""

from typing import TYPE_CHECKING, Any

from .errors import TrainingError
from .precision.attention import unify_attention_dtypes
from .precision.manager import AutocastManager, refuse_bf16_on_mps

if TYPE_CHECKING:
    from .evaluation.validation_images import log_validation

__all__ = ["AutocastManager", "TrainingError", "log_validation", "refuse_bf16_on_mps", "unify_attention_dtypes"]


def __getattr__(name: str) -> Any:
    if name != "log_validation":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .evaluation.validation_images import log_validation  # Only now, since it brings in diffusers and peft.

    return log_validation
