"""Folders as other trainers leave them: every file is used, known litter, or named."""

import io
import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from train_utils import TrainingError
from train_utils.batches import PairedImage
from train_utils.dataset.decoding import decode
from train_utils.pocket.demos import scenes

from .support import encoded, load_data

pytestmark = pytest.mark.quick

SCENES = scenes(4, seed=0)
OWN = [f"toy {n}" for n in range(4)]
ROWS = [{"file_name": f"{n}.png", "text": text} for n, text in enumerate(OWN)]
PROMPT = "--instance_prompt toy"


def write(files, root="set"):
    """`{n}` in a name makes four files. Images are painted, unless a grey value or text is given."""
    for pattern, content in files.items():
        for n in range(4) if "{n}" in pattern else [0]:
            (path := Path(root, pattern.format(n=n))).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content.replace("{n}", str(n)), encoding="utf-8")
            else:
                (SCENES[n].paint() if content is None else Image.new("L", (64, 64), content)).save(path)
    return Path(root)


def checked(folder, extra=PROMPT, **arguments):
    data = load_data(Path(folder), extra, **arguments)
    data.summary = data._check()
    return data


def names(data):
    return [example.name for example in data.examples]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "guide",
    ["{n}-masklabel.png", "{n}-condlabel.png", "{n}_mask.png", "{n}.png.mask.png", "masks/{n}.png", "depth/{n}.png"],
)
def test_masks_are_not_learnt_as_the_subject(guide, capsys):
    assert names(checked(write({"{n}.png": None, guide: 255}))) == ["0.png", "1.png", "2.png", "3.png"]
    warning = capsys.readouterr().err
    assert "taken for masks" in warning and all(guide.format(n=n) in warning for n in range(4))


def test_photos_of_masks_are_learnt():
    data = checked(write({"a.png": None, "a_mask.png": 9, "a_mask.txt": "toy", "masks/b.png": 8, "c_mask.png": 7}))
    assert names(data) == ["a.png", "a_mask.png", "masks/b.png", "c_mask.png"]


def test_onetrainers_masks_weight_the_loss(capsys):
    data = encoded(write({"{n}.png": None, "1-masklabel.png": 51}), f"{PROMPT} --masked_loss")
    masks = {batch.names[0]: batch.mask.mean().item() for step in range(1, 5) for batch in data.batches(step)}
    assert masks == pytest.approx({"0.png": 1, "1.png": 0.2, "2.png": 1, "3.png": 1})
    assert "no mask for 3 images, which count whole: 0.png, 2.png, 3.png" in capsys.readouterr().err


@pytest.mark.parametrize("value", [0, 1])
def test_masks_that_let_nothing_be_learnt_are_named(value, capsys):
    folder, extra = write({"{n}.png": None}), f"{PROMPT} --mask_data_dir {write({'{n}.png': value}, 'masks')}"
    with pytest.raises(TrainingError, match="nothing would be learnt from 4 images.*0.png, 1.png"):
        load_data(folder, extra)
    write({"0.png": 255, "2.png": 255, "3.png": 255, "9.png": 255}, "masks")
    with pytest.raises(TrainingError, match="nothing would be learnt from 1 image.*: 1.png. .*--tolerate bad_masks"):
        load_data(folder, extra)
    load_data(folder, f"{extra} --tolerate bad_masks")
    warning = capsys.readouterr().err
    assert "must be 255: 1.png\n" in warning and "not paired with any training image: 9.png" in warning


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ({"reg/1_toy/{n}.png": None, "model/sample/{n}.png": None}, "model/sample could be .*, and reg could be"),
        ({"class_images/{n}.png": None}, "class_images could be more of the subject or regularization"),
        ({"dogs/class-0000{n}.png": None}, "dogs could be more of the subject or generated"),
        ({"run/metrics.jsonl": "", "run/validation/{n}.png": None}, "run/validation could be"),
        ({"log/events": ""}, "is a kohya project"),
    ],
)
def test_a_projects_root_is_refused_with_the_folder_to_give(others, cause):
    with pytest.raises(TrainingError, match=f"{cause}.*give set.img as the data folder"):
        load_data(write({"img/3_sks toy/{n}.png": None, **others}), PROMPT)
    assert [(e.repeats, e.captions) for e in load_data(Path("set/img")).examples] == [(3, ("sks toy",))] * 4


