"""What every export does. Whatever was trained and has no place in its format goes into one extra file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import nn

from .. import ranks
from ..batches import TrainingData
from ..console import say, warn
from ..errors import TrainingError, summary
from ..files import write_tensors
from ..models import BaseModel, TextEncoders
from ..models.peft_adapters import ADAPTED_COMPONENTS, KOHYA_FILE, LORA_FILE, PEFT_FOLDER
from ..optimization import Updater
from ..options.groups import SnapshotOptions
from ..options.parser import select
from ..precision.manager import DTYPES
from ..run import Run, Saved
from .card import Usage, write_card
from .guide import EXTRA_FILE, MODEL_FILE, SINGLE_FILE, programs_for
from .structure import weight_count
from .whole_models import weights_of

EXPORTS = (LORA_FILE, KOHYA_FILE, f"{PEFT_FOLDER}/*", "embeddings/*", MODEL_FILE, "unet", SINGLE_FILE, EXTRA_FILE)


def components(unet: nn.Module, text_encoders: TextEncoders | None) -> dict[str, nn.Module]:
    return {"unet": unet, **(dict(text_encoders.named_children()) if text_encoders else {})}


class Export(ABC):
    """Create it before the loop, so that a mistake is found before training. Every rank makes every call."""

    title: str  # The kind of result, for people,
    tag: str  # and for the Hub.
    is_small = False  # A snapshot at each validation costs little.

    def __init__(
        self, run: Run, updater: Updater, base: BaseModel, data: TrainingData, parts: Mapping[str, nn.Module]
    ) -> None:
        self.run, self.updater, self.base, self.data, self.parts = run, updater, base, data, parts
        self.opts = opts = select(SnapshotOptions, run.opts)
        self.name = opts.output_name or run.output_dir.resolve().name
        self.dtype = DTYPES[opts.save_precision] if opts.save_precision else None
        names = {parameter: name for name, parameter in updater.module.named_parameters()}
        trained = [parameter for parameter in names if parameter.requires_grad]
        in_parts = {p: f"{part}.{name}" for part, module in parts.items() for name, p in module.named_parameters()}
        if not any(parameter in in_parts for parameter in trained):
            self._refuse(
                f"the {type(self).__name__} names nothing that is trained; trained is {names[trained[0]]}, ..."
            )
        covered = set(self._covered())
        # From its name in the model to its key in the file, which in a named part is the one before any adapter.
        self.extra = {
            names[p]: in_parts.get(p, names[p]).replace(".base_layer", "") for p in trained if p not in covered
        }
        self.caveats: list[str] = []  # Where the card's code gives another model than was trained.
        self._check_parts()
        for caveat in self.caveats:
            warn(caveat)
        self._in_parts = {names[p] for p in in_parts if p in names}
        if self.extra:
            say(f"{len(self.extra)} trained weights, such as {next(iter(self.extra))}, will be in {EXTRA_FILE}.")

    def _refuse(self, message: str) -> None:
        if not self.updater.has_started:
            raise TrainingError(message, on_every_rank=True)
        warn(message)  # Stopping now would lose the result.

    @abstractmethod
    def _check_parts(self) -> None:
        """Refuse what could not be loaded again, or add to `caveats`."""

    @abstractmethod
    def _covered(self) -> Iterable[nn.Parameter]:
        """The weights that the format holds."""

    @abstractmethod
    def _write(self, folder: Path) -> list[str]: ...

    @abstractmethod
    def _usage(self, usage: Usage) -> str: ...

    def _write_snapshot(self, folder: Path) -> list[str]:
        """As few files as will do for both ComfyUI and diffusers."""
        return self._write(folder)

    def snapshot_bytes(self) -> int:
        return (self.dtype or torch.float32).itemsize * weight_count(self._covered())

    def _model_spec(self) -> dict[str, str]:
        (width, height), trigger = self.data.image_size, self.data.trigger
        return {
            "modelspec.title": self.name,
            "modelspec.resolution": f"{width}x{height}",
            "modelspec.prediction_type": "v"
            if self.base.scheduler_config["prediction_type"] == "v_prediction"
            else "epsilon",
            **({"modelspec.trigger_phrase": trigger} if trigger else {}),
        }

    def _write_extra(self, folder: Path) -> None:
        """With the buffers of the script's own modules, such as BatchNorm's statistics."""
        module = self.updater.module
        weights = weights_of(module)
        owners = {name.split(".")[0] for name in self.extra if name not in self._in_parts}
        buffers = {name: name for name, _ in module.named_buffers() if name in weights and name.split(".")[0] in owners}
        write_tensors(folder / EXTRA_FILE, {key: weights[name] for name, key in (self.extra | buffers).items()})

    def write(self, folder: Path) -> list[str]:
        """The weights as they are now, averaged if there is an EMA. Returns the files' names."""
        return self._write_with(self._write, folder)

    def write_snapshot(self, folder: Path) -> list[str]:
        return self._write_with(self._write_snapshot, folder)

    def _write_with(self, write: Callable[[Path], list[str]], folder: Path) -> list[str]:
        files = []
        with self.updater.evaluating(), ranks.together():
            if ranks.is_main():
                files = write(Path(folder))
                if self.extra:
                    self._write_extra(Path(folder))
                    files.append(EXTRA_FILE)
        return ranks.gather(files)[0]

    def save(self, notes: str = "", arguments: Mapping[str, object] | None = None) -> Saved:
        """The weights and the model card, in the output folder.

        The card gets each line of `notes` as plain text, and its code passes `arguments` to the pipeline.
        """
        self.run.open_output()
        with self.run.exporting(self.updater.steps_done):
            return self._save(notes, arguments or {})

    def _save(self, notes: str, arguments: Mapping[str, object]) -> Saved:
        run, data, folder = self.run, self.data, self.run.output_dir
        self.updater.check_weights()
        files = self.write(folder)
        prompt = data.prompts[0].text if data.prompts else next(data.captions())
        extra_parts = [
            part for part in ADAPTED_COMPONENTS if any(k.startswith(f"{part}.") for k in self.extra.values())
        ]
        usage = self._usage(Usage(self.base, folder, run.hub_repository or str(folder), prompt, extra_parts, arguments))
        with ranks.together():
            if ranks.is_main():
                for_card = Saved(files, usage, self._guide(files, Path("THIS_FOLDER")))
                try:
                    steps = self.updater.steps_done
                    write_card(
                        folder, self.base, data, for_card, title=self.title, tag=self.tag, steps=steps, notes=notes
                    )
                except OSError as error:
                    warn(f"the weights are saved, but README.md is not ({summary(error)})")
                present = (path.relative_to(folder) for name in EXPORTS for path in folder.glob(name))
                if stale := sorted({path.as_posix() for path in present} - set(files)):
                    warn(f"{folder} also holds earlier weights, which are not this result: {', '.join(stale)}")
        return Saved(files, usage, self._guide(files, folder))

    def _guide(self, files: list[str], folder: Path) -> list[str]:
        return programs_for(self.title, files, folder) + [f"Warning: {caveat}." for caveat in self.caveats]
