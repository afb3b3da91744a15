"""Convert an adapter between diffusers' and kohya's formats, or merge it into its base model.

python -m train_utils.lora_tool convert in.safetensors out.safetensors --to kohya
python -m train_utils.lora_tool merge in.safetensors merged --base stabilityai/stable-diffusion-xl-base-1.0
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..console import say
from ..errors import TrainingError
from ..export.whole_models import write_pipeline, write_single_file
from ..formats.adapter_files import Adapter, write_diffusers, write_kohya
from ..formats.shareable import shareable_settings
from ..formats.single_file import component_reader, open_tensors
from ..memory.budget import MemoryBudget
from ..models.adapter_weights import merge_layers
from ..models.layer_patterns import ADAPTED_COMPONENTS
from ..models.peft_adapters import file_of, read_for, warn_of_unused_embeddings
from ..models.pretrained import BaseModel
from ..models.weight_files import folder_reader
from ..options import TrainOptions
from ..options.groups import ModelOptions
from ..options.specs import specs_of
from ..pocket.architecture import sdxl_skeletons
from ..precision.manager import AutocastManager
from ..run.output_folder import run_folder_of
from ..run.provenance import OF_THE_OBJECTIVE, declared_scheduler_of, options_of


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
    convert.add_argument(
        "--to",
        choices=("diffusers", "kohya", "lycoris"),
        required=True,
        help="kohya is for ComfyUI and Forge. lycoris is the same file, except that a DoRA has its plain magnitudes.",
    )
    convert.add_argument("--base", help="Only for a DoRA outside its run's folder, or other dimensions than SDXL's.")
    merge.add_argument("--base", help="A Hub name, folder or single file; by default the run's, else SDXL 1.0.")
    merge.add_argument("--strength", type=float, default=1.0)
    return parser


def _as_trained(adapter: str, has_other_base: bool) -> dict[str, Any]:
    """The model options that the adapter's header gives, and its run if it still lies in that run's folder."""
    path = Path(adapter).expanduser()
    options = options_of(path) if path.exists() else {}
    names = OF_THE_OBJECTIVE if has_other_base else [*specs_of(ModelOptions), "cache_dir"]
    return {name: value for name, value in options.items() if name in names}


def _base_model(args: argparse.Namespace) -> BaseModel:
    flags = {"pretrained_model_name_or_path": args.base, "model_config": args.model_config, "variant": args.variant}
    given = {name: value for name, value in flags.items() if value}
    opts = TrainOptions(**_as_trained(args.adapter, bool(args.base)) | given)
    precision = AutocastManager("no", "cpu")
    base = BaseModel(opts, precision, MemoryBudget(opts, precision))
    if declared := declared_scheduler_of(Path(args.adapter).expanduser()):
        base.objective.use_scheduler(declared)
    return base


def _layouts(base: BaseModel) -> dict[str, Any]:
    return {name: base.layout(name) for name in ADAPTED_COMPONENTS}


def _merge(args: argparse.Namespace) -> None:
    base = _base_model(args)
    adapter = read_for(_layouts(base), args.adapter)
    warn_of_unused_embeddings(args.adapter, (), "is not merged; load it beside the result")
    merged = {name: base.load(name, torch.float32, torch.device("cpu")) for name in adapter}
    for name, model in merged.items():
        merge_layers(model, adapter[name], args.strength)
    if args.output.suffix == ".safetensors":
        write_single_file(args.output, base, merged, {})
    else:
        write_pipeline(args.output, base, merged, "StableDiffusionXLPipeline")


def _add_dora_scales(adapter: Adapter, base: BaseModel) -> None:
    """In place. It reads one base weight at a time, so it takes little memory."""
    for component, layers in adapter.items():
        files = base.fetch(component)
        repository, _ = base.sources[component]
        if repository.single_file:
            read = component_reader(files[0], component, base.configs[component])
        else:
            read = folder_reader(files)
        keys = {key.removeprefix("text_model."): key for key, _ in base.layout(component).named_parameters()}
        for name, layer in layers.items():
            layers[name] = layer.with_both_scales(read(keys[f"{name}.weight"]))


def _base_of_run(args: argparse.Namespace) -> BaseModel | None:
    """The model of the run that the adapter lies in. kohya's names depend on its blocks, which may not be SDXL's."""
    if not run_folder_of(Path(args.adapter).expanduser()):
        return None
    try:
        return _base_model(args)
    except TrainingError as error:
        say(f"The run's base model is not at hand, so SDXL's layout is assumed ({error}).")
        return None


def _convert(args: argparse.Namespace) -> None:
    base = _base_model(args) if args.base else _base_of_run(args)
    layouts = _layouts(base) if base else sdxl_skeletons()
    adapter = read_for(layouts, args.adapter)
    warn_of_unused_embeddings(args.adapter, (), "is not converted; load it beside the result")

    layers = [layer for own in adapter.values() for layer in own.values()]
    wants_comfyui_scales = args.to == "kohya"
    has_comfyui_scales = any(layer.comfyui_scale is not None for layer in layers)
    if any(layer.is_dora for layer in layers) and has_comfyui_scales != wants_comfyui_scales:
        if not (base or run_folder_of(Path(args.adapter).expanduser())):
            raise TrainingError(
                "converting this DoRA needs the weights of the model that it was trained on; name it with --base"
            )
        _add_dora_scales(adapter, base or _base_model(args))
    if not wants_comfyui_scales:
        for layer in (layer for own in adapter.values() for layer in own.values()):
            layer.comfyui_scale = None

    settings = shareable_settings(open_tensors(file_of(args.adapter)).metadata() or {})
    if args.to == "diffusers":
        write_diffusers(args.output, adapter, settings)
    else:
        write_kohya(args.output, adapter, layouts["unet"].config, settings)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.output.is_file() or any(args.output.glob("*")):
        raise TrainingError(f"{args.output} exists already; choose another name")
    if args.command == "merge":
        _merge(args)
    else:
        _convert(args)
    say(f"Wrote {args.output}")
