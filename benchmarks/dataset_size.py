"""Time and peak memory up to the first step with a full cache, against the number of images.

Every image and caption is distinct. To fill the cache in minutes, one latent and one embedding stand for all.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from train_sdxl_lora import Options
from train_utils import AutocastManager
from train_utils.batches import TrainingData
from train_utils.memory.budget import MemoryBudget
from train_utils.models import BaseModel
from train_utils.options import parse_options
from train_utils.pocket.demos import scenes

from .step import ROOT

FEW, ROUNDS = 4, 3


def flags(folder: Path) -> list[str]:
    words = ["--pretrained_model_name_or_path", "pocket", "--train_data_dir", folder / "data", "--device", "cpu"]
    words += ["--output_dir", folder / "output", "--overwrite_output_dir", "--encoding_cache_dir", folder / "cache"]
    return [*map(str, words), "--resolution", "64", "--report_to", "none", "--max_train_steps", "100"]


def first_result_of(encode: Any) -> Any:
    results: list[Any] = []

    def repeat(source: Any) -> Any:
        if not results:
            results.append(encode(source))
        return results[0]

    return repeat


def make(folder: Path, count: int) -> None:
    (images := folder / "data").mkdir(parents=True)
    for index, scene in enumerate(scenes(count, seed=0)):
        scene.paint().save(images / f"{index}.png")
        (images / f"{index}.txt").write_text(f"{scene.caption}, number {index}")
    opts, precision = parse_options(Options, flags(folder)), AutocastManager("no", "cpu")
    data = TrainingData(opts, BaseModel(opts, precision, MemoryBudget(opts, precision)))
    stand_ins = {name: first_result_of(getattr(data.encodings, name)) for name in ("encode_pixels", "encode_tokens")}
    with patch.multiple(data.encodings, **stand_ins):
        data.encode()


def measure(folder: Path) -> tuple[float, float]:
    command = [sys.executable, ROOT / "benchmarks" / "probe.py", folder / "result.json", 3, ROOT / "train_sdxl_lora.py"]
    output = subprocess.run([*map(str, command), *flags(folder)], check=True, capture_output=True, text=True).stdout
    if "Latents: 0 encoded" not in output or "Captions: 0 encoded" not in output:
        raise SystemExit(f"the cache was not full:\n{output}")
    result = json.loads((folder / "result.json").read_text())
    return result["first_step"], result["peak"] / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--folder", type=Path, help="Keep the datasets here, and use those that are there.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {count: Path(args.folder or scratch, str(count)) for count in (FEW, *args.counts)}
        for count, folder in folders.items():
            if not folder.exists():
                make(folder, count)
        rounds = [{count: measure(folder) for count, folder in folders.items()} for _ in range(ROUNDS)]
    medians = {count: sorted(each[count] for each in rounds)[ROUNDS // 2] for count in folders}
    print(f"| Images | First step, s | More than with {FEW} | Peak RSS, MiB |\n" + "|---" * 4 + "|")
    for count, (seconds, peak) in medians.items():
        print(f"| {count:,} | {seconds:.1f} | {seconds - medians[FEW][0]:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