@pytest.mark.parametrize(
    ("other", "given", "repeats", "warning"),
    [
        ("1000_big", "set", [10, 1], "the number of 1000_big is taken for a date"),
        ("plain", "set", [10, 1], "trained on once an epoch here: plain"),
        ("more/5_cat", "set", [10, 1], "not from more/5_cat"),
    ],
)
def test_repeats_are_read_as_kohya_does_or_named(other, given, repeats, warning, capsys):
    write({"10_sks dog/a.png": None, f"{other}/b.png": 9})
    assert [example.repeats for example in load_data(Path(given), PROMPT).examples] == repeats
    assert warning in capsys.readouterr().err


CAPTIONS_ELSEWHERE = {
    "metadata.json": json.dumps(ROWS),
    "captions.json": json.dumps({row["file_name"]: row["text"] for row in ROWS}),
    "meta_cap.json": json.dumps({str(n): {"caption": text} for n, text in enumerate(OWN)}),
    "caption.csv": "Image,Caption\n" + "".join(f"{n}.png,{text}\n" for n, text in enumerate(OWN)),
    "list.tsv": "filename\tprompt\n" + "".join(f"{n}.png\t{text}\n" for n, text in enumerate(OWN)),
    "metadata.jsonl": jsonl({"file_name": row["file_name"], "prompt": row["text"]} for row in ROWS),
    "captions/{n}.txt": "toy {n}",
    "{n}.txt.txt": "toy {n}",
}


@pytest.mark.parametrize("file", CAPTIONS_ELSEWHERE)
def test_captions_do_not_vanish_behind_the_instance_prompt(file, capsys):
    data = checked(write({"{n}.png": None, file: CAPTIONS_ELSEWHERE[file]}))
    assert list(data.captions()) == OWN and data.summary["unused files"] == []
    assert f"Captions: 4 from {'caption files' if '{' in file else file}\n" in capsys.readouterr().out


def test_kohyas_metadata_joins_caption_and_tags_under_whole_paths():
    table = {str(write({"0.png": None}).resolve() / "0.png"): {"caption": "a toy", "tags": "red, round"}}
    data = checked(write({"meta_cap.json": json.dumps(table)}))
    assert (names(data), list(data.captions())) == (["0.png"], ["a toy, red, round"])


def test_two_tables_or_caption_columns_are_an_error_that_names_both():
    folder = write({"{n}.png": None, "a.jsonl": jsonl(ROWS[:1]), "b.jsonl": jsonl(ROWS[1:])})
    with pytest.raises(TrainingError, match="a.jsonl and b.jsonl describe the same folder"):
        load_data(folder, PROMPT)
    assert list(load_data(folder, "--metadata_file b.jsonl").captions()) == OWN[1:]
    write({"metadata.csv": "file_name,caption,prompt\n0.png,a,b\n"})
    with pytest.raises(TrainingError, match="has the columns caption and prompt; choose one with --caption_column"):
        load_data(folder, PROMPT)


@pytest.mark.parametrize(
    ("files", "extra", "warning"),
    [
        (
            {"{n}.txt": "toy", "caption.csv": CAPTIONS_ELSEWHERE["caption.csv"]},
            "",
            "--metadata_file .*: caption.csv",
        ),
        ({"list.csv": "0.png,no header\n"}, "", "--metadata_file .*: list.csv"),
        ({"{n}.json": "{}"}, "", "0.json, 1.json, 2.json, 3.json"),
        ({"{n}.cap": "own", "clip.mp4": ""}, "", "5 files in set are not used: 0.cap, .* clip.mp4"),
        ({"metadata.csv": "file_name,words\n0.png,own\n"}, "", "--caption_column chooses one of: words"),
        ({}, "--caption_column text", "--caption_column has no effect on a folder without"),
    ],
)
def test_what_is_not_read_is_named(files, extra, warning, capsys):
    checked(write({"{n}.png": None, **files}), f"{PROMPT} {extra}")
    assert re.search(f"warning: .*{warning}", capsys.readouterr().err)


