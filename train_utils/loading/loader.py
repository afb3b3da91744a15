"""From a sample to tensors, and from those to a batch on the device."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..dataset.decoding import to_tensor
from ..dataset.examples import Example, PairedImage
from ..dataset.masks import mask_source, open_mask
from ..errors import TrainingError
from ..models.text import Text
from ..options import TrainOptions
from ..precision.devices import send
from ..randomness import generator_at, random_at
from .augmentation import completed
from .batch import Batch, Images, Place
from .buckets import Crop, Size
from .caption_lengths import CaptionLengths
from .captions import as_trained, caption_for_sample, varies, with_placeholder_filled
from .columns import columns_in
from .encodings import Encodings, Entry, cropped_mask


@dataclass(frozen=True, slots=True)
class Sample:
    """One use of an example. Its flip, caption and noise follow from its place in the stream.

    So does its crop with --random_crop. Otherwise each image has one crop for the whole run, which can be cached.
    """

    example: Example
    bucket: Size
    place: Place
    augmented: bool = True  # Held-out examples are always seen the same way.


@dataclass
class LoadedSample:
    """A sample's tensors and images on the host, before they are stacked into a batch."""

    sample: Sample
    crop: Crop
    tokens: Tensor
    text: Entry | None
    cached: dict[str, Entry]
    pixels: dict[str, Tensor]
    unfinished: dict[str, Image.Image]  # They await a transform, or others are made from them.
    mask: Tensor


