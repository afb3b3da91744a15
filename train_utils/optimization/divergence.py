"""What to do about a step whose loss or gradient is not finite."""

import math
from collections.abc import Sequence

from ..console import warn
from ..errors import Diverged, NotFinite

MAX_BAD_STEPS = 5  # In a row. Overflows while the loss scale is still coming down do not count.


def report_bad_step(
    step: int, in_a_row: int, losses: Sequence[tuple[str, float]], *, is_last: bool, was_applied: bool, has_learnt: bool
) -> None:
    """Warn, or stop the run if it cannot be trusted to recover."""
    at_fault = [name for name, loss in losses if not math.isfinite(loss)]
    names = dict.fromkeys(at_fault or [name for name, _ in losses])
    quantity = "loss" if at_fault else "gradient"
    problem = f"step {step}: the {quantity} is not finite for {', '.join(names)}"

    # At the end no later step can show that the run has recovered, so only a lone bad step after others passes.
    ends_badly = is_last and (in_a_row > 1 or step == 1)
    must_stop = was_applied or in_a_row >= MAX_BAD_STEPS or ends_badly
    if not must_stop:
        warn(f"{problem}; the weights were left as they were")
        return

    last_good_step = step - in_a_row if has_learnt else 0  # In fp16, the steps before may all have overflowed.
    if last_good_step == 0:
        cause = "No step has worked: check the base model and the loss, or use another --mixed_precision."
    else:
        cause = (
            "Check the loss and those images. If the loss had been rising, training has diverged: "
            "lower --learning_rate, and start again or resume from before the rise."
        )
    if was_applied:
        kind: type[NotFinite] = Diverged
        outcome = "--fused_backward had already changed the weights, so nothing more is saved"
    elif last_good_step == 0:
        kind = Diverged
        outcome = f"that makes {in_a_row} in a row, so training stops"
    else:
        kind = NotFinite
        outcome = f"that makes {in_a_row} in a row, so training stops with the weights of step {last_good_step}"
    raise kind(f"{problem}; {outcome}. {cause}", on_every_rank=True)
