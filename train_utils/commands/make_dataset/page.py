"""The dry run's page for a new dataset, which is read here just as a training run will read it."""

import io
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path

from ...batches import TrainingData
from ...checks import contact_sheet
from ...checks.dry_run import MAX_NAMES_ON_THE_PAGE, closer_look
from ...checks.summary import caption_flaws, count_buckets, describe, image_flaws
from ...console import progress
from ...files import write_text
from ...loading.loader import Sample
from ...memory.budget import MemoryBudget
from ...models import BaseModel
from ...options import TrainOptions
from ...options.trial import POCKET
from ...precision.manager import AutocastManager
from .options import Options
from .record import OWN_FOLDER

SDXL_RESOLUTION = 1024
TILE = (320, 320)
TILE_WITH_MASK = (560, 320)


def _read_as_a_trainer(opts: Options, scratch: str) -> TrainingData:
    """The pocket model stands in for SDXL, so nothing is downloaded. The crops depend only on the resolution."""
    training = TrainOptions(
        pretrained_model_name_or_path=POCKET,
        resolution=SDXL_RESOLUTION,
        train_data_dir=str(opts.folder),
        mask_data_dir=str(opts.masks_folder) if opts.masks else None,
        trigger_word=opts.trigger,
        max_train_steps=1,
        output_dir=scratch,
        encoding_cache_dir=scratch,
        # Flaws in the user's own files are warnings here, since the page is what helps to mend them.
        skip_bad_images=True,
        tolerate=("markup", "bad_masks"),
    )
    with redirect_stdout(io.StringIO()):  # It speaks of a run that will not take place.
        precision = AutocastManager("no", "cpu")
        return TrainingData(training, BaseModel(training, precision, MemoryBudget(training, precision)))


def write_page(opts: Options, facts: Mapping[str, str]) -> Path:
    """Check the dataset, and show every image with its caption and mask below `facts`."""
    size = TILE_WITH_MASK if opts.masks else TILE
    with tempfile.TemporaryDirectory() as scratch:
        data = _read_as_a_trainer(opts, scratch)
        examples = data.examples
        buckets = [data.bucket_of(example) for example in examples]
        caption_flaws(examples, data.loader, {})
        summary = {"images": len(examples), **facts, "buckets": count_buckets(buckets)}
        summary |= image_flaws(examples, data.bucket_of)
        summary |= closer_look(examples, buckets, data.loader)
        if not opts.tags:
            del summary["commonest tags"]
        samples = [Sample(example, data.bucket_of(example), (0,), augmented=False) for example in examples]
        tiles = [
            contact_sheet.tile_for(data.loader, sample, max(size)) for sample in progress(samples, "Page", unit="image")
        ]
    worth_showing = {name: value for name, value in summary.items() if value}
    path = opts.folder / OWN_FOLDER / "dry_run.html"
    write_text(path, contact_sheet.as_page(tiles, describe(worth_showing, MAX_NAMES_ON_THE_PAGE), size))
    return path
