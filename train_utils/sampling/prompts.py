"""The inputs of sample images, prepared before training while the encoders are at hand."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from PIL import Image
from torch import Tensor

from ..console import listed, say, warn
from ..dataset.decoding import decode, read_bytes, to_tensor
from ..dataset.examples import Example, LocalImage, PairedImage
from ..dataset.inspection import shape_mismatch
from ..dataset.masks import check_validation_mask
from ..diffusion import NoiseSchedule
from ..diffusion.samplers import draft_sampler, set_steps
from ..errors import TrainingError
from ..loading.augmentation import as_rgb, completed
from ..loading.buckets import Crop, Size, nearest_bucket
from ..loading.captions import GENERATOR_SYNTAX, check_prompts_are_filled, with_placeholder_filled
from ..loading.columns import columns_in
from ..loading.encodings import Encodings
from ..models.text import Tokenizers
from ..options import ClassOptions, TrainOptions
from ..options.pairs import MAX_SIDE, width_and_height
from ..options.specs import optional_group
from ..options.trial import POCKET, POCKET_RESOLUTION
from .prompt_files import Settings, read_prompts

ANY_CLASS = "a photo"


@dataclass(frozen=True)
class ValidationInput:
    """What one row of validation images is made from. Where a field is None, the flags decide."""

    prompt: str
    images: Mapping[str, str | Path | Image.Image] = field(default_factory=dict)  # By key: a path, URL or image.
    columns: Mapping[str, Any] = field(default_factory=dict)  # Those left out get the training images' typical value.
    size: Size | None = None  # Width and height; by default the bucket of the first of `images`, or the resolution.
    negative_prompt: str | None = None
    seed: int | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    sampler: str | None = None


@dataclass(kw_only=True)
class Prompt:
    """A `ValidationInput` with everything settled and its images cropped."""

    text: str
    size: Size
    seed: int  # The first image's. Each further one takes the next number.
    steps: int
    guidance_scale: float
    negative: str = ""
    sampler: str | None = None
    draft_steps: int = 0  # In a run with scores, the steps of the drafts that stand in for its images.
    number: int = 0  # In the names of a run's images. It stays when other prompts come and go.
    is_class: bool = False  # It measures drift, and does not show the subject.
    columns: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""  # The columns that were chosen for it, which tell it from its repeats.
    images: dict[str, Image.Image] = field(default_factory=dict)
    given: Image.Image | None = None  # The one that the report shows beside the results.
    forms: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # By key and form, as a batch holds them.

    def texts(self, tokenizers: Tokenizers) -> list[tuple[str, int]]:
        """The prompt and the negative one, each with the number of chunks that holds both."""
        both = self.text, self.negative
        chunks = tokenizers.common_chunks(both)
        return [(text, chunks) for text in both]


def as_draft(prompt: Prompt, schedule: NoiseSchedule) -> Prompt:
    """The prompt as it is sampled to be scored, or itself if it has no `draft_steps`.

    A second-order sampler needs fewer steps. Each keeps its guidance, which is what holds a prompt against an adapter
    that pulls towards its photos; without it, drafts would show a failure that the user's images do not have.
    """
    if not prompt.draft_steps:
        return prompt
    # A script that brings its own scheduler may have an objective that no other can sample.
    sampler = prompt.sampler if schedule.scheduler_class else draft_sampler(prompt.sampler, schedule.config)
    return replace(prompt, steps=prompt.draft_steps, sampler=sampler)


def _default_size(opts: TrainOptions) -> Size | None:
    return width_and_height("--validation_size", opts.validation_size)


def _size_in(settings: Settings, opts: TrainOptions, multiple: int) -> Size | None:
    """Read a prompt's size, rounded down as kohya does. On the pocket model, a size for SDXL keeps only its shape."""
    if "width" not in settings and "height" not in settings:
        return None
    default_width, default_height = _default_size(opts) or opts.image_size
    width = settings.get("width", default_width)
    height = settings.get("height", default_height)
    if opts.pretrained_model_name_or_path == POCKET and min(width, height) > 4 * POCKET_RESOLUTION:
        factor = opts.resolution / math.sqrt(width * height)
        say(f"On the pocket model, {width}x{height} shrinks to about {opts.resolution} px.")
        width = round(width * factor / multiple) * multiple
        height = round(height * factor / multiple) * multiple
    return max(1, width // multiple) * multiple, max(1, height // multiple) * multiple


def inputs_from_flags(
    opts: TrainOptions, paired: Sequence[PairedImage], multiple: int, flag: str = "--validation_prompt"
) -> list[ValidationInput]:
    prompts = [
        ValidationInput(
            settings["prompt"],
            size=_size_in(settings, opts, multiple),
            negative_prompt=settings.get("negative_prompt"),
            seed=settings.get("seed"),
            steps=settings.get("sample_steps"),
            guidance_scale=settings.get("scale"),
            sampler=settings.get("sample_sampler"),
        )
        for value in opts.validation_prompt
        for settings in read_prompts(value, flag, opts.tolerate)
    ]
    return with_images(prompts, paired, flag)


def with_images(prompts: Sequence[ValidationInput], paired: Sequence[PairedImage], flag: str) -> list[ValidationInput]:
    """Pair the prompts with the validation images, by position. A single prompt or image serves every row."""
    sources = {spec.key: spec.for_validation for spec in paired if spec.for_validation is not None}
    lengths = [(spec.validation_flag, len(sources[spec.key])) for spec in paired if spec.key in sources]
    counts = {len(prompts), *(length for _, length in lengths)}
    row_count = max(counts)
    if not counts <= {1, row_count}:
        others = "".join(f" and {image_flag} has {length}" for image_flag, length in lengths)
        advice = "each is needed" if 0 in counts else "give one of each, or as many as of the others"
        raise TrainingError(f"{flag} has {len(prompts)} values{others}; {advice}")
    inputs = []
    for row in range(row_count):
        images = {key: values[row % len(values)] for key, values in sources.items()}
        inputs.append(replace(prompts[row % len(prompts)], images=images))
    return inputs


@dataclass
class _Download:
    label: str  # Its URL.

    def read(self) -> bytes:
        with urlopen(self.label, timeout=60) as response:
            return response.read()

    def stamp(self) -> None:
        return None


def _read(name: str, spec: PairedImage) -> Image.Image:
    is_url = name.startswith(("http://", "https://"))
    file = _Download(name) if is_url else LocalImage(str(Path(name).expanduser()))
    return decode(read_bytes(file), name, apply_profile=spec.is_encoded)


def _open(source: str | Path | Image.Image, spec: PairedImage) -> tuple[Image.Image, str]:
    """Return the image, and its name for messages."""
    if isinstance(source, Image.Image):
        return source, f"the validation image {spec.key!r}"
    return _read(str(source), spec), str(source)


def _cropped(
    opened: Mapping[str, tuple[Image.Image, str]], specs: Mapping[str, PairedImage], size: Size, opts: TrainOptions
) -> dict[str, Image.Image]:
    crops = {}
    for key, (image, name) in opened.items():
        crop = Crop.choose(image.size, size, None)
        crops[key] = crop.apply(as_rgb(image, specs[key]), opts.image_interpolation_mode)
        if specs[key].is_mask:
            photo, photo_name = next(iter(opened.values()))
            if problem := shape_mismatch(name, image.size, photo_name, photo.size):
                raise TrainingError(problem)
            check_validation_mask(image, crops[key], name, opts.tolerate)
    return crops


def _check_size(size: Size, multiple: int) -> None:
    width, height = size
    if any(side <= 0 or side % multiple for side in size):
        raise TrainingError(f"a sample image's size must be in multiples of {multiple}, not {width}x{height}")
    if max(size) > MAX_SIDE:
        raise TrainingError(f"each side of a sample image must be at most {MAX_SIDE:,}, not {width}x{height}")


def _image_to_show(images: Mapping[str, Image.Image], given: Mapping[str, Image.Image]) -> Image.Image | None:
    """Choose the input that the report shows: the one that was made last, or else the one that was given first."""
    made = [key for key in images if key not in given]
    if made:
        return images[made[-1]]
    if given:
        return images[next(iter(given))]
    return None


def _prepare(
    given: ValidationInput, opts: TrainOptions, specs: Mapping[str, PairedImage], buckets: list[Size], multiple: int
) -> Prompt:
    if unknown := given.images.keys() - specs.keys():
        raise TrainingError(f"a ValidationInput has the image {min(unknown)!r}, and the data has: {', '.join(specs)}")
    opened = {key: _open(source, specs[key]) for key, source in given.images.items()}
    given_bucket = next((nearest_bucket(image.size, buckets) for image, _ in opened.values()), None)
    asked = given.size or _default_size(opts)
    if asked:
        _check_size(asked, multiple)
    size = asked or given_bucket or opts.image_size
    crops = _cropped(opened, specs, size, opts)
    images = completed(crops, list(specs.values()), (opts.seed, "validation"))
    negative = opts.validation_negative_prompt if given.negative_prompt is None else given.negative_prompt
    return Prompt(
        text=with_placeholder_filled(given.prompt, opts.trigger_word),
        size=size,
        seed=opts.seed if given.seed is None else given.seed,
        steps=given.steps or opts.validation_inference_steps,
        guidance_scale=opts.validation_guidance_scale if given.guidance_scale is None else given.guidance_scale,
        negative=negative if "placeholder" in opts.tolerate else with_placeholder_filled(negative, opts.trigger_word),
        sampler=given.sampler or opts.validation_sampler,
        columns=given.columns,
        note=", ".join(f"{name} {value}".removesuffix(".0") for name, value in given.columns.items()),
        images=images,
        given=_image_to_show(images, crops),
    )


def check_samplers(prompts: Sequence[Prompt], schedule: NoiseSchedule) -> None:
    """Stop before any weights load if the schedule lacks a prompt's sampler, or cannot take its number of steps."""
    for sampler, steps in {(prompt.sampler, prompt.steps) for prompt in prompts}:
        set_steps(schedule.scheduler(sampler), steps)


def _class_of(opts: TrainOptions) -> str:
    """The class prompt that a trigger such as `sks dog` implies."""
    _, *kind = (opts.trigger_word or "").removeprefix("a ").split(" ")
    return f"a photo of a {' '.join(kind)}" if kind else ANY_CLASS


def prepare_prompts(
    inputs: Sequence[ValidationInput],
    opts: TrainOptions,
    specs: Sequence[PairedImage],
    buckets: list[Size],
    multiple: int,
    schedule: NoiseSchedule,
) -> list[Prompt]:
    """Settle and check the inputs. With `--score`, the class prompt comes last, with the first one's settings."""
    specs_by_key = {spec.key: spec for spec in specs}
    prompts = [_prepare(given, opts, specs_by_key, buckets, multiple) for given in inputs]
    check_samplers(prompts, schedule)
    texts = [text for prompt in prompts for text in (prompt.text, prompt.negative)]
    check_prompts_are_filled(texts, opts.tolerate)
    if syntax := [match for text in texts for match in GENERATOR_SYNTAX.findall(text)]:
        distinct = list(dict.fromkeys(syntax))
        warn(f"prompts here have no weights or LoRA tags, so these are read as words: {listed(distinct)}")
    if opts.score and prompts:
        text = opts.score_class_prompt or optional_group(ClassOptions, opts).class_prompt or _class_of(opts)
        prompts.append(replace(prompts[0], text=text, is_class=True, forms={}))
    return prompts


def _typical(values: Sequence[Any]) -> Any:
    """The median of numbers, else the commonest. The examples' order does not matter."""
    if all(isinstance(value, int | float) for value in values):
        return statistics.median_low(values)
    counts = Counter(map(repr, values))
    return min(values, key=lambda value: (-counts[repr(value)], repr(value)))


def fill_columns(prompts: Sequence[Prompt], examples: Sequence[Example]) -> None:
    """Give each prompt the training images' typical value for every column that it leaves out."""
    if not prompts:
        return
    present = columns_in(examples)
    named = {column for prompt in prompts for column in prompt.columns}
    if unknown := named - set(present):
        raise TrainingError(
            f"a ValidationInput has the column {min(unknown)!r}, and the data has: {', '.join(present) or 'none'}"
        )
    typical = {}
    for column in present:
        values = [example.columns[column] for example in examples if example.columns.get(column) is not None]
        typical[column] = _typical(values) if values else None
    for prompt in prompts:
        prompt.columns = typical | dict(prompt.columns)


def encode_images(prompt: Prompt, specs: Sequence[PairedImage], encodings: Encodings) -> None:
    """Fill in `prompt.forms`. Latents are the VAE's mode here, so that every validation starts from the same."""
    for spec in specs:
        if spec.key not in prompt.images:
            continue
        forms = {"pixels": to_tensor(prompt.images[spec.key])}
        if spec.is_encoded and spec.key != "image":
            forms["vae_mode"] = encodings.encode_pixels(forms["pixels"])["mean"].cpu()
            forms["latents"] = encodings.scale(forms["vae_mode"])
        prompt.forms[spec.key] = {form: tensor for form, tensor in forms.items() if form in spec.forms}
