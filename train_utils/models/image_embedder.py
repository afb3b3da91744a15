"""DINOv2's view of an image: unit vectors, near those of images that show the same thing."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from .score_model import ScoreModel

# As DINOv2's own image processor, which would need torchvision.
RESIZED = 256
CROPPED = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

PATCHES = 256  # An image of any shape is cut into about this many.
SUBJECT_PATCHES = 16  # Few enough to lie on a small subject.


def normalized(image: Image.Image) -> Tensor:
    pixels = torch.from_numpy(np.array(image)) / 255
    return ((pixels - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)


def pixels_of(image: Image.Image) -> Tensor:
    resized = ImageOps.cover(image.convert("RGB"), (RESIZED, RESIZED), Image.Resampling.BICUBIC)
    left = (resized.width - CROPPED) // 2
    top = (resized.height - CROPPED) // 2
    return normalized(resized.crop((left, top, left + CROPPED, top + CROPPED)))


def subject_among(patches: Tensor) -> Tensor:
    """Average the unit vectors `patches`, [rows, columns, width], that are least like any at the image's edge.

    A background reaches the edge, and a subject mostly does not. This needs no second photo, so it also holds where
    all photos have one background.
    """
    edge = torch.cat([patches[0], patches[-1], patches[:, 0], patches[:, -1]])
    patches = patches.flatten(0, 1)
    nearness_to_edge = (patches @ edge.T).amax(dim=1)
    of_subject = nearness_to_edge.topk(SUBJECT_PATCHES, largest=False).indices
    return F.normalize(patches[of_subject].mean(dim=0), dim=0)


class ImageEmbedder(ScoreModel):
    option = "score_model"
    title = "DINOv2"

    def whole(self, image: Image.Image) -> Tensor:
        """Embed the subject together with its place, as is needed to tell a copy of a photo."""
        with self._running() as model:
            return F.normalize(model(pixels_of(image)[None]).pooler_output[0], dim=0)

    def subject(self, image: Image.Image) -> Tensor:
        """Embed the subject without its background. The image is not cropped, since that could cut the subject."""
        patches_per_pixel = math.sqrt(PATCHES / math.prod(image.size))
        columns, rows = (math.ceil(side * patches_per_pixel - 1e-6) for side in image.size)
        with self._running() as model:
            patch = model.config.patch_size
            resized = image.convert("RGB").resize((columns * patch, rows * patch), Image.Resampling.BICUBIC)
            tokens = model(normalized(resized)[None]).last_hidden_state[0]
            patches = tokens[-rows * columns :].unflatten(0, (rows, columns))  # The class token and registers lead.
            return subject_among(F.normalize(patches, dim=-1))
