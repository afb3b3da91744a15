"""Between the kernel and the user's browser: uploads, pages and downloads."""

import html
import os
import sys
from pathlib import Path
from urllib.parse import quote

from .commands import CellError

FRAME_STYLE = "width: 100%; height: 900px; border: 1px solid #8886; background: Canvas"


def is_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def is_colab() -> bool:
    """Kaggle's image is made from Colab's, so it has that module too, where it does not work."""
    return "google.colab" in sys.modules and not is_kaggle()


def _show(markup: str) -> None:
    from IPython.display import display

    display({"text/html": markup}, raw=True)


def framed(page: str) -> str:
    """A whole page as one element, whose styles and scripts cannot reach the notebook."""
    # Its links are to files that the browser cannot reach. The sandbox opens no new window, so this disables them.
    source = html.escape(f'{page}<base target="_blank">')
    return f'<iframe sandbox="allow-scripts" style="{FRAME_STYLE}" srcdoc="{source}"></iframe>'


def show_page(path: Path) -> None:
    _show(framed(path.read_text("utf-8")))


def upload(folder: Path) -> None:
    """Ask for files, and put them in `folder`."""
    if not is_colab():
        raise CellError(
            "Set PHOTOS to a folder or a ZIP file. On Kaggle, upload them as a dataset, and copy its path from the "
            "Input panel."
        )
    from google.colab import files

    files.upload(target_dir=str(folder))


def download(path: Path) -> None:
    if is_colab():
        from google.colab import files

        files.download(str(path))
    elif path.is_relative_to(Path.cwd()):  # Jupyter serves only what lies there.
        address = quote(path.relative_to(Path.cwd()).as_posix())
        _show(f'<a href="{address}" target="_blank" download>Download {html.escape(path.name)}</a>')
