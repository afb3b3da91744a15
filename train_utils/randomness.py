"""Every random draw follows from the seed and a place, such as (seed, position in the stream, "noise").

No generator carries state from one draw to the next, so resuming is exact and neither the device nor the number of
processes changes what is drawn. Dropout is the exception: it uses the device's generator, seeded for each batch, so it
resumes exactly but differs between devices and batch sizes.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

import numpy as np
import torch

from .files import hash_values


def seed_at(*place: int | str) -> int:
    return int(hash_values(*place)[:15], 16)


def random_at(*place: int | str) -> Random:
    return Random(seed_at(*place))


def generator_at(*place: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(seed_at(*place))


@contextmanager
def device_generator_restored(device: torch.device) -> Iterator[None]:
    """Put a GPU's generator back after the context."""
    with torch.random.fork_rng(devices=[device], device_type=device.type, enabled=device.type != "cpu"):
        yield


@contextmanager
def seeded_at(*place: int | str) -> Iterator[None]:
    """Seed the host's global generators (Python's, NumPy's and torch's) inside the context, and put them back after."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    seed = seed_at(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
