"""notebooks/train_lora.ipynb in a real kernel, with stand-ins for Colab and Drive, and the library behind its cells."""

import ast
import json
import os
import re
import shutil
import signal
import site
import sys
import venv
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import nbformat
import psutil
import pytest
import torch
from playwright.sync_api import sync_playwright
from safetensors.torch import load_file

from train_utils import TrainingError, files
from train_utils.notebook import browser, commands, photos
from train_utils.notebook.chosen_file import chosen_file
from train_utils.notebook.commands import CellError
from train_utils.notebook.project import Project
from train_utils.options import parse_options
from train_utils.run.output_folder import read_record

from .kernels import errors_in, kernel, text_of
from .support import ROOT, assert_same_bits, script, succeed, train
from .test_make_dataset import save_tiny_qwen

NOTEBOOK = nbformat.read(ROOT / "notebooks" / "train_lora.ipynb", as_version=4)
CELLS = {cell.id: cell.source for cell in NOTEBOOK.cells if cell.cell_type == "code"}
ODD = 'it\'s "my" $HOME; {dog} & `id`'  # A name that any shell, or IPython's `!`, would mangle.
TRIGGER = "sks o'dog & (co)"
EDIT = f"{TRIGGER} on a <b>café</b> table"
STEPS = 15
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="Colab and Kaggle are Linux")


def project(**changes):
    settings = {"name": "my-dog", "recipe": "subject", "trigger": TRIGGER, "photos": "", "model": "pocket"}
    return Project(Path.cwd(), **settings | changes)


def with_captions(made):
    made.dataset.mkdir(parents=True)
    for stem in ("a", "b.c"):
        (made.dataset / f"{stem}.jpg").touch()
        (made.dataset / f"{stem}.txt").write_text(f"caption of {stem}\n")
    return made


@pytest.fixture
def started(monkeypatch):
    """The words of each command, which is not run."""
    calls = []
    monkeypatch.setattr(commands, "run", lambda _module, *words: calls.append(words))
    return calls


@pytest.mark.quick
def test_the_notebook_is_valid_plain_python_without_outputs():
    nbformat.validate(NOTEBOOK)
    for cell in NOTEBOOK.cells:
        if cell.cell_type == "code":
            assert ast.parse(cell.source).body and (cell.outputs, cell.execution_count) == ([], None)


@pytest.mark.quick
def test_the_cells_import_no_package_that_pip_may_have_replaced():
    code = "import sys; old = set(sys.modules); import train_utils.notebook.project; print(*set(sys.modules) - old)"
    imported = {name.split(".")[0] for name in succeed(sys.executable, "-c", code).stdout.split()}
    assert imported - sys.stdlib_module_names == {"train_utils"}


@pytest.mark.quick
@pytest.mark.parametrize("recipe", ["subject", "style"])
def test_the_default_settings_train_sdxl_in_fp16_with_few_checkpoints(recipe, started):
    settings = {}
    exec(CELLS["settings"], settings)
    with_captions(project(recipe=recipe, model=settings["MODEL"])).train(settings["TRAINING_FLAGS"])
    opts = parse_options(script("lora").Options, started[0])
    assert opts.pretrained_model_name_or_path == script("lora").Options().pretrained_model_name_or_path
    assert (opts.mixed_precision, opts.score, opts.trigger_word) == ("fp16", recipe == "subject", TRIGGER)
    assert (opts.checkpointing_steps, opts.checkpointing_minutes, opts.checkpoints_total_limit) == (200, 0, 2)
    assert (opts.cache_dir, opts.encoding_cache_dir) == (None, None)  # So on the runtime's own disk.


@pytest.mark.quick
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: project(name="../dog"), "NAME takes"),
        (lambda: project(name=""), "NAME takes"),
        (lambda: project(recipe="dog"), "RECIPE is"),
        (lambda: project(photos="nowhere").make_captions(), "there is no .*nowhere"),
        (lambda: project(photos=__file__).make_captions(), "cannot be unpacked"),
        (lambda: project().make_captions(), "Set PHOTOS"),
        (lambda: project().train("--rank 8"), "TRAINING_FLAGS is a list"),
        (lambda: project().train(), "no captions yet"),
        (lambda: project().show_report(), "no report yet"),
    ],
)
def test_a_wrong_setting_or_order_is_named_and_writes_nothing(action, message):
    with pytest.raises(CellError, match=message):
        action()
    assert list(Path().iterdir()) == []


