"""`--push_to_hub`: the weights and the card, and nothing else."""

from pathlib import Path

from huggingface_hub import HfApi

from .. import ranks
from ..console import say
from ..errors import TrainingError, summary
from ..options import TrainOptions

CARD_FILES = ("README.md", "validation/before_after.png")


def create_repository(opts: TrainOptions) -> str | None:
    """At the start, so that a missing token is found before the night's work."""
    if not ranks.is_main():
        return None
    name = opts.hub_model_id or Path(opts.output_dir).resolve().name
    try:
        return (
            HfApi(token=opts.hub_token).create_repo(name, private=opts.hub_private_repo or None, exist_ok=True).repo_id
        )
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise TrainingError(f"--push_to_hub cannot create {name}; try `hf auth login` ({summary(error)})") from error


def upload(opts: TrainOptions, repository: str, folder: Path, weights: list[str]) -> None:
    patterns = [f"{name}/*" if (folder / name).is_dir() else name for name in (*weights, *CARD_FILES)]
    try:
        HfApi(token=opts.hub_token).upload_folder(repo_id=repository, folder_path=folder, allow_patterns=patterns)
    except Exception as error:
        raise TrainingError(f"the upload failed, but the weights are safe in {folder} ({summary(error)})") from error
    say(f"Uploaded to {repository}")
