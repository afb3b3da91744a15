"""A script's dataset: found, checked, encoded, and served as an endless stream of steps."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import chain, count, cycle, islice
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from .. import ranks
from ..checks.captions import check_captions_are_plain, check_trigger_is_trained, warn_of_another_trigger
from ..checks.cpu_time import state_cpu_time
from ..checks.disk_space import cache_bytes, has_adapter, output_bytes
from ..checks.dry_run import closer_look, forecast_disk_space, show_dry_run
from ..checks.images import check_masks_survive_crops, check_pairs_differ
from ..checks.options import check_model_flags
from ..checks.summary import (
    caption_flaws,
    check_length,
    check_new_tokens,
    count_buckets,
    count_caption_sources,
    count_subsets,
    count_tokens,
    count_values,
    describe_length,
    image_flaws,
)
from ..console import as_size, counted, say, warn
from ..dataset.examples import Example, Found, PairedImage, Transform, clean_captions
from ..dataset.find import (
    choose_held_out,
    find_class_examples,
    find_examples,
    mask_uses,
    open_cache,
    regularization_repeats,
    repeats_of,
)
from ..dataset.threads import map_ahead
from ..files import hash_values
from ..loading.augmentation import check_keys
from ..loading.batch import Batch
from ..loading.buckets import Buckets, Size
from ..loading.captions import check_prompts_are_filled
from ..loading.columns import ANY_NUMBER, check_numeric, columns_in
from ..loading.encodings import Encodings
from ..loading.loader import LoadedSample, Loader, Sample
from ..memory.guard import Decoder
from ..models import BaseModel
from ..options import ClassOptions, TrainOptions
from ..options.due_steps import DueSteps, snapshot_steps
from ..options.effects import warn_of_no_effect
from ..options.specs import optional_group, specs_of
from ..options.subsets import largest_side
from ..precision.devices import longest_reduction
from ..sampling.prompts import (
    encode_images,
    fill_columns,
)
from .order import Order, cut_into_batches
from .sample_prompts import PromptSource, ValidationInputs

COLUMN_FLAGS = ("image_column", "caption_column")
HELD_OUT_SAMPLES = 32  # A small held-out split is seen several times, each at another fixed noise and timestep.

LoadedStep = list[tuple[list[LoadedSample], float]]  # Its batches, each with a sample's share in the loss.


class TrainingData:
    """A script's dataset. Creating it reads and checks the data and loads no weights; `encode` then fills the cache.

    - `transform` gets each cropped PIL image and returns one of that size; the VAE then runs at each step.
    - With `pixels`, `batch.pixels["image"]` holds the training images.
    - `numeric_columns` are checked at once, as a mapping also against their lowest and highest values. Any other
      column is checked when `batch.numbers` first reads it.
    - `validation_inputs` replace those that the flags give, or as a function change them.
    - `validation_images` stand for the training image where a paired one is made from it.
    - `other_prompts` are encoded for `batch.prompted`.
    """

    has_images = True

    def __init__(
        self,
        options: TrainOptions,
        base: BaseModel,
        paired: Sequence[PairedImage] = (),
        *,
        transform: Transform | None = None,
        pixels: bool = False,
        numeric_columns: Sequence[str] | Mapping[str, tuple[float, float]] = (),
        validation_inputs: ValidationInputs | None = None,
        trains_text: bool = False,
        size_multiple: int = 1,
        prefers_instance_prompt: bool = False,
        validation_images: Sequence[str] | None = None,
        other_prompts: Sequence[str] = (),
    ) -> None:
        self.opts = options
        self.base = base
        self.tokenizers = base.tokenizers
        self.trains_text = trains_text
        self.is_encoded = False
        self.image_size = options.image_size
        self.trigger_word = options.trigger_word
        self.resolution = largest_side(options)
        # Of each stream. Class images are a second stream, whose mean loss is added to the first one's.
        self.samples_per_step = options.train_batch_size * options.gradient_accumulation_steps * ranks.count()
        check_model_flags(options, base)
        if ranks.is_main() and not options.dry_run:
            base.hash_in_background(["vae"] if trains_text else ["text_encoder", "text_encoder_2", "vae"])

        # Which images a sample has, and how they are read.
        if any(subset.mask_data_dir for subset in options.by_subset()):
            mask = PairedImage("mask", "mask", options.mask_data_dir, ("loss_mask",), folder_flag="--mask_data_dir")
            paired = [*paired, mask]
        training_image = PairedImage(
            "image",
            forms=("latents", "pixels") if pixels else ("latents",),
            transform=transform,
            for_validation=None if validation_images is None else tuple(validation_images),
        )
        specs = [training_image, *paired] if self.has_images else []
        check_keys(specs)
        self.cache = open_cache(options)
        mask_keys = []
        if "raw_mask_latents" not in options.tolerate:
            mask_keys = [spec.key for spec in specs if spec.is_mask]
        self.encodings = Encodings(options, base, self.cache, mask_keys)
        self.loader = Loader(options, self.encodings, specs, trains_text, other_prompts)

        size_multiple = math.lcm(base.latent_stride, size_multiple)
        self._buckets = [Buckets(subset, size_multiple) for subset in options.by_subset()]
        self.buckets = self._buckets[0].sizes
        self._prompt_source = PromptSource(options, base, specs, self.buckets, size_multiple, validation_inputs)
        self.prompts = self._prompt_source.read()

        # The examples.
        self._found = self._find(paired, prefers_instance_prompt)
        self._subject = [example for example in self._found.examples if not example.is_class]
        self.regularization = [example for example in self._found.examples if example.is_class]
        self.class_examples: list[Example] = []
        self._check_examples(paired)
        self.numeric_columns = numeric_columns
        self.check_column = cache(self._check_column)

        # Their order, and the run's length.
        self.streams: dict[str, tuple[list[Example], Order]] = {}
        self._split_and_order(choose_held_out(self._subject, options))
        if options.score and not self.prompts:
            self.prompts = self._prompt_source.for_subject(self.trigger, list(self.captions()))
        fill_columns(self.prompts, self.all_examples)
        self.total_steps = self._length()
        self._next_step: int | None = None
        self._loaded_steps: Iterator[LoadedStep] = iter(())

        self._check_flags(has_new_input=any("loss_mask" not in spec.forms for spec in paired))
        per_rank = self.samples_per_step // ranks.count()
        state_cpu_time(base, self.resolution, self.total_steps, per_rank, options.validation_inference_steps)

    def read_prompts_again(self) -> bool:
        """Take in a changed file of validation prompts, and say whether there was one. Every rank must call it."""
        prompts = self._prompt_source.read_if_changed()
        if prompts is None:
            return False
        say("The file of prompts has changed.")
        fill_columns(prompts, self.all_examples)
        try:
            if not self.trains_text:
                self.encodings.fill_text(pair for prompt in prompts for pair in prompt.texts(self.tokenizers))
            for prompt in prompts:
                encode_images(prompt, self.loader.specs, self.encodings)
        finally:  # Training needs the memory back. What it uses itself loads again.
            self.encodings.release("text_encoders")
            self.encodings.release("vae")
        self.prompts[:] = prompts  # The scorer and the report hold this list.
        return True

    def _check_column(self, name: str) -> None:
        limits = self.numeric_columns if isinstance(self.numeric_columns, Mapping) else {}
        check_numeric(name, self.all_examples, limits.get(name, ANY_NUMBER))

    def _find(self, paired: Sequence[PairedImage], prefers_instance_prompt: bool) -> Found:
        return find_examples(self.opts, paired, self.cache, prefers_instance_prompt=prefers_instance_prompt)

    def _check_examples(self, paired: Sequence[PairedImage]) -> None:
        """Stop on data that would train the wrong thing, before the script generates any class images."""
        examples = self._found.examples
        check_captions_are_plain(examples, self.loader)
        check_prompts_are_filled(self.loader.other_prompts.values(), self.opts.tolerate)
        if not self.has_images:
            return
        check_trigger_is_trained(self._subject, self.loader, self.opts)
        warn_of_another_trigger(self._subject, self.loader)
        check_pairs_differ(self._subject, self.loader)
        if uses := mask_uses(examples, self.opts, paired):
            check_masks_survive_crops(uses, self.loader, self.bucket_of)

    @property
    def steps_per_epoch(self) -> int:
        _, order = self.streams["main"]
        return order.steps_per_epoch

    def _check_flags(self, *, has_new_input: bool) -> None:
        opts = self.opts
        if not self._found.has_table:
            aliases = [name for name, spec in specs_of(type(opts)).items() if spec.rules.instead_of in COLUMN_FLAGS]
            warn_of_no_effect(opts, [*COLUMN_FLAGS, *aliases], "on a folder without a metadata file")
        if not opts.num_validation_images:
            warn_of_no_effect(opts, ["validation_prompt"], "with --num_validation_images 0")
        elif not self.prompts:
            flags = ["num_validation_images", "validation_negative_prompt", "validation_size", "validation_sampler"]
            if not self.held_out:
                flags += ["validation_steps", "validation_epochs"]
            if not optional_group(ClassOptions, opts).with_prior_preservation:  # Class images use these too.
                flags += ["validation_inference_steps", "validation_guidance_scale"]
            warn_of_no_effect(opts, flags, "without --validation_prompt")
        if self.opts.num_train_epochs and not self.opts.max_train_steps:
            check_length(self.total_steps, self.opts.num_train_epochs, self._passes(), has_new_input=has_new_input)

    def _length(self) -> int:
        opts = self.opts
        if opts.max_train_steps:
            return opts.max_train_steps
        if opts.num_train_epochs:
            return opts.num_train_epochs * self.steps_per_epoch
        images = len(self.examples) * self._samples_per_instance_image
        steps = opts.usual_length.steps(images, self.samples_per_step)
        say(f"No length is given, so the run takes {steps:,} steps; --max_train_steps sets another.")
        return steps

    @property
    def _samples_per_instance_image(self) -> int:
        return 2 if self.regularization else 1  # Regularization images take every other place in the stream.

    def _passes(self) -> float:
        """How often the mean image is seen."""
        return self.total_steps * self.samples_per_step / len(self.examples) / self._samples_per_instance_image

    def _split_and_order(self, held_out: list[Example]) -> None:
        held_out_ids = set(map(id, held_out))
        self.held_out = held_out
        self.examples = [example for example in self._subject if id(example) not in held_out_ids]
        repeats = repeats_of(self.examples, self.opts)
        repeats += regularization_repeats(repeats_of(self.regularization, self.opts), sum(repeats))
        mixed = [*self.examples, *self.regularization][: len(repeats)]
        self.streams["main"] = (mixed, self._order(mixed, repeats, "main"))

    def _by_unique_name(self) -> dict[str, Example]:
        """Index the examples by name and a running number, since a table may have several rows for one file."""
        seen: Counter[str] = Counter()
        by_name = {}
        for example in self._subject:
            name = example.stable_name
            by_name[f"{name}#{seen[name]}"] = example
            seen[name] += 1
        return by_name

    def held_out_record(self) -> dict[str, Any]:
        names = {id(example): name for name, example in self._by_unique_name().items()}
        content = hash_values([(example.hashes, example.captions) for example in self.held_out])
        return {"images": [names[id(example)] for example in self.held_out], "hash": content}

    def keep_held_out(self, names: Sequence[str]) -> None:
        """Hold out what a resumed run held out, whatever has been added since.

        This replaces `examples` and `held_out`, and may change `steps_per_epoch`. `total_steps` stays, since the
        learning-rate curve has been built on it.
        """
        by_name = self._by_unique_name()
        kept = [by_name[name] for name in names if name in by_name]
        if 0 < len(kept) < len(by_name):
            self._split_and_order(kept)
            self.summary |= self._counts()

    def _order(self, examples: list[Example], repeats: list[int], stream: str) -> Order:
        opts = self.opts
        buckets = list(map(self.bucket_of, examples))
        pad_to = opts.train_batch_size if opts.pad_buckets or opts.fused_backward else 0
        return Order(buckets, repeats, self.samples_per_step, opts.seed, stream, pad_to=pad_to)

    def bucket_of(self, example: Example) -> Size:
        return self._buckets[example.subset].choose(example.size)

    def add_class_images(self, folder: str, caption: str, limit: int) -> None:
        """Prior preservation: each step then also holds one class image for each instance image."""
        found = find_class_examples(self.opts, folder, caption, limit, self.cache)
        check_captions_are_plain(found.examples, self.loader)
        self.class_examples = found.examples
        self._found.unused += found.unused
        repeats = [example.repeats for example in found.examples]
        self.streams["class"] = (self.class_examples, self._order(found.examples, repeats, "class"))

    @property
    def all_examples(self) -> list[Example]:
        return [*self.examples, *self.regularization, *self.class_examples, *self.held_out]

    @property
    def column_names(self) -> set[str]:
        return set(columns_in(self.all_examples))

    @cached_property
    def used_instance_prompt(self) -> str | None:
        """The first --instance_prompt that some caption really contains."""
        by_subset = self.opts.by_subset()
        subsets = sorted({example.subset for example in self.examples})
        instance_prompts = [by_subset[index].instance_prompt for index in subsets]
        for given in dict.fromkeys(instance_prompts):
            if not given:
                continue
            prompt = " ".join(clean_captions(given, "--instance_prompt"))
            if any(prompt in text for example in self.examples for text in example.captions):
                return given
        return None

    @property
    def trigger(self) -> str | None:
        """The words to prompt the result with, if the captions really have them."""
        return self.trigger_word or self.used_instance_prompt

    def captions(self) -> Iterator[str]:
        """Yield the captions of the images that are trained on, with the trigger word."""
        return (caption for example in self.examples for caption in self.loader.captions_of(example))

    @property
    def batch_size(self) -> int:
        """The most samples in one forward pass, capped by the longest sum that the device can take.

        A weight's gradient sums over all of a batch's tokens, and attention begins at half the latents' size.
        """
        tokens = (self.resolution // self.base.latent_stride // 2) ** 2
        most = max(1, longest_reduction(self.base.device) // max(1, tokens))
        return min(most, self.opts.train_batch_size * len(self.streams))

    def _measure_captions(self) -> dict[str, int]:
        """Settle how many chunks each caption takes. Returns the token counts of the long ones."""
        loader = self.loader
        captions = (caption for example in self.all_examples for caption in loader.captions_of(example))
        token_counts = count_tokens(chain(captions, loader.other_prompts.values()), loader, self.tokenizers)
        loader.lengths.settle(token_counts, loader.other_prompts.values(), captions_vary=loader.captions_vary)
        return token_counts

    def _counts(self) -> dict[str, Any]:
        """The part of the summary that depends on which images are held out."""
        return {
            "images": len(self.examples),
            "class images": len(self.regularization) + len(self.class_examples),
            "held out": len(self.held_out),
            "buckets": count_buckets([self.bucket_of(example) for example in self.examples]),
            "images a step": self.samples_per_step,
            "steps an epoch": self.steps_per_epoch,
            "steps": self.total_steps,
        }

    def _check(self) -> dict[str, Any]:
        """Check what can be wrong once the script has added its class images and tokens. Returns the summary."""
        counts = self._counts()
        held_out = f" and {len(self.held_out)} held out" if self.held_out else ""
        length = describe_length(self.total_steps, self.samples_per_step, "image")
        say(f"{counted(len(self.examples), 'image')} ({counts['buckets']}){held_out}. {length}")
        if self.opts.subsets:
            examples, order = self.streams["main"]
            say(f"In an epoch: {count_subsets(examples, order.slots, self.opts.by_subset())}")
        sources = count_caption_sources(self._subject)
        say(f"Captions: {sources}")
        flaws = caption_flaws(self.all_examples, self.loader, self._measure_captions())
        flaws |= image_flaws(self.all_examples, self.bucket_of)
        if self.opts.instance_prompt and not self.used_instance_prompt:
            warn("--instance_prompt is unused, since every image has its own caption")
        if self.tokenizers.new_words:
            check_new_tokens(set(self.captions()), self.loader, self.tokenizers)
        for column in self.numeric_columns:
            self.check_column(column)
        columns = {f"column {name}": count_values(self.all_examples, name) for name in self.numeric_columns}
        if made := [spec.key for spec in self.loader.specs if spec.make]:
            say(f"Made for each sample, and not read from files: {', '.join(made)}")
        if not all(spec.is_as_stored for spec in self.loader.specs):  # The script's functions may be at fault.
            self.loader.images_of(self.samples(1)[0])
        return {
            **counts,
            "captions": sources,
            **columns,
            **flaws,
            "unused files": self._found.unused,
        }

    def dry_run(self, build_model: Callable[[], nn.Module] | None = None, *, single_file: bool = False) -> NoReturn:
        """Describe the data and the run, and exit.

        `build_model` is called without any weights, and its result gives the disk space. `single_file` is the export's.
        """
        self.summary = self._check()
        forecast = {}
        if build_model:
            with self.base.without_weights():
                model = build_model()
            sizes = output_bytes(self.opts, self.base, model, single_file=single_file)
            snapshots = self.snapshot_steps(is_small=has_adapter(model))
            forecast["disk space"] = forecast_disk_space(self.opts, sizes, snapshots)
        self._show_dry_run(forecast)
        raise SystemExit(0)

    def snapshot_steps(self, *, is_small: bool) -> DueSteps:
        """The steps that get a snapshot. `is_small` weights get one at each validation."""
        validates = bool(self.prompts)
        return snapshot_steps(self.opts, self.total_steps, self.steps_per_epoch, is_small=is_small, validates=validates)

    def _show_dry_run(self, forecast: Mapping[str, str]) -> None:
        subject_buckets = [self.bucket_of(example) for example in self._subject]
        all_buckets = [self.bucket_of(example) for example in self.all_examples]
        facts = self.summary | closer_look(self._subject, subject_buckets, self.loader)
        cached = cache_bytes(self.base, self.loader, self.all_examples, all_buckets)
        facts["cache"] = f"{as_size(cached)} in {self.cache.folder}"
        facts |= forecast
        if self.base.is_pocket:
            say(
                f"These figures are for the pocket model at {self.resolution} px. A dry run on the real model gives "
                "its buckets, token counts and disk space, and loads no weights either."
            )
        epoch = (sample for step in range(1, self.steps_per_epoch + 1) for sample in self.samples(step))
        show_dry_run(facts, epoch, self.loader, Path(self.opts.output_dir).expanduser())

    def encode(self) -> None:
        """Encode what the cache lacks and release the encoders. With `--dry_run`, describe the run and exit instead."""
        if self.opts.dry_run:
            self.dry_run()
        self.summary = self._check()
        loader = self.loader
        encodings = self.encodings
        self.tokenizers.is_in_use = True
        self.base.check_unet()
        # Download them now, though some are first needed in a step, in validation or in the export.
        self.base.fetch("vae")
        if not self.trains_text:
            self.base.fetch("text_encoder")
            self.base.fetch("text_encoder_2")
            encodings.fill_text(self._texts_to_cache())
        for prompt in self.prompts:
            encode_images(prompt, loader.specs, encodings)
        if self.has_images:
            encodings.fill_latents(
                (example, key, loader.fixed_crop(example, self.bucket_of(example), flipped))
                for example in self.all_examples
                for key in loader.cached_keys_of(example)
                for flipped in {False, loader.options_for(example).random_flip}
            )
        self.is_encoded = True

    def _texts_to_cache(self) -> list[tuple[str, int]]:
        """The captions and validation prompts, each with its number of 75-token chunks."""
        loader = self.loader
        for_validation = [pair for prompt in self.prompts for pair in prompt.texts(self.tokenizers)]
        if not loader.caches_text:
            return for_validation
        captions = [caption for example in self.all_examples for caption in loader.captions_of(example)]
        if any(subset.proportion_empty_prompts for subset in loader.by_subset):
            captions.append("")
        captions += loader.other_prompts.values()
        return [(caption, loader.lengths.of_settled(caption)) for caption in captions] + for_validation

    @property
    def accumulates(self) -> bool:
        """Whether a step can have several batches on one rank."""
        has_several_batches = len(self.streams) * self.samples_per_step > self.batch_size * ranks.count()
        # A batch is also split where its samples differ in bucket or in caption length.
        if self.class_examples:  # They are drawn without regard to the other images' buckets.
            buckets_differ = len({self.bucket_of(example) for example in self.all_examples}) > 1
        else:
            _, order = self.streams["main"]
            buckets_differ = order.mixes_buckets
        samples_differ = buckets_differ or self.loader.lengths.splits_batches
        return has_several_batches or (samples_differ and self.batch_size > 1)

    def decoder(self) -> Decoder | None:
        """For the memory plan: the VAE, if validation will decode with it."""
        return self.encodings.decoder() if self.prompts else None

    def fingerprint(self) -> dict[str, str]:
        """Hash the data's parts by name, so that a resumed run can say what changed."""
        examples = self.all_examples
        return {
            "the set of images": hash_values([(e.stem, e.repeats) for e in examples]),
            "the images' content": hash_values([e.hashes for e in examples]),
            "the captions": hash_values([e.captions for e in examples]),
            "the extra columns": hash_values([e.columns for e in examples]),
            "the images in a step": str(self.samples_per_step),
        }

    def samples(self, step: int) -> list[Sample]:
        """What all ranks together see in optimizer step `step`, counted from 1."""
        first_position = (step - 1) * self.samples_per_step
        samples = []
        for slot in range(self.samples_per_step):
            for stream, (examples, order) in self.streams.items():
                example = examples[order[step][slot]]
                place = (self.opts.seed, stream, first_position + slot)
                samples.append(Sample(example, self.bucket_of(example), place))
        return samples

    def _my_batches(self, step: int) -> list[tuple[list[Sample], float]]:
        """This rank's batches, each with the share that one of its samples has in the step's loss."""
        batches = cut_into_batches(self.samples(step), self.loader.batch_kind, self.batch_size)
        my_batches = [(samples, 1 / self.samples_per_step) for samples in ranks.my_share(batches)]
        # Mixed buckets can leave a rank one batch short, and sharded models need every rank in every pass.
        if len(my_batches) < math.ceil(len(batches) / ranks.count()):
            filler = batches[0][:1]
            my_batches.append((filler, 0.0))
        return my_batches

    def _load(self, batches: list[tuple[list[Sample], float]]) -> LoadedStep:
        return [(list(map(self.loader.load, samples)), share) for samples, share in batches]

    def _collate(self, loaded: Sequence[LoadedSample], **position: Any) -> Batch:
        return self.loader.collate(loaded, check_column=self.check_column, **position)

    def batches(self, step: int) -> Iterator[Batch]:
        """This rank's batches for optimizer step `step`. The following steps are loaded meanwhile."""
        if step != self._next_step:  # The first step, or one that is repeated.
            coming_steps = map(self._my_batches, count(step))
            self._loaded_steps = map_ahead(self._load, coming_steps, self.opts.dataloader_num_workers)
        self._next_step = step + 1
        with ranks.together():
            batches = next(self._loaded_steps)
        for number, (loaded, share) in enumerate(batches, 1):
            yield self._collate(loaded, share=share, is_last=number == len(batches))

    @property
    def held_out_repeats(self) -> int:
        return math.ceil(HELD_OUT_SAMPLES / max(1, len(self.held_out)))

    def held_out_batches(self) -> Iterator[Batch]:
        """This rank's share of the held-out split, with the same randomness every time."""
        samples = []
        for index, example in enumerate(self.held_out):
            for repeat in range(self.held_out_repeats):
                place = (self.opts.seed, "held out", index, repeat)
                samples.append(Sample(example, self.bucket_of(example), place, augmented=False))
        batches = cut_into_batches(samples, self.loader.batch_kind, self.opts.train_batch_size)
        for batch in ranks.my_share(batches):
            yield self._collate([self.loader.load(sample) for sample in batch])

    def probe_batches(self, count: int) -> list[Batch]:
        """Batches of one training image each, for the checks before training. Every rank and run gets the same."""
        batches = []
        for index in range(count):
            example = self.examples[index * len(self.examples) // count]
            sample = Sample(example, self.bucket_of(example), (index, "probe"), augmented=False)
            batches.append(self._collate([self.loader.load(sample)]))
        return batches

    def largest_batch(self) -> Batch:
        """A batch as large as any of the run's, with the longest text, and with class images if it can have them."""
        streams = [examples for examples, _ in self.streams.values()]
        bucket = max((self.bucket_of(example) for example in chain(*streams)), key=math.prod)
        one_of_each_stream = []
        for examples in streams:
            in_bucket = [example for example in examples if self.bucket_of(example) == bucket]
            one_of_each_stream += in_bucket[:1]

        loaded = []
        for row, example in enumerate(islice(cycle(one_of_each_stream), self.batch_size)):
            sample = self.loader.load(Sample(example, bucket, (row, "probe")))
            loaded.append(self.loader.with_longest_text(sample, self.batch_size))
        return self._collate(loaded)
