"""ControlNets and T2I-Adapters that others made: each loads whole, or is called what it is."""

import json
import re
from pathlib import Path

import pytest
import torch
from diffusers import ControlNetModel, ControlNetUnionModel, T2IAdapter, UNet2DConditionModel
from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint
from safetensors.torch import save_file

from train_utils import TrainingError
from train_utils.formats.side_models import StoredNames
from train_utils.models.locate import POCKET_MODEL, Repository
from train_utils.models.side_configs import Host, measured_config
from train_utils.models.side_models import SideModel

from .support import pixels, train, weights
from .test_hub import hub  # noqa: F401 (a fixture)
from .test_sample import sample

UNET = json.loads((POCKET_MODEL / "unet" / "config.json").read_text())
SDXL = UNET | {
    "block_out_channels": [320, 640, 1280],
    "layers_per_block": 2,
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
}
NO_ATTENTION = {"down_block_types": ["DownBlock2D"] * 3, "mid_block_type": "UNetMidBlock2D"}
SD_15 = {"addition_embed_type": None, "cross_attention_dim": 768}
FILE = "given.safetensors"


def randomized(model):
    """A new model's zero convolutions and norms are all alike, so a mix-up of them would not show."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model


def controlnet(kind=ControlNetModel, unet=UNET, **changes):
    with torch.device("meta"):
        config = ControlNetModel.from_unet(UNet2DConditionModel.from_config(unet), load_weights_from_unet=False).config
    return kind.from_config(config, **changes)


def adapter(**changes):
    config = {"channels": [32, 64, 96, 96], "downscale_factor": 16, "adapter_type": "full_adapter_xl"}
    return T2IAdapter(**config | changes)


def in_original_names(model, prefix=""):
    marks = [f"body.{n}.block1.weight" for n in range(8)]
    if isinstance(model, ControlNetModel):
        marks = [f"input_hint_block.{n}.weight" for n in range(0, 16, 2)]
    stored_name = StoredNames(type(model).__name__, marks, model.config)
    return {prefix + stored_name(key): tensor for key, tensor in model.state_dict().items()}


def opened(path, kind="ControlNetModel"):
    return SideModel(kind, Repository(str(path), "--flag"), Host(UNET, 8), str(path))


def assert_equal(state, model):
    torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=0)


def test_diffusers_converter_undoes_the_sgm_names_at_sdxls_size():
    with torch.device("meta"):
        model = controlnet(unet=SDXL)
    original = dict(zip(in_original_names(model, "control_model."), model.state_dict(), strict=True))
    converted = convert_controlnet_checkpoint(original, SDXL)
    for number, layer in (("0", "linear_1"), ("2", "linear_2")):  # It leaves these out; ComfyUI names them so.
        for tensor in ("weight", "bias"):
            converted[f"add_embedding.{layer}.{tensor}"] = original[f"control_model.label_emb.0.{number}.{tensor}"]
    assert converted == {key: key for key in model.state_dict()}

    shapes = {name: tensor.shape for name, tensor in in_original_names(model).items()}
    measured = measured_config("ControlNetModel", shapes, Host(SDXL, 8))
    assert measured["transformer_layers_per_block"] == [0, 2, 10]
    assert measured["conditioning_embedding_out_channels"] == [16, 32, 96, 256]


@pytest.mark.parametrize("prefix", [None, "", "control_model."])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        NO_ATTENTION,
        {"down_block_types": ["DownBlock2D"] * 3, "transformer_layers_per_block": 0},
        {"transformer_layers_per_block": [1, 2, 3], "conditioning_embedding_out_channels": [4, 8, 12, 20]},
        {"down_block_types": ["DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"]},
    ],
)
def test_a_controlnet_file_loads_with_its_own_shape(changes, prefix):
    model = randomized(controlnet(**changes)).eval()
    save_file(model.state_dict() if prefix is None else in_original_names(model, prefix), FILE)
    loaded = opened(FILE).load()
    assert_equal(loaded.state_dict(), model)

    inputs = (torch.randn(1, 4, 8, 8), 500, torch.randn(1, 77, 64), torch.rand(1, 3, 64, 64))
    added = {"text_embeds": torch.randn(1, 32), "time_ids": torch.ones(1, 6)}
    assert torch.equal(loaded(*inputs, added_cond_kwargs=added)[1], model(*inputs, added_cond_kwargs=added)[1])


@pytest.mark.parametrize("channels", [1, 3])
def test_an_adapter_file_loads_in_either_names(channels):
    model = randomized(adapter(in_channels=channels))
    original = in_original_names(model)
    assert original["body.2.in_conv.weight"].shape == (64, 32, 1, 1)
    assert torch.equal(original["body.5.block2.bias"], model.adapter.body[2].resnets[1].block2.bias)
    for tensors in (model.state_dict(), original):
        save_file(tensors, FILE)
        assert_equal(opened(FILE, "T2IAdapter").load().state_dict(), model)


@pytest.mark.parametrize("how", [{"variant": "fp16"}, {"safe_serialization": False}, {"max_shard_size": "1MB"}])
def test_a_folder_loads_however_diffusers_saved_it(how):
    model = randomized(controlnet(global_pool_conditions=True))
    model.save_pretrained("folder", **how)
    loaded = opened("folder").load()
    assert_equal(loaded.state_dict(), model)
    assert loaded.config.global_pool_conditions


def test_a_config_counts_for_its_own_file_only():
    controlnet(global_pool_conditions=True).save_pretrained("folder", variant="fp16")
    own = Path("folder/diffusion_pytorch_model.fp16.safetensors")
    assert opened(own).config["global_pool_conditions"]
    renamed = own.rename("folder/canny.safetensors")
    assert opened("folder").config["global_pool_conditions"]
    assert not opened(renamed).load().config.global_pool_conditions
    save_file(controlnet().state_dict(), "folder/depth.safetensors")
    with pytest.raises(TrainingError, match="name one of its files: canny.safetensors, depth.safetensors"):
        opened("folder")


@pytest.mark.parametrize(("name", "flag"), [("controlnet", "controlnet"), ("t2i_adapter", "adapter")])
def test_a_file_is_continued_and_sampled_as_its_folder_is(name, flag, data):
    model = randomized(controlnet(**NO_ATTENTION) if name == "controlnet" else adapter())
    model.save_pretrained("folder")
    save_file(in_original_names(model, "control_model." * (name == "controlnet")), FILE)
    out = train(name, data, "out", f"--{flag}_model_name_or_path {FILE} --learning_rate 0 --save_precision fp32")
    assert_equal(weights(out), model)
    assert_equal(type(model).from_pretrained(out).state_dict(), model)

    flags = f"--base pocket --prompt a --steps 2 --image {data / 'p0.png'}"
    from_file = pixels(sample(f"{FILE} {flags} --strength 0 1", "a") / "given-at-1-p0-0.png")
    assert (from_file == pixels(sample(f"folder {flags}", "b") / "folder-p0-0.png")).all()
    assert (from_file != pixels("a/given-at-0-p0-0.png")).any()


@pytest.fixture
def published(request):
    """What the `hub` fixture serves."""
    randomized(controlnet(**request.param)).save_pretrained("published", variant="fp16")
    return Path("published")


@pytest.mark.parametrize("published", [NO_ATTENTION], indirect=True)
def test_a_controlnet_is_continued_from_the_hub(published, hub, data):  # noqa: F811
    flags = "--controlnet_model_name_or_path someone/tiny --cache_dir hub --learning_rate 0 --save_precision fp32"
    out = train("controlnet", data, "out", flags)
    assert_equal(weights(out), ControlNetModel.from_pretrained(published, variant="fp16"))


@pytest.mark.parametrize("published", [SD_15], indirect=True)
def test_one_that_does_not_fit_is_not_downloaded(published, hub, data):  # noqa: F811
    with pytest.raises(TrainingError, match="someone/tiny is a ControlNet for Stable Diffusion 1.5"):
        train("controlnet", data, "out", "--controlnet_model_name_or_path someone/tiny --cache_dir hub")
    assert hub.downloads == []


def union():
    return controlnet(ControlNetUnionModel, num_trans_channel=32, num_proj_channel=32)


def named(*names):
    return lambda: {name: torch.zeros(2, 2) for name in names}


def without(key):
    return lambda: {name: tensor for name, tensor in controlnet().state_dict().items() if name != key}


UNUSABLE = {
    "is a ControlNet for Stable Diffusion 1.5, not for SDXL": lambda: controlnet(**SD_15),
    "is a ControlNet for Stable Diffusion 2": lambda: in_original_names(
        controlnet(**SD_15 | {"cross_attention_dim": 1024}), "control_model."
    ),
    "is a ControlNet Union": union,
    "is a ControlNet for 4-channel control images": lambda: controlnet(conditioning_channels=4),
    "is a ControlNet for another UNet: its cross_attention_dim is 32": lambda: controlnet(cross_attention_dim=32),
    "is a Control-LoRA": named("lora_controlnet", "input_hint_block.0.weight", "time_embed.0.up"),
    "is a ControlNet-LLLite": named("lllite_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q.down.0.weight"),
    "is a ControlNet for a transformer, such as Flux": named("controlnet_blocks.0.weight", "input_hint_block.0.weight"),
    "difference from a base model": named("difference", "control_model.input_hint_block.0.weight"),
    "lacks 1 tensor of a ControlNet: controlnet_mid_block.bias": without("controlnet_mid_block.bias"),
    "has 1 tensor that a ControlNet has no place for: gate": lambda: controlnet().state_dict() | named("gate")(),
    "does not fit: conv_in.bias has shape [2, 2]": lambda: controlnet().state_dict() | named("conv_in.bias")(),
}


def as_file_and_folder(given):
    Path("folder").mkdir()
    if isinstance(given, dict):
        save_file(given, f"folder/{FILE}")
    else:
        given.save_pretrained("folder")
        given = given.state_dict()
    save_file(given, FILE)
    return FILE, "folder"


@pytest.mark.parametrize("message", UNUSABLE)
def test_what_cannot_be_loaded_is_named_before_any_weights_load(message, data, monkeypatch):
    monkeypatch.setattr("train_utils.models.BaseModel.fetch", None)
    for path in as_file_and_folder(UNUSABLE[message]()):
        with pytest.raises(TrainingError, match=re.escape(message)):
            train("controlnet", data, "out", f"--controlnet_model_name_or_path {path}")
        with pytest.raises(TrainingError, match=re.escape(message)):
            sample(f"{path} --base pocket --prompt a --image {data / 'p0.png'}")


@pytest.mark.parametrize(
    ("kind", "make", "message"),
    [
        ("ControlNetModel", adapter, "is a T2I-Adapter, not a ControlNet"),
        ("ControlNetModel", named("lora_unet_conv_in.lora_up.weight"), "is a LoRA, not a ControlNet"),
        ("ControlNetModel", named("weight"), "is another kind of model"),
        ("T2IAdapter", controlnet, "is a ControlNet, not a T2I-Adapter"),
        ("T2IAdapter", lambda: adapter(adapter_type="full_adapter", downscale_factor=8), "for Stable Diffusion 1.5"),
        ("T2IAdapter", lambda: adapter(adapter_type="light_adapter", downscale_factor=8), "for Stable Diffusion 1.5"),
    ],
)
def test_another_kind_of_model_is_named(kind, make, message):
    for path in as_file_and_folder(make()):
        with pytest.raises(TrainingError, match=message):
            opened(path, kind)


def test_a_union_is_named_though_its_config_is_a_plain_controlnets():
    controlnet().save_pretrained("folder")
    save_file(union().state_dict(), "folder/diffusion_pytorch_model.safetensors")
    with pytest.raises(TrainingError, match="is a ControlNet Union"):
        opened("folder")
