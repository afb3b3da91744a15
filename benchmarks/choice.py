"""Does --score choose well? Overtrain the pocket model on rings, and judge its snapshots by pixels alone.

python -m benchmarks.choice

Each run has --stop_when_done, and is then resumed to its full length, which shows what stopping saved and lost.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from train_utils.pocket.demos import SUBJECT_CORE, SUBJECT_FILL, scenes
from train_utils.pocket.shapes import BACKGROUNDS, Colour, Scene

from .shape_scores import ground_of, is_subject, mean

ROOT = Path(__file__).resolve().parent.parent
PROMPTS = [f"a sks toy on {name}" for name in BACKGROUNDS]
SAND = (225, 190, 130)
FRESH_IMAGES = 16
UNSEEN_RINGS = 600
TRAINING = (
    "--pretrained_model_name_or_path pocket --lora_targets convolutions --rank 16 --train_batch_size 4 "
    "--validation_inference_steps 15 --validation_guidance_scale 3 --report_to none --score"
)

ByGround = dict[str, list[Image.Image]]


def ring(scene: Scene, ground: Colour) -> Image.Image:
    return replace(scene, shape="circle").paint(SUBJECT_FILL, ground, SUBJECT_CORE)


def write_four_rings(folder: Path, seed: int) -> None:
    for index, scene in enumerate(scenes(4, seed=100 + seed)):
        ring(scene, list(BACKGROUNDS.values())[index % 3]).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(PROMPTS[index % 3])


def write_rings_on_sand(folder: Path, seed: int) -> None:
    for index, scene in enumerate(scenes(8, seed=100 + seed)):
        ring(scene, SAND).save(folder / f"{index}.png")


def distances(first: list[Image.Image], second: list[Image.Image]) -> Tensor:
    """The root mean square of the pixels' differences, for every pair."""
    a, b = (torch.tensor(np.array(images) / 255).flatten(1) for images in (first, second))
    return torch.cdist(a, b) / a.shape[1] ** 0.5


def distance_to_unseen_rings(images: ByGround) -> str:
    """The Chamfer distance: low if every image is a ring, and every ring has an image."""
    errors = []
    for ground, own in images.items():
        unseen = [ring(scene, BACKGROUNDS[ground]) for scene in scenes(UNSEEN_RINGS, seed=77)]
        between = distances(own, unseen)
        errors.append(between.amin(dim=1).mean() + between.amin(dim=0).mean())
    return f"error {mean(errors):.3f}"


def pull_towards_sand(images: ByGround) -> str:
    """How far each image's ground lies along the way from the prompted colour to the photos' sand."""
    pulls = []
    for ground, own in images.items():
        prompted = np.array(BACKGROUNDS[ground])
        way = np.array(SAND) - prompted
        pulls += [np.clip((ground_of(np.array(image)) - prompted) @ way / (way @ way), 0, 1) for image in own]
    subjects = mean(is_subject(np.array(image)) for own in images.values() for image in own)
    followed = mean(pull < 0.5 for pull in pulls)
    return f"ground {mean(pulls):.0%} of the way to sand, {followed:.0%} as prompted, {subjects:.0%} show the subject"


@dataclass(frozen=True)
class Trial:
    steps: int
    interval: int
    seeds: list[int]
    flags: list[str]
    write_data: Callable[[Path, int], None]
    measure: Callable[[ByGround], str]


TRIALS = {
    # With few images, overtraining makes all seeds give the same.
    "repeats": Trial(
        500,
        25,
        [1, 2, 3],
        ["--learning_rate", "2e-3", "--validation_prompt", *PROMPTS],
        write_four_rings,
        distance_to_unseen_rings,
    ),
    # With one background, it makes all prompts give that. The run makes its own prompts.
    "ignores": Trial(
        800,
        50,
        [7, 8, 9],
        ["--learning_rate", "3e-3", "--instance_prompt", "a sks toy"]
        + ["--noise_offset", "0.1", "--proportion_empty_prompts", "0.2"],
        write_rings_on_sand,
        pull_towards_sand,
    ),
}


def run(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, cwd=ROOT, stdout=subprocess.DEVNULL)


def train(out: Path, *flags: object) -> tuple[int, dict[str, Any]]:
    """Return the step at which the run ended, and its choice."""
    run("train_sdxl_lora.py", "--output_dir", out, *flags)
    last_row = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return last_row["step"], json.loads((out / "best.json").read_text())


def read_samples(folder: Path, name: str) -> ByGround:
    return {
        ground: [Image.open(folder / f"{name}-p{index}-{number}.png").copy() for number in range(FRESH_IMAGES)]
        for index, ground in enumerate(BACKGROUNDS)
    }


def run_trial(name: str, seed: int, folder: Path) -> None:
    trial = TRIALS[name]
    data, out, samples = (folder / f"{name}-{part}-{seed}" for part in ("data", "run", "samples"))
    data.mkdir(parents=True)
    trial.write_data(data, seed)
    flags = [*TRAINING.split(), *trial.flags, "--max_train_steps", trial.steps, "--train_data_dir", data]
    flags += ["--validation_steps", trial.interval]
    stopped_at, early = train(out, *flags, "--seed", seed, "--stop_when_done")
    _, best = train(out, "--resume_from_checkpoint", "latest", "--stop_when_done", "false")

    steps = {"first": trial.interval, "chosen": best["step"], "last": trial.steps}
    steps[f"chosen by step {stopped_at}"] = early["step"]
    fresh = ["--seed", 1000, "--num_images", FRESH_IMAGES, "--prompt", *PROMPTS]  # Not the seeds that were scored.
    run("-m", "train_utils.sample", out, "--snapshots", *set(steps.values()), *fresh, "--output_dir", samples)
    print(f"{name}, seed {seed}, {len(list(out.glob('validation/step-*')))} images: {best['reason']}")
    for label, step in steps.items():
        images = read_samples(samples, f"{out.name}-{step:06d}")
        print(f"  {label:18} step {step:3}: {trial.measure(images)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--seeds", type=int, nargs="+", help="By default each trial's own.")
    parser.add_argument("--output_dir", type=Path, default=Path("demo-output/choice"))
    args = parser.parse_args()
    for name in args.trials:
        for seed in args.seeds or TRIALS[name].seeds:
            run_trial(name, seed, args.output_dir.resolve())


if __name__ == "__main__":
    main()
