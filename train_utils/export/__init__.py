"""The final weights in the layouts that other programs load, and the model card."""

from .adapters import LoraExport
from .models import ModelExport, PipelineExport
from .snapshots import Snapshots

__all__ = ["LoraExport", "ModelExport", "PipelineExport", "Snapshots"]
