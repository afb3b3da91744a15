"""Adapters and whole models in other tools' formats."""

import csv
import json
import re
import shutil
from functools import partial
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from train_utils import TrainingError, lora_tool
from train_utils.adapters.layer import layers_of
from train_utils.adapters.writing import kohya_tensors
from train_utils.export.usage import POCKET_CODE
from train_utils.models import TEXT_TARGETS, UNET_TARGETS, add_adapter
from train_utils.models.adapter_weights import collect_layers
from train_utils.models.locate import POCKET_MODEL
from train_utils.pocket.architecture import sdxl_skeletons

from .support import (
    LORA_FILE,
    ROOT,
    assert_same_bits,
    latents_of,
    load_data,
    metrics,
    pipeline,
    relative,
    skip_probes,
    spy_on_updater,
    train,
    weights,
)

KOHYA_FILE = "pytorch_lora_weights_kohya.safetensors"
STRONG = "--train_text_encoder --lora_alpha 8 --learning_rate 1e-2"
UNTRAINED = "--learning_rate 0 --max_train_steps 1"
KINDS = ["", "--use_dora", "--adapter_type loha", "--adapter_type lokr", "--adapter_type lokr --rank 64"]


def live_pipeline(updater):
    return pipeline(unet=updater.module.unet.eval(), **dict(updater.module.text_encoders.eval().named_children()))


def assert_same_adapter(actual, expected):
    """Bit for bit, but for a DoRA's magnitudes: to ComfyUI's scale and back, fp32 rounds them twice."""
    assert actual.keys() == expected.keys()
    for key in expected:
        rounding = torch.finfo(torch.float32).eps if "lora_magnitude_vector" in key else 0
        torch.testing.assert_close(actual[key], expected[key], rtol=rounding, atol=0)


