"""Getting the user's photos into a folder: from an upload, a ZIP file, or a folder that has them already."""

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from . import browser
from .commands import CellError


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:  # The last is for a password or an unknown method.
        raise CellError(f"{archive.name} cannot be unpacked ({error}). Give a plain ZIP file, or a folder.") from None


def folder_with(photos: Path) -> Path:
    """The folder itself, or a ZIP file's content on the runtime's own disk."""
    if photos.is_dir():
        return photos
    if not photos.exists():
        raise CellError(f"PHOTOS: there is no {photos}")
    folder = Path(tempfile.mkdtemp(prefix="photos-"))
    _unpack(photos, folder)
    return folder


def upload_to(folder: Path) -> None:
    """Ask for photos or ZIP files. `folder` appears only when it has them all, so a broken upload is asked again."""
    partial = folder.with_name(f".partial-{folder.name}")
    with tempfile.TemporaryDirectory() as scratch:
        browser.upload(Path(scratch))
        uploaded = list(Path(scratch).iterdir())
        if not uploaded:
            raise CellError("Nothing was uploaded. Run this cell again, and choose your photos.")
        for file in uploaded:
            if file.suffix.lower() == ".zip":
                _unpack(file, file.with_suffix(""))
                file.unlink()
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(scratch, partial, copy_function=shutil.copyfile)
    partial.rename(folder)
