"""The flags that a dataset was made with, so that adding photos later needs only the short command."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...console import say
from ...files import read_text, write_text
from ...options.parser import given_names
from .options import Options
from .record import OWN_FOLDER

REMEMBERED = ("masks", "max_resolution", "caption_model", "match_model", "mask_model")


def _file(opts: Options) -> Path:
    return opts.folder / OWN_FOLDER / "flags.json"


def remember_flags(opts: Options) -> None:
    write_text(_file(opts), json.dumps({name: getattr(opts, name) for name in (*REMEMBERED, "tags")}))


def with_remembered_flags(opts: Options) -> Options:
    earlier: dict[str, Any] = {}
    with suppress(OSError, ValueError):  # Without the file, the flags are as they are given.
        earlier = json.loads(read_text(_file(opts)))
    names = [name for name in REMEMBERED if name in earlier and name not in given_names(opts)]
    kept = {name: earlier[name] for name in names if earlier[name] != getattr(opts, name)}
    if earlier.get("tags") != opts.tags:  # Tags and sentences have different models.
        kept.pop("caption_model", None)
    if not opts.is_subject:
        kept.pop("masks", None)
    if kept:
        say(f"As the last time: {', '.join(f'--{name} {value}' for name, value in kept.items())}")
    return replace(opts, **kept)
