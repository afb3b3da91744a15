"""Does --score choose well? Overtrain the pocket model on four rings, and judge its snapshots by pixels alone.

python -m benchmarks.choice --seeds 1 2 3
"""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from train_utils.pocket.demos import SUBJECT_CORE, SUBJECT_FILL, scenes
from train_utils.pocket.shapes import BACKGROUNDS, Scene

ROOT = Path(__file__).resolve().parent.parent
PROMPTS = [f"a sks toy on {name}" for name in BACKGROUNDS]
INTERVAL, STEPS, FRESH_IMAGES, UNSEEN_RINGS = 25, 500, 16, 600
TRAINING = (
    "--pretrained_model_name_or_path pocket --lora_targets convolutions --rank 16 --learning_rate 2e-3 "
    f"--train_batch_size 4 --max_train_steps {STEPS} --validation_steps {INTERVAL} --validation_inference_steps 15 "
    "--validation_guidance_scale 3 --checkpointing_steps 0 --report_to none --score"
)


def ring(scene: Scene, background: str) -> Image.Image:
    return replace(scene, shape="circle", background=background).paint(SUBJECT_FILL, core=SUBJECT_CORE)


def distances(first: list[Image.Image], second: list[Image.Image]) -> Tensor:
    """The root mean square of the pixels' differences, for every pair."""
    a, b = (torch.tensor(np.array(images) / 255).flatten(1) for images in (first, second))
    return torch.cdist(a, b) / a.shape[1] ** 0.5


def measure(folder: Path, name: str, training: list[Image.Image]) -> str:
    """Error is the Chamfer distance to unseen rings: low if every image is a ring and every ring has an image."""
    to_ring, to_image, to_training = [], [], []
    for index, background in enumerate(BACKGROUNDS):
        images = [Image.open(folder / f"{name}-p{index}-{number}.png").copy() for number in range(FRESH_IMAGES)]
        unseen = distances(images, [ring(scene, background) for scene in scenes(UNSEEN_RINGS, seed=77)])
        to_ring.append(unseen.amin(dim=1).mean())
        to_image.append(unseen.amin(dim=0).mean())
        to_training.append(distances(images, training).amin(dim=1).mean())
    fit, coverage, copy = (torch.stack(each).mean().item() for each in (to_ring, to_image, to_training))
    return f"error {fit + coverage:.3f} (fit {fit:.3f}, coverage {coverage:.3f}), from the training images {copy:.3f}"


def run(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, cwd=ROOT, stdout=subprocess.DEVNULL)


def trial(seed: int, folder: Path) -> None:
    data, out, samples = (folder / f"{name}-{seed}" for name in ("data", "run", "samples"))
    data.mkdir(parents=True)
    training = []
    for index, scene in enumerate(scenes(4, seed=100 + seed)):
        training.append(ring(scene, list(BACKGROUNDS)[index % 3]))
        training[-1].save(data / f"{index}.png")
        (data / f"{index}.txt").write_text(PROMPTS[index % 3])
    flags = ["--train_data_dir", data, "--output_dir", out, "--seed", seed, "--validation_prompt", *PROMPTS]
    run("train_sdxl_lora.py", *TRAINING.split(), *flags)
    best = json.loads((out / "best.json").read_text())
    steps = {"first": INTERVAL, "chosen": best["step"], "last": STEPS}
    fresh = ["--seed", 1000, "--num_images", FRESH_IMAGES, "--output_dir", samples]  # Not the seeds that were scored.
    run("-m", "train_utils.sample", out, "--snapshots", *steps.values(), *fresh)
    print(f"seed {seed}: {best['reason']}")
    for label, step in steps.items():
        print(f"  {label:6} step {step:3}: {measure(samples, f'{out.name}-{step:06d}', training)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--output_dir", type=Path, default=Path("demo-output/choice"))
    args = parser.parse_args()
    for seed in args.seeds:
        trial(seed, args.output_dir.resolve())


if __name__ == "__main__":
    main()
