"""How some weights were trained: by their own header first, and then by the run whose folder they lie in."""

from pathlib import Path
from typing import Any

from ..formats.header import Header
from .checkpoint_folders import state_of
from .output_folder import run_folder_of
from .unrecorded_folders import config_in


def _header_of(path: Path) -> Header | None:
    """For a folder, that of the first file in it that states a prediction type."""
    files = [path] if path.is_file() else sorted(path.glob("[!.]*.safetensors"))
    return next((header for header in map(Header, files) if header.prediction()), None)


def options_of(path: Path) -> dict[str, Any]:
    """For a weights file or folder. Someone else's file gives at most its prediction type."""
    run = run_folder_of(path)
    options = config_in(run) if run else {}
    if run and path.resolve() == run:
        return options

    folder = path if path.is_dir() else path.parent
    if run and (state := state_of(folder)):  # A checkpoint has the options of its own time.
        return {name: value for name, value in state["options"].items() if value is not None}

    if header := _header_of(path):
        kind, _ = header.prediction() or ("", "")
        if kind == "v_prediction":
            options["prediction_type"] = kind
            if "ss_zero_terminal_snr" in header.metadata or header.has_zero_terminal_snr:
                options["zero_terminal_snr"] = header.has_zero_terminal_snr
        elif options.get("prediction_type") == "v_prediction":  # The folder's config is a later run's.
            del options["prediction_type"]
            options["zero_terminal_snr"] = False
    return options
