"""From the flags and the weights to images, a grid and a report."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image

from ...console import counted, say
from ...dataset.cache import Cache
from ...dataset.find import find_examples, open_cache
from ...evaluation.comparison import BASE_LABEL, Column
from ...evaluation.page import PRIVATE, Page
from ...evaluation.scorer import Scorer
from ...evaluation.validation_folder import recorded_inputs
from ...files import check_name, check_path, rename, write_png, write_text
from ...loading.buckets import Buckets
from ...loading.encodings import Encodings
from ...memory.budget import MemoryBudget
from ...models import BaseModel
from ...models.judges import Judges
from ...models.peft_adapters import warn_of_unused_embeddings
from ...options import TrainOptions, refuse_if
from ...options.data import source_of
from ...precision import devices
from ...precision.manager import AutocastManager
from ...precision.unused_gpu import check_gpu_is_used
from ...run.output_folder import is_run_folder
from ...run.record import CHOICE_FILE, REPORT_FILE, new_aside_folder
from ...sampling.denoising import parameters
from ...sampling.prompt_files import names_a_file
from ...sampling.prompts import (
    Prompt,
    ValidationInput,
    check_samplers,
    encode_images,
    inputs_from_flags,
    prepare_prompts,
    with_images,
)
from .conditioning import paired_images
from .generation import Generation, Variant
from .grid import labelled_grid
from .models import Models, has_base, side_model_of
from .options import SampleOptions
from .weights import SIDE_MODELS, Source

GRID = "grid.png"
SCORES = "scores.json"
SETTINGS = ("size", "negative_prompt", "seed", "steps", "guidance_scale", "sampler")  # Of a flag and of an input.


def _precision(opts: TrainOptions) -> AutocastManager:
    check_gpu_is_used(opts.device)
    device = devices.resolve_device(opts.device)
    devices.configure_allocator(device)
    if opts.allow_tf32:
        devices.allow_tf32(device)
    name = opts.mixed_precision or ("no" if device.type == "cpu" else "fp16")
    return AutocastManager(name, device, use_autocast=not opts.no_autocast, allow_mps_bf16=opts.allow_mps_bf16)


def _file_stems(variants: Sequence[Variant]) -> list[str]:
    """Name each variant's files. The names differ in more than letter case, which Windows and macOS ignore."""
    stems: dict[str, str] = {}
    for variant in variants:
        stem = variant.label.replace(" ", "-")
        while stem.casefold() in stems:
            stem += "_"
        stems[stem.casefold()] = stem
    return list(stems.values())


def _output_folder(output_dir: str) -> Path:
    folder = check_path("--output_dir", output_dir)
    check_name("--output_dir", output_dir)
    refuse_if(folder.is_file(), f"--output_dir {folder} is a file")
    refuse_if(is_run_folder(folder), f"--output_dir {folder} is a run's folder; choose another")
    return folder


def _set_aside(paths: Sequence[Path], folder: Path) -> None:
    if paths:
        aside = new_aside_folder(folder)
        aside.mkdir()
        for path in paths:
            rename(path, aside / path.name)
        say(f"Earlier files of the same names are kept in {aside}.")


