"""The final weights, in the layouts that other tools load. Every rank calls these; the first one writes."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusers import UNet2DConditionModel
from torch import nn

from .. import ranks
from ..console import warn
from ..data.captions import tags_of
from ..files import write_tensors
from ..formats.adapter_files import write_diffusers, write_kohya
from ..models.adapters import LORA_FILE, adapter_layers, collect_adapter, embedding_file
from ..models.saving import write_model, write_pipeline, write_single_file
from ..models.text import TextEncoders
from . import card
from .guide import KOHYA_FILE, MODEL_FILE, SINGLE_FILE, programs_for
from .updater import Updater

EXPORTS = (LORA_FILE, KOHYA_FILE, "embeddings/*", MODEL_FILE, "unet", SINGLE_FILE)


def _first(module: nn.Module, kind: type) -> Any:
    return next((inner for inner in module.modules() if isinstance(inner, kind)), None)


def _components(module: nn.Module) -> dict[str, Any]:
    encoders = _first(module, TextEncoders)
    return {"unet": _first(module, UNet2DConditionModel), **(dict(encoders.named_children()) if encoders else {})}


def has_adapter(module: nn.Module) -> bool:
    return bool(adapter_layers(module))


def _model_spec(updater: Updater) -> dict[str, str]:
    opts, is_v = updater.opts, updater.data.base.scheduler_config.get("prediction_type") == "v_prediction"
    trigger = updater.data.trigger
    return {
        "modelspec.title": updater.run.output_dir.resolve().name,
        "modelspec.resolution": f"{opts.resolution}x{opts.resolution}",
        "modelspec.prediction_type": "v" if is_v else "epsilon",
        **({"modelspec.trigger_phrase": trigger} if trigger else {}),
    }


def _kohya_metadata(updater: Updater) -> dict[str, str]:
    data = updater.data
    tags = Counter(tag for e in data.examples for caption in data.loader.captions_of(e) for tag in tags_of(caption))
    return {
        **_model_spec(updater),
        "ss_output_name": updater.run.output_dir.resolve().name,
        "ss_steps": str(updater.steps_done),
        "ss_num_train_images": str(len(data.examples)),
        "ss_tag_frequency": json.dumps({"dataset": dict(tags.most_common(1000))}),
    }


def write_adapter(updater: Updater, folder: Path) -> list[str]:
    written = []
    with updater.evaluating(), ranks.together():
        if ranks.is_main():
            components = _components(updater.module)
            adapter = collect_adapter(components)
            write_diffusers(folder / LORA_FILE, adapter)
            written.append(LORA_FILE)
            if adapter and getattr(updater.opts, "output_kohya_format", None) is not False:
                write_kohya(folder / KOHYA_FILE, adapter, components["unet"].config, _kohya_metadata(updater))
                written.append(KOHYA_FILE)
            encoders = _first(updater.module, TextEncoders)
            for word, vectors in encoders.new_embeddings().items() if encoders else ():
                write_tensors(
                    folder / embedding_file(word), {name: rows.float().clone() for name, rows in vectors.items()}
                )
                written.append(embedding_file(word))
    return written


def _announce(updater: Updater, files: list[str], kind: str, usage: str) -> None:
    run = updater.run
    run.exported, run.usage = files, usage
    with ranks.together():
        if ranks.is_main():
            title = card.title_of(updater, kind)
            run.guide = programs_for(title, files, run.output_dir)
            card.write_card(updater, kind, usage, programs_for(title, files, Path("THIS_FOLDER")))
            present = (path.relative_to(run.output_dir) for name in EXPORTS for path in run.output_dir.glob(name))
            if stale := sorted({path.as_posix() for path in present} - set(files)):
                warn(f"{run.output_dir} also holds earlier weights, which are not this result: {', '.join(stale)}")


def save_lora(updater: Updater) -> None:
    """For `pipe.load_lora_weights`; also in kohya's format, unless the options decline that."""
    updater.check_weights()
    files = write_adapter(updater, updater.run.output_dir)
    embeddings = {word: embedding_file(word) for word in updater.data.base.tokenizers.new_words}
    _announce(updater, files, "lora", card.lora_usage(updater, embeddings))


def save_side_model(updater: Updater, model: nn.Module) -> None:
    """A ControlNet or T2I-Adapter, for its class's `from_pretrained`."""
    updater.check_weights()
    files = []
    with updater.evaluating(), ranks.together():
        if ranks.is_main():
            files = write_model(updater.run.output_dir, model)
    kind = "controlnet" if "ControlNet" in type(model).__name__ else "t2i-adapter"
    _announce(updater, files, kind, card.side_model_usage(updater, kind))


def save_pipeline(
    updater: Updater, pipeline_class: str = "StableDiffusionXLPipeline", single_file: bool = False
) -> None:
    """The whole model with its trained components, for `from_pretrained`; with `single_file`, as one file too."""
    updater.check_weights()
    files, base, folder = [], updater.data.base, updater.run.output_dir
    with updater.evaluating(), ranks.together():
        if ranks.is_main():
            trained: Mapping[str, nn.Module] = _components(updater.module)
            files = write_pipeline(folder, base, trained, pipeline_class)
            if single_file:
                write_single_file(folder / SINGLE_FILE, base, trained, _model_spec(updater))
                files.append(SINGLE_FILE)
    _announce(updater, files, "fine-tune", card.pipeline_usage(updater, pipeline_class))
