"""The options about images and captions, which all scripts share. A class's first docstring line is its heading."""

from dataclasses import dataclass
from typing import Literal, get_args

from . import conditions as when
from .pairs import MAX_SIDE
from .specs import option

# What stops a run, or is put right, unless --tolerate names it. docs/data.md describes each.
DataFlaw = Literal[
    "unused_prompt",
    "placeholder",
    "markup",
    "inherited_prompt",
    "shared_pairs",
    "identical_pairs",
    "bad_masks",
    "raw_mask_latents",
    "rounded_fields",
    "path_as_prompt",
]


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """Dataset."""

    train_data_dir: str | None = option(
        None,
        "A folder of images: plain, with caption files, with a metadata file, or kohya's.",
        exact=False,
        essential=True,
        per_subset=True,
    )
    dataset_name: str | None = option(None, "A Hub dataset or a local one.", exact=False)
    dataset_config_name: str | None = option(None, "That dataset's configuration.", exact=False)
    metadata_file: str | None = option(
        None, "The table of file names and captions, if it is not found by itself.", exact=False, per_subset=True
    )
    image_column: str = option("image", "The column of images.", exact=False)
    caption_column: str | None = option(
        None, "The column of captions; by default `text`, `caption` or `prompt`.", exact=False
    )
    instance_prompt: str | None = option(
        None, "The caption of every image that has none.", exact=False, essential=True, per_subset=True
    )
    caption_lines: Literal["join", "first", "random"] | None = option(
        None,
        "For captions of several lines: join them, as by default, take the first, or one for each sample.",
        per_subset=True,
    )
    caption_extension: str | None = option(
        None, "Read only caption files that end so; by default .txt and .caption.", per_subset=True
    )
    folder_repeats: Literal["auto", "subfolders", "off"] = option(
        "auto",
        "Whether a name like `10_dog` gives repeats and a caption. `auto` reads the data folder's name or its "
        "subfolders', and stops if the numbers may be an order.",
        formerly="subfolders",
        per_subset=True,
    )
    mask_like_files: Literal["auto", "skip", "train"] = option(
        "auto",
        "For `a_mask.png` or `masks/a.png` beside `a.png`. `auto` skips what looks like a mask, and stops at a photo.",
        formerly="skip",
        per_subset=True,
    )
    masked_loss: bool = option(
        False, "Weight the loss by each image's `-masklabel.png` file or its alpha channel.", per_subset=True
    )
    mask_data_dir: str | None = option(
        None, "Weight the loss by these masks, matched by stem; white counts fully.", per_subset=True
    )
    max_train_samples: int | None = option(None, "Train on a seeded random subset of this size.", at_least=1)
    skip_bad_images: bool = option(False, "Leave out and count the images that have problems.", exact=False)
    tolerate: tuple[DataFlaw, ...] = option(
        (), "Train in spite of these flaws in the data. The error for each names it.", formerly=get_args(DataFlaw)
    )
    dry_run: bool = option(
        False, "Show what would be trained, load no weights, and stop.", stored=False, essential=True
    )
    dataloader_num_workers: int = option(
        2, "Threads that load ahead; 0 loads in the loop.", at_least=0, at_most=256, exact=False
    )


def source_of(opts: DatasetOptions) -> str:
    """The dataset's name or folder. It is empty if only subsets are given."""
    return opts.dataset_name or opts.train_data_dir or ""


