"""What a second start is spared, WebDataset shards, and the cache command."""

import io
import json
import os
import shutil
import tarfile
import time
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image

from train_utils.commands import cache as cache_command
from train_utils.dataset import inspection, memo
from train_utils.dataset.cache import Cache
from train_utils.errors import TrainingError
from train_utils.models.locate import POCKET_MODEL
from train_utils.models.text import Tokenizers

from .support import AS_A_REAL_MODEL, assert_same_bits, encoded, load_data, make_dataset, train

CACHE = "--encoding_cache_dir cache"
COUNTED = f"{CACHE} {AS_A_REAL_MODEL} --max_token_length 75"


@pytest.fixture
def work(monkeypatch):
    """The first arguments of each slow call, by the function's name."""
    calls = {}

    def watch(owner, name):
        real = getattr(owner, name)

        def spy(*args, **options):
            calls.setdefault(name, []).append(args[isinstance(owner, type)])
            return real(*args, **options)

        monkeypatch.setattr(owner, name, spy)

    for owner, name in ((inspection, "read_bytes"), (Cache, "read"), (Tokenizers, "ids"), (os, "walk")):
        watch(owner, name)
    return calls


def facts(data):
    return [(e.name, e.size, e.has_alpha, e.hashes, e.captions) for e in data.all_examples], data.summary


def write_shards(data, folder, *, captions="txt"):
    """As img2dataset does, with a table and statistics beside each."""
    folder.mkdir()
    for number, indices in enumerate([range(3), range(3, 5)]):
        (folder / f"{number:05d}_stats.json").write_text("{}")
        (folder / f"{number:05d}.parquet").write_bytes(b"not read")
        with tarfile.open(folder / f"{number:05d}.tar", "w") as shard:
            for index in indices:
                caption = (data / f"p{index}.txt").read_text()
                notes = {"score": index / 2, "caption": caption if captions == "json" else "as scraped"}
                files = {"png": (data / f"p{index}.png").read_bytes(), "json": json.dumps(notes).encode()}
                for suffix, content in (
                    files | ({"txt": caption.encode("utf-8-sig")} if captions == "txt" else {})
                ).items():
                    member = tarfile.TarInfo(f"p{index}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return folder


def test_a_second_start_walks_once_and_opens_no_image_or_entry(work, tmp_path):
    folder = make_dataset(tmp_path / "set")
    (folder / "p1.txt").write_text("red " * 80)
    first = encoded(folder, COUNTED)
    assert len(work["read_bytes"]) == 5 and first.summary["cut captions"] == ["p1.png"]
    work.clear()
    assert facts(encoded(folder, COUNTED)) == facts(first)
    assert work == {"walk": [folder]}


def test_only_what_changed_is_read_again(work, tmp_path):
    encoded(folder := make_dataset(tmp_path / "set"), CACHE)
    Image.new("RGB", (96, 64)).save(folder / "p2.png")
    (folder / "p3.txt").write_text("another")
    work.clear()
    data = encoded(folder, CACHE)
    assert [Path(file.label).name for file in work["read_bytes"]] == ["p2.png"] and set(work["ids"]) == {"another"}
    assert facts(data) == facts(encoded(folder, "--encoding_cache_dir empty"))


def test_an_image_that_kept_its_size_and_time_is_not_taken_for_the_old_one(tmp_path):
    (folder := tmp_path / "set").mkdir()
    Image.new("RGB", (64, 64)).save(path := folder / "a.bmp")
    before, hashes = path.stat(), load_data(folder, f"{CACHE} --instance_prompt a").examples[0].hashes
    Image.new("RGB", (64, 64), "red").save("red.bmp")
    os.utime("red.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("red.bmp").replace(path)
    assert load_data(folder, f"{CACHE} --instance_prompt a").examples[0].hashes != hashes


def test_remembered_tokens_follow_the_tokenizer(data):
    def keys(extra):
        found = load_data(data, f"{CACHE} --max_token_length 150 {extra}")
        found.encodings.fill_text([("wow! red", 2)])
        return found.cache.stamp(found.encodings.text_key(found.tokenizers("wow! red", 2)))

    model = shutil.copytree(POCKET_MODEL, "model")
    config = Path(model, "tokenizer_2", "tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token": "!"}))  # As SDXL's.
    others = (f"--pretrained_model_name_or_path model {flag}" for flag in ("", "--tokenize_like_comfyui false"))
    stamps = [keys(extra) for extra in ("", "--merge_token_chunks", *others)]
    assert all(stamps) and len(set(stamps)) == 4


