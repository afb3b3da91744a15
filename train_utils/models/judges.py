"""The models that `--score` downloads."""

from ..options import TrainOptions
from .image_embedder import ImageEmbedder
from .prompt_embedder import PromptEmbedder


class Judges:
    """DINOv2 for likeness and copying, and SigLIP for prompt following unless it is switched off."""

    def __init__(self, options: TrainOptions) -> None:
        self.of_images = ImageEmbedder(options)
        self.of_prompts = None if options.score_prompt_model == "none" else PromptEmbedder(options)
        self.bytes = self.of_images.bytes + (self.of_prompts.bytes if self.of_prompts else 0)
