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
    """Finds and reads images' caption files. `images` are those that may claim a file in a `captions` folder."""

    def __init__(self, listing: Listing, images: list[str], request: Request) -> None:
        self.listing = listing
        self.lines = request.caption_lines
        extension = request.caption_extension
        self.endings = (f".{extension.lstrip('.').lower()}",) if extension else ENDINGS
        self._joined: list[str] = []
        self._apart: dict[str, list[str]] = defaultdict(list)  # The files in `captions` folders, by stem.
        apart = [name for name in listing.files if "/captions/" in f"/{name.lower()}"]
        if apart:
            images_with_stem = Counter(stem_of(image) for image in images)
            for name in apart:
                if suffix_of(name) in self.endings and images_with_stem[stem_of(name)] == 1:
                    self._apart[stem_of(name)].append(name)

    def names_for(self, image: str) -> list[str]:
        """List the image's caption files: dog.txt or dog.jpg.txt beside it, and any in a `captions` folder."""
        beside = [self.listing.find(stem + end) for stem in (without_suffix(image), image) for end in self.endings]
        apart = self._apart.get(stem_of(image), []) if self._apart else []
        return list(dict.fromkeys(name for name in beside + apart if name))

    def read(self, image: str) -> tuple[str, ...]:
        """Read the image's captions, and refuse files that disagree. Empty files do not count."""
        paths = [self.listing.use(name) for name in self.names_for(image)]
        by_captions = {self._read_file(path): path for path in paths}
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
        if self.lines == "first":
            return lines[:1]
        if self.lines == "random" or len(lines) <= 1:
            return lines
        if self.lines is None:
            self._joined.append(os.path.basename(path))
        return clean_captions(text, path)

    def warn_of_joined_lines(self) -> None:
        if self._joined:
            warn(
                f"several lines are joined into one caption in {counted(len(self._joined), 'file')}: "
                f"{listed(self._joined)}. kohya reads the first; --caption_lines takes join, first or random"
            )
