"""The files in `validation/` beside the images themselves."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from ..errors import TrainingError
from ..files import hash_values, read_text, write_png
from ..image_grid import image_grid
from ..run.record import Record, RunFiles
from ..sampling.prompts import Prompt, ValidationInput
from .comparison import Column
from .page import PRIVATE
from .validation_images import image_name

PROMPTS_FILE = "validation/prompts.json"


def _record(prompt: Prompt) -> dict[str, Any]:
    return {
        "prompt": prompt.text,
        "given": hash_values(prompt.given.tobytes()) if prompt.given else None,
        "size": list(prompt.size),
        "is_class": prompt.is_class,
        "seed": prompt.seed,
        "negative": prompt.negative,
        "steps": prompt.steps,
        "guidance_scale": prompt.guidance_scale,
        "sampler": prompt.sampler,
        "columns": prompt.note,
    }


def _read_records(index: Path) -> list[dict[str, Any]]:
    try:
        return json.loads(read_text(index)) if index.exists() else []
    except json.JSONDecodeError as error:
        raise TrainingError(f"{index} is damaged; rename it, and a new one is written ({error})") from error


def recorded_inputs(output_dir: Path) -> list[ValidationInput]:
    """Read a run's validation inputs, without the class prompt, the given images and repeats under other columns."""
    records = [record for record in _read_records(output_dir / PROMPTS_FILE) if record.get("is_current", True)]
    return [
        ValidationInput(
            record["prompt"],
            size=tuple(record["size"]) if "size" in record else None,
            negative_prompt=record.get("negative"),
            seed=record.get("seed"),
            steps=record.get("steps"),
            guidance_scale=record.get("guidance_scale"),
            sampler=record.get("sampler"),
        )
        for record in records
        if not record.get("is_class") and record.get("columns") == records[0].get("columns")
    ]


def _is_record_of(old: dict[str, Any], prompt: Prompt) -> bool:
    """Only the settings that a record has are compared, since an older one may have fewer.

    A prompt that was begun without drafts still matches, and goes on so, or its images would not compare.
    """
    has_same_settings = all(old.get(name, value) == value for name, value in _record(prompt).items())
    return has_same_settings and old.get("draft_steps", 0) in (0, prompt.draft_steps)


def number_prompts(files: RunFiles, prompts: Sequence[Prompt]) -> list[tuple[int, int]]:
    """Record the prompts, and return each one's `number` and `draft_steps`.

    The record keeps every prompt that the run has had, so adding, moving or changing one mixes up no images.
    """
    records = _read_records(files.folder / PROMPTS_FILE) if files.files("image") else []
    records = [record | {"is_current": False} for record in records]
    found = []
    for prompt in prompts:
        matches = (n for n, old in enumerate(records) if not old["is_current"] and _is_record_of(old, prompt))
        number = next(matches, len(records))
        if number == len(records):
            records.append({"draft_steps": prompt.draft_steps})
        draft_steps = records[number].get("draft_steps", 0)
        records[number] = _record(prompt) | {"draft_steps": draft_steps, "is_current": True}
        found.append((number, draft_steps))
    files.write_text(PROMPTS_FILE, json.dumps(records, indent=1) + "\n")
    return found


def columns_in(record: Record, prompts: Sequence[Prompt], images_per_prompt: int, start_label: str) -> list[Column]:
    """Make a column for each step that has sample images."""
    output_dir = record.folder
    steps = sorted({entry.step for entry in record.files("image")})
    files = {step: path.relative_to(output_dir).as_posix() for step, path in record.snapshots().items()}

    def paths_of(step: int, prompt: Prompt, *, in_full: bool) -> tuple[Path, ...]:
        names = (image_name(step, prompt.number, number, in_full=in_full) for number in range(images_per_prompt))
        return tuple(output_dir / name for name in names)

    return [
        Column(
            label=f"step {step}" if step else start_label,
            images=tuple(paths_of(step, prompt, in_full=False) for prompt in prompts),
            full_images=tuple(paths_of(step, prompt, in_full=True) for prompt in prompts),
            step=step,
            file=files.get(step),
            is_base=not step,
        )
        for step in steps
    ]


def _sheet(columns: Sequence[Sequence[Image.Image | None]], resolution: int) -> Image.Image:
    side = min(384, max(128, resolution))
    rows = []
    for images in zip(*columns, strict=True):
        if any(images):  # A prompt that was added on resuming has no image from step 0.
            rows.append([ImageOps.contain(image, (side, side)) if image else None for image in images])
    return image_grid(rows, side, gap=4, background=(200, 200, 200))


def write_before_after(
    files: RunFiles, prompts: Sequence[Prompt], after: list[list[Image.Image]], resolution: int
) -> None:
    """Write a sheet with each image at step 0 above, and now below. A private copy has the given images on top."""
    recorded = {files.folder / entry.path for entry in files.files("image")}
    columns = []
    for prompt, row in zip(prompts, after, strict=True):
        for number, image in enumerate(row):
            path = files.folder / image_name(0, prompt.number, number)
            before = Image.open(path).convert("RGB") if path in recorded else None
            columns.append((prompt.given, before, image))
    with files.writing("summary") as scratch:
        # The card shows this one, and a given image may be the user's photo.
        without_given = [column[1:] for column in columns]
        write_png(scratch / "validation" / "before_after.png", _sheet(without_given, resolution))
        if any(prompt.given for prompt in prompts):
            write_png(scratch / PRIVATE / "given_before_after.png", _sheet(columns, resolution))
