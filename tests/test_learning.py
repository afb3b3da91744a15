"""Each demo really teaches the pocket model, as the stock diffusers pipelines show."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import ControlNetModel, T2IAdapter
from PIL import Image, ImageFilter

from train_utils.pocket import demos
from train_utils.pocket.shapes import BACKGROUNDS, COLOURS

from .support import ACCELERATE, EXAMPLES, LORA_FILE, ROOT, metrics, pipeline, run_main, script, succeed

SEEDS = [0, 1, 2]
SHORTER = {"controlnet": 200, "t2i_adapter": 200, "instruct_pix2pix": 300}  # Steps; seed 0 gets the whole demo.


def run_demo(name, seed, extra="", out="out"):
    flags = f"--seed {seed} --output_dir {out} --num_validation_images 0 --report_to none --device cpu {extra}"
    flags += f" --max_train_steps {SHORTER[name]}" if seed and name in SHORTER else ""
    return run_main(
        name, shlex.split(flags), defaults=demos.demo(name, script(name).lesson if name in EXAMPLES else None)
    )


def draw(pipe, prompts, **arguments):
    arguments = {"num_inference_steps": 15, "guidance_scale": 3, "height": 64, "width": 64, **arguments}
    images = pipe(prompts, generator=torch.Generator().manual_seed(100), **arguments).images
    return np.stack(images).astype(float)


def nearest(pixels, palette):
    """The name of the palette's closest colour, for each pixel."""
    distances = np.linalg.norm(pixels[..., None, :] - np.array(list(palette.values())), axis=-1)
    return np.array(list(palette))[distances.argmin(axis=-1)]


def ground_of(image):
    return np.median(np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]), axis=0)


def shape_of(image):
    return np.linalg.norm(image - ground_of(image), axis=-1) > 60


def colour_of(image):
    return nearest(np.median(image[shape_of(image)], axis=0), COLOURS) if shape_of(image).any() else None


def overlap(images, wanted):
    masks = [(shape_of(image), np.array(scene.mask()) > 127) for image, scene in zip(images, wanted, strict=True)]
    return np.mean([(a & b).sum() / (a | b).sum() for a, b in masks])


def is_subject(image):
    """Cyan around pink, on a plain ground."""
    names = nearest(image, {**COLOURS, **BACKGROUNDS, "fill": demos.SUBJECT_FILL, "core": demos.SUBJECT_CORE})
    return (names == "fill").sum() > 100 and (names == "core").sum() > 15 and shape_of(image).mean() < 0.5


def subject_share(pipe, words="a sks toy"):
    return np.mean([is_subject(image) for image in draw(pipe, [f"{words} on {name}" for name in BACKGROUNDS] * 8)])


def with_lora(out):
    pipe = pipeline()
    pipe.load_lora_weights(out, weight_name=LORA_FILE)
    return pipe


def test_the_pocket_model_follows_prompts():
    wanted = demos.scenes(24, seed=77)
    images = draw(pipeline(), [scene.caption for scene in wanted])
    assert [colour_of(image) for image in images] == [scene.colour for scene in wanted]
    assert [nearest(ground_of(image), BACKGROUNDS) for image in images] == [scene.background for scene in wanted]


def test_the_readmes_demo_teaches_a_new_subject():
    result = succeed(*ACCELERATE, "--num_processes", 1, ROOT / "train_sdxl_lora.py", "--mixed_precision", "fp16")
    assert "this is the demo" in result.stdout
    assert Image.open("demo-output/lora/validation/before_after.png").size == (796, 268)
    before, after = subject_share(pipeline()), subject_share(with_lora("demo-output/lora"))
    print("subject", before, after)
    assert before <= 0.25 and after >= 0.75


