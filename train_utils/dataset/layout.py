"""Which of a folder's images are the subject. Masks, class images and another run's samples are not."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from ..console import listed, say, warn
from ..errors import TrainingError
from .decoding import decode, on_background, read_bytes
from .examples import LocalImage, Request, composed
from .listing import CAPTION_SUFFIXES, Listing, stem_of, suffix_of, without_suffix
from .masks import has_colour, is_two_toned

DATE_OR_CAMERA = r"\d\d?_\d\d?_\d{2,4}$|\d{3}_(?:CANON|FUJI|PANA)$"
KOHYA_FOLDER = re.compile(rf"(?!{DATE_OR_CAMERA})([1-9]\d{{0,2}})_(.+)")  # Not 2024_holiday, and not 01_first.
NUMBERED_FOLDER = re.compile(r"(\d+)_.+")
GUIDES = "masks?|depth|canny|edges|controls?|conditioning"
GUIDE_FOLDER = re.compile(rf"({GUIDES})([-_ ]?(images|maps))?", re.IGNORECASE)
GUIDE_ENDING = re.compile(rf"[-_.]({GUIDES})$", re.IGNORECASE)
ONETRAINER_ENDING = re.compile(r"-(mask|cond)label$", re.IGNORECASE)
CLASS_FOLDER = re.compile(r"(reg|regulari[sz]ation|class)([-_ ]?(images?|imgs?|data|dir))?", re.IGNORECASE)
CLASS_IMAGE = re.compile(r"class-\d{5}\.png|\d+-[0-9a-f]{40}\.jpg")  # As we and diffusers name them.
SAMPLE_FOLDERS = ("sample", "samples", "validation")
MOST_LOOKED_AT = 32  # Of the masks that are named alike. Every start opens them.
SHORTEST_COUNT = 3  # 1_dog beside 2_cat is usual for kohya; with 3_bird, the numbers may well be an order.


def _runs_in(listing: Listing) -> set[PurePosixPath]:
    paths = (PurePosixPath(name) for name in listing.files if name.endswith((".safetensors", "metrics.jsonl")))
    return {path.parent for path in paths}


def _other_role(name: str, runs: set[PurePosixPath]) -> tuple[str, str] | None:
    """The folder that suggests that this image is not the subject, and what it would be instead."""
    path = PurePosixPath(name)
    for folder in reversed(path.parents[:-1]):
        is_output = folder.parent in runs or folder.parent.name.lower() in ("model", "output")
        if folder.name.lower() in SAMPLE_FOLDERS and is_output:
            return str(folder), "a run's sample images"
        if CLASS_FOLDER.fullmatch(folder.name):
            return str(folder), "regularization images, for DreamBooth's --class_data_dir"
    return (str(path.parent), "generated class images") if "/" in name and CLASS_IMAGE.fullmatch(path.name) else None


def check_is_one_dataset(listing: Listing, *, reads_repeats: bool) -> None:
    """Refuse a project's root, such as the kohya GUI's with img/, reg/ and model/."""
    runs = _runs_in(listing)
    # Images have one role if they share a folder and a kind of name, so one of them stands for all.
    split = (name.rpartition("/") for name in listing.images)
    kinds = {(folder, bool(CLASS_IMAGE.fullmatch(file))): folder + slash + file for folder, slash, file in split}
    roles = {name: _other_role(name, runs) for name in kinds.values()}
    subject = [PurePosixPath(name) for name, role in roles.items() if role is None]
    tops = sorted({path.parts[0] if len(path.parts) > 1 else "" for path in subject})
    choice = f"give {listing.root / tops[0]} as the data folder" if len(tops) == 1 and tops[0] else None
    if subject and (others := dict(filter(None, roles.values()))):
        meanings = ", and ".join(f"{folder} could be more of the subject or {role}" for folder, role in others.items())
        raise TrainingError(
            f"in {listing.root}, {meanings}. To leave such images out, {choice or 'move them out of the data folder'}; "
            "to train on them, rename them or their folder"
        )
    has_nested_repeats = any(len(path.parts) > 2 and KOHYA_FOLDER.fullmatch(path.parts[1]) for path in subject)
    if reads_repeats and tops == ["img"] and has_nested_repeats:
        raise TrainingError(f"{listing.root} is a kohya project, whose repeats would be lost here; {choice}")


def _is_guide(listing: Listing, name: str, plain_stems: set[str]) -> bool:
    """Whether it is a mask or control map of another image. One with a caption may be a photo of a mask."""
    path = without_suffix(name)
    if ONETRAINER_ENDING.search(path):
        return True
    base = GUIDE_ENDING.sub("", path)
    if _in_guide_folder(name):
        return stem_of(name) in plain_stems or base.rpartition("/")[2] in plain_stems
    is_beside_its_image = base != path and bool(listing.images_with_stem(base) or base in listing.files)
    return is_beside_its_image and not any(listing.find(path + suffix) for suffix in CAPTION_SUFFIXES)


def _in_guide_folder(name: str) -> bool:
    return any(map(GUIDE_FOLDER.fullmatch, name.split("/")[:-1]))


def guides_in(listing: Listing, request: Request) -> set[str]:
    """The images that are named as masks or control maps of others, unless the request is to train on those."""
    if request.mask_like_files == "train":
        labels = {name for name in listing.images if ONETRAINER_ENDING.search(without_suffix(name))}
        return labels if request.wants_masks else set()
    plain_stems = {stem_of(name) for name in listing.images if not _in_guide_folder(name)}
    return {name for name in listing.images if _is_guide(listing, name, plain_stems)}


def _guide_kind(name: str) -> str:
    """The words that make it a guide, and its file type. One tool has written all the files of one kind."""
    *folders, stem = without_suffix(name).lower().split("/")
    words = [folder for folder in folders if GUIDE_FOLDER.fullmatch(folder)]
    return " ".join([*words, *GUIDE_ENDING.findall(stem), suffix_of(name)])


def _could_be_a_photo(path: str, kind: str) -> bool:
    try:
        image = on_background(decode(read_bytes(LocalImage(path)), path, apply_profile=False), "black")
    except TrainingError:
        return False  # Nothing could be trained on it either way.
    if has_colour(image):
        return True
    return "depth" not in kind and not is_two_toned(image)


def check_guides_are_not_photos(listing: Listing, guides: Collection[str]) -> None:
    """A name alone does not tell the mask of face.jpg from a photo of a face mask."""
    by_kind = defaultdict(list)
    for name in sorted(guides):
        if not ONETRAINER_ENDING.search(without_suffix(name)):  # Nobody names a photo so.
            by_kind[_guide_kind(name)].append(name)
    doubtful = []
    for kind, names in by_kind.items():
        stride = math.ceil(len(names) / MOST_LOOKED_AT)
        doubtful += [name for name in names[::stride] if _could_be_a_photo(listing.files[name], kind)]
    if doubtful:
        raise TrainingError(
            f"in {listing.root}, {listed(doubtful)} could be a photo to train on or, by the name, the mask or control "
            "map of another image. Pass --mask_like_files train for photos, or --mask_like_files skip for masks"
        )


def kohya_folder(name: str) -> re.Match[str] | None:
    """Its groups are the repeats and the caption."""
    return KOHYA_FOLDER.fullmatch(name.split("/")[0]) if "/" in name else None


def has_no_repeats(name: str) -> bool:
    return "/" in name and name.startswith("0_")


def check_numbers_are_repeats(root: Path, images: Collection[str]) -> None:
    """Refuse subfolders whose numbers may only put them in order, as 0_front, 1_side and 2_back do."""
    folders = {name.partition("/")[0] for name in images if "/" in name}
    numbered = sorted((int(match[1]), match[0]) for match in map(NUMBERED_FOLDER.fullmatch, folders) if match)
    numbers = [number for number, _ in numbered]
    names = [name for _, name in numbered]
    counts_up = len(numbers) >= SHORTEST_COUNT and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    gives_repeats = any(map(KOHYA_FOLDER.fullmatch, names))
    leaves_out = any(has_no_repeats(f"{name}/") for name in names)
    if leaves_out or (counts_up and gives_repeats):
        raise TrainingError(
            f"in {root}, the numbers of {listed(names)} could be an order, or kohya's repeats, where 0 leaves a folder "
            "out. Pass --folder_repeats off to train on every image equally, or --folder_repeats subfolders for repeats"
        )


def own_kohya_name(root: Path, images: Collection[str], request: Request) -> re.Match[str] | None:
    """The repeats and the caption in the data folder's own name, unless its subfolders give theirs."""
    if request.folder_repeats != "auto" or any(map(kohya_folder, images)):
        return None
    return KOHYA_FOLDER.fullmatch(composed(os.path.basename(os.path.abspath(root))))


