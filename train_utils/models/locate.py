"""Finding a model's files, on disk or on the Hub."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download

from ..errors import TrainingError, summary

POCKET_MODEL = Path(__file__).parent.parent / "pocket" / "model"


@dataclass(frozen=True)
class Repository:
    """A local folder or a Hub repository. Only the files asked for are downloaded."""

    name: str
    flag: str
    revision: str | None = None
    variant: str | None = None
    cache_dir: str | None = None
    token: str | None = None

    @property
    def local_path(self) -> Path | None:
        path = Path(self.name).expanduser()
        return path if path.exists() else POCKET_MODEL if self.name == "pocket" else None

    @property
    def single_file(self) -> Path | None:
        path = self.local_path
        if path is None or path.is_dir():
            return None
        if path.suffix.lower() != ".safetensors":
            raise TrainingError(f"{self.flag} {path}: a single-file model must be a .safetensors file")
        return path

    def fetch(self, *patterns: str) -> Path:
        if self.local_path:
            return self.local_path
        if self.name.startswith((".", "/", "~")) or self.name.count("/") != 1 or self.name.endswith(".safetensors"):
            raise TrainingError(f"{self.flag} {self.name}: no such file or folder")
        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.cache_dir,
                    token=self.token,
                    allow_patterns=list(patterns),
                )
            )
        except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
            raise TrainingError(
                f"{self.flag} {self.name} is not a local folder, and neither the Hub nor its cache has it "
                f"({summary(error)})"
            ) from error

    def configs(self) -> Path:
        return self.fetch("*.json", "*/merges.txt")

    def weight_files(self, subfolder: str) -> list[Path]:
        """Safetensors if there are any, else .bin files. Several if the weights are sharded."""
        prefix, variant = f"{subfolder}/" if subfolder else "", f".{self.variant}" if self.variant else ""
        for suffix in ("safetensors", "bin"):
            patterns = [f"*model{variant}.{suffix}", f"*model{variant}-0*.{suffix}"]
            folder = self.fetch(*(prefix + pattern for pattern in patterns)) / subfolder
            if files := sorted(f for f in folder.glob("[!.]*") if any(fnmatch(f.name, p) for p in patterns)):
                return files
        raise TrainingError(
            f"{self.flag} {self.name} has no weights named {prefix}*model{variant}.safetensors; check --variant"
        )