class Loader:
    """Loads samples, and collates them into batches.

    `specs` are the training image, under the key "image", and the images paired with it; none for prompts alone.
    """

    def __init__(
        self,
        opts: TrainOptions,
        encodings: Encodings,
        specs: Sequence[PairedImage],
        trains_text: bool,
        other_prompts: Iterable[str] = (),
    ) -> None:
        self.opts = opts
        self.encodings = encodings
        self.specs = specs
        self.trains_text = trains_text
        self.lengths = CaptionLengths(encodings.tokenizers, opts.max_token_length, one_pass=opts.fused_backward)
        # What captions are checked against. The pocket model spells out most words, so its counts are not SDXL's.
        self.token_limit = None if encodings.base.is_pocket else self.lengths.token_limit
        self.by_subset = opts.by_subset()
        self.loss_weights = [subset.own.loss_weight for subset in opts.all_subsets]

        has_random_crop = any(subset_opts.random_crop for subset_opts in self.by_subset)
        self.runs_vae = any(spec.is_encoded and (has_random_crop or not spec.is_as_stored) for spec in specs)
        # The images from which others are made.
        self.source_keys = {key for spec in specs if spec.make for key in spec.made_from}
        self.mask_key = next((spec.key for spec in specs if "loss_mask" in spec.forms), None)

        trigger = None if "placeholder" in opts.tolerate else opts.trigger_word
        # From a prompt as the script gives it to the text that is encoded.
        self.other_prompts = {prompt: with_placeholder_filled(prompt, trigger) for prompt in other_prompts}
        self.captions_vary = any(varies(subset_opts) for subset_opts in self.by_subset)
        self.caches_text = not (trains_text or self.captions_vary)

    def options_for(self, example: Example) -> TrainOptions:
        return self.by_subset[example.subset]

    def trigger_for(self, example: Example) -> str | None:
        return None if example.is_class else self.options_for(example).trigger_word

    def captions_of(self, example: Example) -> list[str]:
        return [as_trained(text, self.trigger_for(example), self.options_for(example)) for text in example.captions]

    def specs_for(self, example: Example) -> list[PairedImage]:
        """Return the specs of the images that this example has, or that can be made from those."""
        keys = {"image", *example.paired}
        for spec in self.specs:
            if spec.make and keys.issuperset(spec.made_from):
                keys.add(spec.key)
        return [spec for spec in self.specs if spec.key in keys]

    def cached_keys_of(self, example: Example) -> list[str]:
        if self.options_for(example).random_crop:
            return []
        return [spec.key for spec in self.specs_for(example) if spec.is_encoded and spec.is_as_stored]

    def _crop(self, example: Example, bucket: Size, rng: Random | None, flipped: bool) -> Crop:
        opts = self.options_for(example)
        is_small = math.prod(example.size) <= math.prod(opts.image_size)
        keeps_scale = is_small and opts.bucket_no_upscale and not opts.no_buckets
        return Crop.choose(example.size, bucket, rng, flipped, least_scale=1 if keeps_scale else 0)

    def fixed_crop(self, example: Example, bucket: Size, flipped: bool = False) -> Crop:
        rng = None if self.options_for(example).center_crop else random_at(self.opts.seed, "crop", example.stem)
        return self._crop(example, bucket, rng, flipped)

    def crop_for(self, sample: Sample) -> Crop:
        opts = self.options_for(sample.example)
        flipped = sample.augmented and opts.random_flip and random_at(*sample.place, "flip").random() < 0.5
        if sample.augmented and opts.random_crop:
            return self._crop(sample.example, sample.bucket, random_at(*sample.place, "crop"), flipped)
        return self.fixed_crop(sample.example, sample.bucket, flipped)

    def caption_for(self, sample: Sample) -> str:
        example = sample.example
        if not sample.augmented:
            return self.captions_of(example)[0]
        rng = random_at(*sample.place, "caption")
        return caption_for_sample(example.captions, self.trigger_for(example), self.options_for(example), rng)

    def batch_kind(self, sample: Sample) -> tuple[Size, int]:
        """Return a key that is equal for samples that can be stacked into one batch."""
        if not self.lengths.splits_batches:
            return sample.bucket, 0
        return sample.bucket, self.lengths.group_of(self.lengths.of(self.caption_for(sample)))

    def cropped(self, example: Example, spec: PairedImage, crop: Crop) -> Image.Image:
        if spec.is_mask:
            return cropped_mask(example, spec.key, crop)
        return self.encodings.cropped(example, spec.key, crop, apply_profile=spec.is_encoded)

    def images_of(self, sample: Sample) -> dict[str, Image.Image]:
        """Return all of a sample's images, as they are trained on. Call it only in the main thread."""
        crop = self.crop_for(sample)
        specs = self.specs_for(sample.example)
        crops = {spec.key: self.cropped(sample.example, spec, crop) for spec in specs if not spec.make}
        images = completed(crops, specs, sample.place)
        return {spec.key: images[spec.key] for spec in specs}

    def loss_mask(self, example: Example, crop: Crop) -> Image.Image | None:
        """Return the cropped loss mask, from a folder, a -masklabel.png file or the alpha channel, if there is one."""
        source = mask_source(example, self.mask_key, uses_alpha=self.options_for(example).masked_loss)
        return None if source is None else crop.apply(open_mask(example, source), "box")

    def _mask(self, example: Example, crop: Crop) -> Tensor:
        """Return each latent pixel's weight in the loss."""
        stride = self.encodings.latent_stride
        weight = self.loss_weights[example.subset]
        mask = self.loss_mask(example, crop)
        if mask is None:
            width, height = crop.bucket
            return torch.full((1, height // stride, width // stride), weight)
        return weight * to_tensor(mask.reduce(stride))

    def _read_text(self, caption: str, label: str) -> tuple[Tensor, Entry | None]:
        """Return the caption's tokens and, if text is cached, its embeddings."""
        tokens = self.encodings.tokenizers(caption, self.lengths.of(caption))
        if not self.caches_text:
            return tokens, None
        return tokens, self.encodings.read(self.encodings.text_key(tokens), label)

    def load(self, sample: Sample) -> LoadedSample:
        """Read a sample's files and cache entries. It touches no device, so any thread may call it."""
        example = sample.example
        crop = self.crop_for(sample)
        tokens, text = self._read_text(self.caption_for(sample), f"{example.name}'s caption")

        cached = {}
        for key in self.cached_keys_of(example):
            cache_key = self.encodings.latent_key(example, key, crop)
            cached[key] = self.encodings.read(cache_key, example.image.label)

        pixels = {}
        unfinished = {}
        for spec in self.specs_for(example):
            if spec.make:
                continue
            needs_encoding = spec.is_encoded and spec.key not in cached
            if spec.transform or spec.key in self.source_keys:
                unfinished[spec.key] = self.cropped(example, spec, crop)
            elif "pixels" in spec.forms or needs_encoding:
                pixels[spec.key] = to_tensor(self.cropped(example, spec, crop))
        return LoadedSample(sample, crop, tokens, text, cached, pixels, unfinished, self._mask(example, crop))

    def with_longest_text(self, loaded: LoadedSample, batch_size: int) -> LoadedSample:
        """The sample with the first chunk of its caption repeated, to as many chunks as a batch can have."""
        if self.lengths.fixed:
            return loaded
        chunks = self.lengths.most_in_a_batch(batch_size)
        tokens = loaded.tokens[:, :1].repeat(1, chunks, 1)
        if loaded.text is None:
            return replace(loaded, tokens=tokens)
        states = loaded.text["states"][: tokens.shape[2]].repeat(chunks, 1)
        return replace(loaded, tokens=tokens, text={**loaded.text, "states": states})

    def _finish_images(self, loaded: LoadedSample) -> None:
        images = completed(loaded.unfinished, self.specs, loaded.sample.place)
        loaded.pixels |= {key: to_tensor(image) for key, image in images.items()}
        loaded.unfinished = {}

    def _time_ids(self, crop: Crop) -> list[int]:
        original_height, original_width, top, left, height, width = crop.time_ids
        if self.opts.crops_coords_top_left_h is not None:
            top = self.opts.crops_coords_top_left_h
        if self.opts.crops_coords_top_left_w is not None:
            left = self.opts.crops_coords_top_left_w
        return [original_height, original_width, top, left, height, width]

    def _stack(self, tensors: Iterable[Tensor]) -> Tensor:
        parts = list(tensors)
        device = self.encodings.device
        if len({part.device for part in parts}) > 1:  # One subset's are cached, and another's were just encoded.
            parts = [send(part, device) for part in parts]
        return send(torch.stack(parts), device)

    def _forms_of(self, spec: PairedImage, loaded: Sequence[LoadedSample]) -> dict[str, Tensor]:
        """Stack one image of each sample in the forms that `spec` asks for: pixels, the VAE's mode or latents."""
        forms = {}
        if "pixels" in spec.forms:
            forms["pixels"] = self._stack(item.pixels[spec.key] for item in loaded)
        if not spec.is_encoded:
            return forms

        entries = [item.cached.get(spec.key) or self.encodings.encode_pixels(item.pixels[spec.key]) for item in loaded]
        mean = self._stack(entry["mean"] for entry in entries)
        if "vae_mode" in spec.forms:
            forms["vae_mode"] = mean
        if "latents" in spec.forms:
            std = self._stack(entry["deviation"] for entry in entries)
            forms["latents"] = self._sample_latents(mean, std, loaded, spec.key)
        return forms

    def _sample_latents(self, mean: Tensor, std: Tensor, loaded: Sequence[LoadedSample], key: str) -> Tensor:
        """As `vae.encode(image).latent_dist.sample() * scaling_factor`, with each sample's own generator."""
        purpose = "latents" if key == "image" else f"latents of {key}"
        generators = (generator_at(*item.sample.place, purpose) for item in loaded)
        noise = self._stack(torch.randn(mean.shape[1:], generator=generator) for generator in generators)
        return self.encodings.scale(mean + std * noise)

    def _text_fields(self, texts: Sequence[tuple[Tensor, Entry | None]], multiple: int = 1) -> dict[str, Any]:
        """Return a batch's `tokens` and `text`, from each caption's tokens and cached embeddings.

        Each caption is repeated to the batch's number of chunks, which is a multiple of `multiple`.
        """
        captions = [caption for caption, _ in texts]
        caption_chunks = [caption.shape[1] for caption in captions]
        batch_chunks = self.lengths.of_batch([multiple, *caption_chunks])
        copies = [batch_chunks // chunks for chunks in caption_chunks]
        tokens = self._stack(caption.repeat(1, count, 1) for caption, count in zip(captions, copies, strict=True))
        if self.trains_text:
            return {"tokens": tokens, "text": None}

        entries = [cached or self.encodings.encode_tokens(caption) for caption, cached in texts]
        states = self._stack(entry["states"].repeat(count, 1) for entry, count in zip(entries, copies, strict=True))
        pooled = self._stack(entry["pooled"] for entry in entries)
        return {"tokens": tokens, "text": Text(states, pooled)}

    def fields_for_prompts(self, prompts: Sequence[str], chunks: int = 1) -> dict[str, Any]:
        """Return a batch's text fields for some of the data's `other_prompts`, in the batch's number of `chunks`."""
        for prompt in prompts:
            if prompt not in self.other_prompts:
                raise TrainingError(f"batch.prompted got {prompt!r}, which is not among the data's `other_prompts`")
        texts = [self._read_text(self.other_prompts[prompt], repr(prompt)) for prompt in prompts]
        return self._text_fields(texts, chunks)

    def collate(self, loaded: Sequence[LoadedSample], **other_fields: Any) -> Batch:
        """Stack samples into a batch, running any transforms and encoders. It does not wait for the device."""
        device = self.encodings.device
        examples = [item.sample.example for item in loaded]
        shared = [spec for spec in self.specs if all(spec in self.specs_for(example) for example in examples)]
        for item in loaded:
            self._finish_images(item)
        forms = {spec.key: self._forms_of(spec, loaded) for spec in shared}
        if "image" in forms:
            latents = forms["image"].pop("latents")
        else:  # The data is prompts alone.
            latents = self.encodings.zeros(len(loaded), loaded[0].crop.bucket)
        columns = columns_in(examples)
        text_fields = self._text_fields([(item.tokens, item.text) for item in loaded])
        return Batch(
            latents=latents,
            time_ids=send(torch.tensor([self._time_ids(item.crop) for item in loaded]), device),
            **text_fields,
            fields_for_prompts=partial(self.fields_for_prompts, chunks=text_fields["tokens"].shape[2]),
            mask=self._stack(item.mask for item in loaded),
            is_class=send(torch.tensor([example.is_class for example in examples]), device),
            **Images.fields_for(forms),
            columns={column: [example.columns.get(column) for example in examples] for column in columns},
            names=[example.label for example in examples],
            places=[item.sample.place for item in loaded],
            **other_fields,
        )
