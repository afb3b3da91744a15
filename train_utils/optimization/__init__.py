"""From losses to new weights, with the optimizer, scheduler and EMA that the script has built."""

from .ema import EMA
from .lr_schedulers import make_lr_scheduler
from .optimizers import make_optimizer, parameter_groups
from .preparation import prepare
from .updater import Updater

__all__ = ["EMA", "Updater", "make_lr_scheduler", "make_optimizer", "parameter_groups", "prepare"]
