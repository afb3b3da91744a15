"""Tables that leave out their files' folders, and datasets whose images are still in archives."""

import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from train_utils import TrainingError
from train_utils.batches import PairedImage

from .support import load_data, split
from .test_folders import OWN, jsonl, names, write

pytestmark = pytest.mark.quick

CONTROL = {"paired": [PairedImage("control", column="conditioning_image")]}
BARE = "filename,caption\n" + "".join(f"{n}.png,{text}\n" for n, text in enumerate(OWN))


def captions(data):
    return [example.captions[0] for example in data.examples]


def folders_of(data, key):
    return {Path(example.paired[key].label).parent.name for example in data.examples}


@pytest.mark.parametrize("table", ["captions.csv", "metadata.csv"])
@pytest.mark.parametrize("text", [BARE, BARE.replace(".png", ""), BARE.replace(".png", ".PNG")])
@pytest.mark.parametrize("image", ["images/{n}.png", "data/part{n}/{n}.png"])
def test_bare_names_are_found_in_subfolders(table, text, image):
    data = load_data(write({image: None, table: text}))
    assert names(data) == [image.format(n=n) for n in range(4)]
    assert captions(data) == OWN


@pytest.mark.parametrize(("own", "other"), [("images", "source"), ("photos", "masks"), ("images", "images/masks")])
def test_a_namesake_never_stands_in_for_a_missing_image(own, other):
    folder = write({own + "/{n}.png": None, other + "/{n}.png": 255, "captions.csv": BARE})
    (folder / own / "3.png").unlink()
    with pytest.raises(TrainingError, match="line 5: 3.png does not exist"):
        load_data(folder)
    assert names(load_data(folder, "--skip_bad_images")) == [f"{own}/{n}.png" for n in range(3)]


def test_each_column_of_bare_names_finds_its_own_folder():
    rows = [{"image": f"{n}.png", "conditioning_image": f"{n}.png", "text": text} for n, text in enumerate(OWN)]
    data = load_data(write({"photos/{n}.png": None, "canny/{n}.png": 255, "train.jsonl": jsonl(rows)}), **CONTROL)
    assert names(data) == [f"photos/{n}.png" for n in range(4)]
    assert folders_of(data, "control") == {"canny"}


def test_a_name_in_two_folders_needs_its_folder():
    folder = write({"cats/{n}.png": None, "dogs/{n}.png": None, "captions.csv": BARE})
    with pytest.raises(TrainingError, match="0.png could be cats/0.png, dogs/0.png; write its folder in the table"):
        load_data(folder)
    write({"captions.csv": "filename,caption\ndogs/0.png,a dog\n"})
    assert names(load_data(folder)) == ["dogs/0.png"]


def test_a_subfolders_table_does_not_reach_into_another():
    folder = write({"a/images/{n}.png": None, "b/images/{n}.png": None, "a/metadata.csv": BARE})
    assert names(load_data(folder)) == [f"a/images/{n}.png" for n in range(4)]


def clone(*, bare=False, inner="{folder}", kind="zip"):
    """As fusing/fill50k is. `inner` is the folder in each archive that holds its images."""
    columns = {"image": "images", "conditioning_image": "conditioning_images"}
    rows = [{"text": text} for text in OWN]
    for column, folder in columns.items():
        write({inner.format(folder=folder) + "/{n}.png": None if column == "image" else 255}, f"packed-{folder}")
        shutil.make_archive(f"my set/{folder}", kind, f"packed-{folder}")
        for n, row in enumerate(rows):
            row[column] = f"{n}.png" if bare else f"{folder}/{n}.png"
    return write({"train.jsonl": jsonl(rows), "my set.py": "import datasets", "README.md": "Circles"}, "my set")


def follow_the_advice(*arguments, **keywords):
    with pytest.raises(TrainingError, match="Unpack them, then start again") as error:
        load_data(*arguments, **keywords)
    for line in str(error.value).splitlines()[1:]:
        program, flag, module, *words = split(line)
        assert (program, flag) == ("python", "-m")
        with patch.object(sys, "argv", [module, *words]):
            runpy.run_module(module, run_name="__main__")
    return load_data(*arguments, **keywords)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("inner", ["{folder}", ".", "data/{folder}"])
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_clone_trains_once_its_archives_are_unpacked_as_advised(bare, inner, kind):
    data = follow_the_advice(clone(bare=bare, inner=inner, kind=kind), **CONTROL)
    assert captions(data) == OWN
    assert {Path(name).parent.name for name in names(data)} == {"images"}
    assert folders_of(data, "control") == {"conditioning_images"}


def test_the_advice_is_given_for_a_dataset_name_too():
    clone()
    assert captions(follow_the_advice("", "--dataset_name 'my set'", **CONTROL)) == OWN


def test_a_preview_image_is_not_taken_for_the_dataset():
    write({"preview.png": None}, folder := clone())
    assert captions(follow_the_advice(folder, "--instance_prompt toy")) == OWN


def test_only_what_is_still_packed_is_asked_for():
    folder = clone()
    shutil.unpack_archive(folder / "images.zip", folder / "images")  # As Windows does: images/images/0.png.
    assert captions(load_data(folder)) == OWN
    assert folders_of(follow_the_advice(folder, **CONTROL), "control") == {"conditioning_images"}
    assert not (folder / "images" / "0.png").exists()


def test_an_archive_of_captioned_images():
    shutil.make_archive("set/photos", "zip", write({"{n}.png": None, "{n}.txt": "toy {n}"}, "loose"))
    with pytest.raises(TrainingError, match="not a folder; unpack it"):
        load_data("set/photos.zip")
    assert captions(follow_the_advice("set")) == OWN


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("images.zip", "version https://git-lfs.github.com/spec/v1", "first run `git lfs pull` in set"),
        ("images.zip", "PK", "cut short; download it again"),
        ("images.7z", "7z", r"unpack set.images.7z into set.images with 7-Zip"),
    ],
)
def test_an_archive_that_python_cannot_unpack(name, content, advice):
    with pytest.raises(TrainingError, match=advice):
        load_data(write({name: content, "captions.csv": BARE}))


def test_a_hub_dataset_with_a_loading_script_is_to_be_downloaded():
    import datasets

    with pytest.raises(RuntimeError) as refusal:  # The library's own words, without the Hub.
        datasets.load_dataset(str(write({"fill.py": ""}, "fill")))
    with (
        patch("datasets.load_dataset", side_effect=refusal.value),
        pytest.raises(TrainingError, match="hf download someone/fill --repo-type dataset --local-dir fill`, and give"),
    ):
        load_data("", "--dataset_name someone/fill")
