"""Captions from an image-to-text model, through transformers."""

import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from ...errors import TrainingError
from ...models.locate import Repository
from ...precision.devices import inference_dtype
from .images import shrunk
from .models import choose_device, load_whole, loading, repository_of
from .options import Options
from .tagger import Tagger, is_tagger
from .wording import caption_from, question_for, tag_caption

RESOLUTION = 768  # Some models take any size, at a cost in memory that a caption does not repay.
MOST_TOKENS = 64
WORD_START = "[Ġ▁]"  # How byte-level and SentencePiece vocabularies write a space.
TASKS = {"florence2": "<CAPTION>"}  # By model type, for models that take a task in place of a question.


def _load_processor(config: Any, source: dict[str, Any]) -> Any:
    """Load the model's processor without its part for videos, which alone would need torchvision."""
    kind = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if kind is None or "video_processor" not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(**source)
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    members = {"get_attributes": classmethod(lambda _: parts), "video_processor": None}
    for_images: Any = type(kind.__name__, (kind,), members)
    return for_images.from_pretrained(**source)


class ImageToText:
    """A chat model is asked the question for these flags. Any other describes the image in its own way."""

    def __init__(self, repository: Repository, device: torch.device, opts: Options) -> None:
        self.opts = opts
        self.question = question_for(opts)
        with loading(repository, device) as source:
            config = transformers.AutoConfig.from_pretrained(**source)
            self.processor = _load_processor(config, source)
            self.is_chat = bool(getattr(self.processor, "chat_template", None))
            if opts.tags and not self.is_chat:
                raise TrainingError(f"--caption_model {repository.name} cannot be asked for tags; leave that flag out")
            model = load_whole(transformers.AutoModelForImageTextToText, source, dtype=inference_dtype(device))
        self.model = model.to(device)
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            # Tiles are for reading text, and take far longer.
            self.processor.image_processor.do_image_splitting = False
        self.first_tokens = self._tokens_for(self.question.next_word) if self.is_chat else []

    def _inputs(self, image: Image.Image) -> Any:
        if not self.is_chat:
            return self.processor(images=[image], text=TASKS.get(self.model.config.model_type), return_tensors="pt")
        asked = [{"type": "image", "image": image}, {"type": "text", "text": self.question.instruction}]
        begun = [{"type": "text", "text": self.question.opening}]
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": begun}]
        return self.processor.apply_chat_template(
            messages, continue_final_message=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def _tokens_for(self, word: str | None) -> list[int]:
        if word is None:
            return []
        pattern = re.compile(f"{WORD_START}({word})")
        return [number for token, number in self.processor.tokenizer.get_vocab().items() if pattern.fullmatch(token)]

    def _steering(self, prompt_length: int) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a logits processor that allows only `first_tokens` at the answer's start."""

        def steer(tokens: Tensor, scores: Tensor) -> Tensor:
            if scores.isnan().any():  # It would write nonsense, with no error.
                raise TrainingError(f"{self.opts.captioner_name} overflows in {self.model.dtype}; pass --device cpu")
            if tokens.shape[1] > prompt_length or not self.first_tokens:
                return scores
            allowed = torch.full_like(scores, -torch.inf)
            allowed[:, self.first_tokens] = scores[:, self.first_tokens]
            return allowed

        return steer

    def __call__(self, image: Image.Image) -> str:
        inputs = self._inputs(shrunk(image, RESOLUTION)).to(self.model.device, self.model.dtype)
        repeats_prompt = self.is_chat and not self.model.config.is_encoder_decoder
        prompt_length = inputs["input_ids"].shape[1] if repeats_prompt else 0
        tokens = self.model.generate(
            **inputs, max_new_tokens=MOST_TOKENS, do_sample=False, logits_processor=[self._steering(prompt_length)]
        )[0, prompt_length:]
        answer = self.processor.decode(tokens, skip_special_tokens=True)
        return caption_from(answer, self.opts, is_cut_off=len(tokens) >= MOST_TOKENS, is_continuation=self.is_chat)


def load_captioner(opts: Options) -> Callable[[Image.Image], str]:
    device = choose_device(opts)
    repository = repository_of(opts.captioner_name, "--caption_model", opts)
    if not is_tagger(repository):
        return ImageToText(repository, device, opts)
    if not opts.tags:
        raise TrainingError(f"--caption_model {repository.name} writes only tags; add --tags")
    tagger = Tagger(repository, device)
    return lambda image: tag_caption(tagger(image), opts)
