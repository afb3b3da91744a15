"""Hold the memory plan against a trace of each run at SDXL's size and 1024 px. It needs no GPU and no weights.

A plan must cover the traced peak with its fragmentation, and lie at most 15% above it.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from train_utils.options.recipes import recipe_names
from train_utils.pocket.demos import scenes

from .step import ROOT, SCRIPTS
from .table import does_not_fit

MAX_EXCESS = 1.15
USABLE_GIB = {8: 6.9, 12: 10.9, 16: 14.9, 24: 22.9}  # About 1 GiB of a card goes to CUDA's context and a desktop.
RECIPE = "--lora_targets feedforward --train_text_encoder --max_token_length 225 --rank 32 --train_batch_size 2"
SMALLEST_FINE_TUNE = "--full_bf16 --fused_backward --max_grad_norm 0 --optimizer adafactor"
PRIOR = "--with_prior_preservation --class_prompt toy --num_class_images 1"


class Case(NamedTuple):
    script: str
    flags: str
    card: int | None = None  # Its GB; by default one that holds anything.

    def __str__(self) -> str:
        flags = self.flags.replace(RECIPE, "RECIPE").replace(PRIOR, "--with_prior_preservation")
        return f"{self.script} {flags}".strip() + (f" in {self.card} GB" if self.card else "")


RECIPES = [name for name in recipe_names() if name not in ("gpu-8gb", "mac-16gb")]
GRID = [
    *(Case("lora", f"--config {name} --max_token_length 225", 12) for name in RECIPES),
    *(Case("lora", f"--config {name} --config gpu-8gb --max_token_length 225", 8) for name in RECIPES),
    Case("lora", "--config mac-16gb --mixed_precision fp16"),
    *(Case("lora", "--rank 16 --mixed_precision fp16", card) for card in (8, 12, 16)),
    Case("lora", "--rank 16 --frozen_dtype fp8 --max_memory 4.5GiB"),
    Case("lora", "--rank 16 --train_batch_size 2", 12),
    Case("lora", "--rank 16 --train_batch_size 4 --frozen_dtype fp8", 12),
    *(Case("lora", "--rank 16 --train_batch_size 4", card) for card in (12, 24)),
    *(Case("lora", "--rank 16 --train_batch_size 8", card) for card in (16, None)),
    Case("lora", "--rank 16 --mixed_precision no", 24),
    Case("lora", "--rank 16 --mixed_precision fp16 --no_autocast", 16),
    Case("lora", "--rank 16 --random_crop --shuffle_caption --use_ema", 12),
    Case("lora", "--rank 64 --lora_targets convolutions --gradient_accumulation_steps 2", 16),
    Case("lora", "--rank 128 --lora_targets feedforward --use_8bit_adam", 12),
    Case("lora", "--rank 256 --lora_targets feedforward", 24),
    Case("lora", "--rank 256 --lora_targets feedforward --gradient_accumulation_steps 2 --gradient_checkpointing"),
    Case("lora", "--rank 256 --lora_targets feedforward --train_text_encoder --optimizer prodigy"),
    *(Case("lora", RECIPE, card) for card in (16, 24, None)),
    Case("lora", f"{RECIPE} --train_batch_size 1", 12),
    Case("lora", f"{RECIPE} --train_batch_size 1 --frozen_dtype fp8 --use_8bit_adam", 8),
    Case("lora", "--rank 16 --train_text_encoder --frozen_dtype fp8", 8),
    Case("lora", f"{RECIPE} --no_fusion"),
    Case("lora", f"{RECIPE} --lora_dropout 0.1"),
    *(Case("lora", f"{RECIPE} --use_dora", card) for card in (16, None)),
    Case("lora", "--rank 16 --lora_targets feedforward --adapter_type loha", 24),
    Case("lora", "--rank 16 --lora_targets feedforward --adapter_type lokr", 12),
    *(Case("two_passes", "--rank 16", card) for card in (12, 24)),
    *(Case("through_vae", "--rank 16 --resolution 512", card) for card in (12, 16)),
    Case("through_vae", "--rank 16", 24),
    *(Case("dreambooth", f"--rank 16 {PRIOR}", card) for card in (12, 24)),
    Case("controlnet", "--use_8bit_adam", 24),
    Case("controlnet", SMALLEST_FINE_TUNE, 12),
    Case("controlnet", "--train_batch_size 4"),
    Case("t2i_adapter", "--frozen_dtype fp8", 8),
    Case("t2i_adapter", "", 12),
    Case("t2i_adapter", "--train_batch_size 4"),
    Case("fine_tune", SMALLEST_FINE_TUNE, 12),
    Case("fine_tune", "--full_bf16 --use_8bit_adam", 24),
    Case("fine_tune", "--full_bf16 --use_8bit_adam --gradient_checkpointing"),
    Case("fine_tune", "--optimizer adafactor --gradient_checkpointing"),
    Case("fine_tune", ""),
    Case("fine_tune", "--train_batch_size 4 --gradient_accumulation_steps 2 --gradient_checkpointing"),
    Case("instruct_pix2pix", SMALLEST_FINE_TUNE, 16),
    Case("dreambooth", "--rank 16 --preserve_class --class_prompt toy", 12),
    *(Case("dpo", "", card) for card in (12, 24)),
    Case("slider", "--validation_strengths 2", 12),
    Case("inpainting", SMALLEST_FINE_TUNE, 12),
    Case("inpainting", "--full_bf16 --use_8bit_adam", 24),
]
SMALLEST_CARDS = [  # For the table in the docs.
    *(Case("lora", f"--rank 16 --train_batch_size {size}") for size in (1, 2, 4, 8)),
    Case("lora", "--rank 16 --train_batch_size 4 --frozen_dtype fp8"),
    Case("lora", "--rank 128 --lora_targets feedforward --use_8bit_adam"),
    Case("lora", "--rank 256 --lora_targets feedforward"),
    Case("lora", "--rank 16 --train_text_encoder --frozen_dtype fp8"),
    *(Case("lora", f"{RECIPE} --train_batch_size {size}") for size in (1, 2, 4, 8)),
    Case("dreambooth", f"--rank 16 {PRIOR}"),
    Case("t2i_adapter", ""),
    *(Case("controlnet", flags) for flags in (SMALLEST_FINE_TUNE, "--use_8bit_adam")),
    *(Case("fine_tune", flags) for flags in (SMALLEST_FINE_TUNE, "--full_bf16 --use_8bit_adam")),
]


# Copies of the LoRA script, as users make them: the lines that each adds before a line that starts so.
COPIES = {
    "two_passes": {"    errors = ": "prediction = prediction + model(noise, timesteps, batch)"},
    "through_vae": {
        "    optimizer = ": "model.vae = base.load_vae()",
        "    return losses * ": "losses = losses + model.vae.decode(noise - prediction).sample.mean(dim=(1, 2, 3))",
    },
}


def _script(name: str, folder: Path) -> Path:
    if name in SCRIPTS:
        return ROOT / SCRIPTS[name]
    if name not in COPIES:
        return ROOT / "examples" / f"train_sdxl_{name}.py"
    code = (ROOT / SCRIPTS["lora"]).read_text(encoding="utf-8")
    for start, line in COPIES[name].items():
        assert start in code
        code = code.replace(start, f"    {line}\n{start}")
    path = folder / f"{name}.py"
    path.write_text(code, encoding="utf-8")
    return path


def _data_flags(script: str, folder: Path) -> list[Any]:
    """Three buckets, since changing shapes fragment memory. Repeats fill any batch from one of them."""
    if script == "slider":
        return ["--prompt", "a toy", "--positive", "a new toy", "--negative", "an old toy", "--denoising_steps", 1]
    data = folder / "images"
    data.mkdir()
    for index, size in enumerate([(1024, 1024), (1216, 832), (896, 1152)]):
        scenes(3, seed=0)[index].paint().resize(size).save(data / f"{index}.jpg")
    control = ["--conditioning_data_dir", data, "--validation_image", data / "0.jpg"]
    own = {
        "dreambooth": ["--class_data_dir", folder / "class", "--no_buckets"],
        "controlnet": control,
        "t2i_adapter": control,
        "dpo": ["--rejected_data_dir", data],
        "inpainting": ["--validation_image", data / "0.jpg"],
        "instruct_pix2pix": ["--original_image_data_dir", data, "--val_image_url_or_path", data / "0.jpg"],
    }
    shared = ["--train_data_dir", data, "--instance_prompt", "a toy", "--repeats", 8]
    return [*shared, "--tolerate", "identical_pairs", *own.get(script, [])]  # Nothing has to be learnt.


def on_standin(module: str, arguments: list[Any], card: int | None = None) -> dict[str, Any]:
    """What that module writes to the file which is its first argument."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "tests.cuda_standin", "-m", module, result, *arguments]
        own = {"STANDIN_GIB": str(USABLE_GIB[card] if card else 400), "OMP_NUM_THREADS": "1"}
        environment = {**os.environ, **own, "HF_HUB_OFFLINE": "1"}
        process = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT, env=environment)
        return (
            {"failed": process.stderr.strip().splitlines()[-1]}
            if process.returncode
            else json.loads(result.read_text())
        )


