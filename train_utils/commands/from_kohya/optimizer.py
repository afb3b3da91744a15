"""kohya's optimizers and learning-rate schedules, as ours."""

from typing import Any

from ...errors import TrainingError
from ...options.optimizer_classes import MODULES, check_arguments, finds_one_rate, optimizer_class
from ...options.pairs import keyword_arguments
from .settings import Settings

Config = dict[str, Any]

ORIGINAL_PACKAGES = ("dadaptation", "schedulefree", "lion_pytorch", "came_pytorch", "prodigyopt")
NESTEROV = {"momentum": "0.9", "nesterov": "True"}
OPTIMIZERS = {  # By kohya's name: ours, and the arguments that make its defaults kohya's.
    "adamw": ("adamw", {}),
    "adamw8bit": ("adamw8bit", {}),
    "adafactor": ("adafactor", {"scale_parameter": "True", "relative_step": "True", "weight_decay": "0"}),
    "prodigy": ("prodigy", {"weight_decay": "0", "use_bias_correction": "False", "safeguard_warmup": "False"}),
    "lion": ("Lion", {}),
    "sgdnesterov": ("SGD", NESTEROV),
    "sgdnesterov8bit": ("SGD8bit", NESTEROV),
    "dadaptadam": ("DAdaptAdam", {}),
    "dadaptadagrad": ("DAdaptAdaGrad", {"eps": "1e-6"}),
    "dadaptlion": ("DAdaptLion", {"betas": "0.9,0.99", "weight_decouple": "True"}),
    "dadaptsgd": ("DAdaptSGD", {"momentum": "0"}),
    "adamwschedulefree": ("ScheduleFreeAdamW", {}),
    "radamschedulefree": ("ScheduleFreeRAdam", {}),
    "sgdschedulefree": ("ScheduleFreeSGD", {}),
}
NEAREST = {
    # pytorch_optimizer has a DAdaptAdan, but it takes other steps than the original.
    **dict.fromkeys(("dadaptation", "dadaptadampreprint", "dadaptadan", "dadaptadanip"), "DAdaptAdam"),
    "prodigyplusschedulefree": "Prodigy or AdamWScheduleFree",
}
D_ADAPTATION_NAMES = {"decouple": "weight_decouple", "use_bias_correction": "bias_correction"}
IDLE_ARGUMENTS = ("log_every", "use_triton", "foreach", "fsdp_in_use")
SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")
SCHEDULER_CLASSES = {
    "CosineAnnealingLR": ("cosine", "T_max"),
    "CosineAnnealingWarmRestarts": ("cosine_with_restarts", "T_0"),
}


def _name_and_defaults(flags: Settings) -> tuple[str, dict[str, str]]:
    switched = "AdamW8bit" if flags.switch("use_8bit_adam") else "Lion" if flags.switch("use_lion_optimizer") else None
    given = switched or flags.text("optimizer_type") or "AdamW"
    package, name = given.partition(".")[0] * ("." in given), given.rpartition(".")[2]
    is_kohyas_own = (package, name) in {
        ("torch", "AdamW"),
        ("bitsandbytes", "AdamW8bit"),
        ("transformers", "Adafactor"),
    }
    if name.lower() in NEAREST:
        flags.refuse("optimizer_type", f"{name} is not supported; the nearest is {NEAREST[name.lower()]}")
        return "adamw", {}
    if package in ("", *ORIGINAL_PACKAGES) or is_kohyas_own:
        return OPTIMIZERS.get(name.lower(), (name, {}))
    return f"{package}.{name}" if package in MODULES else given, {}


def optimizer_options(flags: Settings) -> Config:
    problems = len(flags.report.problems)
    (name, defaults), given = _name_and_defaults(flags), flags.pairs("optimizer_args")
    renamed = D_ADAPTATION_NAMES if name.startswith("DAdapt") else {}
    arguments = defaults | {renamed.get(key, key): value for key, value in given.items() if key not in IDLE_ARGUMENTS}
    if idle := [f"{key} in --optimizer_args" for key in given if key in IDLE_ARGUMENTS]:
        flags.report.no_effect["speed and logging"] += idle
    if name == "adafactor" and arguments.get("warmup_init") == "True":
        arguments["relative_step"] = "True"
    words = [f"{key}={value}" for key, value in arguments.items()]
    try:
        parsed = keyword_arguments("optimizer_args", words)
        if len(flags.report.problems) == problems:  # Or the class is only a stand-in.
            check_arguments(optimizer_class(name), parsed)
    except TrainingError as error:
        is_missing_package = isinstance(error.__cause__, ImportError)
        (flags.report.notes if is_missing_package else flags.report.problems).append(
            str(error).replace("--optimizer ", "--optimizer_type ")
        )
        words *= is_missing_package
    return {"optimizer": name, "optimizer_args": words, "max_grad_norm": flags.number("max_grad_norm")}


