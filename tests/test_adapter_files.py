"""Adapters as other trainers spell and shape them: each gives the right weights, or is called what it is."""

import json
from pathlib import Path

import peft
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from train_utils import TrainingError, lora_tool, sample
from train_utils.adapters.names import Modules
from train_utils.adapters.reading import AdapterReader
from train_utils.formats.tensor_stream import writing_tensors
from train_utils.models.applied_adapters import with_layers

from .adapter_support import (
    CONV,
    KEY,
    NORM,
    OUT,
    QUERY,
    SHORTCUT,
    SQUARE_CONV,
    TEXT,
    TEXT_2,
    assert_changes,
    change_of,
    lora,
    merged_changes,
    random,
    save,
    tool,
    weight_of,
)
from .support import latents_of, pipeline, relative, train

COMPONENTS = ("unet", "text_encoder", "text_encoder_2")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def modules():
    pipe = pipeline()
    return Modules({name: getattr(pipe, name) for name in COMPONENTS})


BLOCK = "down_blocks.1.attentions.0.transformer_blocks.0.attn1"
FLAT_BLOCK = BLOCK.replace(".", "_")
SPELLINGS = [  # With {} for the side of the factor: down and up, or A and B.
    (OUT, "lora_unet_input_blocks_3_1_transformer_blocks_0_attn1_to_out_0.lora_{}.weight"),
    (OUT, "diffusion_model.input_blocks.3.1.transformer_blocks.0.attn1.to_out.0.lora_{}.weight"),
    (OUT, "model.diffusion_model.input_blocks.3.1.transformer_blocks.0.attn1.to_out.0.lora_{}.weight"),
    (OUT, f"lora_unet_{FLAT_BLOCK}_to_out_0.lora_{{}}.weight"),
    (OUT, f"lycoris_{FLAT_BLOCK}_to_out_0.lora_{{}}.weight"),
    (OUT, f"{BLOCK}.processor.to_out_lora.{{}}.weight"),
    (OUT, f"unet.unet.{BLOCK}.to_out.0.lora.{{}}.weight"),
    (OUT, f"unet.base_model.model.{BLOCK}.to_out.0.lora_{{}}.my_dog.weight"),
    (OUT, f"_orig_mod.module.{BLOCK}.to_out.0.lora_{{}}"),
    (CONV, "lora_unet_input_blocks_3_0_in_layers_2.lora_{}.weight"),
    (TEXT, "lora_te1_text_model_encoder_layers_0_self_attn_q_proj.lora_{}.weight"),
    (TEXT, "lora_te1_encoder_layers_0_self_attn_q_proj.lora_{}.weight"),
    (TEXT, "lora_te_text_model_encoder_layers_0_self_attn_q_proj.lora_{}.weight"),
    (TEXT, "text_encoder.text_model.encoder.layers.0.self_attn.to_q_lora.{}.weight"),
    (TEXT, "text_encoder.text_model.encoder.layers.0.self_attn.q_proj.lora_linear_layer.{}.weight"),
    (TEXT_2, "text_encoders.clip_g.transformer.text_model.encoder.layers.1.self_attn.out_proj.lora_{}.weight"),
    (TEXT_2, "text_encoder_2.encoder.layers.1.self_attn.out_proj.lora_{}.default.weight"),
]


@pytest.mark.parametrize(("module", "spelling"), SPELLINGS)
def test_a_layer_is_found_under_any_spelling(module, spelling, modules):
    parts = lora(module)
    for down, up in (("down", "up"), ("A", "B"))[: 2 if "lora_{}" in spelling else 1]:
        tensors = {spelling.format(down): parts["lora_down.weight"], spelling.format(up): parts["lora_up.weight"]}
        save_file(tensors, "theirs.safetensors")
        ((place, layer),) = AdapterReader("theirs.safetensors", modules)
        assert str(place) == module
        torch.testing.assert_close(layer.adapted(weight_of(module)) - weight_of(module), change_of(module, parts))


def shaped(**shapes):
    return {name: random(*shape) for name, shape in shapes.items()} | {"alpha": torch.tensor(3.0)}


def loha(up, down, **cores):
    return shaped(hada_w1_a=up, hada_w1_b=down, hada_w2_a=up, hada_w2_b=down, **cores)


