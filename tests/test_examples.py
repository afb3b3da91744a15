"""The three examples and --preserve_class compute what their papers say, by stock diffusers and peft."""

import math
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from train_utils import TrainingError
from train_utils.batches import Batch
from train_utils.diffusion import NoiseSchedule
from train_utils.memory.guard import MemoryGuard
from train_utils.optimization import Updater

from .support import (
    EXAMPLES,
    LORA_FILE,
    assert_same_bits,
    image_by_the_card,
    make_dataset,
    metrics,
    pipeline,
    relative,
    run_main,
    script,
    spy_on_updater,
    train,
    validation_image,
    weights,
)

PRESERVE = "--preserve_class --class_prompt 'a toy'"


@pytest.fixture
def batches(monkeypatch):
    seen, real = [], Updater.accumulate
    monkeypatch.setattr(Updater, "accumulate", lambda self, batch: seen.append(batch) or real(self, batch))
    return seen


@pytest.fixture
def lora(reference):
    """One that is far from the base model."""
    return reference("lora", "--learning_rate 2e-2")


def adapted(folder):
    pipe = pipeline()
    pipe.load_lora_weights(folder, weight_name=LORA_FILE)
    return pipe


@torch.no_grad()
def predict(pipe, latents, timesteps, batch, prompt=None):
    states, pooled = batch.text if prompt is None else pipe.encode_prompt(prompt)[::2]
    added = {"text_embeds": pooled, "time_ids": batch.time_ids}
    return pipe.unet(latents, timesteps, states, added_cond_kwargs=added).sample


def noised(pipe, latents, batch):
    noise, timesteps = batch.noise(), (1000 * batch.uniform("timestep")).long()
    return diffusers.DDPMScheduler.from_config(pipe.scheduler.config).add_noise(latents, noise, timesteps), timesteps


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_dpo_starts_at_ln_2(precision, data):
    out = train("dpo", data, "out", f"--beta_dpo 5000 --max_train_steps 1 --mixed_precision {precision}")
    assert metrics(out, "loss") == pytest.approx([math.log(2)]) and metrics(out, "implicit_accuracy") == [0.5]


def test_the_dpo_loss_is_the_papers(data, lora, batches):
    out = train("dpo", data, "out", f"--init_lora {lora} --max_train_steps 1")
    (batch,), model, reference = batches, adapted(lora), pipeline()

    def error(pipe, latents):
        return F.mse_loss(predict(pipe, *noised(pipe, latents, batch), batch), batch.noise())

    winner, loser = (error(model, x) - error(reference, x) for x in (batch.latents, batch.paired_latents["rejected"]))
    expected = -F.logsigmoid(-20 / 2 * (winner - loser)).item()
    assert abs(expected - math.log(2)) > 0.01 and metrics(out, "loss") == pytest.approx([expected], rel=1e-3)
    assert metrics(out, "implicit_accuracy") == [float(winner < loser)]


def test_a_label_turns_a_pair_round_and_a_tie_teaches_nothing(lora):
    folder, losses = make_dataset(Path("pairs/images").resolve()), {}
    for label in (1, 0, 0.5):
        (folder / "metadata.csv").write_text(f"file_name,text,label_0\np0.png,a toy,{label}\n")
        out = train("dpo", folder, label, f"--init_lora {lora} --label_column label_0 --max_train_steps 1")
        losses[label] = metrics(out, "loss")[0]
    assert math.exp(-losses[1]) + math.exp(-losses[0]) == pytest.approx(1) and abs(losses[1] - losses[0]) > 0.01
    assert losses[0.5] == pytest.approx(math.log(2)) and metrics(out, "grad_norm") == [0]


@pytest.mark.parametrize("label", [2, -1])
def test_a_label_of_another_convention_is_refused(label):
    folder = make_dataset(Path("pairs/images").resolve())
    (folder / "metadata.csv").write_text(f"file_name,text,label_0\np0.png,a toy,1\np1.png,a toy,{label}\n")
    with pytest.raises(TrainingError, match=rf"'label_0' is not between 0 and 1 for \S*p1.png \('{label}'\)$"):
        train("dpo", folder, "out", "--label_column label_0")


