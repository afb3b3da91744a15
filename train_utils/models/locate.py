"""Finding a model's files, on disk or on the Hub."""

from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from huggingface_hub import HfApi, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from ..console import say
from ..errors import TrainingError, summary
from ..options.trial import POCKET

POCKET_MODEL = Path(__file__).parent.parent / "pocket" / "model"
HUB_TIMEOUT = 30


class Contents(NamedTuple):
    names: list[str]
    folder: Path | None = None  # Holds them all: a local folder, or the cache when the Hub cannot be asked.
    commit: str | None = None


def _contents_of(folder: Path) -> Contents:
    paths = [*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")]
    return Contents(sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file()), folder)


@dataclass(frozen=True)
class Repository:
    """A local folder or a Hub repository. The Hub is asked once what it has, and then only for missing files."""

    name: str
    flag: str
    revision: str | None = None
    variant: str | None = None
    cache_dir: str | None = None
    token: str | None = None

    @property
    def local_path(self) -> Path | None:
        path = Path(self.name).expanduser()
        if path.exists():
            return path
        return POCKET_MODEL if self.name == POCKET else None

    @property
    def single_file(self) -> Path | None:
        path = self.local_path
        if path is None or path.is_dir():
            return None
        if path.suffix.lower() != ".safetensors":
            raise TrainingError(f"{self.flag} {path}: a single-file model must be a .safetensors file")
        return path

    @property
    def cache_folder(self) -> Path | None:
        return Path(self.cache_dir).expanduser() if self.cache_dir else None

    def _hub_failure(self, error: Exception) -> TrainingError:
        log_in = "log in with `hf auth login` or pass --hub_token"
        if isinstance(error, GatedRepoError):
            reason = f"is gated: accept its terms at https://huggingface.co/{self.name}, and {log_in}"
        elif isinstance(error, RepositoryNotFoundError):
            reason = (
                f"is not a local folder, and the Hub does not show it: check the name, or if it is private {log_in}"
            )
        elif isinstance(error, RevisionNotFoundError):
            reason = f"has no --revision {self.revision}"
        else:
            reason = (
                f"could not be downloaded, and is not in the cache ({summary(error)}). Check your connection, or give "
                f"{self.flag} a model that is on this machine"
            )
        return TrainingError(f"{self.flag} {self.name} {reason}")

    @cached_property
    def _contents(self) -> Contents:
        if self.local_path:
            return _contents_of(self.local_path)
        is_path = self.name.startswith((".", "/", "~")) or self.name.endswith(".safetensors") or ":" in self.name
        if is_path or self.name.count("/") != 1:
            raise TrainingError(f"{self.flag} {self.name}: no such file or folder")
        try:
            info = HfApi(token=self.token).model_info(self.name, revision=self.revision, timeout=HUB_TIMEOUT)
        except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
            try:  # Whatever filled the cache may have taken other files than we would, so require none.
                cached = snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.cache_folder,
                    local_files_only=True,
                    allow_patterns=[],
                )
            except (OSError, ValueError):
                raise self._hub_failure(error) from error
            return _contents_of(Path(cached))
        return Contents(sorted(file.rfilename for file in info.siblings or ()), commit=info.sha)

    def _on_disk(self, name: str) -> Path | None:
        if folder := self._contents.folder:
            return folder / name
        cached = try_to_load_from_cache(self.name, name, self.cache_folder, self._contents.commit)
        return Path(cached) if isinstance(cached, str) else None

    def fetch(self, name: str) -> Path:
        if path := self._on_disk(name):
            return path
        try:
            return Path(
                hf_hub_download(self.name, name, revision=self.revision, cache_dir=self.cache_folder, token=self.token)
            )
        except GatedRepoError as error:
            raise self._hub_failure(error) from error
        except Exception as error:
            raise TrainingError(f"{self.flag} {self.name}: downloading {name} failed ({summary(error)})") from error

    def configs(self) -> Path:
        """Fetch every config and tokenizer file, and return the folder that holds them."""
        if self._contents.folder:
            return self._contents.folder
        names = [name for name in self._contents.names if name.endswith((".json", "merges.txt"))]
        folders = [self.fetch(name).parents[name.count("/")] for name in names]
        if not folders:
            raise TrainingError(f"{self.flag} {self.name} has no configs; download its .safetensors file and give that")
        return folders[0]

    def _names_of(self, subfolder: str, variant: str | None) -> list[str]:
        """List a subfolder's weight files: safetensors if there are any, else .bin files. Sharded ones are several."""
        inside = [path for path in map(PurePosixPath, self._contents.names) if path.parent == PurePosixPath(subfolder)]
        stem = f"*model.{variant}" if variant else "*model"
        for suffix in ("safetensors", "bin"):
            patterns = (f"{stem}.{suffix}", f"{stem}-0*.{suffix}")
            names = [str(path) for path in inside if any(fnmatch(path.name, pattern) for pattern in patterns)]
            if names:
                return names
        return []

    def weight_names(self, subfolder: str, *, fp16_will_do: bool = False) -> list[str]:
        """Choose a part's weight files, without downloading. As in diffusers, a missing variant takes plain files."""
        if self.variant and not any(f".{self.variant}" in name for name in self._contents.names):
            raise TrainingError(f"{self.flag} {self.name} has no {self.variant} weights; check --variant")
        plain = self._names_of(subfolder, None)
        half = self._names_of(subfolder, "fp16")
        if self.variant:
            preferred = self._names_of(subfolder, self.variant)
        elif fp16_will_do and not all(self._on_disk(name) for name in plain):
            preferred = half  # The smaller download.
        else:
            preferred = plain
        names = preferred or plain or half
        if not names:
            is_cache = self._contents.folder and not self.local_path
            place = "in the cache, and the Hub cannot be reached" if is_cache else "by the usual name; check --variant"
            raise TrainingError(f"{self.flag} {self.name} has no {subfolder or 'model'} weights {place}")
        return names

    def weight_files(self, subfolder: str, *, fp16_will_do: bool = False) -> list[Path]:
        names = self.weight_names(subfolder, fp16_will_do=fp16_will_do)
        half = self._names_of(subfolder, "fp16")
        is_large_download = subfolder == "unet" and not all(map(self._on_disk, names))
        if is_large_download and half and names != half:
            say(
                "Downloading the UNet's full-precision file, which is twice the size of its fp16 one. With "
                "--variant fp16, a run takes the smaller files and starts from their rounded weights."
            )
        return [self.fetch(name) for name in names]
