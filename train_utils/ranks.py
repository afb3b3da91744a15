"""How the processes of one run agree. With one process, every function here is trivial."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

from .errors import TrainingError

T = TypeVar("T")

# torchrun, `accelerate launch` and DeepSpeed's launcher set all of them, and MASTER_ADDR.
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")

_is_alone = False


def has_launcher() -> bool:
    """Whether a launcher started this process as one of a group, be it a group of one.

    One variable proves nothing: many shell scripts export RANK for a LoRA's rank.
    """
    if dist.is_available() and dist.is_initialized():
        return True
    numbers = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
    if "MASTER_ADDR" not in os.environ or not all(number.isdecimal() for number in numbers):
        return False
    rank, _, world_size = map(int, numbers)
    return rank < world_size


def from_launcher(variable: str, default: int) -> int:
    """One of `LAUNCHER_VARIABLES`, or `default` if no launcher has set it."""
    return int(os.environ.get(variable, default)) if has_launcher() else default


@contextmanager
def without_stray_variables() -> Iterator[None]:
    """Hide launcher variables that no launcher has set: an `Accelerator` that saw them would wait for other ranks."""
    strays = {}
    if not has_launcher():
        strays = {name: os.environ.pop(name) for name in LAUNCHER_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        for name, value in strays.items():
            os.environ.setdefault(name, value)  # Under mpirun, accelerate has set the true one.


def _connected() -> bool:
    return dist.is_available() and dist.is_initialized() and not _is_alone


@contextmanager
def alone() -> Iterator[None]:
    """Inside it, this process acts as the only one. For when the others cannot be reached."""
    global _is_alone
    _is_alone = True
    try:
        yield
    finally:
        _is_alone = False


def index() -> int:
    if _is_alone:
        return 0
    return dist.get_rank() if _connected() else from_launcher("RANK", 0)


def count() -> int:
    return dist.get_world_size() if _connected() else 1


def is_main() -> bool:
    return index() == 0


def engine_name() -> str:
    """What the launcher's config asks for: ddp (also for one process), fsdp or deepspeed."""
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        return "fsdp"
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        return "deepspeed"
    return "ddp"


def weight_shards() -> int:
    return 1 if engine_name() == "ddp" else count()


@cache
def _host_group() -> Any:
    # Over gloo, so that agreeing never waits for a GPU, and a slow disk on one rank is not a timeout.
    atexit.register(_close_host_group)
    return dist.new_group(backend="gloo", timeout=timedelta(hours=6))


def _close_host_group() -> None:
    """End the group's threads. One that is still freeing a message when Python shuts down would abort the process."""
    if _connected() and _host_group.cache_info().currsize:
        dist.destroy_process_group(_host_group())
    _host_group.cache_clear()


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order. Every rank must call it."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, group=_host_group())
    return values


def from_main(find: Callable[[], T]) -> T:
    """What `find` returns in the first process, which alone calls it. Every rank must call this."""
    found = []
    with together(Exception):
        if is_main():
            found.append(find())
    return gather(found)[0][0]


def my_share(items: Sequence[T]) -> Sequence[T]:
    return items[index() :: count()] if _connected() else items


def gather_shares(results: Sequence[T]) -> list[T]:
    """The results for every rank's `my_share`, in the order of the original items."""
    shares = gather(results)
    total = sum(len(share) for share in shares)
    ordered = []
    for item in range(total):
        position, rank = divmod(item, len(shares))
        ordered.append(shares[rank][position])
    return ordered


@contextmanager
def together(also: type[Exception] = OSError) -> Iterator[None]:
    """All ranks leave the block together; a bad file or full disk on one stops them all. No collectives inside."""
    if count() == 1:
        yield
        return
    failure = None
    try:
        yield
    except (TrainingError, also) as error:
        failure = error
    for message in gather(None if failure is None else str(failure)):
        if message is not None:
            raise TrainingError(message, on_every_rank=True) from failure
