"""Time a training step against two plain diffusers + peft loops, and against diffusers' and kohya's own scripts.

Each contender runs in a fresh process, at batch 1, in turns. It needs no network.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from train_utils.commands.doctor.finding import TOLERANCE
from train_utils.console import clear_errors
from train_utils.precision import devices
from train_utils.precision.manager import DTYPES

from .table import CACHED, ENCODING, faults, table
from .workload import CAPTION, random_model, square_images

ROOT = Path(__file__).resolve().parent.parent
# A process that runs on the stand-in device starts its children on it.
PYTHON = [sys.executable, *(["-m", "tests.cuda_standin"] if "tests.cuda_standin" in sys.modules else [])]
SCRIPTS = {
    "lora": "train_sdxl_lora.py",
    "dreambooth": "train_sdxl_dreambooth.py",
    "controlnet": "train_sdxl_controlnet.py",
    "fine_tune": "train_sdxl.py",
    "t2i_adapter": "train_sdxl_t2i_adapter.py",
    "instruct_pix2pix": "train_sdxl_instruct_pix2pix.py",
}
EQUAL_TO_KOHYA = {  # Our flags and kohya's for the same layers and tokens.
    "unet": ("--lora_targets feedforward", "--network_train_unet_only --cache_text_encoder_outputs"),
    "text": (
        "--lora_targets feedforward --train_text_encoder --max_token_length 225 --merge_token_chunks",
        "--max_token_length 225",
    ),
}
GPU_VARIANTS = [
    "--no_fusion",
    "--compile",
    "--compile --cuda_graphs",
    "--frozen_dtype fp8 --max_memory 4.5GiB",
]
GPU_FULL_VARIANT = "--full_bf16 --fused_backward --max_grad_norm 0 --optimizer adafactor --max_memory 10GiB"


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the best of several large square products."""
    side = 1536 if device.type == "cpu" else 8192
    x, best = torch.randn(side, side).to(device, dtype), 0.0
    for _ in range(6):
        devices.synchronize(device)
        started = time.perf_counter()
        x @ x
        devices.synchronize(device)
        best = max(best, 2 * side**3 / (time.perf_counter() - started))
    return best


def contenders(method: str, args: argparse.Namespace, model: Path, data: Path) -> dict[str, list[Any]]:
    """For each: the interpreter, the script and its flags."""
    out = args.work_dir / "output"
    shared = ["--resolution", args.resolution, "--mixed_precision", args.mixed_precision]
    run = [*shared, "--pretrained_model_name_or_path", model, "--output_dir", out, "--train_batch_size", 1]
    run += ["--max_train_steps", 1000, "--learning_rate", 1e-5]
    ours = [sys.executable, ROOT / SCRIPTS[method], *run, "--train_data_dir", data, "--device", args.device]
    ours += ["--tolerate", "identical_pairs"]  # The images stand in for their own controls, since only time counts.
    ours += ["--checkpointing_minutes", 0]  # A save would count as a slow step.
    ours += ["--encoding_cache_dir", args.work_dir / "cache", "--report_to", "none", "--caption_column", "text"]
    ours += {
        "fine_tune": [],
        "controlnet": ["--conditioning_data_dir", data],
        "t2i_adapter": ["--conditioning_data_dir", data],
        "instruct_pix2pix": ["--original_image_data_dir", data],
    }.get(method, ["--rank", args.rank, *(EQUAL_TO_KOHYA[args.like_kohya][0].split() if args.like_kohya else ())])
    plain = [sys.executable, ROOT / "benchmarks" / "plain_loop.py", *shared, "--method", method, "--model", model]
    plain += ["--data", data, "--caption", CAPTION, "--rank", args.rank, "--device", args.device]
    found = {"ours": ours, CACHED: [*plain, "--cached"], ENCODING: plain}
    for_gpu = {"lora": GPU_VARIANTS, "fine_tune": [GPU_FULL_VARIANT] if args.mixed_precision == "bf16" else []}
    variants = args.variant + (for_gpu.get(method, []) if args.gpu else [])
    found |= {f"ours {flags}": [*ours, *shlex.split(flags)] for flags in variants}
    if method == "lora" and args.diffusers:
        script = args.diffusers / "examples" / "text_to_image" / "train_text_to_image_lora_sdxl.py"
        found["diffusers"] = [args.diffusers_python, script, *run, "--train_data_dir", data, "--rank", args.rank]
    if method == "lora" and args.kohya:
        own = ["--train_data_dir", data.parent, "--caption_extension", ".txt", "--network_module", "networks.lora"]
        own += ["--network_dim", args.rank, "--cache_latents", *EQUAL_TO_KOHYA[args.like_kohya][1].split()]
        own += ["--sdpa", "--no_half_vae", "--max_data_loader_n_workers", 0, "--tokenizer_cache_dir", args.work_dir]
        for name in (
            "openai_clip-vit-large-patch14",
            "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k",
        ):  # Or it downloads them.
            shutil.copytree(model / "tokenizer", args.work_dir / name, dirs_exist_ok=True)
        found["kohya"] = [args.kohya_python, args.kohya / "sdxl_train_network.py", *run, *own]
    return {name: command for name, command in found.items() if not args.only or re.search(args.only, name)}


