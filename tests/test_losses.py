"""Each script's loss and gradients against a plain computation with stock diffusers and peft."""

import copy
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, EDMEulerScheduler, EulerDiscreteScheduler
from diffusers.training_utils import compute_snr

from train_utils.diffusion import NoiseSchedule, squared_error
from train_utils.models.locate import POCKET_MODEL
from train_utils.pocket.architecture import build_scheduler

from .support import flat, metrics, pipeline, prior, relative, script, skip_probes, spy_on_updater, train

pytestmark = pytest.mark.quick


def first_step(name, data, extra, monkeypatch):
    """The step's batches, a stock copy of the model before it, and the script's gradients and metrics."""
    taken = {}

    def wake_and_copy(model):  # Weights that start at zero would hide most gradients.
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.any():
                parameter.data.normal_(std=0.05)
        taken["model"] = copy.deepcopy(model)

    def keep_gradients(engine):
        taken["gradients"] = {key: p.grad.clone() for key, p in engine.parameters.items()}

    monkeypatch.setattr("train_utils.optimization.engine.Engine.update", keep_gradients)
    updaters = spy_on_updater(monkeypatch, name, wake_and_copy)
    out = train(name, data, "out", f"--max_train_steps 1 --train_batch_size 4 --max_grad_norm 0 {extra}")
    return list(updaters[0].data.batches(1)), taken["model"], taken["gradients"], metrics(out)[0]


def stock_text(model, batch, data):
    pipe = (
        pipeline(**dict(model.text_encoders.named_children())) if getattr(model, "text_encoders", None) else pipeline()
    )
    captions = ["a toy" if n.startswith("class/") else (data / n).with_suffix(".txt").read_text() for n in batch.names]
    # The cache encodes captions one at a time, which rounds differently from a batch.
    groups = [captions] if batch.text is None else captions
    states, _, pooled, _ = zip(*(pipe.encode_prompt(g, do_classifier_free_guidance=False) for g in groups), strict=True)
    return torch.cat(states), torch.cat(pooled)


def check(losses, model, gradients, row):
    loss = torch.cat(losses).sum() / 4
    loss.backward()
    expected = flat({key: p.grad for key, p in model.named_parameters() if p.requires_grad})
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert row["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(), rel=1e-5)
    assert relative(flat(gradients), expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("lora", ""),
        ("lora", "--train_text_encoder --lora_alpha 8 --snr_gamma 2 --noise_offset 0.1 --lora_targets feedforward"),
        ("lora", "--prediction_type v_prediction --snr_gamma 2 --gradient_checkpointing"),
        ("dreambooth", "--snr_gamma 2 --prior_loss_weight 0.3 PRIOR"),
        ("dreambooth", "--use_dora"),
        ("controlnet", ""),
        ("t2i_adapter", "--prediction_type v_prediction"),
        # At its high timesteps the error nearly cancels, which would magnify the rounding of other kernels.
        ("t2i_adapter", "--no_fusion"),
        ("fine_tune", "--prediction_type v_prediction --zero_terminal_snr"),
        ("instruct_pix2pix", "--conditioning_dropout_prob 0.25"),
    ],
)
def test_loss_and_gradients_equal_a_plain_step(name, extra, data, monkeypatch):
    batches, model, gradients, row = first_step(name, data, extra.replace("PRIOR", prior(data)), monkeypatch)
    is_v, losses = "v_prediction" in extra, []
    scheduler = DDPMScheduler.from_config(build_scheduler().config, rescale_betas_zero_snr="zero_terminal" in extra)
    for batch in batches:
        noise, draw = batch.noise(), batch.uniform("timestep")
        if "noise_offset" in extra:
            noise = noise + 0.1 * batch.normal("offset", 4, 1, 1)
        timesteps = (1000 * (1 - draw**3 if name == "t2i_adapter" else draw)).long()
        noisy, (states, pooled) = scheduler.add_noise(batch.latents, noise, timesteps), stock_text(model, batch, data)
        if name == "instruct_pix2pix":
            states, pooled, source = states.clone(), pooled.clone(), batch.vae_modes["source"].clone()
            for index, chance in enumerate(batch.uniform("conditioning dropout")):
                if chance < 0.5:
                    states[index], pooled[index] = 0, 0
                if 0.25 <= chance < 0.75:
                    source[index] = 0
            noisy = torch.cat([noisy, source], dim=1)
        inputs = {"added_cond_kwargs": {"text_embeds": pooled, "time_ids": batch.time_ids.float()}}
        if name == "controlnet":
            control = model.controlnet(noisy, timesteps, states, batch.pixels["control"], **inputs)
            inputs["down_block_additional_residuals"] = control.down_block_res_samples
            inputs["mid_block_additional_residual"] = control.mid_block_res_sample
        if name == "t2i_adapter":
            inputs["down_intrablock_additional_residuals"] = model.adapter(batch.pixels["control"])
        target = scheduler.get_velocity(batch.latents, noise, timesteps) if is_v else noise
        loss = F.mse_loss(model.unet(noisy, timesteps, states, **inputs).sample, target, reduction="none").mean(
            (1, 2, 3)
        )
        if "snr_gamma" in extra:
            snr = compute_snr(scheduler, timesteps)
            loss = loss * torch.minimum(snr, torch.tensor(2.0)) / (snr + 1 if is_v else snr)
        losses.append(loss * torch.tensor([0.3 if n.startswith("class/") else 1.0 for n in batch.names]))
    assert sum(map(len, losses)) == (8 if "PRIOR" in extra else 4)
    check(losses, model, gradients, row)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("kind", [EulerDiscreteScheduler, EDMEulerScheduler])
