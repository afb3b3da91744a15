"""Layouts, metadata, captions and the cache."""

import csv
import json
import os
import re
import shutil
import sys
import unicodedata
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from train_utils import TrainingError
from train_utils.batches import PairedImage
from train_utils.loading.encodings import Encodings
from train_utils.models import BaseModel
from train_utils.models.locate import POCKET_MODEL
from train_utils.pocket.demos import scenes

from .support import (
    AS_A_REAL_MODEL,
    SCRIPTS,
    assert_same_bits,
    encoded,
    load_data,
    make_dataset,
    metrics,
    pipeline,
    prior,
    train,
)

pytestmark = pytest.mark.quick

NAMES = ["café", "b", "c"]
CAPTIONS = ['a "red" circle, on white', "a blue; square é", "123"]
IMAGES = [
    scene.paint().resize(size) for scene, size in zip(scenes(3, seed=0), [(90, 70), (64, 64), (40, 130)], strict=True)
]
ROWS = [{"file_name": f"{name}.png", "text": text} for name, text in zip(NAMES, CAPTIONS, strict=True)]


def images_in(folder, suffix=".png", form="NFC", **options):
    folder.mkdir(parents=True, exist_ok=True)
    for name, image in zip(NAMES, IMAGES, strict=True):
        image.save(folder / unicodedata.normalize(form, name + suffix), **options)
    return folder


def sidecars(folder, suffix=".txt", dress=str):
    for name, text in zip(NAMES, CAPTIONS, strict=True):
        (folder / (name + suffix)).write_bytes(dress(text).encode())


def table(folder, before="", header=("file_name", "text"), rows=ROWS, encoding="utf-8", **dialect):
    with (folder / "metadata.csv").open("w", newline="", encoding=encoding) as file:
        file.write(before)
        csv.writer(file, **dialect).writerows([header, *(row.values() for row in rows)])


def jsonl(folder, rows=ROWS, before="", ending="\n"):
    (folder / "metadata.jsonl").write_bytes((before + "".join(json.dumps(row) + ending for row in rows)).encode())


def litter(folder):
    sidecars(images_in(folder))
    for name in (".DS_Store", "._b.png", "Thumbs.db", "b.npz", ".cache/x.png", "__MACOSX/b.png", "notes/readme.md"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"\0\1")
    (folder / "loop").symlink_to(folder)


def arrow_dataset(folder):
    paths = sorted(images_in(folder.with_name("source")).iterdir(), key=lambda path: NAMES.index(path.stem))
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    return datasets.Dataset.from_dict({"photo": cells, "words": CAPTIONS}).cast_column("photo", datasets.Image())