@only_linux
@pytest.mark.quick
def test_a_runtime_without_a_gpu_is_told_at_once_and_does_not_train_sdxl(started, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setenv("PATH", str(tmp_path))
    made = with_captions(project(model="someone/sdxl"))
    assert "has no GPU" in capsys.readouterr().out
    with pytest.raises(CellError, match="has no GPU"):
        made.train()
    Path("nvidia-smi").touch(0o755)
    made.train()
    assert len(started) == 1


@pytest.mark.quick
def test_other_settings_cannot_resume_an_earlier_lora(started):
    made = with_captions(project())
    made.train()
    project(trigger="sks cat")  # Nothing is trained yet.
    (made.output_dir / "checkpoint-200").mkdir(parents=True)
    with pytest.raises(CellError, match="trained with PHOTOS = '', MODEL = 'pocket'.*another NAME"):
        project(photos="cats", model="other")
    assert project(name="my-cat", photos="cats").folder != project().folder


@pytest.mark.quick
def test_captions_are_listed_as_they_are_edited_and_a_wrong_name_changes_none(capsys):
    made = with_captions(project())
    with pytest.raises(CellError, match="has no ../x.jpg. Its images are: a.jpg, b.c.jpg"):
        made.edit_captions({"a.jpg": "lost", "../x.jpg": "elsewhere"})
    made.edit_captions({"b.c.jpg": EDIT})
    assert ast.literal_eval(f"{{{capsys.readouterr().out}}}") == {"a.jpg": "caption of a", "b.c.jpg": EDIT}
    assert (made.dataset / "b.c.txt").read_text("utf-8") == f"{EDIT}\n"


@pytest.mark.quick
@pytest.mark.parametrize(("uploaded", "message"), [([], "Nothing was"), (["a.jpg", "cut.zip"], "cut.zip cannot be")])
def test_a_failed_upload_is_asked_for_again(uploaded, message, monkeypatch):
    monkeypatch.setattr(browser, "upload", lambda folder: [(folder / name).touch() for name in uploaded])
    with pytest.raises(CellError, match=message):
        photos.upload_to(Path("photos"))
    assert not Path("photos").exists()


@only_linux
@pytest.mark.quick
@pytest.mark.parametrize(("kind", "size"), [("fuse.drive", 0), ("ext4", 7)])
def test_only_on_drive_a_checkpoint_is_emptied_before_it_goes_to_the_trash(kind, size, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint=tmp_path, fstype=kind)])
    monkeypatch.setattr(shutil, "rmtree", lambda folder: folder.rename("trash"))
    Path("checkpoint-1").mkdir()
    for name in ("checkpoint-1/state", "kept"):
        Path(name).write_text("weights")
    Path("checkpoint-1/link").symlink_to(tmp_path / "kept")
    files.remove(Path("checkpoint-1"))
    assert (Path("trash/state").stat().st_size, Path("kept").read_text()) == (size, "weights")


def test_the_file_is_the_chosen_snapshot_or_else_the_last_weights(data):
    with pytest.raises(TrainingError, match="holds no LoRA yet"):
        chosen_file(Path("out"))
    out = train("lora", data, "out", "--snapshot_steps 1 --output_name dog")
    assert chosen_file(out) == out / "dog.safetensors"
    for entry in read_record(out).files("result"):
        (out / entry.path).unlink()
    assert chosen_file(out) == out / "snapshots" / "dog-000003.safetensors"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(read_record(out)), "choice", lambda _: {"step": 2})
        assert chosen_file(out) == out / "snapshots" / "dog-000002.safetensors"


