"""The model card, and the Python in it that loads the result."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from huggingface_hub import ModelCardData

from ..files import write_text
from ..models.adapters import adapter_layers
from ..models.base import BaseModel
from ..models.locate import Repository
from .updater import Updater


def _source(repository: Repository) -> str:
    return repr(str(repository.local_path or repository.name))


def _other_vae(base: BaseModel) -> tuple[str, str]:
    """The line that loads the run's own VAE, if it has one, and the pipeline's argument for it."""
    if not base.opts.pretrained_vae_model_name_or_path:
        return "", ""
    repository, subfolder = base.sources["vae"]
    if repository.single_file:
        configs = base.repository_for("model_config") if base.file else base.repository
        call = f"from_single_file({_source(repository)}, config={_source(configs)}, subfolder='vae')"
    else:
        call = f"from_pretrained({_source(repository)}{f', subfolder={subfolder!r}' if subfolder else ''})"
    return f"vae = diffusers.AutoencoderKL.{call}\n", ", vae=vae"


def _base_pipeline(updater: Updater, pipeline_class: str, extra: str = "") -> str:
    base = updater.data.base
    arguments, (code, vae) = [_source(base.repository)], _other_vae(base)
    if base.file:
        arguments.append(f"config={_source(base.repository_for('model_config'))}")
    chosen = {"revision": base.opts.revision, "variant": base.variant}
    arguments += [f"{name}={value!r}" for name, value in chosen.items() if value]
    loader = "from_single_file" if base.file else "from_pretrained"
    code += f"pipe = diffusers.{pipeline_class}.{loader}({', '.join(arguments)}{extra}{vae})\n"
    config = base.scheduler_config
    if config.get("prediction_type") == "v_prediction" or base.opts.prediction_type:
        keys = ("prediction_type", "rescale_betas_zero_snr", "timestep_spacing")
        settings = ", ".join(f"{key}={config[key]!r}" for key in keys if key in config)
        code += f"pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, {settings})\n"
    return code


def _location(updater: Updater) -> str:
    return updater.run.hub_repository or str(updater.run.output_dir)


def _call(updater: Updater, extra: str = "") -> str:
    opts, data = updater.opts, updater.data
    prompt = opts.validation_prompt[0] if opts.validation_prompt else data.loader.captions_of(data.examples[0])[0]
    return f"image = pipe({prompt!r}{extra}).images[0]\n"


def _adapter_kind(updater: Updater) -> str:
    layer = next(iter(adapter_layers(updater.module).values()), None)
    if hasattr(layer, "lora_A"):
        return "DoRA" if layer.use_dora.get("default") else "LoRA"  # type: ignore[union-attr]
    return "LoHa" if hasattr(layer, "hada_w1_a") else "LoKr"


def lora_usage(updater: Updater, embeddings: Mapping[str, str]) -> str:
    location, code = _location(updater), "import diffusers\n\n"
    if _adapter_kind(updater) in ("LoRA", "DoRA"):
        code += _base_pipeline(updater, "StableDiffusionXLPipeline")
        code += f"pipe.load_lora_weights({location!r}, weight_name='pytorch_lora_weights.safetensors')\n"
    else:
        code = (
            f"import tempfile\nfrom train_utils import lora_tool\n{code}"
            "with tempfile.TemporaryDirectory(dir='.', ignore_cleanup_errors=True) as folder:\n"
            f"    lora_tool.main(['merge', {str(updater.run.output_dir)!r}, folder + '/merged'])\n"
            "    pipe = diffusers.StableDiffusionXLPipeline.from_pretrained(folder + '/merged')\n"
        )
    for word, file in embeddings.items():
        code = code if "load_file" in code else f"from safetensors.torch import load_file\n{code}"
        code += (
            f"vectors = load_file({str(updater.run.output_dir / file)!r})\n"
            f"pipe.load_textual_inversion(vectors['clip_l'], {word!r}, pipe.tokenizer, pipe.text_encoder)\n"
            f"pipe.load_textual_inversion(vectors['clip_g'], {word!r}, pipe.tokenizer_2, pipe.text_encoder_2)\n"
        )
    if embeddings:
        code += "pipe.text_encoder_2.text_model.eos_token_id = pipe.tokenizer_2.eos_token_id  # Pool as in training.\n"
    return code + _call(updater)


def side_model_usage(updater: Updater, kind: str) -> str:
    model, pipeline, argument = {
        "controlnet": ("ControlNetModel", "StableDiffusionXLControlNetPipeline", "controlnet"),
        "t2i-adapter": ("T2IAdapter", "StableDiffusionXLAdapterPipeline", "adapter"),
    }[kind]
    return (
        f"import diffusers\n\n{argument} = diffusers.{model}.from_pretrained({_location(updater)!r})\n"
        + _base_pipeline(updater, pipeline, f", {argument}={argument}")
        + _call(updater, ", image=diffusers.utils.load_image('control.png')")
    )


def pipeline_usage(updater: Updater, pipeline_class: str) -> str:
    source = ", image=diffusers.utils.load_image('source.png')" if "Pix2Pix" in pipeline_class else ""
    load = f"pipe = diffusers.{pipeline_class}.from_pretrained({_location(updater)!r})\n"
    return f"import diffusers\n\n{load}{_call(updater, source)}"


def as_markdown_text(text: str) -> str:
    """Character references, which no Markdown or HTML renderer takes for markup."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};" if match[0].isascii() else match[0], text)


def title_of(updater: Updater, kind: str) -> str:
    titles = {"controlnet": "ControlNet", "t2i-adapter": "T2I-Adapter"}
    return _adapter_kind(updater) if kind == "lora" else titles.get(kind, kind)


def write_card(updater: Updater, kind: str, usage: str, guide: Sequence[str]) -> None:
    opts, data, run = updater.opts, updater.data, updater.run
    repository, title = data.base.repository, title_of(updater, kind)
    header = ModelCardData(
        base_model=None if repository.local_path else repository.name,
        library_name="diffusers",
        tags=["stable-diffusion-xl", "text-to-image", kind],
        instance_prompt=data.trigger,
    )
    fence = "`" * max([3, *(len(run_of) + 1 for run_of in re.findall("`+", usage))])
    base_name = Path(repository.name).name if repository.local_path else repository.name
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {as_markdown_text(run.output_dir.resolve().name)}",
        f"An SDXL {title} of {as_markdown_text(base_name)}, trained for {updater.steps_done} steps on "
        f"{len(data.examples)} pictures at {opts.resolution} px. The base model's licence applies.",
        "\n".join(f"- {line}" for line in guide),
        f"{fence}python\n{usage}{fence}",
    ]
    if title in ("LoHa", "LoKr"):
        parts.append(f"Stock diffusers cannot load a {title}, so the code above merges it into the base model first.")
    if title == "DoRA" and getattr(opts, "output_kohya_format", None) is not False:
        parts.append("Stock diffusers cannot load the kohya-format file of a DoRA; use the file named above.")
    if prompts := data.prompts.items:
        parts += [
            "## Before and after",
            "![Validation pictures before training and, in the last row, after it](validation/before_after.png)",
            "\n".join(f"- {as_markdown_text(prompt.text)}" for prompt in prompts),
        ]
    write_text(run.output_dir / "README.md", "\n\n".join(parts) + "\n")