def measure(command: list[Any], args: argparse.Namespace, timeout: float | None = None) -> dict[str, Any]:
    result, output = args.work_dir / "result.json", args.work_dir / "output"
    result.unlink(missing_ok=True)
    shutil.rmtree(output, ignore_errors=True)
    python = PYTHON if command[0] == sys.executable else command[:1]
    probe = [*python, ROOT / "benchmarks" / "probe.py", result, 2 + args.warmup + args.steps, *command[1:]]
    process = subprocess.run(
        list(map(str, probe)), capture_output=True, text=True, errors="replace", cwd=args.work_dir, timeout=timeout
    )
    if not result.exists():
        return {"failed": (process.stderr.strip().splitlines() or [f"exit code {process.returncode}"])[-1]}
    measured = json.loads(result.read_text())
    measured["seconds"] = measured["seconds"][args.warmup :]
    if estimate := re.search(r"in about ([\d.]+) GiB", process.stdout):
        measured["estimate"] = float(estimate[1])
    if (metrics := output / "metrics.jsonl").exists():
        measured["metrics"] = [json.loads(line) for line in metrics.read_text().splitlines()]
    return measured


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument(
        "--size", choices=("pocket", "mid", "real"), default="mid", help="real takes 13 GB of disk, or 7 in half."
    )
    parser.add_argument("--resolution", type=int, default=256)
    parser.add_argument("--mixed_precision", choices=("no", "fp16", "bf16"), default="no")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=4, help="Timed steps in each round.")
    parser.add_argument("--warmup", type=int, default=0, help="Untimed steps after the first.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--images", type=Path, help="A folder of photos; by default, drawn shapes.")
    parser.add_argument("--variant", action="append", default=[], help="Also time ours with these flags: --variant=...")
    parser.add_argument("--only", help="Time only the contenders whose names match this pattern.")
    parser.add_argument(
        "--gpu", action="store_true", help="Real size, 1024 px, bf16 or else fp16, and each CUDA path against eager."
    )
    for peer in ("diffusers", "kohya"):
        parser.add_argument(
            f"--{peer}", type=lambda path: Path(path).resolve(), help=f"A checkout of {peer}, for lora."
        )
        parser.add_argument(f"--{peer}_python", default=sys.executable, help="The interpreter that has its packages.")
    parser.add_argument(
        "--like_kohya",
        choices=EQUAL_TO_KOHYA,
        help="Ours adapts kohya's layers; `text` adds the text encoders and 225 tokens. The others adapt attention.",
    )
    parser.add_argument("--models", type=Path, default=ROOT / "build", help="Where the random models are kept.")
    parser.add_argument("--json", type=Path, help="Write every measurement here, with operator counts by name.")
    wants_gpu = parser.parse_args(argv).gpu
    device = devices.resolve_device("cuda" if wants_gpu else None)
    if wants_gpu:
        precision = "bf16" if devices.has_bf16(device) else "fp16"
        parser.set_defaults(size="real", resolution=1024, mixed_precision=precision, steps=10, warmup=3, rounds=1)
    args = parser.parse_args(argv)
    if args.kohya and not args.like_kohya:
        parser.error("--kohya needs --like_kohya, so that both do the same work")
    args.device, args.models = device.type, args.models.resolve()
    return args


def main() -> None:
    args = parse_arguments()
    device, model = torch.device(args.device), random_model(args.size, args.mixed_precision, args.models)
    rate, everything = matmul_rate(device, DTYPES[args.mixed_precision]), {}
    devices.release_memory(device)
    print(f"{devices.describe(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"{args.size} size, {args.resolution} px, precision {args.mixed_precision}, matmul {rate / 1e9:,.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as work_dir:
        args.work_dir = Path(work_dir)
        data = square_images(args.images, args.resolution, args.work_dir / "data")
        for method in args.scripts:
            commands = contenders(method, args, model, data)
            results: dict[str, list[dict[str, Any]]] = {name: [] for name in commands}
            for _ in range(args.rounds):
                for name, command in commands.items():
                    results[name].append(measure(command, args))
            everything[method] = results
            print(f"\n{SCRIPTS[method]}\n\n{table(results, rate)}", flush=True)
            if args.json:
                args.json.write_text(json.dumps(everything, indent=1))
    tolerance = TOLERANCE[DTYPES[args.mixed_precision]]
    if found := [
        f"{method}: {fault}" for method, results in everything.items() for fault in faults(results, tolerance)
    ]:
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    with clear_errors():
        main()