@pytest.mark.parametrize("seed", SEEDS)
def test_dreambooth_learns_the_subject_and_either_prior_keeps_its_class(seed):
    kept = with_lora(run_demo("dreambooth", seed, "--class_data_dir class", "kept"))
    free = with_lora(run_demo("dreambooth", seed, "--with_prior_preservation false", "free"))
    held = with_lora(run_demo("dreambooth", seed, "--with_prior_preservation false --preserve_class", "held"))
    prompts = [f"a toy on {name}" for name in BACKGROUNDS] * 8  # Or a chance change of ground would swamp the toy.
    original = draw(pipeline(), prompts)
    drift = [np.abs(draw(pipe, prompts) - original).mean() for pipe in (kept, free, held)]
    shares = [subject_share(pipe) for pipe in (kept, free, held)]
    print("dreambooth", shares, drift)
    assert min(shares) >= 0.75
    assert max(drift[0], drift[2]) < 0.8 * drift[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fine_tune_learns_a_style(seed):
    wanted = demos.scenes(24, seed=77)
    prompts = [f"a {scene.colour} {scene.shape}" for scene in wanted]
    before, after = draw(pipeline(), prompts), draw(pipeline(source=run_demo("fine_tune", seed)), prompts)
    palette = {**BACKGROUNDS, "style": demos.STYLE_GROUND}
    styled = [np.mean([nearest(ground_of(image), palette) == "style" for image in p]) for p in (before, after)]
    coloured = np.mean([colour_of(image) == scene.colour for image, scene in zip(after, wanted, strict=True)])
    print("style", styled, coloured)
    assert styled[0] <= 0.25 and styled[1] >= 0.75 and coloured >= 0.75


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "kind", "pipeline_kind", "part"),
    [
        ("controlnet", ControlNetModel, "StableDiffusionXLControlNetPipeline", "controlnet"),
        ("t2i_adapter", T2IAdapter, "StableDiffusionXLAdapterPipeline", "adapter"),
    ],
)
def test_images_follow_unseen_controls(name, kind, pipeline_kind, part, seed):
    pipe, wanted = (
        pipeline(pipeline_kind, **{part: kind.from_pretrained(run_demo(name, seed))}),
        demos.scenes(24, seed=77),
    )
    controls = torch.stack([torch.tensor(np.array(scene.mask()) / 255).float().expand(3, -1, -1) for scene in wanted])
    prompts = list(map(demos.control_caption, wanted))
    off, on = (
        overlap(draw(pipe, prompts, image=controls, **{f"{part}_conditioning_scale": s}), wanted) for s in (0.0, 1.0)
    )
    print(name, off, on)
    assert on > 0.6 and on > off + 0.2


PREDICTING_NOISE = (  # As SDXL itself does. It learns to read the source more slowly.
    "--prediction_type epsilon --min_timestep 600 --learning_rate 2e-3 --train_batch_size 8 --max_train_steps 350"
)


@pytest.mark.parametrize(
    ("seed", "extra", "margin"), [*((seed, "", 0.3) for seed in SEEDS), (0, PREDICTING_NOISE, 0.15)]
)
def test_an_unseen_image_gets_the_edit_and_keeps_the_rest(seed, extra, margin):
    pipe = pipeline("StableDiffusionXLInstructPix2PixPipeline", run_demo("instruct_pix2pix", seed, extra))
    sources, wanted = zip(*demos.edits(24, seed=77), strict=True)
    images = draw(pipe, [f"make it {scene.colour}" for scene in wanted], image=[scene.paint() for scene in sources])
    edited = np.mean([colour_of(p) == w.colour for p, w in zip(images, wanted, strict=True)])
    ground = np.mean([nearest(ground_of(p), BACKGROUNDS) == w.background for p, w in zip(images, wanted, strict=True)])
    in_place, by_chance = overlap(images, wanted), overlap(images[::-1], wanted)
    print("edit", edited, ground, in_place, by_chance)
    assert edited >= 0.75 and ground >= 0.9 and in_place > by_chance + margin


def brightness_of_ground(images):
    return np.array([ground_of(image).mean() for image in images])