def with_dora(parts, *shape):
    return parts | {"dora_scale": torch.rand(shape) + 0.5}


CORE = (2, 2, 3, 3)
CONTINUABLE = {
    "LoCon with a core": lambda: {
        CONV: shaped(**{"lora_down.weight": (2, 32, 1, 1), "lora_mid.weight": CORE, "lora_up.weight": (64, 2, 1, 1)})
    },
    "linear layers as convolutions, and the reverse": lambda: {
        QUERY: shaped(**{"lora_down.weight": (2, 64, 1, 1), "lora_up.weight": (64, 2, 1, 1)}),
        SHORTCUT: shaped(**{"lora_down.weight": (2, 32), "lora_up.weight": (64, 2)}),
    },
    "LoHa in four dimensions": lambda: {CONV: loha((64, 2, 1, 1), (2, 32, 3, 3)), QUERY: loha((64, 2), (2, 64))},
    "LoHa with cores": lambda: {CONV: loha((2, 64), (2, 32), hada_t1=CORE, hada_t2=CORE)},
    "LoKr in every form": lambda: {
        CONV: shaped(lokr_w1=(4, 4), lokr_t2=CORE, lokr_w2_a=(2, 16), lokr_w2_b=(2, 8)),
        SQUARE_CONV: shaped(lokr_w1=(4, 4), lokr_w2=(16, 16, 3, 3)),
        QUERY: shaped(lokr_w1_a=(8, 2), lokr_w1_b=(2, 8), lokr_w2=(8, 8)),
        KEY: shaped(lokr_w1_a=(8, 1), lokr_w1_b=(1, 8), lokr_w2_a=(8, 2), lokr_w2_b=(2, 8)),
    },
}
NOT_IN_PEFT = {
    "a DoRA over inputs": lambda: {
        QUERY: with_dora(lora(QUERY, alpha=2), 1, 64),
        SQUARE_CONV: with_dora(lora(SQUARE_CONV), 1, 64, 1, 1),
    },
    "a LoKr with a DoRA's": lambda: {QUERY: with_dora(shaped(lokr_w1=(8, 8), lokr_w2=(8, 8)), 64, 1)},
    "a LoHa with a DoRA's": lambda: {CONV: with_dora(loha((64, 2), (2, 288)), 64, 1, 1, 1)},
    "a mix of LoHa and LoRA": lambda: {QUERY: lora(QUERY), KEY: loha((64, 2), (2, 64))},
    "whole differences": lambda: {QUERY: {"diff": random(64, 64)}, NORM: {"diff": random(32)}},
}


@pytest.mark.parametrize("form", [*CONTINUABLE, *NOT_IN_PEFT])
def test_every_form_merges_converts_and_samples(form, tmp_path):
    modules = (CONTINUABLE | NOT_IN_PEFT)[form]()
    expected = {module: 0.5 * change_of(module, parts) for module, parts in modules.items()}
    theirs = save("theirs.safetensors", modules)
    assert_changes(merged_changes(theirs, tmp_path, "--strength", 0.5), expected)
    tool("convert", theirs, "ours.safetensors")
    assert_changes(merged_changes("ours.safetensors", tmp_path, "--strength", 0.5), expected)

    pipe = pipeline()
    before = latents_of(pipe)
    adapter = AdapterReader(theirs, Modules({name: getattr(pipe, name) for name in COMPONENTS})).read()
    with with_layers(pipe.unet, adapter["unet"], 0.5):
        adapted = latents_of(pipe)
    assert relative(adapted, latents_of(pipeline(source=tmp_path / "merged-0"))) < 1e-4 < relative(adapted, before)
    assert torch.equal(latents_of(pipe), before)


@pytest.mark.parametrize("form", CONTINUABLE)
def test_a_form_that_peft_can_hold_is_continued_from_the_same_weights(form, data, tmp_path):
    modules = CONTINUABLE[form]()
    theirs = save("theirs.safetensors", modules)
    out = train("lora", data, "out", f"--init_lora {theirs} --learning_rate 0 --max_train_steps 1")
    expected = {module: change_of(module, parts) for module, parts in modules.items()}
    assert_changes(merged_changes(out / "pytorch_lora_weights_kohya.safetensors", tmp_path), expected)


