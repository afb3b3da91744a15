"""Each attention backend at a model's own shapes: first whether it is right, then how fast it is."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ...precision import devices
from ...precision.attention import attend
from ...precision.attention_backends import BACKENDS, backend_in_use, is_available
from .finding import judged, relative_error
from .timing import Timing, seconds_for

REPEATS = 5
CALLS = 3  # In each repeat.


class Shape(NamedTuple):
    heads: int
    queries: int
    keys: int
    width: int


@dataclass(frozen=True)
class BackendResult:
    """The times are those of all attention in one pass through the UNet."""

    name: str
    status: str  # "ok", "WRONG", or why there is no result.
    is_automatic: bool = False  # torch takes it when it is left to choose.
    error: float | None = None
    forward: Timing | None = None
    backward: Timing | None = None
    both: Timing | None = None


class ShapeCounter(TorchFunctionMode):
    """Counts the attention calls inside it, by shape."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Shape] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            inputs = dict(zip(("query", "key"), args, strict=False)) | kwargs
            _, heads, queries, width = inputs["query"].shape
            self.counts[Shape(heads, queries, inputs["key"].shape[2], width)] += 1
        return func(*args, **kwargs)


def _inputs(shape: Shape, batch: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Make query, key, value and the output's gradient, laid out in memory as a block's are."""
    generator = torch.Generator().manual_seed(0)
    lengths = (shape.queries, shape.keys, shape.keys, shape.queries)
    tensors = [torch.randn(batch, length, shape.heads, shape.width, generator=generator) for length in lengths]
    return [tensor.to(device, dtype).transpose(1, 2) for tensor in tensors]


def _both_passes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the output, and the gradients of query, key and value."""
    *inputs, grad_output = tensors
    query, key, value = (tensor.detach().requires_grad_() for tensor in inputs)
    output = attend(query, key, value)
    return [output.detach(), *torch.autograd.grad(output, (query, key, value), grad_output)]


def _error(tensors: Sequence[Tensor]) -> float:
    """Compare with math attention in fp32, one head of one image at a time, so that its scores fit on any card."""
    results = _both_passes(tensors)
    batch, heads = results[0].shape[:2]
    errors: list[float] = []
    with sdpa_kernel(SDPBackend.MATH), devices.without_tf32():
        for image in range(batch):
            for head in range(heads):
                one = (slice(image, image + 1), slice(head, head + 1))
                exact = _both_passes([tensor[one].float() for tensor in tensors])
                errors += [relative_error(mine[one], right.cpu()) for mine, right in zip(results, exact, strict=True)]
    return max(errors)


def _times(tensors: Sequence[Tensor]) -> Tensor:
    """Return the seconds of one call as [repeat, forward or backward]."""
    *inputs, grad_output = tensors
    query, key, value = (tensor.detach().requires_grad_() for tensor in inputs)
    forward = partial(attend, query, key, value)
    forward_times = [seconds_for(forward, query.device, CALLS) for _ in range(REPEATS)]
    backward = partial(torch.autograd.grad, forward(), (query, key, value), grad_output, retain_graph=True)
    backward_times = [seconds_for(backward, query.device, CALLS) for _ in range(REPEATS)]
    return torch.tensor([forward_times, backward_times]).T


def measure_backend(
    name: str, shapes: Mapping[Shape, int], batch: int, device: torch.device, dtype: torch.dtype
) -> BackendResult:
    devices.configure_allocator(device)
    if not is_available(name, device, dtype):
        return BackendResult(name, "unavailable")
    is_automatic = backend_in_use(device, dtype) == name
    inputs = {shape: _inputs(shape, batch, device, dtype) for shape in shapes}
    # It is alone, so a shape that it cannot do is an error and never another backend's time.
    with warnings.catch_warnings(action="ignore"), sdpa_kernel(BACKENDS[name]):
        error = max(map(_error, inputs.values()))  # This also warms it up.
        if judged(name, error, dtype).status == "WRONG":
            return BackendResult(name, "WRONG", is_automatic, error)
        times = torch.stack([count * _times(inputs[shape]) for shape, count in shapes.items()]).sum(dim=0)
    forward, backward = (Timing.of(column) for column in times.T.tolist())
    return BackendResult(name, "ok", is_automatic, error, forward, backward, Timing.of(times.sum(dim=1).tolist()))


def fastest_backend(results: Sequence[BackendResult]) -> BackendResult | None:
    return min((result for result in results if result.both), key=lambda result: result.both or (), default=None)


def better_backend(results: Sequence[BackendResult]) -> str | None:
    """Name the fastest backend that is right, if it beats torch's own choice."""
    fastest = fastest_backend(results)
    automatic = next((result.both for result in results if result.is_automatic), None)
    if fastest and fastest.both and automatic and fastest.both.beats(automatic):
        return fastest.name
    return None
