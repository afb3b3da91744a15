"""Kill a run with SIGKILL at random moments, resume it each time, and compare its bits with an unbroken run's."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file

from train_utils.files import PARTIAL
from train_utils.pocket.demos import scenes

from .step import ROOT

FLAGS = (
    "--pretrained_model_name_or_path pocket --device cpu --mixed_precision fp16 --train_text_encoder --use_ema "
    "--random_flip --proportion_empty_prompts 0.2 --lora_dropout 0.1 --gradient_accumulation_steps 2 --bucket_step 16 "
    "--lr_scheduler cosine --lr_warmup_steps 5 --learning_rate 1e-3 --checkpointing_steps 1 --report_to none "
    "--checkpoints_total_limit 2 --resume_from_checkpoint latest --validation_prompt toy --num_validation_images 1 "
    "--validation_steps 7 --validation_inference_steps 2"
)


class Training:
    """One process of the run in `folder/name`."""

    def __init__(self, folder: Path, name: str, steps: int) -> None:
        self.output, self.log = folder / name, folder / f"{name}.log"
        command = [sys.executable, "-u", ROOT / "train_sdxl_lora.py", *FLAGS.split(), "--max_train_steps", steps]
        command += ["--train_data_dir", folder / "data", "--output_dir", self.output]
        command += ["--encoding_cache_dir", folder / f"{name}-cache"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT)

    def has_said(self, words: bytes) -> bool:
        return words in self.log.read_bytes()

    def has_reached(self, step: int) -> bool:
        metrics = self.output / "metrics.jsonl"
        return self.has_said(b"Training in about ") and metrics.exists() and metrics.read_text().count("\n") >= step

    def is_writing(self, leftovers: Collection[Path] = ()) -> bool:
        return any(path not in leftovers for path in self.output.glob(f"{PARTIAL}*"))

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.process.poll() is not None:
                raise SystemExit(f"the run ended before its time:\n{self.log.read_text()}")
            time.sleep(0.002)

    def kill(self) -> None:
        self.process.kill()
        if self.process.wait() != -signal.SIGKILL:
            raise SystemExit(f"the run ended before its time:\n{self.log.read_text()}")

    def finish(self) -> None:
        if self.process.wait():
            raise SystemExit(f"a run failed:\n{self.log.read_text()}")


def losses(folder: Path) -> list[tuple[int, float, float]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"], row["grad_norm"]) for row in rows]


def soak(folder: Path, kills: int, seed: int) -> None:
    rng, steps, in_writes = Random(seed), 4 * kills + 8, 0
    (folder / "data").mkdir()
    for index, scene in enumerate(scenes(7, seed)):
        scene.paint().resize(((96, 64), (64, 96), (64, 64))[index % 3]).save(folder / "data" / f"{index}.png")
        (folder / "data" / f"{index}.txt").write_text(scene.caption)
    unbroken = Training(folder, "unbroken", steps)
    unbroken.wait_until(partial(unbroken.has_reached, 1))
    started = time.perf_counter()
    unbroken.wait_until(partial(unbroken.has_reached, steps))
    step_seconds = (time.perf_counter() - started) / steps  # With its checkpoint and its share of validation.
    unbroken.finish()

    # Most of a short run is start-up, so each kill first waits for a random step. Step 0 means during caching.
    targets = [0, *sorted(rng.sample(range(1, steps - 6), kills - 1))]
    for number, target in enumerate(targets):
        broken = Training(folder, "broken", steps)
        leftovers = list(broken.output.glob(f"{PARTIAL}*"))
        broken.wait_until(partial(broken.has_reached, target) if target else partial(broken.has_said, b" images ("))
        time.sleep(rng.uniform(0, step_seconds))
        if number % 3 == 1:  # Writes are short, and they are where a kill can do harm.
            broken.wait_until(partial(broken.is_writing, leftovers))
        broken.kill()
        in_writes += broken.is_writing(leftovers)
    Training(folder, "broken", steps).finish()
    expected, actual = (
        load_file(folder / name / "pytorch_lora_weights.safetensors") for name in ("unbroken", "broken")
    )
    is_equal = expected.keys() == actual.keys() and all(torch.equal(expected[key], actual[key]) for key in expected)
    if not is_equal or losses(folder / "unbroken") != losses(folder / "broken"):
        raise SystemExit("the killed run differs from the unbroken one")
    print(f"{kills} kills up to step {targets[-1]} of {steps}, {in_writes} of them in a write:")
    print("weights and metrics are equal bit for bit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), **vars(parser.parse_args()))
