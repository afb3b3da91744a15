"""Turning checked examples into an endless stream of batches on the device."""

from ..dataset.examples import PairedImage
from ..loading.batch import Batch
from ..sampling.prompts import ValidationInput
from .control_images import CONTROL_MAKERS
from .prompt_data import PromptData
from .training_data import TrainingData

__all__ = ["CONTROL_MAKERS", "Batch", "PairedImage", "PromptData", "TrainingData", "ValidationInput"]
