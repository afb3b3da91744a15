"""How some weights were trained: by their own header first, and then by the run whose folder they lie in."""

from pathlib import Path
from typing import Any

from ..formats.header import Header
from .checkpoint_folders import state_of
from .output_folder import run_folder_of
from .unrecorded_folders import config_in

FILES = "[!.]*.safetensors"
OF_THE_OBJECTIVE = ("prediction_type", "zero_terminal_snr", "flow_shift", "latent_scale", "latent_offset")


def _header_of(path: Path) -> Header | None:
    """The file's header, if it states an objective. For a folder, that of the first file in it that does."""
    files = [path] if path.is_file() else [*sorted(path.glob(FILES)), *sorted(path.glob(f"embeddings/{FILES}"))]
    files = [file for file in files if file.suffix.lower() == ".safetensors"]  # torch's own files have no header.
    return next((header for header in map(Header, files) if header.prediction()), None)


def _with_objective(options: dict[str, Any], header: Header) -> dict[str, Any]:
    """The header wins, since the folder's config may be a later run's."""
    prediction_type = header.prediction_type
    options = options | header.numeric_options()
    if prediction_type in ("v_prediction", "flow"):
        options["prediction_type"] = prediction_type
        if "ss_zero_terminal_snr" in header.metadata or header.has_zero_terminal_snr:
            options["zero_terminal_snr"] = header.has_zero_terminal_snr
    elif options.get("prediction_type") in ("v_prediction", "flow"):
        del options["prediction_type"]
        options["zero_terminal_snr"] = False
    return options


def options_of(path: Path) -> dict[str, Any]:
    """The options that a weights file or folder was trained with. Someone else's file gives at most its objective."""
    run = run_folder_of(path)
    options = config_in(run) if run else {}
    if run and path.resolve() == run:
        return options

    folder = path if path.is_dir() else path.parent
    if run and (state := state_of(folder)):  # A checkpoint has the options of its own time.
        return {name: value for name, value in state["options"].items() if value is not None}

    header = _header_of(path)
    return _with_objective(options, header) if header else options


def declared_scheduler_of(path: Path) -> dict[str, Any] | None:
    """The config of the scheduler that the script declared for these weights, if it declared one."""
    header = _header_of(path) if path.exists() else None
    return header.declared_scheduler() if header else None
