"""One LoRA, from photos to a file. Each step does only what is left, so all can be run again after a lost runtime."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import browser, commands
from .commands import CellError
from .photos import folder_with, upload_to

RECIPES = ("subject", "style")
# For Drive's 15 GB. It uploads in the background, so the newest checkpoint may be lost, and the one before is kept.
STORAGE_FLAGS = (
    *("--checkpointing_steps", "200"),
    *("--checkpointing_minutes", "0"),
    *("--checkpoints_total_limit", "2"),
    *("--save_precision", "fp16"),
    *("--report_to", "none"),
)
NO_GPU = "This runtime has no GPU, and SDXL would take days. Choose a T4, as the top of the notebook says."


def _words(setting: str, flags: Sequence[object]) -> list[str]:
    if isinstance(flags, str):
        raise CellError(f'{setting} is a list of words, such as ["--max_train_steps", "800"]')
    return [str(word) for word in flags]


class Project:
    """The folder `home/sdxl-lora/name`. `photos` and `model` may be paths, relative to `home` or not."""

    def __init__(self, home: Path, *, name: str, recipe: str, trigger: str, photos: str, model: str) -> None:
        if not re.fullmatch(r"\w[\w-]*", name):
            raise CellError(f'NAME takes letters, digits, - and _, such as "my-dog", and not {name!r}')
        if recipe not in RECIPES:
            raise CellError(f'RECIPE is "subject" or "style", and not {recipe!r}')
        self.name = name
        self.recipe = recipe
        self.trigger = trigger
        self.home = home.absolute()
        self.photos = self.home / photos if photos else None
        self.model = str(self.home / model) if model and (self.home / model).exists() else model
        self.folder = self.home / "sdxl-lora" / name
        self.dataset = self.folder / "dataset"
        self.output_dir = self.folder / "run"
        self._settings = {"RECIPE": recipe, "TRIGGER": trigger, "PHOTOS": photos, "MODEL": model}
        self._settings_file = self.folder / "settings.json"
        self._check_is_the_same_lora()
        if self._lacks_gpu():  # No error yet, since the report and the file can be had without one.
            print(NO_GPU)

    def _lacks_gpu(self) -> bool:
        is_hosted = browser.is_colab() or browser.is_kaggle()
        return is_hosted and self.model != "pocket" and not shutil.which("nvidia-smi")

    def _check_is_the_same_lora(self) -> None:
        """With other photos under an old name, the old run would be resumed, and its file handed over as the new."""
        if not (self._settings_file.exists() and any(self.output_dir.glob("checkpoint-*"))):
            return
        earlier = json.loads(self._settings_file.read_bytes())
        if changed := [f"{name} = {value!r}" for name, value in earlier.items() if self._settings.get(name) != value]:
            raise CellError(
                f"{self.folder} was trained with {', '.join(changed)}. Set that again to go on with it, or choose "
                "another NAME for a new LoRA."
            )

    def _photo_folder(self) -> Path:
        if self.photos:
            return folder_with(self.photos)
        uploads = self.folder / "photos"
        if uploads.exists():
            print(f"Using the photos in {uploads}")
        else:
            upload_to(uploads)
        return uploads

    def make_captions(self, flags: Sequence[object] = ()) -> None:
        """Get the photos, caption those that have no caption yet, and show them all."""
        extra = _words("CAPTION_FLAGS", flags)
        commands.run(
            "train_utils.make_dataset",
            f"--photos={self._photo_folder()}",
            f"--output_dir={self.dataset}",
            f"--{self.recipe}={self.trigger}",
            *extra,
        )
        browser.show_page(self.dataset / ".make_dataset" / "dry_run.html")

    def edit_captions(self, captions: Mapping[str, str]) -> None:
        """Replace the captions of these images, by file name, and list all captions in that same form."""
        files = {
            path.name: path.with_suffix(".txt") for path in sorted(self.dataset.glob("*")) if path.suffix != ".txt"
        }
        files = {name: file for name, file in files.items() if file.is_file()}
        if unknown := [name for name in captions if name not in files]:
            raise CellError(f"{self.dataset} has no {', '.join(unknown)}. Its images are: {', '.join(files)}")
        for name, caption in captions.items():
            files[name].write_text(f"{caption}\n", "utf-8")
        for name, file in files.items():
            print(f"{name!r}: {file.read_text('utf-8-sig', 'replace').strip()!r},")

    def train(self, flags: Sequence[object] = ()) -> None:
        """Train, from the newest checkpoint if there is one. `flags` override ours."""
        extra = _words("TRAINING_FLAGS", flags)
        if not self.dataset.exists():
            raise CellError("There are no captions yet; run the cell that makes them.")
        if self._lacks_gpu():
            raise CellError(NO_GPU)
        partial = self._settings_file.with_name(".partial-settings")
        partial.write_text(json.dumps(self._settings), "utf-8")
        partial.replace(self._settings_file)
        commands.run(
            "train_sdxl_lora",
            f"--config={self.recipe}",
            f"--pretrained_model_name_or_path={self.model}",
            f"--train_data_dir={self.dataset}",
            f"--trigger_word={self.trigger}",
            f"--score={self.recipe == 'subject'}",  # The scores do not see a style.
            f"--output_dir={self.output_dir}",
            f"--output_name={self.name}",
            "--resume_from_checkpoint=latest",
            *STORAGE_FLAGS,
            *extra,
        )

    def show_report(self) -> None:
        report = self.output_dir / "report.html"
        if not report.exists():
            raise CellError("There is no report yet; run the cell that trains.")
        browser.show_page(report)

    def download(self) -> None:
        file = Path(commands.answer_of("train_utils.notebook.chosen_file", str(self.output_dir)))
        print(f"Put this file in ComfyUI's models/loras, and prompt with {self.trigger!r}:\n  {file}")
        browser.download(file)
