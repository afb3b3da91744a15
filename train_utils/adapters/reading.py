"""The one reader of adapter files. It matches every tensor to a layer of the model before it reads any."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ..console import counted, listed, warn
from ..errors import TrainingError
from .forms import STORED_MAGNITUDES, Misfit, check_fits, standard_tensors
from .layer import BIAS_DIFF, MAGNITUDE, Adapter, AdapterLayer, Place
from .names import Modules, component_called, is_unused, split_key
from .other_files import EMBEDDING_KEYS, what_it_is
from .peft_settings import PEFT_CONFIG, RecordedSettings, recorded_settings
from .stored import BUNDLE, PEFT_FOLDER, StoredTensors, files_of
from .writing import DORA_MARK


class OtherShape(TrainingError):
    """The file may be an adapter for an SDXL of other dimensions, or one with stray tensors."""


@dataclass
class StoredLayer:
    """Where one module's tensors lie."""

    file: StoredTensors
    keys: dict[str, str] = field(default_factory=dict)  # By part.

    def outline(self) -> dict[str, torch.Tensor]:
        """Its tensors except alpha, with their shapes and without values."""
        shapes = {part: self.file.shapes[key] for part, key in self.keys.items() if part != "alpha"}
        return {part: torch.empty(shape, device="meta") for part, shape in shapes.items()}