@dataclass(frozen=True, kw_only=True)
class CropOptions:
    """Buckets and crops."""

    resolution: int = option(
        1024,
        "Buckets have at most this many pixels, squared. The pocket model's is 64.",
        at_least=16,
        at_most=MAX_SIDE,
        essential=True,
        per_subset=True,
        in_trial=False,
    )
    resolution_height: int | None = option(
        None,
        "For a size that is not square: the height, with --resolution as the width.",
        at_least=16,
        at_most=MAX_SIDE,
        per_subset=True,
        in_trial=False,
    )
    bucket_step: int | None = option(
        None,
        "Bucket sides are multiples of this: 64, or 32 below 512 px.",
        at_least=8,
        ignored=[when.WITHOUT_BUCKETS],
        per_subset=True,
        in_trial=False,
    )
    min_bucket_reso: int | None = option(
        None,
        "A bucket's shortest side; by default half the resolution.",
        at_least=8,
        ignored=[when.WITHOUT_BUCKETS, when.WITHOUT_UPSCALING],
        per_subset=True,
        in_trial=False,
    )
    max_bucket_reso: int | None = option(
        None,
        "A bucket's longest side; by default twice the resolution.",
        at_least=8,
        at_most=32_768,
        ignored=[when.WITHOUT_BUCKETS, when.WITHOUT_UPSCALING],
        per_subset=True,
        in_trial=False,
    )
    bucket_no_upscale: bool = option(
        False,
        "Never enlarge an image: each gets the largest bucket of its own shape.",
        ignored=[when.WITHOUT_BUCKETS],
        per_subset=True,
    )
    no_buckets: bool = option(False, "Crop every image to the one size.", per_subset=True)
    center_crop: bool = option(False, "Crop at the centre, not at one seeded place per image.", per_subset=True)
    random_crop: bool = option(
        False, "A new crop for each sample. The VAE then runs at each step.", instead_of="center_crop", per_subset=True
    )
    random_flip: bool = option(False, "Mirror half of the samples.", per_subset=True)
    image_interpolation_mode: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = option(
        "lanczos", "The filter for resizing."
    )
    crops_coords_top_left_h: int | None = option(
        None, "Tell the model this top edge, not the true one.", at_least=0, at_most=65_536
    )
    crops_coords_top_left_w: int | None = option(
        None, "Tell the model this left edge, not the true one.", at_least=0, at_most=65_536
    )

    @property
    def image_size(self) -> tuple[int, int]:
        """Width and height."""
        return self.resolution, self.resolution_height or self.resolution


@dataclass(frozen=True, kw_only=True)
class CaptionOptions:
    """Captions."""

    max_token_length: int | None = option(
        None,
        "Cut or pad every caption to this many tokens, rounded up to chunks of 75. By default each is read whole.",
        at_least=1,
        at_most=900,
    )
    trigger_word: str | None = option(
        None,
        "Put this in place of `[trigger]`, or in front of every caption that lacks it.",
        essential=True,
        per_subset=True,
    )
    shuffle_caption: bool = option(
        False, "Shuffle comma-separated tags for each sample. The text encoders then run live.", per_subset=True
    )
    caption_tag_dropout_rate: float = option(
        0.0,
        "Leave out each tag with this chance. The text encoders then run live.",
        at_least=0,
        at_most=1,
        per_subset=True,
    )
    keep_tokens: int = option(
        0,
        "Leading tags that are never moved or left out, after the trigger word.",
        at_least=0,
        ignored=[when.WITH_FIXED_TAGS],
        per_subset=True,
    )
    keep_tokens_separator: str = option(
        "|||", "In a caption, it keeps the tags before it, and those after a second.", per_subset=True
    )
    secondary_separator: str | None = option(
        None, "It joins tags that move together, and is trained as a comma.", per_subset=True
    )
    caption_wildcards: bool = option(
        False, "Read `{red|blue}` as either word. The text encoders then run live.", per_subset=True
    )
    caption_prefix: str | None = option(None, "Put this and a space in front of every caption.", per_subset=True)
    caption_suffix: str | None = option(None, "Put a space and this behind every caption.", per_subset=True)
    merge_token_chunks: bool = option(
        False, "Past 75 tokens, keep only one start and one end mark, as kohya does.", ignored=[when.WITH_ONE_CHUNK]
    )
    tokenize_like_comfyui: bool = option(
        True, "Read `!` as ComfyUI and kohya do. diffusers' second tokenizer takes it for padding.", formerly=False
    )
    keep_backslashes: bool = option(
        False, "Train the backslash of an escaped bracket, as kohya does. ComfyUI drops it.", formerly=True
    )
    proportion_empty_prompts: float = option(
        0.0, "The share of samples with an empty caption.", at_least=0, at_most=1, per_subset=True
    )
