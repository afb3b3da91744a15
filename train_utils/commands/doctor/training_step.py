"""One LoRA step of the pocket model, traced layer by layer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn

from ...memory.budget import MemoryBudget
from ...models import UNET_TARGETS, BaseModel, add_adapter
from ...optimization.optimizers import make_optimizer
from ...options import AdapterOptions, TrainOptions
from ...precision.manager import AutocastManager
from ...speed.speedups import Speedups
from .finding import TOLERANCE, Finding, judged, relative_error

LOSS_SCALE = 1024.0  # Fixed, because the usual first scale may overflow on purpose.


@dataclass
class Trace:
    layers: dict[str, Tensor] = field(default_factory=dict)  # In the order in which they ran.
    output: Tensor = torch.zeros(())
    gradients: dict[str, Tensor] = field(default_factory=dict)
    update: Tensor = torch.zeros(())


def open_model(opts: TrainOptions, precision: AutocastManager) -> BaseModel:
    return BaseModel(opts, precision, MemoryBudget(opts, precision))


def trace_step(precision: AutocastManager, reference: Trace | None = None) -> Trace:
    """Run one step on fixed inputs and record it. Without a `reference`, this is the reference, and is not fused."""
    opts = AdapterOptions(pretrained_model_name_or_path="pocket", no_fusion=reference is None, max_memory="1024GiB")
    base = open_model(opts, precision)
    device = precision.device
    trace = Trace()
    unet = base.load_unet()
    add_adapter(unet, LoraConfig(r=4, lora_alpha=4, target_modules=list(UNET_TARGETS["attention"])))
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    trained = {name: parameter for name, parameter in unet.named_parameters() if parameter.requires_grad}
    for parameter in trained.values():
        parameter.data = (0.05 * randn(parameter.shape)).to(device)
    precision.prepare(unet)

    latents = randn(2, 4, 8, 8).to(device)
    target = randn(2, 4, 8, 8).to(device)
    # Faint, because strong random text makes attention so sharp that it magnifies honest rounding.
    text = 0.2 * randn(2, 77, 64).to(device)
    pooled = 0.2 * randn(2, 32).to(device)
    added = {"text_embeds": pooled, "time_ids": torch.tensor([[64, 64, 0, 0, 64, 64]] * 2, device=device)}
    forward = partial(unet, latents, torch.tensor([200, 700], device=device), text, added_cond_kwargs=added)

    def keep(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            trace.layers[name] = output.detach().float().cpu().clone()

    hooks = [module.register_forward_hook(partial(keep, name)) for name, module in unet.named_modules()]
    with torch.no_grad(), precision.autocast():
        forward()
    for hook in hooks:
        hook.remove()

    Speedups(unet, opts)  # From here on the device runs the fused blocks, as training does.
    with precision.autocast():
        output = forward().sample.float()
    (LOSS_SCALE * (output - target).square().mean()).backward()
    trace.output = output.detach().cpu()
    trace.gradients = {name: p.grad.cpu() / LOSS_SCALE for name, p in trained.items() if p.grad is not None}

    # On the reference's gradients: Adam's first step is their sign, which rounding would flip wherever they are near 0.
    for name, gradient in (reference or trace).gradients.items():
        trained[name].grad = gradient.to(device, copy=True)
    before = nn.utils.parameters_to_vector(trained.values()).detach().cpu()
    make_optimizer(trained.values(), opts, device).step()
    trace.update = nn.utils.parameters_to_vector(trained.values()).detach().cpu() - before
    return trace


def _flat(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def compare(mode: str, dtype: torch.dtype, trace: Trace, reference: Trace) -> Iterator[Finding]:
    """Judge a step's forward pass, gradients and update against the reference's."""

    def first_wrong(actual: dict[str, Tensor], expected: dict[str, Tensor], names: Any) -> str:
        wrong = (name for name in names if relative_error(actual[name], expected[name]) > TOLERANCE[dtype])
        return f"; the first to diverge is {next(wrong, 'in the fused blocks, so try --no_fusion')}"

    layer_errors = [relative_error(trace.layers[name], expected) for name, expected in reference.layers.items()]
    forward_error = max(*layer_errors, relative_error(trace.output, reference.output))
    yield judged(f"{mode} forward", forward_error, dtype, first_wrong(trace.layers, reference.layers, reference.layers))

    order = {name: index for index, name in enumerate(reference.layers)}
    backwards = sorted(reference.gradients, key=lambda name: -order[name.removesuffix(".weight")])
    gradient_error = relative_error(_flat(trace.gradients), _flat(reference.gradients))
    where = first_wrong(trace.gradients, reference.gradients, backwards)
    yield judged(f"{mode} gradients", gradient_error, dtype, where)

    yield judged(f"{mode} optimizer step", relative_error(trace.update, reference.update), torch.float32)
