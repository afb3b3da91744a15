"""The CUDA branches against the CPU. They use a real card where there is one; test_standin.py runs them elsewhere."""

import json
import platform
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.probe import OperatorCount
from train_utils import AutocastManager, TrainingError
from train_utils.commands.doctor.main import main as doctor
from train_utils.loading import loader
from train_utils.models import BaseModel
from train_utils.optimization.engine import Engine
from train_utils.precision import devices
from train_utils.precision.attention_backends import BACKENDS, is_available, use_backend
from train_utils.speed import projection, quantization

from . import cuda_standin
from .support import METHODS, SCRIPTS, attention_kernels, metrics, prior, script, train, with_third_step_inside
from .test_accelerator import STEPS_FOLLOW_GRADIENTS, Waits, assert_weights_changed_as_on_the_cpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA card here; see test_standin.py")
only_standin = pytest.mark.skipif(not cuda_standin.is_installed(), reason="needs the stand-in's own refusals")
COMMON = f"--max_train_steps 3 --train_batch_size 2 {STEPS_FOLLOW_GRADIENTS}"


@pytest.fixture
def check(data, reference, capsys):
    """Start-up, steps, validation, a checkpoint, resuming and the export, against the CPU in fp32."""

    def run(name, precision, flags="", on_the_card=""):
        if precision == "bf16" and not devices.has_bf16(torch.device("cuda")):
            pytest.skip("this card has no bf16")
        own = f"{COMMON} {flags} --device cuda --mixed_precision {precision} --checkpointing_steps 2 {on_the_card}"
        train(name, data, "out", f"{own} --max_train_steps 2")
        out = train(name, data, "out", f"{own} --resume_from_checkpoint latest", validate=True)
        assert "failed" not in capsys.readouterr().err and (out / "validation" / "step-000003-p0-0.png").exists()
        on_cpu = reference(name, f"{COMMON} {flags}")
        for key in ("loss", "grad_norm"):
            expected = metrics(on_cpu, key)  # A tiny gradient is a difference of large terms, which bf16 rounds.
            assert metrics(out, key) == pytest.approx(expected, rel=0.1, abs=0.01 * max(expected))
        assert metrics(out, "loss_scale") == [65536.0 if precision == "fp16" else None] * 3
        assert_weights_changed_as_on_the_cpu(out, reference, name, f"{COMMON} {flags}", precision)

    return run


def test_the_check_fails_when_the_card_learns_nothing(check):
    with pytest.raises(AssertionError, match="changed otherwise"):
        check("lora", "fp16", on_the_card="--learning_rate 0")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", METHODS)
def test_every_script(name, precision, data, check):
    check(name, precision, {"lora": "--train_text_encoder", "dreambooth": prior(data)}.get(name, ""))


@pytest.mark.parametrize(
    ("name", "precision", "flags"),
    [
        ("lora", "fp16", "--frozen_dtype fp8 --lora_targets convolutions"),
        ("lora", "bf16", "--frozen_dtype fp8 --no_fusion --gradient_checkpointing"),
        ("controlnet", "bf16", "--frozen_dtype fp8 --use_8bit_adam"),
        ("lora", "fp16", "--use_8bit_adam --rank 64 --use_ema"),
    ],
)
def test_fp8_storage_and_8bit_adam(name, precision, flags, check):
    if "8bit" in flags:
        pytest.importorskip("bitsandbytes")
    check(name, precision, flags)


@only_standin
def test_a_card_without_bf16_trains_in_fp16_and_refuses_bf16_at_once(data, check, monkeypatch):
    with cuda_standin.card_without_bf16():
        check("lora", "fp16", "--frozen_dtype bf16")
        monkeypatch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("weights were loaded"))
        for flag in ("mixed_precision", "vae_precision", "prior_generation_precision"):
            with pytest.raises(TrainingError, match="this GPU has no bf16"):
                train("dreambooth", data, "no", f"--device cuda {prior(data)} --class_data_dir drawn --{flag} bf16")


def _fp32_norm(norm, x):
    return torch.nn.functional.layer_norm(x.float(), norm.weight.shape)


def _scaled_before_widening(weight, scale, dtype):
    return weight.abs().to(dtype) * scale if weight.is_cuda else weight.to(dtype) * scale


def _norm_of_scaled_gradients(engine, real=Engine.gradient_norm):
    return real(engine) * engine.loss_scale()


PLANTED = {  # What is replaced, with what, under which flags, and the failure.
    "a tensor left on the host": (loader, "send", lambda tensor, _: tensor, "", "same device"),
    "fp32 reaching a half product": (projection.Norm, "__call__", _fp32_norm, "", "mixed dtypes"),
    "gradients left scaled": (Engine, "gradient_norm", _norm_of_scaled_gradients, "", "approx"),
    "arithmetic in fp8": (
        quantization,
        "widen",
        _scaled_before_widening,
        "--frozen_dtype fp8",
        "not implemented for fp8",
    ),
    "8-bit state resumed on the host": (
        Engine,
        "_place",
        lambda _, __, whole: whole,
        "--use_8bit_adam",
        "from the host|same device",
    ),
    "bf16 on a card without it": (AutocastManager, "check_dtype", lambda *_: None, "--vae_precision bf16", "no bf16"),
}