@only_linux
@pytest.mark.quick
@pytest.mark.parametrize(
    ("ending", "message"), [("raise SystemExit(2)", "for the reason above"), ("os.kill(os.getpid(), 9)", "want of RAM")]
)
def test_a_failed_command_stops_the_cell_after_its_output(ending, message, tmp_path, monkeypatch, capsys):
    Path("failing.py").write_text(f"import os, sys\nprint(sys.argv[1] + 'é' * 5000, file=sys.stderr)\n{ending}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(CellError, match=message):
        commands.run("failing", ODD)
    assert capsys.readouterr().out == f"{ODD}{'é' * 5000}\n"


@pytest.mark.slow
def test_the_framed_report_works_and_leaves_the_notebook_alone(reference):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)("Chromium is not installed")
    report = (reference(validate=True) / "report.html").read_text("utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        page.set_content(f"<body>{browser.framed(report)}<h2>Next cell</h2>")
        inside = page.frame_locator("iframe")
        border = "element => getComputedStyle(element).borderBottomWidth"
        assert (inside.locator("h2").first.evaluate(border), page.locator("h2").evaluate(border)) == ("1px", "0px")
        assert page.evaluate("document.querySelector('iframe').contentDocument") is None

        inside.get_by_text("The dataset's own page").click()  # It is out of reach, so the report stays.
        inside.locator("#grid a").last.click()
        shown = inside.locator("#viewer figure:visible img[src^='data:']")
        assert shown.evaluate("image => image.decode().then(() => image.naturalWidth)") == 64


# The notebook itself.


def copy_scripts(folder):
    for name in ("train_utils", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(path, folder)
    return folder


def zip_photos(data, path):
    """As a Mac packs them, and without captions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for image in data.glob("*.png"):
            archive.write(image, f"my dog/{image.name}")
            archive.writestr(f"__MACOSX/my dog/._{image.name}", "junk")
    return path


@contextmanager
def runtime(content, **variables):
    """A new machine, with this environment's packages but not our scripts, an empty cache and no network."""
    disk = Path("disk").absolute()
    shutil.rmtree(disk, ignore_errors=True)
    venv.create(disk, symlinks=True)
    (next(disk.glob("lib/*/site-packages")) / "preinstalled.pth").write_text("\n".join(site.getsitepackages()))
    startup = content / ".ipython" / "profile_default" / "startup"
    startup.mkdir(parents=True)
    (startup / "colab.py").write_text("import google.colab")
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "HF_HOME": str(disk / "cache")}  # pip reads 0 as on.
    standins = {"PYTHONPATH": str(ROOT / "tests" / "colab_standin"), "STANDIN_DRIVE": str(content / "drive")}
    with kernel(content, disk / "bin" / "python", TMPDIR=str(disk), **offline, **standins, **variables) as cells:
        yield cells


def with_settings(**values):
    """The notebook's cells, with these lines of the settings changed."""
    source = CELLS["settings"]
    for name, value in values.items():
        source, count = re.subn(rf"(?m)^{name} = .*", f"{name} = {value!r}".replace("\\", r"\\"), source)
        assert count == 1
    return CELLS | {"settings": source}


def run_until(last, cells, sources):
    """Run the cells from the top to `last`, and return what each has printed."""
    names = list(sources)[: list(sources).index(last) + 1]
    return {name: cells.printed(sources[name]) for name in names}


def page_in(outputs):
    (shown,) = (output.data["text/html"] for output in outputs if output.output_type == "display_data")
    return shown


def captions_in(folder):
    return {path.name: path.read_text("utf-8") for path in (folder / "dataset").glob("*.txt")}


def lose_the_runtime(content):
    """Only Drive's content is left: without its files' times, and with the newest checkpoint not fully uploaded."""
    shutil.copytree(content / "drive", "cloud", copy_function=shutil.copyfile)
    shutil.rmtree(content)
    content.mkdir()
    run = Path("cloud").rename(content / "cloud") / "MyDrive" / "sdxl-lora" / "my-dog" / "run"
    *_, before, newest = sorted(run.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    next(newest.glob("state-*")).unlink()
    assert (run / ".training.lock").exists() and not (run / "my-dog.safetensors").exists()
    return before.name


@only_linux
@pytest.mark.slow
def test_the_notebook_on_colab_survives_a_lost_runtime_and_equals_an_undisturbed_one_on_kaggle(data, dinov2, tmp_path):
    save_tiny_qwen("qwen")
    scripts = copy_scripts(tmp_path / "input" / f"scripts {ODD}")
    flags = f"--resolution 64 --max_train_steps {STEPS} --checkpointing_steps 3 --snapshot_steps 5 --validation_steps 5"
    flags += " --rank 4 --learning_rate 1e-3 --mixed_precision no --validation_inference_steps 2 --score_draft_steps 2"
    shared = {
        "TRIGGER": TRIGGER,
        "MODEL": "pocket",
        "CAPTION_FLAGS": ["--caption_model", str(tmp_path / "qwen")],
        "TRAINING_FLAGS": [*flags.split(), "--score_model", dinov2, "--score_prompt_model", "none"],
    }

    working = tmp_path / "working"
    packed = zip_photos(data, tmp_path / "input" / f"{ODD}.zip")
    sources = with_settings(SCRIPTS=str(scripts), PHOTOS=str(packed), **shared)
    with runtime(working, KAGGLE_KERNEL_RUN_TYPE="Interactive") as cells:
        run_until("report", cells, sources)
        link = page_in(cells.run(sources["download"]))
        assert str(tmp_path / "disk") in cells.printed("import train_utils; print(train_utils.__file__)")
        assert cells.printed("print('torch' in sys.modules)") == "False\n"
    undisturbed = working / "sdxl-lora" / "my-dog"
    choice = json.loads((undisturbed / "run" / "best.json").read_text())["file"]
    linked = working / re.search('href="(.*?)"', link)[1]
    assert_same_tensors(linked, undisturbed / "run" / choice)
    assert [caption[: len(TRIGGER)] for caption in captions_in(undisturbed).values()] == [TRIGGER] * 5
    assert not (scripts / "build").exists()

    content = tmp_path / f"content {ODD}"
    zip_photos(data, content / "to-upload" / "photos.zip")
    shutil.make_archive(content / "cloud" / "MyDrive" / "the scripts", "zip", scripts.parent, scripts.name)
    sources = with_settings(SCRIPTS="the scripts.zip", **shared)
    folder = content / "drive" / "MyDrive" / "sdxl-lora" / "my-dog"
    with runtime(content) as cells:
        run_until("edits", cells, sources)
        cells.signal_when((folder / "run" / "checkpoint-6").exists, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="Kernel died"):
            cells.run(sources["train"])
    checkpoint = lose_the_runtime(content)
    shutil.rmtree("qwen")  # With `to-upload` gone too, a second upload or captioning would fail.

    with runtime(content) as cells:
        run_until("edits", cells, sources)
        cells.press_stop_when(lambda: (folder / "run" / "checkpoint-9" / "state.json").exists())
        stopped = cells.run(sources["train"])
        assert f"Resuming from {folder / 'run' / checkpoint}\n" in text_of(stopped)
        assert errors_in(stopped) == ["CellError"] and re.search(r"checkpoint-\d+ is saved", text_of(stopped))
        assert "will differ" not in text_of(stopped) + cells.printed(sources["train"])
        report = page_in(cells.run(sources["report"]))
        cells.printed(sources["download"])
        assert "nothing is trained" in run_until("download", cells, sources)["train"]
        if copy := os.environ.get("EXECUTED_NOTEBOOK"):
            nbformat.write(cells.client.nb, copy)

    assert_same_bits(folder / "run", undisturbed / "run")
    assert captions_in(folder) == captions_in(undisturbed)
    (downloaded,) = (content / "downloads").iterdir()
    assert_same_tensors(downloaded, linked)
    assert report.startswith("<iframe ") and f"Step {STEPS} of {STEPS}" in report
    assert sorted(path.name for path in (folder / "run").glob("checkpoint-*")) == ["checkpoint-12", "checkpoint-15"]
    assert {path.name for path in folder.iterdir()} == {"dataset", "photos", "run", "settings.json"}


def assert_same_tensors(first, second):
    torch.testing.assert_close(load_file(first), load_file(second), rtol=0, atol=0)
