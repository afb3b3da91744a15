"""fp16's loss scale follows overflows only, so that a bad image costs its own steps and no others."""

import math
from pathlib import Path

import pytest
import torch

from train_utils import TrainingError
from train_utils.optimization.loss_scale import LossScaleHistory
from train_utils.optimization.state import TrainingState

from .support import LORA_FILE, SIZES, assert_same_bits, joined, make_dataset, metrics, recorded_updates, script, train

FP16 = "--mixed_precision fp16 --no_buckets --resolution 32"
FIRST_SCALE = 65536


def nan_loss(losses):
    return losses * math.nan


def nan_gradient(losses):
    return losses + (0 * losses).sqrt()


@pytest.fixture
def four_images():
    return make_dataset(Path("set", "images"), SIZES[:4])


def spoil(monkeypatch, how, image=None):
    """The loss of every batch, or of that image's."""
    real = script("lora").compute_loss

    def compute_loss(model, batch, *args, **kwargs):
        losses = real(model, batch, *args, **kwargs)
        return how(losses) if image is None or image in batch.names else losses

    monkeypatch.setattr(script("lora"), "compute_loss", compute_loss)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_nan_loss_leaves_the_scale_and_the_other_steps_gradients_alone(
    accumulation, four_images, monkeypatch, capsys
):
    # At a rate of 0, the good steps see the weights of an undisturbed run, so they must have its gradients.
    flags = f"{FP16} --learning_rate 0 --max_train_steps 12 --gradient_accumulation_steps {accumulation}"
    with recorded_updates() as undisturbed:
        train("lora", four_images, "clean", flags)
    spoil(monkeypatch, nan_loss, "p1.png")
    with recorded_updates() as updates:
        out = train("lora", four_images, "out", flags)

    good_steps = [index for index, skipped in enumerate(metrics(out, "skipped")) if not skipped]
    assert len(good_steps) == 12 - 3 * accumulation
    assert metrics(out, "loss_scale") == [FIRST_SCALE] * 12
    for index, (_, gradients) in zip(good_steps, updates, strict=True):
        assert torch.equal(joined(gradients), joined(undisturbed[index][1]))
    assert capsys.readouterr().err.count("the loss is not finite for p1.png;") == 3 * accumulation


def test_a_gradient_that_no_scale_cures_is_named_and_the_scale_recovers(four_images, monkeypatch, capsys):
    spoil(monkeypatch, nan_gradient, "p1.png")
    flags = f"{FP16} --max_train_steps 76 --checkpointing_steps 70"  # One halving in each of 16 epochs, then the floor.
    out = train("lora", four_images, "out", flags)
    scales = metrics(out, "loss_scale")
    working_scale = scales[metrics(out, "skipped").index(None)]  # Of the first good step.
    assert min(scales) == 1 and working_scale >= FIRST_SCALE / 2
    assert scales[68:] == [working_scale] * 8
    assert capsys.readouterr().err.count("the gradient is not finite for p1.png;") == 3

    resumed = train("lora", four_images, "resumed", f"{flags} --resume_from_checkpoint out/checkpoint-70")
    assert metrics(resumed, "loss_scale") == [working_scale] * 6
    assert_same_bits(resumed, out)


@pytest.mark.quick
def test_an_image_that_only_shared_a_bad_step_can_lower_the_scale_again():
    history = LossScaleHistory(highest_working_scale=1024)
    assert history.scale_after_bad_step(1, ["bad", "innocent"], is_loss_finite=True) == 1024
    history.record_good_step(1024, ["innocent", "other"])
    assert history.scale_after_bad_step(1024, ["innocent"], is_loss_finite=True) is None
    assert history.scale_after_bad_step(1024, ["bad"], is_loss_finite=True) == 1024


def test_the_scale_stops_at_its_floor_and_then_the_run_does(four_images, monkeypatch):
    spoil(monkeypatch, nan_gradient)
    with pytest.raises(TrainingError, match="step 21: the gradient is not finite.*No step has worked"):
        train("lora", four_images, "out", f"{FP16} --max_train_steps 40")
    assert metrics("out", "loss_scale") == [FIRST_SCALE / 2**i for i in range(16)] + [1] * 4


def test_a_run_of_nothing_but_overflows_is_an_error(four_images, monkeypatch):
    spoil(monkeypatch, lambda losses: losses * 1e6)
    with pytest.raises(TrainingError, match="nothing was learnt"):
        train("lora", four_images, "out", FP16)
    assert not Path("out", LORA_FILE).exists()


@pytest.mark.parametrize(("saved", "expected"), [(256.0, 256), (2.0**-20, FIRST_SCALE)])
def test_an_earlier_releases_scale_is_kept_unless_it_had_collapsed(saved, expected, four_images, monkeypatch):
    real = TrainingState.save

    def save_as_an_earlier_release(state):
        values, tensors = real(state)
        del values["loss_scale_history"], values["updated_early"]
        values["scaler"]["scale"] = saved
        return values, tensors

    with monkeypatch.context() as patch:
        patch.setattr(TrainingState, "save", save_as_an_earlier_release)
        train("lora", four_images, "first", f"{FP16} --checkpointing_steps 2")
    out = train("lora", four_images, "out", f"{FP16} --resume_from_checkpoint first/checkpoint-2")
    assert metrics(out, "loss_scale") == [expected]