@only_standin
@pytest.mark.parametrize("fault", PLANTED)
def test_the_check_fails_on_a_planted_fault(fault, check, monkeypatch):
    *replacement, flags, failure = PLANTED[fault]
    monkeypatch.setattr(*replacement)
    monkeypatch.setattr("bitsandbytes.optim.AdamW8bit.to_gpu", lambda _: None)  # It would mend one of the faults,
    monkeypatch.setattr("train_utils.speed.proof.Proof.holds", lambda *_: True)  # and this would avoid another.
    card = cuda_standin.card_without_bf16() if "bf16" in flags else nullcontext()
    with card, pytest.raises((RuntimeError, AssertionError), match=failure):
        check("lora", "fp16", flags)


class BlockingCopies(Waits):
    """Also counts copies from the host that wait for the work already queued."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten._to_copy.default:
            self.count += args[0].is_cpu and result.is_cuda and not kwargs.get("non_blocking")
        return result


@pytest.mark.parametrize(("name", "is_planted"), [*((name, False) for name in SCRIPTS), ("lora", True)])
def test_a_step_waits_only_to_read_its_loss(name, is_planted, data, monkeypatch):
    waits, tolist, loss = BlockingCopies(), torch.Tensor.tolist, script(name).compute_loss
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: tolist(tensor.cpu()))  # So that the mode sees it.
    if is_planted:
        monkeypatch.setattr(script(name), "compute_loss", lambda *a, **k: loss(*a, **k) * torch.ones(1).cuda())
    with_third_step_inside(waits, monkeypatch)
    train(name, data, "out", "--device cuda --mixed_precision fp16")
    assert waits.count == 1 + is_planted


def test_an_operator_with_a_kernel_of_its_own_is_counted_once():
    x, counter = torch.ones(3, device="cuda", requires_grad=True), OperatorCount()
    y = torch.nn.functional.silu(x)
    with counter:
        torch.autograd.grad(y, x, y)
    assert counter.counts == {"silu_backward": 1}


class Tf32Convolutions(TorchDispatchMode):
    """cuDNN's default on Ampere and later: fp32 inputs keep 10 bits of mantissa."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_convolution = func.overloadpacket.__name__.startswith("convolution")
        if is_convolution and torch.backends.cudnn.allow_tf32 and args[0].is_cuda and args[0].dtype == torch.float32:
            args = [(a.view(torch.int32) & -8192).view(a.dtype) if torch.is_tensor(a) else a for a in args]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("turns_it_off", [True, False])
def test_the_doctor_is_not_misled_by_tf32(turns_it_off, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    if not turns_it_off:
        monkeypatch.setattr(devices, "without_tf32", nullcontext)
    with Tf32Convolutions():
        assert doctor(["--json", "report.json"]) == (0 if turns_it_off else 1)
    assert ("fp32" in json.loads(Path("report.json").read_text())["working"]) == turns_it_off
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("system", "release", "own_setting", "expected"),
    [
        ("Windows", "11", "", [(7 - 0.25) / 8]),
        ("Linux", "6.6.87.2-microsoft-standard-WSL2", "", [(7 - 0.25) / 8]),
        ("Linux", "6.8.0", "", ["expandable_segments:True"]),
        ("Linux", "6.8.0", "max_split_size_mb:128", []),
    ],
)
def test_the_allocator_stays_in_the_card_on_windows_and_expands_elsewhere(system, release, own_setting, expected):
    settings = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "system", lambda: system)
        patch.setattr(platform, "release", lambda: release)
        patch.setenv("PYTORCH_CUDA_ALLOC_CONF", own_setting)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (7 << 30, 8 << 30))
        patch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        patch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: settings.append(share))
        patch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
        devices.configure_allocator(torch.device("cuda"))
    assert settings == expected


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_attention_backend_runs_or_is_refused(backend, data, request):
    card = torch.device("cuda")
    request.addfinalizer(lambda: use_backend("auto", card, torch.float16))
    flags = f"--device cuda --mixed_precision fp16 --gradient_checkpointing --attention_backend {backend}"
    if not is_available(backend, card, torch.float16):
        with pytest.raises(TrainingError, match=f"{backend} is not available on cuda in fp16; use one of: auto.* math"):
            train("lora", data, "out", flags)
        return
    kernels = set()
    with pytest.MonkeyPatch.context() as patch:

        @contextmanager
        def recording():
            with attention_kernels() as seen:
                yield
            kernels.update(seen)

        with_third_step_inside(recording(), patch)
        train("lora", data, "out", flags, validate=True)  # The VAE decodes in fp32, which only some backends can.
    assert backend in kernels


def test_a_vgpu_that_refuses_expandable_segments_trains_with_fixed_ones(data, monkeypatch, capsys):
    settings = []

    class Driver(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if getattr(result, "is_cuda", False) and settings[-1:] == ["expandable_segments:True"]:
                raise RuntimeError("CUDA driver error: operation not supported")
            return result

    monkeypatch.setattr(devices, "_has_windows_driver", lambda: False)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    with Driver():
        out = train("lora", data, "out", "--device cuda --max_train_steps 1")
    assert settings == ["expandable_segments:True", "expandable_segments:False"] and metrics(out, "loss")[0] > 0
    assert "no expandable segments (CUDA driver error: operation not supported)" in capsys.readouterr().out
