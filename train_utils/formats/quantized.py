"""Weights stored in fp8 with a scale are widened again. Any other quantization is refused by name."""

from collections.abc import Callable, Collection
from pathlib import Path

from torch import Tensor

from ..errors import TrainingError

SCALES = ("weight_scale", ".scale_weight")  # ComfyUI's newer and older names.
OTHER_SCHEMES = {
    ".absmax": "bitsandbytes' 4-bit format",
    ".SCB": "bitsandbytes' 8-bit format",
    ".qweight": "a packed integer format",
    "weight_scale_2": "NVFP4",
    "weight_scale_inv": "block-scaled fp8",
}


def _refusal(path: Path, scheme: str, name: str) -> TrainingError:
    return TrainingError(f"{path} is quantized in {scheme} ({name}), which cannot be trained; use its fp16 or fp8 file")


def check_scheme(path: Path, names: Collection[str]) -> None:
    for ending, scheme in OTHER_SCHEMES.items():
        for name in names:
            if name.endswith(ending):
                raise _refusal(path, scheme, name)


def read_weight(path: Path, name: str, names: Collection[str], get: Callable[[str], Tensor]) -> Tensor:
    """Read a tensor, multiplied by its scale if the file has one for it."""
    tensor = get(name)
    if not tensor.is_floating_point():
        raise _refusal(path, str(tensor.dtype).removeprefix("torch."), name)
    candidates = (f"{name}_scale", f"{name.removesuffix('.weight')}.scale_weight")
    scale_name = next((candidate for candidate in candidates if candidate in names), None)
    if scale_name is None:
        return tensor
    scale = get(scale_name)
    is_per_tensor_or_row = scale.numel() == 1 or scale.numel() == len(scale) == len(tensor)
    if not is_per_tensor_or_row:
        raise _refusal(path, "block-scaled fp8", scale_name)
    trailing_ones = [1] * (tensor.ndim - 1)
    return tensor.float() * scale.float().reshape(-1, *trailing_ones)
