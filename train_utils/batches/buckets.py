"""Aspect-ratio buckets and crops. Sizes are (width, height), as in Pillow."""

import math
from dataclasses import dataclass
from random import Random

from PIL import Image

from ..errors import TrainingError
from ..options.groups import CropOptions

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


def buckets_for(opts: CropOptions, multiple: int) -> list[Size]:
    """`multiple` is what the model needs of each side."""
    usual_step = math.gcd(64 if opts.resolution >= 512 else 32, opts.resolution)
    step = opts.bucket_step or math.lcm(usual_step, multiple)
    if step % multiple or opts.resolution % multiple or step > opts.resolution:
        raise TrainingError(f"--resolution and --bucket_step must be multiples of {multiple}, the step no larger")
    return [(opts.resolution,) * 2] if opts.no_buckets else make_buckets(opts.resolution, step)


def nearest_bucket(size: Size, buckets: list[Size]) -> Size:
    return min(buckets, key=lambda bucket: abs(math.log(bucket[0] * size[1] / (bucket[1] * size[0]))))


@dataclass(frozen=True, slots=True)
class Crop:
    """Scale the image to `resized`, which just covers the bucket, then cut the bucket out, then perhaps mirror it."""

    original: Size
    resized: Size
    bucket: Size
    left: int
    top: int
    flipped: bool = False

    @classmethod
    def choose(cls, original: Size, bucket: Size, rng: Random | None, flipped: bool = False) -> "Crop":
        """Centred if there is no `rng`."""
        scale = max(bucket[0] / original[0], bucket[1] / original[1])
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