def sets_own_rate(config: Config) -> bool:
    return "relative_step=True" in config["optimizer_args"]


def _warmup(flags: Settings, processes: int) -> Config:
    if not flags.is_given("lr_warmup_steps"):
        return {"lr_warmup_steps": 0}
    text = flags.text("lr_warmup_steps") or "0"
    value = Settings({"lr_warmup_steps": text.removesuffix("%")}, flags.report).number("lr_warmup_steps") or 0
    if text.endswith("%") or 0 < value < 1:
        return {"lr_warmup_ratio": value / 100 if text.endswith("%") else value}
    return {"lr_warmup_steps": round(value / processes)}  # kohya's scheduler steps once for each process.


def _scheduler_class(flags: Settings, name: str, rate: float, processes: int) -> Config:
    if name not in SCHEDULER_CLASSES:
        flags.refuse("lr_scheduler_type", f"{name} is not supported; a copy of the script takes any torch scheduler")
        return {}
    curve, length = SCHEDULER_CLASSES[name]
    arguments = Settings(flags.pairs("lr_scheduler_args"), flags.report, "{} in --lr_scheduler_args")
    if not (period := arguments.number(length, int)):
        flags.refuse("lr_scheduler_args", f"{name} needs {length}")
    if arguments.number("T_mult") not in (None, 1):
        arguments.refuse("T_mult", "not supported; every cycle is as long as the first here")
    floor = (arguments.number("eta_min") or 0) / rate if rate else 0
    for other in list(arguments.unread):
        arguments.refuse(other, "not supported; drop it")
    period = max(1, round((period or 1) / processes))
    return {"lr_scheduler": curve, "lr_period": period, "lr_warmup_steps": 0, "lr_min_ratio": floor or None}


def schedule_options(flags: Settings, config: Config, processes: int) -> Config:
    """`config` has the optimizer and its rate."""
    if sets_own_rate(config) or config["optimizer"].startswith("ScheduleFree"):
        return {}
    if name := flags.text("lr_scheduler_type"):
        return _scheduler_class(flags, name.rpartition(".")[2], config["learning_rate"], processes)
    if flags.is_given("lr_scheduler_args") and flags.words("lr_scheduler_args"):
        flags.refuse("lr_scheduler_args", "not supported here; use --lr_scheduler_num_cycles, _power or _min_lr_ratio")
    name, own = flags.text("lr_scheduler"), _warmup(flags, processes)
    if name == "constant" and any(own.values()):
        flags.report.notes.append("kohya refuses a warm-up on the constant schedule, so it is constant_with_warmup.")
        name = "constant_with_warmup"
    if name == "cosine_with_min_lr":
        if flags.number("lr_scheduler_num_cycles") != 1:
            flags.refuse("lr_scheduler_num_cycles", "not supported on this schedule; use cosine_with_restarts")
        name, own["lr_min_ratio"] = "cosine", flags.number("lr_scheduler_min_lr_ratio")
    if name not in SCHEDULES:
        flags.refuse("lr_scheduler", f"{name} is not supported; the nearest of {', '.join(SCHEDULES)} may do")
        return {}
    own["lr_num_cycles"] = flags.number("lr_scheduler_num_cycles", int) if name == "cosine_with_restarts" else None
    own["lr_power"] = flags.number("lr_scheduler_power") if name == "polynomial" else None
    return {"lr_scheduler": name, **own}


def rate_options(flags: Settings, config: Config, unet: float, texts: list[float]) -> Config:
    """`texts` has the two encoders' rates if they are trained."""
    if sets_own_rate(config):
        flags.report.notes.append("Adafactor sets its own rate, as in kohya, unless relative_step=False.")
        return {}
    if finds_one_rate(config["optimizer"]):
        if set(texts) - {unet} and unet:
            flags.report.notes.append("This optimizer takes one rate, so the text encoders get the UNet's.")
        return {"learning_rate": unet or max(texts, default=0.0)}
    own = dict(zip(("text_encoder_lr", "text_encoder_2_lr"), dict.fromkeys(texts), strict=False))
    return {"learning_rate": unet or max(texts, default=0.0) * ("^unet" in config.get("exclude_pattern", ())), **own}