COLUMNS = "--image_column photo --caption_column words"
AS_DATASET = f"--train_data_dir '' --dataset_name set {COLUMNS}"
LAYOUTS = {
    "caption files": (lambda f: sidecars(images_in(f), ".caption"), ""),
    "notepad": (lambda f: sidecars(images_in(f), ".TXT", lambda text: f"\ufeff {text}\r\n\r\n"), ""),
    "macos accents": (
        lambda f: sidecars(images_in(f, form="NFD"), dress=lambda t: unicodedata.normalize("NFD", t)),
        "",
    ),
    "stray files": (litter, ""),
    "subfolder": (lambda f: sidecars(images_in(f / "2024_holiday")), ""),
    "kohya": (lambda f: sidecars(images_in(f / "1_sks dog")), ""),
    "bmp": (lambda f: sidecars(images_in(f, ".BMP")), ""),
    "tiff": (lambda f: sidecars(images_in(f, ".tiff")), ""),
    "webp": (lambda f: sidecars(images_in(f, ".WebP", lossless=True)), ""),
    "jsonl": (lambda f: jsonl(images_in(f)), ""),
    "jsonl from windows": (lambda f: jsonl(images_in(f, form="NFD"), ROWS[::-1], "\ufeff", "\r\n\r\n"), ""),
    "backslashes": (
        lambda f: jsonl(images_in(f / "in").parent, [{**r, "file_name": f".\\in\\{r['file_name']}"} for r in ROWS]),
        "",
    ),
    "train split": (lambda f: (jsonl(images_in(f / "train")), jsonl(images_in(f / "test"))), ""),
    "csv": (lambda f: table(images_in(f)), ""),
    "excel": (
        lambda f: table(images_in(f), "\ufeffMy images;\r\n;\r\n", (" File Name", "TEXT "), delimiter=";"),
        "",
    ),
    "tabs and empty rows": (
        lambda f: table(images_in(f), rows=[ROWS[0], {1: "", 2: ""}, {}, *ROWS[1:]], delimiter="\t"),
        "",
    ),
    "named column": (lambda f: table(images_in(f), header=("file_name", "caption")), "--caption_column caption"),
    "parquet": (lambda f: pd.DataFrame(ROWS).to_parquet(images_in(f) / "metadata.parquet"), ""),
    "folder as dataset": (lambda f: jsonl(images_in(f)), "--train_data_dir '' --dataset_name set"),
    "saved dataset": (lambda f: arrow_dataset(f).save_to_disk(f), AS_DATASET),
    "parquet dataset": (lambda f: (f.mkdir(), arrow_dataset(f).to_parquet(f / "train.parquet")), AS_DATASET),
    "parquet files as a folder": (lambda f: (f.mkdir(), arrow_dataset(f).to_parquet(f / "train.parquet")), COLUMNS),
    "saved dataset as a folder": (lambda f: arrow_dataset(f).save_to_disk(f), COLUMNS),
}


def epoch_of(folder, extra=""):
    """All that the model gets, in order."""
    found = encoded(folder, extra)
    batches = stream(found, found.steps_per_epoch)
    return [(batch.latents, *batch.text, batch.time_ids, batch.mask, batch.noise()) for batch in batches]


@pytest.fixture(scope="module")
def clean_epoch(tmp_path_factory):
    sidecars(folder := images_in(tmp_path_factory.mktemp("clean")))
    assert len(epoch := epoch_of(folder)) == 3
    return epoch


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_images_and_captions_give_the_same_batches(layout, clean_epoch, tmp_path):
    write, extra = LAYOUTS[layout]
    write(folder := tmp_path / "set")
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    torch.testing.assert_close(epoch_of(folder, extra), clean_epoch, atol=0, rtol=0)
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before


def test_tables_beside_loose_images_are_not_passed_over_silently(tmp_path, capsys):
    sidecars(folder := images_in(tmp_path / "set"))
    arrow_dataset(folder).to_parquet(folder / "train.parquet")
    assert len(load_data(folder).examples) == 3 and "--dataset_name would read those" in capsys.readouterr().err


def test_kohya_folders_give_repeats_and_a_fallback_caption(tmp_path):
    images_in(tmp_path / "set" / "10_sks dog")
    (tmp_path / "set" / "10_sks dog" / "b.txt").write_text("its own")
    found = load_data(tmp_path / "set")
    assert [(e.captions, e.repeats) for e in found.examples] == [
        (("its own",), 10),
        (("sks dog",), 10),
        (("sks dog",), 10),
    ]
    assert found.steps_per_epoch == 30
    assert load_data(tmp_path / "set", "--instance_prompt own").examples[1].captions == ("own",)


