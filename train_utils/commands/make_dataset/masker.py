"""Subject masks: DINOv2 finds what stands out in an image and recurs in the others, and SAM 2 outlines it."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from ...models.image_embedder import normalized
from .images import open_photo
from .models import choose_device, load_whole, loading, repository_of
from .options import Options

GRID = 32  # DINOv2's patches along a side.
MOST_REFERENCES = 8
SHARPNESS = 10  # Of the softmax by which similar patches share their attention.
THRESHOLD = 0.65  # Of the heat, from 0 to 1.
LEAST_OVERLAP = 0.3  # Intersection over union. Below it, the two models do not mean the same thing.
GROWTH_ROUNDS = 4
SPECK = 0.01  # Of the mask. A separate piece below this is noise.
MARGIN = 1 / 128  # Of the side: one latent pixel at 1024 px, so that the subject's outline is learnt too.


def _pixels(image: Image.Image, side: int, device: torch.device) -> Tensor:
    """Squeeze the whole image into a square. Both models' own processors would need torchvision."""
    square = image.resize((side, side), Image.Resampling.BICUBIC)
    return normalized(square)[None].to(device)


def _from_0_to_1(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-6)


def _largest_region(heat: Tensor) -> np.ndarray:
    """The largest connected set of hot patches, as booleans. The median removes DINOv2's stray patches."""
    is_hot = cv2.medianBlur(heat.view(GRID, GRID).numpy(), 3) > THRESHOLD
    count, labels, stats, _ = cv2.connectedComponentsWithStats(is_hot.astype(np.uint8))
    if count == 1:  # Label 0 is the background.
        return is_hot
    return labels == 1 + stats[1:, cv2.CC_STAT_AREA].argmax()


def _without_specks(mask: np.ndarray) -> np.ndarray:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    is_large = stats[:, cv2.CC_STAT_AREA] >= SPECK * mask.sum()
    return mask & is_large[labels]


def _widened(mask: np.ndarray) -> np.ndarray:
    radius = round(MARGIN * mask.size**0.5)
    return cv2.dilate(mask, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1)))


class SubjectMasker:
    """Makes a mask that is white on the subject, or all black if it finds none. `images` all show that subject."""

    def __init__(self, opts: Options, images: Sequence[Path]) -> None:
        self.device = choose_device(opts)
        # Both are small, so they run in fp32, which is safe on every device.
        with loading(repository_of(opts.match_model, "--match_model", opts), self.device) as source:
            self.dino = load_whole(transformers.Dinov2Model, source, dtype=torch.float32, attn_implementation="eager")
        with loading(repository_of(opts.mask_model, "--mask_model", opts), self.device) as source:
            self.sam = load_whole(transformers.Sam2Model, source, dtype=torch.float32)
        self.dino.to(self.device)
        self.sam.to(self.device)
        self.sam_side = self.sam.config.prompt_encoder_config.image_size
        count = min(len(images), MOST_REFERENCES)
        spread_out = [images[index * len(images) // count] for index in range(count)]
        self.references = {path: self._look_at(open_photo(path))[0] for path in spread_out}

    @torch.no_grad()
    def _look_at(self, image: Image.Image) -> tuple[Tensor, Tensor]:
        """Return each patch's unit vector, and the attention that the class token pays to it."""
        output = self.dino(_pixels(image, GRID * self.dino.config.patch_size, self.device), output_attentions=True)
        patches = F.normalize(output.last_hidden_state[0, 1:], dim=-1)
        attention = output.attentions[-1][0, :, 0, 1:].mean(dim=0)
        return patches.cpu(), attention.cpu()

    def _heat(self, image: Image.Image, path: Path) -> Tensor:
        """Score each patch from 0 to 1. Attention alone would take any striking thing, and matches any shared wall."""
        patches, attention = self._look_at(image)
        ranks = attention.argsort().argsort().float()  # A few patches get most of the attention.
        stands_out = _from_0_to_1((SHARPNESS * patches @ patches.T).softmax(dim=-1) @ ranks)
        best_matches = [(patches @ other.T).amax(dim=1) for name, other in self.references.items() if name != path]
        if not best_matches:
            return stands_out
        recurs = _from_0_to_1(torch.stack(best_matches).mean(dim=0))
        return _from_0_to_1(stands_out * recurs).sqrt()

    def _answer_like(self, wanted: np.ndarray, embeddings: list[Tensor], slack: float) -> Tensor | None:
        """Prompt SAM with a box around `wanted`, and return the logits of its answer that is most like that."""
        left, top, width, height = cv2.boundingRect(wanted.astype(np.uint8))
        corners = torch.tensor([[[left, top, left + width, top + height]]]) / len(wanted)
        box = (corners + slack * torch.tensor([-1, -1, 1, 1])).clamp(0, 1) * self.sam_side
        output = self.sam(image_embeddings=embeddings, input_boxes=box.to(self.device), multimask_output=True)
        answers = output.pred_masks[0, 0].cpu()

        covered = F.adaptive_avg_pool2d((answers > 0).float(), len(wanted))
        target = torch.from_numpy(wanted).float()
        overlaps = torch.minimum(covered, target).sum(dim=(1, 2)) / torch.maximum(covered, target).sum(dim=(1, 2))
        return answers[overlaps.argmax()] if overlaps.max() >= LEAST_OVERLAP else None

    @torch.no_grad()
    def _outline(self, image: Image.Image, region: np.ndarray) -> Tensor | None:
        """Return the logits of the thing in `region`."""
        embeddings = self.sam.get_image_embeddings(_pixels(image, self.sam_side, self.device))
        logits = self._answer_like(region, embeddings, slack=0)
        if logits is None:
            return None
        # SAM stops at the box, which may cut off hair or an arm. A looser one lets the mask grow to the real edge.
        # It never shrinks: a later answer may be only the clothes, and a lost face costs more than some background.
        for _ in range(GROWTH_ROUNDS):
            wider = self._answer_like(_without_specks(logits.numpy() > 0), embeddings, slack=1 / GRID)
            if wider is not None:
                logits = torch.maximum(logits, wider)
        return logits

    def __call__(self, path: Path) -> Image.Image:
        image = open_photo(path)
        region = _largest_region(self._heat(image, path))
        logits = self._outline(image, region) if region.any() else None
        if logits is None:
            return Image.new("L", image.size, "black")
        is_subject = cv2.resize(logits.numpy(), image.size, interpolation=cv2.INTER_LINEAR) > 0
        return Image.fromarray(_widened(_without_specks(is_subject).astype(np.uint8) * 255))
