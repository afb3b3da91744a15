"""Every random draw follows from the seed and a place, such as (seed, position in the stream, "noise").

No generator carries state from one draw to the next, so resuming is exact and neither the device nor the number of
processes changes what is drawn.
"""

from random import Random

import torch

from .files import hash_values


def seed_at(*place: int | str) -> int:
    return int(hash_values(*place)[:15], 16)


def random_at(*place: int | str) -> Random:
    return Random(seed_at(*place))


def generator_at(*place: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(seed_at(*place))
