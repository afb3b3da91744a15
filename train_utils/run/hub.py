"""`--push_to_hub`: the weights and the card, in private unless asked, and never over another's unless asked."""

import glob
from collections.abc import Sequence

from huggingface_hub import HfApi

from ..console import listed, say
from ..errors import TrainingError, summary
from ..options import TrainOptions
from .record import CARD_FILE, RunFiles

CARD_FILES = (CARD_FILE, "validation/before_after.png")


class Upload:
    """Uploads a run's result. Create it before the first step, so that a missing token or wrong name is found early."""

    def __init__(self, opts: TrainOptions, default_name: str, run_id: str) -> None:
        self.opts = opts
        self.api = HfApi(token=opts.hub_token)
        self.commit_title = f"Upload the result of run {run_id[:12]}"  # By it, a resumed run knows its own upload.
        name = opts.hub_model_id or default_name
        try:
            self.repository: str = self.api.create_repo(name, private=not opts.hub_public_repo, exist_ok=True).repo_id
            self._check_repository()
        except TrainingError:
            raise
        except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
            raise TrainingError(
                f"--push_to_hub cannot create {name}; try `hf auth login` ({summary(error)})"
            ) from error

    def _check_repository(self) -> None:
        """Refuse a repository that is public or in use. Creating one that exists changes nothing about it."""
        info = self.api.model_info(self.repository)
        self.is_private = bool(info.private)
        if not (self.is_private or self.opts.hub_public_repo):
            raise TrainingError(
                f"{self.repository} exists and is public; choose another --hub_model_id, or pass --hub_public_repo"
            )
        files = info.siblings or ()
        names = [file.rfilename for file in files if file.rfilename != ".gitattributes"]
        if names and not self.opts.overwrite_hub_repo and not self._last_commit_is_ours():
            raise TrainingError(
                f"{self.repository} already holds {listed(names, 3)}; choose another --hub_model_id, or pass "
                "--overwrite_hub_repo to replace its card and weights"
            )

    def _last_commit_is_ours(self) -> bool:
        return self.api.list_repo_commits(self.repository)[0].title == self.commit_title

    def send(self, files: RunFiles, weights: Sequence[str]) -> None:
        """Upload the card and `weights`, which are files or folders. Of a folder, only what the run wrote is sent."""
        results = [entry.path for entry in files.files("result")]
        patterns = [glob.escape(name) for name in CARD_FILES if files.owns(name)]
        for name in weights:
            recorded = [glob.escape(path) for path in results if path.startswith(f"{name}/")]
            patterns += recorded or [glob.escape(name), f"{glob.escape(name)}/*"]
        try:
            self._check_repository()  # Hours have passed.
            self.api.upload_folder(
                repo_id=self.repository,
                folder_path=files.folder,
                allow_patterns=patterns,
                commit_message=self.commit_title,
            )
        except Exception as error:
            raise TrainingError(
                f"the upload failed, but the weights are safe in {files.folder} ({summary(error)})"
            ) from error
        say(f"Uploaded to {self.repository}, which is {'private' if self.is_private else 'public'}.")
