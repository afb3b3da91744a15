"""Turning checked examples into an endless stream of batches on the device."""

from ..dataset.examples import PairedImage
from .batch import Batch
from .control_images import CONTROL_MAKERS
from .prompt_data import PromptData
from .training_data import TrainingData
from .validation_inputs import ValidationInput

__all__ = ["CONTROL_MAKERS", "Batch", "PairedImage", "PromptData", "TrainingData", "ValidationInput"]
