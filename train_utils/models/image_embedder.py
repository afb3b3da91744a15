"""DINOv2's view of an image: a unit vector, near those of images that show the same thing."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import TrainingError, summary
from ..files import cache_root, hash_file, hash_values
from ..options import TrainOptions
from .locate import Repository
from .weight_files import read_config, remembered_hash

# As DINOv2's own image processor, which would need torchvision.
RESIZED = 256
CROPPED = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
WORKING_BYTES = 100 << 20  # For one image at a time.


def pixels_of(image: Image.Image) -> Tensor:
    resized = ImageOps.cover(image.convert("RGB"), (RESIZED, RESIZED), Image.Resampling.BICUBIC)
    left = (resized.width - CROPPED) // 2
    top = (resized.height - CROPPED) // 2
    cropped = resized.crop((left, top, left + CROPPED, top + CROPPED))
    pixels = torch.from_numpy(np.array(cropped)) / 255
    return ((pixels - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)


class ImageEmbedder:
    """Embeds images with DINOv2, which creating it downloads.

    It runs on the CPU in fp32, so it takes no VRAM and scores alike everywhere.
    """

    def __init__(self, options: TrainOptions) -> None:
        self.name = options.score_model
        repository = Repository(self.name, "--score_model", cache_dir=options.cache_dir, token=options.hub_token)
        self.folder = repository.configs()
        config = self.folder / "config.json"
        is_dinov2 = config.is_file() and str(read_config(config).get("model_type")).startswith("dinov2")
        if not is_dinov2:
            raise TrainingError(f"--score_model {self.name} is not a DINOv2 model in transformers' layout")
        files = repository.weight_files("")
        hash_folder = cache_root(options.encoding_cache_dir, options.cache_dir) / "file-hashes"
        file_hashes = [remembered_hash(path, hash_folder, hash_file) for path in files]
        self.identity = hash_values(file_hashes, RESIZED, CROPPED)
        self.bytes = sum(path.stat().st_size for path in files) + WORKING_BYTES

    @cached_property
    def _model(self) -> Any:
        transformers.logging.disable_progress_bar()
        try:
            with torch.random.fork_rng(devices=[]):  # A script may use the global generator.
                return transformers.AutoModel.from_pretrained(self.folder, dtype=torch.float32).eval()
        except Exception as error:  # Its loaders' errors share no base class.
            raise TrainingError(f"--score_model {self.name} cannot be loaded ({summary(error)})") from error

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return F.normalize(self._model(pixels_of(image)[None]).pooler_output[0], dim=0)
