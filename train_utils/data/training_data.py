"""A script's dataset: found, checked, encoded, and served as an endless stream of steps."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from .. import ranks
from ..console import say, warn
from ..errors import TrainingError
from ..files import hash_values, lies_in
from ..models.base import COMPONENTS, BaseModel
from ..models.cpu_time import state_cpu_time
from ..models.memory import Decoder, Workload, vae_peak
from ..models.text import CHUNK
from ..precision.devices import longest_reduction
from ..randomness import seed_at
from .batch import Batch
from .buckets import Size, make_buckets, nearest_bucket
from .cache import Cache
from .captions import has_word
from .dry_run import show_dry_run
from .encodings import Encodings
from .examples import Companion, Example, Found, Request, clean_captions
from .folders import Listing, existing_folder, read_folder
from .hub import has_tables, read_dataset
from .inspection import inspect
from .loader import Loader, Sample, Visit
from .order import Order, cut_into_batches
from .prompts import Prompts
from .threads import map_ahead

HELD_OUT_VISITS = 32  # A small held-out split is seen several times, each at another fixed noise and timestep.


class TrainingData:
    """Creating it reads and checks the data and loads no weights. `encode` then fills the cache."""

    def __init__(
        self,
        base: BaseModel,
        companions: Sequence[Companion] = (),
        *,
        trains_text: bool = False,
        size_multiple: int = 1,
        prefers_instance_prompt: bool = False,
    ) -> None:
        self.base, self.opts = base, (opts := base.opts)
        self.buckets = self._make_buckets(math.lcm(base.latent_stride, size_multiple))
        if opts.mask_data_dir:
            companions = [
                *companions,
                Companion("mask", "mask", opts.mask_data_dir, "mask", folder_flag="--mask_data_dir"),
            ]
        self.cache = Cache(opts)
        self.encodings = Encodings(base, self.cache)
        self.loader = Loader(self.encodings, companions, trains_text)
        self.prompts = Prompts(self.encodings, next((c for c in companions if c.kind != "mask"), None), self.buckets)

        class_folder = getattr(opts, "class_data_dir", None)
        excluded = (class_folder,) if class_folder else ()
        request = Request(opts.image_column, opts.caption_column, opts.instance_prompt, tuple(companions), excluded)
        if prefers_instance_prompt and opts.dataset_name and opts.instance_prompt is not None:
            request = replace(request, default_caption_column=None)
        with ranks.together():
            found = self._find(request)
        if opts.max_train_samples:
            found.examples = self._choose(found.examples, opts.max_train_samples, "subset")
        examples = self._checked(found, self.source)
        held_out_count = max(1, round(opts.validation_split * len(examples))) if opts.validation_split else 0
        if held_out_count >= len(examples):
            raise TrainingError(f"--validation_split {opts.validation_split} leaves no picture to train on")
        self.held_out = self._choose(examples, held_out_count, "held out")
        held_out_ids = set(map(id, self.held_out))
        self.examples = [example for example in examples if id(example) not in held_out_ids]
        self.class_examples: list[Example] = []

        self.samples_per_step = opts.train_batch_size * opts.gradient_accumulation_steps * ranks.count()
        self.streams = {"main": (self.examples, self._order(self.examples, opts.repeats, "main"))}
        self.steps_per_epoch = self.streams["main"][1].steps_per_epoch
        self.total_steps = opts.max_train_steps or opts.num_train_epochs * self.steps_per_epoch
        self._ahead: tuple[int, Iterator[list[tuple[list[Sample], float]]]] | None = None
        state_cpu_time(base, self.total_steps, opts.train_batch_size * opts.gradient_accumulation_steps)

    def _make_buckets(self, multiple: int) -> list[Size]:
        opts = self.opts
        usual_step = math.gcd(64 if opts.resolution >= 512 else 32, opts.resolution)
        step = opts.bucket_step or math.lcm(usual_step, multiple)
        if step % multiple or opts.resolution % multiple or step > opts.resolution:
            raise TrainingError(f"--resolution and --bucket_step must be multiples of {multiple}, the step no larger")
        return [(opts.resolution,) * 2] if opts.no_buckets else make_buckets(opts.resolution, step)

    @property
    def source(self) -> str:
        return self.opts.dataset_name or self.opts.train_data_dir or ""

    @property
    def trigger(self) -> str | None:
        """The words to prompt the result with, if the captions really have them."""
        return self.opts.trigger_word or (self.opts.instance_prompt if self._uses_instance_prompt() else None)

    def _uses_instance_prompt(self) -> bool:
        prompt = " ".join(clean_captions(self.opts.instance_prompt, "--instance_prompt"))
        return any(prompt in caption for example in self.examples for caption in example.captions)

    def _find(self, request: Request) -> Found:
        opts = self.opts
        for source in (self.source, *(c.folder for c in request.companions)):
            for flag, target in (("--output_dir", opts.output_dir), ("--encoding_cache_dir", self.cache.folder)):
                if source and lies_in(target, source):
                    raise TrainingError(f"{target} is inside the dataset {source}; set {flag} to a folder outside it")
        if opts.dataset_name:
            return read_dataset(opts.dataset_name, opts, request)
        if not opts.train_data_dir:
            raise TrainingError("no training data: pass --train_data_dir or --dataset_name (or no model, for the demo)")
        folder = existing_folder(opts.train_data_dir, "the data folder")
        if has_tables(listing := Listing(folder, request.excluded_folders)):
            if not listing.pictures:
                return read_dataset(opts.train_data_dir, opts, request)
            warn(f"the Parquet or Arrow tables in {folder} are not read; --dataset_name would read those instead")
        return read_folder(folder, request)

    def _choose(self, examples: list[Example], number: int, purpose: str) -> list[Example]:
        return sorted(examples, key=lambda e: (seed_at(self.opts.seed, purpose, e.stem), e.name))[:number]

    def _checked(self, found: Found, where: str) -> list[Example]:
        found.examples.sort(key=lambda example: (example.stem, example.name, example.captions))
        return inspect(found, self.cache, self.opts, where)

    def _order(self, examples: list[Example], repeats: int, stream: str) -> Order:
        buckets, counts = [self.bucket_of(e) for e in examples], [e.repeats * repeats for e in examples]
        return Order(buckets, counts, self.samples_per_step, self.opts.seed, stream, mix=not self.opts.fused_backward)

    def bucket_of(self, example: Example) -> Size:
        return nearest_bucket(example.size, self.buckets)

    def add_class_pictures(self, folder: str, caption: str, limit: int) -> None:
        """Prior preservation: each step then also holds one class picture for each instance picture."""
        with ranks.together():
            request = Request(fallback_caption=caption, excluded_folders=(self.source,))
            found = read_folder(existing_folder(folder, "--class_data_dir"), request)
        found.examples = sorted(found.examples, key=lambda example: example.name)[:limit]
        for example in found.examples:
            example.is_class = True
        self.class_examples = self._checked(found, folder)
        self.streams["class"] = (self.class_examples, self._order(self.class_examples, 1, "class"))

    @property
    def all_examples(self) -> list[Example]:
        return [*self.examples, *self.class_examples, *self.held_out]

    @property
    def batch_size(self) -> int:
        """A weight's gradient sums over all of a batch's tokens, and attention begins at half the latents' size."""
        tokens = (self.opts.resolution // self.base.latent_stride // 2) ** 2
        most = max(1, longest_reduction(self.base.precision.device) // max(1, tokens))
        return min(most, self.opts.train_batch_size * len(self.streams))

    def _summarize(self) -> dict[str, Any]:
        examples, limit = self.all_examples, self.loader.chunks * CHUNK
        lengths = {c: self.base.tokenizers.length(c) for c in {c for e in examples for c in self.loader.captions_of(e)}}
        buckets = Counter(self.bucket_of(example) for example in self.examples)
        return {
            "pictures": len(self.examples),
            "class pictures": len(self.class_examples),
            "held out": len(self.held_out),
            "buckets": ", ".join(f"{w}x{h}: {n}" for (w, h), n in sorted(buckets.items())),
            "pictures a step": self.samples_per_step,
            "steps an epoch": self.steps_per_epoch,
            "steps": self.total_steps,
            "cut captions": [
                e.name for e in examples if max(map(lengths.__getitem__, self.loader.captions_of(e))) > limit
            ],
            "escaped brackets": [e.name for e in examples if re.search(r"\\[()]", " ".join(e.captions))],
            "upscaled": [
                e.name for e in examples if any(s < b for s, b in zip(e.size, self.bucket_of(e), strict=True))
            ],
        }

    def encode(self) -> None:
        """Encode what the cache lacks and release the encoders. With `--dry_run`, describe the run and exit instead."""
        opts, loader = self.opts, self.loader
        self.summary = summary = self._summarize()
        say(
            f"{summary['pictures']} pictures ({summary['buckets']}); "
            f"{self.samples_per_step} a step, {self.total_steps} steps"
        )
        if cut := summary["cut captions"]:
            warn(f"{len(cut)} captions are cut at {loader.chunks * CHUNK} tokens by --max_token_length: {cut[0]}, ...")
        if small := summary["upscaled"]:
            warn(f"{len(small)} pictures are smaller than their bucket and are upscaled, such as {small[0]}")
        if escaped := summary["escaped brackets"]:
            warn(
                f"{len(escaped)} captions, such as {escaped[0]}'s, have \\( or \\). The backslashes are trained, but "
                "ComfyUI and A1111 strip them from a prompt; remove them from the captions"
            )
        if opts.instance_prompt and not self._uses_instance_prompt():
            warn("--instance_prompt is unused, since every picture has its own caption; --trigger_word adds to those")
        for word in self.base.tokenizers.new_words:
            if not any(has_word(caption, word) for e in self.examples for caption in loader.captions_of(e)):
                raise TrainingError(f"--new_tokens {word}: no caption uses it; try --trigger_word")
        if opts.dry_run:
            show_dry_run(self)
            raise SystemExit(0)

        self.base.check_unet()
        for component in ("vae", *(() if loader.trains_text else COMPONENTS[2:])):
            self.base.fetch(component)  # Now, though some are first needed in a step, in validation or in the export.
        captions = [(c, loader.chunks) for e in self.all_examples for c in loader.captions_of(e)]
        captions += [("", loader.chunks)] if opts.proportion_empty_prompts else []
        if not loader.trains_text:
            self.encodings.fill_text([*(captions if loader.caches_text else []), *self.prompts.texts()])
        self.prompts.encode_pictures()
        self.encodings.fill_latents(
            (example, key, loader.fixed_crop(example, self.bucket_of(example), flipped))
            for example in (self.all_examples if loader.caches_latents else [])
            for key in loader.latent_keys(example)
            for flipped in {False, opts.random_flip}
        )
        # What the script initialises next must not depend on which encoders the cache has spared.
        torch.manual_seed(seed_at(opts.seed, "initial weights"))

    def workload(self) -> Workload:
        """The data's part of the memory plan: the largest batch, the live encoders, and decoding for validation."""
        base, loader = self.base, self.loader
        buckets = {self.bucket_of(example) for example in self.all_examples}
        vae_weights = base.weight_bytes("vae", base.vae_dtype)
        live, encoding = 0, 0
        if not loader.caches_latents:
            live, vae_weights = vae_weights, 0
            encoding = vae_peak(base.vae_config, base.vae_pixels, base.vae_dtype.itemsize, decoding=False)
        if not (loader.caches_text or loader.trains_text):
            live += sum(base.weight_bytes(name, base.precision.weight_dtype) for name in COMPONENTS[2:])
        is_cut = len(self.streams) * self.samples_per_step > self.batch_size * ranks.count()
        can_mix = len(buckets) > 1 and self.batch_size > 1 and not self.opts.fused_backward
        return Workload(
            latent_pixels=self.batch_size * max(map(math.prod, buckets)) // base.latent_stride**2,
            text_tokens=self.batch_size * loader.chunks * 77,
            accumulates=is_cut or can_mix,
            resident=live,
            encoding=encoding,
            decodes_with=Decoder(base.vae_config, base.vae_dtype, vae_weights) if self.prompts.items else None,
        )

    def fingerprint(self) -> dict[str, str]:
        """Lets a resumed run say what changed."""
        examples = self.all_examples
        return {
            "the set of pictures": hash_values([(e.stem, e.repeats) for e in examples]),
            "the pictures' content": hash_values([e.hashes for e in examples]),
            "the captions": hash_values([e.captions for e in examples]),
            "the extra columns": hash_values([e.columns for e in examples]),
            "the pictures in a step": str(self.samples_per_step),
        }

    def visits(self, step: int) -> list[Visit]:
        """What all ranks together see in optimizer step `step`, counted from 1."""
        first = (step - 1) * self.samples_per_step
        return [
            Visit(example := examples[order[step][slot]], self.bucket_of(example), (self.opts.seed, name, first + slot))
            for slot in range(self.samples_per_step)
            for name, (examples, order) in self.streams.items()
        ]

    def _my_batches(self, step: int) -> list[tuple[list[Visit], float]]:
        batches = cut_into_batches(self.visits(step), lambda visit: visit.bucket, self.batch_size)
        mine = [(visits, 1 / self.samples_per_step) for visits in ranks.my_share(batches)]
        # Mixed buckets can leave a rank one batch short, and sharded models need every rank in every pass.
        return mine + [(batches[0][:1], 0.0)] * (math.ceil(len(batches) / ranks.count()) - len(mine))

    def batches(self, step: int) -> Iterator[Batch]:
        """This rank's batches for optimizer step `step`. The following steps are loaded meanwhile."""

        def load(batches: list[tuple[list[Visit], float]]) -> list[tuple[list[Sample], float]]:
            return [([self.loader.load(visit) for visit in visits], share) for visits, share in batches]

        if self._ahead is None or self._ahead[0] != step:
            self._ahead = (step, map_ahead(load, map(self._my_batches, count(step)), self.opts.dataloader_num_workers))
        self._ahead = (step + 1, self._ahead[1])
        with ranks.together():
            loaded = next(self._ahead[1])
        for number, (samples, share) in enumerate(loaded, 1):
            yield self.loader.collate(samples, share=share, is_last=number == len(loaded))

    def held_out_batches(self) -> Iterator[Batch]:
        """This rank's share of the held-out split, with the same randomness every time."""
        visits = [
            Visit(example, self.bucket_of(example), (self.opts.seed, "held out", index, repeat), augmented=False)
            for index, example in enumerate(self.held_out)
            for repeat in range(math.ceil(HELD_OUT_VISITS / len(self.held_out)))
        ]
        for batch in ranks.my_share(cut_into_batches(visits, lambda visit: visit.bucket, self.opts.train_batch_size)):
            yield self.loader.collate([self.loader.load(visit) for visit in batch])
