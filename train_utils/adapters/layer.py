"""What each kind of adapter does to one layer's weight. How files spell it is in `names.py`."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .low_rank import Factors

MAGNITUDE = "lora_magnitude_vector"  # A DoRA's norm for each output.
INPUT_MAGNITUDE = "input_magnitude"  # For each input instead, as LyCORIS and OneTrainer can train it.
DIFF = "diff"  # A whole difference to the weight.
BIAS_DIFF = "diff_b"
PEFT_FORMS = (
    {"lora_A", "lora_B"},
    {"lora_A", "lora_B", MAGNITUDE},
    {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"},
    {"lokr_w1", "lokr_w2"},
    {"lokr_w1", "lokr_w2_a", "lokr_w2_b"},
)
KIND_BY_PART = {"lora_A": "lora", "hada_w1_b": "loha", "lokr_w1": "lokr", "lokr_w1_a": "lokr"}
KIND_TITLES = {"lora": "LoRA", "loha": "LoHa", "lokr": "LoKr", "full": "whole differences"}
PARTS_WITH_A_RANK = ("lora_A", "hada_w1_b", "lokr_w2_b")  # It is their first dimension.
COMFYUI_EPSILON = torch.finfo(torch.float32).eps  # It adds this to a norm before dividing by it.


def kind_of(parts: Collection[str]) -> str:
    return next((kind for part, kind in KIND_BY_PART.items() if part in parts), "full")


def has_peft_form(parts: Collection[str]) -> bool:
    """Whether peft has a layer with just these tensors."""
    return set(parts) in PEFT_FORMS


@dataclass
class AdapterLayer:
    """One module's tensors, under peft's names and in peft's shapes. Its update is scaled by s = alpha / rank.

    A DoRA's weight is `magnitude * (W + update) / norm(W + update)`, row by row. ComfyUI and Forge divide by
    `norm(W) + epsilon` instead, so they need `comfyui_scale` in the magnitude's place. A file holds only one of the
    two, and `with_both_scales` works out the other.
    """

    tensors: dict[str, Tensor]
    alpha: float
    comfyui_scale: Tensor | None = None  # In fp32 and shaped as the magnitude.

    @property
    def kind(self) -> str:
        return kind_of(self.tensors)

    @property
    def is_dora(self) -> bool:
        return self.is_dora_over_outputs or INPUT_MAGNITUDE in self.tensors

    @property
    def is_dora_over_outputs(self) -> bool:
        return MAGNITUDE in self.tensors or self.comfyui_scale is not None

    @property
    def changes_weight(self) -> bool:
        return set(self.tensors) != {BIAS_DIFF}

    @property
    def is_low_rank(self) -> bool:
        return any(part in self.tensors for part in PARTS_WITH_A_RANK)

    @property
    def rank(self) -> int:
        """What alpha is divided by. A layer without a rank has the same number as its alpha."""
        if self.kind == "full":
            return 1
        if not self.is_low_rank:
            return max(self.tensors["lokr_w2"].shape)  # peft keeps the factor whole at this rank.
        return next(len(self.tensors[part]) for part in PARTS_WITH_A_RANK if part in self.tensors)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def to(self, device: torch.device | str) -> "AdapterLayer":
        """The same layer on `device`, in fp32."""
        tensors = {part: tensor.to(device, torch.float32) for part, tensor in self.tensors.items()}
        scale = self.comfyui_scale
        return AdapterLayer(tensors, self.alpha, None if scale is None else scale.to(device))

    def update(self) -> Tensor:
        """What is added to the weight before any DoRA's scaling, as a matrix with a row for each output."""
        part = self.tensors
        if self.kind == "lora":
            product = part["lora_B"].flatten(1) @ part["lora_A"].flatten(1)
        elif self.kind == "loha":
            product = (part["hada_w1_a"] @ part["hada_w1_b"]) * (part["hada_w2_a"] @ part["hada_w2_b"])
        elif self.kind == "lokr":
            second = part["lokr_w2_a"] @ part["lokr_w2_b"] if self.is_low_rank else part["lokr_w2"].flatten(1)
            product = torch.kron(part["lokr_w1"].contiguous(), second.contiguous())
        else:
            product = part[DIFF].reshape(len(part[DIFF]), -1)
        return self.scale * product

    def factors(self) -> Factors:
        """`update` as a product of two matrices, which are thin wherever its rank is low."""
        part = self.tensors
        if self.kind == "lora":
            up = part["lora_B"].flatten(1)
            down = part["lora_A"].flatten(1)
        elif self.kind == "loha" and self.rank**2 < min(len(part["hada_w1_a"]), part["hada_w1_b"].shape[1]):
            # Each direction of the one product is multiplied with each of the other.
            up = torch.einsum("oi,oj->oij", part["hada_w1_a"], part["hada_w2_a"]).flatten(1)
            down = torch.einsum("in,jn->ijn", part["hada_w1_b"], part["hada_w2_b"]).flatten(0, 1)
        elif self.kind == "lokr" and self.is_low_rank:
            # kron(W, A B) = kron(W, A) kron(I, B)
            first = part["lokr_w1"].contiguous()
            up = torch.kron(first, part["lokr_w2_a"].contiguous())
            down = torch.kron(torch.eye(first.shape[1]), part["lokr_w2_b"].contiguous())
        else:
            return Factors.of_matrix(self.update())
        return Factors(up, down).times(self.scale)

    def adapted(self, weight: Tensor, strength: float = 1.0) -> Tensor:
        """The module's weight with this layer applied, in fp32. As in ComfyUI, `strength` scales the whole change."""
        weight = weight.float()
        if not self.changes_weight:
            return weight
        with torch.autocast(weight.device.type, enabled=False):
            result = weight + self.update().view_as(weight)
        if self.is_dora:
            result = result * self._dora_factors(weight, result)
        return result if strength == 1 else weight.lerp(result, strength)

    def adapted_bias(self, bias: Tensor, strength: float = 1.0) -> Tensor:
        return bias.float() + strength * self.tensors.get(BIAS_DIFF, 0)

    def _dora_factors(self, weight: Tensor, updated: Tensor) -> Tensor:
        """What each output or input of the updated weight is multiplied by, shaped to broadcast over it."""
        if INPUT_MAGNITUDE in self.tensors:
            norms = _norms(updated, axis=1) + COMFYUI_EPSILON
            return self.tensors[INPUT_MAGNITUDE].view_as(norms) / norms
        if self.comfyui_scale is not None:
            norms = _norms(weight, axis=0) + COMFYUI_EPSILON
            return self.comfyui_scale.view_as(norms) / norms
        norms = _norms(updated, axis=0).clamp(min=torch.finfo(torch.float32).tiny)  # So that a zero row gives no NaN.
        return self.tensors[MAGNITUDE].view_as(norms) / norms

    @torch.no_grad()
    def with_both_scales(self, base_weight: Tensor) -> "AdapterLayer":
        """A DoRA over outputs with both its magnitude and its `comfyui_scale`. Any other layer is returned as it is."""
        if not self.is_dora_over_outputs:
            return self
        weight = base_weight.float().flatten(1)
        with torch.autocast(weight.device.type, enabled=False):
            updated = weight + self.to(weight.device).update()
        ratio = (weight.norm(dim=1) + COMFYUI_EPSILON) / updated.norm(dim=1)

        if self.comfyui_scale is None:
            magnitude = self.tensors[MAGNITUDE].float()
            return replace(self, comfyui_scale=magnitude * ratio.to(magnitude).view_as(magnitude))
        scale = self.comfyui_scale
        return replace(self, tensors={MAGNITUDE: scale / ratio.to(scale).view_as(scale), **self.tensors})


