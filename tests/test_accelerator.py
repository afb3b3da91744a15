"""The GPU against the CPU. They use CUDA or MPS where there is one; test_standin.py runs them everywhere else."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from train_utils import AutocastManager, TrainingError, log_validation, unify_attention_dtypes
from train_utils.batches import training_data
from train_utils.commands.doctor.main import main as doctor
from train_utils.evaluation import live_sampler
from train_utils.models import BaseModel
from train_utils.precision import attention, devices
from train_utils.precision.devices import resolve_device
from train_utils.speed import fused_unet

from .support import METHODS, flat, metrics, prior, relative, spy_on_updater, train, weights, with_third_step_inside
from .test_public_functions import ORIGINAL_ERROR, lora_pipeline, make_queries_fp32, plain_loss, trainable

DEVICE = resolve_device().type
MODES = {"fp32": "", "fp16": "--mixed_precision fp16", "fp16 without autocast": "--mixed_precision fp16 --no_autocast"}
# With its usual epsilon, Adam turns the rounding of a tiny gradient into a full step in either direction.
STEPS_FOLLOW_GRADIENTS = "--learning_rate 1e-3 --adam_epsilon 1e-2 --adam_weight_decay 0"
CHANGE_TOLERANCE = {"no": 0.001, "fp16": 0.1, "bf16": 0.2}  # A run that learns nothing is off by 1.

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="no GPU here; see test_standin.py")
only_mps = pytest.mark.skipif(DEVICE != "mps", reason="about Apple silicon")


def assert_weights_changed_as_on_the_cpu(out, reference, name, flags, precision):
    """A few steps change the weights by far less than 1%, so comparing the weights themselves would pass any run."""

    def change(folder, precision):  # A new adapter starts rounded to the precision of the layer that it adapts.
        start = reference(name, f"{flags} --mixed_precision {precision} --learning_rate 0 --max_train_steps 1")
        return flat(weights(folder)) - flat(weights(start))

    error = relative(change(out, precision), change(reference(name, flags), "no"))
    print(f"change error: {name} {precision} {error:.2g}")
    assert error < CHANGE_TOLERANCE[precision], "the weights have changed otherwise than on the CPU"


@pytest.fixture(autouse=True)
def _exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", METHODS)
def test_each_mode_agrees_with_the_cpu_through_validation_and_resume(name, data, reference):
    own = {
        "lora": "--train_text_encoder",
        "dreambooth": prior(data),
        "instruct_pix2pix": "--conditioning_dropout_prob 0.1",
    }.get(name, "")
    extra = (
        f"--max_train_steps 4 {STEPS_FOLLOW_GRADIENTS} --train_batch_size 2 --gradient_checkpointing --use_ema {own}"
    )
    on_cpu = reference(name, extra)
    for index, (mode, flags) in enumerate(MODES.items()):
        flags = f"{extra} {flags} --device {DEVICE} --checkpointing_steps 2 --resume_from_checkpoint latest"
        train(name, data, index, f"{flags} --max_train_steps 2", validate=True)
        out = train(name, data, index, f"{flags} --dataloader_num_workers 2", validate=True)
        assert (out / "validation" / "step-000004-p0-0.png").exists()
        for key in ("loss", "grad_norm"):
            assert metrics(out, key) == pytest.approx(metrics(on_cpu, key), rel=1e-3 if mode == "fp32" else 0.1)
        assert_weights_changed_as_on_the_cpu(out, reference, name, extra, "no" if mode == "fp32" else "fp16")


@pytest.mark.parametrize("mode", MODES)
def test_dropout_is_replayed_in_checkpointing_and_on_resume(mode, data):
    flags = f"--device {DEVICE} {MODES[mode]} --lora_dropout 0.5 --learning_rate 1e-2 --max_train_steps 4"
    kept = train("lora", data, "kept", flags)
    flags += " --gradient_checkpointing --checkpointing_steps 2 --resume_from_checkpoint latest"
    train("lora", data, "checkpointed", f"{flags} --max_train_steps 2")
    checkpointed = train("lora", data, "checkpointed", flags)
    assert metrics(checkpointed, "grad_norm") == pytest.approx(
        metrics(kept, "grad_norm"), rel=1e-4 if mode == "fp32" else 1e-2
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "extra",
    [
        "--use_dora --random_crop --shuffle_caption",
        "--adapter_type lokr --lora_targets convolutions",
        "--train_full_unet --train_text_encoder",
    ],
)
def test_class_images_and_other_adapters(extra, mode, data, capsys):
    flags = f"--device {DEVICE} {MODES[mode]} {prior(data)} --class_data_dir drawn --validation_split 0.2"
    out = train(
        "dreambooth",
        data,
        "out",
        f"{flags} {extra} --noise_offset 0.1 --max_train_steps 2 --train_batch_size 8",
        validate=True,
    )
    assert [np.array(Image.open(path)).std() > 0 for path in Path("drawn").iterdir()] == [True] * 3
    assert metrics(out, "held_out_loss")[-1] > 0 and metrics(out, "grad_norm")[-1] > 0
    assert "failed" not in capsys.readouterr().err


class Waits(TorchDispatchMode):
    """Counts the reads from the device, each of which waits for it."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        from_device = any(isinstance(arg, torch.Tensor) and arg.device.type == DEVICE for arg in args)
        to_host = result.is_cpu if isinstance(result, torch.Tensor) else isinstance(result, bool | int | float)
        self.count += from_device and (to_host or func is torch.ops.aten.nonzero.default)
        return result


