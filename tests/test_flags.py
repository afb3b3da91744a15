"""The value that each flag gives in the real LoRA script, against a computation of the test's own."""

import copy
import math
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from peft import LoraConfig
from PIL import Image, ImageOps

from train_utils.randomness import generator_at, random_at, seed_at

from .support import (
    flat,
    is_probe,
    joined,
    make_dataset,
    metrics,
    pipeline,
    recorded_updates,
    relative,
    replayed,
    script,
    spy_on_updater,
    train,
    trained,
    weights,
)

SIZES = {"p0.png": (100, 70), "p1.png": (70, 100), "p2.png": (150, 50), "p3.png": (90, 80)}
stock = cache(pipeline)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("oblong") / "images", list(SIZES.values()))


@pytest.fixture
def run(folder, monkeypatch):
    """Trains with the flags. Each of the result's `samples` is what the UNet got for one image."""

    def with_flags(flags, before=None):
        samples, real, updaters = [], script("lora").Denoiser.forward, spy_on_updater(monkeypatch, "lora", before)

        def forward(model, noisy, timesteps, batch):
            prediction = real(model, noisy, timesteps, batch)
            for index, name in enumerate([] if is_probe(batch) else batch.names):
                rows = slice(index, index + 1)
                seen = {
                    "noisy": noisy[rows],
                    "timestep": timesteps[index].item(),
                    "prediction": prediction[rows].detach(),
                }
                samples.append(SimpleNamespace(name=name, batch=batch.part(rows), place=batch.places[index], **seen))
            return prediction

        monkeypatch.setattr(script("lora").Denoiser, "forward", forward)
        with recorded_updates() as updates:
            out = train("lora", folder, "out", f"--train_batch_size 2 {flags}")
        samples.sort(key=lambda sample: sample.place)
        return SimpleNamespace(out=out, samples=samples, updates=updates, updater=updaters[0])

    return with_flags


def size_of(sample):
    return tuple(8 * side for side in reversed(sample.batch.latents.shape[2:]))


def corner_of(sample):
    return sample.batch.time_ids[0, 2:4].tolist()


def room_of(sample):
    """By how many pixels the scaled image overhangs its bucket, downwards and across."""
    (width, height), (full_width, full_height) = size_of(sample), SIZES[sample.name]
    scale = max(width / full_width, height / full_height)
    return round(full_height * scale) - height, round(full_width * scale) - width


