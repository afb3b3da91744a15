"""Scores that a test dictates by step, so that a run's choices can be foretold. No model is downloaded."""

import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch


class Embedder:
    """Puts a sample at the cosine from the training images that its step is given. No two images are alike."""

    identity = "scripted"
    WIDTH = 512

    def __init__(self, likeness_by_step):
        self.likeness_by_step = likeness_by_step

    def whole(self, image):
        generator = torch.Generator().manual_seed(sum(image.tobytes()[::7]))
        return torch.nn.functional.normalize(torch.randn(self.WIDTH, generator=generator), dim=0)

    def subject(self, image):
        match = re.match(r"step-(\d+)", Path(getattr(image, "filename", "")).name)
        likeness = self.likeness_by_step[int(match[1])] if match else 1.0
        return torch.tensor([likeness, (1 - likeness**2) ** 0.5])


@contextmanager
def scripted_scores(likeness_by_step):
    class Judges:
        bytes = 0
        of_prompts = None

        def __init__(self, _):
            self.of_images = Embedder(dict(likeness_by_step))

    with patch("train_utils.run.lifecycle.Judges", Judges):
        yield
