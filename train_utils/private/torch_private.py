"""What we need of torch that it has no public way to do."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode

from .versions import relying_on


class OperatorWatcher(TorchDispatchMode):
    """Inside it, `on_new_tensor` sees every result of an operator that is not one of its inputs, or a view of one."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch.compile would give up on whatever it meets inside.

    def on_new_tensor(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        returns = func._schema.returns if isinstance(func, torch._ops.OpOverload) else ()
        if returns and not returns[0].alias_info:
            for value in result if isinstance(result, tuple | list) else [result]:
                if type(value) is Tensor and value.layout == torch.strided:  # Others have no storage of their own.
                    self.on_new_tensor(value)
        return result


def set_allocator(settings: str) -> None:
    """`PYTORCH_ALLOC_CONF`, after torch has been imported. A torch without this keeps its own settings."""
    with suppress(AttributeError, TypeError):
        torch._C._accelerator_setAllocatorSettings(settings)


def has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def mark_static_address(tensor: Tensor) -> None:
    """Spare CUDA graphs a copy of this tensor in each step, if this torch can."""
    with suppress(AttributeError, TypeError):
        torch._dynamo.mark_static_address(tensor, guard=False)


@relying_on("torch")
def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """In fp32. This and the next three take one call for all tensors."""
    return torch._foreach_norm(list(tensors), dtype=torch.float32)


@relying_on("torch")
def multiply_(tensors: Sequence[Tensor], factor: float | list[float]) -> None:
    torch._foreach_mul_(list(tensors), factor)


@relying_on("torch")
def copy_(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(tensors), list(sources))


@relying_on("torch")
def lerp_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    torch._foreach_lerp_(list(tensors), list(ends), weight)


@relying_on("torch")
def storage_users(tensor: Tensor) -> int:
    """A count that rises with each tensor that shares this one's memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@relying_on("torch")
def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of pre-hooks and hooks."""
    return module._forward_pre_hooks, module._forward_hooks


@relying_on("torch")
def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return *forward_hook_tables(module), module._backward_pre_hooks, module._backward_hooks


@relying_on("torch")
def global_hook_tables() -> tuple[dict[int, Any], ...]:
    """Of the hooks that run around every module's forward pass."""
    return torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks


@relying_on("torch")
def children_of(module: nn.Module) -> dict[str, Any]:
    """The live table, which is far quicker to read than `children()`."""
    return module._modules


@relying_on("torch")
def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


@relying_on("torch")
def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those in `state_dict()`, which itself cannot be called on a sharded model."""
    return {
        name: buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if name.rpartition(".")[2] not in module._non_persistent_buffers_set
    }


@relying_on("torch")
def start_fsdp(root: Any) -> None:
    """`unshard` needs the set-up that FSDP otherwise does in the first forward pass."""
    root._get_fsdp_state()._lazy_init()
