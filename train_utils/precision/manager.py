"""The dtype policy: what is stored and computed in which dtype, decided once."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..console import say
from ..errors import TrainingError
from ..private import torch_private
from .attention import unify_attention_dtypes
from .devices import has_bf16, resolve_device

Model = TypeVar("Model", bound=nn.Module)

DTYPES = {"no": torch.float32, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def dtype_name(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype, "fp8")


def resolve_precision(mixed_precision: str | None) -> str:
    """Return the given precision, else the one that `accelerate launch` passes in the environment, else "no"."""
    name = (mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION") or "no").lower()
    if name not in DTYPES:
        raise TrainingError(f"mixed precision {name!r} is not supported; use no, fp16 or bf16")
    return name


def refuse_bf16_on_mps(
    mixed_precision: str | None = None, device: str | torch.device | None = None, *, allow: bool = False
) -> None:
    """Raise `TrainingError` if the run would use bf16 on MPS. None stands for the resolved choice."""
    if resolve_precision(mixed_precision) != "bf16":
        return
    resolved = resolve_device() if device in (None, "auto") else torch.device(device or "cpu")
    if resolved.type != "mps":
        return
    if not allow:
        raise TrainingError(
            "bf16 is refused on Apple silicon (mps): older macOS lacks it and older chips emulate it. Use "
            "--mixed_precision fp16 or --mixed_precision no; on macOS 14 or later, --allow_mps_bf16 opts in"
        )
    if torch.backends.mps.is_available() and not torch.backends.mps.is_macos_or_newer(14, 0):
        raise TrainingError("bf16 on mps needs macOS 14 or later; use --mixed_precision fp16")


class AutocastManager:
    """Resolves device and precision once, prints the result, and applies it the same way on cuda, mps and cpu.

    Frozen weights are held in `weight_dtype` and trainable ones in `trainable_dtype`. `scaler` is a
    `torch.amp.GradScaler` that is enabled exactly when the precision is fp16. With `use_autocast=False`, each layer
    computes in its weight's dtype. `frozen_dtype` is only printed: it names the dtype of a quantized UNet.
    """

    def __init__(
        self,
        mixed_precision: str | None = None,
        device: str | torch.device | None = None,
        *,
        use_autocast: bool = True,
        allow_mps_bf16: bool = False,
        trainable_dtype: torch.dtype = torch.float32,
        frozen_dtype: str | None = None,
    ) -> None:
        self.device = resolve_device(device)
        self.mixed_precision = resolve_precision(mixed_precision)
        self.allow_mps_bf16 = allow_mps_bf16
        self.weight_dtype = DTYPES[self.mixed_precision]
        self.compute_dtype = self.weight_dtype
        self.trainable_dtype = trainable_dtype
        self.frozen_dtype = frozen_dtype
        self.check_dtype(self.compute_dtype)
        self.uses_autocast = use_autocast and self.compute_dtype != torch.float32
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.compute_dtype == torch.float16)
        say(str(self))

    def __str__(self) -> str:
        frozen = dtype_name(self.weight_dtype)
        if self.frozen_dtype not in (None, frozen):
            frozen += f" ({self.frozen_dtype} in the UNet)"
        return (
            f"device {self.device.type}, frozen weights {frozen}, "
            f"trainable weights {dtype_name(self.trainable_dtype)}, "
            f"compute {dtype_name(self.compute_dtype)}, autocast {'on' if self.uses_autocast else 'off'}, "
            f"loss scaler {'on' if self.scaler.is_enabled() else 'off'}"
        )

    def check_dtype(self, dtype: torch.dtype) -> None:
        """Raise if this device must not compute in `dtype`."""
        self.check_storage(dtype)
        if dtype == torch.bfloat16 and self.device.type == "cuda" and not has_bf16(self.device):
            raise TrainingError("this GPU has no bf16; use --mixed_precision fp16, and --vae_precision fp32")

    def check_storage(self, dtype: torch.dtype) -> None:
        """Raise if this device must not hold tensors of `dtype`."""
        if dtype == torch.bfloat16:
            refuse_bf16_on_mps("bf16", self.device, allow=self.allow_mps_bf16)
        if dtype.itemsize == 1 and self.device.type == "mps":
            raise TrainingError("mps has no fp8; use --frozen_dtype fp16")

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for every forward pass: training, validation and encoding."""
        dtype = self.compute_dtype if self.uses_autocast else None
        return torch.autocast(self.device.type, dtype=dtype, enabled=self.uses_autocast)

    def vae_dtype(self, vae_config: Mapping[str, Any]) -> torch.dtype:
        """Return fp32, since SDXL's stock VAE overflows in fp16, unless this one's config has `force_upcast: false`."""
        return torch.float32 if vae_config.get("force_upcast", True) else self.weight_dtype

    def set_dtypes(self, model: nn.Module, trainable_dtype: torch.dtype = torch.float32) -> None:
        vaes = [module for module in model.modules() if "decode" in vars(module)]  # As `prepare_vae` leaves them.
        in_a_vae = {module for vae in vaes for module in vae.modules()}
        for module in model.modules():
            if module in in_a_vae:
                continue  # It has a dtype of its own.
            if hasattr(module, "running_mean") and not any(p.requires_grad for p in module.parameters()):
                continue  # BatchNorm's weights must have the dtype of its statistics.
            if getattr(module, "keeps_weight_dtype", False):
                continue  # It is quantized.
            for parameter in module.parameters(recurse=False):
                if parameter.is_floating_point():
                    dtype = trainable_dtype if parameter.requires_grad else self.weight_dtype
                    parameter.data = parameter.data.to(dtype)

    def prepare(self, model: Model, trainable_dtype: torch.dtype | None = None, *, move: bool = True) -> Model:
        """Put `model` on the device in its dtypes, in place. Set `requires_grad` and add adapters first."""
        if hasattr(model, "encode") and hasattr(model, "decode"):
            return self.prepare_vae(model)
        self.set_dtypes(model, trainable_dtype or self.trainable_dtype)
        if move:
            nn.Module.to(model, self.device)
        casts_by_hand = self.compute_dtype != torch.float32 and not self.uses_autocast
        if casts_by_hand or self.device.type == "mps":
            unify_attention_dtypes(model)
        if self.uses_autocast and self.device.type == "cpu":
            _cast_for_frozen_norms(model)
        for module in model.modules():
            if casts_by_hand and isinstance(module, nn.Linear | nn.Conv2d | nn.LayerNorm | nn.GroupNorm):
                _hook_once(module, _cast_input)
            if self.device.type == "mps" and isinstance(module, nn.Conv2d):
                _hook_once(module, _make_input_contiguous)
        return model

    def prepare_vae(self, vae: Model, dtype: torch.dtype | None = None) -> Model:
        """Put a VAE on the device. Its `encode` and `decode` then keep to its dtype, even inside `autocast()`."""
        dtype = dtype or self.vae_dtype(vae.config)  # type: ignore[arg-type]
        nn.Module.to(vae, self.device, dtype)
        for name in ("encode", "decode"):
            method = partial(getattr(type(vae), name), vae)  # From the class, so that preparing twice wraps once.
            setattr(vae, name, partial(_outside_autocast, method, dtype))
        if self.device.type == "mps":
            unify_attention_dtypes(vae)
            for module in vae.modules():
                if isinstance(module, nn.Conv2d):
                    _hook_once(module, _make_input_contiguous)
        return vae


def _outside_autocast(method: Callable[..., Any], dtype: torch.dtype, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(x.device.type, enabled=False):
        return method(x.to(dtype), *args, **kwargs)


def _hook_once(module: nn.Module, hook: Callable[..., Any]) -> None:
    pre_hooks, _ = torch_private.forward_hook_tables(module)
    if hook not in pre_hooks.values():
        module.register_forward_pre_hook(hook)


def _cast_for_frozen_norms(model: nn.Module) -> None:
    """Beside trained norms, a frozen one may get fp32 input, which the CPU neither autocasts nor accepts."""
    norms = [module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.GroupNorm)]
    frozen = [norm for norm in norms if not any(parameter.requires_grad for parameter in norm.parameters())]
    if len(frozen) < len(norms):
        for norm in frozen:
            _hook_once(norm, _cast_input)


def _cast_input(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if module.weight is None or getattr(module, "keeps_weight_dtype", False):
        return args
    return (args[0].to(module.weight.dtype), *args[1:])


def _make_input_contiguous(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].contiguous(), *args[1:])  # Strided inputs have given silently wrong convolutions on MPS.
