"""`python -m train_utils.make_dataset`. Stand-ins take the models' places, except in the tests that name a model."""

import importlib
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from safetensors.torch import save_file

from train_utils.checks.captions import CHOICE, NOT_PLAIN_TEXT
from train_utils.commands.make_dataset import main as entry
from train_utils.commands.make_dataset import record, wording
from train_utils.commands.make_dataset.captioner import load_captioner
from train_utils.commands.make_dataset.masker import SubjectMasker
from train_utils.commands.make_dataset.options import MASK_MODEL, Options
from train_utils.dataset.decoding import decode
from train_utils.errors import TrainingError
from train_utils.options import parse_options
from train_utils.run.lock import OutputLock

from .support import ROOT, command, load_data, pixels, python

TOYS = ROOT / "tests" / "data" / "photos"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = {"red": (250, 0, 0), "green": (0, 250, 0), "blue": (0, 0, 250)}
DOG = Options(photos="photos", subject="sks dog")
STYLE = Options(photos="photos", style="sks style")
RECORD = Path("dataset/.make_dataset/record.json")
PAGE = Path("dataset/.make_dataset/dry_run.html")


def photo(name, colour="red", size=(96, 64), **options):
    path = Path("photos", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, COLOURS[colour]).save(path, **options)
    return path


def colour_of(image):
    return list(COLOURS)[np.argmax(image.getpixel((0, 0)))]


