"""The model card, and the Python in it that loads the result."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ..batches import CONTROL_MAKERS, TrainingData
from ..console import counted
from ..files import write_text
from ..models.locate import Repository
from ..models.peft_adapters import KOHYA_FILE, LORA_FILE
from ..models.pretrained import BaseModel
from ..run import Saved
from .guide import EXTRA_FILE, LYCORIS, MODEL_FILE

SIDE_MODELS = {  # The model's class, its pipeline's, and the argument that joins them.
    "ControlNet": ("ControlNetModel", "StableDiffusionXLControlNetPipeline", "controlnet"),
    "T2I-Adapter": ("T2IAdapter", "StableDiffusionXLAdapterPipeline", "adapter"),
}
DEVICE_AND_DTYPE = (
    "device = 'cuda' if torch.cuda.is_available() else 'mps' if torch.backends.mps.is_available() else 'cpu'\n"
    "dtype = torch.float32 if device == 'cpu' else torch.float16\n"
)
DTYPE = "torch_dtype=dtype"
TO_DEVICE = "pipe.to(device)\n"  # The result is loaded by this line. Those after it make an image.
PROSE = r"[(']|(?<=\w)-(?=\w)|(?:[:;?!]|(?<!\d)[.)])(?= |$)"  # Left readable. After a digit, . and ) start a list.
MAY_BE_MARKUP = re.compile(rf"(?!{PROSE})(?:[^\w ,]|_)")


def _source(repository: Repository) -> str:
    return repr(str(repository.local_path or repository.name))


def _other_vae(base: BaseModel) -> tuple[str, str]:
    """The line that loads the run's own VAE, if it has one, and the pipeline's argument for it."""
    if not base.opts.pretrained_vae_model_name_or_path:
        return "", ""
    repository, subfolder = base.sources["vae"]
    if repository.single_file:
        configs = base.repository_for("model_config") if base.file else base.repository
        call = f"from_single_file({_source(repository)}, config={_source(configs)}, subfolder='vae', {DTYPE})"
    else:
        call = f"from_pretrained({_source(repository)}{f', subfolder={subfolder!r}' if subfolder else ''}, {DTYPE})"
    return f"vae = diffusers.AutoencoderKL.{call}\n", ", vae=vae"


def _base_pipeline(base: BaseModel, pipeline_class: str, extra: str = "") -> str:
    arguments, (code, vae) = [_source(base.repository)], _other_vae(base)
    if base.file:
        arguments.append(f"config={_source(base.repository_for('model_config'))}")
    chosen = {"revision": base.opts.revision, "variant": base.variant}
    arguments += [f"{name}={value!r}" for name, value in chosen.items() if value]
    loader = "from_single_file" if base.file else "from_pretrained"
    code += f"pipe = diffusers.{pipeline_class}.{loader}({', '.join(arguments)}{extra}{vae}, {DTYPE})\n"
    config = base.scheduler_config
    if config.get("prediction_type") == "v_prediction" or base.opts.prediction_type:
        keys = ("prediction_type", "rescale_betas_zero_snr", "timestep_spacing")
        settings = ", ".join(f"{key}={config[key]!r}" for key in keys if key in config)
        code += f"pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, {settings})\n"
    return code


def _as_python(value: object) -> str:
    return f"diffusers.utils.load_image({str(value)!r})" if isinstance(value, Path) else repr(value)


@dataclass(frozen=True)
class Usage:
    """Python that loads a result, and makes one image with it."""

    base: BaseModel
    folder: Path
    location: str  # The folder, or its repository on the Hub.
    prompt: str
    extra_parts: Sequence[str]  # The pipeline's components that have weights in the extra file.
    arguments: Mapping[str, object]  # The script's own, for the pipeline's call. A Path names an image.

    def _finish(self, loading: str, preparing: str = "", **inputs: str) -> str:
        """`inputs` are the pipeline's arguments, as Python, and `preparing` is the code that they need."""
        code = loading + TO_DEVICE + preparing
        inputs |= {name: _as_python(value) for name, value in self.arguments.items()}
        arguments = "".join(f", {name}={value}" for name, value in inputs.items())
        imports = "import diffusers\nimport torch\n" + "import peft\n" * ("peft.PeftModel" in code)
        imports += "import peft.functional\n" * ("peft.functional" in code)
        imports += "import tempfile\nfrom train_utils import lora_tool\n" * ("lora_tool.main" in code)
        imports += "import numpy as np\nfrom PIL import Image, ImageFilter, ImageOps\n" * ("ImageOps.fit" in code)
        imports += "from safetensors.torch import load_file\n" * ("= load_file(" in code)
        code += f"image = pipe({self.prompt!r}{arguments}).images[0]\nimage.save('image.png')\n"
        return f"{imports}\n{DEVICE_AND_DTYPE}{code}"

    def _extra_weights(self) -> str:
        code = f"extra = load_file({str(self.folder / EXTRA_FILE)!r})\n" if self.extra_parts else ""
        for part in self.extra_parts:
            own = f"{{k.removeprefix('{part}.'): v for k, v in extra.items() if k.startswith('{part}.')}}"
            code += f"loaded = pipe.{part}.load_state_dict({own}, strict=False)\n"
            code += "assert not loaded.unexpected_keys, loaded.unexpected_keys\n"
        return code

    def adapter(
        self,
        title: str,
        peft_folders: Mapping[str, tuple[str, str]],
        active: Mapping[str, list[str]],
        embeddings: Mapping[str, str],
    ) -> str:
        """By folder, its component and adapter; by component, which of several adapters are on; by word, its file."""
        code = _base_pipeline(self.base, "StableDiffusionXLPipeline")
        if title in LYCORIS and not peft_folders:
            code = (
                "with tempfile.TemporaryDirectory(dir='.', ignore_cleanup_errors=True) as folder:\n"
                f"    lora_tool.main(['merge', {str(self.folder)!r}, folder + '/merged'])\n"
                f"    pipe = diffusers.StableDiffusionXLPipeline.from_pretrained(folder + '/merged', {DTYPE})\n"
            )
        code += self._extra_weights()
        for path, (part, name) in peft_folders.items():
            code += f"peft.PeftModel.from_pretrained(pipe.{part}, {str(self.folder / path)!r}, {name!r})\n"
        for part, names in active.items():
            code += f"peft.functional.set_adapter(pipe.{part}, {names!r})\n"
        if title in ("LoRA", "DoRA") and not peft_folders:
            code += f"pipe.load_lora_weights({self.location!r}, weight_name={LORA_FILE!r})\n"
        for word, file in embeddings.items():
            code += (
                f"vectors = load_file({str(self.folder / file)!r})\n"
                f"pipe.load_textual_inversion(vectors['clip_l'], {word!r}, pipe.tokenizer, pipe.text_encoder)\n"
                f"pipe.load_textual_inversion(vectors['clip_g'], {word!r}, pipe.tokenizer_2, pipe.text_encoder_2)\n"
            )
        if embeddings:
            code += "pipe.text_encoder_2.text_model.eos_token_id = pipe.tokenizer_2.eos_token_id"
            code += "  # Pool as in training.\n"
        return self._finish(code)

    def model(self, title: str, make_control: Callable[..., Any] | None, size: tuple[int, int]) -> str:
        if title not in SIDE_MODELS:
            return f"from safetensors.torch import load_file\n\nstate = load_file({str(self.folder / MODEL_FILE)!r})\n"
        kind, pipeline, argument = SIDE_MODELS[title]
        code = f"{argument} = diffusers.{kind}.from_pretrained({self.location!r}, {DTYPE})\n"
        code += _base_pipeline(self.base, pipeline, f", {argument}={argument}")
        if make_control is None or make_control not in CONTROL_MAKERS.values():
            return self._finish(code, image=_as_python(Path("control.png")))
        preparing = f"\n\n{inspect.getsource(make_control)}\n\n"
        preparing += f"photo = ImageOps.fit({_as_python(Path('photo.png'))}, {size}, Image.Resampling.LANCZOS)\n"
        return self._finish(code, preparing, image=f"{make_control.__name__}(photo)")

    def pipeline(self, pipeline_class: str) -> str:
        code = f"pipe = diffusers.{pipeline_class}.from_pretrained({self.location!r}, {DTYPE})\n"
        return self._finish(code, **{"image": _as_python(Path("source.png"))} if "Pix2Pix" in pipeline_class else {})


