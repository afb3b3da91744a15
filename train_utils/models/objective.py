"""What a model is trained and sampled for: its noise schedule, and the scale of its latents."""

from collections.abc import Mapping
from typing import Any

import torch

from ..diffusion import NoiseSchedule, is_edm
from ..diffusion.losses import check_weightings
from ..diffusion.objectives import schedule_class
from ..diffusion.samplers import diffusers_class
from ..diffusion.scheduler_configs import Config, flow_scheduler, flow_shift_of
from ..diffusion.timesteps import timestep_density
from ..diffusion.verification import check_scheduler_fits
from ..errors import TrainingError
from ..formats.header import LATENT_KEYS, Header
from ..options import TrainOptions
from .stated_objective import latent_options, stated_objective, vae_settings


class Objective:
    """A model's objective, as its files and the flags state it, until a script declares another.

    `scheduler_config` is the one in the model's folder, and `header` is that of its single file.
    """

    def __init__(
        self,
        scheduler_config: Config,
        header: Header | None,
        vae_config: Config,
        opts: TrainOptions,
        device: torch.device,
    ) -> None:
        self.opts = opts
        self.device = device
        self.stored_scheduler: str = scheduler_config.get("_class_name", "")  # The one that diffusers would load.

        config, self.source = stated_objective(scheduler_config, header, vae_config, opts)
        self.schedule = schedule_class(config)(config, device)
        self.verify = True  # Whether the loss and the model are to be checked against the schedule.

        is_flow = self.schedule.prediction_type == "flow"
        self.latent_options = latent_options(header, vae_config, opts, is_flow=is_flow)
        self.vae_settings = vae_settings(self.latent_options, vae_config["latent_channels"])

    def use_scheduler(self, config: Config, scheduler_class: type | None = None) -> None:
        """Take the scheduler that a script declares in place of the model's own. Its class is by default diffusers'."""
        self.source = f"the script's {config['_class_name']}"
        if config["_class_name"] == "FlowMatchEulerDiscreteScheduler":
            config = flow_scheduler(flow_shift_of(config) or 1.0)
            scheduler_class = None
        self.schedule = schedule_class(config)(config, self.device)
        self.schedule.scheduler_class = scheduler_class or diffusers_class(config)
        self._check_flags_agree()

    def _check_flags_agree(self) -> None:
        """Stop on a flag that contradicts the declared scheduler, since it would be ignored."""
        schedule = self.schedule
        declared: dict[str, object] = {"prediction_type": schedule.prediction_type}
        if schedule.flow_shift:
            declared["flow_shift"] = schedule.flow_shift
        else:
            declared["zero_terminal_snr"] = schedule.has_zero_terminal_snr
        for name, value in declared.items():
            given = getattr(self.opts, name)
            if given and given != value:
                raise TrainingError(f"--{name} is {given}, but {self.source} is for {value}", on_every_rank=True)

    @property
    def has_custom_formulas(self) -> bool:
        """Whether the schedule's class is not the one that its scheduler config implies."""
        return type(self.schedule) is not schedule_class(self.schedule.config)

    def prepare_for_training(
        self, min_timestep: int, max_timestep: int | None, *, edm: bool, kind: type[NoiseSchedule] | None, verify: bool
    ) -> None:
        """Make the schedule that training draws its timesteps from. `BaseModel.noise_schedule` has the arguments."""
        config = self.schedule.config
        declared_scheduler = self.schedule.scheduler_class
        schedule = (kind or schedule_class(config, edm_loss=edm))(config, self.device, min_timestep, max_timestep)
        schedule.scheduler_class = declared_scheduler

        density = timestep_density(schedule.length, schedule.flow_shift, self.opts)
        if density is not None:
            schedule.set_density(density)

        check_weightings(schedule, self.opts, edm_loss=edm or is_edm(config))
        if verify and (kind or declared_scheduler):
            check_scheduler_fits(schedule)
        self.schedule = schedule
        self.verify = verify

    def check_can_continue(self, header: Header) -> None:
        """Stop a new run that would change an adapter's recorded objective without a flag that asks for it."""
        if self.opts.is_resumed or self.schedule.scheduler_class:
            return
        prediction_type = header.prediction_type
        declared = header.declared_scheduler()
        if declared and prediction_type != "flow" and not self.opts.prediction_type:  # Flags can say all of flow.
            raise TrainingError(
                f"{header.path} was trained by a script that declares {declared.get('_class_name')}, with the "
                f"prediction type {prediction_type}. Go on with that script, or pass --prediction_type "
                f"{self.schedule.prediction_type} to train it with this one's objective",
                on_every_rank=True,
            )

        recorded: dict[str, object] = dict(header.numeric_options())
        if prediction_type in ("v_prediction", "flow"):  # An epsilon LoRA is commonly moved to another model.
            recorded = {"prediction_type": prediction_type, **recorded}
        if self.opts.prediction_type not in (None, "flow"):
            recorded.pop("flow_shift", None)

        schedule = self.schedule
        in_use = {"prediction_type": schedule.prediction_type, "flow_shift": schedule.flow_shift, **self.latent_options}
        flags = [
            f"--{name} {value}"
            for name, value in recorded.items()
            if getattr(self.opts, name) is None and in_use.get(name) != value
        ]
        if flags:
            raise TrainingError(
                f"{header.path} was trained with {' '.join(flags)}. Add that to go on in the same way, or give other "
                "values to change it",
                on_every_rank=True,
            )

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps for `check_can_resume`."""
        return {"schedule": str(self.schedule), "is_declared": self.schedule.scheduler_class is not None}

    def check_can_resume(self, before: Mapping[str, Any], advice: str) -> None:
        """Stop if this script would change the objective that a checkpoint has recorded as `before`.

        The checkpoint's options restore what flags have said, but not what its script has declared.
        """
        now = self.record()
        is_no_longer_declared = before["is_declared"] and not now["is_declared"]
        is_declared_otherwise = now["is_declared"] and now["schedule"] != before["schedule"]
        if is_no_longer_declared or is_declared_otherwise:
            origin = "a scheduler that its script declared" if before["is_declared"] else "no declared scheduler"
            raise TrainingError(
                f"the checkpoint was trained as {before['schedule']}, with {origin}. This script would go on as "
                f"{self.schedule}, from {self.source}. Resume with the script that began the run. {advice}",
                on_every_rank=True,
            )

    def header(self) -> dict[str, str]:
        """What every exported file records, since it cannot be sampled rightly without."""
        latents = {LATENT_KEYS[name]: str(value) for name, value in self.latent_options.items()}
        return self.schedule.header() | latents
