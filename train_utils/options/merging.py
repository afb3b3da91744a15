"""Laying one source of options over another: a config over the one before it, and flags over them all."""

from collections.abc import Callable, Mapping
from typing import Any

from .optimizer_classes import finds_one_rate
from .specs import Spec

Values = Mapping[str, Any]


def merge(
    lower: Values, upper: Values, specs: Mapping[str, Spec], tell: Callable[[str], object] = lambda _: None
) -> dict[str, Any]:
    """`upper`, and what it leaves valid of `lower`. `tell` gets a sentence for each result that may surprise."""
    outdated = _said_another_way(upper, specs) | _switched_off(upper, specs)
    if _is_rate_for_another_optimizer(lower, upper):
        outdated.add("learning_rate")
        tell(f"The rate of {lower['learning_rate']:g} was meant for another optimizer, so it is left out.")
    if note := _change_of_scale(lower, upper):
        tell(note)
    return {name: value for name, value in lower.items() if name not in outdated} | dict(upper)


def _said_another_way(upper: Values, specs: Mapping[str, Spec]) -> set[str]:
    """Such as --num_train_epochs, once --max_train_steps is given, and the reverse."""
    names = set()
    for name, spec in specs.items():
        if other := spec.rules.instead_of:
            if upper.get(name):
                names.add(other)
            if upper.get(other):
                names.add(name)
    return names


def _switched_off(upper: Values, specs: Mapping[str, Spec]) -> set[str]:
    """Such as the text encoders' rate, after `--train_text_encoder false`."""
    return {name for name, spec in specs.items() if upper.get(spec.rules.needs or "") is False}


def _is_rate_for_another_optimizer(lower: Values, upper: Values) -> bool:
    """Prodigy's rate is near 1 and Adam's near 1e-4, and neither learns at the other's."""
    optimizer = "adamw8bit" if upper.get("use_8bit_adam") else upper.get("optimizer")
    if not optimizer or "learning_rate" in upper or "learning_rate" not in lower:
        return False
    return finds_one_rate(optimizer) != finds_one_rate(lower.get("optimizer", "adamw"))


def _change_of_scale(lower: Values, upper: Values) -> str | None:
    """An adapter's update is scaled by alpha / rank, so another rank alone changes how fast it learns."""
    alpha, old_rank, rank = lower.get("lora_alpha"), lower.get("rank"), upper.get("rank")
    if not (alpha and rank) or rank == old_rank or "lora_alpha" in upper:
        return None
    note = f"Rank {rank} with the config's lora_alpha of {alpha:g} scales the adapter by {alpha / rank:g}."
    if not old_rank:
        return note
    old_scale = alpha / old_rank
    return f"{note} For the config's own scale of {old_scale:g}, pass --lora_alpha {old_scale * rank:g}."