def loading_code(card: str) -> str:
    """The part of a card's Python that loads the result, on the CPU."""
    usage = re.split(r"^`{3,}(?:python)?\n", card, flags=re.MULTILINE)[1]
    return usage.partition(TO_DEVICE)[0].replace(DEVICE_AND_DTYPE, "dtype = torch.float32\n")


def as_markdown_text(text: str) -> str:
    """Character references, which no Markdown or HTML renderer takes for markup."""
    text = " ".join(text.split())  # Leading spaces would make a code block.
    return MAY_BE_MARKUP.sub(lambda match: f"&#{ord(match[0])};" if match[0] < "\xa0" else match[0], text)


def write_card(
    folder: Path, base: BaseModel, data: TrainingData, saved: Saved, *, title: str, tag: str, steps: int, notes: str
) -> None:
    repository, usage = base.repository, saved.usage
    header = ModelCardData(
        base_model=None if repository.local_path else repository.name,
        library_name="diffusers",
        tags=["stable-diffusion-xl", "text-to-image", tag],
        instance_prompt=data.trigger,
    )
    fence = "`" * max([3, *(len(run_of) + 1 for run_of in re.findall("`+", usage))])
    base_name = Path(repository.name).name if repository.local_path else repository.name
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {as_markdown_text(folder.resolve().name)}",
        f"An SDXL {title} of {as_markdown_text(base_name)}, trained for {steps} steps on "
        f"{counted(len(data.examples), 'image' if data.has_images else 'prompt')} at {data.resolution} px. "
        "The base model's licence applies.",
        *map(as_markdown_text, filter(None, notes.splitlines())),
        "\n".join(f"- {line}" for line in saved.guide),
        f"{fence}python\n{usage}{fence}",
    ]
    if title in LYCORIS and LORA_FILE in saved.files:
        parts.append(f"Stock diffusers cannot load a {title}, so the code above merges it into the base model first.")
    if title == "DoRA" and KOHYA_FILE in saved.files:
        parts.append("Stock diffusers cannot load the kohya-format file of a DoRA; use the file named above.")
    if prompts := data.prompts:
        parts += [
            "## Before and after",
            "![Validation images before training and, in the last row, after it](validation/before_after.png)",
            "\n".join(
                f"- {as_markdown_text(prompt.text + f' ({prompt.note})' * bool(prompt.note))}" for prompt in prompts
            ),
        ]
    write_text(folder / "README.md", "\n\n".join(parts) + "\n")
