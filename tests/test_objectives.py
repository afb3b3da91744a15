"""The schedule owns the objective: flow, declared schedulers, and the checks of the loss and the model against it."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks import shape_scores
from train_utils import TrainingError, lora_tool, sample
from train_utils.diffusion.samplers import FLOW_SAMPLERS
from train_utils.diffusion.verification import check_scheduler_fits
from train_utils.models.locate import POCKET_MODEL
from train_utils.pocket.demos import scenes, write_image
from train_utils.pocket.shapes import BACKGROUNDS
from train_utils.testing import smoke_test

from .support import (
    LORA_FILE,
    METHODS,
    RELEASED,
    ROOT,
    assert_same_bits,
    edited,
    encoded,
    flags_for,
    image_by_the_card,
    metrics,
    pipeline,
    pixels,
    python,
    recipe,
    recorded_updates,
    run_copy,
    script_path,
    spare_the_collector,
    succeeded,
    train,
    validation_image,
)
from .test_edits import before
from .test_losses import check, first_step, stock_text
from .test_sampler import PROMPT, pocket, sampled

FLOW = "--prediction_type flow"
KOHYA_FILE = "pytorch_lora_weights_kohya.safetensors"
PHOTOS = ROOT / "tests" / "data" / "photos" / "rc_car"
AS_IN_VALIDATION = ["--prompt", "a red circle", "--steps", "2", "--size", "64", "--guidance_scale", "5", "--seed", "0"]


def header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def by_sample(source, *flags):
    folder = Path(f"samples-{len(list(Path().glob('samples-*')))}")
    sample.main([str(source), "--output_dir", str(folder), "--device", "cpu", *map(str, flags)])
    return pixels(next(folder.glob("*-p0-0.png")))


def assert_same_image(image, expected):
    assert np.abs(image - expected).max() <= 1


def a_copy_of_pocket(name="model"):
    return shutil.copytree(POCKET_MODEL, Path(name))


# Rectified flow.


@pytest.mark.quick
def test_the_flow_loss_is_the_error_against_noise_minus_latents(data, monkeypatch):
    batches, model, gradients, row = first_step("lora", data, f"{FLOW} --flow_shift 2", monkeypatch)
    losses = []
    for batch in batches:
        time = torch.special.ndtri(batch.uniform("timestep").double()).sigmoid()
        sigma = (1000 * 2 * time / (1 + time)).ceil().float() / 1000
        noisy = torch.lerp(batch.latents, batch.noise(), sigma.view(-1, 1, 1, 1))
        states, pooled = stock_text(model, batch, data)
        added = {"text_embeds": pooled, "time_ids": batch.time_ids}
        output = model.unet(noisy, 1000 * sigma, states, added_cond_kwargs=added).sample
        losses.append((output - (batch.noise() - batch.latents)).square().mean((1, 2, 3)))
    check(losses, model, gradients, row)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "quartiles"),
    [
        ({"flow_shift": 1, "timestep_distribution": "uniform"}, [250, 500, 750]),
        ({"timestep_distribution": "uniform"}, [500, 750, 900]),
        ({"flow_shift": 1}, [337.5, 500, 662.5]),  # sigmoid(-0.6745) is 0.3375.
        ({"flow_shift": 1, "logit_mean": math.log(3), "logit_std": 2}, [437.7, 750, 920.4]),
    ],
)
def test_flow_timesteps_have_the_shifted_distribution(options, quartiles):
    schedule = pocket(prediction_type="flow", **options).noise_schedule()
    times = schedule.model_time(schedule.timesteps(torch.tensor([0.25, 0.5, 0.75])))
    assert times.tolist() == pytest.approx(quartiles, abs=1)


@pytest.mark.quick
def test_min_snr_weights_a_flow_models_error_in_the_clean_latents():
    weights = pocket(prediction_type="flow").noise_schedule().loss_weights(torch.tensor([99, 499]), snr_gamma=5)
    assert weights.tolist() == pytest.approx([5 * 0.1**2, 1 * 0.5**2])


@pytest.mark.quick
def test_the_default_flow_sampler_is_eulers_method():
    seen = []

    def model(noisy_latents, times, _batch):
        seen.append((noisy_latents[:1], times[0].item()))
        return noisy_latents.sin()

    latents = sampled(pocket(prediction_type="flow"), model, replace(PROMPT, steps=4))
    sigmas = [3 * u / (1 + 2 * u) for u in (0.999, 0.74925, 0.4995, 0.24975, 0)]
    expected = seen[0][0]
    for sigma, following in zip(sigmas, sigmas[1:], strict=False):
        expected = expected + (following - sigma) * expected.sin()
    assert [time for _, time in seen] == pytest.approx([1000 * sigma for sigma in sigmas[:-1]], abs=1)
    torch.testing.assert_close(latents, expected, atol=1e-4, rtol=0)


@pytest.mark.quick
@pytest.mark.parametrize("shift", [1, 3, 60])
@pytest.mark.parametrize("sampler", FLOW_SAMPLERS)
def test_every_flow_sampler_reaches_the_clean_image(sampler, shift):
    def perfect_model(noisy_latents, times, _batch):
        return (noisy_latents - 0.5) / (times[0] / 1000)

    base = pocket(prediction_type="flow", flow_shift=shift)
    latents = sampled(base, perfect_model, replace(PROMPT, sampler=sampler, steps=25))
    assert (latents - 0.5).abs().max() < 0.02


@pytest.mark.parametrize("name", METHODS)
def test_every_script_trains_and_records_flow(name, data):
    out = train(name, data, "out", f"{FLOW} --flow_shift 2.5 --max_train_steps 1", validate=True)
    assert "ModelSamplingSD3 node with shift 2.5" in (out / "README.md").read_text()
    if (config := out / "scheduler" / "scheduler_config.json").exists():
        assert json.loads(config.read_text())["flow_shift"] == 2.5
    else:
        headers = [header(path) for path in out.glob("*.safetensors")]
        assert {(h["modelspec.prediction_type"], h["ss_discrete_flow_shift"]) for h in headers} == {("flow", "2.5")}
    if name in ("controlnet", "t2i_adapter"):
        shutil.copy(data.with_name("paired") / "p0.png", "control.png")
    if name not in ("instruct_pix2pix", "inpainting", "slider"):  # Their cards take other inputs than validation.
        assert_same_image(image_by_the_card(out), validation_image(out, 1))


@pytest.mark.parametrize("name", ["lora", "fine_tune"])
def test_flow_and_its_latents_follow_the_weights_everywhere(name, data):
    extra = f"{FLOW} --flow_shift 2 --latent_scale 1.5 --latent_offset -0.2 --save_precision fp32 --snapshot_steps 3"
    out = train(name, data, "out", extra, validate=True)
    expected = validation_image(out, 3)
    assert_same_image(image_by_the_card(out), expected)
    assert_same_image(by_sample(out), expected)
    alone = shutil.copy(next((out / "snapshots").iterdir()), "alone.safetensors")
    base = ["--base", "pocket"] if name == "lora" else ["--model_config", "pocket"]
    assert_same_image(by_sample(alone, *base, *AS_IN_VALIDATION), expected)
    if name == "lora":
        lora_tool.main(["merge", alone, "merged", *base])
        assert_same_image(by_sample("merged", *AS_IN_VALIDATION), expected)


@pytest.mark.parametrize("name", ["lora", "fine_tune"])
def test_each_file_in_a_folder_is_sampled_with_its_own_objective(name, data):
    objectives = {"a": "", "b": "--prediction_type v_prediction", "c": f"{FLOW} --flow_shift 2 --latent_scale 1.5"}
    Path("files").mkdir()
    for stem, flags in objectives.items():
        out = train(name, data, stem, f"{flags} --save_precision fp32 --snapshot_steps 3", validate=True)
        shutil.copy(next((out / "snapshots").iterdir()), f"files/{stem}.safetensors")
    sample.main(["files", "--base", "pocket", "--device", "cpu", *AS_IN_VALIDATION])
    for stem in objectives:
        assert_same_image(pixels(f"samples/{stem}-p0-0.png"), validation_image(stem, 3))
        assert ("Shift: 2" in Image.open(f"samples/{stem}-p0-0.png").text["parameters"]) == (stem == "c")
    # A LoRA's header speaks for its base model, and a whole model's only for itself.
    assert_same_image(pixels("samples/base-model-p0-0.png"), validation_image("c" if name == "lora" else "a", 0))


@pytest.mark.quick
def test_latents_take_the_given_or_the_vaes_own_scale_and_offset(data):
    def latents(extra):
        return next(encoded(data, extra).batches(1)).latents

    raw = latents("") / pipeline().vae.config.scaling_factor
    torch.testing.assert_close(latents("--latent_scale 0.14 --latent_offset -0.47"), (raw + 0.47) * 0.14)
    vae = shutil.copytree(POCKET_MODEL / "vae", Path("vae"))
    config = json.loads((vae / "config.json").read_text())
    (vae / "config.json").write_text(json.dumps(config | {"scaling_factor": 0.5, "shift_factor": 0.25}))
    torch.testing.assert_close(latents(f"{FLOW} --pretrained_vae_model_name_or_path vae"), (raw - 0.25) * 0.5)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (f"{FLOW} --validation_sampler dpmpp_2m_karras", "the samplers are euler, .* not 'dpmpp_2m_karras'"),
        (f"{FLOW} --debiased_estimation_loss", "predicts epsilon or v_prediction, and this one predicts flow"),
        ("--validation_sampler lcm --validation_inference_steps 60", "LCMScheduler cannot sample in 60 steps"),
    ],
)
def test_what_an_objective_cannot_do_is_refused(extra, cause, data):
    with pytest.raises(TrainingError, match=cause):
        train("lora", data, "out", extra, validate=True)


def test_a_released_script_takes_flow_too(data, reference):
    old = run_copy("lora", [], data, "old", FLOW, folder=RELEASED)
    assert metrics(old, "loss") == pytest.approx(metrics(reference("lora", FLOW), "loss"), rel=0.02)  # Its time is t.


# A copy's own objective.


@pytest.mark.parametrize(
    ("title", "scheduler", "prediction"),
    [
        ("Another scheduler", "DDIMScheduler", "sample"),
        ("Your own schedule", "DPMSolverMultistepScheduler", "flow"),
        ("LCM distillation", "LCMScheduler", "epsilon"),
    ],
)
def test_a_declared_objective_reaches_validation_sample_the_card_and_a_merge(title, scheduler, prediction, data):
    out = run_copy("lora", recipe(title, "objectives.md"), data, "out", "--validation_guidance_scale 5", validate=True)
    expected = validation_image(out, 3)
    assert (
        np.abs(validation_image(train("lora", data, "plain", validate=True), 0) - validation_image(out, 0)).max() > 20
    )
    assert header(out / KOHYA_FILE)["modelspec.prediction_type"] == prediction
    assert_same_image(image_by_the_card(out), expected)
    assert_same_image(by_sample(out), expected)
    alone = shutil.copy(out / LORA_FILE, "alone.safetensors")
    assert_same_image(by_sample(alone, "--base", "pocket", *AS_IN_VALIDATION), expected)
    lora_tool.main(["merge", str(out), "merged"])
    assert type(pipeline(source="merged").scheduler).__name__ == scheduler
    assert_same_image(by_sample("merged", *AS_IN_VALIDATION), expected)


def test_the_recipes_own_schedule_trains_what_the_flag_does(data):
    own = run_copy("lora", recipe("Your own schedule", "objectives.md"), data, "own")
    assert_same_bits(own, train("lora", data, "flag", f"{FLOW} --flow_shift 2"))


@pytest.mark.parametrize("title", ["Another scheduler", "Your own schedule", "LCM distillation"])
def test_a_copys_run_goes_on_only_with_its_declared_objective(title, data):
    edits = recipe(title, "objectives.md")
    out = run_copy("lora", edits, data, "out", "--checkpointing_steps 3")
    result = (out / KOHYA_FILE).read_bytes()
    resume = "--resume_from_checkpoint latest --max_train_steps 4"
    with pytest.raises(TrainingError, match="Resume with th(at|e) script"):
        train("lora", data, "out", resume)
    assert (out / KOHYA_FILE).read_bytes() == result
    with pytest.raises(TrainingError, match="was trained (with --prediction_type flow|by a script that declares)"):
        train("lora", data, "new", f"--init_lora {out / KOHYA_FILE}")
    converted = train("lora", data, "new", f"--init_lora {out / KOHYA_FILE} --prediction_type epsilon")
    assert "scheduler_config" not in header(converted / KOHYA_FILE)
    assert metrics(run_copy("lora", edits, data, "out", resume), "step") == [1, 2, 3, 4]


def test_a_plain_run_is_resumed_with_another_sampler_but_not_another_objective(data):
    train("lora", data, "out", "--checkpointing_steps 3")
    resume = "--resume_from_checkpoint latest --max_train_steps 4"
    with pytest.raises(
        TrainingError, match="trained as epsilon, .* go on as flow, shift 2, from the script's FlowMatch"
    ):
        run_copy("lora", recipe("Your own schedule", "objectives.md"), data, "out", resume)
    unipc = [
        before("class Denoiser", "from diffusers import UniPCMultistepScheduler"),
        declaring("scheduler=UniPCMultistepScheduler.from_config(base.scheduler_config)"),
    ]
    assert metrics(run_copy("lora", unipc, data, "out", resume), "step") == [1, 2, 3, 4]


def test_a_flag_that_contradicts_a_declared_scheduler_stops_training_and_wins_in_sample(data):
    edits = recipe("Your own schedule", "objectives.md")
    with pytest.raises(TrainingError, match="--flow_shift is 5.0, but the script's FlowMatchEuler.* is for 2.0"):
        run_copy("lora", edits, data, "out", "--flow_shift 5")
    own = run_copy("lora", edits, data, "own")
    by_flag = train("lora", data, "flag", f"{FLOW} --flow_shift 2")
    shifted = [*AS_IN_VALIDATION, "--flow_shift", 5]
    assert_same_image(by_sample(own, *shifted), by_sample(by_flag, *shifted))
    assert np.abs(by_sample(own, *shifted) - by_sample(own, *AS_IN_VALIDATION)).max() > 5


def declaring(arguments):
    return "opts.max_timestep)", f"opts.max_timestep, {arguments})"


def test_a_scheduler_class_of_the_scripts_own_is_named_in_the_card(data):
    edits = [
        before("class Denoiser", "import diffusers\nclass MyScheduler(diffusers.EulerDiscreteScheduler): pass"),
        declaring("scheduler=MyScheduler.from_config(base.scheduler_config)"),
    ]
    out = run_copy("lora", edits, data, "out", validate=True)
    assert "pipe.scheduler = MyScheduler(beta_start=0.00085" in (out / "README.md").read_text()
    with pytest.raises(TrainingError, match="MyScheduler is not one of diffusers' schedulers"):
        by_sample(out)
    spare_the_collector()
    smoke_test(edited("lora", edits), "--train_data_dir", data)


@pytest.mark.quick
@pytest.mark.parametrize(
    "name",
    [
        "DDPM",
        "DDIM",
        "PNDM",
        "HeunDiscrete",
        "EulerAncestralDiscrete",
        "KDPM2Discrete",
        "DEISMultistep",
        "DPMSolverSinglestep",
        "UniPCMultistep",
        "LCM",
        "TCD",
        "EDMEuler",
        "EDMDPMSolverMultistep",
    ],
)
def test_diffusers_schedulers_can_be_declared(name):
    base, kind = pocket(), getattr(diffusers, f"{name}Scheduler")
    config = {} if "EDM" in name else base.scheduler_config | {"clip_sample": False}
    assert type(base.noise_schedule(scheduler=kind.from_config(config)).scheduler()) is kind


@pytest.mark.quick
def test_a_scheduler_that_cannot_sample_the_schedule_is_refused():
    base = pocket()
    flow = type(pocket(prediction_type="flow").schedule)
    with pytest.raises(TrainingError, match="EulerDiscreteScheduler does not sample what FlowSchedule trains"):
        base.noise_schedule(kind=flow)
    with pytest.raises(TrainingError, match="DDIMScheduler does not sample .* clip_sample=False"):
        base.noise_schedule(scheduler=diffusers.DDIMScheduler.from_config(base.scheduler_config))
    with pytest.raises(TrainingError, match="pipelines cannot run FlowMatchHeunDiscreteScheduler"):
        pocket().noise_schedule(scheduler=diffusers.FlowMatchHeunDiscreteScheduler())
    check_scheduler_fits(pocket().schedule, "lcm")
    scheduler = pocket().schedule.scheduler()
    scheduler.register_to_config(spacing=print)
    with pytest.raises(TrainingError, match="could not record the scheduler's config"):
        pocket().noise_schedule(scheduler=scheduler)


NOISING = "    noisy_latents = schedule.add_noise(batch.latents, input_noise, timesteps)\n"
TARGET = "    target = schedule.target(batch.latents, noise, timesteps)\n"
STRAIGHT = "    noisy_latents = batch.latents.lerp(noise, (timesteps.view(-1, 1, 1, 1) + 1) / 1000)\n"
FLOW_BY_HAND = [(NOISING, STRAIGHT), (TARGET, "    target = noise - batch.latents\n")]
FLIPPED = before("    noise = sample_noise", "batch.latents = batch.latents.flip(-1).roll(1, -2)")
BYPASSES = {
    "flow": (FLOW_BY_HAND, "", "the model gets .* in its input"),
    "flow in a narrow range": (FLOW_BY_HAND, "--min_timestep 600 --max_timestep 610", r"target is -1.\d \* latents"),
    "times from 0 to 1": ([("schedule.model_time(timesteps)", "timesteps / 1000")], FLOW, "told times up to 1"),
    "reversed time": (
        [("schedule.model_time(timesteps)", "1000 - timesteps")],
        f"{FLOW} --min_timestep 700 --max_timestep 710",
        "input is not the schedule's for the time that it is told",
    ),
    "flow's target alone": (FLOW_BY_HAND[1:], "--ip_noise_gamma 0.1", r"target is -1.0 \* latents \+ 1.0 \* noise"),
    "the clean latents": ([(TARGET, "    target = batch.latents\n")], "--loss_type l1", r"is 1.0 \* latents \+ 0.0"),
    "the other sign": ([(TARGET, "    target = batch.latents - noise\n")], FLOW, r"is 1.0 \* latents - 1.0 \* noise"),
    "the noise for a v model": ([(TARGET, "    target = noise\n")], "--prediction_type v_prediction", "its target is"),
    "flow on flipped latents": ([FLIPPED, *FLOW_BY_HAND], "", "in its input"),
    "the clean latents, flipped": ([FLIPPED, (TARGET, "    target = batch.latents\n")], "", r"is 1.0 \* latents"),
    "torch's own noise": (
        [("sample_noise(batch, opts)", "batch.latents.clone().normal_()"), *FLOW_BY_HAND],
        "--mixed_precision bf16",
        "in its input",
    ),
}


@pytest.mark.parametrize("bypass", BYPASSES)
def test_a_loss_that_bypasses_the_schedule_stops_before_training(bypass, data):
    edits, extra, evidence = BYPASSES[bypass]
    with recorded_updates() as updates, pytest.raises(TrainingError, match=f"{evidence}.*noise_schedule\\(kind="):
        run_copy("lora", edits, data, "out", extra)
    assert not updates and not Path("out").exists()


def test_a_released_script_with_a_flow_loss_stops_too(data):
    edits = [("schedule.add_noise(batch.latents, perturbed(noise, batch, opts), timesteps)", STRAIGHT[20:-1])]
    with pytest.raises(TrainingError, match="does not train the schedule's objective"):
        run_copy("lora", [*edits, FLOW_BY_HAND[1]], data, "out", folder=RELEASED)


def test_a_hand_written_loss_passes_once_it_is_declared(data, reference):
    out = run_copy("lora", FLOW_BY_HAND, data, "out", FLOW)
    assert metrics(out, "loss") == pytest.approx(metrics(reference("lora", FLOW), "loss"), rel=1e-4)


def test_an_unverified_loss_trains_and_is_only_warned_of_on_resuming(data, capsys):
    run_copy("lora", [*FLOW_BY_HAND, declaring("verify=False")], data, "out", "--checkpointing_steps 3")
    out = run_copy("lora", FLOW_BY_HAND, data, "out", "--max_train_steps 4 --resume_from_checkpoint latest")
    assert "warning: the loss does not train" in capsys.readouterr().err and metrics(out, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("edits", "extra", "is_checked"),
    [
        ([FLIPPED], "--noise_offset 0.2 --adaptive_noise_scale 0.2 --ip_noise_gamma 0.3 --loss_type huber", True),
        ([], f"{FLOW} --multires_noise_iterations 4 --snr_gamma 5 --mixed_precision fp16", True),
        ([before("    noise = sample_noise", "batch.latents = batch.latents.tanh()")], "", False),
    ],
)
def test_a_sound_loss_trains_and_the_run_says_if_it_is_unchecked(edits, extra, is_checked, data, capsys):
    assert metrics(run_copy("lora", edits, data, "out", extra), "step") == [1, 2, 3]
    assert ("The loss is not checked" not in capsys.readouterr().out) == is_checked


def test_a_lora_is_continued_with_its_recorded_objective_or_a_chosen_one(data, reference):
    recorded = f"{FLOW} --flow_shift 2.5 --latent_scale 1.5"
    start = f"--init_lora {reference('lora', recorded) / KOHYA_FILE}"
    with pytest.raises(TrainingError, match=f"was trained with {recorded}. Add that"):
        train("lora", data, "out", start)
    with pytest.raises(TrainingError, match=f"was trained with {recorded}. Add that"):
        train("lora", data, "out", f"{start} --resume_from_checkpoint latest")  # With no checkpoint, it is a new run.
    with pytest.raises(TrainingError, match="was trained with --flow_shift 2.5. Add that"):
        train("lora", data, "out", f"{start} {FLOW} --latent_scale 1.5")
    assert header(train("lora", data, "same", f"{start} {recorded}") / LORA_FILE)["ss_discrete_flow_shift"] == "2.5"
    other = train("lora", data, "other", f"{start} --prediction_type epsilon --latent_scale 1.5")
    assert header(other / LORA_FILE)["modelspec.prediction_type"] == "epsilon"


def test_converting_in_a_runs_folder_keeps_the_layout_and_the_objective(reference):
    run = reference("lora", FLOW)
    lora_tool.main(["convert", str(run / LORA_FILE), "new.safetensors", "--to", "kohya"])
    torch.testing.assert_close(load_file("new.safetensors"), load_file(run / KOHYA_FILE))
    assert header("new.safetensors")["modelspec.prediction_type"] == "flow"


def test_distilling_from_another_model_is_not_taken_for_a_bypass(data):
    edits = [(TARGET, "    target = teacher(noisy_latents, timesteps, batch).detach()\n")]
    edits += [before("    loss_fn = ", "global teacher; teacher = Denoiser(base.load_unet(), None)")]
    assert metrics(run_copy("lora", edits, data, "out"), "loss")[0] < 1e-9  # The student starts as the teacher.


# What the model itself predicts.


def conversion_flags(folder, prediction, steps):
    for index, scene in enumerate(scenes(128, seed=11)):
        write_image(folder / "shapes" / f"{index:03d}.png", scene.paint(), scene.caption)
    extra = f"--prediction_type {prediction} --max_train_steps {steps} --train_batch_size 8 --lr_scheduler cosine"
    return flags_for("fine_tune", folder / "shapes", folder / "out", f"{extra} --proportion_empty_prompts 0.1")


@pytest.fixture(scope="module")
def converted(once):
    """The pocket model, tuned to another objective, in a folder that claims epsilon."""

    def model(prediction):
        def make(folder):
            flags = conversion_flags(folder, prediction, 100)
            succeeded(python(script_path("fine_tune"), *flags, "--output_single_file"))
            shutil.copy(POCKET_MODEL / "scheduler" / "scheduler_config.json", folder / "out" / "scheduler")
            tensors = load_file(folder / "out" / "model.safetensors")
            save_file({key: tensors[key] for key in tensors if key != "v_pred"}, folder / "bare.safetensors")

        return once(("converted", prediction), make)

    return model


@pytest.mark.parametrize("prediction", ["v_prediction", "flow"])
@pytest.mark.parametrize("form", ["out", "bare.safetensors --model_config pocket"])
def test_an_unmarked_model_stops_and_names_the_flag_on_photos_that_it_cannot_draw(prediction, form, converted, capsys):
    flags = f"--pretrained_model_name_or_path {converted(prediction)}/{form} --instance_prompt 'a sks toy'"
    with pytest.raises(TrainingError, match=f"predicts {prediction}, and not epsilon.*--prediction_type {prediction}"):
        train("lora", PHOTOS, "out", flags)
    assert not Path("out").exists()
    train("lora", PHOTOS, "out", f"{flags} --prediction_type {prediction}")
    assert "converts" not in capsys.readouterr().err
    train("lora", PHOTOS, "back", f"{flags} --prediction_type epsilon")
    assert f"predicts {prediction} so far, so this run converts it to epsilon" in capsys.readouterr().err


def test_no_class_images_are_generated_for_the_wrong_objective(converted, data):
    flags = "--with_prior_preservation --class_prompt toy --num_class_images 1 --validation_inference_steps 2"
    flags += f" --pretrained_model_name_or_path {converted('flow')}/out --class_data_dir"
    with pytest.raises(TrainingError, match="--prediction_type flow"):
        train("dreambooth", data, "out", f"{flags} none")
    assert not list(Path().glob("none/*"))
    train("dreambooth", data, "as-it-is", f"{flags} flow {FLOW}")
    train("dreambooth", data, "converting", f"{flags} epsilon --prediction_type epsilon")
    assert np.array_equal(pixels("flow/class-00000.png"), pixels("epsilon/class-00000.png"))


def test_a_flow_config_is_followed(converted, data, capsys):
    folder = shutil.copytree(converted("flow") / "out", Path("model"))
    diffusers.FlowMatchEulerDiscreteScheduler(shift=2.5).save_pretrained(folder / "scheduler")
    out = train("lora", data, "out", "--pretrained_model_name_or_path model", validate=True)
    assert "Prediction type: flow, shift 2.5, from the model's scheduler_config.json" in capsys.readouterr().out
    assert_same_image(image_by_the_card(out), validation_image(out, 3))


def test_a_plain_model_that_claims_v_prediction_stops(data):
    diffusers.EulerDiscreteScheduler(prediction_type="v_prediction").save_pretrained(a_copy_of_pocket() / "scheduler")
    with pytest.raises(TrainingError, match="predicts epsilon, and not v_prediction"):
        train("lora", data, "out", "--pretrained_model_name_or_path model")


def test_a_plain_model_that_names_an_edm_scheduler_gets_sdxls_schedule(data, reference):
    diffusers.EDMDPMSolverMultistepScheduler().save_pretrained(a_copy_of_pocket() / "scheduler")
    out = train("lora", data, "out", "--pretrained_model_name_or_path model", validate=True)
    assert_same_bits(out, reference("lora"))  # So the measurement, which the built-in model skips, changed nothing.
    assert_same_image(image_by_the_card(out), validation_image(reference("lora", validate=True), 3))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_goes_on(seed, data):
    torch.manual_seed(seed)
    unet = diffusers.UNet2DConditionModel.from_config(pipeline().unet.config)
    unet.save_pretrained(a_copy_of_pocket() / "unet")
    assert metrics(train("lora", data, "out", "--pretrained_model_name_or_path model"), "step") == [1, 2, 3]


def test_an_edm_model_trains_in_any_script_that_asks_for_the_models_time(data):
    diffusers.EDMEulerScheduler().save_pretrained(a_copy_of_pocket() / "scheduler")
    flags = "--pretrained_model_name_or_path model --edm_config use"
    lora, dreambooth = (metrics(train(name, data, name, flags), "loss") for name in ("lora", "dreambooth"))
    assert lora[0] == dreambooth[0]
    with pytest.raises(TrainingError, match="model_time"):
        run_copy("lora", [], data, "old", flags, folder=RELEASED)


@pytest.mark.slow
def test_the_pocket_model_converted_to_flow_draws_its_prompts():
    wanted = scenes(12, seed=5)
    flags = [*conversion_flags(Path(), "flow", 400), "--num_validation_images", 1, "--validation_guidance_scale", 3]
    succeeded(python(script_path("fine_tune"), *flags, "--validation_prompt", *(scene.caption for scene in wanted)))
    before_, after = (np.array([validation_image("out", step, i) for i in range(12)]) for step in (0, 400))
    assert shape_scores.share_in_colour(after, wanted) >= 11 / 12
    assert shape_scores.share_on_ground(after, [scene.background for scene in wanted]) >= 11 / 12

    def ground_error(images):
        """The epsilon model gives the right colours as flow too, but washed out."""
        grounds = [BACKGROUNDS[scene.background] for scene in wanted]
        return np.abs(np.array(list(map(shape_scores.ground_of, images))) - grounds).mean()

    assert ground_error(after) < ground_error(before_) / 3
    sample.main(["out", "--output_dir", "samples", "--device", "cpu"])
    for index in range(12):
        assert_same_image(pixels(f"samples/out-p{index}-0.png"), after[index])
    code = Path("out/README.md").read_text().split("```python\n")[1].split("```")[0]
    settings = ", num_inference_steps=25, guidance_scale=3, generator=torch.Generator().manual_seed(0)).images"
    exec(code.replace(").images", settings), scope := {})
    assert_same_image(np.array(scope["image"], int), after[0])
