"""Look into a LoRA, DoRA, LoHa or LoKr, and finish it. No command overwrites a file.

python -m train_utils.lora_tool inspect toy.safetensors
python -m train_utils.lora_tool convert my-lora for_comfy.safetensors
python -m train_utils.lora_tool resize toy.safetensors small.safetensors --rank 8
python -m train_utils.lora_tool combine toy.safetensors style.safetensors mix.safetensors --weights 0.7 -0.4
python -m train_utils.lora_tool extract tuned.safetensors lora.safetensors --rank 32 --base model.safetensors
python -m train_utils.lora_tool merge toy.safetensors merged.safetensors --base model.safetensors
"""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from ...adapters.stored import PICKLES
from ...console import warn
from ...errors import TrainingError
from ...files import check_name, check_path
from ...run.output_folder import is_run_folder, read_record
from .combine import combine
from .convert import convert
from .extract import extract
from .inspect import inspect
from .merge import merge
from .resize import resize

ADAPTER_HELP = "An adapter's file, peft's folder, or a run's output folder."
BASE_HELP = "The base model: a Hub name, folder or single file."
OPTIONAL_BASE_HELP = f"{BASE_HELP} Outside a run's folder, needed only for a DoRA or other dimensions than SDXL's."
DEFAULT_BASE_HELP = f"{BASE_HELP} By default the run's, else SDXL 1.0."


def finite_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a finite number")
    return float(text)


def rank(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("a rank is at least 1")
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a share between 0 and 1, such as 0.95")
    return float(text)


def _add_base(command: argparse.ArgumentParser, base_help: str) -> None:
    command.add_argument("--base", help=base_help)
    command.add_argument("--model_config", help="Configs and tokenizers for a single-file base.")
    command.add_argument("--variant", help="The variant of the base's weight files, such as fp16.")


def _add_precision(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument("--save_precision", choices=("fp16", "bf16", "fp32"), help=f"By default {default}.")


def _add_adapter_output(command: argparse.ArgumentParser, default_precision: str) -> None:
    command.add_argument("output", help="The .safetensors file to write.")
    command.add_argument(
        "--to",
        choices=("kohya", "diffusers", "lycoris"),
        default="kohya",
        help="kohya, the default, is for ComfyUI and Forge. lycoris is the same, but a DoRA has its plain magnitudes.",
    )
    _add_precision(command, default_precision)


def _add_limits(command: argparse.ArgumentParser) -> None:
    command.add_argument("--rank", type=rank, help="The highest rank that a layer may have.")
    command.add_argument(
        "--keep",
        type=share,
        metavar="SHARE",
        help="Give each layer the lowest rank that keeps this share of its update's squared norm, such as 0.95.",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m train_utils.lora_tool",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    command = add(inspect)
    command.add_argument("adapter", help=ADAPTER_HELP)
    _add_base(command, f"{BASE_HELP} Outside a run's folder, needed only for other dimensions than SDXL's.")

    command = add(convert)
    command.add_argument("adapter", help=ADAPTER_HELP)
    _add_adapter_output(command, "the adapter's own, and fp32 for any tensor that this would round")
    command.add_argument("--skip_unknown", action="store_true", help="Leave out, and name, tensors that fit no layer.")
    _add_base(command, OPTIONAL_BASE_HELP)

    command = add(resize)
    command.add_argument("adapter", help=ADAPTER_HELP)
    _add_adapter_output(command, "the adapter's own")
    _add_limits(command)
    _add_base(command, OPTIONAL_BASE_HELP)

    command = add(combine)
    command.add_argument("adapters", nargs="+", help="Adapters' files or folders, or one run or folder of snapshots.")
    _add_adapter_output(command, "the adapters' own, and for an exact sum fp32 where that would round")
    command.add_argument(
        "--weights", nargs="+", type=finite_number, help="One for each adapter. Without them, snapshots are averaged."
    )
    _add_limits(command)
    _add_base(command, OPTIONAL_BASE_HELP)

    command = add(extract)
    command.add_argument("tuned", help="The fine-tuned or merged model: a Hub name, folder or single file.")
    _add_adapter_output(command, "fp16")
    _add_limits(command)
    _add_base(command, DEFAULT_BASE_HELP)

    command = add(merge)
    command.add_argument("adapter", help=ADAPTER_HELP)
    command.add_argument("output", help="The folder or .safetensors file to write.")
    command.add_argument("--strength", type=finite_number, default=1.0, help="As in ComfyUI; by default 1.")
    command.add_argument(
        "--prediction_type",
        choices=("epsilon", "v_prediction", "flow"),
        help="What the result is marked as; by default what the adapter records, else what the base model says.",
    )
    _add_precision(command, "fp16 for a file and fp32 for a folder")
    _add_base(command, DEFAULT_BASE_HELP)
    return parser


def _new_output(name: str, *, may_be_folder: bool) -> Path:
    path = check_path("the output", name)
    check_name("the output", name)
    if path.is_file() or any(path.glob("*")):
        raise TrainingError(f"{path} exists already; the last name is that of a new file, so choose another")
    is_file_name = path.suffix.lower() == ".safetensors" and not path.is_dir()
    is_misspelt = path.suffix.lower().startswith((".safe", ".gguf", *PICKLES))  # Nobody calls a folder so.
    if not is_file_name and (is_misspelt or not may_be_folder):
        raise TrainingError(f"the last name is that of the new .safetensors file, and {path} is none")
    return path


def _name_a_better_snapshot(adapter: str) -> None:
    """A run's folder stands for its final weights, which its scores may have advised against."""
    folder = Path(adapter).expanduser()
    if not is_run_folder(folder):
        return
    record = read_record(folder)
    choice = record.choice()
    if choice and choice["step"] != max(record.snapshots(), default=None):
        warn(f"{folder} means its last weights; to use those that its scores chose, give {folder / choice['file']}")


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if "output" in args:
        args.output = _new_output(args.output, may_be_folder=args.run is merge)
    if "adapter" in args:
        _name_a_better_snapshot(args.adapter)
    args.run(args)
