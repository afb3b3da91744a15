"""Scoring sample images from their files, so that a resumed run scores its earlier ones too."""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..console import progress, say
from ..dataset.cache import Cache
from ..dataset.decoding import on_background, open_image
from ..dataset.examples import Example
from ..files import hash_values
from ..models.image_embedder import ImageEmbedder
from ..sampling.prompts import Prompt
from .comparison import Column
from .scores import References, Scores

MOST_REFERENCES = 1000


class Scorer:
    def __init__(
        self, embedder: ImageEmbedder, examples: Sequence[Example], prompts: Sequence[Prompt], store: Cache
    ) -> None:
        self.embedder, self.prompts, self.store = embedder, prompts, store
        # One for each content, and by hash, so that neither a repeated file nor the order changes a score.
        by_content = {example.hashes["image"]: example for example in examples}
        self.examples = [by_content[key] for key in sorted(by_content)[:MOST_REFERENCES]]
        if len(by_content) > MOST_REFERENCES:
            say(f"The scores compare with {MOST_REFERENCES:,} of the {len(by_content):,} training images.")
        self._embedded = cache(self._embed_file)

    def image_of(self, example: Example) -> Image.Image:
        return on_background(open_image(example, "image"))

    def _embed_example(self, example: Example) -> Tensor:
        key = hash_values(self.embedder.identity, example.hashes["image"])
        if (entry := self.store.read(key)) is None:
            self.store.write(key, entry := {"embedding": self.embedder(self.image_of(example))})
        return entry["embedding"]

    @cached_property
    def references(self) -> References:
        examples = progress(self.examples, "Reading the training images for the scores", delay=2, leave=False)
        return References(torch.stack(list(map(self._embed_example, examples))))

    def _embed_file(self, path: Path, written_at: int) -> Tensor:
        with Image.open(path) as image:
            return self.embedder(image)

    def _embeddings(self, column: Column, *, of_class: bool) -> Tensor | None:
        rows = [row for row, prompt in zip(column.images, self.prompts, strict=True) if prompt.is_class == of_class]
        if not (rows and all(path.exists() for row in rows for path in row)):
            return None
        return torch.stack([torch.stack([self._embedded(p, p.stat().st_mtime_ns) for p in row]) for row in rows])

    def score(self, columns: Sequence[Column]) -> dict[Column, Scores]:
        """Of those that have all their images."""
        before = next((self._embeddings(column, of_class=True) for column in columns if column.is_base), None)
        scores = {}
        for column in columns:
            if (images := self._embeddings(column, of_class=False)) is not None:
                now = self._embeddings(column, of_class=True)
                classes = None if now is None or before is None else (now, before)
                scores[column] = Scores.of(images, self.references, classes)
        return scores
