"""A run's validation prompts: from its flags, its script or its subject, and read again if their file changes."""

from collections.abc import Callable, Sequence
from pathlib import Path

from .. import ranks
from ..console import listed, say
from ..dataset.examples import PairedImage
from ..errors import TrainingError
from ..files import stamp_of
from ..loading.buckets import Size
from ..models import BaseModel
from ..options import TrainOptions
from ..sampling.prompt_files import names_a_file
from ..sampling.prompts import Prompt, ValidationInput, inputs_from_flags, prepare_prompts
from ..sampling.subject_prompts import subject_prompts

ValidationInputs = Sequence[ValidationInput] | Callable[[list[ValidationInput]], Sequence[ValidationInput]]


class PromptSource:
    """`given` are the script's inputs, which replace those of the flags, or as a function change them."""

    def __init__(
        self,
        opts: TrainOptions,
        base: BaseModel,
        specs: Sequence[PairedImage],
        buckets: list[Size],
        size_multiple: int,
        given: ValidationInputs | None,
    ) -> None:
        self.opts = opts
        self.base = base
        self.specs = specs
        self.buckets = buckets
        self.size_multiple = size_multiple
        self.given = given
        self._stamps = self._file_stamps()

    def _file_stamps(self) -> list[object]:
        paths = [Path(value).expanduser() for value in self.opts.validation_prompt if names_a_file(value)]
        return [stamp_of(path) if path.is_file() else None for path in paths]

    def _from_flags(self) -> list[ValidationInput]:
        return inputs_from_flags(self.opts, self.specs, self.size_multiple)

    def _prepare(self, inputs: Sequence[ValidationInput]) -> list[Prompt]:
        opts = self.opts
        prompts = prepare_prompts(inputs, opts, self.specs, self.buckets, self.size_multiple, self.base.schedule)
        for prompt in prompts:
            if opts.score and opts.score_draft_steps < prompt.steps:
                prompt.draft_steps = opts.score_draft_steps
        return prompts

    def _as_the_script_wants(self, inputs: list[ValidationInput]) -> Sequence[ValidationInput]:
        return self.given(inputs) if callable(self.given) else inputs

    @property
    def _uses_flags(self) -> bool:
        return self.given is None or callable(self.given)

    def read(self) -> list[Prompt]:
        if not self.opts.num_validation_images:
            return []
        if self.given is None or callable(self.given):
            return self._prepare(self._as_the_script_wants(self._from_flags()))
        return self._prepare(self.given)

    def read_if_changed(self) -> list[Prompt] | None:
        """Every rank must call it. Only the first reads, so that all agree even while the file is being saved."""
        stamps = ranks.from_main(self._file_stamps)
        if stamps == self._stamps or not self._uses_flags:
            return None
        self._stamps = stamps  # So a file with a mistake is named once.
        return self._prepare(self._as_the_script_wants(ranks.from_main(self._from_flags)))

    def for_subject(self, trigger: str | None, captions: Sequence[str]) -> list[Prompt]:
        """Make prompts for `--score`, which was given none."""
        needs_images = any(spec.key != "image" and "loss_mask" not in spec.forms for spec in self.specs)
        if needs_images or not (trigger and self._uses_flags and self.opts.num_validation_images):
            problem = "--score judges sample images, so it needs a --validation_prompt"
            if not (trigger or needs_images):
                problem += ", or a --trigger_word from which to make some"
            raise TrainingError(problem, on_every_rank=True)
        texts = subject_prompts(trigger, captions, is_pocket=self.base.is_pocket)
        say(f"No --validation_prompt is given, so --score takes: {listed([repr(text) for text in texts])}")
        return self._prepare(self._as_the_script_wants([ValidationInput(text) for text in texts]))