@pytest.mark.parametrize("form", NOT_IN_PEFT)
def test_any_other_form_is_neither_continued_nor_written_for_diffusers(form, data):
    theirs = save("theirs.safetensors", NOT_IN_PEFT[form]())
    with pytest.raises(TrainingError, match=f"has {form}.*lora_tool merge"):
        train("lora", data, "out", f"--init_lora {theirs}")
    with pytest.raises(TrainingError, match=f"diffusers has no layer for {form}"):
        tool("convert", theirs, "out.safetensors", "--to", "diffusers")


def test_what_comfyui_extracts_is_merged_and_sampled_whole(tmp_path, capsys):
    embedding = "text_encoder.embeddings.position_embedding"
    clip = "text_encoders.clip_l.transformer"
    modules = {
        f"{clip}.text_model.embeddings.position_embedding": lora(embedding),
        f"{clip}.text_projection": lora(TEXT),
        "diffusion_model.input_blocks.3.0.in_layers.2": lora(CONV) | {"diff_b": random(64)},
        "lora_unet_input_blocks_3_0_in_layers_0": {"w_norm": random(32), "b_norm": random(32)},
        "diffusion_model.input_blocks.3.0.out_layers.3": {"diff_b": random(64)},
    }
    of_embedding, _, of_conv, of_norm, of_bias = modules.values()
    theirs = save("theirs.safetensors", modules)
    expected = {
        embedding: change_of(embedding, of_embedding),
        CONV: change_of(CONV, of_conv),
        f"{CONV}.bias": of_conv["diff_b"],
        NORM: of_norm["w_norm"],
        f"{NORM}.bias": of_norm["b_norm"],
        f"{SQUARE_CONV}.bias": of_bias["diff_b"],
    }
    assert_changes(merged_changes(theirs, tmp_path), expected)
    assert "text_projection in theirs.safetensors is left out" in capsys.readouterr().err
    for command in (["convert"], ["resize", "--rank", 4], ["combine"]):
        tool(command[0], theirs, f"{command[0]}.safetensors", *command[1:])
        assert_changes(merged_changes(f"{command[0]}.safetensors", tmp_path), expected)
    with pytest.raises(TrainingError, match="diffusers has no layer for"):
        tool("convert", theirs, "diffusers.safetensors", "--to", "diffusers")
    assert not Path("diffusers.safetensors").exists()

    images = []
    for source in ([theirs, "--base", "pocket"], [str(tmp_path / "merged-0")]):
        folder = tmp_path / f"samples-{len(images)}"
        sample.main([*source, "--prompt", "a toy", "--steps", "2", "--output_dir", str(folder)])
        images.append(torch.tensor(list(Image.open(min(folder.glob("*.png"))).tobytes())))
    assert (images[0] - images[1]).abs().max() <= 1


@pytest.mark.parametrize(
    "config",
    [
        lambda **shared: peft.LoraConfig(lora_alpha=6, init_lora_weights=False, **shared),
        lambda **shared: peft.LoraConfig(lora_alpha=6, init_lora_weights=False, use_dora=True, **shared),
        lambda **shared: peft.LoHaConfig(alpha=6, init_weights=False, use_effective_conv2d=True, **shared),
        lambda **shared: peft.LoKrConfig(alpha=6, init_weights=False, decompose_both=True, **shared),
    ],
)
def test_pefts_folders_give_the_weights_that_peft_merges(config, tmp_path):
    pipe = pipeline()
    targets = {"unet": [QUERY, KEY, CONV], "text_encoder_2": [TEXT_2]}
    expected = {}
    for component, names in targets.items():
        short = [name.partition(".")[2] for name in names]
        patterns = {"rank_pattern": {"attn2.to_k": 16}, "alpha_pattern": {"conv1": 1}}
        model = peft.get_peft_model(getattr(pipe, component), config(r=2, target_modules=short, **patterns))
        model.save_pretrained(f"theirs/{component}")
        state = {key.removeprefix("text_model."): t for key, t in model.merge_and_unload().state_dict().items()}
        expected |= {name: state[f"{own}.weight"] - weight_of(name) for name, own in zip(names, short, strict=True)}
    assert_changes(merged_changes("theirs", tmp_path), expected, 1e-3)
    assert_changes(merged_changes("theirs/text_encoder_2", tmp_path), {TEXT_2: expected[TEXT_2]}, 1e-3)


