"""The docs, the example configs and the installed package do what they say."""

import argparse
import inspect
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from diffusers import DDPMScheduler

import tasks
from docs import make_options
from train_utils.options import parse_options
from train_utils.options.parser import given_names
from train_utils.options.specs import specs_of

from .support import (
    ACCELERATE,
    METHODS,
    ROOT,
    SCRIPTS,
    diffusers_flags,
    edited,
    encoded,
    flags_for,
    from_kohya,
    metrics,
    pipeline,
    recipe,
    script,
    succeed,
    train,
    without_comments,
)

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NAME_OF = {module.replace(".", "/"): name for name, module in METHODS.items()}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


COMMANDS = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


class Parsed(BaseException):
    pass


@pytest.mark.parametrize("line", COMMANDS)
def test_every_command_in_the_docs_parses(line, monkeypatch):
    words = shlex.split(line, comments=True)
    if words[:2] == ["python", "tasks.py"]:
        assert words[2] in tasks.TASKS
        return
    words = ["train_sdxl_lora.py" if word == "~/my_lora.py" else word for word in words]
    if words[0] in ("pip", "cp", "source"):  # Other tests run these.
        assert words[:2] in (
            ["pip", "install"],
            ["cp", "train_sdxl_lora.py"],
            ["source", ".venv/bin/activate"],
        )
        return
    if words[:2] == ["accelerate", "launch"]:
        launch = launch_command_parser().parse_args(words[2:])
        assert launch.config_file is None or (ROOT / launch.config_file).exists()
        words = [launch.training_script, *launch.training_script_args]
    if words[:2] == ["python", "-m"] and words[2].endswith("_standin"):
        words = words[3:]
    if words[:2] == ["python", "-m"]:
        if words[2] == "docs.make_options":
            return
        if words[2] == "train_utils.testing":  # It takes a script and its flags.
            words = words[3:]
        elif words[2] == "train_utils.from_kohya":
            Path("kohya.toml").touch()
            Path("data.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'a'")
            from_kohya(words[3:])
            words = ["train_sdxl_lora.py", "--config", words[3]]
    if words[:2] == ["python", "-m"]:
        real = argparse.ArgumentParser.parse_known_args

        def parse_then_stop(parser, *args, **kwargs):
            monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", real)
            raise Parsed(real(parser, *args, **kwargs)[1])

        monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_then_stop)
        monkeypatch.setattr(sys, "argv", words[2:])
        with pytest.raises(Parsed) as parsed:
            runpy.run_module(words[2], run_name="__main__")
        words = parsed.value.args[0]  # What is left over must be a script and its flags.
        if not words:
            return
    start = next(index for index, word in enumerate(words) if word.removesuffix(".py") in NAME_OF)
    for run in map(Path, ("my-lora", "my-net")):
        run.mkdir()
        (run / "config.toml").touch()
    shutil.copytree(ROOT / "configs", "configs")
    Path("mine.toml").touch()
    parse_options(script(NAME_OF[words[start].removesuffix(".py")]).Options, words[start + 1 :])


@pytest.mark.parametrize("text", [block for page in PAGES for block in blocks(page, "toml")])
def test_every_config_in_the_docs_parses(text):
    Path("a.toml").write_text(text)
    assert given_names(parse_options(script("lora").Options, ["--config", "a.toml"])) == tomllib.loads(text).keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text())
    for file, anchor in targets:
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_options_page_is_current():
    assert (ROOT / "docs" / "options.md").read_text() == make_options.page()


def test_every_changed_default_is_listed():
    table = (ROOT / "docs" / "from-diffusers.md").read_text().split("## Changed")[1]
    for row in diffusers_flags():
        default = specs_of(script(NAME_OF[row["script"][:-3]]).Options)[row["flag"][2:]].default
        theirs = row["diffusers_default"] or "False"
        is_same = (
            float(theirs) == default if re.fullmatch(r"[-\d.e]+", theirs) else theirs.lower() == str(default).lower()
        )
        assert is_same or (theirs, default) == ("None", ()) or f"`{row['flag']}`" in table, row


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "configs").glob("*.toml")))
def test_an_example_config_trains(name, data):
    kind = "dreambooth" if name == "subject" else "lora"
    rate = "--learning_rate 1" if name == "prodigy" else ""  # In place of the tests' usual one.
    assert None not in metrics(train(kind, data, "out", f"--config {name} {rate}", validate=True), "loss")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's packaged files."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "train_utils", folder / "train_utils", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "configs", folder / "configs")
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(path, folder)
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        succeed("git", *step.split(), cwd=folder)
    return folder


def install(what):
    options = ["--no-deps", "--no-build-isolation", "--no-index"]
    succeed(sys.executable, "-m", "pip", "install", *options, "--target", "site", what)
    assert {path.stem for path in Path("site/bin").iterdir()} == set(SCRIPTS.values())
    return {"PYTHONPATH": str(Path("site").resolve())}


@pytest.mark.slow
def test_a_wheel_installs_the_scripts_and_the_demo_runs_elsewhere(source):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", source)
    short = ["--config", "subject", "--max_train_steps", 2, "--validation_inference_steps", 2]
    succeed(*ACCELERATE, "--num_processes", 1, "-m", "train_sdxl_lora", *short, env=install(next(Path().glob("*.whl"))))
    assert "Rank: `32`" in Path("demo-output/lora/README.md").read_text()  # The recipe's.
    assert Path("demo-output/lora/report.html").exists()


@pytest.mark.slow
def test_a_git_url_installs_the_commands_and_the_walkthrough_works_outside_the_repo(source, data, monkeypatch):
    env = install(f"git+{source.as_uri()}")
    assert "Buckets and crops:" in succeed("site/bin/train_sdxl_controlnet", "--help", env=env).stdout
    copy = edited("lora", recipe("A column, and validation inputs"))
    folder = shutil.copytree(data, Path("photos").resolve())
    (folder / "metadata.csv").write_text("file_name,quality\np0.png,0.5\n")
    succeed(sys.executable, copy, *flags_for("lora", folder, "out", "--quality_power 2", validate=True), env=env)

    (batch,), pipe = encoded(folder).batches(1), pipeline()
    noise, timesteps = batch.noise(), (1000 * batch.uniform("timestep")).long()
    noisy = DDPMScheduler.from_config(pipe.scheduler.config).add_noise(batch.latents, noise, timesteps)
    added = {"text_embeds": batch.text.pooled, "time_ids": torch.tensor([[512, 512, 0, 0, 64, 64]])}
    prediction = pipe.unet(noisy, timesteps, batch.text.states, added_cond_kwargs=added).sample
    assert metrics("out", "loss")[0] == pytest.approx(0.25 * (prediction - noise).abs().mean().item(), rel=1e-4)


@pytest.mark.quick
def test_the_walkthrough_shows_the_scripts_own_lines():
    def lines(code):
        return [line.strip() for line in without_comments(code).splitlines() if line.strip()]

    *of_main, of_loss = map(lines, blocks(ROOT / "docs" / "walkthrough.md", "python"))
    assert sum(of_main, []) == lines(inspect.getsource(script("lora").main))[1:]
    assert of_loss == lines(inspect.getsource(script("lora").compute_loss))[2:]
