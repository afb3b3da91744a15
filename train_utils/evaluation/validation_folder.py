"""The files in `validation/` beside the images themselves."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from ..errors import TrainingError
from ..files import hash_values, read_text, write_png
from ..run.record import Record, RunFiles
from ..sampling.prompts import Prompt, ValidationInput
from .comparison import Column
from .page import PRIVATE
from .validation_images import image_path

PROMPTS_FILE = "validation/prompts.json"


def _record(prompt: Prompt) -> dict[str, Any]:
    settings = {name: getattr(prompt, name) for name in ("seed", "negative", "steps", "guidance_scale", "sampler")}
    given = prompt.given and hash_values(prompt.given.tobytes())
    settings["columns"] = prompt.note
    return {"prompt": prompt.text, "given": given, "size": list(prompt.size), "is_class": prompt.is_class, **settings}


def _read_records(index: Path) -> list[dict[str, Any]]:
    try:
        return json.loads(read_text(index)) if index.exists() else []
    except json.JSONDecodeError as error:
        raise TrainingError(f"{index} is damaged; rename it, and a new one is written ({error})") from error


def recorded_inputs(output_dir: Path) -> list[ValidationInput]:
    """Those of a run's validation, without the class prompt, the given images and repeats under other columns."""
    records = _read_records(output_dir / PROMPTS_FILE)
    return [
        ValidationInput(
            own["prompt"],
            size=tuple(own["size"]) if "size" in own else None,
            negative_prompt=own.get("negative"),
            seed=own.get("seed"),
            steps=own.get("steps"),
            guidance_scale=own.get("guidance_scale"),
            sampler=own.get("sampler"),
        )
        for own in records
        if not own.get("is_class") and own.get("columns") == records[0].get("columns")
    ]


def set_aside_other_prompts(files: RunFiles, prompts: Sequence[Prompt]) -> None:
    """Images are named by their prompt's number, which a resumed run may have given to another prompt."""
    now = list(map(_record, prompts))
    images = [entry.path for entry in files.files("image")]
    before = _read_records(files.folder / PROMPTS_FILE) if images else []
    # An earlier release recorded fewer settings.
    changed = [number for number, old in enumerate(before) if number >= len(now) or now[number] | old != now[number]]
    outdated = [name for number in changed for name in images if f"-p{number}-" in name]
    files.set_aside(outdated, "The validation prompts have changed; the earlier ones' images are")
    files.write_text(PROMPTS_FILE, json.dumps(now, indent=1) + "\n")


def columns_in(record: Record, prompts: int, images_per_prompt: int, start_label: str) -> list[Column]:
    """One for each step that has sample images."""
    output_dir = record.folder
    steps = sorted({entry.step for entry in record.files("image")})
    files = {step: path.relative_to(output_dir).as_posix() for step, path in record.snapshots().items()}
    return [
        Column(
            label=f"step {step}" if step else start_label,
            images=tuple(
                tuple(image_path(output_dir, step, index, number) for number in range(images_per_prompt))
                for index in range(prompts)
            ),
            step=step,
            file=files.get(step),
            is_base=not step,
        )
        for step in steps
    ]


def _sheet(columns: Sequence[Sequence[Image.Image | None]], resolution: int) -> Image.Image:
    rows = [row for row in zip(*columns, strict=True) if any(row)]
    side, gap = min(384, max(128, resolution)), 4
    sheet = Image.new("RGB", (len(columns) * (side + gap) + gap, len(rows) * (side + gap) + gap), (200,) * 3)
    for y, cells in enumerate(rows):
        for x, cell in enumerate(cells):
            if cell:  # A prompt that was added on resuming has no image from step 0.
                sheet.paste(ImageOps.contain(cell, (side, side)), (gap + x * (side + gap), gap + y * (side + gap)))
    return sheet


def write_before_after(
    files: RunFiles, prompts: Sequence[Prompt], after: list[list[Image.Image]], resolution: int
) -> None:
    """One column for each image: step 0 above, and now below. A private copy has the given images on top."""
    recorded = {files.folder / entry.path for entry in files.files("image")}
    columns = []
    for index, (prompt, row) in enumerate(zip(prompts, after, strict=True)):
        for number, image in enumerate(row):
            path = image_path(files.folder, 0, index, number)
            before = Image.open(path).convert("RGB") if path in recorded else None
            columns.append((prompt.given, before, image))
    with files.writing("summary") as scratch:
        # The card shows this one, and a given image may be the user's photo.
        write_png(scratch / "validation" / "before_after.png", _sheet([column[1:] for column in columns], resolution))
        if any(prompt.given for prompt in prompts):
            write_png(scratch / PRIVATE / "given_before_after.png", _sheet(columns, resolution))
