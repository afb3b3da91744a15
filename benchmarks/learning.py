"""What each demo teaches the pocket model, over several seeds, judged on 24 images from the stock diffusers pipeline.

All lessons take up to a quarter of an hour for each seed on one core.
"""

import argparse
import importlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import ImageFilter

from train_utils.adapters.stored import LORA_FILE
from train_utils.models.locate import POCKET_MODEL
from train_utils.options import parse_options
from train_utils.pocket import demos
from train_utils.pocket.shapes import BACKGROUNDS, COLOURS

from .shape_scores import (
    ground_of,
    is_subject,
    mean,
    nearest,
    overlap,
    shape_of,
    share_in_colour,
    share_on_ground,
    silhouettes,
)
from .step import SCRIPTS

Figures = dict[str, float]
UNSEEN = demos.scenes(24, seed=77)
SOURCES, EDITED = zip(*demos.edits(24, seed=77), strict=True)
WITHOUT_GROUND = [f"a {scene.colour} {scene.shape}" for scene in UNSEEN]
PREDICTING_NOISE = (  # As SDXL itself does. It learns to read the source more slowly.
    "--prediction_type epsilon --min_timestep 600 --learning_rate 2e-3 --train_batch_size 8 --max_train_steps 350"
)


def script(name: str) -> Any:
    module = SCRIPTS[name].removesuffix(".py") if name in SCRIPTS else f"examples.train_sdxl_{name}"
    return importlib.import_module(module)


@dataclass(frozen=True)
class Demos:
    """Runs the scripts' demos in `folder`. `flags` go to every run."""

    folder: Path
    flags: str = ""

    def train(self, name: str, flags: str = "", lesson: demos.Lesson | None = None) -> Path:
        out, module = Path(tempfile.mkdtemp(dir=self.folder)), script(name)
        words = f"--num_validation_images 0 --report_to none --device cpu {flags} {self.flags}".split()
        words += ["--output_dir", str(out), "--encoding_cache_dir", str(self.folder / "cache")]
        defaults = demos.demo(name, lesson or getattr(module, "demo_data", None))
        module.main(parse_options(module.Options, words, defaults=defaults))
        return out


def pipeline(kind: str = "", source: Path = POCKET_MODEL, **parts: Any) -> Any:
    pipe = getattr(diffusers, f"StableDiffusionXL{kind}Pipeline").from_pretrained(source, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def with_lora(out: Path) -> Any:
    pipe = pipeline()
    pipe.load_lora_weights(out, weight_name=LORA_FILE)
    return pipe


def generate(pipe: Any, prompts: list[str], **arguments: Any) -> np.ndarray:
    arguments = {"num_inference_steps": 15, "guidance_scale": 3, "height": 64, "width": 64, **arguments}
    images = pipe(prompts, generator=torch.Generator().manual_seed(100), **arguments).images
    return np.stack(images).astype(float)


def subject_share(pipe: Any) -> float:
    return mean(map(is_subject, generate(pipe, [f"a sks toy on {name}" for name in BACKGROUNDS] * 8)))


def lora(run: Demos) -> Figures:
    return {"subject before": subject_share(pipeline()), "subject": subject_share(with_lora(run.train("lora")))}


def dreambooth(run: Demos) -> Figures:
    remedies = {
        "class images": "",
        "no remedy": "--with_prior_preservation false",
        "preserve_class": "--with_prior_preservation false --preserve_class",
    }
    prompts = [f"a toy on {name}" for name in BACKGROUNDS] * 8  # Or a chance change of ground would swamp the toy.
    original, figures = generate(pipeline(), prompts), {}
    for remedy, flags in remedies.items():
        pipe = with_lora(run.train("dreambooth", flags))
        figures[f"subject, {remedy}"] = subject_share(pipe)
        figures[f"drift, {remedy}"] = float(np.abs(generate(pipe, prompts) - original).mean())
    return figures


def fine_tune(run: Demos) -> Figures:
    before = generate(pipeline(), WITHOUT_GROUND)
    after = generate(pipeline(source=run.train("fine_tune")), WITHOUT_GROUND)
    in_style = partial(share_on_ground, grounds=["style"] * 24, palette={**BACKGROUNDS, "style": demos.STYLE_GROUND})
    return {"style before": in_style(before), "style": in_style(after), "colour": share_in_colour(after, UNSEEN)}


def _following_controls(pipe: Any, scale_argument: str) -> Figures:
    controls = torch.stack([torch.tensor(np.array(scene.mask()) / 255).float().expand(3, -1, -1) for scene in UNSEEN])
    prompts, figures = list(map(demos.control_caption, UNSEEN)), {}
    for scale in (0.0, 1.0):
        images = generate(pipe, prompts, image=controls, **{scale_argument: scale})
        figures[f"overlap at {scale:g}"] = overlap(images, silhouettes(UNSEEN))
    return figures


def controlnet(run: Demos) -> Figures:
    model = diffusers.ControlNetModel.from_pretrained(run.train("controlnet"))
    return _following_controls(pipeline("ControlNet", controlnet=model), "controlnet_conditioning_scale")


def t2i_adapter(run: Demos) -> Figures:
    model = diffusers.T2IAdapter.from_pretrained(run.train("t2i_adapter"))
    return _following_controls(pipeline("Adapter", adapter=model), "adapter_conditioning_scale")


def instruct_pix2pix(run: Demos, flags: str = "") -> Figures:
    pipe = pipeline("InstructPix2Pix", run.train("instruct_pix2pix", flags))
    prompts = [f"make it {scene.colour}" for scene in EDITED]
    images = generate(pipe, prompts, image=[scene.paint() for scene in SOURCES])
    return {
        "colour": share_in_colour(images, EDITED),
        "ground": share_on_ground(images, [scene.background for scene in EDITED]),
        "overlap": overlap(images, silhouettes(EDITED)),
        "overlap by chance": overlap(images[::-1], silhouettes(EDITED)),
    }


def dpo(run: Demos) -> Figures:
    def swapped(folder: Path) -> dict[str, Any]:
        pairs = script("dpo").demo_data(folder)
        return pairs | {"train_data_dir": pairs["rejected_data_dir"], "rejected_data_dir": pairs["train_data_dir"]}

    before, figures = generate(pipeline(), WITHOUT_GROUND), {}
    for ground, out in {"white": run.train("dpo"), "black": run.train("dpo", lesson=swapped)}.items():
        after = generate(with_lora(out), WITHOUT_GROUND)
        last_rows = map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()[-20:])
        figures[f"{ground} before"] = share_on_ground(before, [ground] * 24)
        figures[ground] = share_on_ground(after, [ground] * 24)
        figures[f"colour, {ground}"] = share_in_colour(after, UNSEEN)
        figures[f"accuracy, {ground}"] = mean(row["implicit_accuracy"] for row in last_rows)
    return figures