def test_a_clean_folder_and_its_litter_get_no_warning(capsys):
    litter = dict.fromkeys(["Thumbs.db", ".DS_Store", "{n}.npz", "_latent_cache/a.safetensors", "desktop.ini"], "")
    checked(write({"{n}.png": None, "{n}.txt": "toy {n}", **litter}), "")
    assert capsys.readouterr().err == ""


def test_an_image_whose_caption_is_misnamed_empty_or_nan_is_named(capsys):
    data = checked(write({"{n}.png": None, "0.txt": "a toy", "1 .txt": "own", "2.txt": " \n", "3.txt": "a toy"}))
    printed = capsys.readouterr()
    assert data.summary["default caption"] == ["1.png", "2.png"]
    assert "Captions: 2 from caption files, 2 from --instance_prompt" in printed.out
    assert "missing or empty: 1.png, 2.png" in printed.err and "any image: 1 .txt" in printed.err
    table = write({"{n}.png": None, "metadata.jsonl": jsonl([*ROWS[:3], {**ROWS[3], "text": float("nan")}])}, "table")
    assert list(checked(table).captions()) == [*OWN[:3], "toy"]


@pytest.mark.parametrize(
    ("flag", "captions"), [("", ["a b"]), ("join", ["a b"]), ("first", ["a"]), ("random", ["a", "b"])]
)
def test_a_caption_file_of_two_lines(flag, captions, capsys):
    data = checked(write({"0.png": None, "0.txt": "a\r\n\r\nb\r\n"}), flag and f"--caption_lines {flag}")
    assert sorted({data.loader.caption_for(data.samples(step)[0]) for step in range(1, 20)}) == captions
    assert ("joined into one caption in 1 file: 0.txt" in capsys.readouterr().err) == (not flag)


@pytest.mark.parametrize(
    ("caption", "extra", "expected"),
    [
        ("a [trigger] toy", "--trigger_word sks", {"a sks toy"}),
        ("[trigger], x, y", "--trigger_word sks --shuffle_caption", {"sks, x, y", "sks, y, x"}),
        ("a [trigger] toy", "--tolerate placeholder", {"a [trigger] toy"}),
        ("a, b ||| x, y", "--shuffle_caption", {"a, b, x, y", "a, b, y, x"}),
        ("a, |||x, y, ||| z", "--shuffle_caption", {"a, x, y, z", "a, y, x, z"}),
        ("a, b ||| x, y", "", {"a, b, x, y"}),
    ],
)
def test_other_trainers_markup_in_captions(caption, extra, expected, capsys):
    data = encoded(write({"0.png": None, "0.txt": caption}), extra)
    assert {data.loader.caption_for(data.samples(step)[0]) for step in range(1, 30)} == expected
    assert len(list(data.batches(1))) == 1
    assert ("--trigger_word replaces it" in capsys.readouterr().err) == ("[" in min(expected))


def test_diffusers_controlnet_layout_is_read_with_its_captions():
    rows = [
        {"text": OWN[n], "image": f"images/{n}.png", "conditioning_image": f"conditioning_images/{n}.png"}
        for n in range(4)
    ]
    folder = write({"images/{n}.png": None, "conditioning_images/{n}.png": 255, "train.jsonl": jsonl(rows)})
    for spec in (PairedImage("c", "conditioning_image"), PairedImage("c", "", "set/conditioning_images")):
        data = load_data(folder, PROMPT, paired=[spec])
        assert list(data.captions()) == OWN
        assert [Path(e.paired["c"].label).as_posix() for e in data.examples] == [
            f"set/{row['conditioning_image']}" for row in rows
        ]


def test_a_long_note_or_a_bad_profile_does_not_spoil_a_png():
    image, note = SCENES[0].paint(), PngImagePlugin.PngInfo()
    note.add_text("workflow", "x" * 1_600_000, zip=True)
    header = struct.pack(">I", 132) + b"\0" * 12 + b"RGB XYZ " + b"\0" * 12 + b"acsp" + b"\0" * 92
    for options in ({"pnginfo": note}, {"icc_profile": b"not a profile"}, {"icc_profile": header}):
        image.save(buffer := io.BytesIO(), "PNG", **options)
        assert np.array_equal(decode(buffer.getvalue(), "a.png"), image)


