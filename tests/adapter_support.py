"""Adapter files as other trainers write them, for the pocket model, and what they do by formulas of their own."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from train_utils import lora_tool
from train_utils.models.locate import POCKET_MODEL

QUERY = "unet.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q"
KEY = "unet.down_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k"
OUT = "unet.down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0"
WIDE = "unet.mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj"
CONV = "unet.down_blocks.1.resnets.0.conv1"
SQUARE_CONV = "unet.down_blocks.1.resnets.0.conv2"
SHORTCUT = "unet.down_blocks.1.resnets.0.conv_shortcut"
NORM = "unet.down_blocks.1.resnets.0.norm1"
TEXT = "text_encoder.encoder.layers.0.self_attn.q_proj"
TEXT_2 = "text_encoder_2.encoder.layers.1.self_attn.out_proj"


def state_of(folder=POCKET_MODEL):
    """A pipeline's UNet and text encoders in fp32, by component and key."""
    state = {}
    for component in ("unet", "text_encoder", "text_encoder_2"):
        (path,) = (folder / component).glob("*.safetensors")
        for key, tensor in load_file(path).items():
            state[f"{component}.{key.removeprefix('text_model.')}"] = tensor.float()
    return state


BASE = state_of()


def weight_of(module):
    return BASE[f"{module}.weight"]


def random(*shape):
    return torch.randn(shape) / 4


def lora(module, rank=4, alpha=None):
    outputs, inputs, *kernel = weight_of(module).shape
    parts = {
        "lora_down.weight": random(rank, inputs, *kernel),
        "lora_up.weight": random(outputs, rank, *[1] * len(kernel)),
    }
    return parts if alpha is None else parts | {"alpha": torch.tensor(float(alpha))}


def _tucker(core, up, down):
    """A 1x1 convolution, the core and another 1x1 convolution as one kernel. `up` has the rank first."""
    return (up.T @ (core.permute(2, 3, 0, 1) @ down)).permute(2, 3, 0, 1)


def update_of(parts, shape):
    """Written from LyCORIS' paper, and not from our code."""
    part = {name.removesuffix(".weight"): tensor.float() for name, tensor in parts.items()}

    def product(name, core):
        up, down = part[f"{name}_a"].flatten(1), part[f"{name}_b"].flatten(1)
        return (_tucker(part[core], up, down) if core in part else up @ down).flatten(1)

    if "lora_mid" in part:
        kernel = F.conv2d(part["lora_mid"], part["lora_down"].transpose(0, 1))
        update, rank = part["lora_up"].flatten(1) @ kernel.flatten(1), len(kernel)
    elif "lora_down" in part:
        update, rank = part["lora_up"].flatten(1) @ part["lora_down"].flatten(1), len(part["lora_down"])
    elif "hada_w1_a" in part:
        update, rank = product("hada_w1", "hada_t1") * product("hada_w2", "hada_t2"), len(part["hada_w1_b"])
    elif "diff" in part:
        update, rank = part["diff"], None
    else:
        first = part["lokr_w1"] if "lokr_w1" in part else product("lokr_w1", None)
        second = part["lokr_w2"].flatten(1) if "lokr_w2" in part else product("lokr_w2", "lokr_t2")
        update = first[:, None, :, None] * second[None, :, None, :]
        rank = next((len(part[name]) for name in ("lokr_w2_b", "lokr_w1_b") if name in part), None)
    return update.reshape(shape) * (part["alpha"] / rank if rank and "alpha" in part else 1)


def change_of(module, parts):
    weight = weight_of(module)
    updated = weight + update_of(parts, weight.shape)
    if "dora_scale" in parts:
        scale = parts["dora_scale"]
        axes = [axis for axis, size in enumerate(scale.shape) if size == 1]
        updated = scale * updated / updated.square().sum(axes, keepdim=True).sqrt()
    return updated - weight


def save(path, modules, metadata=None, dtype=torch.float32):
    """Under diffusers' names with kohya's parts, as LyCORIS writes for a diffusers model."""
    tensors = {f"{module}.{name}": t.to(dtype) for module, parts in modules.items() for name, t in parts.items()}
    save_file(tensors, path, metadata)
    return str(path)


def tool(*words):
    lora_tool.main([*map(str, words), "--base", "pocket"])


def merged_changes(adapter, tmp_path, *flags):
    """Every tensor that merging the adapter changes, by how much."""
    folder = tmp_path / f"merged-{len(list(tmp_path.glob('merged-*')))}"
    tool("merge", adapter, folder, *flags)
    changes = {key: tensor - BASE[key] for key, tensor in state_of(folder).items()}
    return {key.removesuffix(".weight"): change for key, change in changes.items() if change.any()}


def assert_changes(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for key in expected:
        assert (actual[key] - expected[key]).norm() < tolerance * expected[key].norm(), key
