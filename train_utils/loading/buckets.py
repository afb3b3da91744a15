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
    """Return kohya's buckets: for each width between the limits, the greatest height that they and `area` allow."""
    shortest = max(step, shortest // step * step)
    longest = math.ceil(longest / step) * step
    square = math.isqrt(area) // step * step
    buckets = {(square, square)}
    for width in range(shortest, longest + 1, step):
        height = min(longest, area // width // step * step)
        if height >= shortest:
            buckets |= {(width, height), (height, width)}
    return sorted(buckets)


def bucket_without_upscaling(size: Size, area: int, step: int) -> Size:
    """Return kohya's bucket for an image that must not be upscaled.

    A large image shrinks until one side is a multiple of `step`: the side for which less is then cropped.
    """
    aspect = size[0] / size[1]

    def rounded(side: float) -> int:
        return max(step, int(side + 0.5) // step * step)

    if math.prod(size) <= area:
        return rounded(size[0]), rounded(size[1])
    width = rounded(math.sqrt(area * aspect))
    height = rounded(math.sqrt(area / aspect))
    choices = ((rounded(height * aspect), height), (width, rounded(width / aspect)))
    return min(choices, key=lambda bucket: abs(bucket[0] / bucket[1] - aspect))


class Buckets:
    """Chooses the bucket for each image of one subset. The model needs each side to be a multiple of `multiple`."""

    def __init__(self, opts: CropOptions, multiple: int) -> None:
        size = opts.image_size
        self.area = math.prod(size)
        self.no_upscale = opts.bucket_no_upscale and not opts.no_buckets
        side = math.isqrt(self.area)

        # By default the usual step, or less if that does not divide the resolution.
        usual_step = 64 if side >= 512 else 32
        step = opts.bucket_step or math.lcm(math.gcd(usual_step, *size), multiple)
        if step % multiple or math.gcd(*size) % multiple or step > side:
            raise TrainingError(f"--resolution and --bucket_step must be multiples of {multiple}, the step no larger")
        self.step = step

        shortest = opts.min_bucket_reso or min(side // 2, *size)
        longest = opts.max_bucket_reso or max(2 * side, *size)
        if opts.no_buckets:
            self.sizes = [size]
        elif not (self.no_upscale or shortest <= side <= longest):
            raise TrainingError(f"the resolution, {side}, must lie between --min_bucket_reso and --max_bucket_reso")
        elif opts.min_bucket_reso or opts.max_bucket_reso or opts.resolution_height:
            self.sizes = buckets_within(self.area, step, shortest, longest)
        else:
            self.sizes = make_buckets(side, step)
        self.choose = cache(self._choose)

    def _choose(self, size: Size) -> Size:
        if self.no_upscale:
            return bucket_without_upscaling(size, self.area, self.step)
        return nearest_bucket(size, self.sizes)


def nearest_bucket(size: Size, buckets: list[Size]) -> Size:
    """Return the bucket whose aspect ratio is nearest to the image's, on a logarithmic scale."""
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
        """Scale `original` to cover `bucket`, and place the crop at random, or in the centre if there is no `rng`."""
        scale = max(bucket[0] / original[0], bucket[1] / original[1], least_scale)
        resized = (max(bucket[0], round(original[0] * scale)), max(bucket[1], round(original[1] * scale)))
        spare_width = resized[0] - bucket[0]
        spare_height = resized[1] - bucket[1]
        left = rng.randint(0, spare_width) if rng else spare_width // 2
        top = rng.randint(0, spare_height) if rng else spare_height // 2
        return cls(original, resized, bucket, left, top, flipped)

    @property
    def time_ids(self) -> tuple[int, ...]:
        """SDXL's conditioning, heights first: original size, the crop's corner as the model sees it, target size."""
        left = self.resized[0] - self.bucket[0] - self.left if self.flipped else self.left
        return (self.original[1], self.original[0], self.top, left, self.bucket[1], self.bucket[0])

    def apply(self, image: Image.Image, interpolation: str) -> Image.Image:
        """Crop `image`, which may be a paired image of another size. Only the part that is kept is resampled."""
        width, height = self.bucket
        resized_width, resized_height = self.resized
        box = (  # In the image's own pixels.
            self.left * image.width / resized_width,
            self.top * image.height / resized_height,
            (self.left + width) * image.width / resized_width,
            (self.top + height) * image.height / resized_height,
        )
        cropped = image.resize(self.bucket, Image.Resampling[interpolation.upper()], box)
        return cropped.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else cropped
