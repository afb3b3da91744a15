"""A script's own functions on a sample's cropped images: transforms, and images that are made from others."""

from collections.abc import Callable, Mapping, Sequence

from PIL import Image

from ..dataset.decoding import on_background
from ..dataset.examples import PairedImage
from ..errors import TrainingError
from ..randomness import seeded_at
from .batch import Place


def check_keys(specs: Sequence[PairedImage]) -> None:
    keys = [spec.key for spec in specs]
    if len(keys) != len(set(keys)):
        raise TrainingError(f"each image of a sample needs its own key, and these are: {', '.join(keys)}")
    for index, spec in enumerate(specs):
        earlier = keys[:index]
        if spec.make and not (spec.made_from and set(spec.made_from) <= set(earlier)):
            raise TrainingError(f"{spec.key!r} can be made only from images before it: {', '.join(earlier)}")


def as_rgb(image: Image.Image, spec: PairedImage) -> Image.Image:
    """Convert to RGB without transparency. Of a mask, only the brightness is kept."""
    if spec.is_mask:
        return on_background(image, "black").convert("L").convert("RGB")
    return on_background(image).convert("RGB")


def _call(function: Callable[..., Image.Image], images: Sequence[Image.Image], what: str, place: Place) -> Image.Image:
    with seeded_at(*place):
        result = function(*(image.copy() for image in images))
    if not isinstance(result, Image.Image) or result.size != images[0].size:
        got = "a {}x{} one".format(*result.size) if isinstance(result, Image.Image) else f"a {type(result).__name__}"
        size = "{}x{}".format(*images[0].size)
        raise TrainingError(f"{what} must return a PIL image of the size that it gets; it made {got} of {size}")
    return result


def completed(crops: Mapping[str, Image.Image], specs: Sequence[PairedImage], place: Place) -> dict[str, Image.Image]:
    """Add the made images to `crops`, and apply the transforms. A sample's transforms share one seed.

    Call it only in the main thread, since the script's functions use the global generators.
    """
    images = dict(crops)
    for spec in specs:
        if spec.make and spec.key not in images and images.keys() >= set(spec.made_from):
            sources = [images[key] for key in spec.made_from]
            made = _call(spec.make, sources, f"the function for {spec.key!r}", (*place, "make", spec.key))
            images[spec.key] = as_rgb(made, spec)
        if spec.transform and spec.key in images:
            changed = _call(spec.transform, [images[spec.key]], "a transform", (*place, "transform"))
            images[spec.key] = as_rgb(changed, spec)
    return images
