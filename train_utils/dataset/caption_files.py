"""An image's own caption file: beside it, or in a `captions` folder."""

import os
from collections import Counter, defaultdict

from ..console import counted, listed, warn
from ..errors import TrainingError
from ..files import read_text
from .examples import MAX_CAPTION_CHARACTERS, Request, clean_captions
from .listing import CAPTION_SUFFIXES, Listing, stem_of, suffix_of, without_suffix

ENDINGS = (*CAPTION_SUFFIXES, ".txt.txt")  # Windows hides suffixes, so people type a second one.
MAX_BYTES = 50 * MAX_CAPTION_CHARACTERS


class CaptionFiles:
    """`images` are those that may claim a file in a `captions` folder."""

    def __init__(self, listing: Listing, images: list[str], request: Request) -> None:
        self.listing, self.lines, extension = listing, request.caption_lines, request.caption_extension
        self.endings = (f".{extension.lstrip('.').lower()}",) if extension else ENDINGS
        self._joined: list[str] = []
        self._apart: dict[str, list[str]] = defaultdict(list)
        apart = [name for name in listing.files if "/captions/" in f"/{name.lower()}"]
        claims = Counter(map(stem_of, images if apart else ()))
        for name in apart:
            if suffix_of(name) in self.endings and claims[stem_of(name)] == 1:
                self._apart[stem_of(name)].append(name)

    def names_for(self, image: str) -> list[str]:
        beside = [self.listing.find(stem + end) for stem in (without_suffix(image), image) for end in self.endings]
        apart = self._apart.get(stem_of(image), []) if self._apart else []
        return list(dict.fromkeys(filter(None, beside + apart)))

    def read(self, image: str) -> tuple[str, ...]:
        by_captions = {self._read_file(path): path for path in [*map(self.listing.use, self.names_for(image))]}
        by_captions.pop((), None)
        if len(by_captions) > 1:
            first, second, *_ = by_captions.values()
            raise TrainingError(
                f"{first} and {second} give different captions; move one out of the folder, or set --caption_extension"
            )
        return next(iter(by_captions), ())

    def _read_file(self, path: str) -> tuple[str, ...]:
        if os.path.getsize(path) > MAX_BYTES:
            raise TrainingError(f"{path}: the caption is longer than {MAX_CAPTION_CHARACTERS:,} characters")
        text = read_text(path)
        lines = clean_captions(text.split("\n"), path)
        if self.lines in ("first", "random"):
            return lines[:1] if self.lines == "first" else lines
        if len(lines) > 1 and self.lines is None:
            self._joined.append(os.path.basename(path))
        return clean_captions(text, path) if len(lines) > 1 else lines

    def warn_of_joined_lines(self) -> None:
        if self._joined:
            warn(
                f"several lines are joined into one caption in {counted(len(self._joined), 'file')}: "
                f"{listed(self._joined)}. kohya reads the first; --caption_lines takes join, first or random"
            )
