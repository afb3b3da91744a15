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
    """Embeds the training images and the sample images, and scores the samples against them."""

    def __init__(
        self, embedder: ImageEmbedder, examples: Sequence[Example], prompts: Sequence[Prompt], store: Cache
    ) -> None:
        self.embedder = embedder
        self.prompts = prompts
        self.store = store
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
        entry = self.store.read(key)
        if entry is None:
            entry = {"embedding": self.embedder(self.image_of(example))}
            self.store.write(key, entry)
        return entry["embedding"]

    @cached_property
    def references(self) -> References:
        examples = progress(self.examples, "Reading the training images for the scores", delay=2, leave=False)
        return References(torch.stack([self._embed_example(example) for example in examples]))

    def _embed_file(self, path: Path, written_at: int) -> Tensor:
        """Embed an image file. `written_at` is only part of the cache's key."""
        with Image.open(path) as image:
            return self.embedder(image)

    def _embed_row(self, paths: Sequence[Path]) -> Tensor:
        return torch.stack([self._embedded(path, path.stat().st_mtime_ns) for path in paths])

    def _embeddings(self, column: Column, *, of_class: bool) -> Tensor | None:
        """Embed the class prompt's images, or the others, as [prompts, seeds, width]. None if any is missing."""
        rows = [row for row, prompt in zip(column.images, self.prompts, strict=True) if prompt.is_class == of_class]
        is_complete = all(path.exists() for row in rows for path in row)
        if not rows or not is_complete:
            return None
        return torch.stack([self._embed_row(row) for row in rows])

    def score(self, columns: Sequence[Column]) -> dict[Column, Scores]:
        """Score the columns that have all their images."""
        base = next((column for column in columns if column.is_base), None)
        class_before = self._embeddings(base, of_class=True) if base else None
        scores = {}
        for column in columns:
            images = self._embeddings(column, of_class=False)
            if images is None:
                continue
            class_now = self._embeddings(column, of_class=True)
            classes = None
            if class_now is not None and class_before is not None:
                classes = (class_now, class_before)
            scores[column] = Scores.of(images, self.references, classes)
        return scores
