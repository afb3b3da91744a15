"""Judging the pocket model's images, which show one shape on a plain ground, by their pixels."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from train_utils.pocket import demos
from train_utils.pocket.shapes import BACKGROUNDS, COLOURS, Scene

Palette = Mapping[str, tuple[int, int, int]]


def mean(values: Iterable[object]) -> float:
    return float(np.mean(np.array(list(values))))


def nearest(pixels: np.ndarray, palette: Palette) -> np.ndarray:
    """The name of the palette's closest colour, for each pixel."""
    distances = np.linalg.norm(pixels[..., None, :] - np.array(list(palette.values())), axis=-1)
    return np.array(list(palette))[distances.argmin(axis=-1)]


def ground_of(image: np.ndarray) -> np.ndarray:
    return np.median(np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]), axis=0)


def shape_of(image: np.ndarray) -> np.ndarray:
    return np.linalg.norm(image - ground_of(image), axis=-1) > 60


def colour_of(image: np.ndarray) -> str | None:
    shape = shape_of(image)
    return str(nearest(np.median(image[shape], axis=0), COLOURS)) if shape.any() else None


def share_in_colour(images: np.ndarray, wanted: Sequence[Scene]) -> float:
    return mean(colour_of(image) == scene.colour for image, scene in zip(images, wanted, strict=True))


def share_on_ground(images: np.ndarray, grounds: Sequence[str], palette: Palette = BACKGROUNDS) -> float:
    return mean(nearest(ground_of(image), palette) == ground for image, ground in zip(images, grounds, strict=True))


def overlap(images: np.ndarray, masks: Iterable[np.ndarray]) -> float:
    """The mean intersection over union of each image's shape with its mask."""
    pairs = zip(map(shape_of, images), masks, strict=True)
    return mean((shape & mask).sum() / (shape | mask).sum() for shape, mask in pairs)


def silhouettes(scenes: Sequence[Scene]) -> list[np.ndarray]:
    return [np.array(scene.mask()) > 127 for scene in scenes]


def is_subject(image: np.ndarray) -> bool:
    """Cyan around pink, on a plain ground."""
    names = nearest(image, {**COLOURS, **BACKGROUNDS, "fill": demos.SUBJECT_FILL, "core": demos.SUBJECT_CORE})
    return bool((names == "fill").sum() > 100 and (names == "core").sum() > 15 and shape_of(image).mean() < 0.5)
