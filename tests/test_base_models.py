"""Single-file checkpoints as other programs write them."""

import hashlib
import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from diffusers import EDMDPMSolverMultistepScheduler
from safetensors.torch import load_file, save_file

from train_utils import TrainingError
from train_utils.files import hash_file
from train_utils.models import BaseModel, file_hashes
from train_utils.models.file_hashes import FileHashes
from train_utils.models.locate import POCKET_MODEL

from .support import assert_same_bits, load_data, metrics, skip_probes, train

UNET, CLIP_L = "model.diffusion_model.", "conditioner.embedders.0.transformer.text_model."
FILE = "--pretrained_model_name_or_path model.safetensors --model_config pocket"
EMPTY = torch.empty(0)
STRAYS = {"cond_stage_model.transformer.text_model.embeddings.position_ids": EMPTY, "lora_te_x.alpha": EMPTY}
KOHYA_FLAGS = {"ss_v_parameterization": "True", "ss_zero_terminal_snr": "True"}


@pytest.fixture(scope="module")
def sound(reference):
    return load_file(reference("fine_tune", "--learning_rate 0 --output_single_file") / "model.safetensors")


@pytest.fixture(scope="module")
def losses(reference):
    flags = {"epsilon": "", "v_prediction": "--prediction_type v_prediction"}
    flags["v_prediction, zero terminal SNR"] = "--prediction_type v_prediction --zero_terminal_snr"
    return {name: metrics(reference("lora", flags[name]), "loss") for name in flags}


@pytest.mark.parametrize(
    ("markers", "header", "flag", "kind", "source"),
    [
        ({}, {}, "", "epsilon", "the scheduler config, since the file does not say"),
        (STRAYS, {"ss_v_parameterization": "None", "modelspec.prediction_type": ""}, "", "epsilon", "the scheduler"),
        ({}, {"modelspec.prediction_type": "v"}, "", "v_prediction", "modelspec.prediction_type in the file's header"),
        ({}, {"modelspec.predict_key": "v"}, "", "v_prediction", "modelspec.predict_key"),
        ({}, KOHYA_FLAGS, "", "v_prediction, zero terminal SNR", "ss_v"),
        ({}, {"modelspec.prediction_type": "epsilon", "ss_zero_terminal_snr": "True"}, "", "epsilon", "modelspec"),
        ({"v_pred": EMPTY}, {"modelspec.prediction_type": "epsilon"}, "", "v_prediction", "the file's v_pred marker"),
        ({}, {"modelspec.prediction_type": "v"}, "--prediction_type epsilon", "epsilon", "--prediction_type"),
    ],
)
def test_the_prediction_type_is_found_and_printed(
    markers, header, flag, kind, source, sound, losses, data, capsys, monkeypatch
):
    skip_probes(monkeypatch)
    save_file(sound | markers, "model.safetensors", header)
    assert metrics(train("lora", data, "out", f"{FILE} {flag}"), "loss") == pytest.approx(losses[kind], rel=1e-4)
    assert f"Prediction type: {kind}, from {source}" in capsys.readouterr().out


def without(prefix):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


def only(*names):
    return lambda _: {name: torch.ones(1) for name in names}


def plus(**added):
    return lambda tensors: tensors | added


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (only(f"{UNET}out.2.weight", "cond_stage_model.transformer.text_model.x"), "a Stable Diffusion 1.x model"),
        (only(f"{UNET}out.2.weight", "cond_stage_model.model.ln_final.weight"), "a Stable Diffusion 2.x model"),
        (only(f"{UNET}label_emb.0.0.weight", "conditioner.embedders.0.model.ln_final.weight"), "SDXL's refiner"),
        (only("double_blocks.0.img_attn.qkv.weight"), "a Flux model"),
        (only("lora_unet_middle_block_1_proj_in.lora_down.weight"), "a LoRA, .* give it as --init_lora"),
        (only("time_embedding.linear_1.weight"), "only a UNet"),
        (without("conditioner."), "lacks SDXL's text encoders"),
        (without("first_stage_model."), "has no VAE; add --pretrained_vae_model_name_or_path"),
        (without(f"{UNET}middle_block.1."), "has no tensor .*middle_block.1.*SSD-1B"),
        (plus(**{f"{UNET}input_blocks.0.0.weight": torch.ones(32, 9, 3, 3)}), "an inpainting model with 9"),
        (plus(edm_mean=torch.ones(1, 4, 1, 1), edm_std=torch.ones(1, 4, 1, 1)), "an EDM model.*--model_config"),
        (plus(**{"edm_vpred.sigma_max": torch.tensor(120.0)}), "EDM v-prediction model"),
        (plus(**{f"{UNET}out.2.weight.absmax": torch.ones(1)}), "bitsandbytes' 4-bit format"),
    ],
)
def test_another_kind_of_file_is_named_before_any_weights_load(change, cause, sound, data, monkeypatch):
    save_file(change(sound), "model.safetensors")
    monkeypatch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(TrainingError, match=cause):
        train("lora", data, "out", FILE)


def test_a_file_without_a_vae_trains_with_another(sound, losses, data):
    save_file(without("first_stage_model.")(sound), "model.safetensors")
    out = train("lora", data, "out", f"{FILE} --pretrained_vae_model_name_or_path pocket")
    assert metrics(out, "loss") == pytest.approx(losses["epsilon"], rel=1e-4)


