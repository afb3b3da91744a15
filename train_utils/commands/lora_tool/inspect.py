"""`lora_tool inspect`."""

import argparse
import json
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from ...adapters.forms import STORED_MAGNITUDES
from ...adapters.layer import KIND_TITLES, PARTS_WITH_A_RANK, Place, kind_of
from ...adapters.names import split_key
from ...adapters.other_files import what_it_is
from ...adapters.reading import AdapterReader, adapter_files
from ...adapters.stored import StoredTensors, embeddings_beside
from ...console import as_size, counted, listed, say
from ...errors import TrainingError
from ...files import check_path
from ...formats.shareable import TRIGGER, private_entries, shareable_settings
from .account import size_of
from .base import Base

StoredShapes = Mapping[str, Sequence[int]]  # One module's, by part.

GROUPS = {  # By a pattern in a module's name; the first that is found counts.
    "norm": "norms",
    "attn": "attention",
    r"\.ff\.|mlp": "feed-forward",
    "proj_in|proj_out|text_projection": "projections",
    "resnets|samplers": "residual blocks and resamplers",
    "": "embeddings, input and output",
}
LONGEST_VALUE = 300


def _tally(values: Iterable[str]) -> str:
    counts = Counter(values).most_common()
    if len(counts) == 1:
        return counts[0][0]
    return listed([f"{value} in {counted(count, 'layer')}" for value, count in counts], 6)


def _modules_in(files: Sequence[StoredTensors]) -> list[StoredShapes]:
    """The files' tensors by module, for whichever model they are."""
    modules: dict[tuple[int, str], dict[str, Sequence[int]]] = defaultdict(dict)
    for index, file in enumerate(files):
        for name, shape in file.shapes.items():
            if key := split_key(name):
                modules[index, key.module][key.part] = shape
    return [parts for parts in modules.values() if set(parts) != {"alpha"}]


def _kind(parts: StoredShapes) -> str:
    title = KIND_TITLES[kind_of(parts)]
    if parts.keys().isdisjoint(STORED_MAGNITUDES):
        return title
    return "DoRA" if title == "LoRA" else f"{title} with DoRA"


def _ranks(modules: Sequence[StoredShapes]) -> str:
    shapes = (parts[part] for parts in modules for part in PARTS_WITH_A_RANK if parts.get(part))
    return _tally(str(shape[0]) for shape in shapes)


def _group(place: Place) -> str:
    return next(title for pattern, title in GROUPS.items() if re.search(pattern, place.module))


def _facts_of_layers(adapter: AdapterReader) -> dict[str, str]:
    facts = {"Alpha": _tally(f"{layer.alpha:g}" for _, layer in adapter if layer.is_low_rank)}
    for component in dict.fromkeys(place.component for place in adapter.layers):
        groups = Counter(_group(place) for place in adapter.layers if place.component == component)
        details = ", ".join(f"{count:,} {title}" for title, count in groups.most_common())
        facts[f"Layers in {component}"] = f"{groups.total():,} ({details})"
    return facts


def _facts_of_model(args: argparse.Namespace, files: Sequence[StoredTensors]) -> dict[str, str]:
    if title := what_it_is(files[0].shapes):
        return {"It is": title}
    base = Base(args, args.adapter)
    if args.base:
        _ = base.model  # A wrong --base is the command's fault, and no fact about the file.
    try:
        adapter = base.open_adapter(args.adapter)
        fit = f"every layer fits {args.base or 'its base model'}" if base.is_known else "SDXL; every layer fits"
        return {"Model": fit, **_facts_of_layers(adapter)}
    except TrainingError as error:
        return {"It cannot be used": str(error)}


def _commonest_tags(header: Mapping[str, str]) -> str:
    """kohya counts the captions' tags in each folder. The commonest is often the trigger."""
    tags: Counter[str] = Counter()
    with suppress(KeyError, ValueError, AttributeError, TypeError):  # Then the entry is only shown as it is.
        for counts in json.loads(header["ss_tag_frequency"]).values():
            tags.update({tag.strip(): count for tag, count in counts.items()})
        return listed([f"{tag} ({count})" for tag, count in tags.most_common()], 8)
    return ""


def _print_entries(entries: Mapping[str, str], longest: int | None = None) -> None:
    for name, value in entries.items():
        if not value:
            continue
        line = " ".join(f"{name}: {value}".split())  # A header may come from anyone, and must not fake our lines.
        if longest and len(line) > longest:
            line = f"{line[:longest]}..."
        say(textwrap.fill(line, 118, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False))


def _print_from_header(title: str, entries: Mapping[str, str]) -> None:
    if entries:
        say(f"\n{title}")
        _print_entries(entries, LONGEST_VALUE)


def inspect(args: argparse.Namespace) -> None:
    """Show an adapter's kind, model, ranks, layers, trigger and settings, and what else its header gives away."""
    files = [StoredTensors(path) for path in adapter_files(check_path("the adapter", args.adapter))]
    header = files[0].metadata
    modules = _modules_in(files)
    for file in files:
        say(f"{file.path}: {as_size(size_of(file.path))}, {counted(len(file.shapes), 'tensor')}")
    facts = {
        "Kind": _tally(map(_kind, modules)),
        "Rank": _ranks(modules),
        **_facts_of_model(args, files),
        "Trigger": header.get(TRIGGER, "none is recorded"),
        "Commonest tags": _commonest_tags(header),
        "Embeddings in it": listed([word for file in files for word in file.bundled_words]),
        "Embeddings beside it": listed([path.name for path in embeddings_beside(files[0].path.parent)]),
    }
    _print_entries(facts)

    settings = {key: value for key, value in sorted(shareable_settings(header).items()) if value != "None"}
    _print_from_header("Recorded settings:", settings)
    private = private_entries(header, files[0].path)
    _print_from_header("Also in its header, where captions, paths, names and dates may be:", private)
    if private and "Model" in facts:  # Only then can it be converted.
        say("`python -m train_utils.lora_tool convert IN OUT` writes the adapter without those.")
    if not private:
        say("\nIts header holds no other captions, paths, names or dates.")
