"""Several folders in one run, and what happens to their images and captions."""

import shutil
import tomllib
from collections import Counter
from pathlib import Path
from random import Random

import pytest
import torch
from PIL import Image

from train_utils import TrainingError
from train_utils.batches.order import Order
from train_utils.dataset.find import regularization_repeats
from train_utils.loading.captions import caption_for_sample
from train_utils.options.data import CaptionOptions

from .support import assert_same_bits, encoded, load_data, metrics, run_main, train


def folder(name, count=2, size=(64, 64), caption="a, b, c", suffix=".txt"):
    Path(name).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        noise = Random(f"{name}{index}").randbytes(3 * size[0] * size[1])
        Image.frombytes("RGB", size, noise).save(f"{name}/{index}.png")
        if caption:
            Path(f"{name}/{index}{suffix}").write_text(caption)
    return Path(name)


def with_subsets(*tables, top=""):
    Path("a.toml").write_text(
        f"resolution = 64\n{top}" + "".join(f"\n[[subsets]]\n{table.replace('; ', chr(10))}" for table in tables)
    )
    return "--train_data_dir '' --config a.toml"


def epochs(data, count=1):
    return [sample for step in range(1, count * data.steps_per_epoch + 1) for sample in data.samples(step)]


def test_each_folder_has_its_own_repeats_captions_flips_and_resolution():
    folder("a"), folder("b", 3, (96, 96), caption="")
    flags = with_subsets(
        "train_data_dir = 'a'; repeats = 5; random_flip = true; caption_prefix = 'x,'",
        "train_data_dir = 'b'; resolution = 96; resolution_height = 32; no_buckets = true; instance_prompt = 'y'",
        top="repeats = 2\ncaption_suffix = 'z'",
    )
    data = load_data("", flags)
    assert Counter(sample.example.name[0] for sample in epochs(data)) == {"a": 10, "b": 6}
    seen = {
        (s.example.name[0], s.bucket, data.loader.crop_for(s).flipped, data.loader.caption_for(s))
        for s in epochs(data, 3)
    }
    assert seen == {("a", (64, 64), flip, "x, a, b, c z") for flip in (False, True)} | {("b", (96, 32), False, "y z")}


def test_folders_as_flags_add_to_the_runs_own_and_are_not_read_twice():
    folder("a"), folder("a/inner"), folder("a/old"), folder("b")
    data = load_data("b", "--subsets a/inner '{train_data_dir=\"a\", recursive=false}'")
    names = ["0.png", "1.png", "a/0.png", "a/1.png", "inner/0.png", "inner/1.png"]
    assert sorted(example.name for example in data.examples) == names
    assert len(load_data("a", "--subsets a/inner").examples) == 6


@pytest.mark.parametrize(
    ("repeats", "wanted", "expected"),
    [([1] * 3, 8, [3, 3, 2]), ([1] * 9, 4, [1] * 4), ([3, 3, 3], 4, [3, 3]), ([2, 1], 6, [4, 2]), ([], 5, [])],
)
def test_regularization_images_are_repeated_or_left_out(repeats, wanted, expected):
    assert regularization_repeats(repeats, wanted) == expected


def test_regularization_doubles_an_epoch_and_has_its_weight_and_no_trigger_word():
    folder("img/3_sks dog", caption=""), folder("reg/1_dog", 4, caption="")
    flags = with_subsets("train_data_dir = 'img'", "train_data_dir = 'reg'; regularization = true; loss_weight = 0.5")
    data = encoded("", f"{flags} --trigger_word ohwx")
    assert Counter(map(data.loader.caption_for, epochs(data))) == {"ohwx, sks dog": 6, "dog": 6}
    assert set(data.captions()) == {"ohwx, sks dog"}
    batches = [batch for step in range(1, 13) for batch in data.batches(step)]
    assert {(batch.is_class.item(), batch.mask.mean().item()) for batch in batches} == {(False, 1), (True, 0.5)}


def test_a_subsets_weight_scales_the_loss(data):
    table = f"train_data_dir = '{data}'"
    plain, weighted = (
        metrics(train("lora", data, name, with_subsets(own) + " --max_train_steps 1"), "loss")[0]
        for name, own in {"plain": table, "weighted": f"{table}; loss_weight = 0.25"}.items()
    )
    assert weighted == pytest.approx(plain / 4)


def test_an_image_in_two_subsets_is_held_out_of_both():
    folder("a", 5)
    data = load_data(
        "", with_subsets("train_data_dir = 'a'", "train_data_dir = 'a'; resolution = 32") + " --validation_split 0.1"
    )
    assert len(data.held_out) == 2 and not {e.name for e in data.held_out} & {e.name for e in data.examples}