def test_dreambooth_reads_a_datasets_captions_only_when_the_column_is_named(tmp_path):
    arrow_dataset(tmp_path / "set").rename_columns({"photo": "image", "words": "text"}).save_to_disk("set")
    flags = "--train_data_dir '' --dataset_name set --instance_prompt sks"
    for extra, caption in (("", "sks"), ("--caption_column text --trigger_word sks", CAPTIONS[1])):
        assert load_data(tmp_path / "set", f"{flags} {extra}", prefers_instance_prompt=True).examples[0].captions == (
            caption,
        )


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("controlnet", ("file_name", "conditioning_image_file_name", "text")),
        ("instruct_pix2pix", ("edited_image_file_name", "input_image_file_name", "edit_prompt")),
    ],
)
def test_columns_and_paired_folders_give_the_same_weights(name, columns, data, reference, tmp_path):
    folder = shutil.copytree(data.parent, tmp_path / "set", ignore=shutil.ignore_patterns("*.txt", "class"))
    cells = [(f"images/p{i}.png", f"paired/p{i}.png", (data / f"p{i}.txt").read_text()) for i in range(5)]
    jsonl(folder, [dict(zip(columns, row, strict=True)) for row in cells])
    no_folder = "--conditioning_data_dir ''" if name == "controlnet" else "--original_image_data_dir ''"
    assert_same_bits(reference(name), train(name, folder, "columns", no_folder))


def test_all_problems_are_reported_together_and_can_be_skipped(clean_epoch, tmp_path, monkeypatch, capsys):
    sidecars(folder := images_in(tmp_path / "set"))
    noise = Image.effect_noise((200, 200), 60).convert("RGB")
    for name in ("cut.jpg", "uncaptioned.png", "b.webp", "ansi.png", "wide.png", "long.png"):
        noise.save(folder / name)
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:9000])
    for name, content in {
        "empty.png": b"",
        "raw.dng": b"II",
        "cut.txt": b"a",
        "empty.txt": b"a",
        "long.txt": b"a " * 20000,
    }.items():
        (folder / name).write_bytes(content)
    (folder / "ansi.txt").write_bytes("café".encode("cp1252"))
    (folder / "wide.txt").write_bytes("cafe".encode("utf-16"))
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="8 problems") as error:
        patch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("weights were loaded"))
        train("lora", folder, "out")
    for cause in (
        "cut.jpg: cannot be decoded",
        "uncaptioned.png: no caption",
        "b.webp: has the same stem",
        "ansi.txt is not UTF-8",
        "wide.txt is not UTF-8",
        "empty.png: not an image",
        "raw.dng: this file type",
        "long.txt: the caption is longer",
    ):
        assert cause in str(error.value)
    torch.testing.assert_close(epoch_of(folder, "--skip_bad_images"), clean_epoch, atol=0, rtol=0)
    assert "skipping 8 of 11 images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("metadata.csv", "file_name,text\nb.png,red, round\n", "line 2: more cells than columns"),
        ("metadata.csv", 'file_name,text\nb.png,"red\nc.png,blue\n', "line 2: not valid CSV"),
        ("metadata.csv", "name,text\nb.png,red\n", "no header row with a file_name"),
        ("metadata.csv", "file_name,text\nb.png,red\ngone.png,blue\n", "line 3: gone.png does not exist"),
        ("metadata.csv", "file_name,text\nb.png,\n", r"line 2 \(b.png\): no caption"),
        ("metadata.jsonl", '{"file_name": "b.png", "text": "a"}\n{"file_name"\n', "line 2: not valid JSON"),
        ("metadata.jsonl", '{"file_name": "b.png", "text": "cut \\ud83d"}\n', "line 1: the caption has a broken"),
        ("metadata.parquet", "text", "not a readable Parquet file"),
    ],
)
def test_bad_metadata_is_named_with_its_line(file, text, cause, tmp_path):
    (images_in(tmp_path / "set") / file).write_text(text)
    with pytest.raises(TrainingError, match=f"{file}.*{cause}"):
        load_data(tmp_path / "set")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_shown_escaped_and_is_never_a_caption(tmp_path):
    folder = images_in(tmp_path / "set" / os.fsdecode(b"1_caf\xe9")).parent
    out = train("lora", folder, "out", "--instance_prompt a")
    assert r"1_caf\xe9/b.png" in (out / "private" / "dataset.html").read_text()
    with pytest.raises(TrainingError, match="b.png: the caption has a broken character"):
        load_data(folder)


