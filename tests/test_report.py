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
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from train_utils.checks.contact_sheet import GAP, TILE, Tile, as_image
from train_utils.export.card import as_markdown_text

from .support import is_probe, make_dataset, script, skip_probes, train
from .test_properties import seeded
from .test_scores import scored_photos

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
    extra += " --tolerate unused_prompt"
    return train(
        "lora", folder, root / "out", f"{extra} --validation_steps 2 --validation_split 0.2 --seed 1", validate=True
    )


@pytest.fixture
def page():
    """It fails on any script error, refusal by the page's policy, or request for anything but a file."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)("Chromium is not installed")
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(viewport={"width": 1400, "height": 900})
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        yield page
    assert faults == []


def shown(page):
    """The viewer's images, once loaded: the file's name or the kind of address, and the first line below it."""
    page.wait_for_timeout(100)
    figures = page.locator("#viewer figure:visible").all()
    for figure in figures:
        expect(figure.locator("img")).not_to_have_js_property("naturalWidth", 0)
    sources = (figure.locator("img").get_attribute("src") for figure in figures)
    names = ("data" if source.startswith("data:") else source.rpartition("/")[2] for source in sources)
    return [(name, figure.inner_text().splitlines()[0]) for name, figure in zip(names, figures, strict=True)]


@pytest.mark.slow
def test_the_report_alone_in_a_browser(out, page):
    page.goto(Path(shutil.copy(out / "report.html", ".")).resolve().as_uri())
    assert page.title() == "out" and page.locator("script").count() == 1 and page.locator("svg").count() == 4
    assert page.locator("#grid img").count() == 2 * 4  # Two prompts at steps 0, 2, 4 and 5.
    text = page.locator("body").inner_text()
    assert "<b>&.png" not in text
    for words in (HOSTILE, "Held-out loss", "gradient checkpointing in 0 of 18", "load_lora_weights"):
        assert words in text
    assert [heading.split("\n") for heading in page.locator("th.weights").all_inner_texts()] == [
        ["base model"],
        *([f"step {step}", f"snapshots/out-00000{step}.safetensors"] for step in (2, 4, 5)),
    ]
    page.locator("#grid a").last.click()
    assert shown(page) == [("data", "step 5")]
    assert page.locator("#viewer p").inner_text() == f"{HOSTILE} (seed 1)" and page.title() == "out"


@pytest.mark.slow
def test_the_report_links_to_the_datasets_page(out, page):
    page.goto((out / "report.html").resolve().as_uri())
    page.get_by_text("The dataset's own page").click()
    text = page.locator("body").inner_text()
    assert page.title() == "The dataset" and page.locator("script").count() == 0
    assert "<b>&.png" in text and HOSTILE in text and str(out) in text


@pytest.mark.slow
def test_enlarging_stepping_and_comparing(out, page):
    page.goto((out / "report.html").as_uri())
    page.locator("#grid a").nth(1).click()
    assert shown(page) == [("step-000002-p0-0.png", "step 2")]
    assert page.locator("#viewer img:visible").bounding_box()["height"] > 700
    for key in ("ArrowLeft", "ArrowLeft", "c", "ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    assert shown(page) == [("step-000000-p1-0.png", "base model"), ("step-000004-p1-0.png", "step 4")]
    page.get_by_text("Stop comparing").click()
    page.get_by_text("Later").click()
    assert shown(page) == [("step-000005-p1-0.png", "step 5")]
    page.keyboard.press("Escape")
    expect(page.locator("#viewer")).to_be_hidden()


@pytest.mark.slow
def test_a_copy_is_shown_beside_its_training_image(page, dinov2):
    report = scored_photos(dinov2)
    page.goto(Path("report.html").resolve().as_uri())
    assert page.locator(".choice").inner_text() == str(report.choice)
    assert page.locator("th.chosen b").inner_text() == "subject" and page.locator("svg").count() == 3
    assert page.locator("[data-copies]").count() == 4 and page.locator(".pair").count() == 2
    page.locator("[data-copies] a").first.click()
    assert shown(page) == [("copies-0.png", "copies"), ("training-1.jpg", "training image 1")]
    assert report.scorer.examples[0].name == "00.jpg"


@pytest.mark.slow
def test_a_running_report_reloads_but_not_under_the_viewer(out, page):
    Path("report.html").write_text((out / "report.html").read_text().replace("<body>", '<body data-running="true">'))
    page.clock.install()
    page.goto(Path("report.html").resolve().as_uri())
    page.locator("#grid a").first.click()
    page.clock.run_for(120_000)
    expect(page.locator("#viewer")).to_be_visible()
    page.keyboard.press("Escape")
    with page.expect_navigation():
        page.clock.fast_forward(70_000)


def test_the_card(out):
    card = ModelCard.load(out / "README.md")
    page = Page(MarkdownIt().render(card.text))
    assert card.data["instance_prompt"] == HOSTILE and HOSTILE in page.text
    assert " ".join(tag for tag, _ in page.tags) == (
        f"h1 p ul li code li code code p pre code h2 ul {'li code ' * 16}h2 p img ul li li"
    )


@pytest.mark.quick
@seeded
@given(st.text("a1 .):;?!('-[]<>*_`#&/\\", min_size=1).filter(str.strip))
def test_any_text_in_a_card_renders_as_itself(text):
    page = Page(MarkdownIt().render(as_markdown_text(text)))
    assert [tag for tag, _ in page.tags] == ["p"] and page.text.strip() == " ".join(text.split())


@pytest.mark.quick
def test_prose_in_a_card_stays_readable():
    prose = "My slider-lora (it's new) goes towards: old. Why? So!"
    assert as_markdown_text(prose) == prose


def test_a_prompt_that_starts_with_spaces_is_no_code_block(data):
    out = train("lora", data, "out", "--validation_prompt '    a toy' --trigger_word '    sks'", validate=True)
    tags = [tag for tag, _ in Page(MarkdownIt().render(ModelCard.load(out / "README.md").text)).tags]
    assert tags.count("pre") == 1  # The code that loads the result.


def test_the_report_is_refreshed_during_the_run(data, monkeypatch):
    skip_probes(monkeypatch)
    seen, real = [], script("lora").compute_loss
    monkeypatch.setattr("train_utils.evaluation.report.REFRESH_SECONDS", -1)

    def compute_loss(model, batch, **kwargs):
        if not is_probe(batch):
            seen.append(Path("out/report.html").read_text())
        return real(model, batch, **kwargs)

    monkeypatch.setattr(script("lora"), "compute_loss", compute_loss)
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
