"""A given ControlNet or T2I-Adapter, as a diffusers folder or as one file. It loads whole or not at all."""

from pathlib import Path
from typing import Any

import diffusers

from ..console import counted, listed
from ..errors import TrainingError, summary
from ..formats import quantized
from ..formats.side_models import TITLES, SideKind, StoredNames, side_kind, title_of, unsupported_control
from .locate import Repository
from .side_configs import Config, Host, measured_config, misfit
from .weight_files import building_skeleton, folder_reader, read_config, shapes_in

CONFIG_FILE = "config.json"
USUAL_STEM = "diffusion_pytorch_model"
NOT_WEIGHTS = (*quantized.SCALES, "scaled_fp8", "comfy_quant", "input_scale", "scale_input")  # They describe fp8 ones.
MOST_NAMED = 3


class SideModel:
    """Creating it checks the model against `host` by its config and its tensors' shapes, and reads no weights.

    `label` is how messages name it.
    """

    def __init__(self, kind: SideKind, repository: Repository, host: Host, label: str) -> None:
        self.kind = kind
        self._host = host
        self._label = label

        self.path = repository.single_file or repository.configs()
        config = self._stated_config()
        if config:  # Before any weights are downloaded.
            self._check_config(config)
        self._files = self._weight_files(repository)
        self._shapes = shapes_in(self._files)
        self._check_kind()
        quantized.check_scheme(self._files[0], self._shapes)

        if not config:
            config = measured_config(kind, self._shapes, host)
            self._check_config(config)
        self.config = config
        self._stored_name = StoredNames(kind, self._shapes, host.unet)
        self._check_tensors()

    def _refusal(self, reason: str) -> TrainingError:
        return TrainingError(f"{self._label} {reason}")

    def _stated_config(self) -> Config | None:
        """A folder's config. A file has the one beside it only under diffusers' name: it may lie among many others."""
        if self.path.is_file():
            beside = self.path.with_name(CONFIG_FILE)
            is_its_own = self.path.name.partition(".")[0] == USUAL_STEM and beside.is_file()
            return read_config(beside) if is_its_own else None
        if (self.path / "model_index.json").exists():
            raise self._refusal(f"is a whole pipeline, not {TITLES[self.kind]}")
        is_checkpoint = any(self.path.glob("state-*.safetensors"))
        if any(self.path.glob("*.safetensors")) and not (is_checkpoint or (self.path / CONFIG_FILE).exists()):
            return None
        return read_config(self.path / CONFIG_FILE)  # It explains one that is missing.

    def _weight_files(self, repository: Repository) -> list[Path]:
        """Those of diffusers' names, or else a folder's only file, which may have been renamed."""
        if self.path.is_file():
            return [self.path]
        files = sorted(self.path.glob("*.safetensors")) if repository.local_path else []
        if not files or any(self.path.glob(f"{USUAL_STEM}[.-]*")):
            return repository.weight_files("")
        if len(files) > 1:
            raise self._refusal(f"holds several models; name one of its files: {listed([file.name for file in files])}")
        return files

    def _check_config(self, config: Config) -> None:
        if what := misfit(self.kind, config, self._host):
            raise self._refusal(f"is {what}")

    def _check_kind(self) -> None:
        if title := unsupported_control(self._shapes):
            raise self._refusal(f"is {title}, which is not supported")
        if side_kind(self._shapes) != self.kind:
            raise self._refusal(f"is {title_of(self._shapes)}, not {TITLES[self.kind]}")

    def _check_tensors(self) -> None:
        """diffusers would drop a tensor that the model lacks, and leave one that the file lacks at random values."""
        wanted = {self._stored_name(key): list(empty.shape) for key, empty in self.skeleton().state_dict().items()}
        stored = {name: shape for name, shape in self._shapes.items() if not name.endswith(NOT_WEIGHTS)}
        title = TITLES[self.kind]
        for name, shape in wanted.items():
            if stored.get(name, shape) != shape:
                raise self._refusal(f"does not fit: {name} has shape {stored[name]}, where {shape} is needed")
        if missing := sorted(wanted.keys() - stored.keys()):
            raise self._refusal(f"lacks {counted(len(missing), 'tensor')} of {title}: {listed(missing, MOST_NAMED)}")
        if extra := sorted(stored.keys() - wanted.keys()):
            count = counted(len(extra), "tensor")
            raise self._refusal(f"has {count} that {title} has no place for: {listed(extra, MOST_NAMED)}")

    def skeleton(self) -> Any:
        """The model without weights. It leaves the generator alone."""
        try:
            with building_skeleton():
                return getattr(diffusers, self.kind).from_config(self.config)
        except (ValueError, TypeError, IndexError) as error:
            raise self._refusal(f"has a config that diffusers refuses: {summary(error)}") from error

    def load(self) -> Any:
        """The model in fp32 and on the host, trainable and in evaluation mode, as `from_pretrained` gives it."""
        model = self.skeleton()
        read = folder_reader(self._files)
        model.load_state_dict({key: read(self._stored_name(key)).float() for key in model.state_dict()}, assign=True)
        return model.eval()
