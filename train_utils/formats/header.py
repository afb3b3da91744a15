"""What a single-file checkpoint says about itself, read without loading any weights."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..diffusion.schedule import SCHEDULER_KEY, SHIFT_KEY
from ..errors import TrainingError
from . import quantized
from .single_file import open_tensors

UNET = "model.diffusion_model."
# Our files have some of kohya's `ss_` keys, but not all that its recipe would need.
OWN_MARK = {"ss_training_comment": "Trained with sdxl-training-scripts"}
LATENT_KEYS = {"latent_scale": "ss_vae_custom_scale", "latent_offset": "ss_vae_custom_shift"}  # By option.
OTHER_KINDS = (  # By a part of some tensor's name; the first match counts.
    (
        ("lora_", ".lora.", "hada_w", "lokr_w"),
        "a LoRA, which needs a base model beside it; to train it further, give it as --init_lora",
    ),
    (("control_model.", "controlnet_", "input_hint_block"), "a ControlNet"),
    (("double_blocks.",), "a Flux model"),
    (("joint_blocks.",), "a Stable Diffusion 3 model"),
    (("cond_stage_model.transformer.",), "a Stable Diffusion 1.x model"),
    (("cond_stage_model.model.",), "a Stable Diffusion 2.x model"),
    (("conditioner.embedders.0.model.",), "SDXL's refiner"),
)
PREDICTION_KEYS = ("modelspec.prediction_type", "modelspec.predict_key", "ss_v_parameterization")
PREDICTION_TYPES = {
    **dict.fromkeys(("v", "v_pred", "v_prediction", "v-prediction", "true"), "v_prediction"),
    **dict.fromkeys(("epsilon", "eps", "false"), "epsilon"),
    **dict.fromkeys(("flow", "flow_prediction", "rectified_flow"), "flow"),
}


def model_spec(architecture: str, title: str) -> dict[str, str]:
    """The entries that Stability's ModelSpec requires of a header."""
    return {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": architecture,
        "modelspec.implementation": "sgm",
        "modelspec.title": title,
        "modelspec.resolution": "1024x1024",
    }


class Header:
    def __init__(self, path: Path) -> None:
        self.path = path
        with open_tensors(path) as file:
            self.shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)
            self.metadata: dict[str, str] = file.metadata() or {}

    def _has(self, *parts: str) -> bool:
        return any(part in name for name in self.shapes for part in parts)

    def check_is_sdxl(self, *, needs_vae: bool) -> None:
        has_unet = f"{UNET}label_emb.0.0.weight" in self.shapes
        has_text = self._has("conditioner.embedders.0.") and self._has("conditioner.embedders.1.model.")
        if not (has_unet and has_text):  # Only then, since merges keep stray tensors of other models.
            kind = next((kind for parts, kind in OTHER_KINDS if self._has(*parts)), None)
            if has_unet and not kind:
                raise TrainingError(f"{self.path} lacks SDXL's text encoders; use the model's full checkpoint")
            parts = {"time_embed": "only a UNet", "quant_conv": "only a VAE"} if not self._has(UNET) else {}
            kind = kind or next((kind for part, kind in parts.items() if self._has(part)), "another kind of model")
            raise TrainingError(f"{self.path} is not an SDXL base checkpoint: it is {kind}")
        if needs_vae and not self._has("first_stage_model."):
            raise TrainingError(f"{self.path} has no VAE; add --pretrained_vae_model_name_or_path stabilityai/sdxl-vae")
        quantized.check_scheme(self.path, self.shapes)

    def check_edm(self, has_edm_config: bool) -> None:
        """Such a model's schedule and latent statistics are in configs, which only `--model_config` can bring."""
        if self._has("edm_vpred."):
            raise TrainingError(
                f"{self.path} is an EDM v-prediction model such as CosXL (edm_vpred), which is not supported"
            )
        if self._has("edm_mean", "edm_std") and not has_edm_config:
            raise TrainingError(
                f"{self.path} is an EDM model (edm_mean, edm_std). To train it, let "
                "--model_config name its own configs, such as playgroundai/playground-v2.5-1024px-aesthetic"
            )

    def check_has(self, names: Iterable[str]) -> None:
        if missing := next((name for name in names if name not in self.shapes), None):
            raise TrainingError(
                f"{self.path} has no tensor {missing}. A pruned model such as SSD-1B needs its own --model_config"
            )

    @property
    def channels(self) -> dict[str, int]:
        ends = {"in_channels": ("input_blocks.0.0", 1), "out_channels": ("out.2", 0)}
        shapes = {key: (self.shapes.get(f"{UNET}{layer}.weight"), axis) for key, (layer, axis) in ends.items()}
        return {key: shape[axis] for key, (shape, axis) in shapes.items() if shape}

    @property
    def has_scales(self) -> bool:
        return any(name.endswith(quantized.SCALES) for name in self.shapes)

    def prediction(self) -> tuple[str, str] | None:
        """The prediction type and where it stands. The marker wins, since merges inherit stale headers."""
        key = next((key for key in PREDICTION_KEYS if self.metadata.get(key, "").lower() not in ("", "none")), None)
        if "v_pred" in self.shapes:
            return "v_prediction", "the file's v_pred marker"
        if key is None:
            return None
        return PREDICTION_TYPES.get(self.metadata[key].lower(), self.metadata[key]), f"{key} in the file's header"

    @property
    def prediction_type(self) -> str | None:
        """What the file says that the model predicts, or None if it does not say."""
        stated = self.prediction()
        return stated[0] if stated else None

    @property
    def has_zero_terminal_snr(self) -> bool:
        """kohya records its flag for epsilon models too, whose samplers never use that schedule."""
        is_v = self.prediction_type == "v_prediction"
        return "ztsnr" in self.shapes or (is_v and self.metadata.get("ss_zero_terminal_snr") == "True")

    def numeric_options(self) -> dict[str, float]:
        """The flow shift, and the latents' scale and offset, as far as the file records them; by option."""
        found = {}
        for option, key in {"flow_shift": SHIFT_KEY, **LATENT_KEYS}.items():
            with suppress(KeyError, ValueError):  # kohya writes "None" for what is not set.
                found[option] = float(self.metadata[key])
        if self.prediction_type != "flow":  # kohya records its default shift for every model.
            found.pop("flow_shift", None)
        for option, value in found.items():
            if not math.isfinite(value) or (value <= 0 and option != "latent_offset"):
                raise TrainingError(f"{self.path}: its header gives a {option} of {value}, which cannot be")
        return found

    def declared_scheduler(self) -> dict[str, Any] | None:
        """The config of the scheduler that the training script declared, if it did."""
        if SCHEDULER_KEY not in self.metadata:
            return None
        try:
            return dict(json.loads(self.metadata[SCHEDULER_KEY]))
        except (ValueError, TypeError) as error:
            raise TrainingError(f"{self.path}: {SCHEDULER_KEY} in its header is damaged ({error})") from error
