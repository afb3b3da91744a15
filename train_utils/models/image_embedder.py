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
from .pretrained import read_config
from .weight_files import remembered_hash

# As DINOv2's own image processor, which would need torchvision.
RESIZED, CROPPED = 256, 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WORKING_BYTES = 100 << 20  # For one image at a time.


def pixels_of(image: Image.Image) -> Tensor:
    resized = ImageOps.cover(image.convert("RGB"), (RESIZED, RESIZED), Image.Resampling.BICUBIC)
    left, top = ((side - CROPPED) // 2 for side in resized.size)
    pixels = torch.from_numpy(np.array(resized.crop((left, top, left + CROPPED, top + CROPPED)))) / 255
    return ((pixels - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).permute(2, 0, 1)


class ImageEmbedder:
    """Creating it downloads the model. It runs on the host in fp32, so it takes no VRAM and scores alike everywhere."""

    def __init__(self, options: TrainOptions) -> None:
        opts = options
        repository = Repository(opts.score_model, "--score_model", cache_dir=opts.cache_dir, token=opts.hub_token)
        self.name, self.folder = opts.score_model, repository.configs()
        has_config = (config := self.folder / "config.json").is_file()
        if not (has_config and str(read_config(config).get("model_type")).startswith("dinov2")):
            raise TrainingError(f"--score_model {self.name} is not a DINOv2 model in transformers' layout")
        files, notes = repository.weight_files(""), cache_root(opts.encoding_cache_dir, opts.cache_dir) / "file-hashes"
        self.identity = hash_values([remembered_hash(path, notes, hash_file) for path in files], RESIZED, CROPPED)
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