def left_half(image):
    mask = Image.new("L", image.size)
    mask.paste(255, (0, 0, image.width // 2, image.height))
    return mask


@pytest.fixture
def models(monkeypatch):
    """Stand-ins that name an image's colour and mask its left half. The page is left out, for speed."""
    state = SimpleNamespace(loads=[], captioned=[], before_caption=lambda: None, mask=left_half)

    def captioner(opts):
        def caption(image):
            state.before_caption()
            state.captioned.append(colour_of(image))
            return f"{opts.trigger} on {colour_of(image)}"

        state.loads.append("captioner")
        return caption

    def masker(opts, images):
        state.loads.append("masker")
        return lambda path: state.mask(decode(path.read_bytes(), ""))

    state.write_page = entry.write_page
    monkeypatch.setattr(entry, "load_captioner", captioner)
    monkeypatch.setattr(entry, "SubjectMasker", masker)
    monkeypatch.setattr(entry, "write_page", lambda *_: PAGE)
    return state


def make(flags="", what="--subject 'sks dog'"):
    entry.main(shlex.split(f"photos {what} {flags}"))


def contents(folder):
    return {path.as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def names(folder="dataset"):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def captions(folder="dataset"):
    return {path.stem: path.read_text("utf-8").strip() for path in Path(folder).glob("*.txt")}


def wide_gamut_profile():
    """sRGB's profile with red and green swapped, under another name: a conversion cannot be missed."""
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = data.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    return data.replace("sRGB".encode("utf-16-be"), "Wide".encode("utf-16-be"))


@pytest.mark.parametrize("name", ["a.jpg", "a.HEIC", "a.png", "a.webp", "a.tiff"])
def test_an_image_is_upright_in_srgb_and_holds_nothing_else(name, models):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = "SECRET"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (48.0, 51.0, 30.0), ExifTags.GPS.GPSMapDatum: "SECRET"}
    notes = PngImagePlugin.PngInfo()
    notes.add_text("place", "SECRET")
    extras = {"xmp": b"<x>SECRET</x>", "comment": b"SECRET", "pnginfo": notes, "icc_profile": wide_gamut_profile()}
    assert b"SECRET" in photo(name, exif=exif.tobytes(), **extras).read_bytes()
    before = contents("photos")
    make()
    (written,) = Path("dataset").glob("a.[jp]*")
    with Image.open(written) as image:
        assert (image.size, colour_of(image), dict(image.getexif())) == ((64, 96), "green", {})
        assert [key for key in image.info if not key.startswith("jfif")] == []
    assert not any(b"SECRET" in data or os.getcwd().encode() in data for data in contents("dataset").values())
    assert contents("photos") == before


def test_large_photos_shrink_by_area_and_small_ones_stay(models):
    photo("wide.jpg", size=(800, 200))
    small = photo("small.png")
    make("--max_resolution 200")
    assert pixels("dataset/wide.jpg").shape == (100, 400, 3)
    assert np.array_equal(pixels("dataset/small.png"), pixels(small))


def test_names_are_distinct_on_every_system_and_stay_when_photos_are_added(models):
    photo("IMG_1.HEIC", "red")
    photo("IMG_1.jpg", "green")
    photo("zoo/img_1.png", "blue")
    photo("zoo/cafe\u0301 犬.v2.jpg", "blue")
    make()
    expected = {"IMG_1": "red", "IMG_1-2": "green", "img_1-3": "blue", "café 犬_v2": "blue"}
    assert captions() == {stem: f"sks dog on {colour}" for stem, colour in expected.items()}
    photo("IMG_1.bmp", "green")  # It sorts before the JPEG.
    make()
    assert captions() == {stem: f"sks dog on {colour}" for stem, colour in (expected | {"IMG_1-4": "green"}).items()}


def test_whatever_is_not_a_photo_is_named(models, capsys):
    photo("a.jpg")
    Image.new("L", (96, 64), "white").save("photos/a_mask.png")
    others = ["a.MOV", "raw.dng", "broken.jpg", "notes.txt"]
    for name in [*others, ".DS_Store"]:
        Path("photos", name).write_text("x")
    make()
    warnings = capsys.readouterr().err
    assert names() == ["a.jpg", "a.txt"]
    assert [name for name in [*others, "a_mask.png"] if name not in warnings] == [] and ".DS_Store" not in warnings


def test_a_rerun_loads_no_model_and_changes_nothing(models):
    photo("a.jpg")
    make("--masks")
    before = contents(".")
    make("--masks")
    assert models.loads == ["captioner", "masker"] and contents(".") == before


def test_it_goes_on_where_it_stopped(models):
    for colour in COLOURS:
        photo(f"{colour}.jpg", colour)

    def stop_at_the_second():
        if models.captioned:
            raise KeyboardInterrupt

    models.before_caption = stop_at_the_second
    with pytest.raises(KeyboardInterrupt):
        make()
    models.before_caption = lambda: None
    make()
    assert models.captioned == ["blue", "green", "red"]
    assert captions() == {colour: f"sks dog on {colour}" for colour in COLOURS}


@pytest.mark.parametrize("failing_save", range(1, 8))
def test_a_crash_at_any_save_of_the_record_leaves_its_files_its_own(failing_save, models, monkeypatch):
    photo("a.jpg")
    save = record.Record.save
    saves = []

    def save_or_crash(self):
        saves.append(self)
        if len(saves) == failing_save:
            raise KeyboardInterrupt
        save(self)

    monkeypatch.setattr(record.Record, "save", save_or_crash)
    with pytest.raises(KeyboardInterrupt):
        make("--masks")
    photo("a.jpg", "blue", (64, 96))
    make("--masks")
    assert captions() == {"a": "sks dog on blue"} and pixels("dataset-masks/a.png").shape == (96, 64)


def test_changed_flags_and_photos_remake_only_what_is_unedited(models, capsys):
    photo("edited.jpg")
    photo("plain.jpg", "green")
    make("--masks")
    Path("dataset/edited.txt").write_text("sks dog, my words")
    Image.new("L", (96, 64), 200).save("dataset-masks/edited.png")
    make("--masks", "--subject 'a ohwx cat'")
    assert captions() == {"edited": "sks dog, my words", "plain": "ohwx cat on green"}
    assert models.loads.count("masker") == 1

    photo("edited.jpg", "blue")
    photo("plain.jpg", "blue", (64, 96))
    make("--masks")
    assert captions() == {"edited": "sks dog, my words", "plain": "sks dog on blue"}
    assert pixels("dataset-masks/edited.png").min() == 200 and pixels("dataset-masks/plain.png").shape == (96, 64)
    assert "edited.jpg has changed; check that your edits still fit it" in capsys.readouterr().err


def test_an_edit_while_the_model_works_is_kept(models):
    photo("a.jpg")
    models.before_caption = lambda: Path("dataset/a.txt").write_text("mine")
    make()
    assert captions() == {"a": "mine"}


@pytest.mark.parametrize("saved_as", ["a.jpg", "a.png"])
def test_an_edited_image_stays_and_gets_a_new_caption_and_mask(saved_as, models):
    photo("a.jpg")
    make("--masks")
    Path("dataset/a.jpg").unlink()
    Image.new("RGB", (40, 40), "blue").save(f"dataset/{saved_as}")
    make("--masks --max_resolution 64")
    assert names() == [saved_as, "a.txt"] and captions() == {"a": "sks dog on blue"}
    assert pixels("dataset-masks/a.png").shape == (40, 40)


def test_a_caption_beside_a_photo_is_carried_over_and_never_replaced(models, capsys):
    photo("a.jpg")
    written = "\ufeffmon chien, à la plage\r\n".encode()
    Path("photos/a.txt").write_bytes(written)
    make()
    assert Path("dataset/a.txt").read_bytes() == written
    Path("photos/a.txt").write_text("second")
    make()
    Path("photos/a.txt").unlink()
    make(what="--style 'sks style'")
    assert captions() == {"a": "second"} and models.loads == []

    Path("dataset/a.txt").write_text("edited here")
    Path("photos/a.txt").write_text("edited there")
    make()
    assert captions() == {"a": "edited here"} and "you have written both" in capsys.readouterr().err


def test_a_caption_that_cannot_be_read_stops_it_before_anything_is_written(models):
    photo("a.jpg")
    Path("photos/a.txt").write_text("mine", "utf-16")
    with pytest.raises(TrainingError, match="a.txt is not UTF-8"):
        make()
    assert not Path("dataset").exists()


def test_a_deleted_image_stays_out_until_it_is_restored(models, capsys):
    photo("a.jpg")
    unwanted = photo("b.jpg", "blue")
    make("--masks")
    Path("dataset/b.jpg").unlink()
    unwanted.rename("photos/renamed.jpg")
    make("--masks")
    assert (names(), names("dataset-masks")) == (["a.jpg", "a.txt"], ["a.png"])
    assert "(--restore brings it back): renamed.jpg" in capsys.readouterr().out
    make("--restore")
    assert captions() == {"a": "sks dog on red", "b": "sks dog on blue"}


def test_an_image_outlives_its_photo(models, capsys):
    photo("a.jpg")
    gone = photo("b.jpg", "blue")
    make()
    gone.unlink()
    make(what="--subject 'ohwx dog'")
    assert captions()["b"] == "ohwx dog on blue" and "no longer among the photos: b.jpg" in capsys.readouterr().err


def test_datasets_inside_the_photos_are_not_read_as_photos(models):
    photo("a.jpg")
    for folder in ("photos/one", "photos/one", "photos/two"):
        make(f"--masks --output_dir {folder}")
        assert names(folder) == ["a.jpg", "a.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--subject 'sks dog' --output_dir photos/../photos", "the photos are in"),
        ("--subject 'sks dog' --output_dir .", "the photos are in"),
        ("--subject 'sks dog' --output_dir other", "has no record of"),
        ("--subject 'sks dog' --output_dir other/a.jpg", "is a file"),
        ("--subject 'sks dog' --masks --output_dir img/10_dog", "kohya would train on the masks"),
        ("", "either --subject"),
        ("--subject 'sks dog' --style ink", "either --subject"),
        ("--subject sks", "what the subject is"),
        ("--subject 'sks, dog'", "plain words"),
        ("--style ' '", "plain words"),
        ("--style ink --masks", "--masks needs --subject"),
    ],
)
def test_a_refusal_writes_nothing(flags, message, models):
    photo("a.jpg")
    shutil.copytree("photos", "other")
    before = contents(".")
    with pytest.raises(TrainingError, match=message):
        make(what=flags)
    assert contents(".") == before


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace('"a"', '"../photos/a"')])
def test_a_damaged_record_stops_it(damage, models):
    photo("a.jpg")
    make()
    RECORD.write_text(damage(RECORD.read_text()))
    with pytest.raises(TrainingError, match="is damaged"):
        make()


