"""Layouts that could mean two things, subsets with equal names, and masks."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageFilter

from train_utils import TrainingError
from train_utils.batches import PairedImage
from train_utils.checks.contact_sheet import sample_thumbnail
from train_utils.dataset.find import repeats_of
from train_utils.options.subsets import Subset

from .support import ROOT, encoded, load_data
from .test_folders import PROMPT, names, write
from .test_subsets import folder, with_subsets

pytestmark = pytest.mark.quick

PHOTO = ROOT / "tests" / "data" / "photos" / "rc_car" / "00.jpg"


def repeats(data):
    counts = repeats_of(data.examples, data.opts)
    return {Path(example.name).parent.name: count for example, count in zip(data.examples, counts, strict=True)}


@pytest.mark.parametrize(
    ("folders", "as_kohya"),
    [
        (["0_front", "1_side", "2_back"], {"1_side": 1, "2_back": 2}),
        (["1_front", "2_side", "3_back"], {"1_front": 1, "2_side": 2, "3_back": 3}),
        (["08_a", "09_b", "10_c"], {"08_a": 1, "09_b": 1, "10_c": 10}),
        (["0_off", "10_dog"], {"10_dog": 10}),
    ],
)
def test_numbers_that_may_be_an_order_need_a_flag(folders, as_kohya):
    images = write({f"{name}/{name}.png": None for name in folders})
    with pytest.raises(TrainingError, match=f"{folders[0]}.* could be an order, or kohya's repeats.*--folder_repeats"):
        load_data(images, PROMPT)
    assert repeats(load_data(images, f"{PROMPT} --folder_repeats off")) == dict.fromkeys(folders, 1)
    assert repeats(load_data(images, f"{PROMPT} --folder_repeats subfolders")) == as_kohya
    table = "train_data_dir = 'set'; folder_repeats = 'subfolders'"
    assert repeats(load_data("", f"{with_subsets(table)} {PROMPT}")) == as_kohya


@pytest.mark.parametrize("numbers", [[10], [1, 2], [5, 5, 5], [2, 4, 10]])
def test_ordinary_kohya_folders_need_no_flag(numbers):
    expected = {f"{number}_sks dog {index}": number for index, number in enumerate(numbers)}
    assert repeats(load_data(write({f"{name}/a.png": None for name in expected}))) == expected


@pytest.mark.parametrize(
    ("extra", "steps", "caption"),
    [
        ("", 10, "sks dog"),
        ("--repeats 4", 4, "sks dog"),
        (PROMPT, 10, "toy"),
        (f"{PROMPT} --folder_repeats subfolders", 1, "toy"),
        ("--train_data_dir '' --subsets '10_sks dog/'", 10, "sks dog"),
        ("--train_data_dir '' --subsets '{train_data_dir=\"10_sks dog\", repeats=1}'", 1, "sks dog"),
    ],
)
def test_the_data_folders_own_name_gives_repeats_and_a_caption(extra, steps, caption):
    data = load_data(write({"a.png": None}, "10_sks dog"), extra)
    assert (data.steps_per_epoch, list(data.captions())) == (steps, [caption])


def test_repeats_of_subfolders_are_not_multiplied_by_the_data_folders():
    assert repeats(load_data(write({"3_dog/a.png": None}, "2_project"))) == {"3_dog": 3}


@pytest.mark.parametrize(
    ("name", "mode"), [("face_mask.jpg", "RGB"), ("face_mask.jpg", "L"), ("masks/face.jpg", "RGB")]
)
def test_a_photo_that_is_named_like_a_mask_needs_a_flag(name, mode):
    images = write({"face.jpg": None, "face_mask.png": 255, name: 0})
    Image.open(PHOTO).convert(mode).save(images / name)
    with pytest.raises(TrainingError, match=f"set, {name} could be a photo .* mask .*--mask_like_files train"):
        load_data(images, PROMPT)
    assert names(load_data(images, f"{PROMPT} --mask_like_files skip")) == ["face.jpg"]
    (images / "face_mask.png").unlink()
    assert sorted(names(load_data(images, f"{PROMPT} --mask_like_files train"))) == ["face.jpg", name]


def test_a_feathered_mask_and_a_depth_map_need_no_flag():
    images = write({"a.png": None})
    mask = Image.new("L", (256, 256))
    mask.paste(255, (64, 64, 192, 192))
    mask.filter(ImageFilter.GaussianBlur(2)).save(images / "a_mask.jpg")
    Image.linear_gradient("L").save(images / "a_depth.png")
    assert names(load_data(images, PROMPT)) == ["a.png"]


@pytest.mark.parametrize(
    ("extra", "paired"),
    [("--mask_data_dir pairs", []), ("", [PairedImage("worse", folder="pairs", folder_flag="--rejected_data_dir")])],
)
def test_a_subset_does_not_get_the_pairs_of_another_folder(extra, paired, capsys):
    folder("a", 1), folder("b", 1), write({"0.png": 255, "other.png": 255}, "pairs")
    with pytest.raises(TrainingError, match=r"pairs.0.png in --\w+ could belong to a.0.png or to b.0.png"):
        load_data("a", f"{extra} --subsets b --skip_bad_images", paired=paired)
    assert len(load_data("a", f"{extra} --subsets a", paired=paired).examples) == 2  # The same image twice.
    for suffix in (".png", ".txt"):
        Path(f"b/0{suffix}").rename(f"b/other{suffix}")
    capsys.readouterr()
    assert len(load_data("a", f"{extra} --subsets b", paired=paired).examples) == 2
    assert "not paired" not in capsys.readouterr().err


def test_subsets_may_name_the_same_masks_themselves():
    folder("day", 1), folder("night", 1), write({"0.png": 255}, "masks")
    flags = with_subsets(*(f"train_data_dir = '{name}'; mask_data_dir = 'masks'" for name in ("day", "night")))
    assert [Path(example.paired["mask"].label) for example in load_data("", flags).examples] == [
        Path("masks/0.png")
    ] * 2


def test_images_that_are_all_paired_with_themselves_are_refused():
    images = folder("a")
    shutil.copytree(images, "copy")
    with pytest.raises(TrainingError, match="2 images are paired with an identical one"):
        load_data(images, paired=[PairedImage("control", folder="copy")])
    blurred = PairedImage("control", folder="copy", transform=lambda image: image.filter(ImageFilter.BLUR))
    assert len(load_data(images, paired=[blurred]).examples) == 2


def test_subsets_with_one_folder_name_are_told_apart_and_keep_their_order_and_held_out_names():
    folder("b/images", 1), folder("a/images", 1), folder("own/images", 1), folder("c/photos", 1)
    data = load_data("own", "--subsets b/images a/images c/photos")
    assert names(data) == ["images/0.png", "b/images/0.png", "a/images/0.png", "photos/0.png"]
    data.encode()
    data.keep_held_out(["images/0.png#2"])
    assert [example.name for example in data.held_out] == ["a/images/0.png"]
    assert data.held_out_record()["images"] == ["images/0.png#2"]


def test_the_work_at_the_start_grows_in_proportion_to_the_subsets(monkeypatch):
    calls = []
    for owner, name in ((os.path, "realpath"), (Subset, "over")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, **more: calls.append(1) or real(*args, **more))

    def work(count):
        folders = [str(folder(f"of{count}/{number}", 1)) for number in range(count)]
        calls.clear()
        load_data("", f"--train_data_dir '' --subsets {' '.join(folders)}")
        return len(calls)

    assert work(40) <= 4 * work(10)


def test_keeping_the_held_out_images_updates_the_epoch():
    data = encoded(folder("a", 10), "--validation_split 0.3")
    assert data.steps_per_epoch == 7
    data.keep_held_out(["4.png#0"])
    assert (len(data.examples), data.steps_per_epoch, data.summary["steps an epoch"]) == (9, 9, 9)
    assert data.summary["buckets"] == "64x64: 9" and "4.png" not in names(data)


def test_the_summary_says_the_length_in_a_sentence(capsys):
    encoded(folder("a"))
    assert "2 images (64x64: 2). The run has 3 steps, and each step trains on 1 image.\n" in capsys.readouterr().out


def left_half():
    """White on transparency."""
    mask = Image.new("RGBA", (64, 64))
    mask.paste("white", (0, 0, 32, 64))
    return mask


def save(image, path):
    Path(path).parent.mkdir(exist_ok=True)
    image.save(path)


@pytest.mark.parametrize(
    ("colour", "extra", "paired", "message"),
    [
        ("red", "--mask_data_dir masks", [], "there is colour in: the mask of 1.png"),
        ("black", "--mask_data_dir masks", [], "nothing would be learnt from 1 image.*: 1.png"),
        ("#7f7f7f", "", [PairedImage("hole", folder="masks", is_mask=True)], "fills in nothing.*: the mask of 1.png"),
    ],
)
def test_one_bad_mask_stops_the_run(colour, extra, paired, message):
    save(left_half(), "masks/0.png"), save(Image.new("RGB", (64, 64), colour), "masks/1.png")
    with pytest.raises(TrainingError, match=message):
        load_data(folder("a"), extra, paired=paired)
    assert len(load_data("a", f"{extra} --tolerate bad_masks", paired=paired).examples) == 2


def test_a_mask_outside_the_crop_stops_the_run():
    mask = Image.new("L", (128, 64))
    mask.paste(255, (0, 0, 16, 64))
    save(mask, "masks/0.png")
    assert len(load_data(folder("a", 1, (128, 64)), "--mask_data_dir masks --no_buckets --random_crop").examples) == 1
    with pytest.raises(TrainingError, match="black within the crop: 0.png"):
        load_data("a", "--mask_data_dir masks --no_buckets --center_crop")


@pytest.mark.parametrize(
    ("path", "extra"),
    [("masks/0.png", "--mask_data_dir masks"), ("a/0-masklabel.png", "--masked_loss"), ("a/0.png", "--masked_loss")],
)
def test_the_dry_run_draws_every_kind_of_mask_as_it_is_trained(path, extra):
    folder("a", 1)
    save(left_half(), path)
    data = load_data("a", extra)
    strip = sample_thumbnail(data.loader, data.samples(1)[0], 128)
    assert strip.size == (128, 64)
    assert [strip.getpixel((x, 32)) for x in (80, 112)] == [(255, 255, 255), (0, 0, 0)]


def test_a_mask_has_the_same_latents_cached_and_live():
    def latents(extra="", *, is_mask=True):
        hole = PairedImage("hole", folder="masks", forms=("vae_mode",), is_mask=is_mask)
        return next(encoded("a", extra, paired=[hole]).batches(1)).vae_modes["hole"]

    folder("a", 1)
    save(left_half().resize((96, 96)), "masks/0.png")
    as_an_image = latents(is_mask=False)  # Its entry in the cache must not serve for the mask.
    assert torch.equal(latents(), latents("--random_crop"))
    assert not torch.equal(latents(), as_an_image)
    assert torch.equal(latents("--tolerate raw_mask_latents"), as_an_image)
