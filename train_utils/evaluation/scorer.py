"""Scoring sample images from their files, so that a resumed run scores its earlier ones too."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..console import progress, say
from ..dataset.cache import Cache
from ..dataset.decoding import on_background, open_image
from ..dataset.examples import Example
from ..files import hash_values
from ..models.judges import Judges
from ..options import TrainOptions
from ..sampling.prompts import Prompt
from .comparison import Column
from .prompt_judge import PromptJudge
from .scores import Embeddings, References, Scores, drift, prompt_following

MOST_REFERENCES = 1000
MOST_FOR_PROMPTS = 16  # SigLIP is slower, and only the mean of these is needed.

Embed = Callable[[Image.Image], Tensor]
Rows = Sequence[Sequence[Path]]


def _common_seeds(rows: Rows) -> list[Sequence[Path]]:
    """Cut the rows to the first seeds that all of them have. Empty if there are none."""
    counts = [len(list(takewhile(Path.exists, row))) for row in rows]
    seeds = min(counts, default=0)
    return [row[:seeds] for row in rows] if seeds else []


def _embed_file(embed: Embed, path: Path, written_at: int) -> Tensor:
    """Embed an image file. `written_at` is only part of the cache's key."""
    with Image.open(path) as image:
        return embed(image)


class Scorer:
    """Embeds the training images and the sample images, and scores the samples against them.

    `new_words` are those of a textual inversion.
    """

    def __init__(
        self,
        judges: Judges,
        opts: TrainOptions,
        examples: Sequence[Example],
        prompts: Sequence[Prompt],
        store: Cache,
        new_words: Iterable[str] = (),
    ) -> None:
        self.embedder = judges.of_images
        captions = (caption for example in examples for caption in example.captions)
        self.prompt_judge = PromptJudge(judges.of_prompts, opts, captions, new_words) if judges.of_prompts else None
        self.prompts = prompts
        self.scored: list[int] = []  # The prompts, by index, that the rows of the latest scores are for.
        self.store = store
        # One for each content, and by hash, so that neither a repeated file nor the order changes a score.
        by_content = {example.hashes["image"]: example for example in examples}
        self.examples = [by_content[key] for key in sorted(by_content)[:MOST_REFERENCES]]
        if len(by_content) > MOST_REFERENCES:
            say(f"The scores compare with {MOST_REFERENCES:,} of the {len(by_content):,} training images.")
        self._embedded = cache(_embed_file)

    def image_of(self, example: Example) -> Image.Image:
        return on_background(open_image(example, "image"))

    def _embed_examples(self, identity: str, examples: Sequence[Example], **views: Embed) -> list[Tensor]:
        """Embed the training images in each view, or read that from the cache."""
        entries = []
        for example in progress(examples, "Reading the training images for the scores", delay=2, leave=False):
            key = hash_values(identity, list(views), example.hashes["image"])
            entry = self.store.read(key)
            if entry is None:
                image = self.image_of(example)
                entry = {name: embed(image) for name, embed in views.items()}
                self.store.write(key, entry)
            entries.append(entry)
        return [torch.stack([entry[name] for entry in entries]) for name in views]

    @cached_property
    def references(self) -> References:
        embedder = self.embedder
        views = self._embed_examples(embedder.identity, self.examples, whole=embedder.whole, subject=embedder.subject)
        return References(Embeddings(*views))

    @cached_property
    def _photos_for_prompts(self) -> Tensor:
        assert self.prompt_judge
        embedder = self.prompt_judge.embedder
        return self._embed_examples(embedder.identity, self.examples[:MOST_FOR_PROMPTS], image=embedder.image)[0]

    def read_training_images(self) -> None:
        """Do now what the first scores would."""
        _ = self.references
        if self.prompt_judge:
            _ = self._photos_for_prompts

    def _embed_rows(self, embed: Embed, rows: Rows) -> Tensor:
        """Embed image files as [prompts, seeds, width]."""
        embeddings = [self._embedded(embed, path, path.stat().st_mtime_ns) for row in rows for path in row]
        return torch.stack(embeddings).unflatten(0, (len(rows), -1))

    def _following(self, rows: Rows, untrained_rows: Rows) -> Tensor | None:
        judge = self.prompt_judge
        if judge is None:
            return None
        texts = [self.prompts[index].text for index in self.scored]

        def fits(images: Iterable[Tensor]) -> Tensor:
            return torch.stack([judge.fit(text, own) for text, own in zip(texts, images, strict=True)])

        now = fits(self._embed_rows(judge.embedder.image, rows))
        untrained = fits(self._embed_rows(judge.embedder.image, untrained_rows))
        photos = fits([self._photos_for_prompts] * len(texts))
        return prompt_following(now, untrained.mean(dim=1), photos.mean(dim=1))

    def _drift(self, column: Column, first: Column) -> float | None:
        index = next((index for index, prompt in enumerate(self.prompts) if prompt.is_class), None)
        if index is None or column.is_base or not first.is_base:
            return None
        rows = _common_seeds([column.images[index], first.images[index]])
        return drift(*self._embed_rows(self.embedder.whole, rows)) if rows else None

    def as_read(self, index: int) -> str | None:
        """The prompt of that index as SigLIP reads it, or None if it does not."""
        if self.prompt_judge and index in self.scored:
            return self.prompt_judge.as_read(self.prompts[index].text)
        return None

    def _prompts_in(self, column: Column) -> list[int]:
        rows = enumerate(zip(self.prompts, column.images, strict=True))
        return [index for index, (prompt, paths) in rows if not prompt.is_class and paths[0].exists()]

    def score(self, columns: Sequence[Column]) -> dict[Column, Scores]:
        """Score the columns on the prompts of the earliest, so that one added later leaves no column out."""
        first = next((column for column in columns if self._prompts_in(column)), None)
        if first is None:
            return {}
        self.scored = self._prompts_in(first)
        rows_of = {column: _common_seeds([column.images[index] for index in self.scored]) for column in columns}
        scores = {}
        for column, rows in rows_of.items():
            if rows:
                whole = self._embed_rows(self.embedder.whole, rows)
                subject = self._embed_rows(self.embedder.subject, rows)
                following = self._following(rows, rows_of[first])
                class_drift = self._drift(column, first)
                scores[column] = Scores.of(Embeddings(whole, subject), self.references, following, class_drift)
        return scores
