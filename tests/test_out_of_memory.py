"""An injected shortage of memory: the run goes on to the same weights, or saves them and says what to do."""

import math
import re
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import UNet2DConditionModel
from diffusers.models.autoencoders.vae import Decoder
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from train_utils import TrainingError
from train_utils.optimization.ema import EMA
from train_utils.optimization.engine import Engine

from .support import SCRIPTS, assert_same_bits, metrics, prior, script, skip_probes, spy_on_updater, train

BUSY = "--gradient_accumulation_steps 2 --use_ema"


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def fail_loss(monkeypatch, calls, where, name="lora"):
    """In these calls of the loss: after its forward pass, or halfway through its backward pass. Call 0 is measured."""
    skip_probes(monkeypatch)
    real, made = script(name).compute_loss, []

    def compute_loss(model, *args, **kwargs):
        made.append(None)
        if len(made) - 1 not in calls:
            return real(model, *args, **kwargs)
        with model.unet.up_blocks[0].register_forward_hook(lambda _m, _i, y: y.register_hook(run_out) and None):
            losses = real(model, *args, **kwargs)
        return run_out() if where == "forward" else losses

    monkeypatch.setattr(script(name), "compute_loss", compute_loss)


@pytest.mark.parametrize(
    ("name", "flags", "call", "where"),
    [
        *((name, BUSY, 4, "backward") for name in SCRIPTS),
        ("lora", BUSY, 1, "forward"),
        ("lora", "--mixed_precision fp16 --lora_dropout 0.2 --train_text_encoder", 2, "backward"),
        ("lora", "--gradient_checkpointing false", 2, "forward"),
    ],
)
def test_a_step_is_repeated_to_the_same_weights(name, flags, call, where, data, reference, monkeypatch, capsys):
    whole = reference(name, flags)
    fail_loss(monkeypatch, [call], where, name)
    out = train(name, data, "out", flags)
    assert_same_bits(out, whole)
    assert metrics(out, "loss") == metrics(whole, "loss")
    said = re.search(
        r"step \d ran out of memory; repeating it, .* checkpointing in (\d+) of (\d+)", capsys.readouterr().err
    )
    assert int(said[1]) == math.ceil(int(said[2]) / 3) > 0


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_failed_try_is_freed_and_the_next_keeps_less(where, data, monkeypatch):
    fail_loss(monkeypatch, [2], where)
    failing, saved, alive_at_start = script("lora").compute_loss, [], []

    def compute_loss(*args, **kwargs):
        alive_at_start.append(sum(ref() is not None for refs in saved for ref in refs))
        saved.append([])

        def pack(tensor):
            saved[-1].append(weakref.ref(kept := tensor.detach()))
            return kept

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
            return failing(*args, **kwargs).view(-1)  # A view cannot be detached in place.

    monkeypatch.setattr(script("lora"), "compute_loss", compute_loss)
    train("lora", data, "out")
    assert alive_at_start == [0] * 5 and len(saved[1]) == len(saved[2]) > len(saved[3]) == len(saved[4])


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_while_measuring_is_a_refusal_that_leaves_no_folder(where, data, monkeypatch):
    fail_loss(monkeypatch, [0], where)
    with pytest.raises(TrainingError, match="with every block checkpointed.*--resolution.*--frozen_dtype"):
        train("lora", data, "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("where", ["loss", "optimizer"])
def test_with_nothing_left_to_try_it_saves_and_resumes_to_the_same_weights(where, data, reference, monkeypatch):
    updates = []

    def fail_update(*_):
        updates.append(None)
        return run_out() if len(updates) == 3 else None

    with monkeypatch.context() as patch, register_optimizer_step_pre_hook(fail_update):
        fail_loss(patch, range(3, 99) if where == "loss" else [], "backward")
        with pytest.raises(TrainingError, match="step 3 ran out.*checkpoint-2 is saved.*--resolution.*--frozen_dtype"):
            train("lora", data, "out")
    assert_same_bits(train("lora", data, "out", "--resume_from_checkpoint latest"), reference("lora"))


FUSED = "--fused_backward --max_grad_norm 0"


def counting_updates(counts):
    def count(optimizer, *_):
        counts.update(p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)

    return register_optimizer_step_post_hook(count)


def test_a_repeated_fused_step_updates_every_weight_once(data, monkeypatch, capsys):
    fail_loss(monkeypatch, [2, 3], "backward", "fine_tune")
    updaters, counts = spy_on_updater(monkeypatch, "fine_tune"), Counter()
    with counting_updates(counts):
        train("fine_tune", data, "out", FUSED)
    assert capsys.readouterr().err.count("step 2 ran out of memory") == 2
    assert counts == dict.fromkeys(updaters[0].engine.parameters.values(), 3)


@pytest.mark.parametrize("resumed_with", [FUSED, "--fused_backward false"])
def test_a_fused_step_that_stops_the_run_is_finished_on_resuming(resumed_with, data, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="checkpoint-1 is saved"):
        fail_loss(patch, range(2, 99), "backward", "fine_tune")
        train("fine_tune", data, "out", FUSED)
    updaters = spy_on_updater(monkeypatch, "fine_tune")
    train("fine_tune", data, "out", f"{resumed_with} --resume_from_checkpoint latest")
    assert {state["step"].item() for state in updaters[0].optimizer.state.values()} == {3}


def test_a_fused_step_survives_running_out_while_the_optimizers_state_is_made(data, monkeypatch):
    failures = []

    def fail_halfway(optimizer, *_):
        if len(optimizer.state) == 5 and not failures:
            (parameter,) = optimizer.param_groups[0]["params"]
            optimizer.state[parameter]["step"] = torch.zeros(())
            failures.append(parameter)
            run_out()

    updaters = spy_on_updater(monkeypatch, "fine_tune")
    with register_optimizer_step_pre_hook(fail_halfway):
        train("fine_tune", data, "out", FUSED)
    assert failures and {state["step"].item() for state in updaters[0].optimizer.state.values()} == {3}


def test_another_error_is_not_taken_for_a_shortage(data, monkeypatch):
    monkeypatch.setattr(script("lora"), "compute_loss", lambda *_, **__: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        train("lora", data, "out")


def image(out):
    return np.array(Image.open(Path(out, "validation", "step-000003-p0-0.png")), dtype=float)


def fail_when(monkeypatch, kind, is_too_large):
    real = kind.forward
    monkeypatch.setattr(kind, "forward", lambda m, x, *a, **k: run_out() if is_too_large(x) else real(m, x, *a, **k))


def test_validation_shrinks_its_batch_to_the_same_image_and_then_tiles(data, monkeypatch, capsys):
    whole = train("instruct_pix2pix", data, "whole", validate=True)
    fail_when(monkeypatch, UNet2DConditionModel, lambda x: len(x) > 1)
    assert np.abs(image(train("instruct_pix2pix", data, "small", validate=True)) - image(whole)).max() <= 1
    fail_when(monkeypatch, Decoder, lambda x: x.shape[-1] > 4)
    tiled = train("instruct_pix2pix", data, "tiled", "--random_crop", validate=True)
    assert image(tiled).shape == (64, 64, 3)
    assert_same_bits(tiled, train("instruct_pix2pix", data, "unvalidated", "--random_crop"))  # Its VAE is shared.
    printed = capsys.readouterr().err
    assert (
        "sampling with a batch of 1" in printed and "decoding in tiles of 32 px" in printed and "failed" not in printed
    )


def test_class_images_shrink_their_batch(data, monkeypatch):
    flags = f"{prior(data)} --max_train_steps 1 --validation_inference_steps 2 --class_data_dir"
    train("dreambooth", data, "whole", f"{flags} a")
    fail_when(monkeypatch, UNet2DConditionModel, lambda x: len(x) > 2)
    train("dreambooth", data, "out", f"{flags} b")
    first, second = (np.array([Image.open(p) for p in sorted(Path(name).iterdir())], dtype=float) for name in "ab")
    assert len(first) == 3 and np.abs(first - second).max() <= 1


@pytest.mark.parametrize(("owner", "method", "saved"), [(Engine, "gradient_norm", 2), (EMA, "update", 3)])
def test_running_out_anywhere_in_the_update_saves(owner, method, saved, data, monkeypatch):
    real, calls = getattr(owner, method), []
    monkeypatch.setattr(
        owner, method, lambda *args: calls.append(None) or (run_out if len(calls) == 3 else real)(*args)
    )
    with pytest.raises(TrainingError, match=f"checkpoint-{saved} is saved"):
        train("lora", data, "out", "--use_ema")


@pytest.mark.parametrize(("name", "flags"), [("lora", "--use_dora"), ("fine_tune", "--mixed_precision fp16")])
def test_every_flag_that_is_advised_lets_the_run_resume(name, flags, data, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(TrainingError) as stop:
        fail_loss(patch, range(3, 99), "forward", name)
        train(name, data, "out", flags)
    cures = [cure for cure in str(stop.value).split("Try: ")[1].split("; ") if cure.startswith("--")]
    assert len(cures) == (1 if name == "lora" else 2)
    for index, cure in enumerate(cures):
        capsys.readouterr()
        out = train(name, data, index, f"{flags} {cure} --resume_from_checkpoint out/checkpoint-2")
        assert metrics(out, "step") == [3] and "gradient checkpointing in 0 of" in capsys.readouterr().out


def test_cudnns_lack_of_an_engine_counts_as_running_out(data, reference, monkeypatch, capsys):
    def no_engine(*_):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    monkeypatch.setitem(globals(), "run_out", no_engine)
    fail_loss(monkeypatch, [3], "backward")
    assert_same_bits(train("lora", data, "out"), reference())
    assert "ran out of memory; repeating it" in capsys.readouterr().err