def test_labels_are_counted_and_cannot_be_forgotten(capsys):
    folder = make_dataset(Path("pairs/images").resolve())
    (folder / "metadata.csv").write_text("file_name,text,label_0\np0.png,a,1\np1.png,a,0.5\np2.png,a,1\n")
    with pytest.raises(TrainingError, match="--label_column label_0"):
        train("dpo", folder, "out")
    with pytest.raises(SystemExit):
        train("dpo", folder, "out", "--label_column label_0 --dry_run")
    assert "column label_0: 1 (2), 0.5 (1)" in capsys.readouterr().out


def test_an_image_that_is_its_own_pair_is_named(capsys):
    folder = make_dataset(Path("pairs/images").resolve())
    (folder.with_name("paired") / "p1.png").write_bytes((folder / "p1.png").read_bytes())
    train("dpo", folder, "out", "--max_train_steps 1")
    assert re.search(r"1 image is paired with an identical one: \S*p1.png\n", capsys.readouterr().err)


def test_captions_are_not_blamed_for_a_missing_folder_of_pairs(data, capsys):
    with pytest.raises(TrainingError, match="pass --rejected_data_dir"):
        run_main("dpo", ["--pretrained_model_name_or_path", "pocket", "--train_data_dir", str(data)])
    assert "not read" not in capsys.readouterr().err


def test_the_slider_loss_is_the_papers(lora, batches):
    flags = f"--init_lora {lora} --max_train_steps 1 --eta 3 --denoising_steps 1 --denoising_guidance 2"
    out = train("slider", ".", "out", f"{flags} --preserve green")
    (batch,), base = batches, pipeline()
    timesteps, last, noise = (1000 * batch.uniform("timestep")).long(), torch.tensor([999]), batch.noise()
    empty = Batch(**{**vars(batch), "text": [torch.zeros_like(part) for part in batch.text]})
    free, prompted = (predict(base, noise, last, each) for each in (empty, batch))
    ddim = diffusers.DDIMScheduler.from_config(base.scheduler.config, clip_sample=False)
    ddim.set_timesteps(10)
    clean = ddim.step(guided := free + 2 * (prompted - free), 999, noise).pred_original_sample
    latents = ddim.add_noise(clean, guided, timesteps)
    (more,), (less,) = batch.columns["positive"], batch.columns["negative"]
    assert (more, less) in [
        ("green, a red circle on white", "green, a red circle on black"),
        ("green, a yellow square", "green, a blue square"),
    ]
    neutral, positive, negative = (predict(base, latents, timesteps, batch, text) for text in (None, more, less))
    expected = F.mse_loss(predict(adapted(lora), latents, timesteps, batch), neutral + 3 * (positive - negative))
    assert metrics(out, "loss") == pytest.approx([expected.item()], rel=1e-3)


@pytest.mark.quick
@pytest.mark.parametrize(
    "config",
    [{}, {"prediction_type": "v_prediction"}, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}],
)
def test_a_right_prediction_gives_back_the_latents_and_the_noise(config):
    schedule, timesteps = NoiseSchedule(config, torch.device("cpu")), torch.tensor([0, 500, 999])
    latents, noise = torch.randn(2, 3, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    noisy, target = (function(latents, noise, timesteps) for function in (schedule.add_noise, schedule.target))
    torch.testing.assert_close(schedule.estimates(noisy, target, timesteps), (latents, noise), atol=1e-4, rtol=0)


def test_a_sliders_validation_shows_each_strength_as_diffusers_does(capsys):
    out = train("slider", ".", "out", "--learning_rate 2e-2 --validation_strengths -2 1 0", validate=True)
    assert "unfused" not in capsys.readouterr().out
    pipe, settings = adapted(out), {"num_inference_steps": 2, "guidance_scale": 5}
    for index, scale in enumerate((-2, 1, 0)):
        generator = torch.Generator().manual_seed(0)
        (image,) = pipe("a red circle", cross_attention_kwargs={"scale": scale}, generator=generator, **settings).images
        assert np.abs(validation_image(out, 3, index) - image).max() <= 2
    assert np.abs(validation_image(out, 3, 0) - validation_image(out, 3, 1)).max() > 20
    assert np.abs(validation_image(out, 3, 1) - image_by_the_card(out)).max() <= 2
    card = (out / "README.md").read_text()
    assert (
        "on 2 prompts at" in card and "Concept Slider" in card and "strength -2;" in (out / "report.html").read_text()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--positive 'a third'", "one --positive and one --negative for each"),
        ("--prompt a person --positive old person --negative young person", "are the same.*put quotes"),
        ("--train_data_dir photos", "prompts alone, so drop --train_data_dir"),
        ("--train_text_encoder", "a slider is a plain LoRA"),
        ("--noise_offset 0.1", "noises no images"),
    ],
)
def test_a_slider_refuses_what_it_cannot_do(flags, message):
    with pytest.raises(TrainingError, match=message):
        train("slider", ".", "out", flags)