class AdapterReader:
    """An adapter's file or folder, checked against a model. Its layers are read one at a time, on request.

    A tensor that fits no layer is an error, unless `skip_unknown` is set. Whatever is left out is named.
    """

    def __init__(self, location: str | Path, modules: Modules, *, skip_unknown: bool = False) -> None:
        self.location = Path(location).expanduser()
        self.modules = modules
        self.files = [StoredTensors(path) for path in adapter_files(self.location)]
        self.metadata = self.files[0].metadata
        self.layers: dict[Place, StoredLayer] = {}
        self._fitting: set[object] = set()
        self._settings: dict[str, RecordedSettings] = {}
        for file in self.files:
            self._match(file, skip_unknown)
        self.layers = {place: self.layers[place] for place in modules.by_place if place in self.layers}
        for place, stored in self.layers.items():
            if place.component not in self._settings:
                file = stored.file
                self._settings[place.component] = recorded_settings(file.path, file.metadata, place.component)
                self._warn_of_lost_alpha(place, stored)

    def _match(self, file: StoredTensors, skip_unknown: bool) -> None:
        by_name, problems = _by_module_name(file)
        # peft's keys do not name their component, so people save each in a folder of that name.
        component = component_called(file.path.absolute().parent.name)
        matched = 0
        for name, stored in by_name.items():
            if is_unused(name):
                warn(f"{name} in {file.path} is left out, since SDXL does not use that layer")
                continue
            if set(stored.keys) == {"alpha"}:  # Tools that remove layers leave these, which change nothing.
                continue
            try:
                self._add(self._place_of(name, component, stored), stored)
                matched += 1
            except Misfit as misfit:
                problems.append(f"the tensors of {name} {misfit}")
        if matched and not problems:
            return

        if title := what_it_is(file.shapes):
            raise TrainingError(f"{file.path} is {title}")
        more = f" (and {len(problems) - 1:,} more like it)" if len(problems) > 1 else ""
        message = f"{file.path}: {problems[0] if problems else 'it changes no layer that SDXL uses'}{more}"
        if not matched:
            raise OtherShape(f"{message}. It is not an adapter for this model")
        if not skip_unknown:
            raise OtherShape(
                f"{message}. To keep only what fits, which is {counted(matched, 'layer')}, write a new file with "
                "`python -m train_utils.lora_tool convert IN OUT --skip_unknown`"
            )
        for problem in problems:
            warn(f"left out: {problem}")

    def _place_of(self, name: str, component: str | None, stored: StoredLayer) -> Place:
        places = self.modules.find(name, component)
        if not places:
            raise Misfit("belong to no layer of this model")
        fitting = []
        misfits = []
        for place in places:
            try:
                self._check_fits(place, stored)
                fitting.append(place)
            except Misfit as misfit:
                misfits.append(misfit)
        if not fitting:
            raise misfits[0]
        if len(fitting) > 1:
            raise Misfit("fit both text encoders; put the file in a folder named text_encoder or text_encoder_2")
        return fitting[0]

    def _check_fits(self, place: Place, stored: StoredLayer) -> None:
        module = self.modules.by_place[place]
        if BIAS_DIFF in stored.keys and getattr(module, "bias", None) is None:
            raise Misfit("change a bias that the layer does not have")
        if "alpha" in stored.keys and torch.Size(stored.file.shapes[stored.keys["alpha"]]).numel() != 1:
            raise Misfit("have an alpha that is not one number")
        outline = stored.outline()
        shapes = (module.weight.shape, *((part, tensor.shape) for part, tensor in outline.items()))
        if shapes not in self._fitting:  # A thousand layers have a dozen shapes.
            check_fits(outline, module.weight.shape)
            self._fitting.add(shapes)

    def _add(self, place: Place, stored: StoredLayer) -> None:
        if earlier := self.layers.get(place):
            raise Misfit(f"are for the same layer as {next(iter(earlier.keys.values()))}")
        self.layers[place] = stored

    def _warn_of_lost_alpha(self, place: Place, stored: StoredLayer) -> None:
        is_pefts = any(key.startswith("base_model.model.") for key in stored.keys.values())
        if is_pefts and "alpha" not in stored.keys and self._settings[place.component].alphas.usual is None:
            warn(
                f"peft keeps the alpha of {stored.file.path} in {PEFT_CONFIG}, beside the file under its first name. "
                "Without that, alpha is taken to equal the rank, as in ComfyUI"
            )

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that most of its tensors are stored in."""
        dtypes = (
            stored.file.dtypes[key]
            for stored in self.layers.values()
            for part, key in stored.keys.items()
            if part != "alpha"
        )
        return Counter(dtypes).most_common(1)[0][0]

    @property
    def has_dora(self) -> bool:
        return any(part in STORED_MAGNITUDES for stored in self.layers.values() for part in stored.keys)

    @property
    def is_plain_lora(self) -> bool:
        return all(set(stored.keys) <= {"lora_A", "lora_B", "lora_mid", "alpha"} for stored in self.layers.values())

    @property
    def bytes(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    def layer(self, place: Place) -> AdapterLayer:
        """Read one layer, in fp32. A DoRA that was written for ComfyUI comes without its magnitudes."""
        stored = self.layers[place]
        parts = {part: stored.file.read(key).float() for part, key in stored.keys.items()}
        for part, tensor in parts.items():
            if not tensor.isfinite().all():
                raise TrainingError(
                    f"{stored.file.path}: {stored.keys[part]} holds NaN or infinity; the file is spoilt"
                )
        stored_alpha = parts.pop("alpha").item() if "alpha" in parts else None
        layer = AdapterLayer(standard_tensors(parts, self.modules.shape(place)), alpha=0)

        settings = self._settings[place.component]
        if layer.is_low_rank:
            layer.alpha = settings.alpha(place.module, layer.rank) if stored_alpha is None else stored_alpha
        else:
            layer.alpha = layer.rank
        if layer.kind == "lokr" and not layer.is_low_rank:
            # Readers ignore alpha when both factors are whole, as they now are. So the first factor takes the scale.
            if stored_alpha is None:
                scale = settings.scale_without_rank(place.module)
            elif "lokr_w1_b" in parts:
                scale = stored_alpha / len(parts["lokr_w1_b"])
            else:
                scale = 1.0
            layer.tensors["lokr_w1"] = scale * layer.tensors["lokr_w1"]

        if MAGNITUDE in layer.tensors and DORA_MARK.items() <= stored.file.metadata.items():
            layer.comfyui_scale = layer.tensors.pop(MAGNITUDE)
        return layer

    def __iter__(self) -> Iterator[tuple[Place, AdapterLayer]]:
        return ((place, self.layer(place)) for place in self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def read(self) -> Adapter:
        adapter: Adapter = {}
        for place, layer in self:
            adapter.setdefault(place.component, {})[place.module] = layer
        return adapter


def adapter_files(location: Path) -> list[Path]:
    files = files_of(location)
    if files:
        for path in sorted(location.glob(f"*/{PEFT_CONFIG}")):
            if all(file.parent != path.parent for file in files):
                warn(f"{path.parent} is not read, since its name is not that of the UNet or a text encoder")
        return files
    if (location / PEFT_FOLDER).is_dir():
        raise TrainingError(f"{location} holds an adapter of a kind that only peft loads; see its README.md")
    candidates = sorted([*location.glob("*.safetensors"), *location.glob("*/*.safetensors")])
    names = [str(path.relative_to(location)) for path in candidates]
    advice = f"; name one of its files: {listed(names, 4)}" if names else ""
    raise TrainingError(f"{location} holds no adapter under a usual name{advice}")


def _by_module_name(file: StoredTensors) -> tuple[dict[str, StoredLayer], list[str]]:
    """Group a file's keys by the module that they name. Also describe each key that has no place in a group."""
    layers: dict[str, StoredLayer] = {}
    problems = []
    for name in file.shapes:
        if name.startswith(BUNDLE) or name in EMBEDDING_KEYS:  # Whoever uses the adapter says what becomes of these.
            continue
        key = split_key(name)
        if key is None:
            problems.append(f"{name} is not a tensor of a LoRA, DoRA, LoHa or LoKr")
            continue
        keys = layers.setdefault(key.module, StoredLayer(file)).keys
        if key.part in keys:
            raise TrainingError(f"{file.path} holds several adapters, as {keys[key.part]} and {name}; save one alone")
        keys[key.part] = name
    return layers, problems
