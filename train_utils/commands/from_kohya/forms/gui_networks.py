"""The GUI's `LoRA_type`, as kohya's network module and its arguments."""

from ..recipe import LORA_PLUS, Table
from ..settings import Settings

DROPOUTS = ["rank_dropout", "module_dropout"]
CONVOLUTIONS = ["conv_dim", "conv_alpha"]
BLOCK_RATES = ["down_lr_weight", "mid_lr_weight", "up_lr_weight", "block_lr_zero_threshold"]
BLOCK_RANKS = ["block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas"]
LYCORIS = [*CONVOLUTIONS, "use_tucker", "use_scalar", "bypass_mode", "dora_wd", "rank_dropout_scale", "train_norm"]
LOKR = ["factor", "use_cp", "decompose_both"]
OF_OTHER_TYPES = ["unit", "constrain", "rescaled", "train_on_input", "LyCORIS_preset"]
TYPES = {  # The module, LyCORIS' algorithm, and the fields that it gets besides the dropouts and LoRA+.
    "Standard": ("networks.lora", None, BLOCK_RATES + BLOCK_RANKS),
    "Kohya LoCon": ("networks.lora", None, CONVOLUTIONS + BLOCK_RATES + BLOCK_RANKS),
    "Kohya LoHa": ("networks.loha", None, [*CONVOLUTIONS, "use_tucker"]),
    "Kohya LoKr": ("networks.lokr", None, [*CONVOLUTIONS, "use_tucker", "factor"]),
    "LoCon": ("lycoris.kohya", "locon", LYCORIS),
    "LyCORIS/LoCon": ("lycoris.kohya", "locon", LYCORIS),
    "LyCORIS/LoHa": ("lycoris.kohya", "loha", LYCORIS),
    "LyCORIS/LoKr": ("lycoris.kohya", "lokr", LYCORIS + LOKR),
}


def network_settings(preset: Settings) -> Table:
    kind = preset.text("LoRA_type") or "Standard"
    if kind not in TYPES:
        preset.refuse("LoRA_type", f"{kind} is not supported; {', '.join(TYPES)} are, and Standard is the default")
    module, algorithm, fields = TYPES.get(kind, TYPES["Standard"])

    names = [name for name in (*fields, *DROPOUTS, *LORA_PLUS) if preset.is_on(name)]
    if module in ("networks.loha", "networks.lokr") and "conv_dim" not in names:
        names = [name for name in names if name != "conv_alpha"]
    elif "conv_dim" in fields and "conv_dim" not in names and preset.is_given("conv_dim"):
        names.append("conv_dim")  # For these modules, a rank of 0 is not the same as none.
    arguments = [f"{name}={preset.take(name)}" for name in names]
    if algorithm:
        arguments += [f"algo={algorithm}", f"preset={preset.take('LyCORIS_preset') or 'full'}"]

    preset.ignore([*fields, *DROPOUTS, *LORA_PLUS], "0 or off, which the GUI does not pass on")
    preset.ignore(BLOCK_RATES + BLOCK_RANKS + LYCORIS + LOKR + OF_OTHER_TYPES, "only for another LoRA_type")
    return {"network_module": module, "network_args": arguments}
