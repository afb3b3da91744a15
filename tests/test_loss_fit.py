"""The report's loss curve and ranking, without the timesteps' part."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from train_utils.evaluation.loss_fit import Losses
from train_utils.randomness import generator_at
from train_utils.run.sample_losses import SampleLosses

from .support import metrics, run_copy, sample_losses, train

COUNT = 600
STEPS = np.arange(1, COUNT + 1)
IMAGES = STEPS % 20
PROGRESS = 0.7 + 0.3 * np.exp(-STEPS / 150)


def by_timestep(quantiles):
    return 0.6 * np.exp(-5 * quantiles**0.7)


def draws(seed=0):
    return np.random.default_rng(seed).random(COUNT)


def losses_of(quantiles, values, images=IMAGES):
    samples = SampleLosses(Path("losses.jsonl"))
    for step, image, quantile, value in zip(STEPS.tolist(), images, quantiles, values, strict=False):
        samples.add(step, [(f"{image}.png", quantile, value)])
    return Losses(samples)


def curve(losses):
    return np.array([loss for _, loss in losses.by_step()])


@pytest.mark.parametrize("weight", [np.ones_like, lambda quantiles: np.minimum(1, 0.2 + 5 * quantiles)])
def test_the_curve_is_the_progress_at_the_raw_losss_level(weight):
    raw = by_timestep(draws()) * weight(draws()) * PROGRESS
    assert curve(losses_of(draws(), raw)) == pytest.approx(PROGRESS * raw.mean() / PROGRESS.mean(), rel=0.1)


def test_progress_is_kept_when_the_late_steps_drew_the_low_losses():
    quantiles = 0.5 * draws() + 0.5 * STEPS / COUNT
    raw = by_timestep(quantiles) * PROGRESS
    adjusted = curve(losses_of(quantiles, raw))
    assert raw[-50:].mean() / raw[:50].mean() < 0.2
    assert adjusted[-50:].mean() / adjusted[:50].mean() == pytest.approx(
        PROGRESS[-50:].mean() / PROGRESS[:50].mean(), abs=0.005
    )


def test_an_odd_image_comes_before_one_that_drew_low_noise():
    quantiles = np.where(IMAGES == 3, draws() / 4, draws())
    raw = by_timestep(quantiles) * PROGRESS * np.where(IMAGES == 7, 1.5, 1)
    assert np.bincount(IMAGES, raw).argmax() == 3
    first, *others = losses_of(quantiles, raw).by_image()
    assert (first.name, first.count) == ("7.png", 30)
    assert [first.loss / other.loss for other in others] == pytest.approx([1.5] * 19, rel=0.06)


def test_an_image_is_not_hard_for_having_come_first():
    ranking = losses_of(draws(), by_timestep(draws()) * PROGRESS, images=(STEPS - 1) // 30).by_image()
    assert [image.loss for image in ranking] == pytest.approx([1] * 20, abs=0.02)


@pytest.mark.parametrize(
    ("quantiles", "raw"),
    [
        *((draws(seed), by_timestep(draws()) * PROGRESS) for seed in range(1, 6)),  # Timesteps from elsewhere.
        (draws(), by_timestep(draws())[:49]),
        (draws(), by_timestep(draws()) - 0.1),
        (draws(), np.full(COUNT, 0.693)),
        ([None] * COUNT, by_timestep(draws())),
    ],
)
def test_without_clear_evidence_the_losses_stay_raw(quantiles, raw):
    losses = losses_of(quantiles, raw)
    assert not losses.is_adjusted and curve(losses).tolist() == raw.tolist()
    images = IMAGES[: len(raw)]
    assert losses.by_image()[0].loss == pytest.approx((np.bincount(images, raw) / np.bincount(images)).max())


def test_losses_of_zero_stay_zero_and_those_that_are_not_finite_are_left_out():
    raw = by_timestep(draws()) * (IMAGES != 5)
    raw[0] = np.nan
    losses = losses_of(draws(), raw)
    assert losses.is_adjusted and losses.by_step()[0][0] == 2
    assert (losses.by_image()[-1].name, losses.by_image()[-1].loss) == ("5.png", 0)


def test_resuming_drops_later_steps_and_a_partly_written_line_and_uses_only_the_same_loss():
    path = Path("losses.jsonl")
    rows = [{"step": step, "key": key, "samples": [["a", 0.5, step]]} for step, key in enumerate("xyyy", start=1)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 5, "ke')
    samples = SampleLosses(path)
    samples.open(3, "y")
    assert list(samples.losses) == [2, 3]
    assert [json.loads(line) for line in path.read_text().splitlines()] == rows[:3]


def test_a_run_keeps_its_samples_through_accumulation_and_resuming(data):
    flags = "--train_batch_size 5 --gradient_accumulation_steps 3 --no_buckets --checkpointing_steps 2 --seed 1"
    train("lora", data, "out", f"{flags} --max_train_steps 2")
    assert "The training loss is raw" in Path("out/report.html").read_text()
    out = train("lora", data, "out", f"{flags} --max_train_steps 4 --resume_from_checkpoint latest")

    rows = sample_losses(out)
    drawn = [torch.rand((), generator=generator_at(1, "main", position, "timestep")).item() for position in range(60)]
    assert [quantile for row in rows for _, quantile, _ in row["samples"]] == drawn
    assert [np.mean([loss for *_, loss in row["samples"]]) for row in rows] == pytest.approx(metrics(out, "loss"))
    titles = re.findall("<figcaption>(Training loss.*?)<", (out / "report.html").read_text())
    assert titles == ["Training loss, adjusted for timesteps"]
    assert (out / "private" / "dataset.html").read_text().count("times the usual over 12 samples") == 5

    train("lora", data, "out", f"{flags} --max_train_steps 5 --resume_from_checkpoint latest --snr_gamma 5")
    assert (out / "private" / "dataset.html").read_text().count(" over 3 samples") == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        ('batch.uniform("timestep")', "batch.latents.new_empty(len(batch)).uniform_()"),
        ("updater.backward(losses, batch)", "updater.backward(losses.mean(), batch)"),
    ],
)
def test_a_copy_whose_timesteps_are_not_known_shows_the_raw_loss(edit, data):
    out = run_copy("lora", [edit], data, "out", "--train_batch_size 5 --no_buckets --max_train_steps 20")
    assert re.findall("<figcaption>(Training loss.*?)<", (out / "report.html").read_text()) == ["Training loss"]
    assert "raw loss" in (out / "private" / "dataset.html").read_text()
