"""`--push_to_hub`: the weights and the card, and nothing else."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi

from .. import ranks
from ..console import say
from ..errors import TrainingError, summary
from ..options.groups import HubOptions

CARD_FILES = ("README.md", "validation/before_after.png")


@dataclass(frozen=True, kw_only=True)
class UploadOptions(HubOptions):
    hub_token: str | None


def create_repository(opts: UploadOptions, folder: Path) -> str | None:
    """Before the first step, so that a missing token is found before the night's work."""
    if not ranks.is_main():
        return None
    name = opts.hub_model_id or folder.resolve().name
    try:
        return (
            HfApi(token=opts.hub_token).create_repo(name, private=opts.hub_private_repo or None, exist_ok=True).repo_id
        )
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise TrainingError(f"--push_to_hub cannot create {name}; try `hf auth login` ({summary(error)})") from error


def upload(opts: UploadOptions, repository: str, folder: Path, weights: list[str]) -> None:
    patterns = [f"{name}/*" if (folder / name).is_dir() else name for name in (*weights, *CARD_FILES)]
    try:
        HfApi(token=opts.hub_token).upload_folder(repo_id=repository, folder_path=folder, allow_patterns=patterns)
    except Exception as error:
        raise TrainingError(f"the upload failed, but the weights are safe in {folder} ({summary(error)})") from error
    say(f"Uploaded to {repository}")
