"""A script's own state: objects with a `state_dict`, and tensors, dicts and lists that it changes in place."""

from collections import deque
from collections.abc import Mapping, MutableMapping
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..console import warn
from ..errors import TrainingError
from ..formats.checkpoint import Checkpoint
from ..formats.nested_state import pack, unpack


def _state_of(name: str, owner: Any) -> Any:
    if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
        return owner.state_dict()
    if isinstance(owner, Tensor | dict | list | deque):
        return owner
    advice = "put it in a dict" if isinstance(owner, int | float | str) else "give it state_dict and load_state_dict"
    raise TrainingError(f"Checkpoints' state {name!r} is a {type(owner).__name__}, which cannot be restored; {advice}")


def pack_state(owners: Mapping[str, Any], tensors: MutableMapping[str, Any], *, is_strict: bool) -> dict[str, Any]:
    """Return the script's state as JSON, and add its tensors to `tensors`.

    Unless `is_strict`, state that cannot be saved is left out with a warning, so that it does not cost the weights.
    """
    packed: dict[str, Any] = {}
    script_tensors: dict[str, Tensor] = {}
    for name, owner in owners.items():
        try:
            owner_tensors: dict[str, Tensor] = {}
            packed[name] = pack(_state_of(name, owner), f"script/{name}", owner_tensors)
            script_tensors |= owner_tensors
        except TrainingError as error:
            if is_strict:
                raise
            warn(f"{error}. The checkpoint is saved without {name!r}")
    tensors.update(script_tensors)
    return {"values": packed, "on_device": [key for key, tensor in script_tensors.items() if not tensor.is_cpu]}


def _filled(owner: Any, saved: Any, seen: set[int]) -> Any:
    """Put the saved content into `owner` in place, and return `owner`, or `saved` where that cannot be done.

    In place, so that the script's other names for it, or for what it holds, stay true.
    """
    if isinstance(owner, Tensor | np.ndarray | dict | list | deque):
        if id(owner) in seen:  # As in `[torch.zeros(())] * 3`, whose entries the script replaces one by one.
            return saved
        seen.add(id(owner))
    if isinstance(owner, Tensor) and isinstance(saved, Tensor):
        owner.data = saved.to(owner.device)
    elif isinstance(owner, np.ndarray) and isinstance(saved, np.ndarray) and owner.shape == saved.shape:
        owner[...] = saved
    elif isinstance(owner, dict) and isinstance(saved, dict):
        items = {key: _filled(owner.get(key), value, seen) for key, value in saved.items()}
        owner.clear()
        owner.update(items)
    elif isinstance(owner, list | deque) and isinstance(saved, list | deque):
        current_items = chain(owner, repeat(None))  # The saved sequence may be the longer one.
        values = [_filled(current, value, seen) for current, value in zip(current_items, saved, strict=False)]
        owner.clear()
        owner.extend(values)
    else:
        return saved
    return owner


@torch.no_grad()
def restore_state(owners: Mapping[str, Any], checkpoint: Checkpoint, device: torch.device) -> None:
    saved = checkpoint.state["script"]["values"]
    on_device = set(checkpoint.state["script"]["on_device"])

    def read_tensor(key: str) -> Tensor:
        return checkpoint.tensor(key).to(device if key in on_device else "cpu")

    for name in sorted(owners.keys() ^ saved.keys()):
        lacking = "The checkpoint" if name in owners else "The script"
        warn(f"the state {name!r} is not restored. {lacking} does not have it")
    for name in owners.keys() & saved.keys():
        owner = owners[name]
        state = unpack(saved[name], read_tensor)
        if hasattr(owner, "load_state_dict"):
            owner.load_state_dict(state)
        else:
            _filled(owner, state, set())
