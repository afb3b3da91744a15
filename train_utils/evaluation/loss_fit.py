"""The training loss without the luck of the timesteps, which changes it far more than progress or an odd image does.

The model is log(loss) = f(the timestep's quantile) + g(step) + the rest, where f and g are piecewise linear. They are
fitted together, so that f takes none of the progress, even if the early steps happened to draw the easy timesteps.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..run.sample_losses import SampleLosses

Floats = NDArray[np.float64]

FEWEST_SAMPLES = 50
MOST_SAMPLES = 20_000  # For the fit, which is repeated whenever the report is.
MOST_KNOTS = 16


@dataclass(frozen=True)
class Fit:
    of_timestep: Floats  # For each sample, exp(f).
    of_progress: Floats  # And exp(g).


@dataclass(frozen=True)
class ImageLoss:
    name: str
    loss: float
    count: int


def _hats(values: Floats, knots: Floats) -> Floats:
    """The basis of the piecewise linear functions, with a column for each knot."""
    return np.stack([np.interp(values, knots, heights) for heights in np.eye(len(knots))], axis=1)


def _least_squares(basis: Floats, target: Floats) -> tuple[Floats, float]:
    """Return the coefficients, and the sum of the squared residuals."""
    coefficients = np.linalg.lstsq(basis, target)[0].astype(np.float64)
    return coefficients, float(np.square(target - basis @ coefficients).sum())


def fit(steps: Floats, quantiles: Floats, losses: Floats) -> Fit | None:
    """Fit the model, or return None unless the losses clearly follow the quantiles.

    They do not if a script draws its timesteps in another way. A loss that can be negative has no factors.
    """
    usable = np.flatnonzero(losses > 0)  # A mask or a weight may make a loss 0.
    if len(usable) < FEWEST_SAMPLES or np.isnan(quantiles).any() or (losses < 0).any():
        return None
    chosen = usable[:: math.ceil(len(usable) / MOST_SAMPLES)]
    count = len(chosen)
    log_losses = np.log(losses[chosen])

    # The knots are closer where the loss changes fastest: at both ends of the timesteps, and early in the run.
    evenly = np.linspace(0, 1, min(MOST_KNOTS, round(math.sqrt(count) / 2)))
    quantile_knots = np.unique(np.quantile(quantiles[chosen], (1 - np.cos(np.pi * evenly)) / 2))
    step_knots = np.unique(np.quantile(steps[chosen], evenly**2))
    by_quantile = _hats(quantiles[chosen], quantile_knots)
    by_step = _hats(steps[chosen], step_knots)

    coefficients, error = _least_squares(np.hstack([by_quantile, by_step]), log_losses)
    _, error_without_timesteps = _least_squares(by_step, log_losses)
    # Twice the penalty of the Bayesian information criterion, which chance all but never passes.
    penalty = 2 * (len(quantile_knots) - 1) * math.log(count)
    rounding = 1e-12 * count
    if error_without_timesteps <= (error + rounding) * math.exp(penalty / count):
        return None
    f, g = np.split(coefficients, [len(quantile_knots)])
    return Fit(np.exp(np.interp(quantiles, quantile_knots, f)), np.exp(np.interp(steps, step_knots, g)))


class Losses:
    """A run's losses by step and by image. They are the raw ones unless `is_adjusted`."""

    def __init__(self, samples: SampleLosses) -> None:
        self.names = list(samples.numbers)
        self.steps = np.array(samples.steps)
        self.images = np.array(samples.images)
        self.raw = np.array(samples.losses)
        self.fit = fit(self.steps.astype(np.float64), np.array(samples.quantiles), self.raw)
        self.is_adjusted = self.fit is not None

    def by_step(self) -> list[tuple[int, float]]:
        """Each step's mean loss with the timesteps' factor divided out, scaled to the raw loss's mean."""
        losses = self.raw
        if self.fit:
            losses = self.raw / self.fit.of_timestep
            losses *= self.raw.mean() / losses.mean()
        steps, positions = np.unique(self.steps, return_inverse=True)
        means = np.bincount(positions, losses) / np.bincount(positions)
        return list(zip(steps.tolist(), means.tolist(), strict=True))

    def by_image(self) -> list[ImageLoss]:
        """Each image's mean loss, highest first. If adjusted, it is a multiple of what is usual at its draws and steps.

        Progress is divided out too, or in a large dataset the images that came first would seem the hardest.
        """
        counts = np.bincount(self.images)
        totals = np.bincount(self.images, self.raw)
        means = totals / counts
        if self.fit:
            usual = self.fit.of_timestep * self.fit.of_progress
            usual *= self.raw.sum() / usual.sum()
            # A ratio of sums, so that each timestep counts as it does in training. A mean of ratios would give as much
            # weight to the highest noise, where the losses are tiny and little of the image is left.
            means = totals / np.bincount(self.images, usual)
        return [ImageLoss(self.names[image], float(means[image]), int(counts[image])) for image in np.argsort(-means)]
