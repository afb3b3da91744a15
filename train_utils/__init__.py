"""What the SDXL training scripts share. The names exported here also work alone in any diffusers script."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import TrainingError

if TYPE_CHECKING:
    from .evaluation.validation_images import log_validation
    from .precision.attention import unify_attention_dtypes
    from .precision.manager import AutocastManager, refuse_bf16_on_mps

__all__ = ["AutocastManager", "TrainingError", "log_validation", "refuse_bf16_on_mps", "unify_attention_dtypes"]

# Each is imported when it is first asked for, since torch, diffusers and peft take seconds.
_MODULE_OF = {
    "AutocastManager": "precision.manager",
    "log_validation": "evaluation.validation_images",
    "refuse_bf16_on_mps": "precision.manager",
    "unify_attention_dtypes": "precision.attention",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULE_OF[name]}", __name__), name)
