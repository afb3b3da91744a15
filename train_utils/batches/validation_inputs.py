"""The inputs of validation images, prepared before training while the encoders are at hand."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from PIL import Image
from torch import Tensor

from ..console import warn
from ..dataset.decoding import decode, on_background, read_bytes, to_tensor
from ..dataset.examples import Example, ImageFile, PairedImage
from ..errors import TrainingError
from ..files import read_text
from .buckets import Crop, Size, nearest_bucket
from .captions import with_placeholder_filled
from .encodings import Encodings
from .loader import Loader, transformed


@dataclass(frozen=True)
class ValidationInput:
    """What one row of validation images is made from."""

    prompt: str
    images: Mapping[str, str | Path | Image.Image] = field(default_factory=dict)  # By key: a path, URL or image.
    columns: Mapping[str, Any] = field(default_factory=dict)  # Those left out come from the first training image.
    size: Size | None = None  # Width and height; by default the first image's bucket, or a square.


@dataclass
class Prompt:
    """A `ValidationInput` with its size settled and its images cropped."""

    text: str
    size: Size
    columns: Mapping[str, Any] = field(default_factory=dict)
    images: dict[str, Image.Image] = field(default_factory=dict)
    forms: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # By key and form, as a batch holds them.

    @property
    def given(self) -> Image.Image | None:
        """The image that the report shows beside the results."""
        return next(iter(self.images.values()), None)


def _prompts_in(value: str) -> Iterator[str]:
    """A prompt, or a file with one on each line. kohya's switches, as in `a dog --n blurry --w 832`, are no text."""
    lines = [value]
    if re.fullmatch(r"\S+\.(txt|toml|json)", value, re.IGNORECASE) or os.path.isfile(os.path.expanduser(value)):
        if not value.lower().endswith(".txt") or not (path := Path(value).expanduser()).is_file():
            raise TrainingError(f"--validation_prompt {value}: a prompt or an existing .txt file of prompts is wanted")
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip() and line.strip()[0] != "#"]
        if not lines:
            raise TrainingError(f"--validation_prompt {value} holds no prompts")
    for line in lines:
        prompt, *switches = re.split(r"\s+(?=--[a-z]{1,4}\s)", line)
        if switches:
            names = ", ".join(switch.split()[0] for switch in switches)
            warn(f"--validation_prompt: kohya's {names} in {prompt!r} are not read, and are left out of the prompt")
        yield prompt


def inputs_from_flags(values: Sequence[str], paired: Sequence[PairedImage]) -> list[ValidationInput]:
    prompts = [prompt for value in values for prompt in _prompts_in(value)]
    lists = {spec.key: spec.for_validation for spec in paired if spec.for_validation is not None}
    count = max(map(len, [prompts, *lists.values()]))
    for spec in paired:
        if spec.key in lists and not {len(prompts), len(lists[spec.key])} <= {1, count}:
            raise TrainingError(
                f"--validation_prompt has {len(prompts)} values and {spec.validation_flag} has {len(lists[spec.key])}; "
                "give as many of each, or one of either"
            )
    return [
        ValidationInput(prompts[i % len(prompts)], {key: values[i % len(values)] for key, values in lists.items()})
        for i in range(count)
    ]


def _download(url: str) -> bytes:
    with urlopen(url, timeout=60) as response:
        return response.read()


def _open(source: str | Path | Image.Image, spec: PairedImage) -> Image.Image:
    if not isinstance(source, Image.Image):
        name = str(source)
        is_url = name.startswith(("http://", "https://"))
        file = ImageFile(name, partial(_download, name)) if is_url else ImageFile.at(Path(name).expanduser())
        source = decode(read_bytes(file), name, apply_profile=spec.is_encoded)
    return on_background(source).convert("RGB")


def prepare_prompt(given: ValidationInput, loader: Loader, buckets: list[Size], multiple: int) -> Prompt:
    opts, specs = loader.opts, {spec.key: spec for spec in loader.specs}
    if unknown := given.images.keys() - specs.keys():
        raise TrainingError(f"a ValidationInput has the image {min(unknown)!r}, and the data has: {', '.join(specs)}")
    if given.size and any(side <= 0 or side % multiple for side in given.size):
        raise TrainingError(f"a ValidationInput's size must be in multiples of {multiple}, not {given.size}")
    images = {key: _open(source, specs[key]) for key, source in given.images.items()}
    first_bucket = next((nearest_bucket(image.size, buckets) for image in images.values()), None)
    size = given.size or first_bucket or opts.image_size
    for key, image in images.items():
        cropped = Crop.choose(image.size, size, None).apply(image, opts.image_interpolation_mode)
        images[key] = transformed(cropped, specs[key], (opts.seed, "validation"))
    return Prompt(with_placeholder_filled(given.prompt, opts.trigger_word), size, given.columns, images)


def check_columns(prompts: Sequence[Prompt], examples: Sequence[Example]) -> None:
    if wanted := {column for prompt in prompts for column in prompt.columns}:
        present = dict.fromkeys(column for example in examples for column in example.columns)
        if unknown := wanted - present.keys():
            raise TrainingError(
                f"a ValidationInput has the column {min(unknown)!r}, and the data has: {', '.join(present) or 'none'}"
            )


def encode_images(prompt: Prompt, specs: Sequence[PairedImage], encodings: Encodings) -> None:
    """Latents are the VAE's mode here, so that every validation starts from the same."""
    for spec in (spec for spec in specs if spec.key in prompt.images):
        forms = {"pixels": to_tensor(prompt.images[spec.key])}
        if spec.is_encoded and spec.key != "image":
            forms["vae_mode"] = encodings.encode_pixels(forms["pixels"])["mean"].cpu()
            forms["latents"] = encodings.scale(forms["vae_mode"])
        prompt.forms[spec.key] = {form: tensor for form, tensor in forms.items() if form in spec.forms}
