"""How a run's time will divide: by arithmetic at its start, and by the clock after its first steps."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..checks.cpu_time import FORWARDS_IN_A_STEP
from ..console import as_duration, counted, say
from ..optimization import Updater
from ..sampling.denoising import guidance_scales
from ..sampling.prompts import Prompt

# Work is counted in passes of the UNet over one training image. These are SDXL's, as `benchmarks.job` traces them.
DECODING = 1.55
FORWARDS_WITH_WEIGHT_GRADIENTS = 3.0
FIRST_STEPS = 10  # Their median leaves out those that warm up or compile.


def passes_to_sample(prompts: Iterable[Prompt], image_guidance: Mapping[str, float], resolution: int) -> float:
    """The work for one image of each prompt."""
    total = 0.0
    for prompt in prompts:
        passes = prompt.steps * (1 + len(guidance_scales(prompt, image_guidance)))
        total += (passes + DECODING) * math.prod(prompt.size) / resolution**2
    return total


def passes_in_a_step(updater: Updater, *, is_adapter: bool) -> float:
    data = updater.data
    plan = updater.plan
    recomputed = len(plan.checkpointed) / max(1, plan.block_count)
    forwards = FORWARDS_IN_A_STEP if is_adapter else FORWARDS_WITH_WEIGHT_GRADIENTS
    return (forwards + recomputed) * data.samples_per_step * len(data.streams)


@dataclass(kw_only=True)
class Forecast:
    """The work that is left, in passes."""

    steps: int  # How many are left.
    step: float  # The work of one.
    images: int  # How many sample images are left, at most.
    sampling: float  # The work of all of those.
    held_out: float  # That of all the held-out losses.
    sampling_pace: float | None = None  # Seconds for a pass, with the scoring, if the first images have been timed.

    def _parts(self, training: float, sampling: float, held_out: float) -> dict[str, float]:
        parts = {"training": training, "sample images": sampling, "the held-out loss": held_out}
        return {name: amount for name, amount in parts.items() if amount}

    def state(self) -> None:
        parts = self._parts(self.steps * self.step, self.sampling, self.held_out)
        shares = [f"{amount / sum(parts.values()):.0%} on {name}" for name, amount in parts.items()]
        images = f" It makes up to {counted(self.images, 'image')}." if self.images else ""
        if self.steps:
            say(f"By arithmetic, the run spends {', '.join(shares)}.{images}")

    def time_first_images(self, passes: float, seconds: float) -> None:
        self.sampling -= passes
        self.sampling_pace = seconds / passes

    def _times_left(self, step_seconds: list[float]) -> dict[str, float]:
        seconds = statistics.median(step_seconds)
        pace = self.sampling_pace or seconds / self.step
        share_left = 1 - len(step_seconds) / self.steps
        parts = self._parts(self.steps * seconds, self.sampling * pace, self.held_out * pace)
        return {name: share_left * amount for name, amount in parts.items()}

    def seconds_left(self, step_seconds: list[float]) -> float | None:
        """None until the first steps have been timed."""
        has_pace = FIRST_STEPS <= len(step_seconds) < self.steps
        return sum(self._times_left(step_seconds).values()) if has_pace else None

    def correct(self, step_seconds: list[float]) -> None:
        """Say it again in minutes, once `step_seconds` has the first steps."""
        if len(step_seconds) == FIRST_STEPS and (total := self.seconds_left(step_seconds)):
            times = [f"{as_duration(amount)} for {name}" for name, amount in self._times_left(step_seconds).items()]
            pace = f"{statistics.median(step_seconds):.2f} s a step"
            say(f"At {pace}, it needs about {as_duration(total)} more: {', '.join(times)}.")