def test_edm_style_training_measures_the_denoised_latents(kind, prediction, data, tmp_path, monkeypatch):
    skip_probes(monkeypatch)
    is_edm = kind is EDMEulerScheduler
    scheduler = (
        kind(prediction_type=prediction)
        if is_edm
        else kind.from_config(build_scheduler().config, prediction_type=prediction)
    )
    folder = shutil.copytree(POCKET_MODEL, tmp_path / "model")
    scheduler.save_pretrained(folder / "scheduler")
    extra = f"--pretrained_model_name_or_path {folder}" + (
        " --edm_config use" if is_edm else " --do_edm_style_training"
    )
    batches, model, gradients, row = first_step("dreambooth", data, extra, monkeypatch)
    losses = []
    for batch in batches:
        indices = 999 - (1000 * batch.uniform("timestep")).long()
        sigma, time = scheduler.sigmas[indices].view(-1, 1, 1, 1).double(), scheduler.timesteps[indices]
        noisy, (states, pooled) = batch.latents + sigma * batch.noise(), stock_text(model, batch, data)
        scaled = scheduler.precondition_inputs(noisy, sigma) if is_edm else noisy / (sigma**2 + 1).sqrt()
        added = {"text_embeds": pooled, "time_ids": batch.time_ids}
        output = model.unet(scaled.float(), time, states, added_cond_kwargs=added).sample
        if is_edm:
            denoised = scheduler.precondition_outputs(noisy, output, sigma)
        elif prediction == "epsilon":
            denoised = noisy - sigma * output
        else:
            denoised = noisy / (sigma**2 + 1) - output * sigma / (sigma**2 + 1).sqrt()
        losses.append(((denoised - batch.latents).square() * (1 if is_edm else sigma**-2)).mean((1, 2, 3)))
    check(losses, model, gradients, row)


def schedule(**limits):
    return NoiseSchedule(build_scheduler().config, torch.device("cpu"), **limits)


def test_timesteps_stay_in_range():
    draws = torch.tensor([0.0, 0.5, 1.0])
    assert schedule().timesteps(1 - draws**3).tolist() == [999, 875, 0]
    assert schedule(min_timestep=200, max_timestep=400).timesteps(draws).tolist() == [200, 300, 399]


@pytest.mark.parametrize(("strategy", "begin", "end"), [("earlier", 0, 250), ("later", 750, 1000), ("range", 100, 350)])
def test_timestep_bias(strategy, begin, end):
    module, biased = script("fine_tune"), schedule()
    limits = {"timestep_bias_begin": 100, "timestep_bias_end": 350}
    opts = module.Options(timestep_bias_strategy=strategy, timestep_bias_multiplier=3, **limits)
    biased.bias_towards(module.timestep_weights(1000, opts))
    timesteps = biased.timesteps((torch.arange(6000) + 0.5) / 6000)
    assert ((begin <= timesteps) & (timesteps < end)).sum() == 3000
    assert len(timesteps.unique()) == 1000


def test_huber_equals_the_square_up_to_delta_and_is_linear_past_it():
    assert squared_error(torch.tensor([0.5, -3.0]), torch.zeros(2), huber_delta=1).tolist() == [0.25, 5.0]


def test_zero_terminal_snr_is_saved_in_the_scheduler(data):
    out = train(
        "fine_tune", data, "out", "--prediction_type v_prediction --zero_terminal_snr --snr_gamma 5", validate=True
    )
    config = json.loads((out / "scheduler" / "scheduler_config.json").read_text())
    assert (config["prediction_type"], config["timestep_spacing"]) == ("v_prediction", "trailing")
    assert pipeline(source=out).scheduler.alphas_cumprod[-1] < 1e-6
