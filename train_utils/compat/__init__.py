"""The import paths that earlier releases' scripts use. Nothing else in the package depends on this."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OLD_MODULES = {  # Each with its names, which `released.py` defines.
    "train_utils.data": ("Batch", "Companion", "TrainingData"),
    "train_utils.models.adapters": ("Adapters", "TEXT_TARGETS", "UNET_TARGETS"),
    "train_utils.models.base": ("BaseModel",),
    "train_utils.run.checkpoints": ("Checkpoints",),
    "train_utils.run.class_pictures": ("add_class_pictures",),
    "train_utils.run.export": ("save_lora", "save_pipeline", "save_side_model"),
    "train_utils.run.session": ("Run",),
    "train_utils.run.updater": ("Updater",),
    "train_utils.run.validation": ("Validation",),
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in OLD_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        released = importlib.import_module(".released", __name__)
        vars(module).update({name: getattr(released, name) for name in OLD_MODULES[module.__name__]})


def install() -> None:
    # First, or a `data/__pycache__` that an update has left behind would be imported as an empty package.
    sys.meta_path.insert(0, _OldPaths())
