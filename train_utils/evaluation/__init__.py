"""Looking at a model: sampling, validation, scores, the held-out loss and the report."""

from .class_images import add_class_images
from .validation import Validation

__all__ = ["Validation", "add_class_images"]
