"""A stand-in for the three calls that the notebook makes to Colab. Folders in the working directory are the outside.

`cloud` is the user's Drive before it is mounted, `to-upload` has the files that they choose, and `downloads` is their
browser's.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace


def _mount(mountpoint):
    if not Path(mountpoint).exists():
        Path("cloud").rename(mountpoint)


def _upload(target_dir=""):
    shutil.copytree("to-upload", target_dir, dirs_exist_ok=True)


def _download(filename):
    Path("downloads").mkdir(exist_ok=True)
    shutil.copy(filename, "downloads")


drive = SimpleNamespace(mount=_mount)
files = SimpleNamespace(upload=_upload, download=_download)
