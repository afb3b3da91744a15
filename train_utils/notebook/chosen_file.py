"""A command for the notebook: it prints the path of the file that ComfyUI should get from a run's folder."""

import sys
from pathlib import Path

from ..console import clear_errors
from ..errors import TrainingError
from ..run.output_folder import read_record
from ..run.results import result_at, result_of_step


def chosen_file(folder: Path) -> Path:
    """The weights that the scores chose, or else the final ones, or else a stopped run's newest snapshot."""
    record = read_record(folder)
    choice = record.choice()
    result = result_of_step(record, choice["step"]) if choice else None
    result = result or result_at(folder)
    if result.file is None and (snapshots := record.snapshots()):
        result = result_at(snapshots[max(snapshots)])
    if result.file is None or not result.file.is_file():
        raise TrainingError(f"{folder} holds no LoRA yet; run the cell that trains")
    return result.file


if __name__ == "__main__":
    with clear_errors():
        print(chosen_file(Path(sys.argv[1])))
