"""A `state_dict` of any shape as JSON and named tensors, so that nothing is pickled."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import TrainingError

SEQUENCES = {"tuple": tuple, "set": set}


def is_by_columns(value: Any) -> bool:
    """Whether this is a column-major matrix, as LAPACK makes. Products round by the layout, which files do not keep."""
    return type(value) is Tensor and value.ndim == 2 and not value.is_contiguous() and value.T.is_contiguous()


def pack(value: Any, name: str, tensors: MutableMapping[str, Any]) -> Any:
    """Return `value` as JSON, and add its tensors to `tensors` under keys that begin with `name`."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[name] = value
        if is_by_columns(value):
            return {"tensor": name, "by_columns": True}
        return {"tensor": name}
    if isinstance(value, np.ndarray):
        tensors[name] = torch.tensor(value)
        return {"array": name}
    if isinstance(value, Mapping):
        pairs = [pack(list(pair), f"{name}/{index}", tensors) for index, pair in enumerate(value.items())]
        tag = "counter" if isinstance(value, Counter) else "dict"
        return {tag: pairs}
    if isinstance(value, list | tuple | set | deque):
        items = [pack(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": items, "maxlen": value.maxlen}
        for tag, kind in SEQUENCES.items():
            if isinstance(value, kind):
                return {tag: items}
        return items
    raise TrainingError(
        f"a checkpoint cannot hold the {type(value).__name__} in {'/'.join(name.split('/')[:2])}; state must be made "
        "of tensors, arrays, numbers, text, and lists and dicts of those"
    )


def unpack(packed: Any, tensor: Callable[[str], Tensor]) -> Any:
    """Undo `pack`. `tensor` reads a tensor by its key."""
    if isinstance(packed, list):
        return [unpack(item, tensor) for item in packed]
    if not isinstance(packed, dict):
        return packed
    tag, content = next(iter(packed.items()))
    if packed.get("by_columns"):
        return tensor(content).T.contiguous().T
    if tag == "tensor":
        return tensor(content)
    if tag == "array":
        return tensor(content).numpy()
    items = unpack(content, tensor)
    if tag == "dict":
        return dict(items)
    if tag == "counter":
        return Counter(dict(items))
    if tag == "deque":
        return deque(items, packed["maxlen"])
    return SEQUENCES[tag](items)
