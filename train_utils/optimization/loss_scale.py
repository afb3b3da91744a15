"""Telling an fp16 overflow, which a lower loss scale cures, from a bad image, which it does not.

torch's scaler halves the scale after every step whose gradient is not finite. An image that gives NaN at any scale
would thus halve it once an epoch, until every gradient underflows to zero.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

MIN_LOSS_SCALE = 1.0  # Below it, scaling would shrink the gradients that it is there to enlarge.


@dataclass
class LossScaleHistory:
    """Which loss scales have worked and which images have failed at any. It is part of a checkpoint."""

    highest_working_scale: float = 0.0  # 0 until a step has worked.
    bad_images: list[str] = field(default_factory=list)  # Of steps that failed even at the lowest scale.

    def record_good_step(self, scale: float, images: Collection[str]) -> None:
        self.highest_working_scale = max(self.highest_working_scale, scale)
        self.bad_images = [image for image in self.bad_images if image not in images]  # They only shared a bad step.

    def scale_after_bad_step(self, scale: float, images: Collection[str], *, is_loss_finite: bool) -> float | None:
        """The scale to go on with, or None if the step was an overflow, for which the scaler lowers it."""
        if not is_loss_finite:  # The loss is computed before it is scaled.
            return scale
        if not set(images).isdisjoint(self.bad_images):
            return scale
        if scale > MIN_LOSS_SCALE:
            return None
        # No scale cures this gradient, so lowering it was in vain. Go back up, and do not repeat the descent.
        self.bad_images += sorted(set(images))
        return max(self.highest_working_scale, MIN_LOSS_SCALE)
