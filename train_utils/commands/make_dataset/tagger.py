"""Booru tags from one of SmilingWolf's WD ViT taggers.

They are published for timm, which needs torchvision. The network is a plain ViT, so torch's own layers run it.
"""

import csv
import io
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor, nn

from ...dataset.decoding import to_tensor
from ...files import read_text
from ...models.locate import Repository
from ...models.weight_files import read_config
from .models import loading

TAGS_FILE = "selected_tags.csv"
GENERAL = "0"  # The other categories are ratings and the names of known characters.
THRESHOLD = 0.35
HEAD_WIDTH = 64
EPSILON = 1e-6


def is_tagger(repository: Repository) -> bool:
    """timm's configs name an `architecture`, and transformers' a `model_type`."""
    config = repository.configs() / "config.json"
    return config.is_file() and "architecture" in read_config(config) and "model_type" not in read_config(config)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, EPSILON)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.norm2 = nn.LayerNorm(width, EPSILON)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attn["qkv"](self.norm1(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value)
        x = x + self.attn["proj"](attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.mlp["fc1"](self.norm2(x)), approximate="tanh")
        return x + self.mlp["fc2"](hidden)


class ViT(nn.Module):
    """A ViT with no class token, under timm's names. Its sizes are those of `weights`, which must fit it exactly."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        width, _, patch, _ = weights["patch_embed.proj.weight"].shape
        depth = sum(name.endswith(".norm1.weight") for name in weights)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch, stride=patch)})
        self.pos_embed = nn.Parameter(torch.empty(weights["pos_embed"].shape))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, EPSILON)
        self.head = nn.Linear(width, len(weights["head.weight"]))
        self.side = patch * round(self.pos_embed.shape[1] ** 0.5)
        self.load_state_dict(weights)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embed["proj"](pixels).flatten(2).transpose(1, 2)
        return self.head(self.norm(self.blocks(patches + self.pos_embed)).mean(dim=1))


class Tagger:
    """Lists an image's general tags, the likeliest first. It is small, so it runs in fp32."""

    def __init__(self, repository: Repository, device: torch.device) -> None:
        self.device = device
        with loading(repository, device):
            architecture = read_config(repository.fetch("config.json"))["architecture"]
            if not architecture.startswith("vit_"):
                raise ValueError(f"of timm's models only WD's ViT taggers run here, and this is a {architecture}")
            rows = csv.DictReader(io.StringIO(read_text(repository.fetch(TAGS_FILE))))
            self.general_tags = {index: row["name"] for index, row in enumerate(rows) if row["category"] == GENERAL}
            self.model = ViT(load_file(repository.weight_files("")[0])).to(device).eval()

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> list[str]:
        side = self.model.side
        square = ImageOps.pad(image, (side, side), Image.Resampling.BICUBIC, color="white")
        pixels = to_tensor(square).flip(0) * 2 - 1  # It was trained on BGR.
        probabilities = self.model(pixels[None].to(self.device))[0].sigmoid().tolist()
        found = [index for index in self.general_tags if probabilities[index] >= THRESHOLD]
        return [self.general_tags[index] for index in sorted(found, key=lambda index: -probabilities[index])]
