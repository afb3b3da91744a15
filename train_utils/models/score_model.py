"""A pretrained model that judges images. It runs on the CPU in fp32, so it takes no VRAM and scores alike anywhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import transformers

from ..errors import TrainingError, summary
from ..files import cache_root, hash_values
from ..options import TrainOptions
from .file_hashes import FileHashes
from .locate import Repository
from .weight_files import read_config

WORKING_BYTES = 100 << 20  # For one image at a time.


class ScoreModel:
    """Creating it downloads the model that `option` names. The weights load on first use."""

    option: str
    title: str  # In lower case, it is the `model_type` of the model's config.

    def __init__(self, options: TrainOptions) -> None:
        name = getattr(options, self.option)
        self.label = f"--{self.option} {name}"
        repository = Repository(name, f"--{self.option}", cache_dir=options.cache_dir, token=options.hub_token)
        self.folder = repository.configs()
        config = self.folder / "config.json"
        model_type = str(read_config(config).get("model_type")) if config.is_file() else ""
        if model_type.split("_")[0] != self.title.lower():
            raise TrainingError(f"{self.label} is not a {self.title} model in transformers' layout")
        files = repository.weight_files("")
        hashes = FileHashes.for_cache_keys(cache_root(options.encoding_cache_dir, options.cache_dir))
        self.identity = hash_values([hashes.of(path) for path in files])
        self.bytes = sum(path.stat().st_size for path in files) + WORKING_BYTES

    def _load(self, kind: Any, **arguments: Any) -> Any:
        transformers.logging.disable_progress_bar()
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # It warns of token ids in SigLIP's config, which are never used.
        try:
            with torch.random.fork_rng(devices=[]):  # A script may use the global generator.
                return kind.from_pretrained(self.folder, **arguments)
        except Exception as error:  # Its loaders' errors share no base class.
            raise TrainingError(f"{self.label} cannot be loaded ({summary(error)})") from error
        finally:
            transformers.logging.set_verbosity(verbosity)

    @cached_property
    def _model(self) -> Any:
        return self._load(transformers.AutoModel, dtype=torch.float32).eval()

    @contextmanager
    def _running(self) -> Iterator[Any]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield self._model
