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
from .validation_images import image_path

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
    records = _read_records(output_dir / PROMPTS_FILE)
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


def set_aside_other_prompts(files: RunFiles, prompts: Sequence[Prompt]) -> None:
    """Set aside the images of prompts that have changed, and record the prompts as they are now.

    Images are named by their prompt's number, which a resumed run may have given to another prompt.
    """
    now = [_record(prompt) for prompt in prompts]
    images = [entry.path for entry in files.files("image")]
    before = _read_records(files.folder / PROMPTS_FILE) if images else []
    outdated = []
    for number, old in enumerate(before):
        # Only the settings that a record has are compared, since an older one may have fewer.
        is_unchanged = number < len(now) and (now[number] | old) == now[number]
        if not is_unchanged:
            outdated += [name for name in images if f"-p{number}-" in name]
    files.set_aside(outdated, "The validation prompts have changed; the earlier ones' images are")
    files.write_text(PROMPTS_FILE, json.dumps(now, indent=1) + "\n")


def columns_in(record: Record, prompts: int, images_per_prompt: int, start_label: str) -> list[Column]:
    """Make a column for each step that has sample images."""
    output_dir = record.folder
    steps = sorted({entry.step for entry in record.files("image")})
    files = {step: path.relative_to(output_dir).as_posix() for step, path in record.snapshots().items()}

    def paths_of(step: int, prompt: int) -> tuple[Path, ...]:
        return tuple(image_path(output_dir, step, prompt, number) for number in range(images_per_prompt))

    return [
        Column(
            label=f"step {step}" if step else start_label,
            images=tuple(paths_of(step, prompt) for prompt in range(prompts)),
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
    for index, (prompt, row) in enumerate(zip(prompts, after, strict=True)):
        for number, image in enumerate(row):
            path = image_path(files.folder, 0, index, number)
            before = Image.open(path).convert("RGB") if path in recorded else None
            columns.append((prompt.given, before, image))
    with files.writing("summary") as scratch:
        # The card shows this one, and a given image may be the user's photo.
        without_given = [column[1:] for column in columns]
        write_png(scratch / "validation" / "before_after.png", _sheet(without_given, resolution))
        if any(prompt.given for prompt in prompts):
            write_png(scratch / PRIVATE / "given_before_after.png", _sheet(columns, resolution))
