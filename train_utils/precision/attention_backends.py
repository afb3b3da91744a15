"""Choosing among the kernels of torch's scaled dot-product attention.

The choice is torch's own setting for the whole process. So it holds wherever attention is called: in any block, on the
thread that recomputes blocks during backward, and while the compiler traces.
"""

import warnings
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import TrainingError, is_out_of_memory
from .manager import dtype_name

# In the order in which they take over what the chosen one cannot do. Math can do everything.
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
HEAD_WIDTH = 64  # In SDXL's UNet and text encoders.

_settings = ExitStack()  # Holds the present choice, until another is made.


def _backend_behind(output: Tensor) -> str:
    """Name the backend that computed `output`. Each kernel leaves one node for backward; math leaves plain ones."""
    node = output.grad_fn
    while node is not None:
        for name in BACKENDS:
            if f"{name}attention" in node.name().lower():
                return name
        node = node.next_functions[0][0] if node.next_functions else None
    return "math"


def backend_in_use(device: torch.device, dtype: torch.dtype) -> str:
    """Run a small attention forward and backward, and name the backend that torch took for it."""
    query = torch.ones(1, 2, 128, HEAD_WIDTH, device=device, dtype=dtype, requires_grad=True)
    with torch.enable_grad():
        output = F.scaled_dot_product_attention(query, query, query)
    torch.autograd.grad(output, query, torch.ones_like(output))
    return _backend_behind(output)


def is_available(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this backend really runs when it is asked for. MPS, for one, ignores the request."""
    try:
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(BACKENDS[name]):  # torch warns for each backend.
            return backend_in_use(device, dtype) == name
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False


def _keep_compiled_code_apart(name: str) -> None:
    """Compiled code has its backend built in, but the key of torch's cache on disk leaves the backend out."""
    config = torch.compiler.config
    _settings.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
    config.cache_key_tag += f"attention-{name}"


def use_backend(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """From now on, use this backend for all attention that it can do. With `auto`, torch chooses."""
    _settings.close()
    if name == "auto":
        return
    # This must come first also because CUDA's first attention may overwrite the order of the backends.
    if not is_available(name, device, dtype):
        available = [other for other in BACKENDS if is_available(other, device, dtype)]
        raise TrainingError(
            f"--attention_backend {name} is not available on {device.type} in {dtype_name(dtype)}; "
            f"use one of: {', '.join(['auto', *available])}"
        )
    # A CPU ignores the order, so math, which needs no other, is left alone.
    others = [] if name == "math" else [BACKENDS[other] for other in BACKENDS if other != name]
    _settings.enter_context(sdpa_kernel([BACKENDS[name], *others], set_priority=True))
    _keep_compiled_code_apart(name)
