"""What we need of peft that it has no public way to do, and the names that only its inner modules have."""

from typing import Any

from .versions import has_changed, importing_from, relying_on

with importing_from("peft"):
    from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING as PEFT_TYPE_TO_TUNER_MAPPING
    from peft.tuners.loha import LoHaLayer as LoHaLayer
    from peft.tuners.lokr import LoKrLayer as LoKrLayer
    from peft.tuners.lokr.layer import factorization as factorization
    from peft.tuners.lora import LoraLayer as LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer as BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper as AuxiliaryTrainingWrapper


@relying_on("peft")
def switch_off(layer: Any, is_off: bool) -> None:
    """`enable_adapters` also changes `requires_grad`, which DDP and FSDP have already read."""
    layer._disable_adapters = is_off
    if layer.disable_adapters != is_off:  # A reference pass would silently include the adapter.
        raise has_changed("peft", "an adapter cannot be switched off")
