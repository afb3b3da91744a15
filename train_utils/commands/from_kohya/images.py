"""How the images and captions of one subset are read. Every key gets a value, since subsets may differ in any."""

import json
import os
import re

from ...errors import TrainingError
from ...files import read_text
from .settings import Config, Settings

STEP_FOR_SDXL = 32
LATENT_STRIDE = 8
BUCKET_LIMITS = ["min_bucket_reso", "max_bucket_reso"]


def _size(own: Settings) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)x(\d+)", str(own.raw("resolution")))
    if match:
        own.refuse("resolution", f"takes width,height, as in --resolution {match[1]},{match[2]}")
        return int(match[1]), int(match[2])
    sides = own.numbers("resolution", int)
    if not sides:
        own.report.note("kohya needs a --resolution, and none is given, so it is SDXL's 1024.")
        return 1024, 1024
    if len(sides) > 2:
        own.refuse("resolution", "takes one number, or width,height")
    elif any(side % LATENT_STRIDE for side in sides):
        own.refuse("resolution", f"each side must be a multiple of {LATENT_STRIDE}, as in --resolution 1024")
    return sides[0], sides[-1]


def _sides_in_table(own: Settings) -> list[int]:
    """The sides of the buckets that kohya's prepare_buckets_latents.py has written into a metadata file."""
    name = own.text("metadata_file" if own.parent else "in_json")
    if not name:
        return []
    try:
        entries = json.loads(read_text(os.path.expanduser(name))).values()
        return [int(side) for entry in entries for side in entry["train_resolution"]]
    except OSError:
        own.report.note(f"{name} is not here. If it has a train_resolution for each image, add --enable_bucket.")
    except (TrainingError, ValueError, LookupError, TypeError, AttributeError):
        pass  # Another kind of table. The run names what is wrong with one that it cannot read.
    return []


def _buckets_of_table(own: Settings, size: tuple[int, int]) -> Config:
    """Without `enable_bucket`, kohya crops to one size, unless its metadata file has chosen buckets."""
    own.ignore([*BUCKET_LIMITS, "bucket_reso_steps", "bucket_no_upscale"], "without enable_bucket")
    sides = _sides_in_table(own)
    if not sides or own.report.skips("train_resolution"):
        return {"no_buckets": True}
    own.report.note(
        "The metadata file has a train_resolution for each image, which kohya took as its bucket up to release 0.9, so "
        "buckets are on. Later releases crop to one size, as --skip train_resolution does."
    )
    limits = {"min_bucket_reso": min(*sides, *size), "max_bucket_reso": max(*sides, *size)}
    step = STEP_FOR_SDXL if any(side % 64 for side in sides) else 64
    return {"no_buckets": False, "bucket_step": step, "bucket_no_upscale": False, **limits}


def _buckets(own: Settings, size: tuple[int, int]) -> Config:
    if not own.switch("enable_bucket"):
        return _buckets_of_table(own, size)
    given_step = own.number("bucket_reso_steps", int) or 1
    step = max(1, -(-given_step // STEP_FOR_SDXL)) * STEP_FOR_SDXL
    if step != given_step:
        own.report.note(f"kohya refuses a bucket step of {given_step} for SDXL, so it is {step}.")
    if step > min(size):
        own.refuse("bucket_reso_steps", "it is larger than the resolution")
    config = {"no_buckets": False, "bucket_step": step, "bucket_no_upscale": own.switch("bucket_no_upscale")}
    if config["bucket_no_upscale"]:
        own.ignore(BUCKET_LIMITS, "with bucket_no_upscale")
        return config

    shortest, longest = (own.number(name, int) or 0 for name in BUCKET_LIMITS)
    if not shortest <= min(size) <= max(size) <= longest:
        limit = "min_bucket_reso" if shortest > min(size) else "max_bucket_reso"
        why = "the resolution must lie between --min_bucket_reso and --max_bucket_reso, in kohya too"
        own.refuse(limit if own.is_given(limit) else "resolution", why)
    return config | {"min_bucket_reso": shortest, "max_bucket_reso": longest}


def _caption_extension(own: Settings) -> str | None:
    if misspelt := own.text("caption_extention"):  # kohya keeps its first spelling, and lets it win.
        own.ignore(["caption_extension"], "caption_extention overrides it")
        return misspelt
    if not own.is_given("caption_extension"):
        own.report.note(
            "Without --caption_extension, kohya reads only .caption files. If yours are .txt, change it in the config."
        )
    return own.text("caption_extension")


def _captions(own: Settings) -> Config:
    if own.text("caption_separator") not in (",", None):
        own.refuse("caption_separator", "not supported; tags have commas between them here")
    has_wildcards = own.switch("enable_wildcard")
    config: Config = {
        "caption_extension": _caption_extension(own),
        "caption_lines": "random" if has_wildcards else "first",
        "caption_wildcards": has_wildcards,
        "shuffle_caption": own.switch("shuffle_caption"),
        "caption_tag_dropout_rate": own.number("caption_tag_dropout_rate") or 0.0,
        "proportion_empty_prompts": own.number("caption_dropout_rate") or 0.0,
        "keep_tokens_separator": own.text("keep_tokens_separator") or "|||",
        "keep_tokens": 0,
    }
    for name in ("caption_prefix", "caption_suffix", "secondary_separator"):
        config[name] = own.text(name) or ""
    if config["shuffle_caption"] or config["caption_tag_dropout_rate"]:
        config["keep_tokens"] = own.number("keep_tokens", int) or 0
    own.ignore(["keep_tokens"], "without shuffle_caption or caption_tag_dropout_rate")
    return config


def image_and_caption_options(own: Settings) -> Config:
    width, height = _size(own)
    crops_anew = own.switch("random_crop")
    return {
        "resolution": width,
        "resolution_height": height,
        **_buckets(own, (width, height)),
        "center_crop": not crops_anew,
        "random_crop": crops_anew,
        "random_flip": own.switch("flip_aug"),
        "masked_loss": own.switch("alpha_mask"),
        **_captions(own),
    }
