"""SigLIP's view of images and texts: unit vectors, whose cosine tells how well a text describes an image."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from .score_model import ScoreModel


class PromptEmbedder(ScoreModel):
    option = "score_prompt_model"
    title = "SigLIP"

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load(transformers.PreTrainedTokenizerFast)  # SigLIP's own class would need sentencepiece.

    def token_count(self, word: str) -> int:
        return len(self._tokenizer.tokenize(word))

    def text(self, text: str) -> Tensor:
        with self._running() as model:
            length = model.config.text_config.max_position_embeddings  # It was trained on texts padded to this.
            tokens = self._tokenizer([text.lower()], padding="max_length", max_length=length, truncation=True)
            features = model.get_text_features(input_ids=torch.tensor(tokens.input_ids))
            return F.normalize(features.pooler_output[0], dim=0)

    def image(self, image: Image.Image) -> Tensor:
        with self._running() as model:
            side = model.config.vision_config.image_size
            resized = image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC)
            pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 127.5 - 1
            features = model.get_image_features(pixel_values=pixels[None])
            return F.normalize(features.pooler_output[0], dim=0)