class Sampling:
    """One run of the sample command. Creating it checks what it can, and loads no weights."""

    def __init__(self, flags: SampleOptions, source: Source) -> None:
        self.flags = flags
        self.source = source
        self.kind = source.weights[0].kind
        self.opts = flags.over(source.run)
        self.is_whole = self.kind == "whole model"
        self.has_base = has_base(flags, source)
        self._check_flags()
        self.folder = _output_folder(flags.output_dir)

        self.precision = _precision(self.opts)
        self.budget = MemoryBudget(self.opts, self.precision)
        self.budget.prepare_for_loading()
        self.models = Models(flags, source, self.opts, self.precision, self.budget)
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
        channels = self.model.configs["unet"]["in_channels"]
        self.paired = paired_images(flags, source.run, channels, has_side_model=self.kind in SIDE_MODELS)
        self.prompts = self._prompts()
        self.scorer = self._scorer() if flags.score else None

    def _check_flags(self) -> None:
        flags = self.flags
        refuse_if(not (self.has_base or self.is_whole), f"{flags.weights} lies in no run's folder, so name its --base")
        refuse_if(not self.opts.validation_prompt, "give a --prompt")
        refuse_if(
            self.is_whole and flags.strength,
            "--strength is for an adapter, and this is a whole model; every image starts from pure noise",
        )
        refuse_if(self.kind == "textual inversion" and flags.strength, "a textual inversion has no --strength")

    def _recorded_inputs(self) -> list[ValidationInput]:
        """Read the prompts that the run recorded, in place of its prompts file, which may have moved or changed."""
        flags = self.flags
        run = self.source.run_folder
        if flags.prompt or not run or not any(map(names_a_file, self.opts.validation_prompt)):
            return []
        left_to_flags: dict[str, Any] = {name: None for name in SETTINGS if getattr(flags, name) is not None}
        if flags.image:  # The new image's shape decides.
            left_to_flags["size"] = None
        inputs = [replace(recorded, **left_to_flags) for recorded in recorded_inputs(run)]
        if not inputs:
            return []
        return with_images(inputs, self.paired, "the run's --validation_prompt")

    def _prompts(self) -> list[Prompt]:
        model = self.model
        opts = self.opts
        multiple = model.latent_stride * (4 if self.kind == "T2IAdapter" else 1)
        inputs = self._recorded_inputs() or inputs_from_flags(opts, self.paired, multiple, "--prompt")
        return prepare_prompts(inputs, opts, self.paired, Buckets(opts, multiple).sizes, multiple, model.schedule)

    def _scorer(self) -> Scorer:
        opts = self.opts
        refuse_if(
            not (source_of(opts) or opts.subsets), "--score compares with the training images; give --train_data_dir"
        )
        if opts.train_data_dir and not (self.flags.train_data_dir or opts.dataset_name):
            is_there = Path(opts.train_data_dir).expanduser().is_dir()
            refuse_if(
                not is_there, f"the run's images were in {opts.train_data_dir}; give --train_data_dir for --score"
            )
        cache = open_cache(opts)
        found = find_examples(replace(opts, instance_prompt="any"), (), cache, prefers_instance_prompt=True)
        judges = Judges(opts)
        self.budget.hold_on_host(judges.bytes)
        examples = [example for example in found.examples if not example.is_class]
        return Scorer(judges, opts, examples, self.prompts, cache, self.model.tokenizers.new_words)

    def _variants(self) -> list[Variant]:
        strengths = list(dict.fromkeys(self.flags.strength))
        variants = []
        for weights in self.source.weights:
            if strengths:
                variants += [Variant(f"{weights.name} at {strength:g}", weights, strength) for strength in strengths]
            else:
                variants.append(Variant(weights.name, weights))
        compares = len(variants) > 1 or self.flags.score or self.flags.snapshots
        if compares and self.has_base:
            variants.insert(0, Variant(BASE_LABEL))
        return variants

    def _column(self, variant: Variant, stem: str) -> Column:
        weights = variant.weights
        count = self.opts.num_validation_images

        def paths_of(prompt: int) -> tuple[Path, ...]:
            return tuple(self.folder / f"{stem}-p{prompt}-{number}.png" for number in range(count))

        return Column(
            label=variant.label,
            images=tuple(paths_of(prompt) for prompt in range(len(self.prompts))),
            step=weights.step if weights else 0,
            file=str(weights.path) if weights else None,
            strength=variant.strength if weights and self.flags.strength else None,
            is_base=weights is None,
        )

    def _image_guidance(self) -> dict[str, float]:
        scale = self.flags.image_guidance_scale
        if scale is None:
            scale = self.source.run.get("validation_image_guidance_scale", 1.5)
        return {spec.key: scale for spec in self.paired if "vae_mode" in spec.forms}

    def _by_model(self, variants: Sequence[Variant]) -> list[tuple[BaseModel, list[Variant]]]:
        """Group neighbours that can share a loaded UNet. What a later model would refuse is better known now."""
        groups = []
        for choice, group in groupby(variants, lambda variant: self.models.choice_for(variant.weights)):
            model = self.models.open(choice)
            check_samplers(self.prompts, model.schedule)
            groups.append((model, list(group)))
        return groups

    def _images(self, variants: Sequence[Variant]) -> Iterator[tuple[BaseModel, list[list[Image.Image]]]]:
        """Yield each variant's images, by prompt and seed, with the model that made them."""
        for model, group in self._by_model(variants):
            encodings = Encodings(self.opts, model, Cache(self.opts))
            for prompt in self.prompts:
                encode_images(prompt, self.paired, encodings)
            encodings.release("vae")

            if self.is_whole:  # Its weights are the model's own, with nothing on top.
                group = [Variant(variant.label) for variant in group]
            generation = Generation(model, self.prompts, self.opts.num_validation_images, self._image_guidance())
            for rows in generation.images(group):
                yield model, rows

    def _notes(self, variant: Variant) -> dict[str, object]:
        """Say, for a PNG's metadata, which weights made it."""
        weights = variant.weights
        notes: dict[str, object] = {"Precision": self.precision.mixed_precision}
        if self.is_whole:
            notes["Model"] = weights.name if weights else Path(self.opts.pretrained_model_name_or_path).name
        elif weights:
            notes["Weights"] = weights.name
            notes["Strength"] = f"{variant.strength:g}"
        return notes

    def run(self) -> None:
        variants = self._variants()
        columns = list(map(self._column, variants, _file_stems(variants)))
        paths = [path for column in columns for row in column.images for path in row]
        summaries = [self.folder / name for name in (GRID, SCORES, CHOICE_FILE, REPORT_FILE, PRIVATE)]
        earlier = [path for path in (*paths, *summaries) if path.exists()]
        for variant, column, (model, rows) in zip(variants, columns, self._images(variants), strict=True):
            _set_aside(earlier, self.folder)  # Only now that there are new ones.
            earlier = []
            for prompt, row, files in zip(self.prompts, rows, column.images, strict=True):
                for number, (image, path) in enumerate(zip(row, files, strict=True)):
                    record = parameters(model, prompt, number, self._image_guidance(), self._notes(variant))
                    write_png(path, image, parameters=record)
        if len(columns) == 1 and not self.scorer:
            others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            say(f"Wrote {paths[0]}{others}")
        else:
            self._compare(columns, len(paths))

    def _compare(self, columns: Sequence[Column], count: int) -> None:
        write_png(self.folder / GRID, labelled_grid(columns, self.prompts))
        page = Page(self.folder, self.prompts, self.scorer)
        if self.scorer:
            page.judge(columns)
        page.write(self.folder, columns)
        if self.scorer:
            rows = [
                {"label": column.label, "step": column.step, "file": column.file, **scores.means()}
                for column, scores in page.scores.items()
            ]
            record = {"training_likeness": self.scorer.references.likeness, "scores": rows}
            write_text(self.folder / SCORES, json.dumps(record, indent=1) + "\n")
            for column, scores in page.scores.items():
                say(f"  {column.label}: {scores}")
        say(f"Wrote {counted(count, 'image')}, {GRID} and report.html to {self.folder}")
        if page.choice:
            page.choice.write(self.folder)
            say(str(page.choice))
