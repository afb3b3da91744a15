"""Check a training script, such as your own copy, in seconds and without data, network or GPU.

python -m train_utils.testing my_script.py [the script's flags]

It trains for a few steps on the pocket model, with the data of the script's demo unless the flags give other data.
"""

import io
import json
import logging
import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import chdir, closing, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from .adapters.stored import KOHYA_FILE, LORA_FILE, PEFT_FOLDER
from .console import advice_for, clear_errors, say
from .errors import TrainingError, summary
from .evaluation.validation_images import image_name
from .export.card import loading_code
from .formats.checkpoint import Checkpoint
from .options import ClassOptions, TrainOptions
from .options.specs import optional_group, specs_of
from .options.trial import POCKET, POCKET_RESOLUTION, names_other_weights
from .private import accelerate_private
from .run import Run
from .run.guide import EXTRA_FILE, MODEL_FILE, SINGLE_FILE

__all__ = ["SmokeTestFailure", "smoke_test"]

EXPORTS = (LORA_FILE, KOHYA_FILE, f"{PEFT_FOLDER}/*", "embeddings/*", MODEL_FILE, "unet", SINGLE_FILE, EXTRA_FILE)
HALFWAY, LAST_STEP = 2, 4
UNLESS_GIVEN = {  # They suit a run of a few steps.
    "train_batch_size": 2,
    "max_train_samples": 8,
    "lr_warmup_steps": 0,
    "num_validation_images": 1,
    "validation_inference_steps": 2,
}
ALWAYS = {  # Whatever the flags or a config say, since those may be meant for a real run.
    "pretrained_model_name_or_path": POCKET,
    "resolution": POCKET_RESOLUTION,
    "device": "cpu",
    "max_train_steps": LAST_STEP,
    "checkpointing_steps": HALFWAY,
    "checkpointing_minutes": 0,
    "checkpoints_total_limit": LAST_STEP,
    "report_to": "none",
    "push_to_hub": False,
    "score": False,
    "dry_run": False,
}


class SmokeTestFailure(TrainingError, AssertionError):
    """Its message says which check failed, and what to look at in the script."""


