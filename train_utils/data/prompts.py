"""The inputs of validation pictures, prepared before training while the encoders are at hand."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from PIL import Image
from torch import Tensor

from ..errors import TrainingError
from ..models.text import chunks_for
from .buckets import Crop, Size, nearest_bucket
from .decoding import decode, on_background, read_bytes, to_tensor
from .encodings import Encodings
from .examples import Companion, Picture


@dataclass
class Prompt:
    text: str
    size: Size
    given: Image.Image | None = None  # The control or source picture, as cropped,
    pictures: dict[str, Tensor] = field(default_factory=dict)  # and as a batch would hold it.


def _download(url: str) -> bytes:
    with urlopen(url, timeout=60) as response:
        return response.read()


class Prompts:
    def __init__(self, encodings: Encodings, companion: Companion | None, buckets: list[Size]) -> None:
        self.encodings, self.companion, opts = encodings, companion, encodings.opts
        texts = list(opts.validation_prompt) if opts.num_validation_images else []
        self.items = [Prompt(text, (opts.resolution, opts.resolution)) for text in texts]
        if companion is None or not opts.num_validation_images:
            return
        locations = list(companion.for_validation)
        if len(texts) != len(locations) and min(len(texts), len(locations)) != 1:
            raise TrainingError(
                f"--validation_prompt has {len(texts)} values and {companion.validation_flag} has {len(locations)}; "
                "give as many of each, or one of either"
            )
        self.items = []
        for index in range(max(len(texts), len(locations))):
            location = locations[index % len(locations)]
            is_url = location.startswith(("http://", "https://"))
            picture = (
                Picture(location, partial(_download, location)) if is_url else Picture.at(Path(location).expanduser())
            )
            image = on_background(decode(read_bytes(picture), location, apply_profile=companion.kind == "latents"))
            crop = Crop.choose(image.size, nearest_bucket(image.size, buckets), None)
            self.items.append(
                Prompt(texts[index % len(texts)], crop.bucket, crop.apply(image, opts.image_interpolation_mode))
            )

    def chunks(self, text: str) -> int:
        return chunks_for(self.encodings.base.tokenizers.length(text))

    def texts(self) -> list[tuple[str, int]]:
        """Each prompt, and the empty one at the same length for guidance."""
        return [(text, self.chunks(prompt.text)) for prompt in self.items for text in (prompt.text, "")]

    def encode_pictures(self) -> None:
        for prompt in self.items:
            if self.companion and prompt.given:
                pixels = to_tensor(prompt.given)
                is_latent = self.companion.kind == "latents"
                prompt.pictures[self.companion.key] = (
                    self.encodings.encode_pixels(pixels)["mean"].cpu() if is_latent else pixels
                )
