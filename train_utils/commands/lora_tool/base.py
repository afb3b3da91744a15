"""The base model of a command, of which most need only the layers' names and shapes."""

import argparse
import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from ...adapters.layer import Place
from ...adapters.names import Modules
from ...adapters.reading import AdapterReader, OtherShape
from ...console import say
from ...errors import TrainingError
from ...files import check_path
from ...memory.budget import MemoryBudget
from ...models.peft_adapters import modules_of
from ...models.pretrained import BaseModel
from ...options import TrainOptions
from ...options.groups import ModelOptions
from ...options.specs import specs_of
from ...pocket.architecture import sdxl_skeletons
from ...precision.manager import AutocastManager
from ...run.output_folder import run_folder_of
from ...run.provenance import OF_THE_OBJECTIVE, declared_scheduler_of, options_of


def open_model(options: dict[str, Any], flag: str) -> BaseModel:
    """Read a model's configs, and no weights. `flag` is what this command calls the model."""
    opts = TrainOptions(**options)
    with redirect_stdout(io.StringIO()):  # It announces dtypes for running the model, which no command here does.
        precision = AutocastManager("no", "cpu")
    try:
        return BaseModel(opts, precision, MemoryBudget(opts, precision))
    except TrainingError as error:
        raise TrainingError(str(error).replace("--pretrained_model_name_or_path", flag)) from error


def place_of(component: str, key: str) -> Place:
    """The place of the module that a key of a `state_dict` belongs to."""
    return Place(component, key.removeprefix("text_model.").rpartition(".")[0])


class Base:
    """The model that `--base` names, or else the one of the run in whose folder `trained` lies, or else SDXL 1.0."""

    def __init__(self, args: argparse.Namespace, trained: str | Path) -> None:
        self.args = args
        self.trained = check_path("the input", str(trained))
        self.is_known = bool(args.base or (self.trained.exists() and run_folder_of(self.trained)))
        self._weights = cache(self._open_weights)

    @cached_property
    def recorded(self) -> dict[str, Any]:
        """The options that `trained` was trained with, as far as its run or header tells."""
        return options_of(self.trained) if self.trained.exists() else {}

    def with_objective(self, objective: Mapping[str, Any]) -> BaseModel:
        """The model with these options of `OF_THE_OBJECTIVE`, and otherwise as its own files state it."""
        args = self.args
        inherited = set() if args.base else {*specs_of(ModelOptions), "cache_dir"} - set(OF_THE_OBJECTIVE)
        options = {name: value for name, value in self.recorded.items() if name in inherited}
        flags = {"pretrained_model_name_or_path": args.base, "model_config": args.model_config, "variant": args.variant}
        options |= {name: value for name, value in flags.items() if value}
        return open_model(options | dict(objective), "--base" if args.base else "no --base is given, and the model")

    @cached_property
    def model(self) -> BaseModel:
        """The model with the objective that `trained` records."""
        model = self.with_objective({name: self.recorded[name] for name in OF_THE_OBJECTIVE if name in self.recorded})
        if declared := declared_scheduler_of(self.trained):
            model.objective.use_scheduler(declared)
        return model

    @cached_property
    def modules(self) -> Modules:
        """For an unknown model they are SDXL's, which need no download. An adapter of another shape will not fit."""
        if self.is_known:
            try:
                return modules_of(self.model)
            except TrainingError as error:
                if self.args.base:
                    raise
                say(f"The run's base model is not at hand, so the adapter is checked against SDXL's layers ({error}).")
        return Modules(sdxl_skeletons())

    def open_adapter(self, location: str | Path, *, skip_unknown: bool = False) -> AdapterReader:
        try:
            return AdapterReader(check_path("the adapter", str(location)), self.modules, skip_unknown=skip_unknown)
        except OtherShape as error:
            if self.args.base:
                raise
            raise OtherShape(f"{error}. If it is for an SDXL of other dimensions, name that with --base") from error

    def _open_weights(self, component: str) -> Mapping[str, Tensor]:
        return self.model.weights(component)

    def weight_for_dora(self, place: Place) -> Tensor:
        """A DoRA's change depends on the weight that it was trained on, so this never falls back on SDXL 1.0."""
        if not self.is_known:
            raise TrainingError("this DoRA needs the weights of the model that it was trained on; name it with --base")
        weights = self._weights(place.component)
        key = f"{place.module}.weight"
        return weights[key if key in weights else f"text_model.{key}"].float()