def slider(run: Demos) -> Figures:
    pipe, prompts = with_lora(run.train("slider")), [f"{prompt} on grey" for prompt in WITHOUT_GROUND]
    rows = {scale: generate(pipe, prompts, cross_attention_kwargs={"scale": scale}) for scale in (-2, -1, 0, 1, 2)}
    brightness = np.array([[ground_of(image).mean() for image in row] for row in rows.values()])
    places = list(map(shape_of, rows[0]))
    return {
        "in order": mean(all(np.diff(of_one_image) > 0) for of_one_image in brightness.T),
        "brightness at -2": mean(brightness[0]),
        "brightness at 2": mean(brightness[-1]),
        "overlap": min(overlap(rows[-2], places), overlap(rows[2], places)),
        "overlap by chance": overlap(rows[0][::-1], places),
        "colour": min(share_in_colour(row, UNSEEN) for row in rows.values()),
    }


def _filled_in(pipe: Any) -> tuple[float, float]:
    """The share of holes with the prompted colour, and the ground's error just inside the hole's edge."""
    masks, prompts = [scene.mask(scale=1.5) for scene in SOURCES], [f"a {each.colour} {each.shape}" for each in EDITED]
    images = generate(pipe, prompts, image=[scene.paint() for scene in SOURCES], mask_image=masks, strength=1.0)
    coloured, seams = [], []
    for image, mask, scene in zip(images, masks, EDITED, strict=True):
        hole, core = (np.array(each) > 127 for each in (mask, mask.filter(ImageFilter.MinFilter(7))))
        coloured.append((nearest(image[hole], COLOURS | BACKGROUNDS) == scene.colour).mean() > 0.2)
        seams.append(np.median(np.abs(image[hole & ~core] - BACKGROUNDS[scene.background]).mean(axis=-1)))
    return mean(coloured), mean(seams)


def inpainting(run: Demos) -> Figures:
    colour_before, seam_before = _filled_in(pipeline("Inpaint"))
    colour, seam = _filled_in(pipeline("Inpaint", run.train("inpainting")))
    return {"colour before": colour_before, "colour": colour, "seam before": seam_before, "seam": seam}


LESSONS: dict[str, Callable[[Demos], Figures]] = {
    "lora": lora,
    "dreambooth": dreambooth,
    "fine_tune": fine_tune,
    "controlnet": controlnet,
    "t2i_adapter": t2i_adapter,
    "instruct_pix2pix": instruct_pix2pix,
    "instruct_pix2pix_epsilon": partial(instruct_pix2pix, flags=PREDICTING_NOISE),
    "dpo": dpo,
    "slider": slider,
    "inpainting": inpainting,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--lessons", nargs="+", choices=LESSONS, default=list(LESSONS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    lines = ["| Lesson | Measure | For each seed |", "|---|---|---|"]
    for lesson in args.lessons:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            by_seed = [LESSONS[lesson](Demos(Path(folder), f"--seed {seed}")) for seed in args.seeds]
        for measure in by_seed[0]:
            values = ", ".join(f"{figures[measure]:.3g}" for figures in by_seed)
            lines.append(f"| {lesson} | {measure} | {values} |")
    print("\n" + "\n".join(lines))


if __name__ == "__main__":
    main()
