"""Latents and text embeddings: computed once, kept in the cache, and read back for each sample."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor

from .. import ranks
from ..console import progress, say
from ..dataset.cache import VERIFIED, Cache
from ..dataset.decoding import on_background, open_image, to_tensor
from ..dataset.examples import Example
from ..dataset.masks import open_mask
from ..dataset.threads import map_ahead
from ..errors import TrainingError
from ..files import hash_values
from ..memory.guard import Decoder
from ..models.latents import scale_latents
from ..models.pretrained import BaseModel
from ..models.text import Text, TextEncoders
from ..options import TrainOptions
from ..precision.devices import name_in_cache, release_memory, send
from .buckets import Crop, Size

Job = TypeVar("Job")
Entry = dict[str, Tensor]
LatentJob = tuple[Example, str, Crop]  # The second names the image: "image" or a paired image's key.


def cropped_mask(example: Example, key: str, crop: Crop) -> Image.Image:
    """Crop a mask that the model gets as an input. Filters sharper than bilinear would ring at its edges."""
    return crop.apply(open_mask(example, key), "bilinear").convert("RGB")


class Encodings:
    """Runs the VAE and the text encoders, and keeps their results in the cache.

    Everything is encoded alone, never in batches, so that an entry does not depend on its neighbours.
    `mask_keys` are the paired images that are masks.
    """

    def __init__(self, opts: TrainOptions, base: BaseModel, cache: Cache, mask_keys: Collection[str] = ()) -> None:
        self.opts = opts
        self.base = base
        self.cache = cache
        self.mask_keys = mask_keys
        self.precision = base.precision
        self.budget = base.budget
        self.device = base.device
        self.tokenizers = base.tokenizers
        self.latent_stride = base.latent_stride

    @cached_property
    def vae(self) -> Any:
        return self.base.load_vae()

    @cached_property
    def text_encoders(self) -> TextEncoders:
        return self.precision.prepare(self.base.load_text_encoders())

    def release(self, name: str) -> None:
        """Free "vae" or "text_encoders", if it is loaded. It loads again when it is next used."""
        if vars(self).pop(name, None) is not None:
            release_memory(self.device)

    @cached_property
    def _vae_identity(self) -> str:
        return hash_values(self.base.fingerprint("vae"), self.base.vae_dtype, self.opts.vae_tiling, self._arithmetic)

    @cached_property
    def _text_identity(self) -> str:
        weights = [self.base.fingerprint(name) for name in ("text_encoder", "text_encoder_2")]
        return hash_values(weights, self.precision.weight_dtype, self.precision.uses_autocast, self._arithmetic)

    @property
    def _arithmetic(self) -> tuple[str, bool]:
        return name_in_cache(self.device), self.opts.allow_tf32

    def latent_key(self, example: Example, key: str, crop: Crop) -> str:
        reading = "mask" if key in self.mask_keys else self.opts.image_interpolation_mode
        return hash_values(self._vae_identity, example.hashes[key], crop, reading)

    def text_key(self, tokens: Tensor) -> str:
        if self.tokenizers.merges_chunks:
            return hash_values(self._text_identity, tokens.tolist(), "merged")
        return hash_values(self._text_identity, tokens.tolist())

    def cropped(self, example: Example, key: str, crop: Crop, *, apply_profile: bool = True) -> Image.Image:
        if key in self.mask_keys:
            return cropped_mask(example, key, crop)
        image = on_background(open_image(example, key, apply_profile=apply_profile))
        return crop.apply(image, self.opts.image_interpolation_mode)

    def scale(self, latents: Tensor) -> Tensor:
        return scale_latents(latents, self.base.vae_config)

    def zeros(self, count: int, size: Size) -> Tensor:
        """Return zeros in the shape of the latents of `count` images of this size."""
        channels = self.base.vae_config["latent_channels"]
        width, height = size
        stride = self.latent_stride
        return torch.zeros(count, channels, height // stride, width // stride, device=self.device)

    def decoder(self) -> Decoder:
        base = self.base
        bytes_to_load = 0 if "vae" in vars(self) else base.weight_bytes("vae", base.vae_dtype)
        return Decoder(base.vae_config, base.vae_dtype, bytes_to_load)

    @torch.no_grad()
    def encode_pixels(self, pixels: Tensor) -> Entry:
        distribution = self.vae.encode(send(2 * pixels[None] - 1, self.device)).latent_dist
        return {"mean": distribution.mean[0].float(), "deviation": distribution.std[0].float()}

    @torch.no_grad()
    def encode_tokens(self, tokens: Tensor) -> Entry:
        with self.precision.autocast():
            text: Text = self.text_encoders(send(tokens[None], self.device))
        return {name: value[0].to(self.precision.compute_dtype) for name, value in text._asdict().items()}

    def read(self, key: str, label: str) -> Entry:
        entry = self.cache.read(key)
        if entry is None:
            self.cache.discard(key)
            raise TrainingError(
                f"the cached encoding of {label} was damaged or removed during the run; resuming builds it again"
            )
        return entry

    def _fill(
        self,
        what: str,
        jobs: Mapping[str, Job],
        load: Callable[[Job], Tensor],
        encode: Callable[[Tensor], Entry],
        label: Callable[[Job], str],
    ) -> None:
        """Encode the jobs, given by cache key, that the cache lacks.

        Ranks that see one cache folder divide the jobs. A verified entry is not read again until it changes.
        """
        cache = self.cache
        peers = cache.sharing_ranks()
        my_keys = list(jobs)[peers.index(ranks.index()) :: len(peers)]

        def load_if_missing(key: str) -> tuple[str, Tensor | None]:
            if cache.read(key):
                return key, None
            return key, load(jobs[key])

        encoded = []
        with cache.memo(f"{VERIFIED}-{what}") as verified, ranks.together():
            unverified = [key for key in my_keys if not verified.get(cache.stamp(key))]
            loaded = map_ahead(load_if_missing, unverified, self.opts.dataloader_num_workers)
            for key, source in progress(loaded, f"Encoding {what}", total=len(unverified), delay=1):
                if source is not None:
                    entry = {name: tensor.cpu() for name, tensor in encode(source).items()}
                    if not all(tensor.isfinite().all() for tensor in entry.values()):
                        raise TrainingError(
                            f"encoding {label(jobs[key])} gave NaN or infinity; the encoder is damaged or overflows "
                            "in this precision (for a VAE, try --vae_precision fp32)"
                        )
                    cache.write(key, entry)
                    encoded.append(key)
            for key in encoded:  # Only now, when the system has written most of them by itself.
                cache.flush(key)
            for key in unverified:
                if stamp := cache.stamp(key):
                    verified.put(stamp, key)

        counts = ranks.gather((len(encoded), len(my_keys) - len(encoded)))
        total_encoded = sum(count for count, _ in counts)
        total_cached = sum(count for _, count in counts)
        say(f"{what.capitalize()}: {total_encoded} encoded, {total_cached} from the cache")

    def fill_latents(self, jobs: Iterable[LatentJob]) -> None:
        self.budget.check_vae(self.base.vae_config, self.base.vae_dtype)
        keyed = {self.latent_key(*job): job for job in jobs}
        self._fill(
            "latents",
            keyed,
            load=lambda job: to_tensor(self.cropped(*job)),
            encode=self.encode_pixels,
            label=lambda job: job[0].image.label,
        )
        self.release("vae")

    def fill_text(self, captions: Iterable[tuple[str, int]]) -> None:
        """Cache the embeddings of `captions`, which pairs each text with its number of chunks."""
        tokenize = self.tokenizers
        rules = hash_values(self._text_identity, tokenize.fingerprint(), tokenize.merges_chunks)

        def key_of(job: tuple[str, int]) -> str:
            return memo.answer((rules, job), lambda: self.text_key(tokenize(*job)))

        with self.cache.memo("captions") as memo:
            keyed = {key_of(job): job for job in dict.fromkeys(captions)}
        self._fill(
            "captions",
            keyed,
            load=lambda job: tokenize(*job),
            encode=self.encode_tokens,
            label=lambda job: repr(job[0]),
        )
        self.release("text_encoders")
