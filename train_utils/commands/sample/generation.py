"""Images from one base model under several weights. The encoders go before the UNet loads, which it does once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor, nn

from ...adapters.layer import Adapter
from ...adapters.names import Modules
from ...adapters.reading import AdapterReader
from ...console import say
from ...models import BaseModel
from ...models.applied_adapters import with_layers
from ...models.peft_adapters import load_embeddings, modules_of
from ...models.text import Text
from ...precision.devices import release_memory
from ...sampling.denoising import sample_latents
from ...sampling.images import sample_rows
from ...sampling.prompts import Prompt
from .conditioning import Denoiser
from .models import side_model_of
from .weights import Weights


@dataclass(frozen=True)
class Variant:
    """Weights on top of the base model, or with None the base model as it is."""

    label: str
    weights: Weights | None = None
    strength: float = 1.0


def _moved(text: Text, device: torch.device | str) -> Text:
    return Text(*(part.to(device) for part in text))


def _stored_bytes(weights: Weights) -> int:
    files = [weights.path] if weights.path.is_file() else weights.path.glob("*.safetensors")
    return max((path.stat().st_size for path in files), default=0)


class Generation:
    """Samples `count` images for each prompt from one base model, under each variant in turn."""

    def __init__(self, base: BaseModel, prompts: Sequence[Prompt], count: int, guidance: Mapping[str, float]) -> None:
        self.base = base
        self.precision = base.precision
        self.prompts = prompts
        self.count = count
        self.image_guidance = guidance

    @cached_property
    def _modules(self) -> Modules:
        return modules_of(self.base)

    def _adapter(self, variant: Variant) -> Adapter:
        weights = variant.weights
        return AdapterReader(weights.path, self._modules).read() if weights and weights.kind == "adapter" else {}

    @contextmanager
    def _adapted(self, parts: Mapping[str, nn.Module], variant: Variant) -> Iterator[None]:
        adapter = self._adapter(variant)
        with ExitStack() as stack:
            for name in parts.keys() & adapter.keys():
                stack.enter_context(with_layers(parts[name], adapter[name], variant.strength))
            yield

    @torch.no_grad()
    def _encode(self, variants: Sequence[Variant]) -> list[dict[tuple[str, int], Text]]:
        """Encode the prompts under each variant. It reads every adapter, so that a bad file is found early."""
        base = self.base
        encoders = base.load_text_encoders()
        pairs = {pair for prompt in self.prompts for pair in prompt.texts(base.tokenizers)}
        encoded = []
        if base.tokenizers.new_words:
            encoders.add_new_rows()
        for variant in variants:  # The base model's comes first, while the new tokens are as they began.
            if variant.weights:
                load_embeddings(encoders, str(variant.weights.path), are_needed=True)
            with self._adapted(dict(encoders.named_children()), variant), self.precision.autocast():
                self.precision.prepare(encoders).eval()
                texts = {pair: encoders(base.tokenizers(*pair)[None].to(base.device)) for pair in pairs}
            encoded.append({pair: _moved(text, "cpu") for pair, text in texts.items()})
        return encoded

    def _side_model(self, weights: Weights | None) -> nn.Module | None:
        side_model = side_model_of(weights, self.base) if weights else None
        # Its weights count as trainable, which keeps them in fp32 as in validation.
        return side_model.load() if side_model else None

    def _rows(
        self, model: nn.Module, texts: Mapping[tuple[str, int], Text], tile: int | None
    ) -> list[list[Image.Image]]:
        base = self.base

        def latents(prompt: Prompt, number: int) -> Tensor:
            encoded = [_moved(texts[pair], base.device) for pair in prompt.texts(base.tokenizers)]
            return sample_latents(model, base, prompt, encoded, number, self.image_guidance)

        return sample_rows(self.prompts, self.count, latents, base.load_vae, tile)

    def images(self, variants: Sequence[Variant]) -> Iterator[list[list[Image.Image]]]:
        """Yield each variant's images, by prompt and seed."""
        base = self.base
        base.check_unet()
        largest_file = max((_stored_bytes(variant.weights) for variant in variants if variant.weights), default=0)
        tile = base.plan_sampling("Sampling", "a smaller --size", 2 * largest_file)  # An fp16 file doubles in fp32.
        encoded = self._encode(variants)
        release_memory(base.device)
        unet = base.load_unet()
        for variant, texts in zip(variants, encoded, strict=True):
            say(f"Sampling: {variant.label}")
            with self._adapted({"unet": unet}, variant):
                model = Denoiser(unet, self._side_model(variant.weights), variant.strength)
                rows = self._rows(self.precision.prepare(model).eval(), texts, tile)
            del model
            release_memory(base.device)
            yield rows
