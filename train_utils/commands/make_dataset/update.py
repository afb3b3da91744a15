"""Bringing a dataset up to date with its photos and flags. A model loads only if it has work to do."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from ...console import counted, listed, progress, say, warn
from ...dataset.listing import IMAGES, Listing, stem_of, suffix_of
from ...errors import TrainingError
from ...files import hash_file, hash_values
from .images import encoded, free_stem, name_key, open_photo, shrunk, suffix_for
from .options import Options
from .photos import Photo
from .record import Entry, Part, Record

CARRIED_OVER = "the user's"  # The recipe of a caption that was copied from beside its photo.
EMPTY_SHARE = 0.002  # Of the image. A mask below this has found nothing.
FULL_SHARE = 0.95

Captioner = Callable[[Image.Image], str]
Masker = Callable[[Path], Image.Image]


def images_in(folder: Path) -> list[str]:
    return Listing(folder).images if folder.is_dir() else []


def _mention(names: Sequence[str], noun: str, what: str, tell: Callable[[str], None] = say) -> None:
    if names:
        tell(f"{counted(len(names), noun)} {what}: {listed(names)}")


class Dataset:
    """The output folder. Call `update_images` first: captions and masks are made from the images that it leaves."""

    def __init__(self, opts: Options, photos: Sequence[Photo]) -> None:
        self.opts = opts
        self.record = Record(opts.folder, opts.masks_folder)
        self.photos = self._by_stem(photos)
        self.images: dict[str, Path] = {}  # By stem, those of the entries that are in the dataset.

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in self.record.entries if entry.stem in self.images]

    def _by_stem(self, photos: Sequence[Photo]) -> dict[str, Photo]:
        """Give each photo its entry: by content first, so that one that was renamed or moved keeps its place."""
        unclaimed = {entry.stem: entry for entry in self.record.entries}
        waiting = {photo.name: photo for photo in photos}
        by_stem = {}
        for is_same in (
            lambda entry, photo: (entry.source, entry.source_digest) == (photo.name, photo.digest),
            lambda entry, photo: entry.source_digest == photo.digest,
            lambda entry, photo: entry.source == photo.name,
        ):
            for photo in list(waiting.values()):
                if entry := next((entry for entry in unclaimed.values() if is_same(entry, photo)), None):
                    by_stem[entry.stem] = waiting.pop(photo.name)
                    del unclaimed[entry.stem]

        taken = {name_key(entry.stem) for entry in self.record.entries}
        taken |= {name_key(stem_of(name)) for name in images_in(self.opts.folder)}
        for photo in waiting.values():
            stem = free_stem(photo.name, taken)
            taken.add(name_key(stem))
            self.record.entries.append(Entry(photo.name, photo.digest, stem, suffix_for(photo.name)))
            by_stem[stem] = photo
        return by_stem

    def _find_images(self) -> list[str]:
        """Look up each entry's image, which an editor may have saved in another format. Returns the other images."""
        stems = {name_key(entry.stem): entry.stem for entry in self.record.entries}
        self.images = {}
        others = []
        for name, path in Listing(self.opts.folder).files.items():
            if suffix_of(name) not in IMAGES:
                continue
            if "/" not in name and (stem := stems.get(name_key(stem_of(name)))):
                self.images[stem] = Path(path)
            else:
                others.append(name)
        return others

    def _is_deleted(self, entry: Entry) -> bool:
        return "image" in entry.written and entry.stem not in self.images

    def _update_image(self, entry: Entry, photo: Photo) -> None:
        record = self.record
        recipe = hash_values(photo.digest, self.opts.max_resolution)
        is_in_another_format = entry.stem in self.images and not record.path(entry, "image").exists()
        if record.is_due(entry, "image", recipe) and not is_in_another_format:
            image = shrunk(open_photo(photo.path), self.opts.max_resolution)
            record.discard(entry, "mask")  # Without --masks, nothing would replace it.
            record.write(entry, "image", encoded(image, entry.suffix), recipe)
        edited = [str(record.path(entry, part)) for part in entry.written if record.is_users(entry, part)]
        if edited and entry.source_digest != photo.digest:
            warn(f"{photo.name} has changed; check that your edits still fit it: {listed(edited)}")

    def update_images(self) -> None:
        record = self.record
        self._find_images()
        for entry in progress(record.entries, "Images", unit="photo"):
            photo = self.photos.get(entry.stem)
            if self._is_deleted(entry) and not (photo and self.opts.restore):
                # Trainers complain of a caption or a mask that has no image.
                record.discard(entry, "mask")
                if not self._has_only_copy_of_users_caption(entry):
                    record.discard(entry, "caption")
            elif photo:
                try:
                    self._update_image(entry, photo)
                except TrainingError as error:
                    outcome = "Its earlier image stays" if entry.stem in self.images else "It is left out"
                    warn(f"{error}. {outcome}")
            if photo:
                entry.source = photo.name
                entry.source_digest = photo.digest
        record.entries = [entry for entry in record.entries if entry.written]
        record.save()

        others = self._find_images()
        deleted = [entry.source for entry in record.entries if self._is_deleted(entry) and entry.stem in self.photos]
        _mention(deleted, "photo", "left out, since you deleted the dataset's copy (--restore brings it back)")
        orphans = [self.images[entry.stem].name for entry in self.entries if entry.stem not in self.photos]
        _mention(orphans, "image", f"kept in {self.opts.folder}, though no longer among the photos", warn)
        what = f"in {self.opts.folder} did not come from the photos, and may lack a caption or hold a location"
        _mention(others, "image", what, warn)
        if not self.images:
            raise TrainingError(f"no photo is left for {self.opts.folder}")

    def _is_carried_over(self, entry: Entry) -> bool:
        written = self.record.unedited(entry, "caption")
        return written is not None and written.recipe.startswith(CARRIED_OVER)

    def _has_only_copy_of_users_caption(self, entry: Entry) -> bool:
        photo = self.photos.get(entry.stem)
        return self._is_carried_over(entry) and not (photo and photo.caption)

    def _carry_over(self, entry: Entry, caption: bytes) -> None:
        record = self.record
        recipe = f"{CARRIED_OVER} {hash_values(caption)}"
        if record.is_due(entry, "caption", recipe):
            record.write(entry, "caption", caption, recipe)
            return
        path = record.path(entry, "caption")
        written = entry.written.get("caption")
        was_carried_over = written is not None and written.recipe == recipe
        if not was_carried_over and path.read_bytes() != caption:
            warn(
                f"you have written both {path} and a caption beside {entry.source}; delete the first to use the second"
            )

    def _due(self, entries: Sequence[Entry], part: Part, *settings: object) -> list[tuple[Entry, str]]:
        """List the entries whose caption or mask must be made, each with its recipe."""
        recipes = [(entry, hash_values(hash_file(self.images[entry.stem]), *settings)) for entry in entries]
        return [(entry, recipe) for entry, recipe in recipes if self.record.is_due(entry, part, recipe)]

    def update_captions(self, load: Callable[[Options], Captioner]) -> None:
        opts = self.opts
        for entry in self.entries:
            photo = self.photos.get(entry.stem)
            if photo and photo.caption:
                self._carry_over(entry, photo.caption)
        uncaptioned = [entry for entry in self.entries if not self._is_carried_over(entry)]
        due = self._due(uncaptioned, "caption", opts.trigger, opts.is_subject, opts.tags, opts.captioner_name)
        if not due:
            return
        captioner = load(opts)
        for entry, recipe in progress(due, "Captions", unit="image"):
            caption = captioner(open_photo(self.images[entry.stem]))
            note = (
                "with nothing but the trigger, since the model gave no description" if caption == opts.trigger else ""
            )
            self.record.write(entry, "caption", f"{caption}\n".encode(), recipe, note)

    def update_masks(self, load: Callable[[Options, list[Path]], Masker]) -> None:
        opts = self.opts
        due = self._due(self.entries, "mask", opts.match_model, opts.mask_model)
        if not due:
            return
        masker = load(opts, list(self.images.values()))
        for entry, recipe in progress(due, "Masks", unit="image"):
            mask = masker(self.images[entry.stem])
            white_share = sum(mask.histogram()[128:]) / (mask.width * mask.height)
            note = ""
            if white_share < EMPTY_SHARE:  # From a black mask nothing would be learnt, and a missing one is an error.
                mask = Image.new("L", mask.size, "white")
                note = "found no subject, so the whole image counts"
            elif white_share > FULL_SHARE:
                note = "took nearly the whole image for the subject"
            self.record.write(entry, "mask", encoded(mask, ".png"), recipe, note)

    def users_files(self, part: Part) -> list[str]:
        """Name the captions or masks that the user has written or edited."""
        record = self.record
        return [
            record.path(entry, part).name
            for entry in self.entries
            if record.is_users(entry, part) or (part == "caption" and self._is_carried_over(entry))
        ]

    def flaws(self, part: Part) -> dict[str, list[str]]:
        """Name the command's own captions or masks that have a flaw, by flaw."""
        names = defaultdict(list)
        for entry in self.entries:
            written = self.record.unedited(entry, part)
            if written and written.note:
                names[written.note].append(self.record.path(entry, part).name)
        return names