def test_every_folder_of_a_peft_adapter_is_read_or_named(tmp_path, capsys):
    layers = {"unet": QUERY, "text_encoder_1": TEXT, "discriminator": KEY}
    parts = {folder: lora(module) for folder, module in layers.items()}
    for folder, module in layers.items():
        Path("theirs", folder).mkdir(parents=True)
        Path("theirs", folder, "adapter_config.json").write_text('{"r": 4, "lora_alpha": 4}')
        tensors = {f"base_model.model.{module.partition('.')[2]}.{name}": t for name, t in parts[folder].items()}
        torch.save(tensors, f"theirs/{folder}/adapter_model.bin")
    expected = {QUERY: change_of(QUERY, parts["unet"]), TEXT: change_of(TEXT, parts["text_encoder_1"])}
    assert_changes(merged_changes("theirs", tmp_path), expected)
    assert "discriminator is not read" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "cause"), [("a.safetensors", "download it again"), ("a.pt", "it is cut short")])
def test_half_a_download_is_called_that(name, cause):
    tensors = {f"{CONV}.{part}": tensor for part, tensor in lora(CONV, 32).items()}
    (torch.save if name == "a.pt" else save_file)(tensors, name)
    Path(name).write_bytes(Path(name).read_bytes()[:20000])
    with pytest.raises(TrainingError, match=cause):
        tool("inspect", name)


def test_a_peft_file_is_not_read_at_a_wrong_scale_unsaid(capsys):
    peft.get_peft_model(pipeline().unet, peft.LoraConfig(target_modules=["to_v"])).save_pretrained("theirs")
    config = Path("theirs/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(TrainingError, match="pissa, which also changes the base model"):
        tool("convert", "theirs", "a.safetensors")
    config.unlink()
    tool("convert", "theirs", "a.safetensors")
    assert "alpha is taken to equal the rank" in capsys.readouterr().err


def test_torchs_own_files_are_read_but_never_run(tmp_path):
    parts = lora(QUERY)
    torch.save({f"{QUERY}.{name}": tensor for name, tensor in parts.items()}, "old.ckpt")
    assert_changes(merged_changes("old.ckpt", tmp_path), {QUERY: change_of(QUERY, parts)})
    sample.main(["old.ckpt", "--base", "pocket", "--prompt", "a toy", "--steps", "1"])
    torch.save({"weight": Path("an object")}, "object.pt")
    with pytest.raises(TrainingError, match="cannot be read safely"):
        tool("convert", "object.pt", "new.safetensors")


def factors(name, inputs=8, outputs=8):
    return {f"{name}.lora_down.weight": (2, inputs), f"{name}.lora_up.weight": (outputs, 2)}


@pytest.mark.parametrize(
    ("shapes", "title"),
    [
        (factors("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k", 768, 1280), "Diffusion 1.x, not"),
        (factors("unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_v", 1024, 1280), "Stable Diffusion 2.x"),
        (factors("lora_unet_middle_block_1_transformer_blocks_0_attn2_to_k", 1280, 1536), "SDXL's refiner"),
        (factors("lora_unet_down_blocks_0_attentions_0_proj_in", 320, 320), "Stable Diffusion 1.x or 2.x"),
        (
            factors("lora_unet_double_blocks_0_img_attn_proj")
            | factors("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", 768, 768),
            "an adapter for Flux",
        ),
        (factors("transformer.transformer_blocks.0.attn.add_k_proj"), "Stable Diffusion 3"),
        (factors("diffusion_model.blocks.0.cross_attn.k"), "Wan"),
        (factors("diffusion_model.layers.0.attention.to_q"), "a diffusion transformer"),
        ({"lora_unet_middle_block_1_proj_in.oft_blocks": (4, 4, 4)}, "an OFT adapter"),
        ({"lllite_unet_middle_block_1_transformer_blocks_0_attn1_to_q.down.0.weight": (4, 4)}, "LLLite"),
        ({"clip_l": (1, 768), "clip_g": (1, 1280)}, "a textual-inversion embedding"),
        ({"model.diffusion_model.out.2.bias": (4,)}, "a whole model; `lora_tool extract`"),
        ({}, "is empty"),
    ],
)
def test_another_models_file_is_called_what_it_is(shapes, title, capsys):
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, "theirs.safetensors")
    with pytest.raises(TrainingError, match=title):
        tool("convert", "theirs.safetensors", "ours.safetensors")
    tool("inspect", "theirs.safetensors")
    assert title.removeprefix("is ") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stray", "problem"),
    [
        ({"unet.new_block": lora(QUERY)}, "unet.new_block belong to no layer"),
        ({f"vae.{CONV.removeprefix('unet.')}": lora(CONV)}, "belong to no layer"),
        ({KEY: {"lora_down.weight": random(4, 64)}}, "lack lora_B"),
        ({KEY: lora(CONV)}, r"do not fit a weight of \[64, 64\]"),
        ({KEY: shaped(lokr_w1=(4, 8), lokr_w2=(8, 16))}, "do not fit"),
        ({KEY: {"lora_E": random(4, 1)}}, "lora_E is not a tensor of a LoRA"),
        ({KEY: {"diff_b": random(64)}}, "a bias that the layer does not have"),
    ],
)
def test_a_tensor_that_fits_nowhere_stops_and_the_advice_works(stray, problem, tmp_path, capsys):
    parts = lora(QUERY)
    theirs = save("theirs.safetensors", {QUERY: parts, **stray})
    with pytest.raises(TrainingError, match=f"{problem}.*--skip_unknown"):
        tool("merge", theirs, "merged")
    tool("convert", theirs, "rest.safetensors", "--skip_unknown")
    assert "left out: " in capsys.readouterr().err
    assert_changes(merged_changes("rest.safetensors", tmp_path), {QUERY: change_of(QUERY, parts)})


