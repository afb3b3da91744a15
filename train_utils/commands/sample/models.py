"""Which model each set of weights is sampled on, and with which objective."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...diffusion.scheduler_configs import flow_shift_of
from ...errors import TrainingError
from ...memory.budget import MemoryBudget
from ...models import BaseModel
from ...models.locate import Repository
from ...models.side_configs import RGB
from ...models.side_models import SideModel
from ...options import TrainOptions
from ...options.groups import SDXL, ModelOptions
from ...options.specs import specs_of, with_values
from ...precision.manager import AutocastManager
from ...run.provenance import OF_THE_OBJECTIVE, declared_scheduler_of, options_of
from .options import AS_IN_TRAINING, OF_THE_BASE_MODEL, SampleOptions
from .weights import SIDE_MODELS, Source, Weights

# Beside the objective, what decides a model's images: its files, their dtypes, and how it reads a prompt.
OF_THE_IMAGES = (
    *(name for name in specs_of(ModelOptions) if name not in OF_THE_OBJECTIVE),
    *("frozen_dtype", "vae_precision"),
    *("tokenize_like_comfyui", "keep_backslashes", "merge_token_chunks", "max_token_length"),
)


def has_base(flags: SampleOptions, source: Source) -> bool:
    """Whether a base model is known, from the weights' run or from --base."""
    return bool(source.run_folder or flags.base)


def resolved(name: str) -> str:
    """One spelling for each file or folder. A name on the Hub stays as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def side_model_of(weights: Weights, base: BaseModel) -> SideModel | None:
    """The ControlNet or T2I-Adapter that the weights are, if any. One that does not fit `base` is refused."""
    kind = next((kind for kind in SIDE_MODELS if kind == weights.kind), None)
    if kind is None:
        return None
    return base.side_model(kind, Repository(str(weights.path), "RUN_OR_FILE"), str(weights.path), RGB)


@dataclass(frozen=True)
class ModelChoice:
    """What tells two models apart. Weights with equal choices share one loaded UNet."""

    whole_model: Path | None  # None for the base model.
    objective: dict[str, Any]  # Values of `OF_THE_OBJECTIVE`.
    scheduler_config: dict[str, Any] | None  # If the script that trained the weights declared one.
    options: dict[str, Any]  # Values of `OF_THE_IMAGES`, which two runs may have set differently.


@dataclass
class Models:
    """Opens the models of one run of the command. It reads their configs, and no weights."""

    flags: SampleOptions
    source: Source
    opts: TrainOptions
    precision: AutocastManager
    budget: MemoryBudget
    _opened: list[tuple[ModelChoice, BaseModel]] = field(default_factory=list, init=False)

    def choice_for(self, weights: Weights | None) -> ModelChoice:
        """The model that these weights would be sampled on alone. None asks for the base model, for comparison."""
        if weights:
            whole_model = weights.path if weights.kind == "whole model" else None
            return self._choice(whole_model, recorded_in=weights.path)

        # An adapter's objective holds for its base too, and so does a run's. A foreign whole model's does not.
        last = self.source.weights[-1]
        was_trained_on_base = last.kind != "whole model" or self.source.run_folder
        return self._choice(None, recorded_in=last.path if was_trained_on_base else None)

    def _choice(self, whole_model: Path | None, recorded_in: Path | None) -> ModelChoice:
        """Settle the objective: a flag comes first, then what the weights record, and then the model's own files."""
        recorded = options_of(recorded_in) if recorded_in else {}
        specs = specs_of(TrainOptions)
        objective = {}
        for name in OF_THE_OBJECTIVE:
            given = getattr(self.flags, name)
            objective[name] = recorded.get(name, specs[name].default) if given is None else given

        scheduler_config = None
        if recorded_in and not self.flags.prediction_type:
            scheduler_config = declared_scheduler_of(recorded_in)
        if scheduler_config and flow_shift_of(scheduler_config) and self.flags.flow_shift:
            scheduler_config["flow_shift"] = self.flags.flow_shift
        values = {name: getattr(self.opts, name) for name in OF_THE_IMAGES}
        options = {name: resolved(value) if isinstance(value, str) else value for name, value in values.items()}
        return ModelChoice(whole_model, objective, scheduler_config, options)

    def open(self, choice: ModelChoice) -> BaseModel:
        """The chosen model. An equal choice gets the same object again."""
        for earlier_choice, model in self._opened:
            if earlier_choice == choice:
                return model

        opts = with_values(self.opts, **choice.objective)
        if choice.whole_model:
            opts = replace(opts, **self._options_for_whole_model(choice.whole_model))
        model = self._base_model(opts)
        if choice.scheduler_config:
            model.objective.use_scheduler(choice.scheduler_config)
        model.add_tokens(self.source.run.get("new_tokens", ()), self.source.run.get("new_token_init", ""))
        self._opened.append((choice, model))
        return model

    def _options_for_whole_model(self, path: Path) -> dict[str, Any]:
        """The options that put a whole model, with its own VAE, in the base model's place.

        A single file takes its configs from the model that it was trained from.
        """
        options: dict[str, Any] = dict.fromkeys(OF_THE_BASE_MODEL)
        options["variant"] = self.flags.variant
        options["pretrained_vae_model_name_or_path"] = self.flags.vae
        options["pretrained_model_name_or_path"] = str(path)
        if has_base(self.flags, self.source) and not self.flags.model_config:
            options["model_config"] = str(self._base_model(self.opts).folder) if path.is_file() else SDXL
        return options

    def _base_model(self, opts: TrainOptions) -> BaseModel:
        latents = 1 if self.source.weights[0].kind in SIDE_MODELS else None
        try:
            return BaseModel(opts, self.precision, self.budget, input_latents=latents)
        except TrainingError as error:  # It names the scripts' flags, and this command's differ.
            message = str(error)
            for flag in ("base", "vae"):
                source = f"--{flag}" if getattr(self.flags, flag) else f"give --{flag} in place of the run's"
                message = message.replace(f"--{AS_IN_TRAINING[flag]}", source)
            raise TrainingError(message, exit_code=error.exit_code) from error
