"""Kill a run with SIGKILL at random moments, resume it each time, and compare its bits with an unbroken run's."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file

from train_utils.pocket.demos import scenes

from .step import ROOT

FLAGS = (
    "--pretrained_model_name_or_path pocket --device cpu --mixed_precision fp16 --train_text_encoder --use_ema "
    "--random_flip --proportion_empty_prompts 0.2 --lora_dropout 0.1 --gradient_accumulation_steps 2 --bucket_step 16 "
    "--lr_scheduler cosine --lr_warmup_steps 5 --learning_rate 1e-3 --checkpointing_steps 1 --report_to none "
    "--checkpoints_total_limit 2 --resume_from_checkpoint latest --validation_prompt toy --num_validation_images 1 "
    "--validation_steps 7 --validation_inference_steps 2"
)


def start(folder: Path, name: str, steps: int) -> "subprocess.Popen[str]":
    places = ["--train_data_dir", folder / "data", "--output_dir", folder / name, "--max_train_steps", steps]
    command = [sys.executable, ROOT / "train_sdxl_lora.py", *FLAGS.split(), *places]
    command += ["--encoding_cache_dir", folder / f"{name}-cache"]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process: "subprocess.Popen[str]") -> None:
    output, _ = process.communicate()
    if process.returncode:
        raise SystemExit(f"a run failed:\n{output}")


def losses(folder: Path) -> list[tuple[int, float, float]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"], row["grad_norm"]) for row in rows]


def soak(folder: Path, kills: int, seed: int) -> None:
    rng, steps, moments = Random(seed), 4 * kills + 8, Counter[str]()
    (folder / "data").mkdir()
    for index, scene in enumerate(scenes(7, seed)):
        scene.paint().resize(((96, 64), (64, 96), (64, 64))[index % 3]).save(folder / "data" / f"{index}.png")
        (folder / "data" / f"{index}.txt").write_text(scene.caption)
    finish(start(folder, "unbroken", steps))
    typical = sorted(json.loads(line)["seconds"] for line in (folder / "unbroken" / "metrics.jsonl").open())[steps // 2]
    for kill in range(kills):
        # Most of a short run is start-up, so the clock starts at a line of output: before caching, or before training.
        process, cue = start(folder, "broken", steps), " pictures (" if kill % 10 == 0 else " parameters in "
        assert process.stdout
        next((line for line in process.stdout if cue in line), None)
        time.sleep(rng.uniform(0, 4 * typical))
        if process.poll() is not None:
            raise SystemExit(f"the run ended by itself before kill {kill + 1}:\n{process.stdout.read()}")
        process.kill()
        process.communicate()
        moments["while writing" if any((folder / "broken").glob(".partial-*")) else "elsewhere"] += 1
    reached = max((int(path.name.split("-")[1]) for path in (folder / "broken").glob("checkpoint-*")), default=0)
    finish(start(folder, "broken", steps))
    expected, actual = (
        load_file(folder / name / "pytorch_lora_weights.safetensors") for name in ("unbroken", "broken")
    )
    is_equal = expected.keys() == actual.keys() and all(torch.equal(expected[key], actual[key]) for key in expected)
    if not is_equal or losses(folder / "unbroken") != losses(folder / "broken"):
        raise SystemExit("the killed run differs from the unbroken one")
    print(f"{kills} kills ({dict(moments)}) up to step {reached} of {steps}: weights and metrics are equal bit for bit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), **vars(parser.parse_args()))
