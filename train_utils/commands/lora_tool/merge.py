"""`lora_tool merge`."""

import argparse
import math

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...adapters.reading import AdapterReader
from ...console import progress, say
from ...errors import TrainingError
from ...export.whole_models import Part, write_pipeline, write_single_file
from ...files import atomic
from ...formats.shareable import shareable_settings
from ...models.peft_adapters import modules_of, warn_of_unused_embeddings
from ...models.pretrained import BaseModel
from ...models.weight_files import LazyWeights
from ...precision.manager import DTYPES
from .account import Account, size_of_model, squared_norm
from .base import Base, place_of

PIPELINES = {8: "StableDiffusionXLInstructPix2PixPipeline", 9: "StableDiffusionXLInpaintPipeline"}  # By input channels.


class Merging:
    """Works out each of the merged model's tensors as it is written, so that only that one is in memory."""

    def __init__(self, model: BaseModel, adapter: AdapterReader, strength: float, dtype: torch.dtype) -> None:
        self.model = model
        self.adapter = adapter
        self.strength = strength
        self.dtype = dtype
        self.account = Account()

    def part(self, component: str, weights: LazyWeights, bar: tqdm) -> Part:
        def merged(key: str) -> Tensor:
            bar.update()
            return self._merged(component, key, weights[key])

        return Part(self.model.layout(component), LazyWeights(weights, merged))

    def _merged(self, component: str, key: str, before: Tensor) -> Tensor:
        place = place_of(component, key)
        if place not in self.adapter.layers:
            return before
        layer = self.adapter.layer(place)
        formula = layer.adapted_bias if key.endswith(".bias") else layer.adapted
        after = formula(before, self.strength)
        # A weak adapter can vanish in the rounding of the model's far larger weights.
        energy = squared_norm(after - before)
        if math.isfinite(energy):  # Many merges have NaN in CLIP-L's unused last layer.
            rounding_error = squared_norm(after.to(self.dtype) - after)
            self.account.add(place, energy, lost=min(rounding_error, energy))
        return after


def _as_marked(base: Base, adapter: AdapterReader, asked: str | None) -> BaseModel:
    """The base model with the objective that the result gets.

    An adapter can convert the model that it was trained on. One from another model may also just bring its style.
    """
    recorded = base.model.schedule.prediction_type
    if asked:
        return base.model if asked == recorded else base.with_objective({"prediction_type": asked})
    trained_on = shareable_settings(adapter.metadata).get("ss_sd_model_name", base.model.name)
    if trained_on != base.model.name and base.args.base:
        stated = base.with_objective({}).schedule.prediction_type
        if stated != recorded:
            raise TrainingError(
                f"the adapter was trained as {recorded} on {trained_on}, and {base.model.name} is marked as {stated}. "
                f"Add --prediction_type {stated} to leave it so, or --prediction_type {recorded} if its mark is wrong "
                "or the adapter converts it"
            )
    return base.model


def merge(args: argparse.Namespace) -> None:
    """Write a whole model with the adapter built in."""
    base = Base(args, args.adapter)
    adapter = AdapterReader(args.adapter, modules_of(base.model))
    model = _as_marked(base, adapter, args.prediction_type)
    warn_of_unused_embeddings(args.adapter, (), "is not merged; load it beside the result")
    say(f"Merging into {model.name}. The result's prediction type is {model.schedule}.")

    is_one_file = args.output.suffix.lower() == ".safetensors"
    dtype = DTYPES[args.save_precision or ("fp16" if is_one_file else "fp32")]
    merging = Merging(model, adapter, args.strength, dtype)
    components = dict.fromkeys(place.component for place in adapter.layers)
    weights = {component: model.weights(component) for component in components}
    tensor_count = sum(map(len, weights.values()))
    with progress(None, "Merging", total=tensor_count, unit="tensor", delay=2) as bar:
        parts = {component: merging.part(component, weights[component], bar) for component in components}
        if is_one_file:
            write_single_file(args.output, model, parts, {}, dtype)
        else:
            pipeline_class = PIPELINES.get(model.configs["unet"]["in_channels"], "StableDiffusionXLPipeline")
            with atomic(args.output.resolve()) as folder:
                write_pipeline(folder, model, parts, pipeline_class, dtype)
    merging.account.report(args.output, size_of_model(model))
