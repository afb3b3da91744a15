"""The arithmetic of a whole job at SDXL's size and 1024 px: 800 steps of a rank-16 LoRA, validated every 100.

python -m benchmarks.job

The job really runs on the pocket model, and each step, UNet pass and decoding is counted at its traced cost for SDXL.
No snapshot is let drop out of the running, so a real job costs this much or less.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch.utils.flop_counter import FlopCounterMode

import train_sdxl_lora
from train_utils.checks.cpu_time import forward_flops
from train_utils.models.score_model import ScoreModel
from train_utils.optimization import Updater
from train_utils.options import parse_options
from train_utils.pocket import architecture
from train_utils.pocket.demos import scenes

from .costs import measure
from .workload import SIZES

LATENT_SIDE = 128
JOB = "--pretrained_model_name_or_path pocket --rank 16 --max_train_steps 800 --validation_steps 100 --report_to none"
ROWS = {
    "A prompt and a class prompt, all in full": ["--validation_prompt", "a sks toy on grey", "a toy"],
    "`--score` with that prompt": ["--validation_prompt", "a sks toy on grey", "--score"],
    "`--score` with its own three prompts": ["--score"],
}


def traced_costs() -> dict[str, float]:
    with torch.device("meta"):
        unet = architecture.build_unet(SIZES["real"])
        with torch.no_grad(), FlopCounterMode(display=False) as decoding:
            architecture.build_vae(SIZES["real"]).decode(torch.empty(1, 4, LATENT_SIDE, LATENT_SIDE))
    step = measure("--rank 16", "ours")["costs"]["flops"]
    return {"step": step, "pass": forward_flops(unet, LATENT_SIDE), "decoding": decoding.get_total_flops()}


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Count steps, the UNet's passes outside them, decoded images, and the FLOPs of the models that score."""
    counts: Counter[str] = Counter()

    def counted(owner: type, method: str, name: str, amount: Callable[..., int]) -> Any:
        original = getattr(owner, method)

        def call(*args: Any, **kwargs: Any) -> Any:
            counts[name] += amount(*args)
            return original(*args, **kwargs)

        return patch.object(owner, method, call)

    running = ScoreModel._running

    @contextmanager
    def scoring(judge: ScoreModel) -> Iterator[Any]:
        with running(judge) as model, FlopCounterMode(display=False) as counter:
            yield model.requires_grad_(False)
        counts["scoring"] += counter.get_total_flops()

    with (
        counted(Updater, "step", "step", lambda _: 1),
        counted(UNet2DConditionModel, "forward", "pass", lambda _, x, *__: 0 if torch.is_grad_enabled() else len(x)),
        counted(AutoencoderKL, "decode", "decoding", lambda _, latents, *__: len(latents)),
        patch.object(ScoreModel, "_running", scoring),
        patch("train_utils.evaluation.contest.is_out_of_the_running", lambda *_: False),
    ):
        yield counts


def count_job(flags: list[str], folder: Path) -> Counter[str]:
    data = folder / "photos"
    data.mkdir()
    for index, scene in enumerate(scenes(15, seed=0)):
        scene.paint().save(data / f"{index}.png")
    words = [*JOB.split(), *flags, "--instance_prompt", "a sks toy", "--train_data_dir", str(data)]
    words += ["--output_dir", str(folder / "out"), "--encoding_cache_dir", str(folder / "cache")]
    with counting() as counts, redirect_stdout(StringIO()):
        train_sdxl_lora.main(parse_options(train_sdxl_lora.Options, words))
    return counts


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    costs = traced_costs()
    print("TFLOP:", ", ".join(f"{name} {flops / 1e12:.2f}" for name, flops in costs.items()))
    print(
        "\n| Job | Images | Training, PFLOP | Sampling | Scoring | Whole job | Share of sampling |\n" + "|---" * 7 + "|"
    )
    for name, flags in ROWS.items():
        with tempfile.TemporaryDirectory() as folder:
            counts = count_job(flags, Path(folder))
        training = counts["step"] * costs["step"]
        sampling = counts["pass"] * costs["pass"] + counts["decoding"] * costs["decoding"]
        whole = training + sampling + counts["scoring"]
        cells = " | ".join(f"{flops / 1e15:.2f}" for flops in (training, sampling, counts["scoring"], whole))
        print(f"| {name} | {counts['decoding']} | {cells} | {sampling / whole:.0%} |", flush=True)


if __name__ == "__main__":
    main()
