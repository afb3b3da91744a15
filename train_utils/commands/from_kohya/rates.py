"""What is trained, and at which learning rates."""

from ...checks.options import LEAST_FACTOR
from ...options.optimizer_classes import finds_one_rate
from .blocks import BLOCKS, for_each_block
from .network import WITHOUT_THE_UNET, adapter_options
from .optimizer import sets_own_rate, weight_decay
from .settings import Config, Settings

RATES = """
    learning_rate unet_lr text_encoder_lr text_encoder_lr1 text_encoder_lr2 learning_rate_te1 learning_rate_te2
    """
TOO_HIGH = 0.1  # For an optimizer that takes the rate as its step size. Only Prodigy's kind has rates up there.


def _rate(flags: Settings, optimizer: Config, *names: str) -> float:
    """Read the first of these that is given. Of a list, networks.lora and LyCORIS read only the first number."""
    for name in names:
        rates = flags.rates(name) if flags.is_given(name) else []
        if rates:
            return rates[0]
    if finds_one_rate(optimizer["optimizer"]):
        flags.report.note("No rate is given, and kohya's default would keep this optimizer from learning, so it is 1.")
        return 1.0
    return float(flags.defaults["learning_rate"])


def _check_rate(flags: Settings, optimizer: str, rate: float) -> None:
    name = "unet_lr" if flags.is_given("unet_lr") and "unet_lr" not in flags.unread else "learning_rate"
    if finds_one_rate(optimizer) and 0 < rate < LEAST_FACTOR:
        flags.refuse(
            name, f"{optimizer} finds the step size itself, and {rate:g} would keep it from growing; 1 is usual"
        )
    if flags.report.skips("optimizer_type") and rate >= TOO_HIGH:
        flags.refuse(name, f"{rate:g} is for the optimizer that is skipped; give AdamW's, as in --{name} 1e-4")


def _rate_options(flags: Settings, config: Config, unet: float, texts: list[float]) -> Config:
    """`texts` has the two encoders' rates if they are trained."""
    if sets_own_rate(config):
        flags.report.note("Adafactor sets its own rate, as in kohya, unless relative_step=False.")
        return {}
    trains_only_text = WITHOUT_THE_UNET in config.get("exclude_pattern", ())
    finds_rate = finds_one_rate(config["optimizer"])
    rate = max(texts, default=0.0) if not unet and (trains_only_text or finds_rate) else unet
    _check_rate(flags, config["optimizer"], rate)
    if finds_rate:
        if unet and set(texts) - {unet}:
            flags.report.note("This optimizer takes one rate, so the text encoders get the UNet's.")
        return {"learning_rate": rate}
    options = {"learning_rate": rate}
    if texts:
        options["text_encoder_lr"] = texts[0]
    if texts and texts[1] != texts[0]:
        options["text_encoder_2_lr"] = texts[1]
    return options


def lora_and_rates(flags: Settings, optimizer: Config) -> Config:
    flags.ignore(RATES.split(), "another rate overrides it, or its part of the model is not trained")
    unet = 0.0
    if not flags.switch("network_train_text_encoder_only"):
        unet = _rate(flags, optimizer, "unet_lr", "learning_rate")
    texts = []
    if not flags.switch("network_train_unet_only"):
        for own in ("text_encoder_lr1", "text_encoder_lr2"):
            texts.append(_rate(flags, optimizer, own, "text_encoder_lr", "learning_rate"))
        if len(set(flags.rates("text_encoder_lr"))) > 1:
            flags.report.note("kohya gives both encoders the first --text_encoder_lr; text_encoder_2_lr sets another.")
    if not (unet or any(texts)):
        flags.report.refuse("every rate is 0 or its model is left out, so nothing would be trained")

    config = adapter_options(flags, trains_unet=bool(unet), trains_text=any(texts))
    return config | _rate_options(flags, optimizer | config, unet, texts if config["train_text_encoder"] else [])


def whole_model_and_rates(flags: Settings, optimizer: Config) -> Config:
    flags.ignore(["learning_rate_te1", "learning_rate_te2"], "without train_text_encoder")
    rate = _rate(flags, optimizer, "learning_rate")
    texts = []
    if flags.switch("train_text_encoder"):
        for own in ("learning_rate_te1", "learning_rate_te2"):
            texts.append(_rate(flags, optimizer, own, "learning_rate"))
    if not any(texts):
        texts = []

    saves_folder = (flags.text("save_model_as") or "").startswith("diffusers")
    config: Config = {"output_single_file": not saves_folder}
    if block_rates := for_each_block(flags, "block_lr"):
        rate = max(block_rates)
        slower = [(block, own) for block, own in zip(BLOCKS, block_rates, strict=True) if own != rate]
        config["lr_pattern"] = [f"{block}={own / (rate or 1):.6g}" for block, own in slower]
    if not (rate or texts):
        flags.report.refuse("every rate is 0, so nothing would be trained")
    if texts:  # train_sdxl_dreambooth.py trains them, and has decays of its own by default.
        decay = weight_decay(optimizer)
        config |= {"train_full_unet": True, "train_text_encoder": True, "adam_weight_decay_text_encoder": decay}
        if optimizer["optimizer"] in ("adamw", "adamw8bit"):
            config["adam_weight_decay"] = decay
    return config | _rate_options(flags, optimizer, rate, texts)
