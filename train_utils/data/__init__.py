"""From a user's pictures and captions to batches on the device."""

from .batch import Batch
from .examples import Companion
from .training_data import TrainingData

__all__ = ["Batch", "Companion", "TrainingData"]