@torch.no_grad()
def assert_latents_show(sample, folder, corner, *, mirrored=False, resample=Image.Resampling.LANCZOS):
    image, (top, left), (width, height) = Image.open(folder / sample.name), corner, size_of(sample)
    across, down = width + room_of(sample)[1], height + room_of(sample)[0]
    xs, ys = (
        [x * image.width / across for x in (left, left + width)],
        [y * image.height / down for y in (top, top + height)],
    )
    image = (ImageOps.mirror(image) if mirrored else image).resize(
        (width, height), resample, (xs[0], ys[0], xs[1], ys[1])
    )
    posterior = stock().vae.encode(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist
    latents = posterior.mean + posterior.std * sample.batch.normal("latents", *posterior.mean.shape[1:])
    assert relative(sample.batch.latents, latents * stock().vae.config.scaling_factor) < 1e-3


def assert_text_is(sample, caption, chunk=0):
    states = stock().encode_prompt(caption, do_classifier_free_guidance=False)[0]
    torch.testing.assert_close(sample.batch.text.states[:, 77 * chunk : 77 * (chunk + 1)], states, atol=1e-4, rtol=0)


def caption_of(sample, folder):
    return (folder / sample.name).with_suffix(".txt").read_text()


def test_seed(run):
    result, unet = run("--seed 1"), copy.deepcopy(stock().unet).requires_grad_(False)
    torch.manual_seed(seed_at(1, "initial weights"))
    unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"], init_lora_weights="gaussian"))
    assert torch.equal(joined(result.updates[0][0]), joined(p for p in unet.parameters() if p.requires_grad))
    schedule = DDPMScheduler.from_config(stock().scheduler.config)
    for position, sample in enumerate(result.samples):
        noise = torch.randn(sample.noisy.shape[1:], generator=generator_at(1, "main", position, "noise"))[None]
        timestep = int(1000 * torch.rand((), generator=generator_at(1, "main", position, "timestep")))
        torch.testing.assert_close(
            sample.noisy, schedule.add_noise(sample.batch.latents, noise, torch.tensor(timestep))
        )


def test_center_crop(run, folder):
    for sample in run("--center_crop").samples:
        assert corner_of(sample) == [room // 2 for room in room_of(sample)] != [0, 0]
        assert_latents_show(sample, folder, corner_of(sample))


def test_random_crop(run, folder):
    samples = run("--random_crop --max_train_steps 4").samples
    for sample in samples:
        rng, (down, across) = random_at(*sample.place, "crop"), room_of(sample)
        left, top = rng.randint(0, across), rng.randint(0, down)
        assert corner_of(sample) == [top, left]
        assert_latents_show(sample, folder, (top, left))
    assert len({(sample.name, *corner_of(sample)) for sample in samples}) > 4


def test_random_flip(run, folder):
    samples = run("--random_flip").samples
    flips = [random_at(*sample.place, "flip").random() < 0.5 for sample in samples]
    for sample, mirrored in zip(samples, flips, strict=True):
        assert_latents_show(sample, folder, corner_of(sample), mirrored=mirrored)
    assert set(flips) == {False, True}


@pytest.mark.parametrize(
    ("flag", "sizes"),
    [
        ("--no_buckets", [(64, 64)] * 4),
        ("--bucket_step 16", [(80, 48), (48, 80), (128, 32), (64, 64)]),
        ("", [(64, 64), (64, 64), (128, 32), (64, 64)]),
    ],
)
def test_buckets(flag, sizes, run):
    assert {sample.name: size_of(sample) for sample in run(flag).samples} == dict(zip(SIZES, sizes, strict=True))


def test_repeats(run):
    result = run("--repeats 2 --max_train_steps 4")
    assert result.updater.data.steps_per_epoch == 4
    assert Counter(sample.name for sample in result.samples) == dict.fromkeys(SIZES, 2)


def test_image_interpolation_mode(run, folder):
    for sample in run("--image_interpolation_mode nearest").samples:
        assert_latents_show(sample, folder, corner_of(sample), resample=Image.Resampling.NEAREST)


@pytest.mark.parametrize(("side", "index"), [("h", 0), ("w", 1)])
def test_crops_coords(side, index, run, folder):
    for sample in run(f"--center_crop --crops_coords_top_left_{side} 99").samples:
        centre = [room // 2 for room in room_of(sample)]
        assert corner_of(sample) == [99 if i == index else centre[i] for i in (0, 1)]
        assert_latents_show(sample, folder, centre)


def test_max_train_samples(run):
    chosen = sorted(SIZES, key=lambda name: seed_at(0, "subset", name[:2]))[:2]
    assert Counter(sample.name for sample in run("--max_train_samples 2").samples) == dict.fromkeys(chosen, 3)


def test_proportion_empty_prompts(run, folder):
    samples = run("--proportion_empty_prompts 0.5").samples
    dropped = [random_at(*sample.place, "caption").random() < 0.5 for sample in samples]
    for sample, is_dropped in zip(samples, dropped, strict=True):
        assert_text_is(sample, "" if is_dropped else caption_of(sample, folder))
    assert set(dropped) == {False, True}


def test_shuffle_caption(run, folder):
    orders = set()
    for sample in run("--shuffle_caption").samples:
        text, tags = (
            stock().tokenizer.decode(sample.batch.tokens[0, 0, 0], True),
            caption_of(sample, folder).split(", "),
        )
        orders.add(order := tuple(tags.index(tag.strip()) for tag in text.split(",")))
        assert sorted(order) == [0, 1, 2]
        assert_text_is(sample, ", ".join(tags[index] for index in order))
    assert len(orders) > 2


def test_trigger_word(run, folder):
    for sample in run("--trigger_word sks").samples:
        assert_text_is(sample, f"sks, {caption_of(sample, folder)}")


def test_max_token_length(run, folder):
    start = " ".join(["sks"] * 75)
    for sample in run(f"--max_token_length 150 --trigger_word '{start}'").samples:
        assert sample.batch.text.states.shape[1] == 154
        assert_text_is(sample, start)
        assert_text_is(sample, f", {caption_of(sample, folder)}", chunk=1)


def test_huber_delta(run):
    result, losses = run("--huber_delta 0.01"), []
    for sample in result.samples[:2]:
        error = (sample.prediction - sample.batch.noise()).abs()
        losses.append(torch.where(error < 0.01, error**2, 0.02 * error - 0.0001).mean().item())
    assert metrics(result.out, "loss")[0] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize(("flag", "first"), [("--min_timestep 600", 600), ("--max_timestep 400", 0)])
def test_timestep_limits(flag, first, run):
    for sample in run(flag).samples:
        assert sample.timestep == first + math.floor(400 * sample.batch.uniform("timestep"))


def adamw(updates, rates=(1e-3,) * 3, beta1=0.9, beta2=0.999, epsilon=1e-8, decay=1e-2):
    weight, mean, square = joined(updates[0][0]).double(), 0, 0
    for step, (rate, (_, gradients)) in enumerate(zip(rates, updates, strict=True), 1):
        gradient = joined(gradients).double()
        mean, square = beta1 * mean + (1 - beta1) * gradient, beta2 * square + (1 - beta2) * gradient**2
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + epsilon)
        weight = weight * (1 - rate * decay) - rate * direction
    return weight.float()


@pytest.mark.parametrize(
    ("flag", "settings"),
    [
        ("--adam_beta1 0.5", {"beta1": 0.5}),
        ("--adam_beta2 0.5", {"beta2": 0.5}),
        ("--adam_epsilon 1e-3", {"epsilon": 1e-3}),
        ("--adam_weight_decay 0.5", {"decay": 0.5}),
        ("--scale_lr --gradient_accumulation_steps 2", {"rates": [4e-3] * 3}),
        ("--lr_scheduler linear --lr_warmup_steps 0", {"rates": [1e-3, 2e-3 / 3, 1e-3 / 3]}),
    ],
)
def test_adamw(flag, settings, run):
    result = run(flag)
    torch.testing.assert_close(trained(result.updater), adamw(result.updates, **settings), atol=5e-7, rtol=0)
    assert (trained(result.updater) - adamw(result.updates)).abs().max() > 1e-4


@pytest.mark.parametrize("flag", ["--optimizer adafactor", "--use_8bit_adam", "--optimizer prodigy --learning_rate 1"])
def test_other_optimizers(flag, run):
    def make(parameters):
        if "adafactor" in flag:
            from transformers.optimization import Adafactor

            return Adafactor(parameters, 1e-3, weight_decay=1e-2, scale_parameter=False, relative_step=False)
        if "8bit" in flag:
            return pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters, 1e-3, weight_decay=1e-2)
        prodigy = pytest.importorskip("prodigyopt").Prodigy
        return prodigy(parameters, 1, weight_decay=1e-2, use_bias_correction=True, safeguard_warmup=True)

    result = run(f"{flag} --rank 64")  # 8-bit Adam quantizes only large tensors.
    assert torch.equal(trained(result.updater), replayed(result.updates, make))
    assert not torch.equal(trained(result.updater), replayed(result.updates, torch.optim.AdamW))


def test_max_grad_norm(run):
    result = run("--max_grad_norm 1e-4")
    assert min(metrics(result.out, "grad_norm")) > 1e-3
    assert [joined(gradients).norm().item() for _, gradients in result.updates] == pytest.approx([1e-4] * 3, rel=1e-3)


def test_use_ema(run):
    result = run("--use_ema")
    first, second, third = joined(result.updates[1][0]), joined(result.updates[2][0]), trained(result.updater)
    expected = first.lerp(second, 1 - 2 / 11).lerp(third, 1 - 3 / 12)
    torch.testing.assert_close(flat(weights(result.out)).sort().values, expected.sort().values, atol=1e-7, rtol=0)


def test_lora_dropout(run):
    outer, inner = [], []

    def watch(model):
        layer = model.unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_k
        layer.register_forward_pre_hook(lambda _, inputs: outer.append(inputs[0]))
        layer.lora_A["default"].register_forward_pre_hook(lambda _, inputs: inner.append(inputs[0]))

    run("--lora_dropout 0.25", watch)
    whole, kept = joined(outer), joined(inner)
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(kept[kept != 0], whole[kept != 0] / 0.75)


@torch.no_grad()
def test_frozen_dtype(run):
    with torch.enable_grad():
        sample = run("--frozen_dtype bf16").samples[0]
    rounded, batch = copy.deepcopy(stock().unet), sample.batch
    for name, module in rounded.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and "block" in name:
            module.weight.copy_(module.weight.bfloat16())
    added = {"text_embeds": batch.text.pooled, "time_ids": batch.time_ids}
    expected, exact = (
        unet(sample.noisy, sample.timestep, batch.text.states, added_cond_kwargs=added).sample
        for unet in (rounded, stock().unet)
    )
    assert relative(sample.prediction, expected) < 1e-5 < 1e-4 < relative(sample.prediction, exact)
