"""Translate a recipe for kohya's sd-scripts into a config, and print the command that trains with it.

python -m train_utils.from_kohya mine.toml sdxl_train_network.py --config_file kohya.toml --dataset_config data.toml
python -m train_utils.from_kohya mine.toml accelerate launch sdxl_train.py --train_data_dir img --resolution 1024
python -m train_utils.from_kohya mine.toml preset.json --train_data_dir img
python -m train_utils.from_kohya mine.toml someones_lora.safetensors --train_data_dir img --skip color_aug

A file may be kohya's TOML, a preset of its GUI or of Civitai's trainer, the TOML of LoRA Easy Training Scripts, a LoRA
that kohya trained, or a .bat, .ps1 or .sh file, which is never run. Any of kohya's flags after it override it.
At the end, --skip KEY [KEY ...] leaves settings out, wherever they come from.
"""

import argparse
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import tomli_w

from ...console import say, shell_command
from ...errors import TrainingError
from ...files import check_path, write_text
from .forms.reading import read_recipe
from .settings import Problem, Report
from .translation import Translation, translate

STILL_NEEDED = {  # What a run cannot do without, and the keys that give it.
    "--pretrained_model_name_or_path MODEL.safetensors": {"pretrained_model_name_or_path"},
    "--train_data_dir FOLDER": {"train_data_dir", "subsets"},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m train_utils.from_kohya",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("output", metavar="NEW.toml", help="The config to write.")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="kohya's command as typed, or a file and more flags.")
    return parser


def _split_off_skips(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return kohya's words, and the keys that follow any `--skip` among them."""
    command: list[str] = []
    skip: list[str] = []
    is_skipping = False
    for word in words:
        if word.startswith("--"):
            is_skipping = word.partition("=")[0] == "--skip"
        if is_skipping:
            skip += word.removeprefix("--skip").lstrip("=").replace(",", " ").split()
        else:
            command.append(word)
    return command, skip


def _attempt(command: list[str], skip: list[str]) -> tuple[Translation, Report]:
    report = Report(skip)
    translation = translate(read_recipe(command, report), report)
    return translation, report


def _lines(texts: Iterable[str]) -> str:
    """A recipe may come from anyone, so nothing in it gets to move the cursor."""
    wrapper = textwrap.TextWrapper(116, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    lines = []
    for text in dict.fromkeys(texts):
        printable = "".join(character if character.isprintable() else " " for character in text)
        lines.append(wrapper.fill(printable))
    return "\n".join(lines)


def _refusal(command: list[str], skip: list[str], problems: list[Problem]) -> TrainingError:
    """Name every problem, and the flag that goes on without them.

    Leaving one setting out can uncover another, so the flag is tried before it is offered.
    """
    texts = [problem.text for problem in problems]
    keys: list[str] = []
    while new_keys := [problem.key for problem in problems if problem.key and problem.key not in skip + keys]:
        keys += dict.fromkeys(new_keys)
        problems = _attempt(command, skip + keys)[1].problems
        texts += [problem.text for problem in problems]

    count = len(set(texts))
    cause = "this problem" if count == 1 else f"these {count} problems"
    message = f"nothing is written, because of {cause}:\n{_lines(texts)}"
    if keys:
        way_on = "Put the others right, and to leave these out," if problems else "To go on without these settings,"
        message += f"\n{way_on} add this at the end of the command:\n  --skip {' '.join(keys)}"
    return TrainingError(message, exit_code=2)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _account(report: Report) -> str:
    notes = list(report.notes)
    if absent := sorted(report.skip.difference(report.skipped)):
        notes.append(f"--skip names {_listed(absent)}, which the recipe does not have.")
    sections = {
        "Translated": [_listed(report.translated)],
        "No effect on the trained weights": [f"{_listed(names)}: {why}" for why, names in report.no_effect.items()],
        "Skipped, so the run may differ from the recipe's": [_listed(report.skipped)],
        "Note": notes,
    }
    return "\n".join(f"{title}:\n{_lines(texts)}" for title, texts in sections.items() if any(texts))


def _heading(translation: Translation, report: Report) -> str:
    heading = f"# For {translation.script}. Translated from kohya's sd-scripts, with its defaults spelt out.\n"
    if report.skipped:
        heading += f"# Skipped from the recipe: {_listed(report.skipped)}\n"
    return heading


def _training_command(translation: Translation, path: Path) -> str:
    words = ["accelerate", "launch", *translation.launcher] if translation.launcher else ["python"]
    script = Path(translation.script)
    words += [script.name] if script.exists() else ["-m", script.stem]
    words += ["--config", str(path), *translation.flags]
    missing = [flag for flag, keys in STILL_NEEDED.items() if keys.isdisjoint(translation.config)]
    return " ".join([shell_command(words), *missing])


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    path = check_path("the new config", args.output)
    if path.suffix.lower() != ".toml":
        raise TrainingError(f"the first argument names the config to write, such as mine.toml; not {path}", exit_code=2)
    if path.exists():
        raise TrainingError(f"{path} exists already; the first argument names a new file for the translation")

    command, skip = _split_off_skips(args.command)
    translation, report = _attempt(command, skip)
    if report.problems:
        raise _refusal(command, skip, report.problems)

    write_text(path, _heading(translation, report) + tomli_w.dumps(translation.config))
    say(_account(report))
    say(f"Wrote {path}. Train with:\n  {_training_command(translation, path)}")
