"""Which of a folder's images are the subject. Masks, class images and another run's samples are not."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from ..console import listed, say, warn
from ..errors import TrainingError
from .listing import CAPTION_SUFFIXES, Listing, stem_of, without_suffix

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


def check_is_one_dataset(listing: Listing) -> None:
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
    if tops == ["img"] and any(len(path.parts) > 2 and KOHYA_FOLDER.fullmatch(path.parts[1]) for path in subject):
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


def guides_in(listing: Listing) -> set[str]:
    plain_stems = {stem_of(name) for name in listing.images if not _in_guide_folder(name)}
    return {name for name in listing.images if _is_guide(listing, name, plain_stems)}


def kohya_folder(name: str) -> re.Match[str] | None:
    """Its groups are the repeats and the caption."""
    return KOHYA_FOLDER.fullmatch(name.split("/")[0]) if "/" in name else None


def has_no_repeats(name: str) -> bool:
    return "/" in name and name.startswith("0_")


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
    if not kohya and (match := KOHYA_FOLDER.fullmatch(root.absolute().name)):
        warn(
            f"the data folder's own name, {match[0]}, gives neither repeats nor a caption; give its parent, "
            f"{root.absolute().parent}, or pass --repeats {match[1]}"
        )