def _norms(weight: Tensor, axis: int) -> Tensor:
    others = [other for other in range(weight.ndim) if other != axis]
    return torch.linalg.vector_norm(weight, dim=others, keepdim=True)


def lora_layer(factors: Factors, weight_shape: torch.Size, alpha: float) -> AdapterLayer:
    """The plain LoRA whose update is this product.

    Give all layers of a file one `alpha`, whatever their ranks: in kohya's format, diffusers applies the commonest
    alpha to every attention layer.
    """
    kernel = weight_shape[2:]
    up = factors.up * (factors.rank / alpha)
    tensors = {
        "lora_A": factors.down.reshape(factors.rank, *weight_shape[1:]),
        "lora_B": up.reshape(weight_shape[0], factors.rank, *[1] * len(kernel)),
    }
    return AdapterLayer(tensors, alpha)


class Place(NamedTuple):
    """Where a layer belongs. `module` lacks the `text_model.` level, which only some versions of transformers have."""

    component: str  # unet, text_encoder or text_encoder_2
    module: str

    def __str__(self) -> str:
        return f"{self.component}.{self.module}"


Adapter = dict[str, dict[str, AdapterLayer]]  # By component, then by module.


def layers_of(adapter: Adapter) -> Iterator[tuple[Place, AdapterLayer]]:
    for component, layers in adapter.items():
        for module, layer in layers.items():
            yield Place(component, module), layer
