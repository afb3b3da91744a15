"""Turning checked examples into an endless stream of batches on the device."""

from ..dataset.examples import PairedImage
from .batch import Batch
from .training_data import TrainingData
from .validation_inputs import ValidationInput

__all__ = ["Batch", "PairedImage", "TrainingData", "ValidationInput"]