def test_a_batch_mixes_cached_and_live_crops_and_resumes_from_the_runs_own_config():
    folder("a", size=(80, 64)), folder("b", size=(80, 64)), folder("reg", 1), folder("masks", size=(80, 64), caption="")
    for path in Path("masks").iterdir():
        Image.open(path).convert("L").save(path)
    flags = with_subsets(
        "train_data_dir = 'a'; random_crop = true; caption_tag_dropout_rate = 0.5",
        "train_data_dir = 'b'; mask_data_dir = 'masks'",
        "train_data_dir = 'reg'; regularization = true",
        top="center_crop = true",
    )
    whole = train("lora", "", "whole", f"{flags} --train_batch_size 4 --checkpointing_steps 2")
    assert (
        tomllib.loads((whole / "config.toml").read_text())["subsets"]
        == tomllib.loads(Path("a.toml").read_text())["subsets"]
    )
    again = "--config whole/config.toml --output_dir again --resume_from_checkpoint whole/checkpoint-2"
    assert_same_bits(whole, run_main("lora", again.split()))


def test_each_subset_has_its_own_control_images():
    folder("a"), folder("b"), folder("a-edges", caption=""), folder("b-edges", caption="")
    flags = with_subsets(*(f"train_data_dir = '{name}'; conditioning_data_dir = '{name}-edges'" for name in "ab"))
    assert None not in metrics(train("t2i_adapter", "", "out", f"{flags} --conditioning_data_dir ''"), "loss")
    with pytest.raises(TrainingError, match="a subset has conditioning_data_dir, which this script does not take"):
        load_data("", flags)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("repeats = 2", "it has no train_data_dir"),
        ("train_data_dir = 'a'; num_repeats = 2; resolution = 0", "here it is repeats; resolution must be at least 16"),
        ("train_data_dir = 'a'; rank = 2", "a subset has no rank"),
        ("train_data_dir = 'a'; regularization = true", "nothing to learn"),
        ("train_data_dir = 'empty'", "empty holds no images"),
        ("train_data_dir = 'absent'; recursive = false", "absent: no such folder"),
        ("train_data_dir = 'a'; max_bucket_reso = 32", "must lie between"),
    ],
)
def test_a_mistake_in_a_subset_is_named(table, message):
    folder("a"), folder("empty", 0)
    with pytest.raises(TrainingError, match=message):
        load_data("", with_subsets(table))


def test_without_upscaling_a_small_image_is_only_cut():
    data = load_data(folder("a", 1, (50, 70)), "--bucket_no_upscale --bucket_step 16 --center_crop")
    (example,), loader = data.examples, data.loader
    crop = loader.fixed_crop(example, data.bucket_of(example))
    expected = Image.open("a/0.png").crop((1, 3, 49, 67))
    assert loader.cropped(example, loader.specs[0], crop).tobytes() == expected.tobytes()


def test_only_the_chosen_caption_extension_is_read():
    folder("a", caption="prose"), folder("a", caption="tags", suffix=".wd14")
    assert set(load_data("a", "--caption_extension WD14").captions()) == {"tags"}


@pytest.mark.parametrize(("per_step", "steps"), [(4, 5), (8, 3)])
def test_padded_buckets_give_kohyas_steps_in_an_epoch(per_step, steps):
    """kohya has a batch for each bucket's remainder, and rounds up again for accumulation."""
    buckets = "aaaaaaaaabcc"
    order = Order(buckets, [1] * 12, per_step, 0, pad_to=4)
    stream = [index for step in range(1, steps + 1) for index in order[step]]
    assert order.steps_per_epoch == steps and set(stream) == set(range(12)) and len(stream) == steps * per_step
    assert all(len({buckets[index] for index in stream[at : at + 4]}) == 1 for at in range(0, len(stream), 4))


def forms(caption, **options):
    return Counter(caption_for_sample((caption,), None, CaptionOptions(**options), Random(seed)) for seed in range(800))


def test_tag_dropout_spares_the_kept_tags_and_keeps_the_order():
    seen = forms("a, b, c", caption_tag_dropout_rate=0.25, keep_tokens=1)
    expected = {"a, b, c": 450, "a, b": 150, "a, c": 150, "a": 50}
    assert dict(seen) == pytest.approx(expected, abs=30)


def test_separators_prefix_suffix_and_wildcards():
    options = {"shuffle_caption": True, "keep_tokens_separator": "##", "secondary_separator": ";;;"}
    assert forms("a ## b;;;c, d ## e", **options, caption_prefix="p,", caption_suffix="s").keys() == {
        "p, a, b,c, d, e s",
        "p, a, d, b,c, e s",
    }
    assert forms("{red|} {{x}}", caption_wildcards=True).keys() == {"red {x}", " {x}"}
    assert forms("a", proportion_empty_prompts=1, caption_prefix="p").keys() == {""}


@pytest.mark.parametrize("trains_text", [False, True])
def test_merged_chunks_lack_only_the_inner_marks(trains_text, data):
    shutil.copytree(data, "long")
    for path in Path("long").glob("*.txt"):
        path.write_text("a red circle, " * 40)

    def states(flags):
        found = encoded("long", f"--max_token_length 225 {flags}", trains_text=trains_text)
        return next(found.batches(1)).encoded_text(found.base.load_text_encoders()).states

    inner = {76, 77, 153, 154}
    assert torch.equal(states("--merge_token_chunks"), states("")[:, [i for i in range(231) if i not in inner]])
