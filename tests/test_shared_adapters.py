"""Adapter files as other people get them: a DoRA is right in their program, and nothing private comes along."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from train_utils import TrainingError, lora_tool
from train_utils.adapters.names import Modules
from train_utils.adapters.reading import AdapterReader
from train_utils.adapters.writing import kohya_name
from train_utils.models.adapter_weights import adapter_layers
from train_utils.models.applied_adapters import with_layers
from train_utils.models.locate import POCKET_MODEL

from .support import LORA_FILE, flat, latents_of, pipeline, relative, spy_on_updater, train, weights

KOHYA_FILE = "pytorch_lora_weights_kohya.safetensors"
DORA = "--use_dora --train_text_encoder --lora_targets convolutions --lora_alpha 8 --learning_rate 1e-2"
COMPONENTS = ("unet", "text_encoder", "text_encoder_2")


def header_of(path):
    return safe_open(path, "pt").metadata()


def row_norms(weight):
    return weight.flatten(1).norm(dim=1, keepdim=True)


def change_by_a_reader(tensors, name, weight, reader):
    """ComfyUI divides by the norms of the base weight, and LyCORIS by those of the adapted one."""
    down, up = (tensors[f"{name}.lora_{side}.weight"].float().flatten(1) for side in ("down", "up"))
    adapted = weight.flatten(1) + tensors[f"{name}.alpha"] / len(down) * up @ down
    norms = row_norms(weight) + torch.finfo(torch.float32).eps if reader == "comfyui" else row_norms(adapted)
    return tensors[f"{name}.dora_scale"].flatten(1) * adapted / norms - weight.flatten(1)


def errors_by_component(path, model, reader):
    """Of the weight change, against what peft merges into the live model."""
    tensors = load_file(path)
    errors = []
    for component, part in {"unet": model.unet, **dict(model.text_encoders.named_children())}.items():
        actual, expected = {}, {}
        for module, layer in adapter_layers(part.float()).items():
            weight = layer.get_base_layer().weight.detach().clone()
            layer.merge()
            expected[module] = layer.get_base_layer().weight - weight
            layer.merged_adapters.clear()
            layer.get_base_layer().weight.data = weight
            actual[module] = change_by_a_reader(
                tensors, kohya_name(component, module, model.unet.config), weight, reader
            )
        errors.append(relative(flat(actual), flat(expected)))
    return errors


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("", 1e-5),
        ("--mixed_precision bf16", 1e-5),
        ("--frozen_dtype fp16", 1e-5),
        ("--save_precision fp16", 1e-3),  # The two factors are rounded.
    ],
)
def test_a_dora_is_exact_by_comfyuis_formula(flags, tolerance, data, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "lora")
    path = train("lora", data, "out", f"{DORA} {flags}") / KOHYA_FILE
    assert max(errors_by_component(path, updaters[0].module, "comfyui")) < tolerance
    assert {tensor.dtype for key, tensor in load_file(path).items() if key.endswith("dora_scale")} == {torch.float32}


def test_a_dora_goes_to_lycoris_and_an_unmarked_one_comes_back(data, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "lora")
    out = train("lora", data, "out", DORA)
    lora_tool.main(["convert", str(out / KOHYA_FILE), "plain.safetensors", "--to", "lycoris", "--base", "pocket"])
    assert max(errors_by_component("plain.safetensors", updaters[0].module, "lycoris")) < 1e-5
    assert min(errors_by_component("plain.safetensors", updaters[0].module, "comfyui")) > 1e-2

    save_file(load_file("plain.safetensors"), "theirs.safetensors")  # With no header at all.
    lora_tool.main(["convert", "theirs.safetensors", "back.safetensors", "--to", "diffusers", "--base", "pocket"])
    torch.testing.assert_close(load_file("back.safetensors"), weights(out), rtol=2e-7, atol=0)
    lora_tool.main(["convert", "theirs.safetensors", "comfyui.safetensors", "--to", "kohya", "--base", "pocket"])
    assert max(errors_by_component("comfyui.safetensors", updaters[0].module, "comfyui")) < 1e-5


@pytest.mark.parametrize("strength", [1, 0.5])
def test_sampling_reads_a_dora_alike_from_both_files(strength, reference):
    pipe = pipeline()
    parts = {name: getattr(pipe, name) for name in COMPONENTS}
    results = []
    for file in (LORA_FILE, KOHYA_FILE):
        adapter = AdapterReader(reference("lora", DORA) / file, Modules(parts)).read()
        with with_layers(pipe.unet, adapter["unet"], strength):
            results.append(latents_of(pipe))
    assert relative(results[1], results[0]) < 1e-5 and relative(latents_of(pipe), results[0]) > 1e-3


def test_a_dora_is_not_converted_with_a_guessed_base_model():
    name = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q"
    shapes = {"lora_down.weight": (4, 640), "lora_up.weight": (640, 4), "dora_scale": (640, 1)}
    save_file({f"{name}.{part}": torch.ones(shape) for part, shape in shapes.items()}, "in.safetensors")
    with pytest.raises(TrainingError, match="name it with --base"):
        lora_tool.main(["convert", "in.safetensors", "out.safetensors", "--to", "kohya"])


SETTINGS = {
    "ss_learning_rate": "0.0001",
    "ss_steps": "3",
    "ss_resolution": "(1024, 1024)",
    "ss_optimizer": "bitsandbytes.optim.adamw.AdamW8bit(weight_decay=0.1)",
    "ss_sd_model_hash": "be9edd61",
    "modelspec.prediction_type": "v",
    "modelspec.trigger_phrase": "sks",
}
PRIVATE = {
    "ss_tag_frequency": json.dumps({"dataset": {"my niece SECRET": 1}}),
    "ss_dataset_dirs": json.dumps({"10_SECRET": {"img_count": 3}}),
    "ss_training_comment": "for SECRET",
    "ss_output_name": "SECRET",
    "ss_sd_model_name": "C:\\Users\\SECRET\\base.safetensors",
    "ss_network_args": json.dumps({"preset": "/home/SECRET/preset.toml"}),
    "ss_training_started_at": "1700000000.5",
    "modelspec.title": "SECRET",
    "modelspec.author": "SECRET",
    "another_tools_key": "SECRET",
}


def test_what_lora_tool_writes_holds_the_settings_and_nothing_private(data, tmp_path):
    home = tmp_path / "SECRET"
    model = shutil.copytree(POCKET_MODEL, home / "model")
    for path in [*model.glob("*/*config.json"), model / "model_index.json"]:  # As `save_pretrained` leaves them.
        key = "name_or_path" if path.name.startswith("tokenizer") else "_name_or_path"
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: str(path.parent)}))
    run = train("lora", data, home / "SECRET-run", f"--pretrained_model_name_or_path {model} --train_text_encoder")
    source = run / "SECRET.safetensors"
    save_file(load_file(run / KOHYA_FILE), source, SETTINGS | PRIVATE)

    shared = home / "shared"
    shared.mkdir()
    for target in ("diffusers", "kohya", "lycoris"):
        path = shared / f"{target}.safetensors"
        lora_tool.main(["convert", str(source), str(path), "--to", target, "--base", str(model)])
        assert (SETTINGS | {"ss_sd_model_name": "base.safetensors"}).items() <= header_of(path).items()
        assert "ss_training_started_at" not in header_of(path)
    pipeline().load_lora_weights(shared, weight_name="diffusers.safetensors")
    for name in ("merged", "merged.safetensors"):
        lora_tool.main(["merge", str(source), str(shared / name)])

    files = [path for path in shared.rglob("*") if path.is_file()]
    assert Path(shared, "merged", "tokenizer", "tokenizer_config.json") in files
    assert [str(path.relative_to(shared)) for path in files if b"SECRET" in path.read_bytes()] == []