def test_an_edm_file_trains_with_its_own_configs_and_keeps_its_markers(sound, data, capsys):
    configs = shutil.copytree(POCKET_MODEL, Path("edm"))
    EDMDPMSolverMultistepScheduler().save_pretrained(configs / "scheduler")
    statistics = {"latents_mean": [0.5, 0, 0, 0], "latents_std": [2.0, 1, 1, 1]}
    (configs / "vae/config.json").write_text(
        json.dumps(json.loads((configs / "vae/config.json").read_text()) | statistics)
    )
    markers = {f"edm_{name[8:]}": torch.tensor(values).view(1, 4, 1, 1) for name, values in statistics.items()}
    save_file(sound | markers, "model.safetensors")
    flags = "--train_full_unet --output_single_file"
    out = train("dreambooth", data, "out", f"{FILE} --model_config edm {flags}")
    assert "Prediction type: epsilon, EDM" in capsys.readouterr().out
    folder = train("dreambooth", data, "folder", f"--pretrained_model_name_or_path edm {flags}")
    assert metrics(out, "loss") == pytest.approx(metrics(folder, "loss"), rel=1e-3)
    torch.testing.assert_close({name: load_file(out / "model.safetensors")[name] for name in markers}, markers)


@pytest.mark.parametrize(
    ("scale_name", "by_row"), [("weight_scale", False), ("scale_weight", False), ("weight_scale", True)]
)
def test_fp8_scales_are_applied(scale_name, by_row, sound, data):
    scaled, widened = dict(sound), dict(sound)
    for name, weight in sound.items():
        if name.endswith(".weight") and weight.ndim == 2 and ("transformer_blocks" in name or "mlp" in name):
            largest = weight.float().abs().amax(1, keepdim=True) if by_row else weight.float().abs().max()
            scaled[name] = (weight / (scale := largest / 400)).to(torch.float8_e4m3fn)
            scaled[name.removesuffix("weight") + scale_name], widened[name] = scale, scaled[name].float() * scale
    for name, tensors in (("scaled", scaled), ("widened", widened)):
        save_file(tensors, "model.safetensors")
        train("lora", data, name, FILE)
    assert_same_bits("scaled", "widened")


def test_nan_in_an_unused_layer_trains_and_is_exported_but_an_overflow_is_not(sound, data):
    unused = f"{CLIP_L}encoder.layers.1.mlp.fc1.weight"
    save_file(sound | {unused: sound[unused] * torch.nan}, "model.safetensors")
    out = train("dreambooth", data, "out", f"{FILE} --train_full_unet --train_text_encoder --output_single_file")
    assert [name for name, tensor in load_file(out / "model.safetensors").items() if tensor.isnan().any()] == [unused]
    save_file(sound | {unused: sound[unused].float() + 1e6}, "model.safetensors")
    with pytest.raises(TrainingError, match="do not fit in fp16"):
        train("fine_tune", data, "large", f"{FILE} --output_single_file")


def test_hashing_starts_with_the_data_and_gives_the_files_hashes(sound, data, monkeypatch):
    monkeypatch.setattr(file_hashes, "BLOCK", 1000)
    save_file(sound, "model.safetensors")
    threads = set(threading.enumerate())
    base = load_data(data, f"{FILE} --encoding_cache_dir cache").base
    for thread in set(threading.enumerate()) - threads:
        if thread.name == "hashing":
            thread.join()
    monkeypatch.setattr(FileHashes, "_read", lambda *_: pytest.fail("the file is read again"))
    assert base.sha256() == hashlib.sha256(Path("model.safetensors").read_bytes()).hexdigest()
    assert FileHashes.for_cache_keys(Path("cache")).of(base.file) == hash_file(base.file)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
@pytest.mark.parametrize(("flags", "is_mapped"), [("--mixed_precision fp16", True), ("--mixed_precision no", False)])
def test_weights_that_are_used_as_stored_are_mapped_and_never_written(flags, is_mapped, sound, data):
    save_file({key: tensor.half() for key, tensor in sound.items()}, "model.safetensors")
    stored = Path("model.safetensors").read_bytes()
    base = load_data(data, f"{FILE} {flags}").base
    weight = base.load_unet().conv_out.weight
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith("model.safetensors")]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    assert any(start <= weight.data_ptr() < end for start, end in spans) == is_mapped
    assert torch.equal(weight.half(), sound["model.diffusion_model.out.2.weight"].half())
    weight.zero_()
    assert Path("model.safetensors").read_bytes() == stored and base.load_unet().conv_out.weight.any()


def test_a_file_is_hashed_once_until_it_changes(sound, data, monkeypatch):
    hashed, real = [], FileHashes._read  # One kind for the cache, and one for the header.
    monkeypatch.setattr(FileHashes, "_read", lambda hashes, path: hashed.append(hashes.folder) or real(hashes, path))
    save_file(sound, "model.safetensors")
    first, _ = train("lora", data, "first", FILE), train("lora", data, "second", FILE)
    assert len(hashed) == len(set(hashed)) == 2
    bias = "first_stage_model.quant_conv.bias"
    save_file(sound | {bias: sound[bias] + 1}, "model.safetensors")
    assert metrics(train("lora", data, "third", FILE), "loss") != metrics(first, "loss") and len(hashed) == 4
