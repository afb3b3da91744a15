"""Turn a folder of photos into a dataset: clean copies of the images, a caption beside each, and masks if you ask.

python -m train_utils.make_dataset PHOTOS [options]

python -m train_utils.make_dataset photos --output_dir dataset --subject "sks dog" --masks
python -m train_utils.make_dataset paintings --output_dir dataset --style "sks style"
python -m train_utils.make_dataset drawings --output_dir dataset --subject "sks girl" --tags

Your photos are only read. Run it again at any time: it goes on where it stopped, and keeps what you have edited.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ...console import counted, listed, say, shell_command, warn
from ...errors import TrainingError, is_out_of_memory, summary
from ...files import check_name, check_path, lies_in
from ...options import parse_options
from ...run.lock import OutputLock
from .captioner import load_captioner
from .masker import SubjectMasker
from .options import Options
from .page import write_page
from .photos import find_photos
from .record import OWN_FOLDER, RECORD, Part
from .remembered import remember_flags, with_remembered_flags
from .update import Dataset, images_in

CHECKPOINT = "model.safetensors"


def _check_output_dir(opts: Options) -> None:
    check_name("--output_dir", opts.output_dir)
    folder = check_path("--output_dir", opts.output_dir)
    if folder.exists() and not folder.is_dir():
        raise TrainingError(f"--output_dir {folder} is a file")
    if (folder / OWN_FOLDER / RECORD).exists():
        return
    # Masks that are left from a deleted dataset would pass for the user's, and be paired with other photos.
    for written_to in (folder, opts.masks_folder):
        if images_in(written_to):
            raise TrainingError(
                f"{written_to} holds images that this command has no record of; move it away, or choose another "
                "--output_dir"
            )


def training_command(opts: Options) -> list[str]:
    script = ["train_sdxl_lora.py"] if Path("train_sdxl_lora.py").exists() else ["-m", "train_sdxl_lora"]
    words = ["python", *script]
    if opts.tags:
        words += ["--config", "illustrious-pony", "--pretrained_model_name_or_path", CHECKPOINT]
    else:
        words += ["--config", "subject" if opts.is_subject else "style"]
    words += ["--train_data_dir", str(opts.folder), "--trigger_word", opts.trigger]
    if opts.masks:
        words += ["--masked_loss", "--mask_data_dir", str(opts.masks_folder)]
    if opts.is_subject:
        words.append("--score")
    name = "-".join(re.findall(r"\w+", opts.trigger))
    beside = Path("..") if lies_in(".", opts.folder) else Path()  # A run refuses to write into its dataset.
    return [*words, "--output_dir", str(beside / f"{name}-lora"), "--output_name", name]


def _account_for(dataset: Dataset, part: Part, maker: str) -> dict[str, str]:
    """Say who made the captions or masks and which have flaws, and return that for the page."""
    users = dataset.users_files(part)
    makers = f"{len(dataset.entries) - len(users):,} by {maker}"
    if users:
        makers += f"; {len(users):,} yours, kept as they are: {listed(users)}"
    say(f"{part.title()}s: {makers}")
    flaws = [f"{counted(len(names), part)} {flaw}: {listed(names)}" for flaw, names in dataset.flaws(part).items()]
    for flaw in flaws:
        warn(flaw)
    return {f"{part}s": makers, f"{part}s to check": "; ".join(flaws)}


def _make(opts: Options, dataset: Dataset) -> None:
    dataset.update_images()
    try:
        dataset.update_captions(load_captioner)
        if opts.masks:
            dataset.update_masks(SubjectMasker)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            "out of memory. Close other programs that use the GPU, or pass --device cpu or a smaller --caption_model; "
            f"the command goes on where it stopped ({summary(error)})"
        ) from error

    remember_flags(opts)
    say(f"{counted(len(dataset.entries), 'image')} in {opts.folder}")
    facts = _account_for(dataset, "caption", opts.captioner_name)
    if opts.masks:
        facts |= _account_for(dataset, "mask", f"{opts.match_model} and {opts.mask_model}")
    page = write_page(opts, facts)

    say(f"\nModels make mistakes, so look at this page:\n  {page.absolute()}")
    say(f"In {opts.folder}, edit any caption's .txt file, and delete any image that you do not want.")
    if opts.masks:
        say(f"The masks are in {opts.masks_folder}; paint white what should be learnt.")
    checkpoint = f", with your checkpoint in place of {CHECKPOINT}" if opts.tags else ""
    say(f"Run this command again after that. Then train{checkpoint}:\n  {shell_command(training_command(opts))}")


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and not words[0].startswith("-"):
        words.insert(0, "--photos")
    opts = with_remembered_flags(parse_options(Options, words, description=__doc__))
    photos = find_photos(opts)
    _check_output_dir(opts)
    lock = OutputLock(opts.folder / OWN_FOLDER)
    lock.acquire()
    try:
        _make(opts, Dataset(opts, photos))
    finally:
        lock.release()