@pytest.mark.parametrize("bad_rows", [[], [{"file_name": "gone.png", "text": "a"}]])
def test_images_that_the_metadata_omits_are_counted(bad_rows, tmp_path, capsys):
    jsonl(images_in(tmp_path / "set"), ROWS[:1] + bad_rows)
    assert len(load_data(tmp_path / "set", "--skip_bad_images").examples) == 1
    where = "a usable row of the metadata" if bad_rows else "the metadata"  # A bad row may have meant one of them.
    assert f"are not in {where} and not trained on: b.png, c.png" in capsys.readouterr().err


def test_missing_and_misshapen_pairs_are_named(tmp_path):
    folder = make_dataset(tmp_path / "set")
    (tmp_path / "paired" / "p0.png").unlink()
    Image.new("L", (64, 64)).save(tmp_path / "paired" / "p1.png")
    with pytest.raises(TrainingError, match=r"(?s)no image with the stem p0.*p1.png: its shape 64x64"):
        train("controlnet", folder, "out")


def test_a_pair_that_two_images_could_claim_goes_to_neither(tmp_path):
    for folder in ("set/cats", "masks"):
        images_in(tmp_path / folder)
    extra = "--instance_prompt a --mask_data_dir masks --tolerate bad_masks identical_pairs"  # They are the photos.
    assert len(load_data(tmp_path / "set", extra).examples) == 3
    images_in(tmp_path / "set" / "dogs")
    with pytest.raises(TrainingError, match="(?s)6 problems.*cats/b.png: b.png in masks could belong to dogs/b.png"):
        load_data(tmp_path / "set", extra)
    for folder in ("masks/cats", "masks/dogs"):
        images_in(tmp_path / folder)
    assert all(e.paired["mask"].label == f"masks/{e.name}" for e in load_data(tmp_path / "set", extra).examples)


def stream(found, steps):
    return [batch for step in range(1, steps + 1) for batch in found.batches(step)]


@pytest.mark.parametrize("crop", ["", "--random_crop"])
def test_latents_control_mask_and_conditioning_share_one_crop_and_flip(crop, tmp_path):
    x, y = np.meshgrid(np.arange(85), np.arange(64))
    photo = Image.fromarray(np.dstack([3 * x, 3 * y, 0 * x]).astype(np.uint8))
    for folder, image in (
        ("set", photo),
        ("controls", photo.resize((170, 128), 0)),
        ("masks", photo.getchannel("R")),
    ):
        (tmp_path / folder).mkdir()
        image.save(tmp_path / folder / "a.png")
    extra = f"--instance_prompt a --random_flip --mask_data_dir masks --image_interpolation_mode nearest {crop}"
    paired = [PairedImage("control", "", "controls"), PairedImage("source", "", "controls", ("vae_mode",))]
    found, vae, seen = encoded(tmp_path / "set", extra, paired=paired), pipeline().vae, set()
    for batch in stream(found, 10):
        height, width, top, left, *target = batch.time_ids[0].tolist()
        control = batch.pixels["control"]
        flipped = bool(control[0, 0, 0, 0] > control[0, 0, 0, -1])
        expected = np.array(photo)[:, ::-1] if flipped else np.array(photo)
        assert (height, width, top, target, batch.time_ids.dtype) == (64, 85, 0, [64, 64], torch.int64)
        assert np.array_equal((255 * control[0]).round().permute(1, 2, 0), expected[:, left : left + 64])
        posterior = vae.encode(2 * control - 1).latent_dist
        sample = posterior.mean + posterior.std * batch.normal("latents", 4, 8, 8)
        torch.testing.assert_close(batch.latents, sample * vae.config.scaling_factor)
        torch.testing.assert_close(batch.vae_modes["source"], posterior.mean)
        torch.testing.assert_close(batch.mask, torch.nn.functional.avg_pool2d(control[:, :1], 8), atol=0.01, rtol=0)
        seen.add((flipped, left))
    assert len({flipped for flipped, _ in seen}) == 2
    assert len(seen) > 4 if crop else len(seen) == 2


