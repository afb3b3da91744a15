"""A script's own state: objects with a `state_dict`, and tensors, dicts and lists that it changes in place."""

from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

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
    raise TrainingError(
        f"Checkpoints' state {name!r} is a {type(owner).__name__}, which cannot be restored in place; put it in a "
        "dict, or give it state_dict and load_state_dict"
    )


def pack_state(owners: Mapping[str, Any], tensors: MutableMapping[str, Any]) -> dict[str, Any]:
    state = {name: _state_of(name, owner) for name, owner in owners.items()}
    own: dict[str, Tensor] = {}
    packed = {name: pack(value, f"script/{name}", own) for name, value in state.items()}
    tensors.update(own)
    return {"values": packed, "on_device": [key for key, tensor in own.items() if not tensor.is_cpu]}


@torch.no_grad()
def restore_state(owners: Mapping[str, Any], checkpoint: Checkpoint, device: torch.device) -> None:
    saved, on_device = checkpoint.state["script"]["values"], set(checkpoint.state["script"]["on_device"])
    for name in sorted(owners.keys() ^ saved.keys()):
        lacking = "The checkpoint" if name in owners else "The script"
        warn(f"the state {name!r} is not restored. {lacking} does not have it")
    for name in owners.keys() & saved.keys():
        owner = owners[name]
        state = unpack(saved[name], lambda key: checkpoint.tensor(key).to(device if key in on_device else "cpu"))
        if hasattr(owner, "load_state_dict"):
            owner.load_state_dict(state)
        elif isinstance(owner, Tensor):
            owner.data = state.to(owner.device)
        else:
            owner.clear()
            owner.update(state) if isinstance(owner, dict) else owner.extend(state)
