"""Running the scripts on the pocket model, and reading what they leave."""

import contextlib
import csv
import gc
import hashlib
import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.step import SCRIPTS as SCRIPT_FILES
from train_utils import AutocastManager
from train_utils.batches import TrainingData
from train_utils.commands.from_kohya.main import main as from_kohya
from train_utils.memory.budget import MemoryBudget
from train_utils.models import BaseModel
from train_utils.models.locate import POCKET_MODEL
from train_utils.optimization import prepare
from train_utils.options import parse_options
from train_utils.pocket.demos import scenes
from train_utils.run import Run

from . import standin
from .preloaded import Process

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = {name: file.removesuffix(".py") for name, file in SCRIPT_FILES.items()}
EXAMPLES = {name: f"examples.train_sdxl_{name}" for name in ("dpo", "inpainting", "slider")}
METHODS = SCRIPTS | EXAMPLES
RELEASED = ROOT / "tests" / "data" / "scripts-0ccda05"
SIZES = [(64, 64), (128, 32), (70, 70), (32, 128), (96, 96)]
LORA_FILE = "pytorch_lora_weights.safetensors"
AS_A_REAL_MODEL = f"--pretrained_model_name_or_path {shlex.quote(str(POCKET_MODEL))}"  # Its tokens are counted.
only_posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals, modes or links")


def script(name):
    return importlib.import_module(METHODS[name])


def make_dataset(folder, sizes=SIZES):
    for target in (folder, folder.with_name("paired"), folder.with_name("class")):
        target.mkdir(parents=True, exist_ok=True)
    for index, (scene, size) in enumerate(zip(scenes(len(sizes), seed=9), sizes, strict=True)):
        scene.paint().resize(size).save(folder / f"p{index}.png")
        (folder / f"p{index}.txt").write_text(f"{scene.caption}, toy, photo")
        scene.mask().resize(size).save(folder.with_name("paired") / f"p{index}.png")
        ImageOps.flip(scene.paint()).save(folder.with_name("class") / f"c{index}.png")
    if sizes == SIZES:  # The stored results are for these very files, and other versions of Pillow resize differently.
        for name, target in (("images", folder), *((name, folder.with_name(name)) for name in ("paired", "class"))):
            shutil.copytree(
                ROOT / "tests" / "data" / "shapes" / name, target, dirs_exist_ok=True, copy_function=shutil.copyfile
            )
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
    paired = Path(data).parent / "paired"
    flags = f"--pretrained_model_name_or_path pocket --resolution 64 --train_data_dir {shlex.quote(str(data))}"
    flags += f" --output_dir {out} --max_train_steps 3 --learning_rate 1e-3 --report_to none --device cpu"
    flags += " --checkpointing_steps 0 --dataloader_num_workers 0"
    if name in ("controlnet", "t2i_adapter"):
        flags += f" --conditioning_data_dir {paired}" + validate * f" --validation_image {paired / 'p0.png'}"
    if name == "instruct_pix2pix":
        flags += f" --original_image_data_dir {paired}" + validate * f" --val_image_url_or_path {paired / 'p0.png'}"
    if name == "dpo":
        flags += f" --rejected_data_dir {paired} --beta_dpo 20"
    if name == "inpainting":
        flags += validate * f" --validation_image {Path(data) / 'p0.png'}"
    if name == "slider":
        flags += " --prompt 'a red circle on grey' 'a square' --positive 'a red circle on white' 'a yellow square'"
        flags += " --negative 'a red circle on black' 'a blue square' --denoising_steps 2"
    flags += validate * " --validation_prompt 'a red circle' --num_validation_images 1 --validation_inference_steps 2"
    if "--control_from" in extra:
        flags = flags.replace(f" --conditioning_data_dir {paired}", "")
    if name == "slider" or "--train_data_dir" in extra:  # A second one would be an error.
        flags = flags.replace(f"--train_data_dir {shlex.quote(str(data))}", "")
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


def without_comments(code):
    return re.sub(r"^ *# .*\n|  # .*", "", code, flags=re.MULTILINE)


def edited(name, edits, folder=ROOT):
    """The path of a copy of the script in which each (old, new) pair of `edits` is replaced. Comments do not count."""
    code = without_comments((folder / script_path(name).relative_to(ROOT)).read_text())
    for old, new in (map(without_comments, edit) for edit in edits):
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    path = Path(f"my_script_{len(list(Path().glob('my_script_*')))}.py")
    path.write_text(code)
    return path.resolve()


def run_copy(name, edits, data, out, extra="", *, validate=False, folder=ROOT, as_typed=False, **names):
    """Trains with an edited copy. `names` become its globals, through which an edit can hand things to the test.

    Errors reach the test, unless `as_typed` lets the script turn them into a message.
    """
    path = edited(name, edits, folder)
    spare_the_collector()
    AcceleratorState._reset_state(reset_partial_state=True)
    with (
        patch.object(sys, "argv", [path.name, *flags_for(name, data, out, extra, validate=validate)]),
        contextlib.nullcontext() if as_typed else patch("train_utils.console.clear_errors", contextlib.nullcontext),
    ):
        runpy.run_path(str(path), names, run_name="__main__")
    return Path(out)


