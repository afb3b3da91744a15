"""kohya's learning-rate schedules, as ours."""

from .optimizer import sets_own_rate
from .settings import Config, Settings

SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")
TORCH_CLASSES = {  # Our curve, and the argument that gives its period.
    "CosineAnnealingLR": ("cosine", "T_max"),
    "CosineAnnealingWarmRestarts": ("cosine_with_restarts", "T_0"),
}
CURVE_SETTINGS = """
    lr_scheduler_num_cycles lr_scheduler_power lr_scheduler_min_lr_ratio lr_scheduler_timescale lr_decay_steps
    """
NEAREST = "the nearest may be --lr_scheduler cosine"


def _warmup(flags: Settings, processes: int) -> Config:
    """kohya takes a number of steps, a share or a percentage."""
    text = flags.text("lr_warmup_steps") or "0"
    value = flags.as_number("lr_warmup_steps", text.removesuffix("%"))
    if text.endswith("%") and value:
        return {"lr_warmup_ratio": value / 100}
    if 0 < value < 1:
        return {"lr_warmup_ratio": value}
    return {"lr_warmup_steps": round(value / processes)}  # kohya's scheduler steps once for each process.


def _torch_scheduler(flags: Settings, path: str, rate: float, processes: int) -> Config:
    name = path.removeprefix("torch.optim.lr_scheduler.")  # Forks have namesakes with other curves.
    if name not in TORCH_CLASSES:
        flags.refuse("lr_scheduler_type", f"{name} is not supported; in its place, {NEAREST}")
        return {}
    flags.ignore(["lr_scheduler", "lr_warmup_steps"], "lr_scheduler_type gives the schedule")
    curve, period_name = TORCH_CLASSES[name]
    arguments = flags.arguments("lr_scheduler_args")
    period = arguments.number(period_name, int)
    if not period:
        flags.refuse("lr_scheduler_type", f"{name} needs {period_name} in --lr_scheduler_args")
    if arguments.number("T_mult") not in (None, 1):
        arguments.refuse("T_mult", "not supported; every cycle is as long as the first here")
    floor = arguments.number("eta_min")
    return {
        "lr_scheduler": curve,
        "lr_period": max(1, round((period or 1) / processes)),
        "lr_warmup_steps": 0,
        "lr_min_ratio": floor / rate if floor and rate else None,
    }


def _named_schedule(flags: Settings, processes: int) -> Config:
    if flags.words("lr_scheduler_args"):
        flags.refuse("lr_scheduler_args", "not supported on this schedule; give --lr_scheduler_num_cycles or _power")
    name = flags.text("lr_scheduler")
    config = _warmup(flags, processes)
    if name == "constant" and any(config.values()):
        flags.report.note("kohya refuses a warm-up on the constant schedule, so it is constant_with_warmup.")
        name = "constant_with_warmup"
    elif name == "cosine_with_min_lr":
        if flags.number("lr_scheduler_num_cycles") != 1:
            flags.refuse("lr_scheduler_num_cycles", "not supported on this schedule, but on cosine_with_restarts")
        name = "cosine"
        config["lr_min_ratio"] = flags.number("lr_scheduler_min_lr_ratio")
    elif name == "cosine_with_restarts":
        config["lr_num_cycles"] = flags.number("lr_scheduler_num_cycles", int)
    elif name == "polynomial":
        config["lr_power"] = flags.number("lr_scheduler_power")
    elif name not in SCHEDULES:
        flags.refuse("lr_scheduler", f"{name} is not supported; without it the rate is constant, and {NEAREST}")
        return {}
    return {"lr_scheduler": name, **config}


def schedule_options(flags: Settings, config: Config, processes: int) -> Config:
    """`config` has the optimizer and its rate."""
    flags.ignore(CURVE_SETTINGS.split(), "only for another schedule")
    if sets_own_rate(config) or config["optimizer"].startswith("ScheduleFree"):
        names = ["lr_scheduler", "lr_scheduler_type", "lr_scheduler_args", "lr_warmup_steps"]
        flags.ignore(names, "this optimizer takes no schedule; in kohya too")
        return {}
    if path := flags.text("lr_scheduler_type"):
        return _torch_scheduler(flags, path, config["learning_rate"], processes)
    return _named_schedule(flags, processes)