@pytest.mark.slow
def test_two_commands_cannot_write_to_one_dataset(models):
    photo("a.jpg")
    lock = OutputLock(RECORD.parent)
    lock.acquire()
    result = python("-m", "train_utils.make_dataset", "photos", "--subject", "sks dog")
    lock.release()
    assert result.returncode == 1 and "another run is still writing" in result.stderr and names() == []


def test_a_mask_of_nothing_or_everything_is_named_at_every_run(models, capsys):
    photo("nothing.jpg")
    photo("everything.jpg", "blue")
    models.mask = lambda image: Image.new("L", image.size, 255 if colour_of(image) == "blue" else 0)
    for _ in range(2):
        make("--masks")
        warnings = capsys.readouterr().err
        assert "found no subject, so the whole image counts: nothing.png" in warnings
        assert "took nearly the whole image for the subject: everything.png" in warnings
    assert pixels("dataset-masks/nothing.png").min() == 255


def test_the_page_shows_every_image_and_the_trainer_reads_them_without_a_warning(models, monkeypatch, capsys):
    monkeypatch.setattr(entry, "write_page", models.write_page)
    photo("a.jpg", size=(1024, 1024))
    photo("a_mask.jpg", "blue", size=(1024, 1024))  # A photo of a mask.
    Path("photos/a.txt").write_text("<b>mine</b>")
    make("--masks")
    page = PAGE.read_text("utf-8")
    assert re.findall('dir="auto">(.*?)</p>', page) == ["sks dog, &lt;b&gt;mine&lt;/b&gt;", "sks dog on blue"]
    assert page.count("</b> 1024x1024") == 2
    printed = capsys.readouterr()
    assert str(PAGE.absolute()) in printed.out and "warning" not in printed.err

    data = load_data(Path("dataset"), "--trigger_word 'sks dog' --masked_loss --mask_data_dir dataset-masks")
    data.encode()
    mask = next(data.batches(1)).mask[0, 0]
    assert (mask[:, 0].min(), mask[:, -1].max()) == (1, 0)
    assert len(data.examples) == 2 and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--subject 'sks dog' --masks", {"max_train_steps": 1200, "score": True, "mask_data_dir": "my set-masks"}),
        ("--style 'sks dog'", {"num_train_epochs": 50, "score": False, "masked_loss": False}),
        ("--subject 'sks dog' --tags", {"shuffle_caption": True, "score": True}),
    ],
)
def test_the_printed_command_has_the_recipe_and_the_trigger(flags, expected, models, capsys):
    photo("a.jpg")
    make("--output_dir 'my set'", flags)
    python, _, module, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    opts = parse_options(importlib.import_module(module).Options, words)
    expected |= {"train_data_dir": "my set", "trigger_word": "sks dog", "output_dir": "sks-dog-lora"}
    assert {name: getattr(opts, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("opts", "answer", "how", "caption"),
    [
        (DOG, " on a sofa. The dog is brown.", {}, "sks dog on a sofa"),
        (DOG, " on a 1.5 m wall, with a view of the", {"is_cut_off": True}, "sks dog on a 1.5 m wall"),
        (DOG, ' by a **"STOP"** sign\nNote:', {}, "sks dog by a STOP sign"),
        (DOG, " on grass, with another SKS dog", {}, "sks dog on grass"),
        (DOG, " ...", {}, "sks dog"),
        (DOG, "A photo of a brown dog lying on a rug.", {"is_continuation": False}, "sks dog lying on a rug"),
        (DOG, "A puppy on a rug.", {"is_continuation": False}, "sks dog, a puppy on a rug"),
        (STYLE, " a soft watercolor painting of a boat on a lake.", {}, "sks style, a boat on a lake"),
        (STYLE, " a cat in a box, drawn in a flat anime style.", {}, "sks style, a cat in a box"),
        (STYLE, " a man holding a picture of a cat.", {}, "sks style, a man holding a picture of a cat"),
    ],
)
def test_an_answer_becomes_a_sentence(opts, answer, how, caption):
    assert wording.sentence_caption(answer, opts, **how) == caption


def test_tags_leave_out_what_the_trigger_should_learn():
    tags = ["1girl", "blue_hair", "closed_eyes", "^_^", "white dog", "Dog", "watercolor_(medium)", "sky", " sky"]
    assert wording.tag_caption(tags, DOG) == "sks dog, 1girl, closed eyes, ^_^, watercolor (medium), sky"
    assert wording.tag_caption(tags, STYLE) == "sks style, 1girl, blue hair, closed eyes, ^_^, white dog, dog, sky"


PIECES = ["sks", "dog", "sks dog", "SKS_dog", " ", ",", "on a mat ", "[trigger]", "(a:1.3)", "{a|b}", "<lora:a>", "犬"]


@settings(deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from([*PIECES, "very long " * 9]) | st.text(max_size=3)), st.booleans(), st.booleans())
def test_any_answer_gives_a_plain_caption_with_the_trigger_once(pieces, tags, is_cut_off):
    opts = Options(photos="photos", subject="sks dog", tags=tags)
    caption = wording.caption_from("".join(pieces), opts, is_cut_off=is_cut_off, is_continuation=True)
    assert caption.startswith("sks dog") and len(re.findall(r"(?i)\bsks dog\b", caption)) == 1
    assert len(caption) <= wording.LONGEST and caption == " ".join(caption.split())
    assert not (NOT_PLAIN_TEXT.search(caption) or CHOICE.search(caption) or "[trigger]" in caption)