def explain_repeats(root: Path, images: list[str], *, are_read: bool) -> None:
    """Say how each folder that kohya would read as <repeats>_<caption> is read here."""
    folders: dict[str, set[str]] = defaultdict(set)
    for name in {name.rpartition("/")[0]: name for name in images}.values():  # One of each folder.
        *parts, _ = name.split("/")
        folders["kohya" if kohya_folder(name) else "plain"].add(parts[0] if parts else "loose images")
        folders["nested"].update(
            "/".join(parts[: i + 1]) for i, p in enumerate(parts) if i and KOHYA_FOLDER.fullmatch(p)
        )
    kohya, plain, nested = (sorted(folders[kind]) for kind in ("kohya", "plain", "nested"))
    if kohya and not are_read:
        warn(f"with a metadata file, the numbers of {listed(kohya)} are not read as repeats; use --repeats")
    elif kohya:
        say(f"Reading {listed(kohya)} as kohya folders: <repeats>_<caption>.")
        if plain:
            warn(f"kohya would ignore these, which are trained on once an epoch here: {listed(plain)}")
    if numbered := [name for name in plain if NUMBERED_FOLDER.fullmatch(name)]:
        warn(
            f"the number of {listed(numbered)} is taken for a date or an order. For repeats, name a folder like "
            "10_dog, from 1 to 999 with no leading zero, or use --repeats"
        )
    if nested:
        warn(f"repeats are read only from the data folder's own subfolders, and not from {listed(nested)}")
    if not are_read and KOHYA_FOLDER.fullmatch(own_name := root.absolute().name):
        warn(f"with a metadata file, the number of {own_name} is not read as repeats; use --repeats")