def test_a_sliders_dry_run_lists_its_prompts(capsys):
    with pytest.raises(SystemExit):
        train("slider", ".", "out", "--dry_run")
    assert "prompt: a square; positive: a yellow square; negative: a blue square" in capsys.readouterr().out


def test_inpainting_gives_the_unet_what_the_stock_pipeline_does(monkeypatch):
    folder, ours, theirs = make_dataset(Path("set/images").resolve(), [(64, 64)]), [], []
    photo, mask = (Image.open(each / "p0.png") for each in (folder, folder.with_name("paired")))
    photo.save("photo.png"), mask.save("mask.png")

    def record(inputs):
        return lambda _, arguments: inputs.append(arguments[0].detach())

    spy_on_updater(monkeypatch, "inpainting", lambda model: model.unet.conv_in.register_forward_pre_hook(record(ours)))
    flags = f"--inpaint_mask_dir {folder.with_name('paired')} --validation_mask mask.png"
    out = train("inpainting", folder, "out", flags, validate=True)
    pipe = diffusers.DiffusionPipeline.from_pretrained(out)
    assert type(pipe) is diffusers.StableDiffusionXLInpaintPipeline
    pipe.unet.conv_in.register_forward_pre_hook(record(theirs))
    deviations = []

    def mode(distribution, generator=None):
        deviations.append(distribution.std[0] * pipe.vae.config.scaling_factor)
        return distribution.mode()

    monkeypatch.setattr(diffusers.models.autoencoders.vae.DiagonalGaussianDistribution, "sample", mode)
    pipe("a toy", image=photo, mask_image=mask, num_inference_steps=1, strength=1.0)
    in_training, in_validation = ours[3][0], ours[-1][0]
    for given in (in_training, in_validation):
        assert torch.equal(given[4], theirs[0][0, 4]) and 0 < given[4].mean() < 1
    assert relative(in_validation[5:], theirs[0][0, 5:]) < 0.03  # Our grey is 128, and theirs 127.5.
    assert ((in_training[5:] - theirs[0][0, 5:]) / deviations[-1]).square().mean().item() == pytest.approx(1, abs=0.25)
    assert np.abs(validation_image(out, 3) - image_by_the_card(out)).mean() < 1


def test_inpainting_starts_as_the_base_model_and_continues_from_its_own_files(data, reference):
    first = train("inpainting", data, "first", "--output_single_file --save_precision fp32 --text_dropout 0")
    assert metrics(first, "loss")[0] == pytest.approx(metrics(reference("fine_tune"), "loss")[0], rel=1e-5)
    assert weights(first)["conv_in.weight"][:, 4:].abs().min() > 0
    for index, base in enumerate(["first", "first/model.safetensors --model_config pocket"]):
        flags = f"--pretrained_model_name_or_path {base} --learning_rate 0 --max_train_steps 1"
        assert_same_bits(train("inpainting", data, index, flags), first)
    with pytest.raises(TrainingError, match="SDXL or an inpainting checkpoint"):
        train("inpainting", data, "out", f"--pretrained_model_name_or_path {reference('instruct_pix2pix')}")


def test_random_masks_differ_for_each_sample_and_the_rest_follows_them(data, batches):
    train("inpainting", data, "out", "--max_train_steps 10 --no_buckets --train_batch_size 4")
    holes, rests = (
        torch.cat(each) for each in zip(*((b.pixels["hole"], b.paired_latents["rest"]) for b in batches), strict=True)
    )
    is_whole = holes.flatten(1).min(dim=1).values == 1
    assert 4 <= is_whole.sum() <= 16 and len(holes[~is_whole].unique(dim=0)) == (~is_whole).sum()
    assert rests[is_whole].std(dim=0).mean() < 0.1 * rests[~is_whole].std(dim=0).mean()


