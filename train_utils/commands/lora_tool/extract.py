"""`lora_tool extract`."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ...adapters.layer import AdapterLayer, Place, lora_layer
from ...adapters.low_rank import Limit, truncated_matrix
from ...adapters.stored import ADAPTED_COMPONENTS
from ...console import counted, progress, say
from ...errors import TrainingError
from ...models.pretrained import COMPONENTS, BaseModel
from .account import Account, limit_of, size_of_model, squared_norm
from .base import Base, open_model, place_of
from .output import write_adapter


def _differ_only_by_rounding(first: Tensor, second: Tensor) -> bool:
    """Whether one is the other as it would be saved in some precision. Models are often shared in fp16."""
    if torch.equal(first, second):
        return True
    for dtype in (torch.float16, torch.bfloat16):
        if torch.equal(first.to(dtype).float(), second) or torch.equal(second.to(dtype).float(), first):
            return True
    return False


def _why_no_lora(key: str, model: nn.Module) -> str | None:
    """The kind of tensor that this is, if a LoRA cannot hold its change."""
    module_name, _, parameter = key.rpartition(".")
    module = model.get_submodule(module_name)
    if isinstance(module, nn.Embedding):
        return "embeddings"
    if not isinstance(module, nn.Linear | nn.Conv2d):
        return "norms"
    return "biases" if parameter == "bias" else None


class Extraction:
    """Compares two models a tensor at a time."""

    def __init__(self, base: BaseModel, tuned: BaseModel, limit: Limit) -> None:
        self.base = base
        self.tuned = tuned
        self.limit = limit
        self.account = Account()
        self.not_held: dict[str, list[str]] = defaultdict(list)  # The keys, by their kind.
        self.energy_not_held = 0.0

    def _differences(self, component: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the difference of each tensor that has changed and can be compared."""
        before = self.base.weights(component)
        after = self.tuned.weights(component)
        for key in sorted(set(before) ^ set(after)):
            self.not_held["tensors that only one of the models has"].append(f"{component}.{key}")
        shared = [key for key in before if key in after]
        for key in progress(shared, f"Comparing {component}", unit="tensor", delay=2):
            old = before[key].float()
            new = after[key].float()
            if old.shape != new.shape:
                self.not_held["tensors of another shape"].append(f"{component}.{key}")
            elif not _differ_only_by_rounding(old, new):
                yield key, new - old

    def layers(self) -> Iterator[tuple[Place, AdapterLayer]]:
        count = 0
        for component in COMPONENTS:
            for key, difference in self._differences(component):
                energy = squared_norm(difference)
                if not math.isfinite(energy):
                    self.not_held["tensors with NaN or infinity"].append(f"{component}.{key}")
                elif component not in ADAPTED_COMPONENTS:
                    self.not_held["the VAE"].append(f"{component}.{key}")
                elif kind := _why_no_lora(key, self.base.layout(component)):
                    self.not_held[kind].append(f"{component}.{key}")
                    self.energy_not_held += energy
                else:
                    place = place_of(component, key)
                    factors = self.account.truncated(place, truncated_matrix(difference.flatten(1), self.limit))
                    yield place, lora_layer(factors, difference.shape, alpha=self.limit.rank or 1)
                    count += 1
        if not count:
            self.say_what_is_not_held()
            raise TrainingError(f"{self.tuned.name} differs from {self.base.name} in no weight that a LoRA can hold")

    def say_what_is_not_held(self) -> None:
        if self.not_held:
            say("These differ too, and a LoRA cannot hold them:")
        for kind, keys in self.not_held.items():
            say(f"  {kind}: {counted(len(keys), 'tensor')}, such as {keys[0]}")


def extract(args: argparse.Namespace) -> None:
    """Make the LoRA that takes the base model nearest to a fine-tune or merge of it, text encoders included."""
    limit = limit_of(args)
    base = Base(args, args.tuned)
    base.is_known = True  # Its weights are read, so even the default gives the layers.
    # A single file has no configs, and is shaped as its base is.
    tuned = open_model({"pretrained_model_name_or_path": args.tuned, "model_config": str(base.model.folder)}, "TUNED")
    say(f"Extracting what {tuned.name} adds to {base.model.name}.")

    extraction = Extraction(base.model, tuned, limit)
    header = {"ss_sd_model_name": base.model.name, **tuned.objective.header()}
    write_adapter(args, base, extraction.layers(), header, torch.float16)

    extraction.say_what_is_not_held()
    account = extraction.account
    if not_held := extraction.energy_not_held:
        account.energy += not_held
        account.lost += not_held
        say(f"Norms, biases and embeddings are {not_held / account.energy:.2%} of the update, and count as lost.")
    account.report(args.output, size_of_model(tuned))
