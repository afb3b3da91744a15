"""Each example's second images, from their own folders or from OneTrainer's mask files."""

from collections import defaultdict
from collections.abc import Iterable

from ..errors import TrainingError
from .examples import MASK_LABEL, Example, Found, ImageFile, LocalImage, PairedImage
from .listing import Listing, existing_folder, without_suffix


def attach_mask_labels(listing: Listing, examples: Iterable[Example]) -> None:
    for example in examples:
        if name := listing.find(f"{without_suffix(example.name)}-{MASK_LABEL}.png"):
            example.paired[MASK_LABEL] = LocalImage(listing.use(name))


class PairedFolders:
    """Matches by stem."""

    def __init__(self, paired: Iterable[PairedImage]) -> None:
        self.listings = {
            spec.key: Listing(existing_folder(spec.folder, spec.folder_flag)) for spec in paired if spec.folder
        }

    def attach(self, found: Found) -> None:
        """Examples that cannot be paired become problems."""
        examples, found.examples, namesakes = found.examples, [], defaultdict(set)
        for example in examples:
            namesakes[example.stem].add(example.name)
        for example in examples:
            try:
                for key, listing in self.listings.items():
                    example.paired[key] = _pair_for(example, listing, namesakes[example.stem])
                found.examples.append(example)
            except TrainingError as error:
                found.problems.append(str(error))
        for listing in self.listings.values():
            listing.leave_out(list(listing.files), "file", "not paired with any training image")
            found.unused += listing.unused


def _pair_for(example: Example, listing: Listing, namesakes: set[str]) -> ImageFile:
    """In the same subfolder, or else at the top, if no other example could claim that one."""
    label, stem = example.image.label, example.stem
    names = listing.images_with_stem(without_suffix(example.name))
    if not names and (names := listing.images_with_stem(stem)) and len(namesakes) > 1:
        other = min(namesakes - {example.name})
        raise TrainingError(f"{label}: {names[0]} in {listing.root} could belong to {other}; use the same subfolders")
    if len(names) != 1:
        count = "several images" if names else "no image"
        raise TrainingError(f"{label}: {listing.root} has {count} with the stem {stem}")
    return LocalImage(listing.use(names[0]))
