"""Time `lora_tool` at SDXL's size, beside kohya's scripts for the same jobs, and measure memory and error.

python -m benchmarks.lora_tool scratch --kohya sd-scripts --kohya_python sd-scripts/venv/bin/python

The folder gets 15 GB of random models. kohya's extraction needs more than 16 GB of memory.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn

from train_utils.adapters.layer import AdapterLayer, Place
from train_utils.adapters.low_rank import Factors, added
from train_utils.adapters.names import Modules
from train_utils.adapters.reading import AdapterReader
from train_utils.adapters.writing import write_kohya
from train_utils.formats.single_file import component_tensors
from train_utils.formats.tensor_stream import writing_tensors
from train_utils.models import TEXT_TARGETS, UNET_TARGETS
from train_utils.models.weight_files import LazyWeights
from train_utils.pocket.architecture import Dimensions, build_vae, sdxl_skeletons

from .workload import write_configs

ROOT = Path(__file__).parent.parent
BASE = "--base base.safetensors --model_config configs"


class Job(NamedTuple):
    ours: str
    kohyas: str | None
    exact: Mapping[str, float]  # The adapters, with their weights, whose sum the result should be.


JOBS = {  # In order, since the merged model is the one to extract from.
    "resize": Job(
        "resize a.safetensors {out} --rank 16",
        "resize_lora.py --model a.safetensors --new_rank 16",
        {"a.safetensors": 1},
    ),
    "combine": Job(
        "combine a.safetensors b.safetensors {out} --weights 0.7 -0.4 --rank 32",
        "svd_merge_lora.py --models a.safetensors b.safetensors --ratios 0.7 -0.4 --new_rank 32",
        {"a.safetensors": 0.7, "b.safetensors": -0.4},
    ),
    "merge": Job(f"merge planted.safetensors {{out}} {BASE}", None, {}),
    "extract": Job(
        f"extract ours-merge.safetensors {{out}} --rank 32 {BASE}",
        "extract_lora_from_models.py --sdxl --model_org base.safetensors --model_tuned ours-merge.safetensors "
        "--dim 32 --min_diff 0.0001 --load_precision fp16",
        {"planted.safetensors": 1},
    ),
}


def _random_lora(modules: Modules, rank: int, targets: tuple[str, ...]) -> Iterator[tuple[Place, AdapterLayer]]:
    """Its singular values fall to a hundredth, so that there is something to choose."""
    falling = torch.logspace(0, -2, rank)
    for place, module in modules.by_place.items():
        if isinstance(module, nn.Linear) and place.module.endswith(targets):
            outputs, inputs = module.weight.shape
            factors = {"lora_A": torch.randn(rank, inputs), "lora_B": torch.randn(outputs, rank) * falling}
            yield place, AdapterLayer({part: (0.03 * factor).half() for part, factor in factors.items()}, rank / 2)


def _write_model(path: Path, models: Mapping[str, nn.Module]) -> None:
    with writing_tensors(path) as file:
        for component, model in models.items():

            def random(key: str, model: nn.Module = model) -> torch.Tensor:
                return (0.02 * torch.randn(model.get_parameter(key).shape)).half()

            weights = LazyWeights(dict(model.named_parameters()), random)
            for name, tensor in component_tensors(component, weights, model.config):  # type: ignore[arg-type]
                file.add({name: tensor})


def _prepare(folder: Path) -> Modules:
    torch.manual_seed(0)
    models = sdxl_skeletons()
    modules = Modules(models)
    attention = UNET_TARGETS["attention"]
    all_linear = (*UNET_TARGETS["feedforward"], *TEXT_TARGETS["feedforward"])
    for name, rank, targets in (("a", 64, attention), ("b", 32, attention), ("planted", 64, all_linear)):
        write_kohya(folder / f"{name}.safetensors", _random_lora(modules, rank, targets), modules.unet_config, {})
    with torch.device("meta"):
        models["vae"] = build_vae(Dimensions())
    write_configs(Dimensions(), folder / "configs")
    _write_model(folder / "base.safetensors", models)
    return modules


def _measure(words: Sequence[object], folder: Path, code: Path, log: Path) -> str:
    """Run a command in `folder`, with the package in `code` on its path."""
    start = time.perf_counter()
    peak = 0
    processor_seconds = 0.0
    with log.open("wb") as output:
        environment = os.environ | {"PYTHONPATH": str(code.resolve())}
        process = psutil.Popen(list(map(str, words)), cwd=folder, env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):  # It has just ended.
                peak = max(peak, process.memory_info().rss)
                processor_seconds = sum(process.cpu_times()[:2])
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.SubprocessError(f"it failed; see {log}")
    return f"{time.perf_counter() - start:.0f} | {processor_seconds:.0f} | {peak / 2**30:.1f}"


def _squared_norm(terms: Sequence[Factors]) -> float:
    up, down = (factor.double() for factor in added(terms))
    return ((up.T @ up) * (down @ down.T)).sum().item()


def _error(result: Path, exact: Mapping[str, float], modules: Modules) -> float:
    """The norm of the result's difference from the exact update, over all layers, as a share of that update's."""
    found = AdapterReader(result, modules)
    parts = [(weight, AdapterReader(result.with_name(name), modules)) for name, weight in exact.items()]
    missed = total = 0.0
    for place in modules.by_place:
        wanted = [part.layer(place).factors().times(weight) for weight, part in parts if place in part.layers]
        written = [found.layer(place).factors().times(-1)] if place in found.layers else []
        if wanted:
            total += _squared_norm(wanted)
        if wanted or written:
            missed += _squared_norm(wanted + written)
    return math.sqrt(missed / total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="A new folder for the models and results.")
    parser.add_argument("--kohya", type=Path, help="A clone of sd-scripts.")
    parser.add_argument("--kohya_python", default=sys.executable, help="The interpreter that has its requirements.")
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(parents=True)
    modules = _prepare(folder)

    print("| Job | Program | Seconds | Processor seconds | Peak GiB | Error |\n|---|---|---|---|---|---|")
    for name, job in JOBS.items():
        ours = job.ours.format(out=f"ours-{name}.safetensors").split()
        commands = {"ours": ([sys.executable, "-m", "train_utils.lora_tool", *ours], ROOT)}
        if args.kohya and job.kohyas:
            script, *flags = f"{job.kohyas} --save_precision fp16 --save_to kohya-{name}.safetensors".split()
            python = os.path.abspath(args.kohya_python)
            commands["kohya"] = ([python, args.kohya.resolve() / "networks" / script, *flags], args.kohya)
        for program, (words, code) in commands.items():
            cost = _measure(words, folder, code, folder / f"{program}-{name}.log")
            result = folder / f"{program}-{name}.safetensors"
            error = f"{_error(result, job.exact, modules):.3%}" if job.exact else ""
            print(f"| {name} | {program} | {cost} | {error} |", flush=True)


if __name__ == "__main__":
    main()