def test_damaged_memos_only_cost_time(data):
    first = facts(encoded(data, COUNTED))
    assert len(memos := list(Path("cache/v1/memos").iterdir())) == 5
    for path in memos:
        path.write_bytes(path.read_bytes()[:-5])
    assert facts(encoded(data, COUNTED)) == first


def test_an_entry_that_rots_unseen_is_built_again_on_resuming(data, monkeypatch, capsys):
    monkeypatch.setattr("train_utils.dataset.cache.stamp_of", lambda path: os.stat(path).st_size)
    found = encoded(data, CACHE)
    key = found.encodings.text_key(found.tokenizers(found.examples[0].captions[0], 1))
    (path,) = Path("cache").rglob(f"{key}.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"\0\0\xc0\x7f")
    with pytest.raises(TrainingError, match="resuming builds it again"):
        found.encodings.read(key, "it")
    capsys.readouterr()
    assert encoded(data, CACHE).encodings.read(key, "it")["states"].isfinite().all()
    assert "Captions: 1 encoded, 4 from the cache" in capsys.readouterr().out


@pytest.mark.parametrize("captions", ["txt", "json"])
def test_shards_train_as_their_folder_does(captions, data, reference, work, tmp_path):
    shards = write_shards(data, tmp_path / "my [shards]", captions=captions)
    assert_same_bits(reference(), train("lora", shards, "from-shards"))
    work.clear()
    assert [example.columns["json.score"] for example in load_data(shards).examples] == [0, 0.5, 1, 1.5, 2]
    assert "read_bytes" not in work


def test_a_rewritten_shard_is_read_afresh(tmp_path):
    data = make_dataset(tmp_path / "set")
    load_data(shards := write_shards(data, tmp_path / "shards"))
    Image.new("RGB", (96, 64)).save(data / "p4.png")
    (write_shards(data, tmp_path / "new") / "00001.tar").replace(shards / "00001.tar")
    assert load_data(shards).examples[4].size == (96, 64)


def replace_keeping_time(path, write):
    before = path.stat()
    write()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def shard_of(data, path, files_by_sample):
    """Each sample has an image and the files that are given for it, as bytes by suffix."""
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as shard:
        for number, files in enumerate(files_by_sample):
            for suffix, content in ({"png": (data / "p0.png").read_bytes(), "txt": b"a toy"} | files).items():
                member = tarfile.TarInfo(f"{Path(path).stem}{number}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    return Path(path).parent


def labelled(*labels):
    return [{"json": json.dumps({"label": label}).encode()} for label in labels]


@pytest.mark.quick
def test_a_shard_that_kept_its_time_is_read_afresh(data):
    folder = shard_of(data, "set/a.tar", [{"txt": b"old"}])
    assert list(load_data(folder).captions()) == ["old"]
    replace_keeping_time(folder / "a.tar", lambda: shard_of(data, "set/a.tar", [{"txt": b"new"}]))
    assert list(load_data(folder).captions()) == ["new"]


@pytest.mark.quick
@pytest.mark.parametrize("flags", ["--train_data_dir set", "--train_data_dir '' --dataset_name set"])
@pytest.mark.parametrize("card", ["", "---\nconfigs:\n- config_name: default\n  data_files: train.parquet\n---\n"])
def test_a_parquet_file_that_kept_its_time_is_read_afresh(flags, card, data):
    def write(caption):
        table = pyarrow.table({"image": [(data / "p0.png").read_bytes()], "text": [caption]})
        pyarrow.parquet.write_table(table, "set/train.parquet")

    Path("set").mkdir()
    if card:
        Path("set/README.md").write_text(card)
    write("old")
    assert list(load_data("", flags).captions()) == ["old"]
    replace_keeping_time(Path("set/train.parquet"), lambda: write("new"))
    assert list(load_data("", flags).captions()) == ["new"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("first", "second"),
    [([1, 0, 1, 0, 1, 1, 0.5], [1]), ([1, 0.5], [0]), ([1] * 6, [0.5]), ([None] * 6, ["a"]), ([[]] * 6, [[0.5]])],
)
def test_a_shards_field_keeps_every_value_whatever_the_first_ones_are(first, second, data):
    shard_of(data, "set/a.tar", labelled(*first))
    folder = shard_of(data, "set/b.tar", labelled(*second))
    assert [example.columns["json.label"] for example in load_data(folder).examples] == first + second


@pytest.mark.quick
def test_a_shards_late_field_and_other_files_become_columns(data):
    folder = shard_of(
        data, "set/a.tar", [{"json": b'{"a": 1}', "cls": b"3"}] * 6 + [{"json": b'{"b": 2}', "cls": b"4"}]
    )
    assert load_data(folder).examples[-1].columns == {"json.a": None, "json.b": 2, "cls": 4}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([{}], [{}, {"txt": "café".encode("latin-1")}], "b.tar, b1.txt is not UTF-8"),
        (labelled(1), [{"json": b"{label: 1}"}], "b.tar, b0.json is not valid JSON"),
        (labelled(1, "one"), labelled(1), "a.tar, the values of json.label have no one type"),
        (labelled(1), labelled("one"), "b.tar has another type in earlier shards.*label"),
    ],
)
def test_what_a_shard_cannot_hold_is_named(first, second, message, data):
    shard_of(data, "set/a.tar", first)
    with pytest.raises(TrainingError, match=message):
        load_data(shard_of(data, "set/b.tar", second))


