"""Several runs, files or folders to compare, and what each is called."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...console import listed, say
from ...errors import TrainingError
from ...files import check_path
from ...options.trial import MODEL, POCKET
from ...run.output_folder import is_run_folder, run_folder_of
from ...run.record import SNAPSHOTS
from ...run.unrecorded_folders import config_in
from .weights import NoWeightsYet, Source, find_source


def _natural_order(path: Path) -> str:
    """Sort rank-8 before rank-16."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name.casefold())


def _runs_in(folder: Path) -> list[Path]:
    """The runs that a plain folder holds. Trials on the pocket model count only if there are no others."""
    if not folder.is_dir() or run_folder_of(folder):
        return []
    runs = sorted(filter(is_run_folder, folder.glob("[!.]*/")), key=_natural_order)
    trials = [run for run in runs if config_in(run).get(MODEL) == POCKET]
    if trials and trials != runs:
        say(f"Left out, since they are trials on the pocket model: {listed([run.name for run in trials])}.")
        return [run for run in runs if run not in trials]
    return runs


def _sources_in(folder: Path, runs: Sequence[Path], snapshots: Sequence[str], will_score: bool) -> list[Source]:
    if files := sorted(path.name for path in folder.glob("[!.]*.safetensors")):
        say(f"Left out, since only the runs in {folder} are taken: {listed(files)}. Name a file to add it.")
    sources = []
    for run in runs:
        try:
            sources.append(find_source(str(run), snapshots, will_score=will_score))
        except NoWeightsYet as error:
            say(f"Left out: {error}.")
    if not sources:
        raise TrainingError(f"none of the runs in {folder} has such weights")
    return sources


def _has_snapshots_to_choose(path: Path) -> bool:
    return is_run_folder(path) or path.name == SNAPSHOTS or bool(_runs_in(path))


def _labelled(sources: Sequence[Source]) -> list[Source]:
    """Number those of one name. Their folders would tell them apart too, but a report shows no paths."""
    counts = Counter(source.label.casefold() for source in sources)
    taken = set(counts)
    labelled = []
    for source in sources:
        label = source.label
        if counts[label.casefold()] > 1:
            numbered = (f"{source.label} ({number})" for number in range(1, len(taken) + 2))
            label = next(name for name in numbered if name.casefold() not in taken)
            taken.add(label.casefold())
            say(f"{label} is {source.weights[-1].path}")
        labelled.append(replace(source, label=label))
    return labelled


def find_sources(locations: Sequence[str], snapshots: Sequence[str], *, will_score: bool = False) -> list[Source]:
    paths = [check_path("RUN_OR_FILE", location) for location in locations]
    has_runs = any(map(_has_snapshots_to_choose, paths))
    found = []
    for location, path in zip(locations, paths, strict=True):
        if runs := _runs_in(path):
            found += _sources_in(path, runs, snapshots, will_score)
        elif has_runs and not _has_snapshots_to_choose(path):  # --snapshots is meant for the runs beside it.
            found.append(find_source(location, ()))
        else:
            found.append(find_source(location, snapshots, will_score=will_score))

    distinct: dict[tuple[Path, ...], Source] = {}
    for source in found:
        distinct.setdefault(tuple(weights.path.resolve() for weights in source.weights), source)
    return _labelled(list(distinct.values()))
