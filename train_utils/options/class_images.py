"""The options of prior preservation. A class's first docstring line is its heading in `--help`."""

from dataclasses import dataclass
from typing import Literal

from .specs import When, option

WITHOUT_CLASS_IMAGES = When(
    "without --with_prior_preservation, so no class images are trained on",
    lambda opts: not opts.with_prior_preservation,
)
WITHOUT_A_CLASS = When(
    "without --with_prior_preservation or --preserve_class",
    lambda opts: not (opts.with_prior_preservation or opts.preserve_class),
)


@dataclass(frozen=True, kw_only=True)
class ClassOptions:
    """Keeping the subject's class as it was."""

    with_prior_preservation: bool = option(False, "Also train on images of the class, so that it does not drift.")
    preserve_class: bool = option(False, "Without class images: hold the class prompt's prediction to the base's.")
    class_prompt: str | None = option(
        None, "What the subject is, such as `a dog`; the class images' caption.", ignored=[WITHOUT_A_CLASS]
    )
    class_data_dir: str | None = option(
        None,
        "The class images. Missing ones are generated into it.",
        exact=False,
        creates=True,
        ignored=[WITHOUT_CLASS_IMAGES],
    )
    num_class_images: int = option(
        100, "How many class images to use.", at_least=1, at_most=100_000, in_trial=2, ignored=[WITHOUT_CLASS_IMAGES]
    )
    prior_loss_weight: float = option(1.0, "The weight of the class's loss.", at_least=0, ignored=[WITHOUT_A_CLASS])
    sample_batch_size: int = option(
        4, "Class images generated at once.", at_least=1, at_most=1024, exact=False, ignored=[WITHOUT_CLASS_IMAGES]
    )
    prior_generation_precision: Literal["no", "fp32", "fp16", "bf16"] | None = option(
        None,
        "The precision for generating them; by default that of training.",
        exact=False,
        ignored=[WITHOUT_CLASS_IMAGES],
    )
