"""The prompts, images and seeds that all the compared weights are sampled with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...console import say, warn
from ...dataset.examples import PairedImage
from ...evaluation.validation_folder import recorded_inputs
from ...loading.buckets import Buckets
from ...options import refuse_if
from ...sampling.prompt_files import names_a_file
from ...sampling.prompts import Prompt, ValidationInput, inputs_from_flags, prepare_prompts, with_images
from ...sampling.subject_prompts import subject_prompts
from .conditioning import paired_images, with_images_of
from .contender import Contender
from .options import SampleOptions
from .triggers import check_triggers, filled, with_placeholder
from .weights import Source

SETTINGS = ("size", "negative_prompt", "seed", "steps", "guidance_scale", "sampler")  # Of a flag and of an input.


def _has_prompts(source: Source) -> bool:
    return bool(source.run.get("validation_prompt") or source.run.get("score"))  # The latter makes its own.


def leading(sources: Sequence[Source]) -> int:
    """The index of the first run that has prompts, or else of the first run, or else 0."""
    ranks = [(not _has_prompts(source), not source.run_folder) for source in sources]
    return ranks.index(min(ranks))


class SharedInputs:
    """The lead's inputs, prepared for each contender: with its own trigger, and its own way to make a control."""

    def __init__(self, flags: SampleOptions, contenders: Sequence[Contender], lead: Contender) -> None:
        self.flags = flags
        self.contenders = contenders
        self.lead = lead
        self.multiple = max(each.size_multiple for each in contenders)
        self.paired = {each: self._paired_images(each) for each in contenders}

        inputs = self._recorded_inputs() or self._given_or_made_inputs()
        if len(contenders) > 1:
            say(self.origin)
            inputs = self._for_all_triggers(inputs)
        self.prompts = {each: self._prepared(inputs, each) for each in contenders}

        self.shown = list(self.prompts[lead])  # For the report, which has one heading for all runs.
        if len({each.trigger for each in contenders}) > 1:
            for index, given in enumerate(inputs):
                self.shown[index] = replace(self.shown[index], text=given.prompt)

    @property
    def origin(self) -> str:
        """Say where the prompts and their settings came from."""
        label = self.lead.label
        if not self.flags.prompt:
            return f"All are sampled with the validation prompts and seeds of {label}."
        if self.lead.source.run_folder:
            return f"All are sampled with the given prompts. Seeds, sizes and steps that are not given are {label}'s."
        return "All are sampled with the given prompts, and the same seeds."

    def _paired_images(self, contender: Contender) -> list[PairedImage]:
        run = with_images_of(self.lead.source.run, contender.source.run)
        return paired_images(self.flags, run, contender.channels, has_side_model=contender.has_side_model)

    def _given_or_made_inputs(self) -> list[ValidationInput]:
        lead = self.lead
        if lead.opts.validation_prompt:
            return inputs_from_flags(lead.opts, self.paired[lead], self.multiple, "--prompt")
        refuse_if(not (self.flags.score and lead.trigger), "give a --prompt")
        texts = subject_prompts(str(lead.trigger), [], is_pocket=lead.model.is_pocket)
        return with_images([ValidationInput(text) for text in texts], self.paired[lead], "--prompt")

    def _recorded_inputs(self) -> list[ValidationInput]:
        """Read the prompts that the run recorded, if it made them or had a file, which may have moved or changed."""
        flags = self.flags
        run = self.lead.source.run_folder
        given = self.lead.opts.validation_prompt
        are_in_its_config = bool(given) and not any(map(names_a_file, given))
        if flags.prompt or not run or are_in_its_config or not _has_prompts(self.lead.source):
            return []
        left_to_flags: dict[str, Any] = {name: None for name in SETTINGS if getattr(flags, name) is not None}
        if flags.image:  # The new image's shape decides.
            left_to_flags["size"] = None
        inputs = [replace(recorded, **left_to_flags) for recorded in recorded_inputs(run)]
        if not inputs:
            return []
        return with_images(inputs, self.paired[self.lead], "the run's --validation_prompt")

    def _for_all_triggers(self, inputs: list[ValidationInput]) -> list[ValidationInput]:
        lead = self.lead
        triggers = {each.label: each.trigger for each in self.contenders}
        are_typed = bool(self.flags.prompt)
        if lead.trigger and not are_typed and len(set(triggers.values()) - {None}) > 1:
            inputs = with_placeholder(inputs, lead.trigger)
        check_triggers([given.prompt for given in inputs], triggers, are_typed=are_typed)

        for each in self.contenders:
            own_prompts = each.opts.validation_prompt
            if own_prompts and own_prompts != lead.opts.validation_prompt and not each.trigger:
                warn(
                    f"{each.label} was validated with other prompts and records no trigger; if it needs a word that "
                    f"those of {lead.label} lack, give a --prompt that has it"
                )
        return inputs

    def _prepared(self, inputs: Sequence[ValidationInput], contender: Contender) -> list[Prompt]:
        opts = self.lead.opts
        if len(self.contenders) > 1:
            inputs = filled(inputs, contender.trigger)
        sizes = Buckets(opts, self.multiple).sizes
        return prepare_prompts(inputs, opts, self.paired[contender], sizes, self.multiple, contender.model.schedule)
