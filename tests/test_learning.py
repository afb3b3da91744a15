"""Each demo really teaches the pocket model. `benchmarks.learning` takes the same measures over more seeds."""

from pathlib import Path

import pytest
from accelerate.state import AcceleratorState
from PIL import Image

from benchmarks import learning
from benchmarks.shape_scores import share_in_colour, share_on_ground

from .support import ACCELERATE, ROOT, spare_the_collector, succeed

SHORTER = {"controlnet": 200, "t2i_adapter": 200, "instruct_pix2pix": 300}  # Two thirds of the demo's steps will do.


def figures_of(lesson):
    spare_the_collector()
    AcceleratorState._reset_state(reset_partial_state=True)
    flags = f"--max_train_steps {SHORTER[lesson]}" if lesson in SHORTER else ""
    print(figures := learning.LESSONS[lesson](learning.Demos(Path.cwd(), flags)))
    return figures


def test_the_pocket_model_follows_prompts():
    images = learning.generate(learning.pipeline(), [scene.caption for scene in learning.UNSEEN])
    assert share_in_colour(images, learning.UNSEEN) == 1
    assert share_on_ground(images, [scene.background for scene in learning.UNSEEN]) == 1


@pytest.mark.slow
def test_the_demo_teaches_a_new_subject_when_it_is_launched_in_fp16():
    result = succeed(*ACCELERATE, "--num_processes", 1, ROOT / "train_sdxl_lora.py", "--mixed_precision", "fp16")
    assert "compute fp16" in result.stdout
    assert result.stdout.splitlines()[-1].endswith(str(Path("demo-output/lora/report.html").resolve()))
    assert Image.open("demo-output/lora/validation/before_after.png").size == (796, 268)
    before = learning.subject_share(learning.pipeline())
    after = learning.subject_share(learning.with_lora("demo-output/lora"))
    print({"subject before": before, "subject": after})
    assert before <= 0.25 and after >= 0.75


@pytest.mark.slow
def test_dreambooth_learns_the_subject_and_either_remedy_keeps_its_class():
    figures = figures_of("dreambooth")
    assert figures["subject, no remedy"] >= 0.75
    for remedy in ("class images", "preserve_class"):
        assert figures[f"subject, {remedy}"] >= 0.75
        assert figures[f"drift, {remedy}"] < 0.8 * figures["drift, no remedy"]


@pytest.mark.slow
def test_a_fine_tune_learns_a_style():
    figures = figures_of("fine_tune")
    assert figures["style before"] <= 0.25 and figures["style"] >= 0.75 and figures["colour"] >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize("lesson", ["controlnet", "t2i_adapter"])
def test_images_follow_unseen_controls(lesson):
    figures = figures_of(lesson)
    assert figures["overlap at 1"] > max(0.6, figures["overlap at 0"] + 0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("lesson", "margin"), [("instruct_pix2pix", 0.3), ("instruct_pix2pix_epsilon", 0.15)])
def test_an_unseen_image_gets_the_edit_and_keeps_the_rest(lesson, margin):
    figures = figures_of(lesson)
    assert figures["colour"] >= 0.75 and figures["ground"] >= 0.9
    assert figures["overlap"] > figures["overlap by chance"] + margin


@pytest.mark.slow
def test_dpo_moves_an_open_attribute_to_the_preferred_value_either_way():
    figures = figures_of("dpo")
    for ground in ("white", "black"):
        assert figures[ground] >= max(0.75, figures[f"{ground} before"] + 0.3)
        assert figures[f"colour, {ground}"] >= 0.75 and figures[f"accuracy, {ground}"] >= 0.75


@pytest.mark.slow
def test_a_slider_moves_its_attribute_in_order_and_keeps_the_rest():
    figures = figures_of("slider")
    assert figures["in order"] >= 0.9 and figures["brightness at 2"] - figures["brightness at -2"] > 50
    assert figures["overlap"] > max(0.75, figures["overlap by chance"] + 0.3) and figures["colour"] >= 0.9


@pytest.mark.slow
def test_inpainting_fills_a_hole_as_prompted_and_continues_the_ground():
    figures = figures_of("inpainting")
    assert figures["colour"] >= max(0.75, figures["colour before"]) and figures["seam"] < 0.6 * figures["seam before"]