@pytest.mark.parametrize("extra", ["", "--mixed_precision fp16 --use_ema --snr_gamma 5 --debug_loss"])
def test_a_step_waits_for_the_device_once(extra, data, monkeypatch):
    waits, real = Waits(), torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: real(tensor.cpu()))  # So that the mode sees it.
    with_third_step_inside(waits, monkeypatch)
    train("lora", data, "out", f"--device {DEVICE} --gradient_accumulation_steps 2 {extra}")
    assert waits.count == 1


def test_the_original_error_under_checkpointing():
    pipe = lora_pipeline(torch.float16, DEVICE)
    make_queries_fp32(pipe.unet)
    pipe.unet.enable_gradient_checkpointing()
    with pytest.raises(RuntimeError, match=ORIGINAL_ERROR if DEVICE == "cuda" else None):
        plain_loss(pipe, torch.float16)
    unify_attention_dtypes(pipe.unet)
    plain_loss(pipe, torch.float16).backward()
    assert flat(dict(enumerate(p.grad for p in trainable(pipe)))).norm() > 0


def test_a_script_survives_an_fp32_module_ahead_of_attention(data, monkeypatch):
    flags = f"--device {DEVICE} {MODES['fp16 without autocast']} --gradient_checkpointing"
    plain = train("lora", data, "plain", flags)
    spy_on_updater(monkeypatch, "lora", make_queries_fp32)
    assert metrics(train("lora", data, "hooked", flags), "grad_norm") == pytest.approx(
        metrics(plain, "grad_norm"), rel=1e-2
    )


def test_validation_alone_leaves_the_vae_in_fp32(tmp_path):
    pipe, precision = lora_pipeline(), AutocastManager("fp16", DEVICE)
    for model in (pipe.unet, pipe.vae, pipe.text_encoder, pipe.text_encoder_2):
        precision.prepare(model)
    images = log_validation(pipe, "a toy", step=0, output_dir=tmp_path, precision=precision, num_inference_steps=2)
    assert np.array(images[0][0]).std() > 0
    assert {p.dtype for p in [*pipe.vae.parameters(), *trainable(pipe)]} == {torch.float32}


def test_bf16(data, reference):
    # At batch 1, a sample of step 2 has a gradient that a change of one timestep moves by a third, also in float64.
    flags = f"{STEPS_FOLLOW_GRADIENTS} --train_batch_size 2"
    out = train("lora", data, "out", f"{flags} --device {DEVICE} --mixed_precision bf16 --allow_mps_bf16")
    assert metrics(out, "loss") == pytest.approx(metrics(reference("lora", flags), "loss"), rel=0.1)
    assert_weights_changed_as_on_the_cpu(out, reference, "lora", flags, "bf16")


@only_mps
@pytest.mark.parametrize(
    "how",
    [
        "--mixed_precision bf16",
        "--config bf16.toml",
        "--vae_precision bf16",
        "--frozen_dtype bf16",
        "--prior_generation_precision bf16",
        "",
    ],
)
def test_bf16_is_refused_however_it_is_asked_for(how, data, monkeypatch):
    Path("bf16.toml").write_text('mixed_precision = "bf16"')
    if not how:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    flags = f"{prior(data)} --class_data_dir drawn {how}"
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="bf16 is refused.*--allow_mps_bf16"):
        patch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("weights were loaded"))
        train("dreambooth", data, "out", f"{flags} --device auto")
    assert len(metrics(train("dreambooth", data, "out", f"{flags} --device cpu --validation_inference_steps 1"))) == 3


@only_mps
def test_old_macos_and_several_processes_are_refused(data, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, _minor: major <= 13)
    with pytest.raises(TrainingError, match="needs macOS 14"):
        train("lora", data, "out", "--device mps --mixed_precision bf16 --allow_mps_bf16")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TrainingError, match="several processes"):
        train("lora", data, "out", "--device auto")