def trace(case: Case, *, validates: bool = True) -> dict[str, Any]:
    """In bytes: `planned`, the peaks of `encoding`, `step` and `validation`, and `needed` with fragmentation."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = [
            *_data_flags(case.script, folder),
            *["--validation_prompt", "a toy"] * validates,
            "--mixed_precision",
            "bf16",
        ]
        return on_standin(
            "benchmarks.trace", [_script(case.script, folder), *flags, *shlex.split(case.flags)], case.card
        )


def on_smallest_card(case: Case) -> tuple[Case, dict[str, Any]]:
    for card in USABLE_GIB:
        if not does_not_fit(figures := trace(case := case._replace(card=card))):
            break
    return case, figures


def fault(figures: dict[str, Any]) -> str | None:
    if "failed" in figures:
        return figures["failed"]
    if figures["needed"] > figures["limit"]:
        return "it does not fit"
    if figures["planned"] < figures["needed"] or not figures["fits"]:
        return "the plan is too low"
    return "the plan is too high" if figures["planned"] > MAX_EXCESS * figures["needed"] else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Trace only the rows that match this pattern.")
    parser.add_argument("--jobs", type=int, default=2, help="Rows traced at once.")
    parser.add_argument("--cards", action="store_true", help="Find the smallest card for each of some common runs.")
    args = parser.parse_args()
    cases, faults = [case for case in (SMALLEST_CARDS if args.cards else GRID) if re.search(args.only, str(case))], 0
    columns = ("encoding", "validation", "step", "needed", "planned")
    print(f"RECIPE is {RECIPE}. Sizes are in GiB.\n\n| Run | checkpointed | {' | '.join(columns)} | ratio | |")
    print("|---" * 9 + "|")
    with ThreadPoolExecutor(args.jobs) as pool:
        for case, figures in pool.map(on_smallest_card if args.cards else lambda case: (case, trace(case)), cases):
            cells = [""] * 7
            if "failed" not in figures:
                sizes = (f"{figures[column] / 2**30:.2f}" for column in columns)
                cells = [str(figures["checkpointed"]), *sizes, f"{figures['planned'] / figures['needed']:.3f}"]
            print(f"| {case} | {' | '.join(cells)} | {fault(figures) or 'ok'} |", flush=True)
            faults += bool(fault(figures))
    raise SystemExit(f"{faults} of {len(cases)} plans do not hold" if faults else 0)


if __name__ == "__main__":
    main()
