"""Several folders in one run, each of which may override the options about its images and captions."""

import dataclasses
import math
import tomllib
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeVar

from ..errors import TrainingError
from . import data, groups
from .specs import Spec, option, specs_of
from .suggestions import hint_for

Options = TypeVar("Options")

OVERRIDABLE = """
    train_data_dir metadata_file instance_prompt caption_lines caption_extension masked_loss mask_data_dir repeats
    resolution resolution_height bucket_step min_bucket_reso max_bucket_reso bucket_no_upscale no_buckets
    center_crop random_crop random_flip trigger_word shuffle_caption keep_tokens keep_tokens_separator
    secondary_separator caption_tag_dropout_rate caption_prefix caption_suffix caption_wildcards
    proportion_empty_prompts folder_repeats mask_like_files
    """.split()  # noqa: SIM905
EITHER_OR = {"center_crop": "random_crop", "random_crop": "center_crop"}


@dataclass(frozen=True, kw_only=True)
class SubsetOnlyOptions:
    """What only a subset can say."""

    regularization: bool = option(False, "Its images are repeated or left out until they equal the others in number.")
    loss_weight: float = option(1.0, "Multiplies its images' loss.", at_least=0)
    recursive: bool = option(True, "Read its subfolders too.")


@dataclass(frozen=True, kw_only=True)
class _PairedFolders:
    """For the scripts that have these."""

    conditioning_data_dir: str | None = None
    original_image_data_dir: str | None = None


@cache
def subset_specs() -> dict[str, Spec]:
    shared = (data.DatasetOptions, groups.StepOptions, data.CropOptions, data.CaptionOptions)
    specs = {name: spec for group in shared for name, spec in specs_of(group).items()}
    return {name: specs[name] for name in OVERRIDABLE} | specs_of(SubsetOnlyOptions) | specs_of(_PairedFolders)


class Subset(dict[str, Any]):
    """Only the keys that the user has given."""

    @classmethod
    def parse(cls, given: Any) -> Self:
        """From a TOML table, the same inline as a flag's value, or a bare folder."""
        if isinstance(given, str):
            try:
                given = tomllib.loads(f"t={given}")["t"] if given.startswith("{") else {"train_data_dir": given}
            except ValueError as error:
                raise TrainingError(f"--subsets {given} is not a TOML table: {error}") from error
        if not isinstance(given, dict):
            raise TrainingError(f"--subsets takes folders or tables, not {given!r}")
        subset, specs = cls(), subset_specs()
        problems = ["it has no train_data_dir"] * (not given.get("train_data_dir"))
        for key, value in given.items():
            try:
                if key not in specs:
                    hint = hint_for(key, specs).replace(
                        "see --help", "it belongs above the first [[subsets]], if at all"
                    )
                    raise TrainingError(f"a subset has no {key}; {hint}")
                subset[key] = specs[key].convert(value)
            except TrainingError as error:
                problems.append(str(error).replace("--", ""))
        problems += ["choose one of center_crop and random_crop"] * all(map(subset.get, EITHER_OR))
        if problems:
            raise TrainingError(f"the subset {given.get('train_data_dir', given)}: {'; '.join(problems)}")
        return subset

    @property
    def own(self) -> SubsetOnlyOptions:
        names = (field.name for field in dataclasses.fields(SubsetOnlyOptions))
        return SubsetOnlyOptions(**{name: self[name] for name in names if name in self})

    def over(self, opts: Options) -> Options:
        """`opts`, with this subset's values for those that it has."""
        if not self:
            return opts
        implied: dict[str, Any] = {other: False for name, other in EITHER_OR.items() if self.get(name)}
        implied |= {"dataset_name": None, "metadata_file": None}  # They name the run's own folder or table.
        implied |= {"resolution_height": None} if "resolution" in self else {}
        values = {name: value for name, value in (implied | self).items() if hasattr(opts, name)}
        return dataclasses.replace(opts, **values)  # type: ignore[type-var]


@dataclass(frozen=True, kw_only=True)
class SubsetOptions:
    """Several folders."""

    subsets: tuple[Subset, ...] = option(
        (), "More folders. As `[[subsets]]` in a config, each has its own repeats, captions, crops and resolution."
    )

    @property
    def all_subsets(self) -> list[Subset]:
        """The first is the run's own data, and overrides nothing. `Example.subset` is an index into this."""
        return [Subset(), *self.subsets]

    def by_subset(self) -> list[Self]:
        return [subset.over(self) for subset in self.all_subsets]


def largest_side(opts: Any) -> int:
    """Of the square with as many pixels as any subset's images may have."""
    return max(math.isqrt(own.resolution * (own.resolution_height or own.resolution)) for own in opts.by_subset())