def test_names_and_shapes_at_real_size_are_kohyas():
    models = sdxl_skeletons()
    with torch.device("meta"):
        for name, model in models.items():
            targets = (UNET_TARGETS if name == "unet" else TEXT_TARGETS)["convolutions"]
            add_adapter(model, LoraConfig(r=4, lora_alpha=4, target_modules=list(targets)))
    expected = {}
    with (ROOT / "tests" / "data" / "kohya_sdxl_modules.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            expected |= {f"{row['module']}.{part}.weight": row[part] for part in ("lora_down", "lora_up")}
            expected[f"{row['module']}.alpha"] = ""
    tensors = {}
    for place, layer in layers_of({name: collect_layers(model, "default") for name, model in models.items()}):
        tensors |= kohya_tensors(place, layer, models["unet"].config)
    assert len(expected) == 3 * 1052
    assert {key: "x".join(map(str, tensor.shape)) for key, tensor in tensors.items()} == expected


@pytest.mark.parametrize("targets", UNET_TARGETS)
def test_stock_diffusers_loads_both_formats_at_the_trained_strength(targets, data, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "lora")
    out = train("lora", data, "out", f"{STRONG} --lora_targets {targets}")
    live, base = live_pipeline(updaters[0]), pipeline()
    for file in (LORA_FILE, KOHYA_FILE):
        pipe = pipeline()
        pipe.load_lora_weights(out, weight_name=file)
        assert relative(latents_of(pipe), latents_of(live)) < 1e-4
        states = [each.encode_prompt("a toy")[0].chunk(2, dim=-1) for each in (pipe, base)]
        assert all(relative(trained, untrained) > 1e-3 for trained, untrained in zip(*states, strict=True))


def test_kohya_metadata(data):
    out = train("dreambooth", data, "my_toy", f"{STRONG} --trigger_word sks --prediction_type v_prediction")
    header = safe_open(out / KOHYA_FILE, "pt").metadata()
    expected = {
        "ss_base_model_version": "sdxl_base_v1-0",
        "ss_network_module": "networks.lora",
        "ss_network_dim": "4",
        "ss_network_alpha": "8.0",
        "ss_output_name": "my_toy",
        "modelspec.architecture": "stable-diffusion-xl-v1-base/lora",
        "modelspec.resolution": "64x64",
        "modelspec.prediction_type": "v",
        "modelspec.trigger_phrase": "sks",
    }
    assert expected.items() <= header.items() and "lora_adapter_metadata" not in header
    assert json.loads(header["ss_tag_frequency"])["dataset"]["sks"] == 5


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_merges_converts_and_continues_from_both_formats(kind, data, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "lora")
    out = train("lora", data, "out", f"{STRONG} --lora_targets convolutions {kind}")
    expected = latents_of(live_pipeline(updaters[0]))
    assert relative(latents_of(pipeline()), expected) > 1e-3
    assert ("Stock diffusers cannot load" in (out / "README.md").read_text()) == bool(kind)
    for index, (file, other, target) in enumerate(
        [(LORA_FILE, KOHYA_FILE, "kohya"), (KOHYA_FILE, LORA_FILE, "diffusers")]
    ):
        lora_tool.main(["merge", str(out / file), f"merged{index}", "--base", "pocket"])
        assert relative(latents_of(pipeline(source=f"merged{index}")), expected) < 1e-4
        lora_tool.main(["convert", str(out / file), f"{target}.safetensors", "--to", target, "--base", "pocket"])
        assert_same_adapter(load_file(f"{target}.safetensors"), load_file(out / other))
        continued = train("lora", data, f"on{index}", f"--init_lora {out / file} --train_text_encoder {UNTRAINED}")
        assert_same_adapter(weights(continued), weights(out))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_kohya_tensors_mean_what_their_readers_take_them_to_mean(kind, data):
    out = train("lora", data, "out", f"{STRONG} {kind}")
    lora_tool.main(["merge", str(out), "merged", "--base", "pocket"])
    prefix, key = (
        "lora_unet_middle_block_1_transformer_blocks_0_attn2_to_k.",
        "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight",
    )
    part = {name.removeprefix(prefix): t for name, t in load_file(out / KOHYA_FILE).items() if name.startswith(prefix)}
    before, scale = weights(POCKET_MODEL)[key].float(), part["alpha"] / 4
    if "dora" in kind:
        direction = before + scale * part["lora_up.weight"] @ part["lora_down.weight"]
        expected = part["dora_scale"] * direction / before.norm(dim=1, keepdim=True)  # As ComfyUI does.
    elif "loha" in kind:
        expected = before + scale * (part["hada_w1_a"] @ part["hada_w1_b"]) * (part["hada_w2_a"] @ part["hada_w2_b"])
    else:
        second = part["lokr_w2"] if "lokr_w2" in part else scale * part["lokr_w2_a"] @ part["lokr_w2_b"]
        expected = before + torch.kron(part["lokr_w1"], second)
    assert relative(weights("merged")[key] - before, expected - before) < 1e-3


def test_a_lora_from_diffusers_own_script_can_be_continued_and_merged_at_half_strength(data):
    from peft import LoraConfig

    pipe, config = pipeline(), partial(LoraConfig, r=2, lora_alpha=2, init_lora_weights=False)
    pipe.unet.add_adapter(config(target_modules=["to_q", "to_out.0"]))
    pipe.text_encoder.add_adapter(config(target_modules=["q_proj"]))
    layers = [convert_state_dict_to_diffusers(get_peft_model_state_dict(m)) for m in (pipe.unet, pipe.text_encoder)]
    pipe.save_lora_weights("theirs", *layers)
    with pytest.raises(TrainingError, match="add --train_text_encoder"):
        train("lora", data, "out", "--init_lora theirs")
    loaded = pipeline()
    loaded.load_lora_weights(
        train("lora", data, "out", "--init_lora theirs --train_text_encoder --learning_rate 0"), weight_name=LORA_FILE
    )
    assert relative(latents_of(loaded), latents_of(pipe)) < 1e-4
    lora_tool.main(["merge", "theirs", "half", "--base", "pocket", "--strength", "0.5"])
    assert relative(latents_of(pipeline(source="half")), latents_of(pipe, cross_attention_kwargs={"scale": 0.5})) < 1e-4
    with pytest.raises(TrainingError, match="exists already"):
        lora_tool.main(["merge", "theirs", "half", "--base", "pocket"])


def test_a_rank_stabilized_lora_keeps_its_scale():
    pipe, config = pipeline(), LoraConfig(r=4, target_modules=["to_v"], use_rslora=True, init_lora_weights=False)
    get_peft_model(pipe.unet, config).save_pretrained("theirs")
    lora_tool.main(["merge", "theirs/adapter_model.safetensors", "merged", "--base", "pocket"])
    assert relative(latents_of(pipeline(source="merged")), latents_of(pipe)) < 1e-4


def test_converting_at_real_size_needs_no_base_and_a_foreign_tensor_is_named():
    name = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q"
    tensors = {f"{name}.lora_down.weight": torch.ones(4, 640), f"{name}.lora_up.weight": torch.ones(640, 4)}
    save_file(tensors, "in.safetensors")
    lora_tool.main(["convert", "in.safetensors", "out.safetensors", "--to", "diffusers"])
    assert "unet.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q.lora_A.weight" in load_file(
        "out.safetensors"
    )
    save_file({**tensors, "lora_unet_new_block_0.lora_up.weight": torch.ones(4, 4)}, "in.safetensors")
    with pytest.raises(TrainingError, match="lora_unet_new_block_0 belong to no layer"):
        lora_tool.main(["convert", "in.safetensors", "other.safetensors", "--to", "diffusers"])


def pipeline_from_card(out):
    scope = {}
    exec(re.search(r"```python\n(.*?)image = ", Path(out, "README.md").read_text(), re.DOTALL)[1], scope)
    return scope["pipe"]


def test_new_tokens_are_learnt_and_load_in_diffusers(data, tmp_path, monkeypatch):
    model = shutil.copytree(POCKET_MODEL, tmp_path / "model")
    config = model / "text_encoder_2" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": 2}))  # As SDXL's own config says.
    updaters = spy_on_updater(monkeypatch, "lora")
    extra = "--new_tokens '<a>' '<b>' --new_token_init 'red toy' --trigger_word '<a> <b>' --new_token_lr 0.1"
    out = train("lora", data, "out", f"{extra} --pretrained_model_name_or_path {model}")
    vectors, pipe = load_file(out / "embeddings" / "a.safetensors"), pipeline_from_card(out)
    assert {key: tuple(value.shape) for key, value in vectors.items()} == {"clip_l": (2, 32), "clip_g": (2, 32)}
    encoders, prompt = updaters[0].module.text_encoders, "<b> on <a>"
    states, _, pooled, _ = pipe.encode_prompt(prompt)
    torch.testing.assert_close(tuple(encoders(encoders.tokenizers(prompt, 1)[None])), (states, pooled))
    assert relative(states, pipe.encode_prompt("red toy on red toy")[0]) > 1e-2


def test_continuing_and_merging_keep_what_the_run_had(data, capsys):
    tokens = "--new_tokens '<a>' --trigger_word '<a>'"
    train("lora", data, "first", f"{tokens} --new_token_lr 0.1 --prediction_type v_prediction")
    train("lora", data, "second", f"{tokens} --new_token_lr 0 --init_lora first --prediction_type v_prediction")
    torch.testing.assert_close(*(load_file(f"{out}/embeddings/a.safetensors") for out in ("first", "second")))
    lora_tool.main(["merge", "first", "merged"])
    assert pipeline(source="merged").scheduler.config.prediction_type == "v_prediction"
    assert "a.safetensors lies beside the adapter but is not merged" in capsys.readouterr().err


@pytest.fixture(scope="module")
def one_file(data, tmp_path_factory):
    extra = "--learning_rate 0 --output_single_file --prediction_type v_prediction --zero_terminal_snr"
    out = train("fine_tune", data, tmp_path_factory.mktemp("one") / "out", extra)
    for path in out.glob("text_encoder*/model.safetensors"):  # The single file holds them in fp16.
        save_file({key: tensor.half().float() for key, tensor in load_file(path).items()}, path, {"format": "pt"})
    return out


def test_one_file_trains_as_its_folder_does_and_its_markers_are_honoured(one_file, data, reference, monkeypatch):
    skip_probes(monkeypatch)  # Three steps have not converted the model.
    single = f"--pretrained_model_name_or_path {one_file / 'model.safetensors'}"
    from_file = train("lora", data, "file", f"{single} --model_config pocket", validate=True)
    assert f"from_single_file('model.safetensors', config={POCKET_CODE}" in (from_file / "README.md").read_text()
    from_folder = train("lora", data, "folder", f"--pretrained_model_name_or_path {one_file}")
    assert metrics(from_file, "loss") == metrics(from_folder, "loss") != metrics(reference(), "loss")
    with pytest.raises(TrainingError, match="--model_config stabilityai/.* could not be downloaded"):
        train("lora", data, "offline", single)


def test_diffusers_own_converters_read_our_single_file(one_file):
    tensors, folder = load_file(one_file / "model.safetensors"), pipeline(source=one_file)
    for name, kind in (("unet", diffusers.UNet2DConditionModel), ("vae", diffusers.AutoencoderKL)):
        model = kind.from_single_file(dict(tensors), config=str(POCKET_MODEL), subfolder=name)
        torch.testing.assert_close(model.state_dict(), getattr(folder, name).state_dict(), rtol=0, atol=0)
    first = single_file_utils.convert_ldm_clip_checkpoint(tensors)
    second = single_file_utils.convert_open_clip_checkpoint(
        folder.text_encoder_2, tensors, "conditioner.embedders.1.model."
    )
    for name, converted in (("text_encoder", first), ("text_encoder_2", second)):
        expected = load_file(one_file / name / "model.safetensors")
        torch.testing.assert_close(converted, expected, rtol=0, atol=0, check_dtype=False)


def test_a_vae_in_a_file_of_its_own(one_file, data, reference):
    prefix, tensors = "first_stage_model.", load_file(one_file / "model.safetensors")
    vae = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    save_file(vae, "vae.safetensors")
    extra, plain = "--pretrained_vae_model_name_or_path vae.safetensors", reference()
    assert_same_bits(plain, train("lora", data, "same", extra))
    save_file({**vae, "quant_conv.bias": vae["quant_conv.bias"] + 1}, "vae.safetensors")
    assert metrics(train("lora", data, "other", extra), "loss") != metrics(plain, "loss")
    loaded = pipeline_from_card("other").vae.quant_conv.bias
    assert torch.equal(loaded, vae["quant_conv.bias"] + 1)
    with pytest.raises(TrainingError, match="not an SDXL base checkpoint: it is only a VAE"):
        train("lora", data, "bad", f"--pretrained_model_name_or_path vae.safetensors --model_config {POCKET_MODEL}")


def test_each_run_ends_by_naming_the_file_for_each_program(data, capsys):
    out = train("lora", data, "default")
    last_lines = capsys.readouterr().out.splitlines()[-3:]
    assert last_lines[2].endswith(str(out.resolve() / "report.html"))
    assert f"ComfyUI, A1111 and Forge: `{KOHYA_FILE}`" in last_lines[0] and f"only: `{LORA_FILE}`" in last_lines[1]
    assert (out / KOHYA_FILE).exists() and last_lines[0].strip() in (out / "README.md").read_text()
    pipeline().load_lora_weights(out)  # Without a name, diffusers must still find its own file.

    declined = train("lora", data, "declined", "--output_kohya_format false")
    assert not (declined / KOHYA_FILE).exists()
    lora_tool.main([*re.search(r"lora_tool (.*)`", capsys.readouterr().out)[1].split(), "--base", "pocket"])
    torch.testing.assert_close(load_file(declined / KOHYA_FILE), load_file(out / KOHYA_FILE))

    for name, flag in (("controlnet", ""), ("instruct_pix2pix", ""), ("fine_tune", "--output_single_file")):
        out = train(name, data, name, flag)
        assert (out / re.search(r"For ComfyUI.*?`(.*?)`", capsys.readouterr().out)[1]).is_file()


def test_a_dora_run_gives_a_merge_command_that_works(data, capsys):
    out = train("lora", data, "out", "--use_dora")
    assert re.search("For A1111, load.*lora_tool merge", (out / "README.md").read_text())
    lora_tool.main(re.search(r"For A1111, load.*lora_tool (.*)`", capsys.readouterr().out)[1].split())
    assert "model.diffusion_model.out.2.weight" in load_file("merged.safetensors")


QUERY, CONV = "down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q", "down_blocks.1.resnets.0.conv1"


def save_lycoris(modules):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"lora_unet_{module.replace('.', '_')}.{part}": torch.randn(shape, generator=generator) / 10
        for module, parts in modules.items()
        for part, shape in parts.items()
    }
    save_file(tensors, "theirs.safetensors")
    return lambda module, part: tensors[f"lora_unet_{module.replace('.', '_')}.{part}"]


