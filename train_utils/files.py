"""Writing files whole or not at all, reading people's text files, and content hashes."""

import hashlib
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath

import psutil
import xxhash
from huggingface_hub.constants import HF_ASSETS_CACHE
from PIL import Image, PngImagePlugin
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .errors import TrainingError

PARTIAL = ".partial-"
RETRY_PAUSES = (0.05, 0.2, 0.75, 2, 4, 8, 15)  # Seconds; a scan of a large checkpoint takes a while.


def _real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def lies_in(path: str | Path, folder: str | Path) -> bool:
    """Whether `path` is inside `folder` or is that folder, however either is spelt."""
    return _real_path(path).is_relative_to(_real_path(folder))


def check_path(flag: str, location: str) -> Path:
    """Return `location` as a path. It need not exist, but the system must be able to look for it."""
    try:
        path = Path(location).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except RuntimeError as error:
        raise TrainingError(f"{flag} {location}: there is no such home folder; write ./{location}") from error
    except (OSError, ValueError) as error:
        raise TrainingError(f"{flag} {location}: {getattr(error, 'strerror', error)}") from error
    return path


def cache_root(encoding_cache_dir: str | None, cache_dir: str | None) -> Path:
    return Path(encoding_cache_dir or Path(cache_dir or HF_ASSETS_CACHE, "train_utils")).expanduser()


def _with_retries(action: Callable[[], object], tries: int | None = None) -> None:
    """Run `action`, and on Windows try again while it is refused.

    Windows refuses to move or delete what is open, and virus scanners open every new file for a moment.
    """
    if platform.system() == "Windows":
        for pause in RETRY_PAUSES[:tries]:
            with suppress(PermissionError):
                action()
                return
            time.sleep(pause)
    action()


def rename(path: Path, target: Path, tries: int | None = None) -> Path:
    """Move `path` to `target`. A file replaces any that has that name."""
    _with_retries(lambda: path.replace(target), tries)
    return target


def _is_on_google_drive(path: Path) -> bool:
    """Whether it lies in Colab's mount of Drive."""
    if platform.system() != "Linux":
        return False
    mounts = psutil.disk_partitions(all=True)
    return any(lies_in(path, mount.mountpoint) for mount in mounts if mount.fstype == "fuse.drive")


def _empty_files_in(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file() and not file.is_symlink():
            os.truncate(file, 0)


def remove(path: Path, tries: int | None = None) -> None:
    """Delete a file or folder, if it exists. `tries` cuts the wait for a folder that is in use."""
    if path.is_dir() and not path.is_symlink():
        # Never half-deleted under its own name.
        doomed = rename(path, path.with_name(f"{PARTIAL}{uuid.uuid4().hex}"), tries)
        if _is_on_google_drive(doomed):  # Its trash counts against the quota, which old checkpoints would fill.
            _empty_files_in(doomed)
        _with_retries(lambda: shutil.rmtree(doomed))
    else:
        _with_retries(lambda: path.unlink(missing_ok=True))


def link_or_copy(path: Path, target: Path) -> None:
    """Give a large file a second name, which takes no room where the file system has hard links."""
    try:
        os.link(path, target)
    except OSError:
        shutil.copyfile(path, target)


def is_reserved_on_windows(name: str) -> bool:
    return re.fullmatch(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", name, re.IGNORECASE) is not None


def check_name(flag: str, path: str) -> None:
    """On Windows, refuse a name that it does not allow. The run may create the path only after its slow stages."""
    if platform.system() != "Windows":
        return
    windows_path = PureWindowsPath(path)
    parts = windows_path.parts[1:] if windows_path.anchor else windows_path.parts
    for part in parts:
        forbidden = re.search(r'[<>:"|?*\x00-\x1f]|[ .]$', part)
        if forbidden and part != "..":
            raise TrainingError(f"{flag} {path!r}: Windows does not allow {forbidden[0]!r} there")
        if is_reserved_on_windows(part):
            raise TrainingError(f"{flag} {path!r}: Windows reserves the name {part}")


def flush_to_disk(path: Path) -> None:
    files = path.rglob("*") if path.is_dir() else [path]
    for file in files:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path, for a file or folder that becomes `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        yield scratch
        if durable:
            flush_to_disk(scratch)
        if scratch.is_dir():
            remove(path)
        rename(scratch, path)
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_png(path: Path, image: Image.Image, **notes: str) -> None:
    texts = PngImagePlugin.PngInfo()
    for key, text in notes.items():
        if text:
            texts.add_text(key, text)
    with atomic(path, durable=False) as scratch:
        image.save(scratch, format="PNG", pnginfo=texts)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None, *, durable: bool = True
) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path, durable=durable) as scratch:
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        try:
            save_file(on_host, scratch, {"format": "pt", **(metadata or {})})
        except SafetensorError as error:
            raise TrainingError(f"cannot write {path}: {error}") from error
        with suppress(OSError):  # Not every file system has modes.
            scratch.chmod(usual_mode)  # safetensors lets only the owner read, whatever the umask.


def read_text(path: str | Path) -> str:
    advice = f"{path} is not UTF-8 text; save it again as UTF-8"
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise TrainingError(advice) from error
    if "\0" in text:
        raise TrainingError(advice)
    return text


def stamp_of(path: str | Path) -> tuple[int, int, int]:
    """Return a value that changes with the file. Its ctime also shows a copy that kept the modification time."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_values(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(values).encode())


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def free_bytes(folder: Path) -> int:
    """Return the free space on the disk where `folder` is, or will be."""
    nearest_existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(nearest_existing).free
