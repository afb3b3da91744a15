"""Adapter weights in diffusers' and kohya's file formats, and one neutral form between them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import TrainingError
from ..files import read_text, write_tensors
from .sgm import unet_name
from .single_file import open_tensors

MAGNITUDE = "lora_magnitude_vector"
FACTORS = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "lokr_w1", "lokr_w2", "lokr_w2_a", "lokr_w2_b")
DIFFUSERS_SUFFIXES = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", MAGNITUDE: f"{MAGNITUDE}.weight"}
KOHYA_SUFFIXES = {"lora_A": "lora_down.weight", "lora_B": "lora_up.weight", MAGNITUDE: "dora_scale"}
PART_BY_SUFFIX = {
    **{suffix: part for table in (DIFFUSERS_SUFFIXES, KOHYA_SUFFIXES) for part, suffix in table.items()},
    **{f"{old}.down.weight": "lora_A" for old in ("lora", "lora_linear_layer")},
    **{f"{old}.up.weight": "lora_B" for old in ("lora", "lora_linear_layer")},
    **{part: part for part in (*FACTORS, MAGNITUDE, "alpha")},
}
OTHER_FEATURES = {  # Of LyCORIS, by the tensors that give them away.
    "trained norm layers, train_norm": (".w_norm", ".b_norm"),
    "Tucker factors, use_tucker": (".lora_mid.weight", ".hada_t1", ".hada_t2", ".lokr_t2"),
    "a decomposed first LoKr factor, decompose_both": (".lokr_w1_a", ".lokr_w1_b"),
    "full weight differences, algo=full": (".diff", ".diff_b"),
}
HEADER = "lora_adapter_metadata"
DORA_MARK = {"train_utils.dora_scale": "divided_by_base_norm"}  # In a kohya file that holds `comfyui_scale`.
COMFYUI_EPSILON = torch.finfo(torch.float32).eps  # It adds this to a norm before dividing by it.
BUNDLE = "bundle_emb."  # A1111's embeddings inside a LoRA file.
OLD_SPELLINGS = {  # diffusers until 2023 kept a LoRA in attention processors; peft's own files have another prefix.
    r"^(base_model\.model\.)?(?=(down|mid|up)_block)": "unet.",
    r"\.processor\.to_out_lora\.": ".to_out.0.lora.",
    r"\.processor\.to_([qkv])_lora\.": r".to_\1.lora.",
    r"\.self_attn\.to_(q|k|v|out)_lora\.": r".self_attn.\1_proj.lora.",
}


@dataclass
class AdapterLayer:
    """One module's tensors, under peft's names. Its update is scaled by s = alpha / rank.

    A DoRA's weight is `magnitude * (W + sBA) / norm(W + sBA)`, row by row. ComfyUI and Forge divide by
    `norm(W) + epsilon` instead, so they need `comfyui_scale` in the magnitude's place. A file holds only one of the
    two, and `with_both_scales` works out the other.
    """

    tensors: dict[str, Tensor]
    alpha: float
    comfyui_scale: Tensor | None = None  # In fp32 and shaped as the magnitude.

    @property
    def is_dora(self) -> bool:
        return MAGNITUDE in self.tensors or self.comfyui_scale is not None

    @property
    def kind(self) -> str:
        return "lora" if "lora_A" in self.tensors else "loha" if "hada_w1_a" in self.tensors else "lokr"

    @property
    def is_low_rank(self) -> bool:
        return "lokr_w2" not in self.tensors

    @property
    def rank(self) -> int:
        if not self.is_low_rank:
            return max(self.tensors["lokr_w2"].shape)
        return len(self.tensors[{"lora": "lora_A", "loha": "hada_w1_b", "lokr": "lokr_w2_b"}[self.kind]])

    @torch.no_grad()
    def with_both_scales(self, base_weight: Tensor) -> "AdapterLayer":
        """A DoRA with both its magnitude and its `comfyui_scale`. Any other layer is returned as it is."""
        if not self.is_dora:
            return self
        weight = base_weight.float().flatten(1)
        down = self.tensors["lora_A"].to(weight).flatten(1)
        up = self.tensors["lora_B"].to(weight).flatten(1)
        if weight.shape != (len(up), down.shape[1]):
            raise TrainingError("the DoRA's tensors do not fit this base model")
        with torch.autocast(weight.device.type, enabled=False):
            adapted = torch.addmm(weight, up, down, alpha=self.alpha / self.rank)
        ratio = (weight.norm(dim=1) + COMFYUI_EPSILON) / adapted.norm(dim=1)

        if self.comfyui_scale is None:
            magnitude = self.tensors[MAGNITUDE].float()
            return replace(self, comfyui_scale=magnitude * ratio.to(magnitude).view_as(magnitude))
        scale = self.comfyui_scale
        return replace(self, tensors={MAGNITUDE: scale / ratio.to(scale).view_as(scale), **self.tensors})


# By component (unet, text_encoder, text_encoder_2), then by module. Module names lack the `text_model.` level, which
# some versions of transformers have and others do not.
Adapter = dict[str, dict[str, AdapterLayer]]


def peft_settings(layers: Mapping[str, AdapterLayer]) -> dict[str, Any]:
    rank, alpha = Counter((layer.rank, layer.alpha) for layer in layers.values()).most_common(1)[0][0]
    return {
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: layer.rank for name, layer in layers.items() if layer.rank != rank},
        "alpha_pattern": {name: layer.alpha for name, layer in layers.items() if layer.alpha != alpha},
        "target_modules": sorted(layers),
        "use_dora": any(layer.is_dora for layer in layers.values()),
    }


def kohya_name(component: str, module: str, unet_config: Mapping[str, Any]) -> str:
    if component == "unet":
        return f"lora_unet_{unet_name(module, unet_config)}".replace(".", "_")
    level = "" if module == "text_projection" else "text_model_"
    return f"lora_te{2 if component.endswith('2') else 1}_{level}{module}".replace(".", "_")


def write_diffusers(path: Path, adapter: Adapter, metadata: Mapping[str, str] | None = None) -> None:
    tensors = {}
    header: dict[str, Any] = {}
    for component, layers in adapter.items():
        header |= {f"{component}.{name}": value for name, value in peft_settings(layers).items()}
        for module, layer in layers.items():
            level = "" if component == "unet" or module == "text_projection" else "text_model."
            for part, tensor in layer.tensors.items():
                tensors[f"{component}.{level}{module}.{DIFFUSERS_SUFFIXES.get(part, part)}"] = tensor
    write_tensors(path, tensors, {**(metadata or {}), HEADER: json.dumps(header, sort_keys=True)})


def kohya_tensors(adapter: Adapter, unet_config: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for component, layers in adapter.items():
        for module, layer in layers.items():
            name = kohya_name(component, module, unet_config)
            tensors[f"{name}.alpha"] = torch.tensor(float(layer.alpha))
            parts = dict(layer.tensors)
            if layer.comfyui_scale is not None:
                parts[MAGNITUDE] = layer.comfyui_scale
            for part, tensor in parts.items():
                if part == MAGNITUDE:  # One value for each output, shaped to broadcast over the weight.
                    tensor = tensor.reshape(-1, *[1] * (layer.tensors["lora_A"].ndim - 1))
                tensors[f"{name}.{KOHYA_SUFFIXES.get(part, part)}"] = tensor
    return tensors


def write_kohya(path: Path, adapter: Adapter, unet_config: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """A DoRA is written for ComfyUI if its layers have their `comfyui_scale`, and else for LyCORIS."""
    layers = next(iter(adapter.values()))
    settings, kind = peft_settings(layers), next(iter(layers.values())).kind
    is_plain = kind == "lora" and not settings["use_dora"]
    header = {
        "ss_base_model_version": "sdxl_base_v1-0",
        "ss_network_module": "networks.lora" if is_plain else "lycoris.kohya",
        "ss_network_args": json.dumps({} if is_plain else {"algo": kind, "dora_wd": settings["use_dora"]}),
        "ss_network_dim": str(settings["r"]),
        "ss_network_alpha": str(settings["lora_alpha"]),
        "ss_output_name": path.stem,
        **model_spec("stable-diffusion-xl-v1-base/lora", path.stem),
        **metadata,
    }
    if any(layer.comfyui_scale is not None for own in adapter.values() for layer in own.values()):
        header |= DORA_MARK
    write_tensors(path, kohya_tensors(adapter, unet_config), header)


def model_spec(architecture: str, title: str) -> dict[str, str]:
    return {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": architecture,
        "modelspec.implementation": "sgm",
        "modelspec.title": title,
        "modelspec.resolution": "1024x1024",
    }


def _spellings(models: Mapping[str, nn.Module]) -> dict[str, tuple[str, str]]:
    """Every name under which a file may refer to a module."""
    found = {}
    for component, model in models.items():
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                name = name.removeprefix("text_model.")
                kohya = kohya_name(component, name, models["unet"].config)  # type: ignore[arg-type]
                flat = f"lora_{component}_{name}".replace(".", "_")
                for spelling in (f"{component}.{name}", f"{component}.text_model.{name}", kohya, flat):
                    found[spelling] = (component, name)
    return found


def _alpha_in_header(header: Mapping[str, Any], component: str, module: str, rank: int) -> float:
    patterns = header.get(f"{component}.alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(matching, header.get(f"{component}.lora_alpha", rank))
    return alpha * rank**0.5 if header.get(f"{component}.use_rslora") else alpha


def _unsupported(path: Path, feature: str, where: str) -> TrainingError:
    return TrainingError(f"{path} uses {feature} ({where}), which is not supported; merge it with LyCORIS' own tools")


def _check_magnitude(path: Path, module: str, parts: Mapping[str, Tensor]) -> None:
    if parts.keys() & set(FACTORS):
        raise _unsupported(path, "a LoHa or LoKr with dora_wd", module)
    if "lora_B" in parts:
        magnitude, outputs = parts[MAGNITUDE], len(parts["lora_B"])
        if magnitude.numel() != outputs or (magnitude.ndim == 2 and len(magnitude) != outputs):
            raise _unsupported(
                path, "DoRA normalized over inputs, wd_on_output=False", module
            )  # peft's is over outputs.


def is_complete(parts: Mapping[str, Tensor]) -> bool:
    return set(parts) in (
        {"lora_A", "lora_B"},
        {"lora_A", "lora_B", MAGNITUDE},
        set(FACTORS[:4]),
        {"lokr_w1", "lokr_w2"},
        {"lokr_w1", "lokr_w2_a", "lokr_w2_b"},
    )


def bundled_words(path: Path) -> list[str]:
    return sorted({key.split(".")[1] for key in open_tensors(path).keys() if key.startswith(BUNDLE)})  # noqa: SIM118


def _in_todays_spelling(key: str) -> str:
    for old, new in OLD_SPELLINGS.items():
        key = re.sub(old, new, key)
    return key


def read_adapter(path: Path, models: Mapping[str, nn.Module]) -> Adapter:
    """Read either format. `models` are the base model's components without adapters; they need no weights.

    A DoRA that was written for ComfyUI comes without its magnitudes, which need the base weights.
    """
    file, spellings = open_tensors(path), _spellings(models)
    metadata = file.metadata() or {}
    has_comfyui_scales = DORA_MARK.items() <= metadata.items()
    header = json.loads(metadata.get(HEADER, "{}"))
    if (beside := path.with_name("adapter_config.json")).exists() and path.name == "adapter_model.safetensors":
        header = {f"unet.{name}": value for name, value in json.loads(read_text(beside)).items()}
    modules: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key in (key for key in file.keys() if not key.startswith(BUNDLE)):  # noqa: SIM118 (not a dict)
        if feature := next((name for name, endings in OTHER_FEATURES.items() if key.endswith(endings)), None):
            raise _unsupported(path, feature, key)
        name = _in_todays_spelling(key)
        suffix = next((suffix for suffix in PART_BY_SUFFIX if name.endswith(f".{suffix}")), "")
        owner = spellings.get(name.removesuffix(f".{suffix}"))
        if owner is None or not suffix:
            raise TrainingError(f"{path}: {key} is not a LoRA, DoRA, LoHa or LoKr tensor of this SDXL model")
        modules[owner][PART_BY_SUFFIX[suffix]] = file.get_tensor(key).float()
    if not modules:
        raise TrainingError(f"{path} holds no tensors")
    adapter: Adapter = {}
    for (component, module), parts in sorted(modules.items(), key=lambda item: item[0][0] != "unet"):
        alpha, layer = parts.pop("alpha", None), AdapterLayer(parts, 0)
        if MAGNITUDE in parts:
            _check_magnitude(path, module, parts)
        if not is_complete(parts):
            raise TrainingError(f"{path}: {module} has an unsupported set of tensors ({', '.join(parts)})")
        if MAGNITUDE in parts:
            parts[MAGNITUDE] = parts[MAGNITUDE].reshape((1, -1, 1, 1) if parts["lora_A"].ndim == 4 else -1)
            if has_comfyui_scales:
                layer.comfyui_scale = parts.pop(MAGNITUDE)
        layer.alpha = _alpha_in_header(header, component, module, layer.rank) if alpha is None else alpha.item()
        if not layer.is_low_rank:  # Readers ignore alpha for a full LoKr factor.
            layer.alpha = layer.rank
        adapter.setdefault(component, {})[module] = layer
    return adapter