def test_masked_loss_uses_the_alpha_channel(tmp_path):
    (folder := tmp_path / "set").mkdir()
    image = IMAGES[1].convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 32, 64))
    image.save(folder / "a.png")
    (batch,) = stream(encoded(folder, "--instance_prompt a --masked_loss"), 1)
    assert batch.mask[0, 0].tolist() == [[0] * 4 + [1] * 4] * 8
    image.putalpha(0)
    image.save(folder / "a.png")
    with pytest.raises(TrainingError, match=r"nothing would be learnt from 1 image.*a\.png"):
        train("lora", folder, "out", "--instance_prompt a --masked_loss")


def test_a_second_run_encodes_nothing_and_a_change_is_never_served_stale(tmp_path, capsys, monkeypatch):
    folder, model = make_dataset(tmp_path / "set"), shutil.copytree(POCKET_MODEL, tmp_path / "model")

    def newly_encoded(extra=""):
        found = encoded(folder, f"--encoding_cache_dir cache --pretrained_model_name_or_path model {extra}")
        assert not {"vae", "text_encoders"} & vars(found.encodings).keys()
        return [int(count) for count in re.findall(r"(\d+) encoded", capsys.readouterr().out)]

    def nudge(file):
        tensors = {key: tensor + 0.01 for key, tensor in load_file(model / file).items()}
        save_file(tensors, model / file)

    assert newly_encoded() == [5, 5]
    with monkeypatch.context() as patch:
        patch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("an encoder was loaded"))
        assert newly_encoded() == [0, 0]
    assert newly_encoded("--random_flip") == [0, 5]
    (folder / "p0.txt").write_text("something else")
    assert newly_encoded() == [1, 0]
    times = (folder / "p0.png").stat()
    Image.new("RGB", (64, 64)).save(folder / "p0.png")
    os.utime(folder / "p0.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert newly_encoded() == [0, 1]
    nudge("vae/diffusion_pytorch_model.safetensors")
    assert newly_encoded() == [0, 5]
    nudge("text_encoder_2/model.safetensors")
    assert newly_encoded() == [5, 0]
    assert newly_encoded("--mixed_precision bf16") == [5, 0]
    for flag in ("--image_interpolation_mode nearest", "--vae_precision bf16", "--vae_tiling"):
        assert newly_encoded(flag) == [0, 5], flag
    config = model / "vae" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"act_fn": "gelu"}))
    assert newly_encoded() == [0, 5]


@pytest.mark.parametrize(
    ("extra", "live"), [("", set()), ("--random_crop", {"vae"}), ("--shuffle_caption", {"text_encoders"})]
)
def test_only_what_must_be_live_is_live(extra, live, data):
    found = encoded(data, extra)
    stream(found, 2)
    assert {"vae", "text_encoders"} & vars(found.encodings).keys() == live


@pytest.mark.parametrize("damage", ["cut", "nan"])
def test_a_damaged_cache_entry_is_rebuilt_or_named(damage, data):
    def spoil():
        for path in Path("cache").rglob("*.safetensors"):
            content = path.read_bytes()
            path.write_bytes(content[:-9] if damage == "cut" else content[:-4] + b"\0\0\xc0\x7f")

    first = train("lora", data, "first", "--encoding_cache_dir cache")
    spoil()
    assert_same_bits(first, train("lora", data, "second", "--encoding_cache_dir cache"))
    found = encoded(data, "--encoding_cache_dir cache")
    spoil()
    with pytest.raises(TrainingError, match=r"encoding of p\d.png.*damaged"):
        stream(found, 1)


def test_a_vae_that_overflows_in_fp16_trains_and_validates(data, tmp_path):
    vae = pipeline().vae
    for convolution in (vae.encoder.conv_in, vae.decoder.conv_in):
        convolution.weight.data *= 2e5 / convolution.weight.abs().max().item() / 4
    vae.save_pretrained("vae")
    extra = "--mixed_precision fp16 --pretrained_vae_model_name_or_path vae"
    out = train("lora", data, "out", extra, validate=True)
    assert None not in metrics(out, "loss")
    assert np.array(Image.open(out / "validation" / "step-000003-p0-0.png")).std() > 0
    vae.register_to_config(force_upcast=False)
    vae.save_config("vae")
    with pytest.raises(TrainingError, match=r"p\d.png gave NaN"):
        train("lora", data, "out", extra)


