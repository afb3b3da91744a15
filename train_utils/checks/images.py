"""Images and masks from which a run would learn nothing."""

from collections.abc import Callable, Sequence

from .. import ranks
from ..console import counted, listed, warn
from ..dataset.examples import Example
from ..dataset.flaws import refuse_unless_tolerated
from ..dataset.masks import FAINT, MaskUse, brightest, open_mask
from ..dataset.threads import map_ahead
from ..loading.buckets import Size
from ..loading.loader import Loader


def _is_paired_with_itself(example: Example) -> bool:
    return any(key != "image" and digest == example.hashes["image"] for key, digest in example.hashes.items())


def check_pairs_differ(examples: Sequence[Example], loader: Loader) -> None:
    """Refuse images that are all paired with themselves, as by one folder given twice, unless there is a transform."""
    names = [example.label for example in examples if _is_paired_with_itself(example)]
    if not names:
        return
    verb = "is" if len(names) == 1 else "are"
    problem = f"{counted(len(names), 'image')} {verb} paired with an identical one: {listed(names)}"
    if len(names) == len(examples) and not any(spec.transform for spec in loader.specs):
        refuse_unless_tolerated("identical_pairs", loader.opts.tolerate, f"{problem}. Give a folder of other images")
    else:
        warn(problem)


def check_masks_survive_crops(uses: Sequence[MaskUse], loader: Loader, bucket_of: Callable[[Example], Size]) -> None:
    """Refuse masks that lie outside their image's crop, which is the same all through a run."""
    encodings = loader.encodings

    def is_cut_off(use: MaskUse) -> bool:
        example, source, _ = use
        crop = loader.fixed_crop(example, bucket_of(example))
        if source is None or crop.resized == crop.bucket or loader.options_for(example).random_crop:
            return False

        def is_black() -> bool:
            return brightest(crop.apply(open_mask(example, source), "box")) <= FAINT

        question = (example.hashes[source], source == "image", crop)
        return memo.answer(question, is_black)

    with encodings.cache.memo("cropped-masks") as memo, ranks.together():
        my_verdicts = list(map_ahead(is_cut_off, ranks.my_share(uses), encodings.opts.dataloader_num_workers))
    verdicts = ranks.gather_shares(my_verdicts)
    if names := [use.example.name for use, is_lost in zip(uses, verdicts, strict=True) if is_lost]:
        problem = (
            f"nothing would be learnt from {counted(len(names), 'image')}, whose masks are black within the crop: "
            f"{listed(names)}. Crop them around the mask yourself, or pass --random_crop"
        )
        refuse_unless_tolerated("bad_masks", loader.opts.tolerate, problem)
