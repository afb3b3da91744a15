"""kohya's optimizers, as ours."""

import inspect

from ...errors import TrainingError
from ...options.optimizer_classes import MODULES, check_arguments, optimizer_class
from ...options.pairs import keyword_arguments
from .settings import Config, Settings

# These packages' classes are the ones that kohya's short names stand for.
ORIGINAL_PACKAGES = ("dadaptation", "schedulefree", "lion_pytorch", "came_pytorch", "prodigyopt")
ORIGINAL_CLASSES = {("torch", "AdamW"), ("bitsandbytes", "AdamW8bit"), ("transformers", "Adafactor")}
NESTEROV = {"momentum": "0.9", "nesterov": "True"}
OPTIMIZERS = {  # By kohya's name: ours, and the arguments that make its defaults kohya's.
    "adamw": ("adamw", {}),
    "adamw8bit": ("adamw8bit", {}),
    "adafactor": ("adafactor", {"scale_parameter": "True", "relative_step": "True", "weight_decay": "0"}),
    "prodigy": ("prodigy", {"weight_decay": "0", "use_bias_correction": "False", "safeguard_warmup": "False"}),
    "lion": ("Lion", {}),
    "came": ("CAME", {}),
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
    "dadaptation": "DAdaptAdam",
    "dadaptadampreprint": "DAdaptAdam",
    "dadaptadan": "DAdaptAdam",  # pytorch_optimizer has a DAdaptAdan, but it takes other steps than the original.
    "dadaptadanip": "DAdaptAdam",
    "prodigyplusschedulefree": "Prodigy",
}
D_ADAPTATION_NAMES = {"decouple": "weight_decouple", "use_bias_correction": "bias_correction"}
IDLE_ARGUMENTS = ("log_every", "use_triton", "foreach", "fsdp_in_use")


def _given_name(flags: Settings) -> str:
    flags.ignore(["optimizer_type", "use_lion_optimizer"], "use_8bit_adam or use_lion_optimizer chooses the optimizer")
    if flags.switch("use_8bit_adam"):
        return "AdamW8bit"
    if flags.switch("use_lion_optimizer"):
        return "Lion"
    return flags.text("optimizer_type") or "AdamW"


def _name_and_defaults(given: str) -> tuple[str, dict[str, str]]:
    """kohya takes a short name, or a class's whole path."""
    path, _, name = given.rpartition(".")
    package = path.partition(".")[0]
    is_a_forks_came = name == "CAME" and package not in MODULES  # They copy pytorch_optimizer's.
    if not package or package in ORIGINAL_PACKAGES or (package, name) in ORIGINAL_CLASSES or is_a_forks_came:
        return OPTIMIZERS.get(name.lower(), (name, {}))
    return (f"{package}.{name}" if package in MODULES else given), {}


def _class_of(flags: Settings, name: str) -> type | None:
    """None if it is refused, or if its package is still to be installed."""
    try:
        return optimizer_class(name)
    except TrainingError as error:
        if isinstance(error.__cause__, ImportError):
            flags.report.note(str(error))
        else:
            why = str(error).removeprefix("--optimizer ")
            flags.refuse("optimizer_type", f"{why} (without it, the optimizer is AdamW, at the same rates)")
        return None


def _required_by(kind: type) -> dict[str, None]:
    """Stand-ins for the arguments that a class cannot do without, so that the others can be checked one by one."""
    _, *parameters = inspect.signature(kind).parameters.values()
    named = [each for each in parameters if each.kind is not each.VAR_KEYWORD and each.name != "lr"]
    return {each.name: None for each in named if each.default is each.empty}


def _arguments(flags: Settings, name: str, kind: type | None) -> dict[str, str]:
    given = flags.arguments("optimizer_args")
    given.ignore(IDLE_ARGUMENTS, "speed and logging")
    renamed = D_ADAPTATION_NAMES if name.startswith("DAdapt") else {}
    arguments = {}
    for key in given.values:
        if key in IDLE_ARGUMENTS:
            continue
        ours = renamed.get(key, key)
        value = given.raw(key)
        try:
            parsed = keyword_arguments("optimizer_args", [f"{ours}={value}"])
            if kind:
                check_arguments(kind, _required_by(kind) | parsed)
            arguments[ours] = value
        except TrainingError as error:
            given.refuse(key, str(error).removeprefix("--optimizer_args").lstrip(": "))
    return arguments


def optimizer_options(flags: Settings) -> Config:
    given = _given_name(flags)
    short_name = given.rpartition(".")[2]
    if nearest := NEAREST.get(short_name.lower()):
        # Left out, it would be AdamW at a rate near 1, so `--skip` is no way on.
        flags.report.refuse(
            f"{flags.label('optimizer_type')}: {short_name} is not supported; add the nearest, "
            f"--optimizer_type {nearest}"
        )
        name, defaults = _name_and_defaults(nearest)
    else:
        name, defaults = _name_and_defaults(given)
    kind = _class_of(flags, name)

    arguments = defaults | _arguments(flags, name, kind)
    if name == "adafactor" and arguments.get("warmup_init", "").lower() == "true":
        arguments["relative_step"] = "True"
    words = [f"{key}={value}" for key, value in arguments.items()]
    return {"optimizer": name, "optimizer_args": words, "max_grad_norm": flags.number("max_grad_norm")}


def sets_own_rate(config: Config) -> bool:
    return bool(keyword_arguments("optimizer_args", config["optimizer_args"]).get("relative_step"))


def known_class(config: Config) -> type | None:
    """The optimizer's class, unless it is refused or not installed, which `optimizer_options` has reported."""
    try:
        return optimizer_class(config["optimizer"])
    except TrainingError:
        return None


def weight_decay(config: Config) -> float:
    """The decay that kohya's run would have: the given one, or else the class's own."""
    arguments = keyword_arguments("optimizer_args", config["optimizer_args"])
    if "weight_decay" in arguments:
        return arguments["weight_decay"]
    kind = known_class(config)
    if kind is None:  # Then only the name tells.
        return 0.01 if config["optimizer"].lower().startswith(("adamw", "pagedadamw")) else 0.0
    parameter = inspect.signature(kind).parameters.get("weight_decay")
    return parameter.default if parameter else 0.0
