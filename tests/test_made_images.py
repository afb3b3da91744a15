"""Images that are made from others, as --control_from does, and the rest of what new methods need of the API."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from train_utils import TrainingError
from train_utils.batches import CONTROL_MAKERS, PairedImage, ValidationInput
from train_utils.commands.sample.main import main as sample
from train_utils.options import TrainOptions, parse_options
from train_utils.pocket.demos import demo, scenes, write_image

from .support import (
    ROOT,
    assert_same_bits,
    encoded,
    image_by_the_card,
    load_data,
    make_dataset,
    pixels,
    train,
    validation_image,
)

PHOTOS = ROOT / "tests" / "data" / "photos" / "rc_car"


def as_array(tensor):
    return (255 * tensor).round().byte().permute(1, 2, 0).contiguous().numpy()


@pytest.mark.quick
def test_the_three_controls_on_a_red_and_white_image():
    image = Image.new("RGB", (256, 256), "white")
    image.paste("red", (0, 0, 128, 256))
    edges, blurred, grey = (np.array(CONTROL_MAKERS[name](image), int)[100] for name in ("canny", "blur", "gray"))
    assert np.flatnonzero(edges[:, 0]).tolist() == [127] and edges[127].tolist() == [255] * 3
    assert grey[[0, -1]].tolist() == [[76] * 3, [255] * 3]
    assert np.abs(blurred[[100, 123, 132, 156], 1] - [0, 33, 222, 255]).max() <= 4  # A deviation of 4 px.


def test_a_control_is_made_from_the_very_crop_that_is_trained_on():
    flags = "--instance_prompt car --resolution 128 --random_crop --random_flip --train_batch_size 4 --no_buckets"
    control = PairedImage("control", make=CONTROL_MAKERS["canny"])
    (batch,) = encoded(PHOTOS, flags, paired=[control], pixels=True, transform=ImageOps.flip).batches(1)
    for photo, made in zip(batch.pixels["image"], batch.pixels["control"], strict=True):
        assert made.any() and np.array_equal(as_array(made)[..., 0], cv2.Canny(as_array(photo), 100, 200))


@pytest.mark.parametrize(("name", "kind"), [("controlnet", "canny"), ("t2i_adapter", "blur"), ("controlnet", "gray")])
def test_control_from_equals_control_files_in_training_validation_the_card_and_sampling(name, kind):
    folder = make_dataset(Path("set/images").resolve(), [(64, 64)] * 3)
    for path in folder.glob("*.png"):
        CONTROL_MAKERS[kind](Image.open(path)).save(folder.with_name("paired") / path.name)
    Image.open(folder / "p0.png").save("photo.png")
    shown = "--learning_rate 1e-2 --validation_prompt 'a red circle' --num_validation_images 1"
    shown += " --validation_inference_steps 2 --validation_image"
    from_files = train(name, folder, "files", f"{shown} set/paired/p0.png")
    made = train(name, folder, "made", f"{shown} photo.png --control_from {kind}")
    assert_same_bits(made, from_files)
    assert np.array_equal(*(pixels(out / "validation" / "before_after.png") for out in (made, from_files)))
    assert np.abs(validation_image(made, 3) - image_by_the_card(made)).max() <= 2
    sample([str(made), "--image", "photo.png", "--device", "cpu"])
    assert np.abs(pixels("samples/made-p0-0.png") - validation_image(made, 3)).max() <= 1  # Its blocks are unfused.


def test_the_dry_run_shows_the_control_beside_the_photo():
    folder = make_dataset(Path("set/images").resolve(), [(64, 64)])
    with pytest.raises(SystemExit):
        train("controlnet", folder, "out", "--control_from gray --dry_run")
    photo, control = np.split(pixels("out/dry_run.png")[120:232, 8:232], 2, axis=1)
    assert np.ptp(photo, axis=-1).max() > 100 and np.ptp(control[:, 8:], axis=-1).max() == 0 and control.std() > 5


@pytest.mark.parametrize("has_table", [False, True])
def test_a_folder_of_photos_alone_is_pointed_to_control_from(has_table):
    folder = make_dataset(Path("set/images").resolve())
    if has_table:
        (folder / "metadata.csv").write_text("file_name,text\np0.png,a toy\n")
    with pytest.raises(TrainingError, match="--control_from canny"):
        train("t2i_adapter", folder, "out", "--conditioning_data_dir ''")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make": ImageOps.flip, "made_from": ("later",)}, "only from images before it: image"),
        ({"make": lambda image: image.resize((8, 8))}, "the function for 'own' must return a PIL image of the size"),
        ({"make": ImageOps.flip, "folder": "a"}, "made by a function, so it has no folder"),
    ],
)
def test_a_wrong_maker_stops_the_run(arguments, message, data):
    with pytest.raises(TrainingError, match=message):
        encoded(data, paired=[PairedImage("own", **arguments)])


def test_a_batch_takes_announced_prompts_only(data):
    found = load_data(data, other_prompts=["a blue square"])
    found.encode()
    (batch,), (expected,) = found.batches(1), encoded(PHOTOS, "--instance_prompt 'a blue square'").batches(1)
    other = batch.prompted("a blue square")
    assert all(map(torch.equal, other.text, expected.text)) and other.latents is batch.latents
    with pytest.raises(TrainingError, match="'a toy', which is not among the data's `other_prompts`"):
        batch.prompted("a toy")


@pytest.mark.quick
def test_a_lesson_of_ones_own_follows_its_edits():
    for scene in scenes(2, seed=0):

        def lesson(folder, scene=scene):
            return {"train_data_dir": str(Path(write_image(folder / "a.png", scene.paint(), scene.caption)).parent)}

        folder = Path(parse_options(TrainOptions, [], defaults=demo("own", lesson)).train_data_dir)
        assert (
            np.array_equal(pixels(folder / "a.png"), scene.paint()) and (folder / "a.txt").read_text() == scene.caption
        )


@pytest.mark.quick
def test_a_scripts_own_validation_mask_is_read_as_a_file_would_be(data):
    hole = PairedImage("hole", folder=str(data.with_name("paired")), is_mask=True)

    def seen(mask, extra=""):
        inputs = [ValidationInput("a", {"hole": mask})]
        (prompt,) = load_data(data, extra, paired=[hole], validation_inputs=inputs).prompts
        return prompt.images["hole"].getpixel((0, 0))

    assert seen(Image.new("LA", (64, 64), (255, 153))) == (153, 153, 153)
    assert seen(Image.new("RGB", (64, 64), "red"), "--tolerate bad_masks") == (76, 76, 76)
    with pytest.raises(TrainingError, match="there is colour in: the validation image 'hole'"):
        seen(Image.new("RGB", (64, 64), "yellow"))
    with pytest.raises(TrainingError, match="the validation image 'hole' is black"):
        seen(Image.new("LA", (64, 64), (255, 0)))


@pytest.mark.quick
def test_a_validation_mask_that_would_miss_is_named(data, capsys):
    hole = PairedImage("hole", folder=str(data.with_name("paired")), is_mask=True)
    photo, at_the_edge = Image.new("RGB", (128, 64)), Image.new("L", (128, 64))
    at_the_edge.paste(255, (0, 0, 16, 64))

    def white_pixels(mask, size):
        given = ValidationInput("a", {"image": photo, "hole": mask}, size=size)
        (prompt,) = load_data(data, paired=[hole], validation_inputs=[given]).prompts
        return prompt.images["hole"].convert("L").histogram()[255]

    assert white_pixels(at_the_edge, (128, 64)) == 16 * 64 and "fills in nothing" not in capsys.readouterr().err
    with pytest.raises(
        TrainingError, match="left in the centre crop to 64x64; ask for a size with the shape of 128x64"
    ):
        white_pixels(at_the_edge, (64, 64))
    with pytest.raises(TrainingError, match="64x64 cannot line up with 128x64"):
        white_pixels(Image.new("L", (64, 64), 255), (128, 64))
    with pytest.raises(TrainingError, match="fills in nothing"):
        white_pixels(Image.new("L", (128, 64), 127), (128, 64))
