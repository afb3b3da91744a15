"""What to say when a newer library has changed something that we cannot do without."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from ..errors import TrainingError, summary

TESTED = {"accelerate": "1.16.0", "peft": "0.22.0", "torch": "2.13.0"}  # As in requirements.txt.


def has_changed(package: str, detail: str) -> TrainingError:
    return TrainingError(
        f"{package} {version(package)} has changed something that these scripts rely on ({detail}). Update the "
        f"scripts, or install the tested version: pip install {package}=={TESTED[package]}"
    )


@contextmanager
def relying_on(package: str) -> Iterator[None]:
    """Around code that uses nothing but `package`'s private names, or as its decorator."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise has_changed(package, summary(error)) from error


@contextmanager
def importing_from(package: str) -> Iterator[None]:
    """Around imports of its inner modules. They run before any `clear_errors`, so this ends the program itself."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != package:  # Another package is broken, and no version would help.
            raise
        raise SystemExit(f"error: {has_changed(package, summary(error))}") from None
