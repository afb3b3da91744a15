"""What the SDXL training scripts share. The names exported here also work alone in any diffusers script."""

from . import compat
from .errors import TrainingError
from .evaluation.validation_images import log_validation
from .precision.attention import unify_attention_dtypes
from .precision.manager import AutocastManager, refuse_bf16_on_mps

__all__ = ["AutocastManager", "TrainingError", "log_validation", "refuse_bf16_on_mps", "unify_attention_dtypes"]

compat.install()
