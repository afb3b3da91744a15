"""A run's start and end: device and precision, the output folder, the step counter, signals and metrics."""

from .lifecycle import Run, Saved
from .metrics import StepResult

__all__ = ["Run", "Saved", "StepResult"]
