"""`--attention_backend`, judged by the kernels that really ran."""

import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from train_utils import TrainingError
from train_utils.models import BaseModel
from train_utils.pocket.architecture import POCKET
from train_utils.precision import attention_backends
from train_utils.precision.attention_backends import use_backend

from .support import SCRIPTS, attention_kernels, both_passes, metrics, train
from .test_fast_paths import lora_unet, sped_up

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _automatic_afterwards():
    yield
    use_backend("auto", CPU, torch.float32)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("lora", "--train_text_encoder --gradient_checkpointing"),
        ("lora", "--train_text_encoder --gradient_checkpointing --no_fusion"),
        *(pytest.param(name, "", marks=pytest.mark.slow) for name in SCRIPTS if name != "lora"),
    ],
)
def test_the_backend_holds_in_encoding_training_recomputing_and_validation(name, flags, data):
    flags += " --max_train_steps 1 --random_crop"  # The last makes the VAE encode, whatever is cached.
    for backend in ("math", "flash"):
        with attention_kernels() as kernels:
            train(name, data, backend, f"{flags} --attention_backend {backend}", validate=True)
        assert kernels == {backend}
    assert metrics("math", "grad_norm") == pytest.approx(metrics("flash", "grad_norm"), rel=1e-4)


def attend(**options):
    query = torch.ones(1, 1, 8, 512)
    return F.scaled_dot_product_attention(query, query, query, **options)


def test_it_holds_on_another_thread_until_the_next_run_chooses():
    """On CUDA, backward recomputes the checkpointed blocks on a thread of its own."""
    seen = []

    def record():
        with attention_kernels() as kernels:
            attend()
        seen.append(kernels)

    for backend in ("math", "auto"):
        use_backend(backend, CPU, torch.float32)
        thread = threading.Thread(target=record)
        thread.start()
        thread.join()
    assert seen == [{"math"}, {"flash"}]


def test_what_the_backend_cannot_do_goes_to_the_next_best(monkeypatch):
    use_backend("flash", CPU, torch.float32)
    with attention_kernels() as kernels:
        attend(dropout_p=0.5)  # The CPU's flash kernel has no dropout.
    assert kernels == {"math"}

    monkeypatch.setattr(attention_backends, "is_available", lambda *_: True)
    use_backend("cudnn", CPU, torch.float32)  # As for the VAE on a card: the chosen one can do none of it.
    with attention_kernels() as kernels:
        assert torch.equal(attend(), torch.ones(1, 1, 8, 512))
    assert kernels == {"flash"}
    order = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
    assert torch._C._get_sdp_priority_order()[:4] == list(map(int, order))  # What CUDA goes by.


@pytest.mark.parametrize("backend", ["efficient", "cudnn"])
def test_a_backend_that_the_device_lacks_stops_before_the_model_is_opened(backend, data, monkeypatch):
    monkeypatch.delattr(BaseModel, "for_run")
    with pytest.raises(
        TrainingError, match=f"{backend} is not available on cpu in bf16; use one of: auto, flash, math$"
    ):
        train("lora", data, "out", f"--attention_backend {backend} --mixed_precision bf16")
    assert not Path("out").exists()


@torch._inductor.config.patch({"cpp.vec_isa_ok": True})  # Or it compiles a probe for each vector unit.
@pytest.mark.slow
def test_compiled_code_of_one_backend_is_not_taken_from_the_cache_for_another(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("cache").resolve()))
    query = torch.randn(1, 2, 16, 64, requires_grad=True)
    for backend, has_flash in (("auto", True), ("math", False)):
        torch.compiler.reset()  # As in a new process.
        use_backend(backend, CPU, torch.float32)
        compiled = torch.compile(lambda x: F.scaled_dot_product_attention(x, x, x))
        compiled(query).sum().backward()
        with attention_kernels() as kernels:
            compiled(query)
        assert ("flash" in kernels) == has_flash


@pytest.mark.slow
@pytest.mark.parametrize("no_fusion", [False, True])
@pytest.mark.parametrize("backend", ["flash", "math"])
def test_compiled_blocks_take_the_backend(backend, no_fusion, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # It traces as Inductor does.
    use_backend(backend, CPU, torch.float32)
    one_width = replace(POCKET, unet_widths=(32, 64, 64), unet_heads=(2, 2, 2))
    unet, report = sped_up(lora_unet(size=one_width), checkpointed=True, compile=True, no_fusion=no_fusion)
    both_passes(unet)
    with attention_kernels() as kernels:
        both_passes(unet)
    assert "all compiled" in report and ("flash" in kernels) == (backend == "flash")
