"""From the tensors that a file holds for one module to the one form of their kind, which gives the same weight."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .layer import BIAS_DIFF, DIFF, INPUT_MAGNITUDE, MAGNITUDE, AdapterLayer, kind_of

DORA_SCALE = "dora_scale"  # kohya's name for a magnitude over either axis.
STORED_MAGNITUDES = (MAGNITUDE, DORA_SCALE)


class Misfit(ValueError):
    """The tensors are no adapter for this module. The message continues "its tensors ..."."""


def _product(parts: dict[str, Tensor], name: str, core_name: str) -> dict[str, Tensor]:
    """Take the two factors of one of LyCORIS' products. A Tucker core between them is multiplied into the second."""
    up = parts.pop(f"{name}_a").flatten(1)
    down = parts.pop(f"{name}_b").flatten(1)
    if core_name in parts:
        up = up.T  # Beside a core, it is stored with the rank first.
        down = _through_core(parts.pop(core_name), down).flatten(1)
    return {f"{name}_a": up, f"{name}_b": down}


def _through_core(core: Tensor, down: Tensor) -> Tensor:
    """One convolution that does the work of the 1x1 convolution `down` followed by `core`."""
    return torch.einsum("rs...,si->ri...", core, down.flatten(1))


def _lora(parts: dict[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
    down = parts.pop("lora_A")
    up = parts.pop("lora_B")
    if "lora_mid" in parts:
        down = _through_core(parts.pop("lora_mid"), down)
    # Reshaping also bridges the trainers that take a linear layer for a 1x1 convolution.
    kernel = shape[2:]
    return {
        "lora_A": down.reshape(len(down), *shape[1:]),
        "lora_B": up.reshape(len(up), len(down), *[1] * len(kernel)),
    }


def _loha(parts: dict[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
    return _product(parts, "hada_w1", "hada_t1") | _product(parts, "hada_w2", "hada_t2")


def _lokr(parts: dict[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
    first = parts.pop("lokr_w1") if "lokr_w1" in parts else parts.pop("lokr_w1_a") @ parts.pop("lokr_w1_b")
    if "lokr_w2" not in parts:
        return {"lokr_w1": first.flatten(1), **_product(parts, "lokr_w2", "lokr_t2")}
    second = parts.pop("lokr_w2")
    return {"lokr_w1": first.flatten(1), "lokr_w2": second.reshape(len(second), -1, *shape[2:])}


def _full(parts: dict[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
    if DIFF not in parts:  # Only the bias changes.
        return {}
    diff = parts.pop(DIFF)
    return {DIFF: diff.reshape(len(diff), *shape[1:])}


FORMS = {"lora": _lora, "loha": _loha, "lokr": _lokr, "full": _full}


def _magnitude(parts: dict[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
    """Take a DoRA's magnitudes. Under kohya's name they are shaped to broadcast, which tells their axis."""
    stored_as = next((name for name in STORED_MAGNITUDES if name in parts), None)
    if stored_as is None:
        return {}
    values = parts.pop(stored_as)
    is_over_inputs = stored_as == DORA_SCALE and values.ndim > 1 and len(values) == 1
    ones = [1] * len(shape[2:])
    if is_over_inputs:
        return {INPUT_MAGNITUDE: values.reshape(1, shape[1], *ones)}
    is_convolution = bool(ones)
    as_in_peft = (1, shape[0], *ones) if is_convolution else (shape[0],)
    return {MAGNITUDE: values.reshape(as_in_peft)}


def standard_tensors(stored: Mapping[str, Tensor], shape: torch.Size) -> dict[str, Tensor]:
    """The tensors of an `AdapterLayer` for a weight of this shape. It works on tensors without values too."""
    parts = dict(stored)
    try:
        tensors = FORMS[kind_of(parts)](parts, shape)
        if tensors:
            tensors |= _magnitude(parts, shape)
        if BIAS_DIFF in parts:
            tensors[BIAS_DIFF] = parts.pop(BIAS_DIFF).reshape(shape[0])
    except KeyError as error:
        raise Misfit(f"lack {error.args[0]}") from error
    except (RuntimeError, IndexError, TypeError) as error:  # How torch refuses shapes.
        raise Misfit(_shapes_differ(stored, shape)) from error
    if parts or not tensors:
        raise Misfit(f"are no whole adapter of one kind: {', '.join(stored)}")
    return tensors


def check_fits(stored: Mapping[str, Tensor], shape: torch.Size) -> None:
    """Raise `Misfit` unless these tensors, which need no values, give an update of this shape."""
    layer = AdapterLayer(standard_tensors(stored, shape), alpha=1)
    if not layer.changes_weight:
        return
    try:
        update = layer.update()
    except (RuntimeError, ZeroDivisionError) as error:
        raise Misfit(_shapes_differ(stored, shape)) from error
    if update.shape != (shape[0], shape[1:].numel()):
        raise Misfit(_shapes_differ(stored, shape))


def _shapes_differ(stored: Mapping[str, Tensor], shape: torch.Size) -> str:
    shapes = ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in stored.items())
    return f"do not fit a weight of {list(shape)}: {shapes}"
