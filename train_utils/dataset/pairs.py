"""Each example's second images, from their own folders or from OneTrainer's mask files."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..errors import TrainingError
from ..options.subsets import PAIRED_FOLDER
from .examples import MASK_LABEL, Example, Found, ImageFile, LocalImage, PairedImage
from .flaws import refuse_unless_tolerated
from .listing import Listing, existing_folder, without_suffix


def attach_mask_labels(listing: Listing, examples: Iterable[Example]) -> None:
    for example in examples:
        if name := listing.find(f"{without_suffix(example.name)}-{MASK_LABEL}.png"):
            example.paired[MASK_LABEL] = LocalImage(listing.use(name))


class _Claim(NamedTuple):
    """An image that has been given a paired file."""

    image: str
    is_inherited: bool  # Its subset names no folder of such files, and so has the run's.


class PairedFolders:
    """Pairs images with files in other folders, by stem.

    One serves all subsets, so that it lists a folder once and sees two of them claim one file.
    """

    def __init__(self, tolerated: Collection[str]) -> None:
        self._tolerated = tolerated
        self._listings: dict[str, Listing] = {}
        self._claims: dict[tuple[str, str], _Claim] = {}  # By the paired image's key and path.

    def _listing(self, folder: str, flag: str) -> Listing:
        real_path = os.path.realpath(existing_folder(folder, flag))
        if real_path not in self._listings:
            self._listings[real_path] = Listing(existing_folder(folder, flag))
        return self._listings[real_path]

    def attach(self, found: Found, paired: Iterable[PairedImage], inherited: Collection[str]) -> None:
        """Pair one subset's examples; those that cannot be paired become problems.

        `inherited` has the keys of the paired images whose folder the subset takes from the run.
        """
        listings = [(spec, self._listing(spec.folder, spec.folder_flag)) for spec in paired if spec.folder]
        namesakes = defaultdict(set)
        for example in found.examples:
            namesakes[example.stem].add(example.name)
        complete = []
        for example in found.examples:
            try:
                for spec, listing in listings:
                    example.paired[spec.key] = _pair_for(example, listing, namesakes[example.stem])
                complete.append(example)
            except TrainingError as error:
                found.problems.append(str(error))
        found.examples = complete
        for spec, _ in listings:
            self._claim(complete, spec, is_inherited=spec.key in inherited)

    def _claim(self, examples: Iterable[Example], spec: PairedImage, *, is_inherited: bool) -> None:
        """Refuse a paired file that another subset's image has claimed: subsets often number their files alike."""
        claims = {}
        clash = None
        for example in examples:
            path = example.paired[spec.key].label
            claims[spec.key, path] = _Claim(example.image.label, is_inherited)
            earlier = self._claims.get((spec.key, path))
            if clash or not earlier or not (is_inherited or earlier.is_inherited):
                continue
            if os.path.realpath(earlier.image) != os.path.realpath(example.image.label):
                clash = f"{path} in {spec.folder_flag} could belong to {earlier.image} or to {example.image.label}"
        self._claims |= claims
        if clash:
            option = spec.folder_flag.removeprefix("--")
            advice = "Give the images different stems"
            if option.endswith(PAIRED_FOLDER):
                advice += f", or each subset its own {option}"
            refuse_unless_tolerated("shared_pairs", self._tolerated, f"{clash}. {advice}")

    def name_the_rest(self) -> list[str]:
        """Warn of the files that no subset has used, and return their paths."""
        for listing in self._listings.values():
            listing.leave_out(list(listing.files), "file", "not paired with any training image")
        return [path for listing in self._listings.values() for path in listing.unused]


def _pair_for(example: Example, listing: Listing, namesakes: set[str]) -> ImageFile:
    """Find an example's pair: in the same subfolder, or else at the top, if no other example could claim that one."""
    label = example.image.label
    stem = example.stem
    names = listing.images_with_stem(without_suffix(example.name))
    if not names:
        names = listing.images_with_stem(stem)
        if names and len(namesakes) > 1:
            other = min(namesakes - {example.name})
            raise TrainingError(
                f"{label}: {names[0]} in {listing.root} could belong to {other}; use the same subfolders"
            )
    if len(names) != 1:
        count = "several images" if names else "no image"
        raise TrainingError(f"{label}: {listing.root} has {count} with the stem {stem}")
    return LocalImage(listing.use(names[0]))
