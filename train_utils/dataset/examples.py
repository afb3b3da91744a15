"""What every data layout is read into."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

from PIL import Image

from ..errors import TrainingError
from ..files import stamp_of

MAX_CAPTION_CHARACTERS = 20_000
MAX_IMAGE_BYTES = 4 << 30
CAPTION_COLUMNS = ("text", "caption", "prompt")
MASK_LABEL = "masklabel"  # OneTrainer's mask for a.jpg is a-masklabel.png. Also its key among the paired images.
SURROGATE = re.compile("[\ud800-\udfff]")

# Where captions come from, as messages name it.
CAPTION_FILES = "caption files"
FOLDER_NAMES = "the folders' names"
INSTANCE_PROMPT = "--instance_prompt"

Form = Literal["pixels", "latents", "vae_mode", "loss_mask"]
Transform = Callable[[Image.Image], Image.Image]


class ImageFile(Protocol):
    """Where an image is; its bytes are read on demand."""

    @property
    def label(self) -> str: ...

    def read(self) -> bytes: ...

    def stamp(self) -> object:
        """Return a value that changes whenever the bytes do, without reading them. None if there is no such thing."""


@dataclass(slots=True)
class LocalImage:
    label: str  # Its path.

    def read(self) -> bytes:
        if os.path.getsize(self.label) > MAX_IMAGE_BYTES:
            raise TrainingError(f"larger than {MAX_IMAGE_BYTES >> 30} GiB")
        return Path(self.label).read_bytes()

    def stamp(self) -> object:
        try:
            return self.label, stamp_of(self.label)
        except OSError:
            return None  # Reading it will say why.


@dataclass(frozen=True)
class PairedImage:
    """A second image for each example, cropped and flipped with the first. `forms` says how a batch holds it.

    "pixels": `batch.pixels[key]`, RGB from 0 to 1.
    "latents": `batch.paired_latents[key]`, sampled and scaled just as `batch.latents` are.
    "vae_mode": `batch.vae_modes[key]`, neither sampled nor scaled, which InstructPix2Pix's pipeline expects.
    "loss_mask": `batch.mask`.

    With `make`, no file is read: it gets the sample's cropped PIL images of the keys `made_from`, and returns this one.
    """

    key: str
    column: str = ""
    folder: str | None = None
    forms: tuple[Form, ...] = ("pixels",)
    transform: Transform | None = None
    for_validation: tuple[str, ...] | None = None  # Paths or URLs for the validation prompts, if they need this image.
    folder_flag: str = "a folder of them"  # How messages name the flag for `folder`.
    validation_flag: str = "--validation_image"  # How messages name the flag for `for_validation`.
    if_missing: str = ""  # More advice for a dataset that lacks these images.
    is_mask: bool = False  # Transparent then counts as black, and black ones are reported.
    make: Callable[..., Image.Image] | None = None
    made_from: tuple[str, ...] = ("image",)

    def __post_init__(self) -> None:
        if not self.forms or not set(self.forms) <= set(get_args(Form)):
            raise TrainingError(f"a PairedImage's forms are a tuple of {', '.join(get_args(Form))}; not {self.forms!r}")
        if self.make and (self.folder or self.column or "loss_mask" in self.forms):
            raise TrainingError(
                f"{self.key!r} is made by a function, so it has no folder or column and is no loss mask"
            )

    @property
    def is_as_stored(self) -> bool:
        """Whether the image is its file's, unchanged. Only then can its latents be cached."""
        return not (self.transform or self.make)

    @property
    def is_encoded(self) -> bool:
        """Whether the VAE encodes it. Only then is its colour profile applied: in a control map, raw values count."""
        return "latents" in self.forms or "vae_mode" in self.forms


@dataclass(slots=True)
class Example:
    name: str  # Within the dataset, so the same wherever the dataset lies.
    image: ImageFile
    captions: tuple[str, ...]  # Each sample picks one.
    caption_source: str
    paired: dict[str, ImageFile] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    repeats: int = 1
    is_class: bool = False  # For prior preservation or regularization.
    subset: int = 0  # Whose options apply to it: the run's own, or those of one of --subsets, counted from 1.
    # The next three are filled in when the files are inspected.
    size: tuple[int, int] = (0, 0)  # Upright width and height.
    has_alpha: bool = False
    hashes: dict[str, str] = field(default_factory=dict)  # The content hash of "image" and of each paired image.
    short_name: str = ""  # Its name before parent folders were added to tell it from another subset's.

    @property
    def stable_name(self) -> str:
        """Breaks ties in the order, and names it in a checkpoint. Unlike `name`, no other subset affects it."""
        return self.short_name or self.name

    @property
    def stem(self) -> str:
        """Orders the examples and seeds their crops, so that neither depends on the layout or the file type."""
        name = self.name.rpartition("/")[2]
        stem, _, suffix = name.rpartition(".")
        return stem if stem and suffix else name

    @property
    def has_own_caption(self) -> bool:
        return self.caption_source not in (FOLDER_NAMES, INSTANCE_PROMPT)

    @property
    def label(self) -> str:
        return f"class/{self.name}" if self.is_class and not self.subset else self.name


