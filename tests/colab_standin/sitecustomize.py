"""In each process of a stand-in runtime, the folder STANDIN_DRIVE is a Drive mount with no links and no locks."""

import errno
import fcntl
import os
from pathlib import Path
from types import SimpleNamespace

import psutil

DRIVE = os.environ["STANDIN_DRIVE"]


def _refused_on_drive(function, path_of):
    def checked(*arguments, **options):
        if Path(path_of(*arguments)).resolve().is_relative_to(DRIVE):
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        return function(*arguments, **options)

    return checked


os.link = _refused_on_drive(os.link, lambda _, target: target)
os.symlink = _refused_on_drive(os.symlink, lambda _, target, *__: target)
fcntl.flock = _refused_on_drive(fcntl.flock, lambda descriptor, _: f"/proc/self/fd/{descriptor}")
psutil.disk_partitions = lambda all: [SimpleNamespace(mountpoint=DRIVE, fstype="fuse.drive")]
