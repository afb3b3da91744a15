"""The pretrained SDXL model. Configs are read at once; weights only on request, each in its final dtype."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol, Self

import torch
import transformers
from accelerate import init_empty_weights
from diffusers import AutoencoderKL, ControlNetModel, T2IAdapter, UNet2DConditionModel
from torch import Tensor, nn

from .. import ranks
from ..console import progress, say
from ..diffusion import NoiseSchedule
from ..diffusion.scheduler_configs import config_of
from ..errors import TrainingError
from ..files import cache_root, hash_values
from ..formats import single_file
from ..formats.header import Header
from ..formats.sgm import single_file_key
from ..formats.side_models import SideKind
from ..memory.budget import VAE_TILE, MemoryBudget
from ..options import TrainOptions
from ..options.specs import with_values
from ..precision.devices import release_host_memory, reserve
from ..precision.manager import DTYPES, AutocastManager
from ..speed import quantization
from ..speed.blocks import joint_weight_of
from .file_hashes import FileHashes
from .latents import use_tiles
from .locate import POCKET, Repository
from .objective import Objective
from .side_configs import RGB, Host
from .side_models import SideModel
from .text import TextEncoders, Tokenizers
from .weight_files import LazyWeights, building_skeleton, folder_reader, read_config

COMPONENTS = ("unet", "vae", "text_encoder", "text_encoder_2")
RELEASE_EVERY = 1 << 28
SIDE_KINDS: dict[type, SideKind] = {ControlNetModel: "ControlNetModel", T2IAdapter: "T2IAdapter"}


class RunLike(Protocol):
    """What is needed of a `Run`, which lies above this package."""

    opts: TrainOptions
    precision: AutocastManager
    memory: MemoryBudget


class BaseModel:
    """Finds the model and reads its configs. Weights load on request, unless they cannot fit in `budget`.

    `input_latents` is how many latents the script stacks as the UNet's input; a wider UNet is refused.
    """

    def __init__(
        self,
        options: TrainOptions,
        precision: AutocastManager,
        budget: MemoryBudget,
        *,
        input_latents: int | None = None,
    ) -> None:
        self.is_pocket = options.pretrained_model_name_or_path == POCKET
        # The pocket model may be trying out a command that was written for SDXL's variants.
        self.opts = opts = with_values(options, variant=None) if self.is_pocket else options
        self.precision = precision
        self.budget = budget
        self.device = precision.device
        self.repository = self.repository_for(
            "pretrained_model_name_or_path", revision=opts.revision, variant=opts.variant
        )
        self.file = self.repository.single_file
        self.header = Header(self.file) if self.file else None
        if self.header:  # Before the configs, which may need the Hub.
            self.header.check_is_sdxl(needs_vae=not opts.pretrained_vae_model_name_or_path)
            self._check_channels(self.header.channels, input_latents)

        self.folder = self._configs_for_file() if self.file else self.repository.configs()
        self.index = read_config(self.folder / "model_index.json")
        self.configs = self._read_configs(input_latents)
        self.sources = {name: (self.repository, name) for name in COMPONENTS}  # A repository and a subfolder.
        if opts.pretrained_vae_model_name_or_path:
            self._use_other_vae(self.repository_for("pretrained_vae_model_name_or_path"))

        self.vae_config = self.configs["vae"]
        self.latent_stride = 2 ** (len(self.vae_config["block_out_channels"]) - 1)
        self.vae_dtype = DTYPES[opts.vae_precision] if opts.vae_precision else precision.vae_dtype(self.vae_config)
        if self.vae_dtype == torch.float16 and self.vae_config.get("force_upcast", True):
            raise TrainingError("--vae_precision fp16 needs a VAE with `force_upcast: false`; SDXL's own overflows")
        precision.check_dtype(self.vae_dtype)

        scheduler_config = read_config(self.folder / "scheduler" / "scheduler_config.json")
        self.objective = Objective(scheduler_config, self.header, self.vae_config, opts, self.device)
        self.vae_config |= self.objective.vae_settings

        notes = cache_root(opts.encoding_cache_dir, opts.cache_dir)
        self._key_hashes = FileHashes.for_cache_keys(notes)
        self._sha256 = FileHashes.sha256(notes)
        self.fingerprint = cache(self._fingerprint)
        self.weight_count = cache(self._weight_count)
        self._files: dict[str, list[Path]] = {}
        self._gives_skeletons = False

    @classmethod
    def for_run(cls, run: RunLike, *, input_latents: int | None = 1) -> Self:
        """The base model of a run. By default, an inpainting or editing model is refused."""
        return cls(run.opts, run.precision, run.memory, input_latents=input_latents)

    def _read_configs(self, input_latents: int | None) -> dict[str, dict[str, Any]]:
        unet = read_config(self.folder / "unet" / "config.json")
        if self.header:
            unet |= self.header.channels
        has_first_encoder = self.index.get("text_encoder", [None])[0]  # The refiner has only the second.
        if unet.get("addition_embed_type") != "text_time" or not has_first_encoder:
            raise TrainingError(f"{self.repository.name} is not an SDXL base model with two text encoders")
        self._check_channels(unet, input_latents)
        return {"unet": unet} | {name: read_config(self.folder / name / "config.json") for name in COMPONENTS[1:]}

    def _configs_for_file(self) -> Path:
        try:
            return self.repository_for("model_config").configs()
        except TrainingError as error:
            raise TrainingError(
                f"{error}. A single file has no configs or tokenizers: go online once, or name a folder that has them"
            ) from error

    def _check_channels(self, config: Mapping[str, Any], input_latents: int | None) -> None:
        inputs, outputs = (config.get(f"{side}_channels", 4) for side in ("in", "out"))
        if input_latents and inputs not in (outputs, input_latents * outputs):
            kind = "an inpainting model" if inputs == 2 * outputs + 1 else "an editing model"
            raise TrainingError(
                f"{self.repository.name} is {kind} with {inputs} input channels, which this command does not take"
            )

    def repository_for(self, option: str, name: str | None = None, **version: str | None) -> Repository:
        """The repository that `option` names. `name` is its value, if it is a script's own option."""
        opts = self.opts
        name = name or getattr(opts, option)
        return Repository(name, f"--{option}", **version, cache_dir=opts.cache_dir, token=opts.hub_token)

    def _use_other_vae(self, repository: Repository) -> None:
        self.sources["vae"] = (repository, "")
        if repository.single_file:  # It has no config, so nothing vouches for it in half precision.
            self.configs["vae"] = {**self.configs["vae"], "force_upcast": True}
            return
        folder = repository.configs()
        subfolder = "vae" if (folder / "vae" / "config.json").exists() else ""
        self.sources["vae"] = (repository, subfolder)
        self.configs["vae"] = read_config(folder / subfolder / "config.json")

    @property
    def schedule(self) -> NoiseSchedule:
        """The schedule that validation and the exports follow: the script's, once it has called `noise_schedule`."""
        return self.objective.schedule

    @property
    def scheduler_config(self) -> dict[str, Any]:
        return self.schedule.config

    def noise_schedule(
        self,
        min_timestep: int = 0,
        max_timestep: int | None = None,
        *,
        edm: bool = False,
        scheduler: Any = None,
        kind: type[NoiseSchedule] | None = None,
        verify: bool = True,
    ) -> NoiseSchedule:
        """The objective to train with. From now on, validation and the exports follow it too.

        By default it is the model's own, and with `edm` it has EDM's loss. `scheduler` is any of diffusers' to sample
        with; its config also gives the noise levels and the prediction type. `kind` is a subclass with other formulas.
        Without `verify`, nothing checks that the scheduler, the loss and the model fit the schedule.
        """
        if scheduler is not None:
            self.objective.use_scheduler(config_of(scheduler), type(scheduler))
        self.objective.prepare_for_training(min_timestep, max_timestep, edm=edm, kind=kind, verify=verify)
        say(f"Prediction type: {self.schedule}, from {self.objective.source}")
        if self.opts.dry_run and not self.is_pocket:
            say("A real run also measures what the model predicts, which needs its weights.")
        return self.schedule

    @cached_property
    def tokenizers(self) -> Tokenizers:
        folder = self.repository_for("tokenizer_name").configs() if self.opts.tokenizer_name else self.folder
        own_folders = [folder / name if (folder / name).is_dir() else folder for name in ("tokenizer", "tokenizer_2")]
        return Tokenizers(
            own_folders,
            like_comfyui=self.opts.tokenize_like_comfyui,
            keeps_backslashes=self.opts.keep_backslashes,
            merges_chunks=self.opts.merge_token_chunks,
            repeats_chunks=self.opts.max_token_length is None,
        )

    def fetch(self, component: str, *, unrounded: bool = False) -> list[Path]:
        """Its weight files, chosen and downloaded once. Weights that are only ever held in fp16 may come in fp16."""
        if self._gives_skeletons:
            return []
        if unrounded or component not in self._files:
            self._files[component] = self._find_files(component, unrounded=unrounded)
        return self._files[component]

    def _find_files(self, component: str, *, unrounded: bool = False) -> list[Path]:
        repository, subfolder = self.sources[component]
        if repository.single_file:
            return [repository.single_file]
        is_fp16 = (self.vae_dtype if component == "vae" else self.precision.weight_dtype) == torch.float16
        return repository.weight_files(subfolder, fp16_will_do=is_fp16 and not unrounded)

    def hash_in_background(self, encoders: Sequence[str]) -> None:
        """Start on the hashes that a run will ask for, while it reads its data. It downloads nothing."""
        jobs = [(self._key_hashes, component) for component in encoders] + [(self._sha256, "unet")]

        def work() -> None:
            for hashes, component in jobs:
                if self.sources[component][0].local_path:
                    with suppress(TrainingError, OSError):  # Whoever needs the file reports what is wrong with it.
                        for path in self._find_files(component):
                            hashes.of(path)

        threading.Thread(target=work, name="hashing", daemon=True).start()

    @property
    def variant(self) -> str | None:
        """The variant under which diffusers finds the files that this run has read."""
        paths = (path for name, files in self._files.items() for path in files if self.sources[name][1])
        return self.opts.variant or ("fp16" if not self.file and any(".fp16" in path.name for path in paths) else None)

    def _fingerprint(self, component: str) -> str:
        """A hash that changes with the component's weights or config, not with its location."""
        config = sorted((key, value) for key, value in self.configs[component].items() if not key.startswith("_"))
        hashes = [self._key_hashes.of(path) for path in self.fetch(component)]
        if self.header and self.header.has_scales:
            hashes.append("scaled")  # A cache may hold encodings that were made from this file without its scales.
        return hash_values(config, hashes)

    @property
    def name(self) -> str:
        """For whatever may be shared: the name on the Hub, or that of the file or folder without its path."""
        path = self.repository.local_path
        return self.repository.name if path is None or self.is_pocket else Path(os.path.abspath(path)).name

    def sha256(self) -> str | None:
        """The hash of the single file, by which Civitai knows a model, or of the UNet's unless that is sharded."""
        files = self.fetch("unet")
        return self.sha256_of(files[0]) if len(files) == 1 else None

    def sha256_of(self, path: Path) -> str:
        """The hash of any file, which is read only once while it stays the same."""
        return self._sha256.of(path)

    def skeleton(self, component: str) -> Any:
        """A new copy of the component, without weights."""
        return _build_skeleton(component, self.configs[component])

    @contextmanager
    def without_weights(self) -> Iterator[None]:
        """Inside it, whatever is loaded or built has shapes but no values. A dry run measures a script's model so."""
        self._gives_skeletons = True
        try:
            with init_empty_weights(include_buffers=False):
                yield
        finally:
            self._gives_skeletons = False

    def layout(self, component: str) -> nn.Module:
        """A skeleton for reading names and shapes. It is built once and shared, so it must not be changed."""
        return _shared_skeleton(component, json.dumps(self.configs[component]))

    def _weight_count(self, component: str) -> int:
        return sum(parameter.numel() for parameter in self.layout(component).parameters())

    def weight_bytes(self, component: str, dtype: torch.dtype) -> int:
        return dtype.itemsize * self.weight_count(component)

    def _reader(self, component: str, *, mapped: bool) -> Callable[[str], Tensor]:
        files = self.fetch(component)
        if self.sources[component][0].single_file:
            return single_file.component_reader(files[0], component, self.configs[component], mapped=mapped)
        return folder_reader(files, mapped=mapped)

    def weights(self, component: str, *, mapped: bool = False) -> LazyWeights:
        """The component's `state_dict` in its stored dtypes. Each tensor is read from its file when it is asked for."""
        read = self._reader(component, mapped=mapped)
        shapes = {key: parameter.shape for key, parameter in self.layout(component).named_parameters()}

        def checked(key: str) -> Tensor:
            tensor = read(key)
            if tensor.shape != shapes[key]:
                raise TrainingError(
                    f"{component}: {key} has shape {list(tensor.shape)}, but its config says {list(shapes[key])}"
                )
            return tensor

        return LazyWeights(shapes, checked)

    def load(self, component: str, dtype: torch.dtype, device: torch.device) -> Any:
        return self._fill(self.skeleton(component), component, dtype, device, None)

    def _fill(
        self, model: Any, component: str, dtype: torch.dtype, device: torch.device, stored: torch.dtype | None
    ) -> Any:
        """Give a skeleton frozen weights, one at a time so that none is held twice. `stored` quantizes layers.

        Weights that a CPU can use as they are stored are mapped from their file, which takes no time.
        """
        if self._gives_skeletons:
            return model.requires_grad_(False).eval()
        weights = self.weights(component)
        # Weights that fusing will move come last and by kind, so that they leave whole segments free, not holes.
        parameters = sorted(model.named_parameters(), key=lambda item: joint_weight_of(item[0]))
        first_key, _ = parameters[0]
        is_used_as_stored = device.type == "cpu" and not stored and weights[first_key].dtype == dtype
        maybe_mapped = self.weights(component, mapped=True) if is_used_as_stored else weights
        unreleased = 0
        reserve(device, (p.numel() * (stored or dtype).itemsize for key, p in parameters if not joint_weight_of(key)))
        for key, _ in progress(parameters, f"Loading {component}", unit="tensor", delay=2, leave=False):
            name, _, attribute = key.rpartition(".")
            module = model.get_submodule(name)
            # Fusing copies a joint weight, and its mapped pages would stay beside the copy.
            tensor = weights[key] if joint_weight_of(key) else maybe_mapped[key]
            if stored and attribute == "weight" and quantization.can_quantize(name, module):
                quantization.quantize(module, tensor, stored, dtype, device)
            else:
                setattr(module, attribute, nn.Parameter(tensor.to(dtype).to(device), requires_grad=False))
            unreleased += tensor.nbytes
            if unreleased > RELEASE_EVERY:
                unreleased = 0
                release_host_memory()
        return model.eval().to(device)

    def _stored_dtype(self, computed: torch.dtype) -> torch.dtype:
        return {**DTYPES, "fp8": quantization.FP8}[self.opts.frozen_dtype] if self.opts.frozen_dtype else computed

    def check_unet(self) -> None:
        """Before the slow stages: is the UNet there, and can it fit even frozen?"""
        if self.header:
            keys = (key for key, _ in self.layout("unet").named_parameters())
            self.header.check_has(single_file_key("unet", key, self.configs["unet"]) for key in keys)
        else:
            self.repository.weight_names("unet")
        stored = self._stored_dtype(self.precision.weight_dtype)
        self.precision.check_storage(stored)
        self._check_unet_fits(stored, trainable=False)

    def _check_unet_fits(self, stored: torch.dtype, *, trainable: bool) -> None:
        size = self.weight_bytes("unet", stored) // ranks.weight_shards()
        self.budget.check_weights(size, "The UNet alone", trains_much=trainable)

    def plan_sampling(self, what: str, way_out: str, more_bytes: int = 0) -> int | None:
        """Before sampling outside of training: the tile that lets the VAE decode beside the UNet, if one is needed."""
        weights = more_bytes + self.weight_bytes("unet", self._stored_dtype(self.precision.weight_dtype))
        weights += self.weight_bytes("vae", self.vae_dtype)
        return self.budget.plan_sampling(weights, self.vae_config, self.vae_dtype, what, way_out)

    def load_unet_encoder(self) -> UNet2DConditionModel:
        """The UNet without its up blocks, in fp32 and on the host: all that a new ControlNet copies."""
        unet = self.skeleton("unet")
        del unet.up_blocks
        self.fetch("unet", unrounded=True)
        return self._fill(unet, "unet", torch.float32, torch.device("cpu"), None)

    def load_unet(self, *, trainable: bool = False) -> UNet2DConditionModel:
        precision = self.precision
        if trainable and self.opts.frozen_dtype:
            raise TrainingError("--frozen_dtype applies to a frozen UNet, and this run trains the whole UNet")
        dtype = self._trainable_dtype if trainable else precision.weight_dtype
        stored = self._stored_dtype(dtype)
        shards = ranks.weight_shards()
        if not self._gives_skeletons:
            self._check_unet_fits(stored, trainable=trainable)
        self.fetch("unet", unrounded=trainable)
        device = precision.device if shards == 1 else torch.device("cpu")  # A device may only have room for its shard.
        unet = self._fill(self.skeleton("unet"), "unet", dtype, device, stored if stored != dtype else None)
        return unet.requires_grad_(trainable)

    @property
    def _trainable_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.opts.full_bf16 else torch.float32

    def load_vae(self) -> AutoencoderKL:
        vae = self.precision.prepare_vae(self.load("vae", self.vae_dtype, self.precision.device), self.vae_dtype)
        if self.opts.vae_tiling:
            use_tiles(vae, VAE_TILE)
        return vae

    def load_text_encoders(self, *, trainable: bool = False) -> TextEncoders:
        dtype = self._trainable_dtype if trainable else self.precision.weight_dtype
        for name in COMPONENTS[2:]:
            self.fetch(name, unrounded=trainable)
        first, second = (self.load(name, dtype, self.precision.device) for name in COMPONENTS[2:])
        encoders = TextEncoders(first, second, self.tokenizers).requires_grad_(trainable)
        encoders.freeze_unused()
        return encoders

    def add_tokens(self, words: Sequence[str], start_text: str) -> None:
        """For textual inversion: each word gets one token for each of `start_text`'s. Call it before `data.encode`."""
        if words:
            self.tokenizers.add_words(words, start_text)

    def find_model(self, name: str | None, kind: type, option: str, *, control_channels: int = RGB) -> Path | None:
        """The checked folder or file for `load_model`, if the option of that name has a value, also a Hub name."""
        if not name:
            return None
        repository = self.repository_for(option, name)
        label = f"{repository.flag} {repository.name}"
        if side_kind := SIDE_KINDS.get(kind):
            return self.side_model(side_kind, repository, label, control_channels).path
        folder = repository.configs()
        if (found := read_config(folder / "config.json").get("_class_name")) != kind.__name__:
            raise TrainingError(f"{label} is a {found}, not a {kind.__name__}")
        if ".fp16" in (path := repository.weight_files("")[0]).name:
            raise TrainingError(f"{label} has only {path.name}; rename it without `.fp16`")
        return folder

    def side_model(self, kind: SideKind, repository: Repository, label: str, channels: int | None) -> SideModel:
        """A ControlNet or T2I-Adapter that fits this model, for control images with that many `channels`."""
        return SideModel(kind, repository, Host(self.configs["unet"], self.latent_stride, channels), label)

    def load_model(self, kind: Any, folder: Path) -> Any:
        """The model in the folder or file that `find_model` gave. A dry run reads no weights."""
        if side_kind := SIDE_KINDS.get(kind):
            model = self.side_model(side_kind, Repository(str(folder), "the model"), str(folder), channels=None)
            return model.skeleton() if self._gives_skeletons else model.load()
        if self._gives_skeletons:
            return kind.from_config(kind.load_config(folder))
        return kind.from_pretrained(folder)


def _build_skeleton(component: str, config: Mapping[str, Any]) -> Any:
    with building_skeleton():
        if component in ("unet", "vae"):
            return (UNet2DConditionModel if component == "unet" else AutoencoderKL).from_config(config)
        kind = transformers.CLIPTextModel if component == "text_encoder" else transformers.CLIPTextModelWithProjection
        return kind(transformers.CLIPTextConfig.from_dict(dict(config)))


@lru_cache(maxsize=2 * len(COMPONENTS))
def _shared_skeleton(component: str, config_json: str) -> nn.Module:
    return _build_skeleton(component, json.loads(config_json))
