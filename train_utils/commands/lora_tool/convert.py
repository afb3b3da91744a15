"""`lora_tool convert`."""

import argparse

from ...console import listed, progress, say
from ...formats.shareable import private_entries, shareable_settings
from ...models.peft_adapters import warn_of_unused_embeddings
from .account import Account
from .base import Base
from .output import write_adapter

READERS = {"kohya": "ComfyUI and Forge", "diffusers": "diffusers", "lycoris": "LyCORIS and kohya"}


def convert(args: argparse.Namespace) -> None:
    """Write an adapter in another format, without the captions, paths and comments in its header."""
    base = Base(args, args.adapter)
    adapter = base.open_adapter(args.adapter, skip_unknown=args.skip_unknown)
    warn_of_unused_embeddings(args.adapter, (), "is not converted; load it beside the result")

    layers = progress(adapter, "Converting", unit="layer", delay=2)
    write_adapter(args, base, layers, shareable_settings(adapter.metadata), adapter.dtype, is_exact=True)
    if adapter.has_dora:
        say(f"Programs read a DoRA's scales differently. These give its trained weights in {READERS[args.to]}.")
    if private := private_entries(adapter.metadata, adapter.location):
        say(f"Left out of the header: {listed(list(private), 8)}.")
    Account().report(args.output, adapter.bytes)
