"""Examples from a folder: plain, with caption files, with metadata, or in kohya's layout."""

from collections.abc import Collection
from pathlib import Path

from ..console import say
from ..errors import TrainingError
from . import layout
from .archives import refuse_packed
from .caption_files import CaptionFiles
from .examples import CAPTION_FILES, FOLDER_NAMES, Example, Found, LocalImage, Request, clean_captions
from .listing import UNSUPPORTED_IMAGES, Listing, suffix_of, without_suffix
from .metadata import METADATA_FILES
from .pairs import attach_mask_labels
from .tables import find_tables, read_tables

OTHER_SPLITS = ("test", "val", "valid", "validation")


def read_folder(listing: Listing, request: Request) -> Found:
    """Read a folder's examples, without their images from paired folders. `listing` lacks the excluded folders."""
    found = Found()
    root = listing.root
    excluded = request.other_folders
    splits = [name for name in OTHER_SPLITS if (root / name).is_dir() and not _is_excluded(root / name, request)]
    has_metadata = request.metadata_file or any((root / name).exists() for name in METADATA_FILES)
    if splits and (root / "train").is_dir() and not has_metadata:
        say(f"Reading the train split of {root}, not {' or '.join(splits)}.")
        beside = Listing(root, [*excluded, *(root / name for name in ("train", *splits))], request.subset_folders)
        beside.name_the_rest()
        found.unused = beside.unused
        listing = Listing(root / "train", excluded, request.subset_folders)

    if not listing.images and not request.is_class:  # An empty folder of class images is about to be filled.
        refuse_packed(listing, f"{listing.root} holds no images")

    masks_and_controls = layout.masks_and_controls_in(listing, request)
    images = [name for name in listing.images if name not in masks_and_controls]
    caption_files = CaptionFiles(listing, images, request)
    if tables := find_tables(listing, caption_files, request):
        read_tables(tables, listing, caption_files, request, found)
    else:
        _check_has_one_meaning(listing, images, masks_and_controls, request)
        _read_plain(images, listing, caption_files, request, found)
    if request.folder_repeats != "off" and not (request.is_class or request.is_repeated):
        layout.explain_repeats(listing.root, [example.name for example in found.examples], are_read=not tables)
    if request.wants_masks:
        attach_mask_labels(listing, found.examples)

    how = "--masked_loss uses -masklabel.png files, and --mask_data_dir a folder; --mask_like_files train learns them"
    listing.leave_out(
        sorted(masks_and_controls), "image", f"taken for masks or control maps and not trained on ({how})"
    )
    rows = "a usable row of the metadata" if found.problems else "the metadata"
    listing.leave_out(listing.images, "image", f"not in {rows} and not trained on")
    listing.name_the_rest()
    caption_files.warn_of_joined_lines()
    found.unused += listing.unused
    return found


def _is_excluded(folder: Path, request: Request) -> bool:
    return str(folder) in request.other_folders or str(folder) in request.subset_folders


def _check_has_one_meaning(
    listing: Listing, images: list[str], masks_and_controls: Collection[str], request: Request
) -> None:
    """Refuse names that could be read in two ways. Without a table, only they say what is trained on and how often."""
    if not request.is_class:
        layout.check_is_one_dataset(listing, reads_repeats=request.folder_repeats != "off")
    if request.folder_repeats == "auto":
        layout.check_numbers_are_repeats(listing.root, images)
    if request.mask_like_files == "auto":
        layout.check_masks_are_not_photos(listing, masks_and_controls)


def _check_pairs_have_folders(images: list[str], listing: Listing, request: Request) -> None:
    """Refuse paired images without a folder, since there is no table that could name them."""
    for spec in request.paired:
        if images and not spec.folder:
            stems = set(map(without_suffix, images))  # Their captions would have been read.
            others = [name for name in listing.files if "/" not in name and without_suffix(name) not in stems]
            listing.leave_out(others, "file", "not read")
            advice = f"; {spec.if_missing}" if spec.if_missing else ""
            raise TrainingError(
                f"no {spec.key} images: pass {spec.folder_flag}, or a --metadata_file with a {spec.column} column"
                + advice
            )


def _read_plain(images: list[str], listing: Listing, files: CaptionFiles, request: Request, found: Found) -> None:
    reads_repeats = request.folder_repeats != "off"
    if reads_repeats:
        switched_off = [name for name in listing.files if layout.has_no_repeats(name)]
        listing.leave_out(switched_off, "file", "left out, since kohya reads 0 repeats")
        images = [name for name in images if not layout.has_no_repeats(name)]
    _check_pairs_have_folders(images, listing, request)

    kohya_root = layout.kohya_root(listing.root, images, request)
    root_repeats = 1
    if kohya_root and not request.has_repeats:
        root_repeats = int(kohya_root[1])
        say(f"Reading {kohya_root[0]} as a kohya folder: <repeats>_<caption>.")
    for name in images:
        path = listing.use(name)
        subfolder = layout.kohya_folder(name) if reads_repeats else None
        try:
            captions = files.read(name)
            source = CAPTION_FILES
            if suffix_of(name) in UNSUPPORTED_IMAGES:
                raise TrainingError(f"{path}: this file type is not supported; export it as PNG or JPEG")
            first = listing.images_with_stem(without_suffix(name))[0]
            if first != name:
                raise TrainingError(f"{path}: has the same stem as {first}; rename one")
            if not captions and request.fallback_caption is None:
                if subfolder:  # From the path, since the name has any bytes that are not UTF-8 escaped.
                    folder_name = Path(path).relative_to(listing.root).parts[0]
                    captions = clean_captions(folder_name.partition("_")[2], path)
                elif kohya_root:
                    captions = clean_captions(kohya_root[2], path)
                source = FOLDER_NAMES
            captions, source = request.or_fallback(captions, source, path)
            example = Example(name, LocalImage(path), captions, source)
            example.repeats = int(subfolder[1]) if subfolder else root_repeats
            found.examples.append(example)
        except (TrainingError, OSError) as error:
            found.problems.append(str(error))
