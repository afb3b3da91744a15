"""The Python that loads a result and makes one image with it."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..adapters.stored import LORA_FILE
from ..batches import CONTROL_MAKERS
from ..diffusion.samplers import diffusers_class
from ..models.locate import POCKET_MODEL, Repository
from ..models.pretrained import BaseModel
from ..run.guide import EXTRA_FILE, LYCORIS, MODEL_FILE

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
POCKET_CODE = "str(importlib.resources.files('train_utils') / 'pocket' / 'model')"
IMPORTS = {  # By the code that needs them.
    "peft.PeftModel": "import peft\n",
    POCKET_CODE: "import importlib.resources\n",
    "peft.functional": "import peft.functional\n",
    "lora_tool.main": "import tempfile\nfrom train_utils import lora_tool\n",
    "ImageOps.fit": "import numpy as np\nfrom PIL import Image, ImageFilter, ImageOps\n",
    "= load_file(": "from safetensors.torch import load_file\n",
}


@dataclass(frozen=True)
class Usage:
    """Generates the code that loads a result. With `is_shared`, it names files and folders without their paths."""

    base: BaseModel
    folder: Path
    prompt: str
    extra_parts: Sequence[str]  # The pipeline's components that have weights in the extra file.
    arguments: Mapping[str, object]  # The script's own, for the pipeline's call. A Path names an image.
    is_shared: bool = False
    repository: str | None = None  # The result's, on the Hub.

    def _path(self, path: Path) -> str:
        return Path(os.path.abspath(path)).name if self.is_shared else str(path)

    @property
    def _folder(self) -> str:
        return self._path(self.folder)

    @property
    def _location(self) -> str:
        return self.repository or self._folder

    def _file(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def _source(self, repository: Repository) -> str:
        """The Python expression that names the repository."""
        if repository.local_path == POCKET_MODEL:
            return POCKET_CODE
        return repr(self._path(repository.local_path) if repository.local_path else repository.name)

    def _as_python(self, value: object) -> str:
        return f"diffusers.utils.load_image({self._path(value)!r})" if isinstance(value, Path) else repr(value)

    def _other_vae(self) -> tuple[str, str]:
        """Return the line that loads the run's separate VAE, if it has one, and the pipeline's argument for it."""
        base = self.base
        if not base.opts.pretrained_vae_model_name_or_path:
            return "", ""
        repository, subfolder = base.sources["vae"]
        source = self._source(repository)
        if repository.single_file:
            configs = base.repository_for("model_config") if base.file else base.repository
            call = f"from_single_file({source}, config={self._source(configs)}, subfolder='vae', {DTYPE})"
        elif subfolder:
            call = f"from_pretrained({source}, subfolder={subfolder!r}, {DTYPE})"
        else:
            call = f"from_pretrained({source}, {DTYPE})"
        return f"vae = diffusers.AutoencoderKL.{call}\n", ", vae=vae"

    def _base_pipeline(self, pipeline_class: str, extra: str = "") -> str:
        base = self.base
        code, vae = self._other_vae()
        arguments = [self._source(base.repository)]
        if base.file:
            arguments.append(f"config={self._source(base.repository_for('model_config'))}")
        chosen = {"revision": base.opts.revision, "variant": base.variant}
        arguments += [f"{name}={value!r}" for name, value in chosen.items() if value]
        loader = "from_single_file" if base.file else "from_pretrained"
        code += f"pipe = diffusers.{pipeline_class}.{loader}({', '.join(arguments)}{extra}{vae}, {DTYPE})\n"
        return code + self._objective()

    def _declared_scheduler(self) -> str:
        """The line that gives the pipeline the schedule's scheduler, with all settings that are not its defaults."""
        schedule = self.base.schedule
        kind: Any = schedule.scheduler_class or diffusers_class(schedule.config)
        defaults = {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
        settings = []
        for key, value in schedule.config.items():
            if key in defaults and value != defaults[key]:
                settings.append(f"{key}={value!r}")
        call = f"{kind.__name__}({', '.join(settings)})"
        if kind.__module__.startswith("diffusers."):
            return f"pipe.scheduler = diffusers.{call}\n"
        return f"pipe.scheduler = {call}  # The training script's own class.\n"

    def _objective(self) -> str:
        """The lines that tell the base model's pipeline what its own files may not."""
        base = self.base
        config = base.schedule.config
        code = ""
        is_stored_class = config["_class_name"] == base.objective.stored_scheduler
        if base.schedule.scheduler_class or base.schedule.flow_shift or not is_stored_class:
            code += self._declared_scheduler()
        elif base.schedule.prediction_type != "epsilon" or base.opts.prediction_type:
            keys = ("prediction_type", "rescale_betas_zero_snr", "timestep_spacing")
            settings = ", ".join(f"{key}={config[key]!r}" for key in keys if key in config)
            code += f"pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, {settings})\n"
        if base.objective.vae_settings:
            settings = ", ".join(f"{key}={value!r}" for key, value in base.objective.vae_settings.items())
            code += f"pipe.vae.register_to_config({settings})\n"
        return code

    def _finish(self, loading: str, preparing: str = "", **inputs: str) -> str:
        """Add the imports and the pipeline's call. `inputs` are its arguments, and `preparing` the code they need."""
        code = loading + TO_DEVICE + preparing
        imports = "import diffusers\nimport torch\n"
        imports += "".join(lines for usage, lines in IMPORTS.items() if usage in code)
        inputs |= {name: self._as_python(value) for name, value in self.arguments.items()}
        arguments = "".join(f", {name}={value}" for name, value in inputs.items())
        code += f"image = pipe({self.prompt!r}{arguments}).images[0]\nimage.save('image.png')\n"
        return f"{imports}\n{DEVICE_AND_DTYPE}{code}"

    def _extra_weights(self) -> str:
        code = f"extra = load_file({self._file(EXTRA_FILE)!r})\n" if self.extra_parts else ""
        for part in self.extra_parts:
            state_dict = f"{{k.removeprefix('{part}.'): v for k, v in extra.items() if k.startswith('{part}.')}}"
            code += f"loaded = pipe.{part}.load_state_dict({state_dict}, strict=False)\n"
            code += "assert not loaded.unexpected_keys, loaded.unexpected_keys\n"
        return code

    def adapter(
        self,
        title: str,
        peft_folders: Mapping[str, tuple[str, str]],
        active: Mapping[str, list[str]],
        embeddings: Mapping[str, str],
    ) -> str:
        """Return the code that loads adapters and embeddings.

        `peft_folders` maps a folder to its component and adapter, `active` a component with several adapters to those
        that are on, and `embeddings` a word to its file.
        """
        code = self._base_pipeline("StableDiffusionXLPipeline")
        if title in LYCORIS and not peft_folders:
            # The run's config.toml names the base model, but is not uploaded.
            base = f", '--base', {self._source(self.base.repository)}" if self.repository else ""
            code = (
                "with tempfile.TemporaryDirectory(dir='.', ignore_cleanup_errors=True) as folder:\n"
                f"    lora_tool.main(['merge', {self._folder!r}, folder + '/merged'{base}])\n"
                f"    pipe = diffusers.StableDiffusionXLPipeline.from_pretrained(folder + '/merged', {DTYPE})\n"
            )
        code += self._extra_weights()
        for path, (part, name) in peft_folders.items():
            code += f"peft.PeftModel.from_pretrained(pipe.{part}, {self._file(path)!r}, {name!r})\n"
        for part, names in active.items():
            code += f"peft.functional.set_adapter(pipe.{part}, {names!r})\n"
        if title in ("LoRA", "DoRA") and not peft_folders:
            code += f"pipe.load_lora_weights({self._location!r}, weight_name={LORA_FILE!r})\n"
        for word, file in embeddings.items():
            code += (
                f"vectors = load_file({self._file(file)!r})\n"
                f"pipe.load_textual_inversion(vectors['clip_l'], {word!r}, pipe.tokenizer, pipe.text_encoder)\n"
                f"pipe.load_textual_inversion(vectors['clip_g'], {word!r}, pipe.tokenizer_2, pipe.text_encoder_2)\n"
            )
        if embeddings:
            code += "pipe.text_encoder_2.text_model.eos_token_id = pipe.tokenizer_2.eos_token_id"
            code += "  # Pool as in training.\n"
        return self._finish(code)

    def model(self, title: str, make_control: Callable[..., Any] | None, size: tuple[int, int]) -> str:
        if title not in SIDE_MODELS:
            return f"from safetensors.torch import load_file\n\nstate = load_file({self._file(MODEL_FILE)!r})\n"
        kind, pipeline, argument = SIDE_MODELS[title]
        code = f"{argument} = diffusers.{kind}.from_pretrained({self._location!r}, {DTYPE})\n"
        code += self._base_pipeline(pipeline, f", {argument}={argument}")
        if make_control is None or make_control not in CONTROL_MAKERS.values():
            return self._finish(code, image=self._as_python(Path("control.png")))
        preparing = f"\n\n{inspect.getsource(make_control)}\n\n"
        preparing += f"photo = ImageOps.fit({self._as_python(Path('photo.png'))}, {size}, Image.Resampling.LANCZOS)\n"
        return self._finish(code, preparing, image=f"{make_control.__name__}(photo)")

    def pipeline(self, pipeline_class: str) -> str:
        code = f"pipe = diffusers.{pipeline_class}.from_pretrained({self._location!r}, {DTYPE})\n"
        if self.base.schedule.scheduler_class:
            code += self._declared_scheduler()
        if "Pix2Pix" in pipeline_class:
            return self._finish(code, image=self._as_python(Path("source.png")))
        return self._finish(code)
