"""Archives in a data folder. They are not read and nothing may be written there, so the user is told how to unpack."""

import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..console import shell_command
from ..errors import TrainingError
from .listing import ARCHIVE_SUFFIXES, IMAGES, JUNK, SHARD_SUFFIXES, Listing, suffix_of

LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Archive:
    name: str  # In the listing.
    path: Path
    target: Path  # The folder to unpack it into.

    def instruction(self) -> str:
        with self.path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                return f"{self.path} is only Git's pointer to it; first run `git lfs pull` in {self.path.parent}"
        module = "tarfile" if self.name.endswith(SHARD_SUFFIXES) else "zipfile"
        if module == "tarfile" or zipfile.is_zipfile(self.path):
            return shell_command(["python", "-m", module, "-e", str(self.path), str(self.target)])
        if suffix_of(self.name) == ".zip":
            return f"{self.path} is damaged or cut short; download it again"
        return f"unpack {self.path} into {self.target} with 7-Zip or the like"


def _images_in_zip(path: Path) -> list[str] | None:
    """The names of its images, or None if it cannot be read as a ZIP file."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if suffix_of(name) in IMAGES]
    except (zipfile.BadZipFile, OSError):
        return None
    return [name for name in names if not any(map(JUNK.fullmatch, name.split("/")))]


def _if_packed(name: str, listing: Listing) -> Archive | None:
    """The archive of this name, unless it has no images or they seem to lie beside it already."""
    path = Path(listing.files[name])
    own_folder = PurePosixPath(name.removesuffix(".gz")).with_suffix("")
    images = _images_in_zip(path)
    if images == [] or any(image.startswith(f"{own_folder}/") for image in listing.images):
        return None
    if images and all(str(own_folder.parent / image) in listing.files for image in images):
        return None
    # Each gets a folder of its own name, since images.zip and masks.zip may both hold 0.png.
    brings_that_folder = images and all(image.startswith(f"{own_folder.name}/") for image in images)
    return Archive(name, path, path.parent if brings_that_folder else path.with_name(own_folder.name))


def packed_archives(listing: Listing, suffixes: tuple[str, ...] = ARCHIVE_SUFFIXES) -> list[Archive]:
    """The archives that may hold images which are not in the folder yet."""
    archives = (_if_packed(name, listing) for name in listing.files if name.lower().endswith(suffixes))
    return [archive for archive in archives if archive]


def how_to_unpack(archives: list[Archive]) -> str:
    return "Unpack them, then start again:" + "".join(f"\n  {archive.instruction()}" for archive in archives)


def refuse_packed(listing: Listing, problem: str) -> None:
    """Stop over `problem`, which is that images are missing, if archives may hold them."""
    if archives := packed_archives(listing):
        raise TrainingError(f"{problem}, and archives are not read. {how_to_unpack(archives)}")
