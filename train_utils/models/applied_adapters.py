"""Applying an adapter's layers to a loaded model for a while, to sample with it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..adapters.layer import BIAS_DIFF, AdapterLayer
from ..private.peft_private import BaseTunerLayer
from .adapter_weights import adapter_layers, load_layers, module_named, refuse_fp8, what_peft_lacks

Formula = Callable[[Tensor, float], Tensor]  # From a parameter and a strength to the adapted parameter.


def with_layers(
    model: nn.Module, layers: Mapping[str, AdapterLayer], strength: float = 1.0
) -> AbstractContextManager[None]:
    """Apply `layers` to `model` inside the context. Its own weights are never changed.

    peft is used where it can be, so that the images are those of the run's validation.
    """
    apply = _as_computed_weights if what_peft_lacks(model, layers) else _as_peft_adapter
    return apply(model, layers, strength)


def _towards_base(strength: float, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return layer.get_base_layer()(inputs[0]).to(output.dtype).lerp(output, strength)


@contextmanager
def _as_peft_adapter(model: nn.Module, layers: Mapping[str, AdapterLayer], strength: float) -> Iterator[None]:
    try:
        load_layers(model, layers)
        if strength != 1:
            for name, module in adapter_layers(model).items():
                if layers[name].is_dora:  # A DoRA's update is not proportional to its scale.
                    module.register_forward_hook(partial(_towards_base, strength))
                else:
                    module.scaling["default"] *= strength
        yield
    finally:
        for name, module in list(model.named_modules()):
            if isinstance(module, BaseTunerLayer):
                model.set_submodule(name, module.get_base_layer())
        vars(model).pop("peft_config", None)


class _Computed(nn.Module):
    """A parameter that is worked out from the original whenever it is used, so that the model is not held twice."""

    def __init__(self, compute: Formula, strength: float) -> None:
        super().__init__()
        self.compute = compute
        self.strength = strength

    def forward(self, original: Tensor) -> Tensor:
        return self.compute(original, self.strength).to(original.dtype)


@contextmanager
def _as_computed_weights(model: nn.Module, layers: Mapping[str, AdapterLayer], strength: float) -> Iterator[None]:
    refuse_fp8(model)
    with ExitStack() as undo:
        for name, stored in layers.items():
            module = module_named(model, name)
            layer = stored.to(module.weight.device)
            formulas: dict[str, Formula] = {"weight": layer.adapted}
            if BIAS_DIFF in layer.tensors:
                formulas["bias"] = layer.adapted_bias
            for parameter, formula in formulas.items():
                parametrize.register_parametrization(module, parameter, _Computed(formula, strength))
                undo.callback(parametrize.remove_parametrizations, module, parameter, leave_parametrized=False)
        yield
