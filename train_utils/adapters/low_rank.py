"""The arithmetic of updates that are held as a product of two thin matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NEGLIGIBLE = 1e-13  # Of the update's squared norm: about what fp32's rounding leaves in a direction.


class Factors(NamedTuple):
    """The matrix `up @ down`."""

    up: Tensor  # Outputs by rank.
    down: Tensor  # Rank by inputs.

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def full_rank(self) -> int:
        return min(len(self.up), self.down.shape[1])

    def times(self, number: float) -> "Factors":
        return Factors(number * self.up, self.down)

    @classmethod
    def of_matrix(cls, matrix: Tensor) -> "Factors":
        """Any matrix, exactly, with the identity on its shorter side."""
        outputs, inputs = matrix.shape
        if outputs <= inputs:
            return cls(torch.eye(outputs), matrix)
        return cls(matrix, torch.eye(inputs))


def added(terms: Sequence[Factors]) -> Factors:
    """The exact sum. Its rank is the sum of the ranks, or the full rank if that is less."""
    up = torch.cat([term.up for term in terms], dim=1)
    down = torch.cat([term.down for term in terms])
    total = Factors(up, down)
    return total if total.rank <= total.full_rank else Factors.of_matrix(up @ down)


class Limit(NamedTuple):
    """How far to truncate: to `rank`, or to the least rank that keeps the share `keep`, whichever is lower."""

    rank: int | None = None
    keep: float | None = None  # Of the update's squared norm.

    @property
    def is_set(self) -> bool:
        return self.rank is not None or self.keep is not None

    def rank_for(self, energies: Tensor) -> int:
        """`energies` are the squared singular values, the largest first."""
        total = energies.sum()
        rank = int((energies > NEGLIGIBLE * total).sum())
        if self.keep is not None:
            too_few = int((energies.cumsum(0) < self.keep * total).sum())
            rank = min(rank, too_few + 1)
        if self.rank is not None:
            rank = min(rank, self.rank)
        return max(rank, 1)


class Truncation(NamedTuple):
    factors: Factors
    energy: float  # The squared norm of the whole update.
    lost: float  # The squared norm of what `factors` lack of it.


def truncated_matrix(matrix: Tensor, limit: Limit) -> Truncation:
    """The truncated SVD: no product of the same rank is nearer to `matrix`."""
    outputs, inputs = matrix.shape
    if outputs > inputs:
        (up, down), energy, lost = truncated_matrix(matrix.T, limit)
        return Truncation(Factors(down.T, up.T), energy, lost)

    # The singular vectors on the short side are the eigenvectors of M M', which is small and quick to decompose.
    # Squaring halves the digits, so it is done in fp64.
    precise = matrix.double()
    energies, vectors = torch.linalg.eigh(precise @ precise.T)
    energies = energies.flip(0).clamp(min=0)
    rank = limit.rank_for(energies)
    directions = vectors.flip(1)[:, :rank]

    # Each factor takes the root of the singular values, so that neither leaves fp16's range.
    roots = energies[:rank].pow(0.25).clamp(min=torch.finfo(torch.float32).tiny)
    up = directions * roots
    down = directions.T @ precise / roots[:, None]
    return Truncation(Factors(up.float(), down.float()), energies.sum().item(), energies[rank:].sum().item())


def truncated(factors: Factors, limit: Limit) -> Truncation:
    """The truncated SVD of a product, which is never multiplied out unless it is as small as its factors."""
    if factors.rank >= factors.full_rank:
        return truncated_matrix(factors.up @ factors.down, limit)
    # With up = Q R and Q orthonormal, the thin R @ down has the product's singular values.
    basis, triangle = torch.linalg.qr(factors.up)
    (up, down), energy, lost = truncated_matrix(triangle @ factors.down, limit)
    return Truncation(Factors(basis @ up, down), energy, lost)
