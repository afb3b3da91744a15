"""From the flags and the weights to images, a grid and a report."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from PIL import Image

from ...console import counted, say
from ...dataset.cache import Cache
from ...dataset.find import find_examples, open_cache
from ...errors import TrainingError
from ...evaluation.comfyui import Guide
from ...evaluation.comparison import BASE_LABEL, Column
from ...evaluation.image_records import resources_of
from ...evaluation.page import PRIVATE, Page
from ...evaluation.scorer import Scorer
from ...files import check_name, check_path, rename, write_png, write_text
from ...loading.encodings import Encodings
from ...memory.budget import MemoryBudget
from ...models import BaseModel
from ...models.judges import Judges
from ...options import TrainOptions, refuse_if
from ...options.data import source_of
from ...precision import devices
from ...precision.manager import AutocastManager
from ...precision.unused_gpu import check_gpu_is_used
from ...run.output_folder import is_run_folder
from ...run.record import CHOICE_FILE, REPORT_FILE, new_aside_folder
from ...run.results import result_at
from ...sampling.prompts import check_samplers, encode_images
from .contender import Contender, check_are_comparable, check_share_a_dataset
from .differences import differences
from .generation import Generation, Variant
from .grid import labelled_grid
from .inputs import SharedInputs, leading
from .models import ModelChoice, has_base
from .options import SampleOptions
from .weights import Source

GRID = "grid.png"
SCORES = "scores.json"


@dataclass(frozen=True)
class Entry:
    """What one column is made with."""

    contender: Contender
    variant: Variant
    run: str | None

    @property
    def choice(self) -> ModelChoice:
        return self.contender.models.choice_for(self.variant.weights)

    @property
    def model(self) -> BaseModel:
        return self.contender.models.open(self.choice)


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


def _file_to_use(path: Path) -> Path:
    """A run's folder holds several files, so the one for ComfyUI is named."""
    return (result_at(path).file or path) if is_run_folder(path) else path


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


def _check_flags(flags: SampleOptions, sources: Sequence[Source]) -> None:
    for source in sources:
        can_be_sampled = has_base(flags, source) or source.kind == "whole model"
        refuse_if(not can_be_sampled, f"{source.location} lies in no run's folder, so name its --base")
    if flags.strength and not any(source.has_strength for source in sources):
        refuse_if(sources[0].kind == "textual inversion", "a textual inversion has no --strength")
        raise TrainingError(
            "--strength is for an adapter, and this is a whole model; every image starts from pure noise", exit_code=2
        )


