"""Convert an adapter between diffusers' and kohya's formats, or merge it into its base model.

python -m train_utils.lora_tool convert in.safetensors out.safetensors --to kohya
python -m train_utils.lora_tool merge in.safetensors merged --base stabilityai/stable-diffusion-xl-base-1.0
"""

import argparse
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .console import clear_errors, say
from .errors import TrainingError
from .export.whole_models import write_pipeline, write_single_file
from .files import read_text
from .formats.adapter_files import write_diffusers, write_kohya
from .memory.budget import MemoryBudget
from .models.adapter_weights import merge_layers
from .models.layer_patterns import ADAPTED_COMPONENTS
from .models.peft_adapters import read_for, warn_of_unused_embeddings
from .models.pretrained import BaseModel
from .options import TrainOptions
from .options.groups import ModelOptions
from .options.specs import specs_of
from .pocket.architecture import sdxl_skeletons
from .precision.manager import AutocastManager
from .run.output_folder import run_folder_of


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    convert = commands.add_parser("convert", help="Write the adapter in the other format.")
    merge = commands.add_parser("merge", help="Write a whole model with the adapter built in.")
    for command, output in ((convert, "A .safetensors file."), (merge, "A folder, or a .safetensors file.")):
        command.add_argument("adapter", help="A file in either format, or a run's output folder.")
        command.add_argument("output", type=Path, help=output)
        command.add_argument("--model_config", help="Configs and tokenizers for a single-file base.")
        command.add_argument("--variant", help="The variant of the base's weight files, such as fp16.")
    convert.add_argument("--to", choices=("diffusers", "kohya"), required=True)
    convert.add_argument("--base", help="Only for a base model whose dimensions are not SDXL's.")
    merge.add_argument("--base", help="A Hub name, folder or single file; by default the run's, else SDXL 1.0.")
    merge.add_argument("--strength", type=float, default=1.0)
    return parser


def _as_trained(adapter: str, has_other_base: bool) -> dict[str, Any]:
    """The model options of the run that wrote the adapter, if it still lies somewhere in its output folder."""
    if not (run := run_folder_of(Path(adapter).expanduser())):
        return {}
    names = ("prediction_type", "zero_terminal_snr") if has_other_base else [*specs_of(ModelOptions), "cache_dir"]
    return {name: value for name, value in tomllib.loads(read_text(run / "config.toml")).items() if name in names}


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.output.is_file() or any(args.output.glob("*")):
        raise TrainingError(f"{args.output} exists already; choose another name")
    if args.base or args.command == "merge":
        given = {"pretrained_model_name_or_path": args.base, "model_config": args.model_config, "variant": args.variant}
        opts = TrainOptions(**_as_trained(args.adapter, bool(args.base)) | {k: v for k, v in given.items() if v})
        precision = AutocastManager("no", "cpu")
        base = BaseModel(opts, precision, MemoryBudget(opts, precision))
        skeletons = {name: base.skeleton(name) for name in ADAPTED_COMPONENTS}
    else:
        skeletons = sdxl_skeletons()
    adapter = read_for(skeletons, args.adapter)
    warn_of_unused_embeddings(args.adapter, (), f"is not {args.command.rstrip('e')}ed; load it beside the result")
    if args.command == "merge":
        merged = {name: base.load(name, torch.float32, torch.device("cpu")) for name in adapter}
        for name, model in merged.items():
            merge_layers(model, adapter[name], args.strength)
        if args.output.suffix == ".safetensors":
            write_single_file(args.output, base, merged, {})
        else:
            write_pipeline(args.output, base, merged, "StableDiffusionXLPipeline")
    elif args.to == "kohya":
        write_kohya(args.output, adapter, skeletons["unet"].config, {})
    else:
        write_diffusers(args.output, adapter)
    say(f"Wrote {args.output}")


if __name__ == "__main__":
    with clear_errors():
        main()