def captioner_of(model, flags):
    return load_captioner(parse_options(Options, ["--photos", "a", "--caption_model", model, *shlex.split(flags)]))


def test_a_wd_tagger_gets_bgr_on_white_and_gives_general_tags_by_likelihood():
    """A ViT without blocks, in the taggers' layout, whose first three features are its input's three channels."""
    rows = [("general", 9), ("blue_sky", 0), ("grass", 0), ("fire", 0), ("solo", 0), ("miku", 4)]
    projection = torch.zeros(64, 3, 4, 4)
    projection[:3] = torch.eye(3).view(3, 3, 1, 1)
    head = torch.zeros(6, 64)
    head[1:4, :3] = torch.eye(3)
    weights = {
        "patch_embed.proj.weight": projection,
        "patch_embed.proj.bias": torch.zeros(64),
        "pos_embed": torch.zeros(1, 16, 64),
        "norm.weight": torch.ones(64),
        "norm.bias": torch.zeros(64),
        "head.weight": head,
        "head.bias": torch.tensor([9.0, -1, -1, -1, 9, 9]),
    }
    Path("tagger").mkdir()
    save_file(weights, "tagger/model.safetensors")
    Path("tagger/config.json").write_text('{"architecture": "vit_base_patch16_224"}')
    Path("tagger/selected_tags.csv").write_text("name,category\n" + "".join(f"{a},{b}\n" for a, b in rows))
    tag = captioner_of("tagger", "--tags --subject sks")
    assert tag(Image.new("RGB", (32, 32), "blue")) == "sks, solo, blue sky"
    assert tag(Image.new("RGB", (32, 4), "red")) == "sks, solo, fire, blue sky, grass"  # Mostly padding.
    with pytest.raises(TrainingError, match="add --tags"):
        captioner_of("tagger", "--subject 'sks dog'")


QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
)


def save_tiny_qwen(folder):
    """The default's classes and files, with random weights. Its vocabulary has one word of place."""
    marks = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    vocabulary = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġoutside", "Ġbrown"]
    tokenizer = transformers.Qwen2Tokenizer(dict(zip(vocabulary, range(999), strict=False)), [])
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    tokenizer.save_pretrained(folder)
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": QWEN_TEMPLATE}))
    Path(folder, "video_preprocessor_config.json").write_text('{"video_processor_type": "Qwen3VLVideoProcessor"}')
    Path(folder, "preprocessor_config.json").write_text(
        '{"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "patch_size": 16, "temporal_patch_size": 2, '
        '"merge_size": 2, "processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast"}'
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    start, end, image, video = tokenizer.convert_tokens_to_ids(marks[2:])
    config = transformers.Qwen3VLConfig(
        text_config={**text, **sizes, "vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={**vision, **sizes},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    torch.manual_seed(0)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)


def test_the_default_captioners_architecture_runs_without_torchvision_and_starts_with_a_place():
    save_tiny_qwen("qwen")
    captioner = captioner_of("qwen", "--subject 'sks dog'")
    image = Image.new("RGB", (320, 256), "red")
    prompt = captioner.processor.decode(captioner._inputs(image)["input_ids"][0])
    assert prompt.count("<|image_pad|>") == 10 * 8 and prompt.endswith("assistant\nA photo of the dog")

    captioner.model.generation_config.sequence_bias = [[[257], 50.0]]  # It would rather say "brown".
    assert captioner(image).startswith("sks dog outside brown brown")
    captioner.model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(TrainingError, match="overflows"):
        captioner(image)


def test_a_model_with_no_chat_template_describes_the_image_in_its_own_way():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "brown", "dog", "outside"]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    image_processor = transformers.BlipImageProcessorPil(size={"height": 32, "width": 32})
    transformers.BlipProcessor(image_processor, tokenizer).save_pretrained("blip")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(words), "encoder_hidden_size": 32, "bos_token_id": 2, "sep_token_id": 3}
    config = transformers.BlipConfig(text_config=sizes | text, vision_config=sizes | {"image_size": 32})
    transformers.BlipForConditionalGeneration(config).save_pretrained("blip")
    captioner = captioner_of("blip", "--subject 'sks dog'")
    said = [2, 5, 6, 7, 8, 3]
    captioner._steering = lambda _: lambda tokens, scores: torch.eye(len(words))[None, said[tokens.shape[1]]]
    assert captioner(Image.new("RGB", (40, 40))) == "sks dog outside"
    with pytest.raises(TrainingError, match="cannot be asked for tags"):
        captioner_of("blip", "--subject 'sks dog' --tags")


def test_a_model_of_another_kind_is_refused():
    save_tiny_qwen("qwen")
    save_file({"other": torch.zeros(1)}, "qwen/model.safetensors", {"format": "pt"})
    with pytest.raises(TrainingError, match="--caption_model qwen cannot be loaded .its files lack"):
        captioner_of("qwen", "--subject 'sks dog'")


def downloaded(name):
    """The model's folder in the user's own cache. Not every mirror has these, so their absence never fails a test."""
    patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    arguments = (
        f"{name!r}, cache_dir={os.environ['USERS_HUB_CACHE']!r}, allow_patterns={patterns}, ignore_patterns='*/*'"
    )
    code = f"import huggingface_hub; print(huggingface_hub.snapshot_download({arguments}))"
    result = command(sys.executable, "-c", code, env={"HF_HUB_OFFLINE": "0"})
    if result.returncode or not Path(result.stdout.strip(), "model.safetensors").exists():
        pytest.skip(f"{name} cannot be downloaded: {result.stderr[-300:]}")
    return result.stdout.strip()


@pytest.mark.slow
def test_smolvlm_says_where_the_subject_is_and_not_how_it_looks():
    model = downloaded(SMOL_VLM)
    Path("photos").mkdir()
    shutil.copy(TOYS / "monster_toy" / "02.jpg", "photos")
    make(f"--caption_model {shlex.quote(model)}", "--subject 'sks toy'")
    caption = captions()["02"]
    assert caption.startswith("sks toy ") and "window" in caption and not re.search(r"\b(red|frog)\b", caption)
    make(f"--caption_model {shlex.quote(model)} --tags", "--subject 'sks toy'")
    trigger, *tags = captions()["02"].split(", ")
    assert trigger == "sks toy" and any("window" in tag for tag in tags)


@pytest.mark.slow
def test_sam_masks_the_red_toy_and_little_else(dinov2):
    images = sorted((TOYS / "monster_toy").iterdir())
    opts = Options(photos="photos", subject="sks toy", match_model=dinov2, mask_model=downloaded(MASK_MODEL))
    mask = np.array(SubjectMasker(opts, images)(images[0])) > 0
    red, green, blue = pixels(images[0]).transpose(2, 0, 1)
    is_red = (red > 100) & (red > 3 * green) & (red > 2 * blue)
    assert mask[is_red].mean() > 0.97 and is_red[mask].mean() > 0.4  # Its belly, eyes and feet are not red.


def test_a_later_run_keeps_the_flags_that_it_is_not_given(models, capsys):
    Path("photos").mkdir()
    Image.new("RGB", (64, 64), "red").save("photos/a.png")
    make("--masks --caption_model mine")
    Image.new("RGB", (64, 64), "blue").save("photos/b.png")
    make()
    assert names("dataset-masks") == ["a.png", "b.png"] and len(models.captioned) == 2
    assert "--mask_data_dir" in capsys.readouterr().out.splitlines()[-1]
    make("--masks false")
    assert "--mask_data_dir" not in capsys.readouterr().out
