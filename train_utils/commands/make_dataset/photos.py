"""The user's photos and the captions beside them. Nothing here writes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...console import warn
from ...dataset import layout
from ...dataset.archives import refuse_packed
from ...dataset.caption_files import CaptionFiles
from ...dataset.examples import Request
from ...dataset.listing import CAPTION_SUFFIXES, IMAGES, Listing, existing_folder, suffix_of
from ...errors import TrainingError
from ...files import hash_file, lies_in, read_text
from .options import Options, masks_folder_of
from .record import OWN_FOLDER


class Photo(NamedTuple):
    name: str  # Within the photos' folder.
    path: Path
    digest: str
    caption: bytes | None  # The user's caption file, as it is.


def _datasets_in(root: Path) -> Iterator[Path]:
    """Yield the folders that this command has made below `root`. Their images are copies, not more photos."""
    for folder, subfolders, _ in os.walk(root):
        if OWN_FOLDER in subfolders and Path(folder) != root:
            yield Path(folder)
            yield masks_folder_of(Path(folder))


def _list(opts: Options) -> Listing:
    root = existing_folder(opts.photos or "", "the photos' folder")
    for written_to in (opts.folder, opts.masks_folder):
        if lies_in(root, written_to):
            raise TrainingError(
                f"the photos are in {written_to}, which is for the command's own files; choose another --output_dir"
            )
    return Listing(root, [opts.folder, opts.masks_folder, *_datasets_in(root)])


def _caption_of(name: str, listing: Listing, caption_files: CaptionFiles) -> bytes | None:
    caption_files.read(name)  # It refuses what the trainer would.
    paths = [Path(listing.use(file)) for file in caption_files.names_for(name)]
    return next((path.read_bytes() for path in paths if read_text(path).strip()), None)


def find_photos(opts: Options) -> list[Photo]:
    """List the photos, and name every other file as left out."""
    listing = _list(opts)
    named_as_masks = sorted(layout.masks_and_controls_in(listing, Request()))
    masks = [
        name for name in named_as_masks if not layout.could_be_a_photo(listing.files[name], layout.mask_kind(name))
    ]
    listing.leave_out(masks, "image", "left out, as masks or control maps of other images")
    unsupported = [name for name in listing.images if suffix_of(name) not in IMAGES]
    listing.leave_out(unsupported, "image", "left out until exported as JPEG or PNG")
    left_out = {*masks, *unsupported}
    names = [name for name in listing.images if name not in left_out]
    if not listing.images:
        refuse_packed(listing, f"{listing.root} holds no photos")

    caption_files = CaptionFiles(listing, names, Request())
    photos = []
    problems = []
    for name in names:
        path = Path(listing.use(name))
        try:
            caption = _caption_of(name, listing, caption_files)
        except TrainingError as error:
            problems.append(str(error).removesuffix(", or set --caption_extension"))
            continue
        try:
            photos.append(Photo(name, path, hash_file(path), caption))
        except OSError as error:
            warn(f"{name} is left out: it cannot be read ({error.strerror})")
    if problems:  # To go on would put a model's caption in place of the user's.
        raise TrainingError("\n  ".join(dict.fromkeys(problems)))

    texts = [name for name in listing.files if suffix_of(name) in CAPTION_SUFFIXES]
    listing.leave_out(texts, "text file", "left out, with no photo of that name")
    listing.leave_out(list(listing.files), "file", "left out, as neither photo nor caption file")
    if not photos:
        raise TrainingError(f"{listing.root} holds no photos that can be read")
    return photos
