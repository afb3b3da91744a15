"""`lora_tool combine`."""

import argparse
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import torch

from ...adapters.layer import BIAS_DIFF, DIFF, AdapterLayer, Place, lora_layer
from ...adapters.low_rank import Factors, Limit, added, truncated
from ...adapters.reading import AdapterReader
from ...adapters.stored import files_of, is_embedding_file, safetensors_in
from ...console import counted, listed, progress, say, warn
from ...errors import TrainingError
from ...files import check_path
from ...formats.header import OWN_MARK
from ...formats.shareable import OF_THE_MODEL, TRIGGER, shareable_settings
from ...models.peft_adapters import warn_of_unused_embeddings
from ...run.output_folder import is_run_folder, read_record, run_folder_of
from .account import Account, limit_of
from .base import Base
from .output import write_adapter

Terms = Sequence[tuple[float, AdapterLayer]]  # Each layer with its adapter's weight.


def _locations(names: Sequence[str]) -> list[Path]:
    """One run or one folder stands for its snapshots. Beside other adapters, a run is its final weights."""
    paths = [check_path("the adapter", name) for name in names]
    if len(paths) > 1 or not paths[0].is_dir():
        return paths
    folder = paths[0]
    if is_run_folder(folder):
        snapshots = list(read_record(folder).snapshots().values())
        if not snapshots:
            raise TrainingError(f"{folder} has no snapshots to average; --snapshot_steps makes a run write them")
        return snapshots
    if files_of(folder):
        return paths
    files = [path for path in safetensors_in(folder) if not is_embedding_file(path)]
    snapshot_folders = [path for path in sorted(folder.glob("[!.]*/")) if path.is_dir() and files_of(path)]
    return [*files, *snapshot_folders] or paths


def _run_of(adapter: AdapterReader) -> object:
    """What a run's snapshots have in common: its folder, kohya's session, or our run's name. None if nothing tells."""
    header = adapter.metadata
    is_ours = OWN_MARK.items() <= header.items()  # Some trainers give every file the same title.
    name = header.get("modelspec.title") if is_ours else None
    return run_folder_of(adapter.location) or header.get("ss_session_id") or name


def _weights(given: Sequence[float] | None, adapters: Sequence[AdapterReader]) -> Sequence[float]:
    count = len(adapters)
    if given:
        if len(given) != count:
            raise TrainingError(f"--weights has {counted(len(given), 'number')} for {counted(count, 'adapter')}")
        return given
    runs = {_run_of(adapter) for adapter in adapters}
    if count > 1 and (len(runs) > 1 or None in runs):
        raise TrainingError(
            "nothing shows that these are snapshots of one run, so say how to combine them: "
            f"--weights{' 1' * count} adds them, and --weights{f' {1 / count:.6g}' * count} averages them"
        )
    return [1 / count] * count


def _header(adapters: Sequence[AdapterReader]) -> dict[str, str]:
    """A sum was trained by no one recipe. It keeps the triggers, and what its parts say alike about their model."""
    sources = [shareable_settings(adapter.metadata) for adapter in adapters]
    header = {}
    for key in OF_THE_MODEL:
        values = list(dict.fromkeys(source[key] for source in sources if key in source))
        if len(values) == 1:
            header[key] = values[0]
        elif values:
            warn(f"the adapters differ in {key} ({listed(values)}), so the result does not record it")
    if triggers := dict.fromkeys(source[TRIGGER] for source in sources if TRIGGER in source):
        header[TRIGGER] = ", ".join(triggers)
    return header


def _changes(place: Place, terms: Terms, base: Base) -> list[Factors]:
    """What the adapters, at their weights, add to the base model's weight."""
    changes = [layer.factors().times(weight) for weight, layer in terms if layer.changes_weight and not layer.is_dora]
    doras = [(weight, layer) for weight, layer in terms if layer.is_dora]
    if doras:  # They also rescale the base weight, so their change has full rank.
        before = base.weight_for_dora(place)
        total = torch.zeros_like(before)
        for weight, layer in doras:
            total += weight * (layer.adapted(before) - before)
        changes.append(Factors.of_matrix(total.reshape(len(total), -1)))
    return changes


def _sum(place: Place, terms: Terms, base: Base, limit: Limit, account: Account) -> AdapterLayer:
    shape = base.modules.shape(place)
    changes = _changes(place, terms, base)
    if not changes:
        result = AdapterLayer({}, alpha=1)
    elif len(shape) == 1:  # A norm's weight has no rank.
        up, down = added(changes)
        result = AdapterLayer({DIFF: (up @ down).flatten()}, alpha=1)
    else:
        factors = added(changes)
        if limit.is_set:
            factors = account.truncated(place, truncated(factors, limit))
        result = lora_layer(factors, shape, alpha=limit.rank or 1)

    biases = [weight * layer.tensors[BIAS_DIFF] for weight, layer in terms if BIAS_DIFF in layer.tensors]
    if biases:
        result.tensors[BIAS_DIFF] = torch.stack(biases).sum(dim=0)
    return result


def combine(args: argparse.Namespace) -> None:
    """Add adapters into one LoRA, or average a run's snapshots. It is exact without --rank and --keep."""
    limit = limit_of(args, is_needed=False)
    locations = _locations(args.adapters)
    base = Base(args, locations[0])
    adapters = [base.open_adapter(location) for location in locations]
    weights = _weights(args.weights, adapters)
    for weight, location in zip(weights, locations, strict=True):
        say(f"{weight:8.4g} x {location}")
        warn_of_unused_embeddings(str(location), (), "is not part of the result; load it beside that")
    is_exact = not limit.is_set
    if is_exact and not all(adapter.is_plain_lora for adapter in adapters):
        warn("an exact sum of other kinds than plain LoRA can be larger than the model itself; --rank keeps it small")

    def terms(place: Place) -> Terms:
        pairs = zip(weights, adapters, strict=True)
        return [(weight, adapter.layer(place)) for weight, adapter in pairs if place in adapter.layers]

    account = Account()
    places = [place for place in base.modules.by_place if any(place in adapter.layers for adapter in adapters)]
    layers = (
        (place, _sum(place, terms(place), base, limit, account))
        for place in progress(places, "Combining", unit="layer", delay=2)
    )
    dtype = reduce(torch.promote_types, (adapter.dtype for adapter in adapters))
    write_adapter(args, base, layers, _header(adapters), dtype, is_exact=is_exact)
    account.report(args.output, sum(adapter.bytes for adapter in adapters))
