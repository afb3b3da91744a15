"""How much of the report's loss curve and ranking is the timestep, and whether a planted odd image ranks first.

python -m benchmarks.loss_curve FOLDER
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from accelerate.state import AcceleratorState
from PIL import Image, ImageOps

import train_sdxl_lora
from train_utils.evaluation.loss_fit import Floats, Losses
from train_utils.options import parse_options
from train_utils.pocket.demos import SUBJECT_CORE, SUBJECT_FILL, scenes, write_image
from train_utils.run.record import LOSSES_FILE
from train_utils.run.sample_losses import SampleLosses

ODD = "odd.png"
PHOTOS = Path(__file__).parent.parent / "tests" / "data" / "photos"
STEPS = 300
BINS = 20


def write_dataset(folder: Path, plant: str, seed: int) -> None:
    """The demo's subject 18 times, and under the same caption noise, a photo, or a shape that the model knows."""
    *usual, other = scenes(19, seed)
    for index, scene in enumerate(usual):
        image = replace(scene, shape="circle").paint(SUBJECT_FILL, core=SUBJECT_CORE)
        write_image(folder / f"{index:02d}.png", image, f"a sks toy on {scene.background}")
    if plant == "noise":
        odd = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    elif plant == "photo":
        odd = ImageOps.fit(Image.open(sorted(PHOTOS.glob("*/00.jpg"))[seed % 3]), (64, 64))
    else:
        odd = replace(other, shape="square").paint()
    write_image(folder / ODD, odd, f"a sks toy on {other.background}")


def train(folder: Path, plant: str, seed: int) -> SampleLosses:
    path = folder / "run" / LOSSES_FILE
    if not (folder / "run" / "README.md").exists():
        write_dataset(folder / "images", plant, seed)
        flags = f"--pretrained_model_name_or_path pocket --max_train_steps {STEPS} --train_batch_size 1 --seed {seed}"
        flags += " --lora_targets convolutions --rank 8 --learning_rate 1e-3 --checkpointing_steps 0 --report_to none"
        paths = ["--train_data_dir", str(folder / "images"), "--output_dir", str(folder / "run")]
        AcceleratorState._reset_state(reset_partial_state=True)
        train_sdxl_lora.main(parse_options(train_sdxl_lora.Options, [*flags.split(), *paths]))
    samples = SampleLosses(path)
    samples.open(STEPS, json.loads(path.read_text().splitlines()[0])["key"])
    return samples


def timestep_part(losses: Floats, quantiles: Floats) -> Floats:
    """For each sample, the mean loss in its bin of timesteps. It owes nothing to the report's fit."""
    bins = (quantiles.argsort().argsort() * BINS) // len(quantiles)
    return (np.bincount(bins, losses) / np.bincount(bins))[bins]


def explained(values: Floats, by: Floats) -> float:
    return float(np.corrcoef(values, by)[0, 1]) ** 2


def measure(samples: SampleLosses) -> dict[str, float]:
    losses = Losses(samples)
    quantiles = np.array(samples.quantiles)
    adjusted = np.array([loss for _, loss in losses.by_step()])  # A step has one sample.
    counts = np.bincount(losses.images)
    odd = samples.numbers[ODD]
    is_usual = np.arange(len(counts)) != odd
    luck = np.bincount(losses.images, timestep_part(losses.raw, quantiles)) / counts
    adjusted_means = {image.name: image.loss for image in losses.by_image()}
    versions = {
        "raw": (losses.raw, np.bincount(losses.images, losses.raw) / counts),
        "adjusted": (adjusted, np.array([adjusted_means[name] for name in losses.names])),
    }
    figures = {}
    for name, (curve, means) in versions.items():
        figures[f"curve's share, {name}"] = explained(curve, timestep_part(curve, quantiles))
        figures[f"ranking's share, {name}"] = explained(means[is_usual], luck[is_usual])
        figures[f"correlation with the step, {name}"] = float(np.corrcoef(curve, losses.steps)[0, 1])
        figures[f"odd image's place, {name}"] = int((means >= means[odd]).sum())
    return figures


if __name__ == "__main__":
    root = Path(sys.argv[1])
    runs = [(plant, seed) for plant in ("noise", "photo", "shape") for seed in (4, 5, 6)]
    results = [measure(train(root / f"{plant}-{seed}", plant, seed)) for plant, seed in runs]
    print(runs)
    for figure in sorted(results[0]):
        print(figure, [round(result[figure], 2) for result in results])
