"""When a checkpoint is saved and what goes into it, and resuming from one."""

from .manager import Checkpoints

__all__ = ["Checkpoints"]
