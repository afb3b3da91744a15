"""What every export does. Whatever was trained and has no place in its format goes into one extra file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from .. import ranks
from ..adapters.stored import ADAPTED_COMPONENTS
from ..batches import TrainingData
from ..console import listed, say, warn
from ..errors import TrainingError, summary
from ..files import link_or_copy, rename, write_tensors
from ..formats.header import OWN_MARK
from ..models import BaseModel, TextEncoders
from ..models.text import ESCAPED_BRACKET
from ..optimization import Updater
from ..precision.manager import DTYPES
from ..run import Run, Saved
from ..run.guide import EXTRA_FILE, MODEL_FILE, comfyui_file, programs_for, sampling_notes
from ..run.record import CARD_FILE
from ..run.settings import Setting
from .card import card_text
from .structure import weight_count
from .usage import Usage
from .whole_models import weights_of


def components(unet: nn.Module, text_encoders: TextEncoders | None) -> dict[str, nn.Module]:
    """Name the UNet and the text encoders as a pipeline does."""
    parts = {"unet": unet}
    if text_encoders:
        parts.update(text_encoders.named_children())
    return parts


class Export(ABC):
    """Writes the trained weights and the model card.

    Create it before the loop, so that a mistake is found before training. Every rank makes every call.
    """

    title: str  # The kind of result, for people.
    tag: str  # The same, for the Hub.
    is_small = False  # Small weights get a snapshot at each validation, and go into each checkpoint.
    text_encoders: TextEncoders | None = None  # If they are trained.

    def __init__(
        self, run: Run, updater: Updater, base: BaseModel, data: TrainingData, parts: Mapping[str, nn.Module]
    ) -> None:
        self.run = run
        self.updater = updater
        self.base = base
        self.data = data
        self.parts = parts  # The modules that the script has named, by their names in a pipeline.
        self.opts = run.opts
        self.name = self.opts.output_name or run.output_dir.resolve().name
        self._named_file = f"{self.opts.output_name}.safetensors" if self.opts.output_name else None
        self.dtype = DTYPES[self.opts.save_precision] if self.opts.save_precision else None

        names = {parameter: name for name, parameter in updater.module.named_parameters()}
        trained = [parameter for parameter in names if parameter.requires_grad]
        names_in_parts = {}
        for part, module in parts.items():
            for name, parameter in module.named_parameters():
                names_in_parts[parameter] = f"{part}.{name}"
        if not any(parameter in names_in_parts for parameter in trained):
            self._refuse(
                f"the {type(self).__name__} names nothing that is trained; trained is {names[trained[0]]}, ..."
            )

        # The weights for the extra file: from a name in the model to its key in the file.
        self.extra: dict[str, str] = {}
        covered = set(self._covered())
        for parameter in trained:
            if parameter not in covered:
                key = names_in_parts.get(parameter, names[parameter])
                self.extra[names[parameter]] = key.replace(".base_layer", "")  # It is loaded before any adapter.

        self.caveats: list[str] = []  # Where the card's code gives another model than was trained.
        self._check_parts()
        for caveat in self.caveats:
            warn(caveat)
        self._in_parts = {names[parameter] for parameter in names_in_parts if parameter in names}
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
        """Write as few files as will do for both ComfyUI and diffusers."""
        return self._write(folder)

    def snapshot_bytes(self) -> int:
        return (self.dtype or torch.float32).itemsize * weight_count(self._covered())

    def _settings(self) -> list[Setting]:
        assert self.run.settings, "prepare sets them"
        return self.run.settings.at(self.updater.steps_done)

    def _header(self) -> dict[str, str]:
        """Build a weight file's metadata. It goes wherever the file goes, so it holds no caption, file name or path."""
        width, height = self.data.image_size
        for_loading = {"modelspec.resolution": f"{width}x{height}", **self.base.objective.header()}
        if self.opts.no_metadata:
            return for_loading
        names = {"modelspec.title": self.name, "ss_output_name": self.name, **OWN_MARK}
        return for_loading | names | {setting.key: setting.value for setting in self._settings()}

    def _write_extra(self, folder: Path) -> None:
        """Write the extra weights, with the buffers of the script's own modules, such as BatchNorm's statistics."""
        module = self.updater.module
        weights = weights_of(module)
        script_modules = {name.split(".")[0] for name in self.extra if name not in self._in_parts}
        tensors = {key: weights[name] for name, key in self.extra.items()}
        for name, _ in module.named_buffers():
            if name in weights and name.split(".")[0] in script_modules:
                tensors[name] = weights[name]
        write_tensors(folder / EXTRA_FILE, tensors)

    def write(self, folder: Path) -> list[str]:
        """Write the weights as they are now, averaged if there is an EMA. Returns the files' names."""
        return self._on_first_rank(self._write_all, nullcontext(Path(folder)))

    def write_snapshot(self, destination: AbstractContextManager[Path], name: str) -> None:
        """Write the weights as the file `name`.safetensors where one file will do, else as the folder `name`."""

        def write(folder: Path) -> list[str]:
            inner = folder / name
            files = self._with_extra(self._write_snapshot(inner), inner)
            if len(files) == 1 and "/" not in files[0]:
                rename(inner / files[0], folder / f"{name}.safetensors")
                inner.rmdir()
            return files

        self._on_first_rank(write, destination)

    def _with_extra(self, files: list[str], folder: Path) -> list[str]:
        if not self.extra:
            return files
        self._write_extra(folder)
        return [*files, EXTRA_FILE]

    def _on_first_rank(
        self, write: Callable[[Path], list[str]], destination: AbstractContextManager[Path]
    ) -> list[str]:
        """Call `write` with the folder that `destination` yields. All ranks take part: the weights may be sharded."""
        files = []
        with self.updater.evaluating(), ranks.together():
            if ranks.is_main():
                with destination as folder:
                    files = write(folder)
        return ranks.gather(files)[0]

    def _write_all(self, folder: Path) -> list[str]:
        return self._with_extra(self._write(folder), folder)

    def _write_final(self, folder: Path) -> list[str]:
        """Write the result. The file for ComfyUI takes --output_name, so that two results can lie in its folder."""
        files = self._write_all(folder)
        usual = comfyui_file(self.title, files)
        named = self._named_file
        if not (named and usual):
            return files
        if usual == MODEL_FILE:  # diffusers needs that name too.
            link_or_copy(folder / usual, folder / named)
            return [*files, named]
        rename(folder / usual, folder / named)
        return [named if name == usual else name for name in files]

    def save(self, notes: str = "", arguments: Mapping[str, object] | None = None) -> Saved:
        """Write the weights and the model card into the output folder.

        The card gets each line of `notes` as plain text, and its code passes `arguments` to the pipeline.
        """
        self.run.open_output()
        with self.run.exporting(self.updater.steps_done):
            return self._save(notes, arguments or {})

    def _save(self, notes: str, arguments: Mapping[str, object]) -> Saved:
        run = self.run
        folder = run.output_dir
        step = self.updater.steps_done
        self.updater.check_weights()
        files = self._on_first_rank(self._write_final, run.files.writing("result", step))

        extra_parts = [part for part in ADAPTED_COMPONENTS if self._has_extra_weights(part)]
        usage = Usage(self.base, folder, self._example_prompt(), extra_parts, arguments)
        repository = run.output.upload.repository if run.output.upload else None
        shared_usage = self._usage(replace(usage, is_shared=True, repository=repository))
        with ranks.together():
            if ranks.is_main():
                self._set_aside_earlier_results(files)
                self._write_card(Saved(files, shared_usage, self._guide(files, Path("THIS_FOLDER"))), notes)
        return Saved(files, self._usage(usage), self._guide(files, folder), shared_usage)

    def _has_extra_weights(self, part: str) -> bool:
        return any(key.startswith(f"{part}.") for key in self.extra.values())

    def _example_prompt(self) -> str:
        """Choose the prompt for the card's code: one that the user has written to be shown, and never a caption."""
        prompt = self.data.prompts[0].text if self.data.prompts else (self.data.trigger or "a photo")
        if self.base.tokenizers.keeps_backslashes:
            return prompt
        return ESCAPED_BRACKET.sub(r"\1", prompt)  # diffusers would read the backslashes as text.

    def _set_aside_earlier_results(self, files: list[str]) -> None:
        """Set aside the weights from before the run was extended, if it now writes others, as under a new name."""
        stale = []
        for entry in self.run.files.files("result"):
            is_current = any(Path(entry.path).is_relative_to(name) for name in files)
            if not is_current:
                stale.append(entry.path)
        self.run.files.set_aside(stale, f"The earlier weights that are not part of this result ({listed(stale)}) are")

    def _write_card(self, saved: Saved, notes: str) -> None:
        step = self.updater.steps_done
        text = card_text(
            self.base,
            self.data,
            saved,
            self._settings(),
            name=self.name,
            title=self.title,
            tag=self.tag,
            steps=step,
            notes=notes,
        )
        try:
            self.run.files.write_text(CARD_FILE, text, "card", step)
        except OSError as error:
            warn(f"the weights are saved, but README.md is not ({summary(error)})")

    def _guide(self, files: list[str], folder: Path) -> list[str]:
        for_comfyui = self._named_file if self._named_file in files else comfyui_file(self.title, files)
        lines = programs_for(self.title, files, folder, for_comfyui)
        lines += sampling_notes(self.base)
        return lines + [f"Warning: {caveat}." for caveat in self.caveats]
