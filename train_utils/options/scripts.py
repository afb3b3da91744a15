"""The classes from which a script's `Options` inherits."""

import re
from dataclasses import dataclass
from typing import ClassVar, Self

from ..errors import TrainingError
from . import data, groups, length
from .adapter import MAX_RANK, AdapterFlags
from .kohya_flags import translator_hint
from .merging import merge
from .optimizer_classes import OPTIMIZERS_WITH_FLAGS, finds_one_rate
from .pairs import compiled, keyword_arguments, numbers_by_pattern, width_and_height
from .resuming import find_earlier_run
from .specs import option, specs_of
from .subsets import SubsetOptions
from .trial import POCKET, POCKET_RESOLUTION

NAMES_OF_OTHER_FILES = ("pytorch_lora_weights", "diffusion_pytorch_model", "extra_weights")


def refuse_if(condition: object, message: str) -> None:
    if condition:
        raise TrainingError(message, exit_code=2)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(
    groups.ObsoleteOptions, groups.HubOptions, groups.LoggingOptions, groups.SnapshotOptions, groups.OutputOptions,
    groups.ScoreOptions, groups.ValidationOptions, groups.SpeedOptions, groups.MemoryOptions, groups.DeviceOptions,
    groups.SchedulerOptions, groups.OptimizerOptions, groups.StepOptions, groups.LossOptions, groups.NoiseOptions,
    data.CaptionOptions, data.CropOptions, SubsetOptions, data.DatasetOptions, groups.CacheOptions,
    groups.ModelOptions,
):  # fmt: skip
    """What every script takes."""

    usual_length: ClassVar[length.UsualLength] = length.FOR_A_FINE_TUNE

    def __new__(cls, **values: object) -> Self:
        options = super().__new__(cls)
        vars(options)["_passed"] = frozenset(values)  # Afterwards, a default looks like the same value given.
        return options

    def default_to(self, **values: object) -> None:
        """Set defaults that follow from other options, in `__post_init__`. A value that was given or resumed stays."""
        for name, value in values.items():
            if name not in vars(self)["_passed"]:
                object.__setattr__(self, name, value)

    def _take_from_checkpoint(self) -> None:
        """Take the resumed checkpoint's options as `parse_options` does, for options that are built in Python."""
        if not self.resume_from_checkpoint:
            return
        specs = specs_of(type(self))
        passed = {name: getattr(self, name) for name in vars(self)["_passed"]}
        if earlier := find_earlier_run(passed, specs, self.output_dir):
            values = merge(earlier.options, passed, specs)
            self.default_to(**values)
            vars(self)["_passed"] = frozenset(values)
            vars(self)["_is_resumed"] = True

    @property
    def is_resumed(self) -> bool:
        """Whether there is a checkpoint to go on from. `latest` in a folder without one starts a new run."""
        return vars(self).get("_is_resumed", False)

    def __post_init__(self) -> None:
        self._take_from_checkpoint()
        self._set_dependent_defaults()
        self._convert_values()
        self._check_sources()
        self._settle_optimizer()
        self._check_combinations()
        self._settle_output()
        width_and_height("--validation_size", self.validation_size)
        self._check_update_mode()

    def _set_dependent_defaults(self) -> None:
        if self.pretrained_model_name_or_path == POCKET:
            self.default_to(resolution=POCKET_RESOLUTION)
        if self.fused_backward:  # It cannot clip.
            self.default_to(max_grad_norm=0.0)
        if finds_one_rate(str(self.optimizer)):
            self.default_to(learning_rate=1.0)
        if self.score and not self.validation_prompt:  # It makes several prompts, and places tell more than seeds.
            self.default_to(num_validation_images=2)

    def _convert_values(self) -> None:
        """Check and convert options that were built in Python, as flags are."""
        for name, spec in specs_of(type(self)).items():
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, spec.convert(value))

    def _check_sources(self) -> None:
        refuse_if(not self.pretrained_model_name_or_path, "--pretrained_model_name_or_path is empty")
        refuse_if(
            str(self.dataset_config_name).endswith(".toml"),
            "--dataset_config_name names a Hub dataset's configuration; "
            + translator_hint(f"--dataset_config {self.dataset_config_name}"),
        )

    def _settle_optimizer(self) -> None:
        if self.optimizer.lower() in OPTIMIZERS_WITH_FLAGS:
            object.__setattr__(self, "optimizer", self.optimizer.lower())
        keyword_arguments("optimizer_args", self.optimizer_args)
        numbers_by_pattern("lr_pattern", self.lr_pattern)
        if self.use_8bit_adam and self.optimizer == "adamw":
            object.__setattr__(self, "optimizer", "adamw8bit")

    def _check_combinations(self) -> None:
        refuse_if(self.enable_npu_flash_attention, "--enable_npu_flash_attention: Ascend NPUs are not supported")
        refuse_if(self.center_crop and self.random_crop, "choose one of --center_crop and --random_crop")
        for subset in self.subsets:
            for name in subset.paired_folders:
                refuse_if(not hasattr(self, name), f"a subset has {name}, which this script does not take")
        refuse_if(self.cuda_graphs and not self.compile, "--cuda_graphs needs --compile")
        refuse_if(
            self.validation_steps and self.validation_epochs, "choose one of --validation_steps and --validation_epochs"
        )
        refuse_if(self.snapshot_steps and self.snapshot_epochs, "choose one of --snapshot_steps and --snapshot_epochs")
        refuse_if(self.score and self.snapshot_steps == 0, "--score chooses among snapshots; drop --snapshot_steps 0")
        refuse_if(self.stop_when_done and not self.score, "--stop_when_done goes by the scores; add --score")

    def _settle_output(self) -> None:
        refuse_if(
            self.output_name is not None and not re.fullmatch(r'[^\s.][^<>:"/\\|?*\x00-\x1f]*', self.output_name),
            f"--output_name {self.output_name!r} must be a plain file name that any system allows, such as my-dog",
        )
        if self.output_name:
            object.__setattr__(self, "output_name", self.output_name.removesuffix(".safetensors"))
        refuse_if(
            str(self.output_name).lower() in NAMES_OF_OTHER_FILES,
            f"--output_name {self.output_name} is the name of another of the run's files; choose your own",
        )
        refuse_if(
            self.hub_private_repo and self.hub_public_repo, "choose one of --hub_private_repo and --hub_public_repo"
        )
        refuse_if(self.no_metadata and self.publish_tags, "choose one of --no_metadata and --publish_tags")
        refuse_if(len((self.output_name or "").encode()) > 200, "--output_name is too long for a file name")

    def _check_update_mode(self) -> None:
        refuse_if(
            self.fused_backward and (self.max_grad_norm or self.gradient_accumulation_steps > 1),
            "--fused_backward can neither clip nor accumulate: pass --max_grad_norm 0 --gradient_accumulation_steps 1",
        )
        refuse_if(
            (self.fused_backward or self.full_bf16) and self.optimizer == "prodigy",
            "Prodigy steps all weights at once, which --fused_backward and --full_bf16 cannot do",
        )


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(AdapterFlags, TrainOptions):
    """What a script that trains an adapter takes."""

    usual_length = length.FOR_AN_ADAPTER

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_if(self.use_dora and self.adapter_type != "lora", "--use_dora needs --adapter_type lora")
        compiled("target_pattern", self.target_pattern)
        compiled("exclude_pattern", self.exclude_pattern)
        numbers_by_pattern("alpha_pattern", self.alpha_pattern)
        ranks = [("rank", self.rank), ("conv_rank", self.conv_rank or 0)]
        for _, rank in numbers_by_pattern("rank_pattern", self.rank_pattern, int, at_least=1):
            ranks.append(("rank_pattern", rank))
        for name, rank in ranks:
            refuse_if(  # For LoKr, a huge rank means that the second factor is whole.
                rank > MAX_RANK and self.adapter_type != "lokr",
                f"--{name} must be at most {MAX_RANK:,}, not {rank}; only --adapter_type lokr takes more",
            )
        refuse_if(
            self.network_dropout and self.adapter_type != "lora",
            "--network_dropout lies between LoRA's two matrices; LoHa and LoKr take --rank_dropout or --module_dropout",
        )
        refuse_if(
            self.use_dora and (self.network_dropout or self.rank_dropout or self.module_dropout),
            "--use_dora takes only --lora_dropout, since the other dropouts would change the norm that it divides by",
        )

    @property
    def trains_text(self) -> bool:
        """Whether gradients flow through the text encoders, so that their output cannot be cached."""
        return self.train_text_encoder or bool(self.new_tokens)


@dataclass(frozen=True, kw_only=True)
class ControlOptions(TrainOptions):
    """Control images."""

    usual_length = length.FOR_A_NEW_INPUT

    conditioning_image_column: str = option("conditioning_image", "The column of control images.", exact=False)
    conditioning_data_dir: str | None = option(
        None,
        "A folder of control images, matched by stem.",
        exact=False,
        essential=True,
        overrides=["conditioning_image_column"],
    )
    validation_image: tuple[str, ...] = option(
        (), "Controls for validation: one, or one for each prompt.", exact=False, essential=True
    )


LIBRARY_OPTIONS = specs_of(AdapterOptions).keys() | specs_of(ControlOptions).keys()  # Any other is a script's own.
