"""Several folders in one run, each of which may override the options about its images and captions."""

import dataclasses
import math
import tomllib
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeVar

from ..errors import TrainingError
from . import data, groups
from .specs import Spec, option, specs_of, with_values
from .suggestions import hint_for

Options = TypeVar("Options")

PAIRED_FOLDER = "_data_dir"  # The ending of an option for a folder of paired images, such as conditioning_data_dir.
EITHER_OR = {"center_crop": "random_crop", "random_crop": "center_crop"}


@dataclass(frozen=True, kw_only=True)
class SubsetOnlyOptions:
    """What only a subset can say."""

    regularization: bool = option(False, "Its images are repeated or left out until they equal the others in number.")
    loss_weight: float = option(1.0, "Multiplies its images' loss.", at_least=0)
    recursive: bool = option(True, "Read its subfolders too.")


@cache
def subset_specs() -> dict[str, Spec]:
    shared = (data.DatasetOptions, groups.StepOptions, data.CropOptions, data.CaptionOptions)
    specs = {name: spec for group in shared for name, spec in specs_of(group).items() if spec.rules.per_subset}
    return specs | specs_of(SubsetOnlyOptions)


def _spec_for(key: str) -> Spec:
    specs = subset_specs()
    if key in specs:
        return specs[key]
    if key.endswith(PAIRED_FOLDER):  # Whether the script has such images is checked later.
        return dataclasses.replace(specs["train_data_dir"], name=key)
    hint = hint_for(key, specs).replace("see --help", "it belongs above the first [[subsets]], if at all")
    raise TrainingError(f"a subset has no {key}; {hint}")


class Subset(dict[str, Any]):
    """One subset's settings. It has only the keys that the user has given."""

    @classmethod
    def parse(cls, given: Any) -> Self:
        """Read a subset from a TOML table, the same inline as a flag's value, or a bare folder."""
        if isinstance(given, str):
            try:
                given = tomllib.loads(f"t={given}")["t"] if given.startswith("{") else {"train_data_dir": given}
            except ValueError as error:
                raise TrainingError(f"--subsets {given} is not a TOML table: {error}") from error
        if not isinstance(given, dict):
            raise TrainingError(f"--subsets takes folders or tables, not {given!r}")
        subset = cls()
        problems = [] if given.get("train_data_dir") else ["it has no train_data_dir"]
        for key, value in given.items():
            try:
                subset[key] = _spec_for(key).convert(value)
            except TrainingError as error:
                problems.append(str(error).replace("--", ""))
        if subset.get("center_crop") and subset.get("random_crop"):
            problems.append("choose one of center_crop and random_crop")
        if problems:
            raise TrainingError(f"the subset {given.get('train_data_dir', given)}: {'; '.join(problems)}")
        return subset

    @property
    def paired_folders(self) -> list[str]:
        """The keys that name folders of paired images."""
        return [key for key in self if key not in subset_specs()]

    @property
    def own(self) -> SubsetOnlyOptions:
        names = (field.name for field in dataclasses.fields(SubsetOnlyOptions))
        return SubsetOnlyOptions(**{name: self[name] for name in names if name in self})

    def over(self, opts: Options) -> Options:
        """Return `opts` with this subset's values for the options that it has."""
        if not self:
            return opts
        implied: dict[str, Any] = {other: False for name, other in EITHER_OR.items() if self.get(name)}
        implied |= {"dataset_name": None, "metadata_file": None}  # They name the run's own folder or table.
        if "resolution" in self:
            implied["resolution_height"] = None
        values = {name: value for name, value in (implied | self).items() if hasattr(opts, name)}
        return with_values(opts, **values)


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
    """The side of a square with as many pixels as any subset's images may have."""
    areas = [subset.resolution * (subset.resolution_height or subset.resolution) for subset in opts.by_subset()]
    return math.isqrt(max(areas))