def base_model(opts, precision=None):
    precision = precision or AutocastManager(opts.mixed_precision, "cpu")
    return BaseModel(opts, precision, MemoryBudget(opts, precision))


def load_data(data, extra="", name="lora", **arguments):
    opts = parse_options(script(name).Options, flags_for(name, data, "out", extra))
    return TrainingData(opts, base_model(opts), **arguments)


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

    def spy(run, data, model, *others):
        if before:
            before(model)
        seen.append(prepare(run, data, model, *others))
        return seen[-1]

    monkeypatch.setattr(module, "prepare", spy)
    return seen


def is_probe(batch):
    """Whether the batch is for a check or the measurement before training, and not for a step."""
    return "probe" in batch.places[0]


def skip_probes(monkeypatch):
    """Without the checks of the objective: they call the loss and the model too, and notice a mislabelled model."""
    monkeypatch.setattr("train_utils.evaluation.validation.check_objective", lambda *_: None)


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


def tensor_hash(path):
    """A LoRA's hash as A1111 writes it: of all that follows the header."""
    content = Path(path).read_bytes()
    return hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()[:12]


def sample_losses(out):
    return [json.loads(line) for line in Path(out, "private", "losses.jsonl").read_text().splitlines()]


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


def succeeded(result):
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]
    return result


def succeed(*parts, **options):
    return succeeded(command(*parts, **options))


def python(*arguments, env=None):
    """As `command(sys.executable, ...)`, without the seconds that importing takes."""
    return Process(*arguments, env=env).finish()


def script_path(name):
    return ROOT / f"{METHODS[name].replace('.', '/')}.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


def recipe(title, page="customizing.md"):
    """The edits under that heading in the docs."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    return [
        tuple("".join(line[1:] for line in block.splitlines(True) if line[0] != skip) for skip in "+-")
        for block in re.findall(r"```diff\n(.*?)```", section, re.DOTALL)
    ]


@contextlib.contextmanager
def recorded_updates():
    """Yields a list that gets each update's weights from before it, and its gradients."""
    updates = []

    def record(optimizer, *_):
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        updates.append(([p.detach().clone() for p in own], [p.grad.clone() for p in own]))

    with register_optimizer_step_pre_hook(record):
        yield updates


def replayed(updates, make_optimizer, make_scheduler=None):
    """The weights that a plain loop gives with the same gradients."""
    parameters = [torch.nn.Parameter(weight.clone()) for weight in updates[0][0]]
    optimizer = make_optimizer(parameters)
    scheduler = make_scheduler and make_scheduler(optimizer)
    for _, gradients in updates:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return joined(parameters)


def joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def trained(updater):
    return joined(parameter for parameter in updater.module.parameters() if parameter.requires_grad)


def image_by_the_card(out):
    """With validation's settings in these tests."""
    code = re.search(r"```python\n(.*?)```", Path(out, "README.md").read_text(), re.DOTALL)[1]
    code = re.sub(r", (num_inference_steps|guidance_scale)=\d+", "", code)
    settings = "num_inference_steps=2, guidance_scale=5, generator=torch.Generator().manual_seed(0)"
    exec(code.replace(").images[0]", f", {settings}).images[0]"), scope := {"torch": torch})
    return np.array(scope["image"], int)


def score_model(name, *, is_required):
    """The folder of a default model, downloaded into the user's own cache if it is not there."""
    code = f"from train_utils.models.locate import Repository; r = Repository({name!r}, '', cache_dir=%r)"
    code = code % os.environ["USERS_HUB_CACHE"] + "; r.weight_files(''); print(r.configs())"
    result = command(sys.executable, "-c", code, env={"HF_HUB_OFFLINE": "0"}, cwd=ROOT)
    if result.returncode:
        (pytest.fail if is_required and os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(result.stderr[-300:])
    return result.stdout.strip()


def pixels(path):
    with Image.open(path) as image:
        return np.array(image, int)


def validation_image(out, step, prompt=0):
    return pixels(Path(out, "validation", f"step-{step:06d}-p{prompt}-0.png"))


def translated(flags, kohya_script="sdxl_train_network.py"):
    """The options that a kohya command becomes, through the file that the translator writes."""
    path = f"translated-{len(list(Path().glob('translated-*')))}.toml"
    from_kohya([path, kohya_script, *split(flags)])
    name = re.match(r"# For (\w+)\.py", Path(path).read_text())[1]
    return parse_options(importlib.import_module(name).Options, ["--config", path])


def make_tagged_dataset():
    """`set/images` and `model` in the working directory, with captions that the releases read in another way."""
    folder = make_dataset(Path("set", "images"))
    for index in range(len(SIZES)):
        (folder / f"p{index}.txt").write_text(r"saber \(fate\), wow!, " + "a red circle, " * 10 * index)
    shutil.copytree(POCKET_MODEL, "model")
    return folder


@contextlib.contextmanager
def attention_kernels():
    """Yields a set that afterwards holds the attention backends whose kernels ran inside, by torch's profiler."""
    kernels = set()
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        yield kernels
    names = {event.name() for event in profile.kineto_results.events()}
    names = {name for name in names if name.startswith("aten::_scaled_dot_product")}
    kernels.update(backend for backend in ("flash", "efficient", "cudnn", "math") if backend in " ".join(names))
