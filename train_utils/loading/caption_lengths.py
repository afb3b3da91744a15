"""How many chunks of 75 tokens a caption is encoded in, and how captions of different lengths share a batch.

ComfyUI encodes a prompt in as many chunks as it needs. Padding a short caption with empty chunks would train on another
text than that, since cross-attention has no mask. So a short caption is repeated instead: attention over several copies
of the same keys and values equals attention over one. A sample's loss then does not depend on the rest of its batch.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import combinations_with_replacement

from ..models.text import CHUNK, Tokenizers, chunks_for

MAX_CHUNKS = 12
SHARED_CHUNKS = 6  # Captions of 1, 2, 3 and 6 chunks share a batch. Those of 4 and 5 would need 20 together.
SHUFFLE_SLACK = 8  # Tokens. A comma and a bracket are one token or two, depending on the order of the tags.


class CaptionLengths:
    """Decides the number of chunks for each caption and each batch.

    With `max_token_length`, every caption is cut or padded to that. With `one_pass`, lengths never split a step.
    """

    def __init__(self, tokenizers: Tokenizers, max_token_length: int | None, *, one_pass: bool) -> None:
        self.tokenizers = tokenizers
        self.one_pass = one_pass
        self.fixed = chunks_for(max_token_length) if max_token_length else None
        self.token_limit = (self.fixed or MAX_CHUNKS) * CHUNK
        self._long: dict[str, int] = {}  # The chunks of the measured captions that need more than one.
        self._possible = {1}  # The chunks that a sample's caption may need.
        self._multiple = 1  # Divides every batch's chunks, so that `batch.prompted` keeps its shape.

    def settle(self, token_counts: Mapping[str, int], other_prompts: Iterable[str], *, captions_vary: bool) -> None:
        """Take note of the run's captions and prompts. `token_counts` has at least those that are over one chunk."""
        self._long = {text: _chunks_within_limit(count) for text, count in token_counts.items() if count > CHUNK}
        self._possible = {1, *self._long.values()}
        if captions_vary:
            longest = _chunks_within_limit(max(token_counts.values(), default=0) + SHUFFLE_SLACK)
            self._possible = set(range(1, longest + 1))
        if self.tokenizers.merges_chunks and not self.fixed:
            self.fixed = max(self._possible)  # Merged chunks cannot be repeated, so they are padded, as kohya does.
        self._multiple = math.lcm(*map(self.of_settled, other_prompts))

    def of_settled(self, caption: str) -> int:
        """The chunks of a caption that `settle` knows, without tokenizing it again."""
        return self.fixed or self._long.get(caption, 1)

    def of(self, caption: str) -> int:
        return self.fixed or _chunks_within_limit(self.tokenizers.length(caption))

    def of_batch(self, chunks: Iterable[int]) -> int:
        """The chunks that each of a batch's captions is repeated to."""
        return self.fixed or math.lcm(self._multiple, *chunks)

    @property
    def splits_batches(self) -> bool:
        return not self._can_share_a_batch(self._possible)

    def _can_share_a_batch(self, chunk_counts: Iterable[int]) -> bool:
        return len({self.group_of(chunks) for chunks in chunk_counts}) <= 1

    def group_of(self, chunks: int) -> int:
        """Return a number that is equal for captions that may share a batch."""
        if self.fixed or self.one_pass or SHARED_CHUNKS % chunks == 0:
            return 0
        return chunks

    def most_in_a_batch(self, batch_size: int) -> int:
        """The chunks for each sample in the widest batch that can occur, for the memory plan."""
        count = min(batch_size, len(self._possible), 5)  # Five numbers up to 12 reach the multiple of all twelve.
        batches = combinations_with_replacement(self._possible, count)
        return max(self.of_batch(batch) for batch in batches if self._can_share_a_batch(batch))


def _chunks_within_limit(token_count: int) -> int:
    return min(chunks_for(token_count), MAX_CHUNKS)
