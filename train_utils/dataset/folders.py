"""Examples from a folder: plain, with caption files, with metadata, or in kohya's layout."""

from pathlib import Path

from ..console import say
from ..errors import TrainingError
from . import layout
from .caption_files import CaptionFiles
from .examples import CAPTION_FILES, FOLDER_NAMES, Example, Found, LocalImage, Request, clean_captions
from .listing import UNSUPPORTED_IMAGES, Listing, suffix_of, without_suffix
from .metadata import METADATA_FILES
from .pairs import PairedFolders, attach_mask_labels
from .tables import find_tables, read_tables

OTHER_SPLITS = ("test", "val", "valid", "validation")


def read_folder(listing: Listing, request: Request) -> Found:
    """`listing` is without the folders that the request excludes."""
    found, paired, root, excluded = Found(), PairedFolders(request.paired), listing.root, request.other_folders
    splits = [name for name in OTHER_SPLITS if (root / name).is_dir() and str(root / name) not in excluded]
    has_metadata = request.metadata_file or any((root / name).exists() for name in METADATA_FILES)
    if splits and (root / "train").is_dir() and not has_metadata:
        say(f"Reading the train split of {root}, not {' or '.join(splits)}.")
        beside = Listing(root, [*excluded, *(root / name for name in ("train", *splits))])
        beside.name_the_rest()
        found.unused, root = beside.unused, root / "train"
        listing = Listing(root, excluded)

    guides = layout.guides_in(listing)
    images = [name for name in listing.images if name not in guides]
    caption_files = CaptionFiles(listing, images, request)
    if tables := find_tables(listing, caption_files, request):
        read_tables(tables, listing, caption_files, request, found)
    else:
        if not request.is_class:
            layout.check_is_one_dataset(listing)
        listing.leave_out(
            [*filter(layout.has_no_repeats, listing.files)], "file", "left out, since kohya reads 0 repeats"
        )
        _read_plain(
            [name for name in images if not layout.has_no_repeats(name)], listing, caption_files, request, found
        )
    if not (request.is_class or request.is_repeated):
        layout.explain_repeats(root, [example.name for example in found.examples], are_read=not tables)
    if request.wants_masks:
        attach_mask_labels(listing, found.examples)

    how = "--masked_loss uses -masklabel.png files, and --mask_data_dir a folder; rename any that are the subject"
    listing.leave_out(sorted(guides), "image", f"taken for masks or control maps and not trained on ({how})")
    rows = "a usable row of the metadata" if found.problems else "the metadata"
    listing.leave_out(listing.images, "image", f"not in {rows} and not trained on")
    listing.name_the_rest()
    caption_files.warn_of_joined_lines()
    found.unused += listing.unused
    paired.attach(found)
    return found


def _read_plain(images: list[str], listing: Listing, files: CaptionFiles, request: Request, found: Found) -> None:
    for spec in request.paired:
        if images and not spec.folder:
            stems = set(map(without_suffix, images))  # Their captions would have been read.
            others = [name for name in listing.files if "/" not in name and without_suffix(name) not in stems]
            listing.leave_out(others, "file", "not read")
            raise TrainingError(
                f"no {spec.key} images: pass {spec.folder_flag}, or a --metadata_file with a {spec.column} column"
                + f"; {spec.if_missing}" * bool(spec.if_missing)
            )
    for name in images:
        path, kohya = listing.use(name), layout.kohya_folder(name)
        try:
            captions, source = files.read(name), CAPTION_FILES
            if suffix_of(name) in UNSUPPORTED_IMAGES:
                raise TrainingError(f"{path}: this file type is not supported; export it as PNG or JPEG")
            if (first := listing.images_with_stem(without_suffix(name))[0]) != name:
                raise TrainingError(f"{path}: has the same stem as {first}; rename one")
            if kohya and not captions and request.fallback_caption is None:
                captions = clean_captions(Path(path).relative_to(listing.root).parts[0].partition("_")[2], path)
                source = FOLDER_NAMES
            example = Example(name, LocalImage(path), *request.or_fallback(captions, source, path))
            example.repeats = int(kohya[1]) if kohya else 1
            found.examples.append(example)
        except (TrainingError, OSError) as error:
            found.problems.append(str(error))
