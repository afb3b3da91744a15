"""Running the scripts on the pocket model, and reading what they leave."""

import contextlib
import csv
import gc
import importlib
import json
import os
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import diffusers
import pytest
import torch
from accelerate.state import AcceleratorState
from PIL import ImageOps
from safetensors.torch import load_file

from benchmarks.step import SCRIPTS as SCRIPT_FILES
from train_utils import AutocastManager
from train_utils.data import TrainingData
from train_utils.models.base import BaseModel
from train_utils.models.locate import POCKET_MODEL
from train_utils.options import parse_options
from train_utils.pocket.demos import scenes
from train_utils.run.session import Run

from . import standin

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = {name: file.removesuffix(".py") for name, file in SCRIPT_FILES.items()}
SIZES = [(64, 64), (128, 32), (70, 70), (32, 128), (96, 96)]
LORA_FILE = "pytorch_lora_weights.safetensors"
only_posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals, modes or links")


def script(name):
    return importlib.import_module(SCRIPTS[name])


def make_dataset(folder, sizes=SIZES):
    for target in (folder, folder.with_name("paired"), folder.with_name("class")):
        target.mkdir(parents=True, exist_ok=True)
    for index, (scene, size) in enumerate(zip(scenes(len(sizes), seed=9), sizes, strict=True)):
        scene.paint().resize(size).save(folder / f"p{index}.png")
        (folder / f"p{index}.txt").write_text(f"{scene.caption}, toy, photo")
        scene.mask().resize(size).save(folder.with_name("paired") / f"p{index}.png")
        ImageOps.flip(scene.paint()).save(folder.with_name("class") / f"c{index}.png")
    return folder


def split(line):
    """As a POSIX shell does, but the backslashes of Windows' paths stay."""
    return shlex.split(line.replace("\\", "/") if os.name == "nt" else line)


def need_standin(device):
    try:
        standin.build(device)
    except standin.Unavailable as reason:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(str(reason))


def flags_for(name, data, out, extra="", *, validate=False):
    """Later flags override earlier ones."""
    paired = data.with_name("paired")
    flags = f"--pretrained_model_name_or_path pocket --resolution 64 --train_data_dir {shlex.quote(str(data))}"
    flags += f" --output_dir {out} --max_train_steps 3 --learning_rate 1e-3 --report_to none --device cpu"
    flags += " --checkpointing_steps 0 --dataloader_num_workers 0"
    if name in ("controlnet", "t2i_adapter"):
        flags += f" --conditioning_data_dir {paired}" + validate * f" --validation_image {paired / 'p0.png'}"
    if name == "instruct_pix2pix":
        flags += f" --original_image_data_dir {paired}" + validate * f" --val_image_url_or_path {paired / 'p0.png'}"
    flags += validate * " --validation_prompt 'a red circle' --num_validation_images 1 --validation_inference_steps 2"
    return split(f"{flags} {extra}")


def prior(data):
    folder = data.with_name("class")
    return f"--with_prior_preservation --class_prompt 'a toy' --class_data_dir {folder} --num_class_images 3"


def spare_the_collector():
    """A run collects garbage whenever it releases a model. Walking all imported modules each time is half its cost."""
    gc.collect()
    gc.freeze()


def run_main(name, argv, defaults=None):
    spare_the_collector()
    AcceleratorState._reset_state(reset_partial_state=True)
    opts = parse_options(script(name).Options, argv, defaults=defaults)
    script(name).main(opts)
    return Path(opts.output_dir)


def train(name, data, out, extra="", *, validate=False):
    return run_main(name, flags_for(name, data, out, extra, validate=validate))


def run_copy(name, edits, data, out, extra=""):
    """Trains with a copy of the script in which each (old, new) pair of `edits` is replaced."""
    code = (ROOT / SCRIPT_FILES[name]).read_text()
    for old, new in edits:
        assert code.count(old) == 1
        code = code.replace(old, new)
    Path("my_script.py").write_text(code)
    AcceleratorState._reset_state(reset_partial_state=True)
    with (
        patch.object(sys, "argv", ["my_script.py", *flags_for(name, data, out, extra)]),
        patch("train_utils.console.clear_errors", contextlib.nullcontext),
    ):
        runpy.run_path("my_script.py", run_name="__main__")
    return Path(out)


def load_data(data, extra="", name="lora", **arguments):
    opts = parse_options(script(name).Options, flags_for(name, data, "out", extra))
    return TrainingData(BaseModel(opts, AutocastManager(opts.mixed_precision, "cpu")), **arguments)


def encoded(folder, extra="", **arguments):
    found = load_data(folder, extra, **arguments)
    found.encode()
    return found


def diffusers_flags():
    with (ROOT / "tests" / "data" / "diffusers_flags.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def both_passes(unet, batch=2, height=8, width=12, **arguments):
    """The output, and gradients for the adapters, the input and the text."""
    generator = torch.Generator().manual_seed(1)
    x, text, pooled = (
        torch.randn(s, generator=generator).requires_grad_()
        for s in [(batch, 4, height, width), (batch, 77, 64), (batch, 32)]
    )
    output = unet(
        x, 500, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": torch.ones(batch, 6)}, **arguments
    ).sample
    gradients = torch.autograd.grad(
        output.square().mean(), [x, text, *(p for p in unet.parameters() if p.requires_grad)], allow_unused=True
    )
    return [output, *(gradient for gradient in gradients if gradient is not None)]


def spy_on_updater(monkeypatch, name, before=None):
    """Returns a list that gets each run's Updater. `before` sees the model just ahead of that."""
    module, seen = script(name), []
    real = importlib.import_module("train_utils.run.updater").Updater

    def make(run, data, model):
        if before:
            before(model)
        seen.append(real(run, data, model))
        return seen[-1]

    monkeypatch.setattr(module, "Updater", make)
    return seen


def with_third_step_inside(context, monkeypatch):
    real = Run.steps

    def steps(run, total):
        for step in real(run, total):
            with context if step == 3 else contextlib.nullcontext():
                yield step

    monkeypatch.setattr(Run, "steps", steps)


def metrics(out, key=None):
    rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    return rows if key is None else [row.get(key) for row in rows]


def weights(out):
    names = (LORA_FILE, "diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.safetensors")
    return load_file(next(path for name in names if (path := Path(out, name)).exists()))


def assert_same_bits(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []


def flat(tensors):
    return torch.cat([tensors[key].detach().flatten().float().cpu() for key in sorted(tensors)])


def relative(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def pipeline(kind="StableDiffusionXLPipeline", source=POCKET_MODEL, **parts):
    pipe = getattr(diffusers, kind).from_pretrained(source, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def latents_of(pipe, prompt="a red circle", **arguments):
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt, num_inference_steps=2, generator=generator, output_type="latent", **arguments).images


def command(*parts, env=None, **options):
    environment = {**os.environ, **(env or {})}
    return subprocess.run(
        list(map(str, parts)), capture_output=True, text=True, env=environment, timeout=900, **options
    )


def succeed(*parts, **options):
    result = command(*parts, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
