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
MASK_WORDS = "masks?|depth|canny|edges|controls?|conditioning"  # Control maps count as masks here.
MASK_FOLDER = re.compile(rf"({MASK_WORDS})([-_ ]?(images|maps))?", re.IGNORECASE)
MASK_ENDING = re.compile(rf"[-_.]({MASK_WORDS})$", re.IGNORECASE)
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
    if "/" in name and CLASS_IMAGE.fullmatch(path.name):
        return str(path.parent), "generated class images"
    return None


def check_is_one_dataset(listing: Listing, *, reads_repeats: bool) -> None:
    """Refuse a project's root, such as the kohya GUI's with img/, reg/ and model/."""
    runs = _runs_in(listing)
    # Images have one role if they share a folder and a kind of name, so one of them stands for all.
    representatives = {}
    for name in listing.images:
        folder, _, file = name.rpartition("/")
        representatives[folder, bool(CLASS_IMAGE.fullmatch(file))] = name
    roles = {name: _other_role(name, runs) for name in representatives.values()}
    subject = [PurePosixPath(name) for name, role in roles.items() if role is None]
    others = dict(role for role in roles.values() if role)
    tops = sorted({path.parts[0] if len(path.parts) > 1 else "" for path in subject})
    choice = f"give {listing.root / tops[0]} as the data folder" if len(tops) == 1 and tops[0] else None
    if subject and others:
        meanings = ", and ".join(f"{folder} could be more of the subject or {role}" for folder, role in others.items())
        raise TrainingError(
            f"in {listing.root}, {meanings}. To leave such images out, {choice or 'move them out of the data folder'}; "
            "to train on them, rename them or their folder"
        )
    has_nested_repeats = any(len(path.parts) > 2 and KOHYA_FOLDER.fullmatch(path.parts[1]) for path in subject)
    if reads_repeats and tops == ["img"] and has_nested_repeats:
        raise TrainingError(f"{listing.root} is a kohya project, whose repeats would be lost here; {choice}")


def _is_mask_or_control(listing: Listing, name: str, plain_stems: set[str]) -> bool:
    """Whether it is a mask or control map of another image. One with a caption may be a photo of a mask."""
    path = without_suffix(name)
    if ONETRAINER_ENDING.search(path):
        return True
    base = MASK_ENDING.sub("", path)
    if in_mask_folder(name):
        return stem_of(name) in plain_stems or base.rpartition("/")[2] in plain_stems
    is_beside_its_image = base != path and bool(listing.images_with_stem(base) or base in listing.files)
    return is_beside_its_image and not any(listing.find(path + suffix) for suffix in CAPTION_SUFFIXES)


def in_mask_folder(name: str) -> bool:
    folders = name.split("/")[:-1]
    return any(MASK_FOLDER.fullmatch(folder) for folder in folders)


def masks_and_controls_in(listing: Listing, request: Request) -> set[str]:
    """Find the images that are named as masks or control maps of others, unless the request is to train on those."""
    if request.mask_like_files == "train":
        labels = {name for name in listing.images if ONETRAINER_ENDING.search(without_suffix(name))}
        return labels if request.wants_masks else set()
    plain_stems = {stem_of(name) for name in listing.images if not in_mask_folder(name)}
    return {name for name in listing.images if _is_mask_or_control(listing, name, plain_stems)}


def mask_kind(name: str) -> str:
    """The words that mark it as a mask or control map, and its file type. One tool wrote all the files of a kind."""
    *folders, stem = without_suffix(name).lower().split("/")
    words = [folder for folder in folders if MASK_FOLDER.fullmatch(folder)]
    return " ".join([*words, *MASK_ENDING.findall(stem), suffix_of(name)])


def could_be_a_photo(path: str, kind: str) -> bool:
    try:
        image = on_background(decode(read_bytes(LocalImage(path)), path, apply_profile=False), "black")
    except TrainingError:
        return False  # Nothing could be trained on it either way.
    if has_colour(image):
        return True
    return "depth" not in kind and not is_two_toned(image)


def check_masks_are_not_photos(listing: Listing, masks_and_controls: Collection[str]) -> None:
    """Refuse masks that look like photos. A name does not tell the mask of face.jpg from a photo of a face mask."""
    by_kind = defaultdict(list)
    for name in sorted(masks_and_controls):
        if not ONETRAINER_ENDING.search(without_suffix(name)):  # Nobody names a photo so.
            by_kind[mask_kind(name)].append(name)
    doubtful = []
    for kind, names in by_kind.items():
        stride = math.ceil(len(names) / MOST_LOOKED_AT)
        doubtful += [name for name in names[::stride] if could_be_a_photo(listing.files[name], kind)]
    if doubtful:
        raise TrainingError(
            f"in {listing.root}, {listed(doubtful)} could be a photo to train on or, by the name, the mask or control "
            "map of another image. Pass --mask_like_files train for photos, or --mask_like_files skip for masks"
        )


def kohya_folder(name: str) -> re.Match[str] | None:
    """Match an image's top folder as kohya's <repeats>_<caption>, which are the match's two groups."""
    return KOHYA_FOLDER.fullmatch(name.split("/")[0]) if "/" in name else None


def has_no_repeats(name: str) -> bool:
    return "/" in name and name.startswith("0_")


def check_numbers_are_repeats(root: Path, images: Collection[str]) -> None:
    """Refuse subfolders whose numbers may only put them in order, as 0_front, 1_side and 2_back do."""
    folders = {name.partition("/")[0] for name in images if "/" in name}
    matches = [NUMBERED_FOLDER.fullmatch(folder) for folder in folders]
    numbered = sorted((int(match[1]), match[0]) for match in matches if match)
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


def kohya_root(root: Path, images: Collection[str], request: Request) -> re.Match[str] | None:
    """Match the data folder's own name as <repeats>_<caption>, unless its subfolders give theirs."""
    if request.folder_repeats != "auto" or any(map(kohya_folder, images)):
        return None
    return KOHYA_FOLDER.fullmatch(composed(os.path.basename(os.path.abspath(root))))


def _folders_by_kind(images: list[str]) -> tuple[list[str], list[str], list[str]]:
    """List the top folders that are named as kohya's, the other top folders, and deeper ones named as kohya's."""
    kohya = set()
    plain = set()
    nested = set()
    one_image_per_folder = {name.rpartition("/")[0]: name for name in images}
    for name in one_image_per_folder.values():
        *parts, _ = name.split("/")
        if kohya_folder(name):
            kohya.add(parts[0])
        else:
            plain.add(parts[0] if parts else "loose images")
        for depth in range(1, len(parts)):
            if KOHYA_FOLDER.fullmatch(parts[depth]):
                nested.add("/".join(parts[: depth + 1]))
    return sorted(kohya), sorted(plain), sorted(nested)


def explain_repeats(root: Path, images: list[str], *, are_read: bool) -> None:
    """Say how each folder that kohya would read as <repeats>_<caption> is read here."""
    kohya, plain, nested = _folders_by_kind(images)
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
    root_name = root.absolute().name
    if not are_read and KOHYA_FOLDER.fullmatch(root_name):
        warn(f"with a metadata file, the number of {root_name} is not read as repeats; use --repeats")
