"""How long a run is, and how long its warm-up, when the user does not say."""

import math
from dataclasses import dataclass

LONGEST_WARMUP = 500


@dataclass(frozen=True)
class UsualLength:
    """A method's length: each image is seen `passes` times, within bounds on the steps."""

    passes: int
    fewest_steps: int
    most_steps: int

    def steps(self, images: int, images_per_step: int) -> int:
        steps = math.ceil(self.passes * images / images_per_step)
        bounded = min(max(steps, self.fewest_steps), self.most_steps)
        one_pass = math.ceil(images / images_per_step)
        return max(bounded, one_pass)  # However large the dataset is, all of it is trained on.


# The recipes show each image 20 to 100 times, and few images still need some hundred updates.
FOR_AN_ADAPTER = UsualLength(passes=60, fewest_steps=500, most_steps=3_000)
FOR_A_FINE_TUNE = UsualLength(passes=20, fewest_steps=1_000, most_steps=20_000)
# A new input starts at zero, and the model begins to follow it only after thousands of steps.
FOR_A_NEW_INPUT = UsualLength(passes=20, fewest_steps=10_000, most_steps=50_000)


def usual_warmup(total_steps: int) -> int:
    """A tenth of the run at most, so that a short run spends its steps at the rate that was asked for."""
    return min(LONGEST_WARMUP, total_steps // 10)
