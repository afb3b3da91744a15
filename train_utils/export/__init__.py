"""The final weights in the layouts that other programs load, and the model card."""

from .adapters import LoraExport
from .models import ModelExport, PipelineExport

__all__ = ["LoraExport", "ModelExport", "PipelineExport"]
