"""One live run in an output folder."""

from pathlib import Path

from filelock import FileLock, Timeout

from ..console import warn
from ..errors import TrainingError

LOCK_FILE = ".training.lock"


class OutputLock:
    """Locks an output folder. The system frees the lock when its process dies, so a killed run can resume at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder.resolve() / LOCK_FILE
        self._lock = FileLock(self.path, blocking=False, thread_local=False, is_singleton=True, fallback_to_soft=False)
        self._has_tried = False

    def exists(self) -> bool:
        return self.path.exists()

    def acquire(self) -> None:
        if self._has_tried:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise TrainingError(
                f"another run is still writing to {self.folder}; stop it, or choose another --output_dir"
            ) from None
        except OSError as error:  # Some network file systems have no locks.
            warn(f"{self.folder} cannot be locked ({error.strerror}); make sure that no other run writes to it")
        self._has_tried = True

    def release(self) -> None:
        self._lock.release(force=True)