@only_mps
@pytest.mark.parametrize("extra", ["", "--no_fusion --gradient_checkpointing"])
def test_attention_is_bounded_contiguous_and_equal(extra, data, monkeypatch):
    flags, seen, real = (
        f"--device mps --resolution 128 --no_buckets {extra}",
        [],
        torch.nn.functional.scaled_dot_product_attention,
    )
    whole = train("lora", data, "whole", flags)

    def record(query, key, value, *args, **kwargs):
        if query.requires_grad:
            seen.append((query.shape[:-1].numel() * key.shape[-2], all(t.is_contiguous() for t in (query, key, value))))
        return real(query, key, value, *args, **kwargs)

    monkeypatch.setattr(attention, "MAX_SCORES", 3000)
    monkeypatch.setattr(
        attention, "F", SimpleNamespace(scaled_dot_product_attention=record, linear=torch.nn.functional.linear)
    )
    chunked = train("lora", data, "chunked", flags)
    assert seen and all(scores <= 3000 and is_contiguous for scores, is_contiguous in seen)
    assert metrics(chunked, "grad_norm") == pytest.approx(metrics(whole, "grad_norm"), rel=1e-4)


@only_mps
def test_the_cache_is_released_after_validation_and_adamw_is_not_fused(data, monkeypatch):
    events, updaters = [], spy_on_updater(monkeypatch, "lora")
    real = live_sampler.sample_rows

    def sample_rows(*args, **options):
        images = real(*args, **options)
        events.append("sampled")
        return images

    monkeypatch.setattr(live_sampler, "sample_rows", sample_rows)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: events.append("released"))
    train("lora", data, "out", "--device mps --validation_steps 2", validate=True)
    assert " ".join(events).count("sampled released") == 3
    assert not updaters[0].optimizer.defaults["fused"]


class Reductions(TorchDispatchMode):
    longest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
            self.longest = max(self.longest, args[-1].shape[-2])
        return func(*args, **(kwargs or {}))


@only_mps
def test_no_product_sums_more_terms_than_an_m1_can(data, monkeypatch):
    assert devices.longest_reduction(torch.device("mps")) == 32_766
    flags = "--device mps --train_text_encoder --resolution 256 --no_buckets --train_batch_size 4 --max_train_steps 1"
    flags += " --random_crop"  # So that the VAE runs too.
    with Reductions() as free:
        whole = train("lora", data, "whole", flags.replace("mps", "cpu"))
    for module in (attention, fused_unet, training_data):  # The pocket model's sums are shorter than SDXL's.
        monkeypatch.setattr(module, "longest_reduction", lambda _: 800)
    with Reductions() as limited:
        cut = train("lora", data, "cut", flags)
    assert limited.longest <= 800 < free.longest
    assert metrics(cut, "grad_norm") == pytest.approx(metrics(whole, "grad_norm"), rel=1e-3)


@only_mps
def test_8bit_adam_is_refused(data):
    with pytest.raises(TrainingError, match="8-bit Adam does not run on mps"):
        train("lora", data, "out", "--device mps --use_8bit_adam")


class Planted(TorchDispatchMode):
    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_target = func.overloadpacket.__name__ == self.operator and result.device.type == DEVICE
        return result.mul_(1.5) if is_target else result


def test_the_doctor_passes_a_sound_device():
    assert doctor(["--json", "report.json"]) == 0
    report = json.loads(Path("report.json").read_text())
    assert set(MODES) <= set(report["working"])
    assert report["recommended"].startswith("--mixed_precision " + ("fp16" if DEVICE == "mps" else "bf16"))


@pytest.mark.parametrize(
    ("operator", "check", "where"),
    [
        ("gelu", "fp32 forward", "down_blocks.1.attentions.0.transformer_blocks.0.ff.net.0"),
        ("gelu_backward", "fp32 gradients", "up_blocks.1.attentions.1.transformer_blocks.0.attn2.to_out.0.lora_B"),
        ("log", "fp16 log", ""),
    ],
)
def test_the_doctor_finds_a_planted_wrong_operator(operator, check, where):
    with Planted(operator):
        assert doctor(["--json", "report.json"]) == 1
    finding = next(each for each in json.loads(Path("report.json").read_text())["findings"] if each["check"] == check)
    assert finding["status"] == "WRONG" and where in finding["detail"]


@only_mps
def test_an_attention_backend_that_mps_would_ignore_is_refused(data):
    with pytest.raises(TrainingError, match="flash is not available on mps in fp32; use one of: auto, math$"):
        train("lora", data, "out", "--device mps --attention_backend flash")