def test_encoding_holds_few_images_at_once(tmp_path, monkeypatch):
    folder, waiting = make_dataset(tmp_path / "set", [(64, 64)] * 40), [0]
    real_load, real_encode = Encodings.cropped, Encodings.encode_pixels
    monkeypatch.setattr(Encodings, "cropped", lambda *a: waiting.append(1) or real_load(*a))
    monkeypatch.setattr(Encodings, "encode_pixels", lambda *a: waiting.append(-1) or real_encode(*a))
    encoded(folder, "--dataloader_num_workers 2 --encoding_cache_dir cache")
    assert waiting.count(1) == 40
    assert np.cumsum(waiting).max() <= 3


def test_long_captions_are_counted_or_read_whole(tmp_path, capsys):
    folder = make_dataset(tmp_path / "set", [(64, 64)] * 2)
    for index, word in enumerate(["red", "blue"]):
        (folder / f"p{index}.txt").write_text("toy " * 80 + word)
    (cut,) = stream(encoded(folder, f"{AS_A_REAL_MODEL} --train_batch_size 2 --max_token_length 75"), 1)
    assert torch.equal(*cut.text.states)
    assert "2 captions are cut at 75 tokens" in capsys.readouterr().err
    (whole,) = stream(encoded(folder, f"{AS_A_REAL_MODEL} --train_batch_size 2"), 1)
    assert not torch.equal(*whole.text.states)
    torch.testing.assert_close((whole.text.states[:, :77], whole.text.pooled), tuple(cut.text))
    assert "cut" not in capsys.readouterr().err


def test_dropout_and_shuffling_differ_for_each_sample(tmp_path):
    folder = make_dataset(tmp_path / "set", [(64, 64)])
    (folder / "p0.txt").write_text("first, x, y, z")
    found = load_data(folder, "--shuffle_caption --keep_tokens 1 --trigger_word sks --proportion_empty_prompts 0.25")
    captions = [found.loader.caption_for(found.samples(step)[0]) for step in range(1, 401)]
    assert 70 < captions.count("") < 130
    assert {caption[:12] for caption in captions} == {"", "sks, first, "}
    assert len(set(captions)) == 7
    cached = stream(encoded(folder, "--proportion_empty_prompts 0.5"), 12)
    assert len({batch.text.states.sum().item() for batch in cached}) == 2


def test_extra_columns_pass_through(tmp_path):
    table(
        images_in(tmp_path / "set"),
        header=("file_name", "text", "Score"),
        rows=[{**r, "s": i / 2} for i, r in enumerate(ROWS)],
    )
    batches = stream(encoded(tmp_path / "set"), 3)
    assert {batch.names[0]: batch.numbers("score").item() for batch in batches} == {
        "café.png": 0,
        "b.png": 0.5,
        "c.png": 1,
    }


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_dry_run_loads_no_weights(name, data, monkeypatch, capsys):
    monkeypatch.setattr(BaseModel, "_reader", lambda *_: pytest.fail("weights were read"))
    extra = f"{prior(data)} --class_data_dir undrawn" if name == "dreambooth" else ""
    extra += f" {AS_A_REAL_MODEL}"
    with pytest.raises(SystemExit) as stop:
        train(name, data, "out", f"--dry_run --resolution 96 --max_train_steps 7 {extra}", validate=True)
    printed = capsys.readouterr().out
    assert stop.value.code == 0
    for fact in ("images: 5", "96x96: 3", "steps: 7", "cut captions: 0", "upscaled: 4 p0.png", "cache: 0.1 MB"):
        assert fact in printed
    assert sorted(path.name for path in Path("out").iterdir()) == ["dry_run.html", "dry_run.png"]
    assert not Path("undrawn").exists()
