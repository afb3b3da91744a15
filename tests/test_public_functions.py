"""The four public functions, each alone in a plain diffusers loop."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate.tracking import TensorBoardTracker
from diffusers import DDPMScheduler
from peft import LoraConfig
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_utils
from train_utils import AutocastManager, TrainingError, log_validation, refuse_bf16_on_mps, unify_attention_dtypes
from train_utils.precision import attention

from .support import pipeline

pytestmark = pytest.mark.quick

ORIGINAL_ERROR = "Expected query, key, and value to have the same dtype"


def lora_pipeline(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    pipe = pipeline().to(device)
    for model in (pipe.unet, pipe.vae, pipe.text_encoder, pipe.text_encoder_2):
        model.requires_grad_(False)
    torch.nn.Module.to(pipe.unet, dtype)
    pipe.unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"]))
    for parameter in trainable(pipe):
        parameter.data = parameter.data.float()
    return pipe


def trainable(pipe):
    return [parameter for parameter in pipe.unet.parameters() if parameter.requires_grad]


def plain_loss(pipe, dtype=torch.float32):
    device, generator = pipe.unet.device, torch.Generator().manual_seed(1)
    states, _, pooled, _ = pipe.encode_prompt("a red circle", do_classifier_free_guidance=False)
    pixels = torch.rand(1, 3, 64, 64, generator=generator).to(device)
    latents = pipe.vae.encode(pixels).latent_dist.mode().float() * pipe.vae.config.scaling_factor
    noise, timestep = torch.randn(latents.shape, generator=generator).to(device), torch.tensor([500], device=device)
    noisy = DDPMScheduler.from_config(pipe.scheduler.config).add_noise(latents, noise, timestep)
    added = {"text_embeds": pooled.to(dtype), "time_ids": torch.tensor([[64, 64, 0, 0, 64, 64]], device=device)}
    return F.mse_loss(
        pipe.unet(noisy.to(dtype), timestep, states.to(dtype), added_cond_kwargs=added).sample.float(), noise
    )


def make_queries_fp32(unet):
    for name, module in unet.named_modules():
        if name.endswith("attn2.to_q"):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())


def test_the_public_surface():
    names = ["AutocastManager", "TrainingError", "log_validation", "refuse_bf16_on_mps", "unify_attention_dtypes"]
    assert train_utils.__all__ == names


@pytest.mark.parametrize("use_autocast", [True, False])
@pytest.mark.parametrize(("name", "dtype"), [("no", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_manager_trains_a_plain_loop_in_the_named_dtype(name, dtype, use_autocast, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Such as torch's warning about a CUDA scaler without CUDA.
        precision = AutocastManager(name, "cpu", use_autocast=use_autocast)
    assert f"loss scaler {'on' if name == 'fp16' else 'off'}" in capsys.readouterr().out
    pipe, seen = lora_pipeline(), {}
    for model in (pipe.unet, pipe.vae, pipe.text_encoder, pipe.text_encoder_2):
        precision.prepare(model)
    pipe.unet.conv_out.register_forward_hook(lambda _m, _i, output: seen.update(unet=output.dtype))
    pipe.vae.encoder.conv_out.register_forward_hook(lambda _m, _i, output: seen.update(vae=output.dtype))
    optimizer, losses = torch.optim.AdamW(trainable(pipe), 3e-3), []
    for _ in range(8):
        with precision.autocast():
            loss = plain_loss(pipe)
        precision.scaler.scale(loss).backward()
        precision.scaler.step(optimizer)
        precision.scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert seen == {"unet": dtype, "vae": torch.float32}
    assert {parameter.dtype for parameter in trainable(pipe)} == {torch.float32}
    assert pipe.unet.conv_in.weight.dtype == dtype
    assert (precision.scaler.get_scale() > 1) == (name == "fp16")
    assert losses[-1] < losses[0]


def test_a_vae_that_overflows_in_fp16_stays_finite_and_one_that_allows_half_gets_it():
    precision, vae, pixels = AutocastManager("fp16", "cpu"), pipeline().vae, torch.rand(1, 3, 64, 64)
    vae.encoder.conv_in.weight.data *= 1e6
    with precision.autocast():
        assert not vae.encode(pixels).latent_dist.mean.isfinite().all()
        assert precision.prepare(vae).encode(pixels).latent_dist.mean.isfinite().all()
    vae.register_to_config(force_upcast=False)
    assert precision.prepare(vae).dtype == torch.float16


@pytest.mark.parametrize("checkpointing", [False, True])
def test_unification_cures_the_original_error(checkpointing):
    reference, pipe = lora_pipeline(torch.float16), lora_pipeline(torch.float16)
    plain_loss(reference, torch.float16).backward()
    make_queries_fp32(pipe.unet)
    if checkpointing:
        pipe.unet.enable_gradient_checkpointing()
    with pytest.raises(RuntimeError, match=ORIGINAL_ERROR):
        plain_loss(pipe, torch.float16)
    unify_attention_dtypes(pipe.unet)
    unify_attention_dtypes(pipe.unet)
    plain_loss(pipe, torch.float16).backward()
    assert any(parameter.grad.any() for parameter in trainable(pipe))
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(trainable(pipe), trainable(reference), strict=True))


@pytest.mark.parametrize("odd_one", range(3), ids=["query", "key", "value"])
def test_whichever_of_the_three_differs_all_get_the_values_dtype(odd_one):
    class Attention(torch.nn.Module):
        def forward(self, *parts):
            return F.scaled_dot_product_attention(*parts)

    parts = [torch.randn(1, 2, 5, 8).half() for _ in range(3)]
    parts[odd_one] = parts[odd_one].float()
    unify_attention_dtypes(module := Attention())
    expected = F.scaled_dot_product_attention(*(part.to(parts[2].dtype) for part in parts))
    torch.testing.assert_close(module(*parts), expected, atol=0, rtol=0)


def test_unification_reaches_text_encoders_and_vaes_and_survives_a_copy():
    pipe = pipeline()
    encoder, vae = pipe.text_encoder_2.half(), torch.nn.Module.half(pipe.vae)
    calls = [
        (encoder, encoder.text_model.encoder.layers[0].self_attn.q_proj, torch.tensor([[1, 2, 3]])),
        (vae, vae.encoder.mid_block.attentions[0].to_q, torch.rand(1, 3, 32, 32).half()),
    ]
    for model, query, example in calls:
        query.register_forward_hook(lambda _module, _inputs, output: output.float())
        with pytest.raises(RuntimeError, match=ORIGINAL_ERROR):
            model(example)
        unify_attention_dtypes(model)
        twin = copy.deepcopy(model)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        assert twin(example)[0].isfinite().all()


def test_a_mask_gets_the_same_dtype_and_a_fully_masked_row_stays_finite():
    class Own(torch.nn.Module):
        def forward(self, x, mask):
            return F.scaled_dot_product_attention(query=x.float(), key=x, value=x, attn_mask=mask)

    module, x, mask = Own(), torch.randn(1, 2, 4, 8).half(), torch.zeros(4, 4, dtype=torch.float64)
    mask[:, 1:] = -1e30
    mask[3] = -1e30
    unify_attention_dtypes(module)
    output = module(x, mask)
    assert output.isfinite().all()
    assert torch.equal(output[:, :, 0], x[:, :, 0])


@pytest.mark.parametrize("mask_rows", [0, 1, 50])
def test_chunked_attention_is_equal_and_keeps_no_scores(mask_rows, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SCORES", 2 * 3 * 7 * 50)
    inputs = [torch.randn(2, 3, 50, 4, requires_grad=True) for _ in range(3)]
    mask, saved = torch.randn(2, 1, mask_rows, 50) if mask_rows else None, []
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
            chunked = attention.attend_in_chunks(*inputs, mask)
        whole = F.scaled_dot_product_attention(*inputs, mask)
        gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in (chunked, whole)]
    torch.testing.assert_close((chunked, gradients[0]), (whole, gradients[1]))
    assert not [shape for shape in saved if shape[-1:] == (50,) and shape[1] == 3]


def test_the_refusal_judges_the_resolved_precision_and_device(monkeypatch):
    refuse_bf16_on_mps("bf16", "cpu")
    assert plain_loss(lora_pipeline(torch.bfloat16), torch.bfloat16).isfinite()
    refuse_bf16_on_mps("fp16", "mps")
    refuse_bf16_on_mps(None, "mps")
    with pytest.raises(TrainingError, match="--mixed_precision fp16.*--allow_mps_bf16"):
        refuse_bf16_on_mps("bf16", torch.device("mps", 0))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.raises(TrainingError, match="refused"):
        refuse_bf16_on_mps(device="mps")
    refuse_bf16_on_mps("no", "mps")


def test_validation_in_a_plain_loop_logs_images_and_changes_nothing(tmp_path):
    def loop(validate):
        pipe = lora_pipeline()
        pipe.unet.train().mid_block.eval()
        modes, optimizer = [m.training for m in pipe.unet.modules()], torch.optim.AdamW(trainable(pipe), 1e-2)
        for step in (1, 2):
            (plain_loss(pipe) * torch.rand(())).backward()
            optimizer.step()
            if validate:
                arguments = {"num_images": 2, "seed": 5, "trackers": [tracker], "num_inference_steps": 3}
                log_validation(pipe, ["a red circle", "a/b"], step=step, output_dir=tmp_path, **arguments)
        assert [module.training for module in pipe.unet.modules()] == modes
        return pipe

    tracker = TensorBoardTracker("run", tmp_path)
    tracker.start()
    pipe = loop(validate=True)
    assert all(map(torch.equal, trainable(pipe), trainable(loop(validate=False))))
    stock = pipe("a red circle", num_inference_steps=3, generator=torch.Generator().manual_seed(6)).images[0]
    assert np.array_equal(Image.open(tmp_path / "validation" / "step-000002-p0-1.png"), stock)
    assert len(list((tmp_path / "validation").iterdir())) == 8
    tracker.finish()
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert [image.step for image in events.Images("validation/0: a red circle")] == [1, 2]


def test_validation_keeps_mixed_dtypes_and_decodes_a_half_vae_in_fp32(tmp_path):
    pipe, precision = lora_pipeline(), AutocastManager("fp16", "cpu")
    for model in (pipe.unet, pipe.text_encoder, pipe.text_encoder_2):
        precision.prepare(model)
    pipe.vae.decoder.conv_in.weight.data *= 4e4
    torch.nn.Module.half(pipe.vae)
    dtypes = [p.dtype for model in (pipe.unet, pipe.vae) for p in model.parameters()]
    images = log_validation(pipe, "a toy", step=0, output_dir=tmp_path, precision=precision, num_inference_steps=2)
    assert [p.dtype for model in (pipe.unet, pipe.vae) for p in model.parameters()] == dtypes
    assert np.array(images[0][0]).std() > 0
