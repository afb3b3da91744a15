"""A model of torch's CUDA caching allocator, to learn what fragmentation adds to a traced peak.

It has no expandable segments, as on Windows, and so is the worse of the two cases.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

MIB = 1 << 20
Event = tuple[int, int]  # A tensor's number and its bytes; 0 bytes frees it.
EMPTY_CACHE: Event = (-1, 0)


@dataclass(slots=True, eq=False)
class Span:
    address: int
    size: int
    pool: list[tuple[int, int, "Span"]]
    is_free: bool = False
    before: "Span | None" = None
    after: "Span | None" = None


class Allocator:
    """Best fit from cached segments. Only a wholly free segment can go back to the driver."""

    def __init__(self, limit: int) -> None:
        self.limit, self.reserved, self.next_address = limit, 0, 0
        self.small: list[tuple[int, int, Span]] = []
        self.large: list[tuple[int, int, Span]] = []

    def _offer(self, span: Span) -> None:
        span.is_free = True
        insort(span.pool, (span.size, span.address, span))

    def _withdraw(self, span: Span) -> None:
        span.is_free = False
        del span.pool[bisect_left(span.pool, (span.size, span.address))]

    def empty_cache(self) -> None:
        for _, _, span in self.small + self.large:
            if span.before is span.after is None:
                self._withdraw(span)
                self.reserved -= span.size

    def _new_segment(self, size: int, pool: list[tuple[int, int, Span]]) -> Span:
        size = 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
        if self.reserved + size > self.limit:
            self.empty_cache()
        if self.reserved + size > self.limit:
            raise MemoryError
        self.reserved, self.next_address = self.reserved + size, self.next_address + size
        return Span(self.next_address - size, size, pool)

    def allocate(self, size: int) -> Span:
        size = -(-size // 512) * 512
        pool = self.small if size <= MIB else self.large
        if (index := bisect_left(pool, (size,))) < len(pool):
            self._withdraw(span := pool[index][2])
        else:
            span = self._new_segment(size, pool)
        if span.size - size > (0 if pool is self.small else MIB):
            rest = Span(span.address + size, span.size - size, pool, before=span, after=span.after)
            if rest.after:
                rest.after.before = rest
            span.size, span.after = size, rest
            self._offer(rest)
        return span

    def free(self, span: Span) -> None:
        if span.before and span.before.is_free:
            self._withdraw(span.before)
            span = self._joined(span.before, span)
        if span.after and span.after.is_free:
            self._withdraw(span.after)
            span = self._joined(span, span.after)
        self._offer(span)

    def _joined(self, first: Span, second: Span) -> Span:
        first.size, first.after = first.size + second.size, second.after
        if first.after:
            first.after.before = first
        return first


class LiveAllocator:
    """Follows a list of events as it grows."""

    def __init__(self, events: Sequence[Event], limit: int = 1 << 60) -> None:
        self.events = events
        self.allocator = Allocator(limit)
        self.spans: dict[int, Span] = {}
        self.done = 0

    def reserved(self) -> int:
        """The bytes that the allocator holds after the events so far."""
        events = self.events[self.done :]
        self.done += len(events)
        for number, size in events:
            if size:
                self.spans[number] = self.allocator.allocate(size)
            elif (number, size) == EMPTY_CACHE:
                self.allocator.empty_cache()
            else:
                self.allocator.free(self.spans.pop(number))
        return self.allocator.reserved


def fits(events: Sequence[Event], limit: int) -> bool:
    try:
        LiveAllocator(events, limit).reserved()
    except MemoryError:
        return False
    return True


def smallest_limit(events: Sequence[Event], peak: int, step: int = 64 * MIB) -> int:
    """The first limit above `peak` within which the events can be served."""
    limit = -(-peak // step) * step
    while not fits(events, limit):
        limit += step
    return limit
