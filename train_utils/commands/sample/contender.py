"""One run, file or folder among those that are sampled, with its own base model and options."""

from collections.abc import Sequence
from dataclasses import replace

from ...console import say
from ...memory.budget import MemoryBudget
from ...models.peft_adapters import warn_of_unused_embeddings
from ...options import TrainOptions, refuse_if
from ...options.data import source_of
from ...precision.manager import AutocastManager
from .conditioning import input_of
from .generation import Variant
from .models import Models, has_base, resolved, side_model_of
from .options import SampleOptions
from .triggers import trigger_of
from .weights import SIDE_MODELS, Source, Weights


class Contender:
    """Creating it reads the models' configs, and loads no weights."""

    def __init__(self, flags: SampleOptions, source: Source, precision: AutocastManager, budget: MemoryBudget) -> None:
        self.flags = flags
        self.source = source
        self.label = source.label
        self.kind = source.kind
        self.opts = flags.over(source.run)
        self.has_base = has_base(flags, source)
        self.trigger = trigger_of(source)

        self.models = Models(flags, source, self.opts, precision, budget)
        self.model = self.models.open(self.models.choice_for(source.weights[-1]))  # It settles sizes and inputs.
        for weights in source.weights:
            side_model_of(weights, self.model)  # What does not fit is refused before anything loads.
        if not (source.run_folder or flags.size):
            side = self.model.configs["unet"]["sample_size"] * self.model.latent_stride
            self.opts = replace(self.opts, resolution=side)
        if self.kind == "adapter":
            words = source.run.get("new_tokens", ())
            warn_of_unused_embeddings(str(source.weights[-1].path), words, "is not used, since no run names its word")
            if source.run.get("prediction_type") and not (source.run_folder or flags.prediction_type):
                say(f"Sampling as {self.model.schedule}, as the adapter records; --prediction_type changes that.")

        self.channels: int = self.model.configs["unet"]["in_channels"]
        self.has_side_model = self.kind in SIDE_MODELS
        self.input = input_of(source.run, self.channels, has_side_model=self.has_side_model)
        self.size_multiple = self.model.latent_stride * (4 if self.kind == "T2IAdapter" else 1)
        self.strengths = list(dict.fromkeys(flags.strength)) if source.has_strength else []

    def name_of(self, weights: Weights, *, is_alone: bool) -> str:
        """Several runs may have given their files the same names, so among others the run's label is used."""
        if is_alone:
            return weights.name
        if weights.path.resolve() == self.source.location.resolve():
            return self.label
        if weights.step and self.source.run_folder:
            return f"{self.label} step {weights.step}"
        return f"{self.label} {weights.name}"

    def variants(self, *, is_alone: bool) -> list[Variant]:
        variants = []
        for weights in self.source.weights:
            name = self.name_of(weights, is_alone=is_alone)
            if self.strengths:
                variants += [Variant(f"{name} at {strength:g}", weights, strength) for strength in self.strengths]
            else:
                variants.append(Variant(name, weights))
        return variants


def check_are_comparable(contenders: Sequence[Contender]) -> None:
    """Any kinds of weights compare, as long as their images are made from the same things."""
    first, *others = contenders
    for other in others:
        refuse_if(
            other.input != first.input,
            f"{first.label} takes {first.input} and {other.label} takes {other.input}, so they cannot share their "
            "inputs; name only runs of one of these kinds",
        )


def _dataset_of(opts: TrainOptions) -> set[str]:
    folders = [source_of(opts), *(subset["train_data_dir"] for subset in opts.subsets)]
    return {resolved(name) for name in (*folders, opts.dataset_config_name, opts.metadata_file) if name}


def check_share_a_dataset(contenders: Sequence[Contender]) -> None:
    """Scores compare only if they are likenesses to the same images."""
    runs = [each for each in contenders if _dataset_of(each.opts)]
    for other in runs[1:]:
        refuse_if(
            _dataset_of(other.opts) != _dataset_of(runs[0].opts),
            f"{runs[0].label} and {other.label} were trained on different datasets; give the images that --score is "
            "to compare with as --train_data_dir",
        )
