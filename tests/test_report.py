"""The report, the model card and the contact sheet. Captions, prompts and file names stay text in all."""

import html.parser
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

from train_utils.batches.contact_sheet import GAP, TILE, Tile, as_image

from .support import make_dataset, script, succeed, train

HOSTILE = (
    """</pre><script>document.title="x"</script><img src=x onerror="document.title='x'"> ``` {{ 7*7 }} [a](b) *c*"""
)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    folder = make_dataset(root / "set")
    (folder / "p0.png").rename(folder / "<b>&.png")
    extra = f"--instance_prompt {shlex.quote(HOSTILE)} --validation_prompt {shlex.quote(HOSTILE)} --max_train_steps 5"
    return train(
        "lora", folder, root / "out", f"{extra} --validation_steps 2 --validation_split 0.2 --seed 1", validate=True
    )


def test_the_report_in_a_browser(out, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)("Chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update" + (" --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else "")
    alone = Path(shutil.copy(out / "report.html", tmp_path))
    page = Page(
        succeed(browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", alone.as_uri()).stdout
    )
    names = [tag for tag, _ in page.tags]
    assert "script" not in names and names.count("svg") == 4
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert len(images) == 2 * 4 + 4  # Two prompts at steps 0, 2, 4 and 5, and the four training images.
    assert all(image.keys() == {"src", "alt"} and image["src"].startswith("data:image/jpeg") for image in images)
    for text in (
        HOSTILE,
        "<b>&.png",
        "untrained",
        "Held-out loss",
        "gradient checkpointing in 0 of 18",
        "load_lora_weights",
    ):
        assert text in page.text


def test_the_card(out):
    card = ModelCard.load(out / "README.md")
    page = Page(MarkdownIt().render(card.text))
    assert card.data["instance_prompt"] == HOSTILE and HOSTILE in page.text
    assert " ".join(tag for tag, _ in page.tags) == "h1 p ul li code li code code pre code h2 p img ul li li"


def test_a_prompt_that_starts_with_spaces_is_no_code_block(data):
    out = train("lora", data, "out", "--validation_prompt '    a toy' --trigger_word '    sks'", validate=True)
    tags = [tag for tag, _ in Page(MarkdownIt().render(ModelCard.load(out / "README.md").text)).tags]
    assert tags.count("pre") == 1  # The code that loads the result.


def test_the_report_is_refreshed_during_the_run(data, monkeypatch):
    seen, real = [], script("lora").compute_loss
    monkeypatch.setattr("train_utils.evaluation.report.REFRESH_SECONDS", -1)
    monkeypatch.setattr(
        script("lora"),
        "compute_loss",
        lambda *a, **k: seen.append(Path("out/report.html").read_text()) or real(*a, **k),
    )
    train("lora", data, "out")
    assert [re.search(r"Step (\d) of 3", page)[1] for page in seen] == ["0", "1", "2"]


def test_the_contact_sheet_shows_whole_captions_in_any_script(tmp_path, monkeypatch):
    folder, caption = make_dataset(tmp_path / "set"), f"un café, 赤いアヒル {HOSTILE}" + " and more" * 40
    (folder / "p0.png").rename(folder / "<b>é.png")
    (folder / "<b>é.txt").write_text(caption, encoding="utf-8")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(SystemExit):
        train("lora", folder, "~/out", "--dry_run")
    page = Page(Path("home/out/dry_run.html").read_text(encoding="utf-8"))
    assert caption in page.text and "<b>é.png" in page.text
    assert [attributes.keys() for tag, attributes in page.tags if tag in ("img", "script")] == [{"src", "alt"}] * 5


def test_a_label_stays_under_its_own_image():
    tile = Tile(Image.new("RGB", (TILE, TILE)), "W" * 60 + ".png", "1024x1024", "MMM WWW " * 50)
    sheet = np.array(as_image([tile]))
    assert sheet[GAP + TILE :].min() < 100
    assert (sheet[:, GAP + TILE + 1 :] == 225).all() and (sheet[-2:] == 225).all()