def test_a_file_with_nan_or_two_adapters_is_refused():
    parts = lora(QUERY)
    save("two.safetensors", {QUERY: parts | {"lora_down.other.weight": random(4, 64)}})
    with pytest.raises(TrainingError, match="holds several adapters"):
        tool("convert", "two.safetensors", "out.safetensors")
    parts["lora_up.weight"][0, 0] = torch.nan
    with pytest.raises(TrainingError, match="lora_up.weight holds NaN"):
        tool("merge", save("nan.safetensors", {QUERY: parts}), "merged")
    assert sorted(path.name for path in Path().iterdir() if "merged" in path.name or "partial" in path.name) == []


def test_an_adapter_of_another_shape_is_not_given_sdxls_names():
    theirs = save("theirs.safetensors", {QUERY: lora(QUERY)})
    with pytest.raises(TrainingError, match="do not fit.*name that with --base"):
        lora_tool.main(["convert", theirs, "out.safetensors"])


def test_embeddings_in_a_file_and_beside_it_are_named(capsys):
    theirs = save("toy.safetensors", {QUERY: lora(QUERY), "bundle_emb.my.word": {"clip_l": random(1, 32)}})
    save_file({"clip_l": random(2, 32), "clip_g": random(2, 32)}, "toy_emb.safetensors")
    save_file({"text_encoders_0": random(2, 32), "text_encoders_1": random(2, 32)}, "embeddings.pti")
    save("other.safetensors", {KEY: lora(KEY)})
    tool("merge", theirs, "merged")
    warnings = capsys.readouterr().err
    assert "embeddings.pti, toy_emb.safetensors lie beside" in warnings and "embedding my.word, which is" in warnings
    assert "other" not in warnings


def test_a_streamed_file_is_what_the_library_would_read_back(monkeypatch):
    monkeypatch.setattr("train_utils.formats.tensor_stream.CHUNK", 100)
    tensors = {
        "odd": random(5, 5).half(),
        "flag": torch.tensor([True]),
        "scalar": torch.tensor(2.0),
        "turned": random(40, 6).T,
        "empty": torch.empty(0),
        "counts": torch.arange(3),
        "brain \N{BRAIN}": random(3).bfloat16(),
    }
    with writing_tensors(Path("streamed.safetensors")) as file:
        file.add(tensors)
        file.metadata["note"] = 'a "quoted" \N{BRAIN}'
    torch.testing.assert_close(load_file("streamed.safetensors"), tensors, rtol=0, atol=0)
    assert safe_open("streamed.safetensors", "pt").metadata() == {"format": "pt", "note": 'a "quoted" \N{BRAIN}'}
    content = Path("streamed.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:start])
    assert all((start + entries[name]["data_offsets"][0]) % t.element_size() == 0 for name, t in tensors.items())
