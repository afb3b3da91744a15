"""How often training draws each timestep."""

import torch
from torch import Tensor

from ..options.groups import LossOptions


def distribution_of(opts: LossOptions, shift: float | None) -> str:
    return opts.timestep_distribution or ("uniform" if shift is None else "logit_normal")


def timestep_density(length: int, shift: float | None, opts: LossOptions) -> Tensor | None:
    """The chance of each timestep, or None if all are equally likely. `shift` is a flow model's.

    A time u between 0 and 1 is drawn uniformly or as sigmoid(normal), and is then shifted towards more noise, to
    shift * u / (1 + (shift - 1) * u), as in Stable Diffusion 3 (arXiv:2403.03206).
    """
    distribution = distribution_of(opts, shift)
    if distribution == "uniform" and shift in (None, 1):
        return None

    edges = torch.linspace(0, 1, length + 1, dtype=torch.float64)  # Timestep t stands for the times between two.
    if shift:
        edges = (edges / (shift - (shift - 1) * edges)).clamp(max=1)  # As they were before the shift.
    if distribution == "uniform":
        return edges.diff()
    return torch.special.ndtr((edges.logit() - opts.logit_mean) / opts.logit_std).diff()
