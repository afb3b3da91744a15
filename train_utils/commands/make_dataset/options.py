"""The command's flags."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...dataset.examples import composed
from ...dataset.layout import KOHYA_FOLDER
from ...options import option, refuse_if
from ...options.groups import SCORE_MODEL

CAPTION_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
TAG_MODEL = "SmilingWolf/wd-vit-tagger-v3"
MASK_MODEL = "facebook/sam2.1-hiera-tiny"


def masks_folder_of(dataset: Path) -> Path:
    """Masks lie beside the dataset, since some trainers take every image in it, at any depth, for a training image."""
    named = dataset if dataset.name not in ("", "..") else Path(os.path.abspath(dataset))
    return named.parent / f"{named.name}-masks"


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """Dataset."""

    photos: str | None = option(None, "PHOTOS, if it does not come first.")
    output_dir: str = option("dataset", "Where the images and captions go.")
    subject: str | None = option(None, 'A trigger word and then what the subject is, such as "sks dog".')
    style: str | None = option(None, 'In place of --subject, a name for the style, such as "sks style".')
    tags: bool = option(False, "Write booru tags, for Illustrious and Pony, in place of sentences.")
    masks: bool = option(False, "Also write a mask of the subject for each image, to OUTPUT_DIR-masks.")
    max_resolution: int = option(2048, "Larger photos shrink to this squared, in pixels.", at_least=64, at_most=8192)
    restore: bool = option(False, "Bring back the images that you have deleted from the dataset.")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Models, each a Hub name or a folder."""

    caption_model: str | None = option(
        None, f"An image-to-text model; by default {CAPTION_MODEL}, or with --tags {TAG_MODEL}."
    )
    match_model: str = option(SCORE_MODEL, "For --masks, a DINOv2 model, which finds the subject.")
    mask_model: str = option(MASK_MODEL, "For --masks, a SAM 2 model, which outlines it.")
    device: Literal["auto", "cuda", "mps", "cpu"] = option("auto", "An absent device is an error.")
    cache_dir: str | None = option(None, "Where downloaded models are kept.")
    hub_token: str | None = option(None, "The token for the Hub.")


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions, DatasetOptions):
    """All of the make_dataset command's flags."""

    def __post_init__(self) -> None:
        refuse_if(not self.photos, "name the folder of photos first; see --help")
        refuse_if(not self.output_dir, "--output_dir is empty; name a folder")
        refuse_if(
            (self.subject is None) == (self.style is None),
            'say what is to be learnt, with either --subject "sks dog" or --style "sks style"',
        )
        flag = "--subject" if self.is_subject else "--style"
        refuse_if(
            not re.search(r"\w", self.trigger) or re.search(r'[,"{}\[\]<>|$%`]', self.trigger),
            f'{flag} takes a few plain words, such as "sks dog" or "sks style", and not {self.trigger!r}',
        )
        refuse_if(
            self.is_subject and not self.tags and not self.class_words,
            f'--subject needs a trigger word and what the subject is, such as "sks dog", not only {self.trigger!r}',
        )
        refuse_if(self.masks and not self.is_subject, "--masks needs --subject: a style is in the whole image")
        refuse_if(
            self.masks and KOHYA_FOLDER.fullmatch(self.folder.name),
            f"kohya would train on the masks in {self.masks_folder}; choose an --output_dir with no number in front",
        )

    @property
    def is_subject(self) -> bool:
        return self.subject is not None

    @property
    def trigger(self) -> str:
        """The words that start every caption. People type "a sks dog" as they would in a prompt."""
        words = " ".join(composed(self.subject or self.style or "").split())
        return re.sub(r"^an? ", "", words, flags=re.IGNORECASE)

    @property
    def class_words(self) -> str:
        """What the subject is: "dog" for "sks dog"."""
        return self.trigger.partition(" ")[2] if self.is_subject else ""

    @property
    def captioner_name(self) -> str:
        return self.caption_model or (TAG_MODEL if self.tags else CAPTION_MODEL)

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def masks_folder(self) -> Path:
        return masks_folder_of(self.folder)
