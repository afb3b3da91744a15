"""What the SDXL training scripts share. The names exported here also work alone in any diffusers script."""

from .errors import TrainingError
from .precision.attention import unify_attention_dtypes
from .precision.manager import AutocastManager, refuse_bf16_on_mps
from .run.validation_images import log_validation

__all__ = ["AutocastManager", "TrainingError", "log_validation", "refuse_bf16_on_mps", "unify_attention_dtypes"]
