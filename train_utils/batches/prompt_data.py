"""A dataset of prompts without images, for methods that learn from the model's own predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..checks.summary import describe_length, name_cut_texts
from ..console import counted, say
from ..dataset.examples import Example, Found, LocalImage, PairedImage, clean_captions
from ..errors import TrainingError
from ..files import hash_values
from ..models import BaseModel
from ..options import TrainOptions, refuse_if
from ..options.effects import warn_of_no_effect
from .sample_prompts import ValidationInputs
from .training_data import TrainingData

NEED_IMAGES = ("train_data_dir", "dataset_name", "subsets", "mask_data_dir", "score")
WITHOUT_EFFECT = """
    metadata_file instance_prompt caption_lines caption_extension masked_loss max_train_samples skip_bad_images
    center_crop random_crop random_flip image_interpolation_mode bucket_no_upscale folder_repeats mask_like_files
    """.split()  # noqa: SIM905


class PromptData(TrainingData):
    """A dataset of rows, each with a "prompt" and any other columns. Text columns are encoded, for `batch.prompted`.

    A batch's latents are zeros of the resolution's shape.
    """

    has_images = False

    def __init__(
        self,
        options: TrainOptions,
        base: BaseModel,
        rows: Sequence[Mapping[str, Any]],
        *,
        validation_inputs: ValidationInputs | None = None,
    ) -> None:
        for name in NEED_IMAGES:
            refuse_if(getattr(options, name), f"this script trains on prompts alone, so drop --{name}")
        if not rows or not all(isinstance(row.get("prompt"), str) for row in rows):
            raise TrainingError('PromptData needs at least one row, each with a "prompt"', on_every_rank=True)
        warn_of_no_effect(options, WITHOUT_EFFECT, "on prompts without images")
        self.rows = rows
        texts = [value for row in rows for value in row.values() if isinstance(value, str)]
        super().__init__(options, base, validation_inputs=validation_inputs, other_prompts=texts)

    def _find(self, paired: Sequence[PairedImage], prefers_instance_prompt: bool) -> Found:
        found = Found()
        for number, row in enumerate(self.rows, 1):
            name = f"prompt {number}"
            captions = clean_captions(row["prompt"], name) or ("",)
            example = Example(name, LocalImage(name), captions, "the script")
            example.columns = {key: value for key, value in row.items() if key != "prompt"}
            example.size = self.image_size
            example.hashes = {"image": hash_values(row)}
            found.examples.append(example)
        return found

    def _check(self) -> dict[str, Any]:
        length = describe_length(self.total_steps, self.samples_per_step, "prompt")
        say(f"{counted(len(self.examples), 'prompt')} and no images. {length}")
        token_counts = self._measure_captions()
        if limit := self.loader.token_limit:
            name_cut_texts([text for text, count in token_counts.items() if count > limit], "prompt", self.loader)
        return {"prompts": len(self.examples), "held out": len(self.held_out), "steps": self.total_steps}

    def _show_dry_run(self, forecast: Mapping[str, str]) -> None:
        for row in self.rows:
            say("  " + "; ".join(f"{column}: {value}" for column, value in row.items()))
        for name, value in forecast.items():
            say(f"  {name}: {value}")
        say("Nothing was trained.")