def test_a_lokr_with_another_factor_merges_and_continues(data):
    """The shapes are those that LyCORIS gives these layers with factor=4."""
    shapes = {QUERY: (2, 16), CONV: (2, 72)}
    tensor = save_lycoris({m: {"lokr_w1": (4, 4), "lokr_w2_a": (16, 2), "lokr_w2_b": b} for m, b in shapes.items()})
    continued = train("lora", data, "out", "--init_lora theirs.safetensors --learning_rate 0")
    for index, adapter in enumerate(["theirs.safetensors", continued / KOHYA_FILE]):
        lora_tool.main(["merge", str(adapter), f"merged{index}", "--base", "pocket"])
        for module in shapes:
            after, before = (weights(model)[f"{module}.weight"].float() for model in (f"merged{index}", POCKET_MODEL))
            second = tensor(module, "lokr_w2_a") @ tensor(module, "lokr_w2_b")
            assert relative((after - before).flatten(1), torch.kron(tensor(module, "lokr_w1"), second)) < 1e-4


def test_exclamation_marks_can_be_read_as_comfyui_does_and_escaped_brackets_are_named(data, capsys):
    model = shutil.copytree(POCKET_MODEL, Path("model"))
    config = model / "tokenizer_2" / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token": "!"}))  # As SDXL's own says.
    stock, comfyui = (
        load_data(data, f"--pretrained_model_name_or_path model {flag}").base.tokenizers
        for flag in ("--tokenize_like_comfyui false", "")
    )
    pad, mark = stock.pair[0].convert_tokens_to_ids(["!", "!</w>"])
    assert stock("red! toy", 1)[:, 0, 2].tolist() == [mark, pad]
    assert comfyui("red! toy", 1)[:, 0, 2].tolist() == [mark, mark] and comfyui("red! toy", 1)[1, 0, -1] == pad

    (shutil.copytree(data, Path("tagged")) / "p3.txt").write_text(r"saber \(fate\), toy")
    with pytest.raises(SystemExit):
        train("lora", Path("tagged"), "out", "--dry_run --keep_backslashes")
    printed = capsys.readouterr()
    assert "escaped brackets: 1 p3.png" in printed.out and "ComfyUI and A1111 strip the backslashes" in printed.err