@dataclass
class Found:
    examples: list[Example] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Each names a file that is not among the examples.
    unused: list[str] = field(default_factory=list)  # The other files, but for junk files. Warnings have named them.
    has_table: bool = False
    unread_columns: list[str] = field(default_factory=list)  # Of a table from which no captions were read.

    def add(self, other: "Found") -> None:
        self.examples.extend(other.examples)
        self.problems.extend(other.problems)
        self.unused.extend(other.unused)
        self.unread_columns.extend(other.unread_columns)
        self.has_table = self.has_table or other.has_table


def composed(text: str) -> str:
    """Write each accented letter as one code point. macOS writes it as two."""
    return unicodedata.normalize("NFC", text)


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes an empty cell as NaN.


def _clean_caption(value: Any, label: str) -> str:
    if not isinstance(value, (str, int, float)) or isinstance(value, bool):
        raise TrainingError(f"{label}: the caption is not text")
    text = str(value)
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise TrainingError(f"{label}: the caption is longer than {MAX_CAPTION_CHARACTERS:,} characters")
    if SURROGATE.search(text):
        raise TrainingError(f"{label}: the caption has a broken character, such as half an emoji or a non-UTF-8 accent")
    return " ".join(composed(text).removeprefix("\ufeff").split())


def clean_captions(value: Any, label: str) -> tuple[str, ...]:
    """A text, a list of texts or nothing, as captions without stray white space."""
    values = value if isinstance(value, (list, tuple)) else [value]
    captions = [_clean_caption(item, label) for item in values if not _is_missing(item)]
    return tuple(caption for caption in captions if caption)


def plain_name(column: str) -> str:
    """`File Name` as `file_name`."""
    return "_".join(column.lower().split())


def choose_column(wanted: list[str], columns: list[str], flag: str, where: str, advice: str = "") -> str:
    """The first of `wanted` that is present, in any letter case."""
    by_plain_name = {plain_name(column): column for column in columns}
    for name in wanted:
        if name in columns:
            return name
        if plain_name(name) in by_plain_name:
            return by_plain_name[plain_name(name)]
    problem = f"{where} has no column {wanted[0]!r}; set {flag} to one of: {', '.join(columns)}"
    raise TrainingError(f"{problem}; {advice}" if advice else problem)


@dataclass(frozen=True)
class Request:
    """Which parts of a dataset a script wants."""

    image_column: str = "image"
    caption_column: str | None = None
    fallback_caption: str | None = None
    paired: tuple[PairedImage, ...] = ()
    excluded_folders: tuple[str, ...] = ()
    subset_folders: frozenset[str] = frozenset()  # Of all subsets, both as given and as real paths.
    default_caption_columns: tuple[str, ...] = CAPTION_COLUMNS
    metadata_file: str | None = None
    caption_lines: str | None = None
    caption_extension: str | None = None
    folder_repeats: str = "auto"
    mask_like_files: str = "auto"
    is_repeated: bool = False  # Repeats are given for this very folder.
    has_repeats: bool = False  # They are given for it or for the run, and replace those in the folder's own name.
    wants_masks: bool = False
    is_class: bool = False

    @property
    def other_folders(self) -> list[str]:
        """The folders that may lie in the data folder, but hold none of its images."""
        return [*self.excluded_folders, *(spec.folder for spec in self.paired if spec.folder)]

    def caption_column_in(self, columns: list[str], where: str, *, optional: bool = False) -> str | None:
        usual = [name for name in self.default_caption_columns if name in map(plain_name, columns)]
        if self.caption_column is None and len(usual) > 1 and usual[0] != "text":
            raise TrainingError(f"{where} has the columns {' and '.join(usual)}; choose one with --caption_column")
        if self.caption_column is None and not usual and (optional or self.fallback_caption is not None):
            return None
        wanted = [self.caption_column] if self.caption_column else usual or ["text"]
        return choose_column(wanted, columns, "--caption_column", where)

    def check_has_no_other_caption(self, row: Mapping[str, Any], column: str | None, label: str) -> None:
        """Refuse a row whose `column` is empty but which has a caption under another name, as joined tables may."""
        if not column or self.caption_column is not None:
            return
        for other, value in row.items():
            if plain_name(other) in self.default_caption_columns and clean_captions(value, label):
                raise TrainingError(
                    f"{label} has a {other} but no {column}; use one name in all rows, or pass --caption_column"
                )

    def or_fallback(self, captions: tuple[str, ...], source: str, label: str) -> tuple[tuple[str, ...], str]:
        """The captions, and where they came from."""
        if captions:
            return captions, source
        if self.fallback_caption is None and self.is_class:
            raise TrainingError(
                f"{label}: no caption; a regularization subset needs caption files or its own instance_prompt, which "
                "names the class without the subject, as in 'a dog'"
            )
        if self.fallback_caption is None:
            raise TrainingError(f"{label}: no caption; add a .txt file beside it or pass --instance_prompt")
        return clean_captions(self.fallback_caption, INSTANCE_PROMPT) or ("",), INSTANCE_PROMPT