def test_validation_prompts_in_kohyas_style_are_not_taken_as_text():
    Path("prompts.txt").write_text(
        "\ufeff# mine\r\na [trigger] dog --n blurry, dark --w 832\r\n\r\na cat -- asleep\r\n", "utf-8"
    )
    data = load_data(
        write({"0.png": None}), f"{PROMPT} --trigger_word sks --validation_prompt prompts.txt 'a cow --d 1'"
    )
    assert [prompt.text for prompt in data.prompts] == ["a sks dog", "a cat -- asleep", "a cow"]
    settings = [(prompt.negative, prompt.size, prompt.seed) for prompt in data.prompts]
    assert settings == [("blurry, dark", (832, 64), 0), ("", (64, 64), 0), ("", (64, 64), 1)]
    with pytest.raises(TrainingError, match="--validation_prompt gone.txt"):
        load_data(Path("set"), f"{PROMPT} --validation_prompt gone.txt")


def test_control_characters_do_not_reach_the_terminal(capsys):
    with pytest.raises(SystemExit):
        encoded(
            write({"0.png": None, "0.txt": "\x1b[2Ja \x9b1m toy"}), "--dry_run --validation_prompt '\x1b]0; --w 64'"
        )
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed and "\x9b" not in printed and r"0.png: \x1b[2Ja \x9b1m toy" in printed


def test_rows_that_name_their_caption_differently_are_an_error_that_names_both():
    folder = write({"{n}.png": None, "metadata.jsonl": jsonl([*ROWS[:3], {"file_name": "3.png", "caption": "a"}])})
    with pytest.raises(TrainingError, match="line 4 has a caption but no text"):
        checked(folder)
    assert checked(folder, f"{PROMPT} --caption_column text").summary["default caption"] == ["3.png"]


def test_a_caption_file_that_the_metadata_overrides_is_named_as_that(capsys):
    data = checked(write({"{n}.png": None, "metadata.jsonl": jsonl(ROWS), "1.txt": "newer"}), "")
    assert [example.captions[0] for example in data.examples] == OWN
    assert re.search(r"1 caption file .* the metadata's captions come first.*: 1.txt", capsys.readouterr().err)


@pytest.mark.parametrize("old", ["C:\\data\\set\\", "/home/me/set/"])
def test_a_table_of_absolute_paths_is_read_after_the_folder_has_moved(old):
    table = {f"{old}{n}.png": {"caption": text} for n, text in enumerate(OWN)}
    folder = write({"{n}.png": None, "meta_cap.json": json.dumps(table)})
    assert [example.captions[0] for example in checked(folder).examples] == OWN
    write({"meta_cap.json": json.dumps(table | {old.replace("set", "other") + "0.png": {"caption": "a cat"}})})
    with pytest.raises(TrainingError, match=r"other.0.png does not exist"):
        checked(folder)


def test_folders_named_by_a_date_or_a_camera_have_no_repeats(capsys):
    data = checked(write({"12_25_2023/a.png": 1, "100_PANA/b.png": 2, "100_OHWX/c.png": 3, "10_1/d.png": 4}))
    assert [example.repeats for example in data.examples] == [1, 1, 100, 10]
    assert "100_PANA, 12_25_2023 is taken for a date or an order" in capsys.readouterr().err


def test_captions_that_are_not_plain_text_are_named(capsys):
    odd = ['{"caption": "a"}', "{\\rtf1 a}", "a\nNegative prompt: b", "a <lora:b:1>", "(a:1.3)", "{a|b} c"]
    plain = ['a sign, "open" (16:9), :3, {braces}', "a ||| b, c"]
    captions = {f"{n}.txt": text for n, text in enumerate([*odd, *plain])}
    checked(write(captions | {f"{n}.png": n for n in range(8)}), "--tolerate markup")
    warnings = capsys.readouterr().err
    assert "syntax as words: 0.png, 1.png, 2.png, 3.png, 4.png. Keep" in warnings
    assert "{a|b}, as words: 5.png. --caption_wildcards" in warnings
    with pytest.raises(TrainingError, match="syntax as words: 0.png, 1.png, 2.png, 3.png, 4.png. .*--tolerate markup"):
        checked("set", "")