def pack(data, shard, names):
    Path(shard).parent.mkdir(exist_ok=True)
    with tarfile.open(shard, "w:gz" if shard.endswith(".gz") else "w") as archive:
        for name in names.split():
            archive.add(data / f"{name[:2]}.{'txt' if name.endswith('txt') else 'png'}", name)
    return Path(shard)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("p0.png", "p1.png p1.txt", "b.tar, p1 has png, txt, but the first sample, p0, has png"),
        ("p0.png p0.txt", "p1.jpg p1.txt", "b.tar, p1 has jpg, txt"),
        ("p0.png p1.png p0.txt p1.txt", "", "a.tar, p0 has txt, .*--sort=name"),
        ("p0.v1.png p0.v1.txt", "p1.v2.png p1.v2.txt", "ends at the first dot"),
    ],
)
def test_no_file_of_a_shard_is_dropped_unnamed(first, second, message, data):
    pack(data, "set/a.tar", first), pack(data, "set/b.tar", second)
    with pytest.raises(TrainingError, match=message):
        load_data(Path("set"), "--instance_prompt a --skip_bad_images")


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_a_cut_shard_is_named(share, data):
    with tarfile.open(shard := pack(data, "set/a.tar", "p0.png p0.txt p1.png p1.txt")) as archive:
        second_sample = archive.getmember("p1.png").offset
    shard.write_bytes(shard.read_bytes()[: int(share * second_sample)])
    with pytest.raises(TrainingError, match="a.tar is cut short"):
        load_data(Path("set"))


def test_namesakes_in_two_shards_are_told_apart_and_a_loose_image_is_explained(data, capsys):
    for name in ("a", "b"):
        pack(data, f"set/{name}.tar.gz", "p0.png p0.txt")
    assert encoded(Path("set")).summary["duplicates"] == ["a.tar.gz/p0.png = b.tar.gz/p0.png"]
    shutil.copy(data / "p0.png", "set")
    load_data(Path("set"), "--instance_prompt a")
    assert "need a folder without loose images" in capsys.readouterr().err


def test_pruning_keeps_what_was_used_lately_and_what_is_not_ours(tmp_path, monkeypatch, capsys):
    def command(*flags):
        capsys.readouterr()
        cache_command.main([*CACHE.split(), *flags])
        return capsys.readouterr().out

    used, unused = make_dataset(tmp_path / "used"), make_dataset(tmp_path / "unused", [(80, 80)] * 2)
    encoded(used, CACHE), encoded(unused, CACHE)
    total = sum(path.stat().st_size for path in Path("cache/v1").rglob("*.*"))
    assert f"holds {total / 1e6:.1f} MB" in (told := command()) and "would free" not in told
    (foreign := Path("cache/v1/ab/my-lora.safetensors")).parent.mkdir(exist_ok=True)
    foreign.touch()
    later = time.time() + 40 * memo.DAY
    monkeypatch.setattr(memo, "time", type("Clock", (), {"time": lambda: later}))
    encoded(used, CACHE)
    assert "--prune 30 would free" in (told := command()) and "--prune 90" not in told
    command("--prune", "30")
    encoded(used, CACHE)
    assert "Latents: 0 encoded, 5 from" in capsys.readouterr().out
    encoded(unused, CACHE)
    assert "Latents: 2 encoded" in capsys.readouterr().out
    assert "holds 0.0 MB" in command("--prune", "0")
    assert [path for path in Path("cache/v1").rglob("*") if path.is_file()] == [foreign]
