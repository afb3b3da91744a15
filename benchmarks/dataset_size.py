"""Time and peak memory up to the first step, against the number of images. Every image and caption is distinct."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from train_utils.pocket.demos import scenes

from .step import ROOT


def measure(folder: Path) -> tuple[float, float]:
    command = [sys.executable, ROOT / "benchmarks" / "probe.py", folder / "result.json", 3, ROOT / "train_sdxl_lora.py"]
    command += ["--pretrained_model_name_or_path", "pocket", "--train_data_dir", folder / "data", "--report_to", "none"]
    command += ["--output_dir", folder / "output", "--encoding_cache_dir", folder / "cache"]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    result = json.loads((folder / "result.json").read_text())
    return result["first_step"], result["peak"] / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20000])
    print("| images | first run, s | peak MiB | second run, s | peak MiB |\n" + "|---" * 5 + "|")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            (data := Path(scratch, "data")).mkdir()
            for index, scene in enumerate(scenes(count, seed=0)):
                scene.paint().save(data / f"{index}.png")
                (data / f"{index}.txt").write_text(f"{scene.caption}, number {index}")
            figures = [*measure(Path(scratch)), *measure(Path(scratch))]
        print(f"| {count:,} | " + " | ".join(f"{figure:.0f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
