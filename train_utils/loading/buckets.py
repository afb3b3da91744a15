"""Aspect-ratio buckets and crops. Sizes are (width, height), as in Pillow."""

import math
from dataclasses import dataclass
from functools import cache
from random import Random

from PIL import Image

from ..errors import TrainingError
from ..options.data import CropOptions

Size = tuple[int, int]

MAX_ASPECT = 4  # SDXL was trained up to 2048 x 512.


def make_buckets(resolution: int, step: int) -> list[Size]:
    """The largest sizes within `resolution` squared whose sides are multiples of `step`."""
    buckets = set()
    for short in range(step, resolution + 1, step):
        long = resolution**2 // short // step * step
        if long <= MAX_ASPECT * short:
            buckets |= {(short, long), (long, short)}
    square = resolution // step * step
    return sorted(buckets | {(square, square)})


def buckets_within(area: int, step: int, shortest: int, longest: int) -> list[Size]:
    """kohya's: for each width between the limits, the greatest height that `area` and the limits allow."""
    shortest, longest = max(step, shortest // step * step), math.ceil(longest / step) * step
    sizes = [(side, min(longest, area // side // step * step)) for side in range(shortest, longest + 1, step)]
    square = math.isqrt(area) // step * step
    return sorted({(square, square)} | {size[::way] for size in sizes if size[1] >= shortest for way in (1, -1)})  # type: ignore[arg-type]


def own_bucket(size: Size, area: int, step: int) -> Size:
    """kohya's without upscaling: shrink until one side is a multiple of `step`, the one that then crops less."""
    aspect = size[0] / size[1]

    def rounded(side: float) -> int:
        return max(step, int(side + 0.5) // step * step)

    if math.prod(size) <= area:
        return rounded(size[0]), rounded(size[1])
    width, height = rounded(math.sqrt(area * aspect)), rounded(math.sqrt(area / aspect))
    choices = ((rounded(height * aspect), height), (width, rounded(width / aspect)))
    return min(choices, key=lambda bucket: abs(bucket[0] / bucket[1] - aspect))


class Buckets:
    """Those of one subset. `multiple` is what the model needs of each side."""

    def __init__(self, opts: CropOptions, multiple: int) -> None:
        size = opts.image_size
        self.area, self.are_own = math.prod(size), opts.bucket_no_upscale and not opts.no_buckets
        side = math.isqrt(self.area)
        self.step = step = opts.bucket_step or math.lcm(math.gcd(64 if side >= 512 else 32, *size), multiple)
        if step % multiple or math.gcd(*size) % multiple or step > side:
            raise TrainingError(f"--resolution and --bucket_step must be multiples of {multiple}, the step no larger")
        shortest, longest = opts.min_bucket_reso or min(side // 2, *size), opts.max_bucket_reso or max(2 * side, *size)
        if opts.no_buckets:
            self.sizes = [size]
        elif not (self.are_own or shortest <= side <= longest):
            raise TrainingError(f"the resolution, {side}, must lie between --min_bucket_reso and --max_bucket_reso")
        elif opts.min_bucket_reso or opts.max_bucket_reso or opts.resolution_height:
            self.sizes = buckets_within(self.area, step, shortest, longest)
        else:
            self.sizes = make_buckets(side, step)
        self.choose = cache(self._choose)

    def _choose(self, size: Size) -> Size:
        return own_bucket(size, self.area, self.step) if self.are_own else nearest_bucket(size, self.sizes)


def nearest_bucket(size: Size, buckets: list[Size]) -> Size:
    return min(buckets, key=lambda bucket: abs(math.log(bucket[0] * size[1] / (bucket[1] * size[0]))))


@dataclass(frozen=True, slots=True)
class Crop:
    """Scale the image to `resized`, which covers the bucket, then cut the bucket out, then perhaps mirror it."""

    original: Size
    resized: Size
    bucket: Size
    left: int
    top: int
    flipped: bool = False

    @classmethod
    def choose(
        cls, original: Size, bucket: Size, rng: Random | None, flipped: bool = False, least_scale: float = 0
    ) -> "Crop":
        """Centred if there is no `rng`."""
        scale = max(bucket[0] / original[0], bucket[1] / original[1], least_scale)
        resized = (max(bucket[0], round(original[0] * scale)), max(bucket[1], round(original[1] * scale)))
        left, top = (rng.randint(0, r - b) if rng else (r - b) // 2 for r, b in zip(resized, bucket, strict=True))
        return cls(original, resized, bucket, left, top, flipped)

    @property
    def time_ids(self) -> tuple[int, ...]:
        """SDXL's conditioning, heights first: original size, the crop's corner as the model sees it, target size."""
        left = self.resized[0] - self.bucket[0] - self.left if self.flipped else self.left
        return (self.original[1], self.original[0], self.top, left, self.bucket[1], self.bucket[0])

    def apply(self, image: Image.Image, interpolation: str) -> Image.Image:
        """Also right for a paired image of another size. Only the part that is kept is resampled."""
        (width, height), (full_width, full_height) = self.bucket, self.resized
        xs = [x * image.width / full_width for x in (self.left, self.left + width)]
        ys = [y * image.height / full_height for y in (self.top, self.top + height)]
        cropped = image.resize(self.bucket, Image.Resampling[interpolation.upper()], (xs[0], ys[0], xs[1], ys[1]))
        return cropped.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else cropped
