"""What each script does when it is given neither data nor a real model: train the pocket model on demo data."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image

from ..console import say
from ..errors import TrainingError
from ..files import cache_root, read_text, write_png, write_text
from ..options.resuming import DATA_OPTIONS
from ..options.trial import POCKET
from .shapes import BACKGROUNDS, COLOURS, Scene

Given = Mapping[str, Any]
Lesson = Callable[[Path], dict[str, Any]]  # Writes demo data into a folder, and returns the options that train on it.

SUBJECT_FILL = (30, 215, 215)
SUBJECT_CORE = (240, 60, 170)
STYLE_GROUND = (250, 170, 190)
# A new input starts with zero weights, which need long steps to grow within a short demo.
NEW_INPUT_OPTIONS = {"learning_rate": 4e-3, "adam_beta2": 0.95, "lr_scheduler": "linear", "lr_warmup_steps": 20}


def scenes(count: int, seed: int) -> list[Scene]:
    rng = Random(seed)
    return [Scene.draw_from(rng) for _ in range(count)]


def write_image(path: Path, image: Image.Image, caption: str | None = None) -> str:
    """Write a PNG and its caption file, unless they are already so. Several processes may call it at once."""
    if caption:
        caption_file = path.with_suffix(".txt")
        has_caption = caption_file.exists() and read_text(caption_file) == caption
        if not has_caption:
            write_text(caption_file, caption)
    has_image = path.exists() and Image.open(io.BytesIO(path.read_bytes())).tobytes() == image.tobytes()
    if not has_image:
        write_png(path, image)
    return str(path)


def _subject(folder: Path) -> dict[str, Any]:
    """A toy that the model has never seen: a cyan disc with a pink centre."""
    for index, scene in enumerate(scenes(18, seed=1)):
        scene = replace(scene, shape="circle", background=list(BACKGROUNDS)[index % 3])
        write_image(
            folder / f"{index:02d}.png",
            scene.paint(SUBJECT_FILL, core=SUBJECT_CORE),
            f"a sks toy on {scene.background}",
        )
    return {"train_data_dir": str(folder), "validation_prompt": [f"a sks toy on {name}" for name in BACKGROUNDS]}


def _lora(folder: Path) -> dict[str, Any]:
    # The pocket UNet has few attention layers, so its convolutions get adapters too.
    settings = {"lora_targets": "convolutions", "rank": 8, "learning_rate": 3e-3, "train_batch_size": 4}
    return _subject(folder) | settings | {"max_train_steps": 200}


def _dreambooth(folder: Path) -> dict[str, Any]:
    prior = {"with_prior_preservation": True, "class_prompt": "a toy", "num_class_images": 24, "sample_batch_size": 24}
    return _lora(folder / "subject") | prior | {"class_data_dir": str(folder / "class")}


def _style(folder: Path) -> dict[str, Any]:
    """A pink ground, for which the model has no word."""
    for index, scene in enumerate(scenes(96, seed=2)):
        write_image(folder / f"{index:03d}.png", scene.paint(ground=STYLE_GROUND), f"a {scene.colour} {scene.shape}")
    prompts = ["a blue circle", "a green square", "a yellow triangle"]
    settings = {"learning_rate": 3e-4, "train_batch_size": 8, "max_train_steps": 100}
    return {"train_data_dir": str(folder), "validation_prompt": prompts, **settings}


def control_caption(scene: Scene) -> str:
    return f"a {scene.colour} toy on {scene.background}"


def _control(folder: Path) -> dict[str, Any]:
    """A silhouette gives the shape and its place; the caption gives only the colours."""
    for index, scene in enumerate(scenes(256, seed=3)):
        write_image(folder / "images" / f"{index:03d}.png", scene.paint(), control_caption(scene))
        write_image(folder / "controls" / f"{index:03d}.png", scene.mask())
    unseen = scenes(6, seed=4)
    return {
        "train_data_dir": str(folder / "images"),
        "conditioning_data_dir": str(folder / "controls"),
        "validation_prompt": list(map(control_caption, unseen)),
        "validation_image": [write_image(folder / f"unseen-{i}.png", scene.mask()) for i, scene in enumerate(unseen)],
        "num_validation_images": 1,
        **NEW_INPUT_OPTIONS,
        "min_timestep": 400,  # Layout is settled at high noise.
        "train_batch_size": 8,
        "max_train_steps": 300,
    }


def edits(count: int, seed: int) -> list[tuple[Scene, Scene]]:
    """Draw pairs of a scene and the same in another colour."""
    rng = Random(seed)
    pairs = []
    for scene in scenes(count, seed):
        other_colours = [colour for colour in COLOURS if colour != scene.colour]
        pairs.append((scene, replace(scene, colour=rng.choice(other_colours))))
    return pairs


def _edit(folder: Path) -> dict[str, Any]:
    """Recolour the shape and keep everything else."""
    for index, (source, edited) in enumerate(edits(256, seed=5)):
        write_image(folder / "edited" / f"{index:03d}.png", edited.paint(), f"make it {edited.colour}")
        write_image(folder / "sources" / f"{index:03d}.png", source.paint())
    unseen = edits(6, seed=6)
    return {
        "train_data_dir": str(folder / "edited"),
        "original_image_data_dir": str(folder / "sources"),
        "validation_prompt": [f"make it {edited.colour}" for _, edited in unseen],
        "val_image_url_or_path": [
            write_image(folder / f"unseen-{i}.png", source.paint()) for i, (source, _) in enumerate(unseen)
        ],
        "num_validation_images": 1,
        "conditioning_dropout_prob": 0.05,
        **NEW_INPUT_OPTIONS,
        # At high noise the velocity is the image itself, so reading the source pays far sooner than for the noise.
        "prediction_type": "v_prediction",
        "train_batch_size": 16,
        "max_train_steps": 450,
    }


DEMOS: dict[str, tuple[str, Lesson]] = {  # By script: what the model learns, and the data for it.
    "lora": ("a new subject", _lora),
    "dreambooth": ("a new subject, and keeps its class", _dreambooth),
    "fine_tune": ("a new style", _style),
    "controlnet": ("to follow silhouettes", _control),
    "t2i_adapter": ("to follow silhouettes", _control),
    "instruct_pix2pix": ("to recolour an image", _edit),
}


def demo(
    name: str, lesson: Lesson | None = None, learns: str = "a small lesson", data_options: Sequence[str] = ()
) -> Callable[[Given], dict[str, Any]]:
    """Return `defaults` for `parse_options`: the demo's settings, unless data or a real model is given.

    Any flag overrides them. A new method passes `lesson`, a function that writes its demo data into a folder and
    returns the options that train on it. `data_options` are the script's options that count as giving data.
    """
    if lesson is None and name not in DEMOS:
        raise TrainingError(f"demo({name!r}) needs a lesson; the built-in ones are {', '.join(DEMOS)}")
    topic, prepare = (learns, lesson) if lesson else DEMOS[name]

    def defaults(given: Given) -> dict[str, Any]:
        has_data = any(option in given for option in (*DATA_OPTIONS, *data_options))
        if has_data or given.get("pretrained_model_name_or_path", POCKET) != POCKET:
            return {}
        asks_for_pocket = "pretrained_model_name_or_path" in given
        if given.get("resume_from_checkpoint") and "output_dir" in given and not asks_for_pocket:
            raise TrainingError(f"{given['output_dir']} holds no run to resume, and no data is given to start one")
        say(f"No data is given, so this is the demo: the built-in pocket model learns {topic}.")
        folder = cache_root(given.get("encoding_cache_dir"), given.get("cache_dir")) / "demo-data-v1" / name
        return {
            "pretrained_model_name_or_path": POCKET,
            "output_dir": f"demo-output/{name}",
            "checkpointing_steps": 0,
            "lr_scheduler": "cosine",
            "lr_warmup_steps": 0,
            "num_validation_images": 2,
            "validation_inference_steps": 15,
            "validation_guidance_scale": 3.0,
        } | prepare(folder)

    return defaults