def test_a_mask_is_read_as_people_save_it():
    folder = make_dataset(Path("set/images").resolve(), [(64, 64)])
    path, flags = folder.with_name("paired") / "p0.png", f"--inpaint_mask_dir {folder.with_name('paired')}"
    mask = Image.open(path).point(lambda value: 255 * (value > 127))
    mask.save(path)
    clean = train("inpainting", folder, "clean", flags)
    Image.merge("LA", [Image.new("L", mask.size, 255), mask]).save(path)  # White on a transparent layer.
    assert_same_bits(train("inpainting", folder, "layer", flags), clean)
    mask.point(lambda value: value // 255).save(path)
    with pytest.raises(TrainingError, match="valued 0 and 1"):
        train("inpainting", folder, "faint", flags)


def test_a_coloured_mask_is_named_and_an_empty_one_for_validation_is_refused(capsys):
    folder = make_dataset(Path("set/images").resolve())
    masks = folder.with_name("paired")
    erased = Image.open(folder / "p1.png")
    erased.putalpha(Image.open(masks / "p1.png"))
    erased.save(masks / "p1.png")
    Image.open(masks / "p0.png").convert("RGB").save("grey.jpg", quality=30)
    tolerant = f"--inpaint_mask_dir {masks} --tolerate bad_masks"
    train("inpainting", folder, "out", f"{tolerant} --validation_mask grey.jpg", validate=True)
    printed = capsys.readouterr()
    assert re.findall(r"there is colour in: (.*)\. A", printed.err) == ["the mask of p1.png"]
    assert "not read from files: rest\n" in printed.out
    Image.new("LA", (64, 64), (255, 0)).save("empty.png")
    for flags, message in (("--validation_mask empty.png", "empty.png is black"), ("", "has 0; each is needed")):
        with pytest.raises(TrainingError, match=message):
            train("inpainting", folder, "other", f"{tolerant} {flags}", validate=True)


def test_preserve_class_adds_the_class_prompts_change_on_the_same_latents(data, lora, batches):
    flags = f"--init_lora {lora} --max_train_steps 1"
    out = train("dreambooth", data, "out", f"{flags} {PRESERVE} --prior_loss_weight 3")
    (batch,), base = batches, pipeline()
    inputs = *noised(base, batch.latents, batch), batch, "a toy"
    drift = F.mse_loss(predict(adapted(lora), *inputs), predict(base, *inputs)).item()
    (without,) = metrics(train("dreambooth", data, "without", flags), "loss")
    assert metrics(out, "class_loss") == pytest.approx([drift], rel=1e-3) and drift > 0.01 * without
    assert metrics(out, "loss") == pytest.approx([without + 3 * drift], rel=1e-4)


@pytest.mark.parametrize("flags", ["--train_text_encoder", "--shuffle_caption"])
def test_preserve_class_starts_at_zero_with_live_text_encoders(flags, data):
    losses = metrics(train("dreambooth", data, "out", f"{PRESERVE} {flags}"), "class_loss")
    assert losses[0] < 1e-10 < losses[-1]


@pytest.mark.parametrize(("name", "flags"), [*((name, "") for name in EXAMPLES), ("dreambooth", PRESERVE)])
def test_resuming_is_exact(name, flags, data):
    flags += " --max_train_steps 4 --checkpointing_steps 2 --train_batch_size 2 --validation_split 0.2"
    whole = train(name, data, "whole", flags, validate=True)
    resumed = train(name, data, "resumed", f"{flags} --resume_from_checkpoint whole/checkpoint-2")
    assert_same_bits(resumed, whole)
    assert metrics(resumed, "held_out_loss")[-1] == metrics(whole, "held_out_loss")[-1] > 0


@pytest.mark.parametrize(("name", "passes"), [("dpo", 2), ("slider", 1), ("inpainting", 1)])
def test_the_memory_plan_measures_the_passes_with_gradients(name, passes, data, monkeypatch):
    real, measured = MemoryGuard.measure, []
    monkeypatch.setattr(MemoryGuard, "measure", lambda *args: measured.append(real(*args)) or measured[-1])
    train(name, data, "out")
    assert sum(call.block == "unet.mid_block.resnets.0" and call.saved > 0 for call in measured[0].calls) == passes


@pytest.mark.quick
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_uses_only_documented_members(name):
    code = Path(script(name).__file__).read_text()
    api = (Path(script(name).__file__).parent.parent / "docs" / "api.md").read_text()
    used = set(
        re.findall(r"\b(?:run|base|data|batch|schedule|updater|export|validation|checkpoints|scene)\.(\w+)", code)
    )
    assert used and [member for member in used if not re.search(rf"[`.]{member}\b", api)] == []