class Sampling:
    """One run of the sample command. Creating it checks what it can, and loads no weights.

    Among several runs, one leads: it gives the prompts, their settings and the precision wherever the flags do not.
    """

    def __init__(self, flags: SampleOptions, sources: Sequence[Source]) -> None:
        self.flags = flags
        self.is_alone = len(sources) == 1
        lead = leading(sources)
        opts = flags.over(sources[lead].run)
        _check_flags(flags, sources)
        self.folder = _output_folder(flags.output_dir)

        self.precision = _precision(opts)
        self.budget = MemoryBudget(opts, self.precision)
        self.budget.prepare_for_loading()
        self.contenders = [Contender(flags, source, self.precision, self.budget) for source in sources]
        self.lead = self.contenders[lead]
        self.opts = self.lead.opts
        check_are_comparable(self.contenders)
        if flags.score and not flags.train_data_dir:
            check_share_a_dataset(self.contenders)

        self.inputs = SharedInputs(flags, self.contenders, self.lead)
        self.prompts = self.inputs.shown
        self.scorer = self._scorer() if flags.score else None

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
        caption = self.lead.trigger or "a photo"  # Captions matter here only for the trigger that is in them.
        found = find_examples(replace(opts, instance_prompt=caption), (), cache, prefers_instance_prompt=True)
        judges = Judges(opts)
        self.budget.hold_on_host(judges.bytes)
        examples = [example for example in found.examples if not example.is_class]
        new_words = [word for each in self.contenders for word in each.model.tokenizers.new_words]
        return Scorer(judges, opts, examples, self.prompts, cache, new_words)

    def _entries(self) -> list[Entry]:
        """Each base model, followed by the weights that were trained on it."""
        groups: list[tuple[ModelChoice | None, list[Contender]]] = []
        for contender in self.contenders:
            base = contender.models.choice_for(None) if contender.has_base else None
            if base not in [known for known, _ in groups]:
                groups.append((base, []))
            next(members for known, members in groups if known == base).append(contender)

        entries = []
        for base, members in groups:
            first = members[0]
            trained = [
                Entry(contender, variant, None if self.is_alone else contender.label)
                for contender in members
                for variant in contender.variants(is_alone=self.is_alone)
            ]
            compares = len(trained) > 1 or not self.is_alone or self.flags.score or self.flags.snapshots
            if base and compares and len(groups) == 1:
                entries.append(Entry(first, Variant(BASE_LABEL), None))
            elif base and compares:
                entries.append(Entry(first, Variant(f"{BASE_LABEL} of {first.label}"), first.label))
            entries += trained
        return entries

    def _column(self, entry: Entry, stem: str) -> Column:
        variant = entry.variant
        weights = variant.weights
        count = self.opts.num_validation_images

        def paths_of(prompt: int) -> tuple[Path, ...]:
            return tuple(self.folder / f"{stem}-p{prompt}-{number}.png" for number in range(count))

        return Column(
            label=variant.label,
            images=tuple(paths_of(prompt) for prompt in range(len(self.prompts))),
            step=weights.step if weights else 0,
            file=str(_file_to_use(weights.path)) if weights else None,
            strength=variant.strength if weights and entry.contender.strengths else None,
            is_base=weights is None,
            run=entry.run,
        )

    def _image_guidance(self) -> dict[str, float]:
        scale = self.flags.image_guidance_scale
        if scale is None:
            scale = self.lead.source.run.get("validation_image_guidance_scale", 1.5)
        return {spec.key: scale for spec in self.inputs.paired[self.lead] if "vae_mode" in spec.forms}

    def _by_model(self, entries: Sequence[Entry]) -> list[list[Entry]]:
        """Group neighbours that can share a loaded UNet. What a later model would refuse is better known now."""

        def needs(entry: Entry) -> tuple[object, ...]:
            run = entry.contender.source.run
            texts = [(prompt.text, prompt.negative) for prompt in self.inputs.prompts[entry.contender]]
            return entry.choice, texts, run.get("new_tokens"), run.get("new_token_init"), run.get("control_from")

        groups = [list(group) for _, group in groupby(entries, needs)]
        for group in groups:
            check_samplers(self.prompts, group[0].model.schedule)
        return groups

    def _images(self, entries: Sequence[Entry]) -> Iterator[list[list[Image.Image]]]:
        """Yield each entry's images, by prompt and seed."""
        for group in self._by_model(entries):
            model = group[0].model
            contender = group[0].contender
            prompts = self.inputs.prompts[contender]
            encodings = Encodings(contender.opts, model, Cache(contender.opts))
            for prompt in prompts:
                encode_images(prompt, self.inputs.paired[contender], encodings)
            encodings.release("vae")

            variants = [entry.variant for entry in group]
            if group[0].choice.whole_model:  # Its weights are the model's own, with nothing on top.
                variants = [Variant(variant.label) for variant in variants]
            generation = Generation(model, prompts, self.opts.num_validation_images, self._image_guidance())
            yield from generation.images(variants)

    def _notes(self, entry: Entry) -> dict[str, object]:
        """Say, for a PNG's metadata, which weights made it."""
        weights = entry.variant.weights
        notes: dict[str, object] = {"Precision": self.precision.mixed_precision}
        if weights and weights.kind == "whole model":
            notes["Model"] = weights.name
        elif weights:
            notes["Weights"] = weights.name
            notes["Strength"] = f"{entry.variant.strength:g}"
        return notes

    def _write_images(self, entry: Entry, column: Column, rows: Sequence[Sequence[Image.Image]]) -> None:
        model = entry.model
        weights = entry.variant.weights
        result = result_at(weights.path) if weights else None
        resources = resources_of(model, result, entry.variant.strength, is_on_base=not entry.choice.whole_model)
        for prompt, row, files in zip(self.inputs.prompts[entry.contender], rows, column.images, strict=True):
            for number, (image, path) in enumerate(zip(row, files, strict=True)):
                record = resources.record(model, prompt, number, self._image_guidance(), self._notes(entry))
                write_png(path, image, parameters=record)

    def run(self) -> None:
        entries = self._entries()
        columns = list(map(self._column, entries, _file_stems([entry.variant for entry in entries])))
        paths = [path for column in columns for row in column.images for path in row]
        summaries = [self.folder / name for name in (GRID, SCORES, CHOICE_FILE, REPORT_FILE, PRIVATE)]
        earlier = [path for path in (*paths, *summaries) if path.exists()]
        for entry, column, rows in zip(entries, columns, self._images(entries), strict=True):
            _set_aside(earlier, self.folder)  # Only now that there are new ones.
            earlier = []
            self._write_images(entry, column, rows)
        if len(columns) == 1 and not self.scorer:
            others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            say(f"Wrote {paths[0]}{others}")
        else:
            self._compare(entries, columns, len(paths))

    def _guide(self, entry: Entry, *, is_recommended: bool) -> Guide:
        contender = entry.contender
        weights = entry.variant.weights
        assert weights
        has_one_strength = is_recommended or not contender.strengths
        return Guide(
            result=result_at(weights.path),
            base=entry.model,
            prompts=self.inputs.prompts[contender],
            trigger=contender.trigger,
            label=contender.name_of(weights, is_alone=self.is_alone),
            is_recommended=is_recommended,
            strengths=[entry.variant.strength] if has_one_strength else contender.strengths,
            image_guidance=next(iter(self._image_guidance().values()), None),
        )

    def _guides(self, entries: Mapping[Column, Entry], page: Page) -> list[Guide]:
        """Describe the chosen weights, or else each run's last."""
        if page.choice and (page.choice.is_recommended or self.is_alone):
            return [self._guide(entries[page.choice.column], is_recommended=page.choice.is_recommended)]
        last = {entry.contender: entry for entry in entries.values() if entry.variant.weights}
        return [self._guide(entry, is_recommended=False) for entry in last.values()]

    def _compare(self, entries: Sequence[Entry], columns: Sequence[Column], count: int) -> None:
        write_png(self.folder / GRID, labelled_grid(columns, self.prompts))
        page = Page(self.folder, self.prompts, self.scorer)
        page.judge(columns)
        guides = self._guides(dict(zip(columns, entries, strict=True)), page)
        runs = None if self.is_alone else differences(self.contenders, self.inputs.origin)
        page.write(self.folder, columns, guides=guides, runs=runs)
        if self.scorer:
            rows = [
                {"label": column.label, "run": column.run, "step": column.step, "file": column.file, **scores.means()}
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
