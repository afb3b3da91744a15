"""The memory limit, what surely cannot fit in it, and whether the VAE has to decode in tiles."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import TrainingError
from ..options import TrainOptions
from ..options.subsets import largest_side
from ..precision import devices
from ..precision.manager import AutocastManager
from . import advice

GIB = 1 << 30
VAE_TILE = 512
DECODING_MARGIN = 4 / 3  # For the workspace of a convolution, and for gaps.
HEADROOM = 0.95  # A plan aims this far below the limit, for what other programs may take meanwhile.


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MG])(I?)B", text.strip().upper())
    if not match:
        raise TrainingError(f"--max_memory takes a size such as 8GiB or 7500MB, not {text!r}")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    exponent = {"M": 2, "G": 3}[prefix]
    return int(float(number) * base**exponent)


def vae_peak(config: Mapping[str, Any], side: int, dtype: torch.dtype, *, decoding: bool) -> int:
    """The least that the VAE takes: the tensors of the image's size that it holds at once."""
    widths = config["block_out_channels"]
    channels = 3 * widths[1] if decoding else 4 * widths[0]
    return side**2 * channels * dtype.itemsize


class MemoryBudget:
    """Create it before any weights load: what is held by then counts as fixed."""

    def __init__(self, opts: TrainOptions, precision: AutocastManager) -> None:
        self.opts = opts
        self.precision = precision
        self.device = precision.device
        self.limit = parse_size(opts.max_memory) if opts.max_memory else devices.memory_available(self.device)
        self.fixed = devices.memory_in_use(self.device)
        self.still_to_load = devices.LIBRARY_BYTES  # Libraries load on first use, and so do the score models.

    def hold_on_host(self, count: int) -> None:
        """Count bytes that will stay in RAM against the limit, unless the device has memory of its own."""
        if self.device.type != "cuda":
            self.still_to_load += count

    def prepare_for_loading(self) -> None:
        if self.opts.frozen_dtype:  # Or the wide tensors leave holes between the narrow ones, which training fills.
            devices.return_freed_host_memory(self.device, at_once=True)

    def refusal(self, problem: str, changes: Sequence[str]) -> TrainingError:
        last_resort = "raise --max_memory" if self.opts.max_memory else "set --max_memory if you know better"
        advice_text = "; ".join([*changes, last_resort])
        return TrainingError(f"{problem} and the limit is {self.limit / GIB:.2f} GiB. Try: {advice_text}")

    def check(self, needed: int, what: str, changes: Sequence[str]) -> None:
        """Stop if `needed` bytes do not fit. They must be certain: no margin, and no guess."""
        if needed > self.limit:
            raise self.refusal(f"{what} needs at least {needed / GIB:.2f} GiB", changes)

    def check_weights(self, weight_bytes: int, what: str, *, trains_much: bool) -> None:
        changes = advice.for_weights(self.opts, self.precision, trains_much=trains_much)
        self.check(self.fixed + weight_bytes, what, changes)

    @property
    def _vae_side(self) -> int:
        """The most that the VAE works on at once."""
        return min(largest_side(self.opts), VAE_TILE) if self.opts.vae_tiling else largest_side(self.opts)

    def check_vae(self, config: Mapping[str, Any], dtype: torch.dtype) -> None:
        needed = self.fixed + vae_peak(config, self._vae_side, dtype, decoding=False)
        tiling = [] if self.opts.vae_tiling else ["--vae_tiling"]
        self.check(needed, "Encoding an image", [*tiling, "a lower --resolution"])

    def vae_tile(self, held: int, config: Mapping[str, Any], dtype: torch.dtype) -> tuple[int | None, int]:
        """The tile for decoding beside `held` bytes, if a whole image does not fit, and the least that it takes."""
        whole = vae_peak(config, self._vae_side, dtype, decoding=True)
        if self._vae_side <= VAE_TILE or held + DECODING_MARGIN * whole <= HEADROOM * self.limit:
            return None, whole
        return VAE_TILE, vae_peak(config, VAE_TILE, dtype, decoding=True)

    def plan_sampling(
        self, weight_bytes: int, config: Mapping[str, Any], dtype: torch.dtype, what: str, way_out: str
    ) -> int | None:
        """The tile to decode in, if one is needed. `what` and `way_out` are for the refusal."""
        held = self.fixed + weight_bytes
        tile, decoding = self.vae_tile(held + self.still_to_load, config, dtype)
        self.check(held + decoding, what, [way_out, *advice.for_weights(self.opts, self.precision, trains_much=False)])
        return tile
