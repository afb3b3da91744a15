"""Translate a recipe for kohya's sd-scripts into a config, and print the command that trains with it.

python -m train_utils.from_kohya mine.toml sdxl_train_network.py --config_file kohya.toml --dataset_config data.toml
python -m train_utils.from_kohya mine.toml accelerate launch sdxl_train.py --train_data_dir img --resolution 1024
python -m train_utils.from_kohya mine.toml someones_lora.safetensors --train_data_dir img
"""

import argparse
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import tomli_w

from ...console import say, shell_command
from ...errors import TrainingError
from ...files import check_path, write_text
from .command import read_recipe
from .settings import Report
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
    parser.add_argument("command", nargs=argparse.REMAINDER, help="kohya's command as typed, or a LoRA and more flags.")
    return parser


def _lines(texts: Iterable[str]) -> str:
    """A header or config may come from anyone, so nothing in it gets to move the cursor."""
    printable = ("".join(c if c.isprintable() else " " for c in text) for text in dict.fromkeys(texts))
    wrap = textwrap.TextWrapper(116, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrap.fill, printable))


def _account(report: Report) -> str:
    sections = {
        "Translated": [", ".join(report.translated)],
        "No effect on the trained weights": [f"{', '.join(own)}: {why}" for why, own in report.no_effect.items()],
        "Note": report.notes,
    }
    return "\n".join(f"{title}:\n{_lines(texts)}" for title, texts in sections.items() if any(texts))


def _command(translation: Translation, launcher: list[str], path: Path) -> str:
    start = ["accelerate", "launch", *launcher] if launcher else ["python"]
    script = [translation.script] if Path(translation.script).exists() else ["-m", Path(translation.script).stem]
    words = [*start, *script, "--config", str(path), *translation.flags]
    missing = [flag for flag, keys in STILL_NEEDED.items() if not keys & translation.config.keys()]
    return " ".join([shell_command(words), *missing])


def main(argv: Sequence[str] | None = None) -> None:
    args, report = _parser().parse_args(argv), Report()
    if (path := check_path("the new config", args.output)).suffix.lower() != ".toml":
        raise TrainingError(f"the first argument names the config to write, such as mine.toml; not {path}", exit_code=2)
    if path.exists():
        raise TrainingError(f"{path} exists already; the first argument names a new file for the translation")
    recipe = read_recipe(args.command, report)
    translation = translate(recipe)
    if problems := list(dict.fromkeys(report.problems)):
        count = "this problem" if len(problems) == 1 else f"these {len(problems)} problems"
        raise TrainingError(f"nothing is written, because of {count}:\n{_lines(problems)}", exit_code=2)
    heading = f"# For {translation.script}. Translated from kohya's sd-scripts, with its defaults spelt out.\n"
    write_text(path, heading + tomli_w.dumps(translation.config))
    say(_account(report))
    say(f"Wrote {path}. Train with:\n  {_command(translation, recipe.launcher, path)}")
