"""Seeded property tests of the folder, metadata and option parsers."""

import contextlib
import csv
import io
import json
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from train_utils import TrainingError
from train_utils.dataset.examples import Request
from train_utils.dataset.folders import read_folder
from train_utils.dataset.listing import Listing
from train_utils.options import parse_options
from train_utils.options.parser import stored_values, to_toml
from train_utils.options.specs import specs_of

from .support import script

pytestmark = pytest.mark.quick
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)

FOLDERS = st.sampled_from(
    ["", "", "", "a/", "5_toy/", "0_x/", "masks/", "captions/", "a/2_b/", "img/", "reg/", ".git/"]
)
STEMS = st.sampled_from(["0", "1", "0-masklabel", "1_mask", "é", "0.png", "0.txt", "notes"])
SUFFIXES = st.sampled_from(
    [".png", ".png", ".JPG", ".txt", ".txt", ".caption", ".json", ".csv", ".npz", ".psd", ".mp4"]
)


@contextlib.contextmanager
def folder_of(files):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as warnings:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        yield Path(folder), warnings


@seeded
@given(st.sets(st.tuples(FOLDERS, STEMS, SUFFIXES).map("".join), max_size=10), st.booleans())
def test_every_file_is_used_litter_or_named(names, wants_masks):
    with folder_of({name: f"in {name}".encode() for name in names}) as (root, warnings):
        try:
            request = Request(fallback_caption="sks", wants_masks=wants_masks, folder_repeats="subfolders")
            found = read_folder(Listing(root), request)
        except TrainingError as error:
            assert "reg could be more of the subject" in str(error)
            return
    images = [Path(file.label) for example in found.examples for file in (example.image, *example.paired.values())]
    captions = {caption for example in found.examples for caption in example.captions}
    assert not any("masklabel" in example.name for example in found.examples)
    for name in (name for name in names if not name.startswith(".git/") and not name.endswith(".npz")):
        is_used = root / name in images or f"in {name}" in captions
        is_named = (root / name).as_posix() in found.unused and name in warnings.getvalue()
        assert not (is_used and is_named)
        # An error about an image also answers for its caption files.
        assert is_used or is_named or any(Path(name).name.split(".")[0] in problem for problem in found.problems), name


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20)


@seeded
@given(st.lists(TEXT, min_size=1, max_size=3), st.sampled_from(["jsonl", "json", ",", ";", "\t"]), st.booleans())
def test_any_caption_comes_back_from_any_table(texts, kind, is_from_windows):
    rows = [{"file_name": f"{n}.png", "text": text} for n, text in enumerate(texts)]
    if kind.startswith("json"):
        content = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in (rows if kind == "jsonl" else [rows]))
    else:
        csv.writer(buffer := io.StringIO(), delimiter=kind).writerows([rows[0], *(row.values() for row in rows)])
        content = buffer.getvalue()
    name = f"metadata.{kind if kind.startswith('json') else 'csv'}"
    files = {
        name: content.encode("utf-8-sig" if is_from_windows else "utf-8"),
        **{row["file_name"]: b"" for row in rows},
    }
    with folder_of(files) as (root, _):
        found = read_folder(Listing(root), Request(fallback_caption="sks"))
    expected = [" ".join(unicodedata.normalize("NFC", text).split()) or "sks" for text in texts]
    assert ([example.captions[0] for example in found.examples], found.problems) == (expected, [])


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | TEXT | st.sampled_from(["0.png", "0", "../0.png", "\0", "x" * 300]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["file_name", "text", "tags", "0"]), inner)
    ),
    max_leaves=6,
)


@seeded
@given(
    st.sampled_from(["jsonl", "json", "csv"]),
    JSON.map(lambda value: json.dumps(value).encode()) | st.binary(max_size=30),
)
def test_any_metadata_gives_examples_or_a_message(suffix, content):
    files = {"0.png": b"", f"metadata.{suffix}": b"file_name,text\n" * (suffix == "csv") + content}
    with folder_of(files) as (root, warnings):
        try:
            found = read_folder(Listing(root), Request(fallback_caption="sks"))
        except TrainingError as error:
            assert f"metadata.{suffix}" in str(error)
            return
    assert all(example.name == "0.png" and example.captions != ("nan",) for example in found.examples)
    assert found.examples or found.problems or "0.png" in warnings.getvalue()


OPTIONS = script("dreambooth").Options
FLAGS = st.sampled_from([f"--{name}" for name in specs_of(OPTIONS)])
VALUES = st.sampled_from(["0", "1", "2", "0.5", "-1", "true", "fp16", "nan", "1e999", "9" * 30, "", "a b"]) | TEXT
WORDS = st.lists(
    st.tuples(FLAGS, VALUES) | st.tuples(FLAGS) | st.tuples(FLAGS.map(lambda flag: flag[:-2]), VALUES), max_size=3
)


@seeded
@given(WORDS)
def test_any_command_line_gives_a_message_or_options_that_their_config_repeats(groups):
    words = [word for group in groups for word in group if word not in ("-h", "--help")]
    try:
        opts = parse_options(OPTIONS, words)
    except TrainingError as error:
        assert "-" in str(error) or "no flag takes" in str(error)
        return
    with folder_of({"a.toml": to_toml(opts).encode()}) as (root, _):
        assert stored_values(parse_options(OPTIONS, ["--config", str(root / "a.toml")])) == stored_values(opts)