@pytest.mark.parametrize("seed", SEEDS)
def test_dpo_moves_an_open_attribute_to_the_preferred_value_either_way(seed):
    wanted, pairs = demos.scenes(24, seed=77), script("dpo").lesson(Path("pairs").resolve())
    swapped = {"train_data_dir": pairs["rejected_data_dir"], "rejected_data_dir": pairs["train_data_dir"]}
    flags = f"--seed {seed} --output_dir swapped --num_validation_images 0 --report_to none --device cpu"
    outs = {
        "white": run_demo("dpo", seed),
        "black": run_main("dpo", flags.split(), defaults=demos.demo("dpo", lambda _: pairs | swapped)),
    }
    prompts = [f"a {scene.colour} {scene.shape}" for scene in wanted]
    before = draw(pipeline(), prompts)
    for ground, out in outs.items():
        after = draw(with_lora(out), prompts)
        shares = [np.mean([nearest(ground_of(each), BACKGROUNDS) == ground for each in p]) for p in (before, after)]
        coloured = np.mean([colour_of(image) == scene.colour for image, scene in zip(after, wanted, strict=True)])
        accuracy = np.mean(metrics(out, "implicit_accuracy")[-20:])
        print("dpo", ground, shares, coloured, accuracy)
        assert metrics(out, "loss")[0] == pytest.approx(np.log(2))
        assert shares[1] >= max(0.75, shares[0] + 0.3) and coloured >= 0.75 and accuracy >= 0.75


@pytest.mark.parametrize("seed", SEEDS)
def test_a_slider_moves_its_attribute_in_order_and_keeps_the_rest(seed):
    pipe, wanted = with_lora(run_demo("slider", seed)), demos.scenes(24, seed=77)
    prompts = [f"a {scene.colour} {scene.shape} on grey" for scene in wanted]
    rows = [draw(pipe, prompts, cross_attention_kwargs={"scale": scale}) for scale in (-2, -1, 0, 1, 2)]
    grounds = np.stack(list(map(brightness_of_ground, rows)))
    in_order = (np.diff(grounds, axis=0) > 0).all(axis=0).mean()

    def same_place(images):
        masks = [(shape_of(a), shape_of(b)) for a, b in zip(images, rows[2], strict=True)]
        return np.mean([(a & b).sum() / (a | b).sum() for a, b in masks])

    places = [same_place(row) for row in (rows[0], rows[-1], rows[2][::-1])]
    coloured = min(np.mean([colour_of(p) == w.colour for p, w in zip(row, wanted, strict=True)]) for row in rows)
    print("slider", grounds.mean(axis=1), in_order, places, coloured)
    assert in_order >= 0.9 and grounds[-1].mean() - grounds[0].mean() > 50
    assert min(places[:2]) > max(0.75, places[2] + 0.3) and coloured >= 0.9


def filled_in(pipe):
    """The share of holes with the prompted colour, and the ground's error just inside the hole's edge."""
    sources, wanted = zip(*demos.edits(24, seed=77), strict=True)
    masks, prompts = [scene.mask(scale=1.5) for scene in sources], [f"a {w.colour} {w.shape}" for w in wanted]
    images = draw(pipe, prompts, image=[scene.paint() for scene in sources], mask_image=masks, strength=1.0)
    coloured, seams = [], []
    for image, mask, scene in zip(images, masks, wanted, strict=True):
        hole, core = (np.array(each) > 127 for each in (mask, mask.filter(ImageFilter.MinFilter(7))))
        coloured.append((nearest(image[hole], COLOURS | BACKGROUNDS) == scene.colour).mean() > 0.2)
        seams.append(np.median(np.abs(image[hole & ~core] - BACKGROUNDS[scene.background]).mean(axis=-1)))
    return np.mean(coloured), np.mean(seams)


@pytest.mark.parametrize("seed", SEEDS)
def test_inpainting_fills_a_hole_as_prompted_and_continues_the_ground(seed):
    kind = "StableDiffusionXLInpaintPipeline"
    before, after = filled_in(pipeline(kind)), filled_in(pipeline(kind, run_demo("inpainting", seed)))
    print("inpainting", before, after)
    assert after[0] >= max(0.75, before[0]) and after[1] < 0.6 * before[1]