def smoke_test(script: str | os.PathLike[str], *flags: object) -> None:
    """Run `script` with `flags` in this process, and again from its halfway checkpoint, in a temporary folder.

    Raises `SmokeTestFailure` unless the loss is finite, the weights move, the resumed run equals the unbroken one,
    validation makes an image and the export loads.
    """
    path = Path(script).expanduser()
    if not path.is_file():
        raise SmokeTestFailure(f"there is no script {path.absolute()}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        unbroken, resumed = Path(scratch, "unbroken"), Path(scratch, "resumed")
        words = [*_as_flags(UNLESS_GIVEN), *map(str, flags), *_as_flags(ALWAYS)]
        words += _as_flags({"encoding_cache_dir": Path(scratch, "cache")})

        try:
            script_names = _run(path, words, unbroken)
        except SmokeTestFailure:
            _check_losses(_logged_steps(unbroken))  # The cause says more than the stop that follows from it.
            raise
        _check_learning(unbroken)
        _check_image(unbroken)
        _check_export(unbroken, script_names)

        _run(path, words, resumed, unbroken / f"checkpoint-{HALFWAY}")
        _check_resuming(unbroken, resumed)


def _as_flags(values: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]


@contextmanager
def _confined(output_dir: Path) -> Iterator[None]:
    """Keeps a script from the user's own folders and from real models. Flags cannot, since scripts differ in theirs."""
    check_options, start_run = TrainOptions.__post_init__, Run.__init__

    def confine(opts: TrainOptions) -> None:
        changes: dict[str, Any] = dict.fromkeys(filter(names_other_weights, specs_of(type(opts))))
        if optional_group(ClassOptions, opts).class_data_dir:  # Missing class images would be written there.
            changes |= {"class_data_dir": str(output_dir.with_name("class")), "num_class_images": 2}
        if not opts.validation_prompt:
            changes["validation_prompt"] = ("a red circle",)
        for name, value in changes.items():
            object.__setattr__(opts, name, value)
        check_options(opts)

    def start_if_confined(run: Run, opts: TrainOptions) -> None:
        if (opts.pretrained_model_name_or_path, opts.output_dir) != (POCKET, str(output_dir)):
            raise TrainingError("it sets its own model or output folder; take the options from parse_options")
        start_run(run, opts)

    with patch.object(TrainOptions, "__post_init__", confine), patch.object(Run, "__init__", start_if_confined):
        yield


def _run(script: Path, flags: Sequence[str], output_dir: Path, checkpoint: Path | None = None) -> dict[str, Any]:
    """Run it as `python script flags` would, in the same working directory. Returns its global names."""
    folders = _as_flags({"output_dir": output_dir, "resume_from_checkpoint": checkpoint or ""})
    stopped = f"{script.name} stopped{' on resuming' if checkpoint else ''}"
    with (
        patch.object(sys, "argv", [str(script), *flags, *folders]),
        patch.object(sys, "path", [str(script.resolve().parent), *sys.path]),
        _confined(output_dir),
        accelerate_private.fresh_state(),
        torch.random.fork_rng(devices=[]),
    ):
        try:
            return runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            if isinstance(cause := stop.__context__, KeyboardInterrupt):
                raise cause from None
            if stop.code:  # `clear_errors` exits in place of the error that it has shown.
                reason = advice_for(cause) if cause else f"it exited with {stop.code!r}"
                raise SmokeTestFailure(f"{stopped}: {reason}") from None
        except TrainingError as error:
            raise SmokeTestFailure(f"{stopped}: {error}") from None
        except Exception as error:
            reason = f"{type(error).__name__}: {summary(error)}"
            raise SmokeTestFailure(f"{stopped}; look at the traceback of {reason}") from error
    return {}  # It has ended with sys.exit(0).


def _logged_steps(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [row for row in map(json.loads, lines) if "loss" in row]


def _check_losses(rows: Sequence[dict[str, Any]]) -> None:
    for row in rows:
        overflow_is_normal = "loss_scale" in row  # While fp16's loss scale comes down.
        if row["loss"] is None or (row.get("grad_norm", 0) is None and not overflow_is_normal):
            what = "loss" if row["loss"] is None else "gradient"
            raise SmokeTestFailure(
                f"the {what} is not finite in step {row['step']}; look in compute_loss for a division, logarithm "
                "or square root that can meet zero, and at the learning rate"
            )


def _checkpoint_tensors(folder: Path, step: int) -> dict[str, Tensor]:
    path = folder / f"checkpoint-{step}"
    if not path.exists():
        raise SmokeTestFailure(
            f"there is no checkpoint of step {step}; look for outputs.after_step(step, result) in the loop"
        )
    with closing(Checkpoint.open(path)) as checkpoint:
        return {key: checkpoint.tensor(key).clone() for key in checkpoint.keys()}  # noqa: SIM118 (not a dict)


def _differences(first: dict[str, Tensor], second: dict[str, Tensor]) -> list[str]:
    in_both = first.keys() & second.keys()
    return sorted({*(first.keys() ^ second.keys()), *(key for key in in_both if not first[key].equal(second[key]))})


def _check_learning(folder: Path) -> None:
    rows = _logged_steps(folder)
    if not rows:
        raise SmokeTestFailure(
            "no step was logged; look for outputs.after_step in the loop, and for the call of cli() at the end"
        )
    _check_losses(rows)
    if all(row.get("grad_norm") == 0 for row in rows):  # Weight decay would move the weights all the same.
        raise SmokeTestFailure(
            "every gradient is zero; look in compute_loss at whether the loss depends on the prediction"
        )
    if all(row.get("skipped") for row in rows[HALFWAY:]):
        raise SmokeTestFailure(
            "the gradients overflow in fp16, so the steps were skipped. A large loss does that until the loss scale "
            "has come down; test with --mixed_precision no to tell it from a gradient that is never finite"
        )
    moved = _differences(_checkpoint_tensors(folder, HALFWAY), _checkpoint_tensors(folder, LAST_STEP))
    if not any(key.startswith("weight/") for key in moved):
        raise SmokeTestFailure(
            f"no weight moved from step {HALFWAY} to step {LAST_STEP}; look at the learning rate, which ended at "
            f"{rows[-1].get('lr')}, and at the optimizer"
        )


def _exported_tensors(folder: Path) -> dict[str, Tensor]:
    exports = [path for pattern in EXPORTS for path in folder.glob(pattern)]
    files = [file for path in exports for file in (path, *path.glob("*")) if file.suffix == ".safetensors"]
    return {f"{file.relative_to(folder)}: {key}": tensor for file in files for key, tensor in load_file(file).items()}


def _check_resuming(unbroken: Path, resumed: Path) -> None:
    differences = _differences(_checkpoint_tensors(unbroken, LAST_STEP), _checkpoint_tensors(resumed, LAST_STEP))
    differences += _differences(_exported_tensors(unbroken), _exported_tensors(resumed))
    if differences:
        raise SmokeTestFailure(
            f"the run that resumed from step {HALFWAY} ends with other weights than the unbroken one; look for "
            "state that changes from step to step and is not in Outputs(state=...), and for random numbers "
            "that come from neither the batch nor torch"
        )


def _last_image(folder: Path) -> Path:
    return folder / image_name(LAST_STEP, prompt=0, number=0)


def _check_image(folder: Path) -> None:
    if not _last_image(folder).exists():
        raise SmokeTestFailure(
            "validation made no image of the last step; look for `with Outputs(...)` around the loop, and for "
            "a warning that validation failed"
        )
    with Image.open(_last_image(folder)) as image:
        if image.getcolors(maxcolors=1):
            raise SmokeTestFailure("the validation image is blank; look at what the Denoiser's forward returns")


@contextmanager
def _quietly() -> Iterator[None]:
    """diffusers' progress bars and notices would bury the script's own warnings."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _check_export(folder: Path, script_names: dict[str, Any]) -> None:
    classes = {name: value for name, value in script_names.items() if isinstance(value, type)}  # Such as a scheduler.
    card = folder / "README.md"
    if not card.exists():
        raise SmokeTestFailure("nothing was exported; look for `with Outputs(...)` around the loop")
    try:
        with _quietly(), chdir(folder.parent):  # The card names the folder without its path.
            exec(loading_code(card.read_text(encoding="utf-8")), classes)
    except Exception as error:
        raise SmokeTestFailure(
            f"the model card's code cannot load the export ({type(error).__name__}: {summary(error)}); look at what "
            "the script gives its export, and at any layers that it has replaced or resized"
        ) from error


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0].startswith("-"):
        say(__doc__)
        raise SystemExit(0 if {"-h", "--help"} & set(words) else 2)
    try:
        with redirect_stdout(io.StringIO()) as printed:  # Warnings still show.
            smoke_test(*words)
    except SmokeTestFailure as failure:
        say(printed.getvalue())
        if failure.__cause__:
            traceback.print_exception(failure.__cause__)
        raise
    say(
        f"{words[0]} passed: the loss is finite, the weights move, a resumed run equals an unbroken one, "
        "validation makes an image and the export loads."
    )


if __name__ == "__main__":
    with clear_errors():
        main()
