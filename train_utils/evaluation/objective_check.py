"""Before the first step: the model, the loss and the samplers must all mean the same objective."""

from .. import ranks
from ..batches import TrainingData
from ..checks.loss_objective import PROBES, LossFunction, loss_mismatch
from ..checks.model_objective import check_model_fits
from ..console import warn
from ..diffusion.verification import check_scheduler_fits
from ..errors import TrainingError
from ..models import BaseModel
from ..models.adapter_flags import continues_an_adapter
from ..optimization import Updater
from ..randomness import seeded_at
from ..run import Run


def check_objective(run: Run, updater: Updater, base: BaseModel, data: TrainingData, loss_fn: LossFunction) -> None:
    """Stop a new run on a mismatch. A resumed run goes on as it began."""
    if not base.objective.verify:
        return
    schedule = base.schedule
    if base.objective.has_custom_formulas:  # A sampler that a prompt names knows only the config.
        for sampler in {prompt.sampler for prompt in data.prompts if prompt.sampler}:
            check_scheduler_fits(schedule, sampler)

    model = updater.module
    is_known = base.is_pocket and not continues_an_adapter(model)  # The built-in model predicts epsilon.
    with updater.evaluating(), ranks.together(), run.precision.autocast(), seeded_at("probes"):
        batches = data.probe_batches(PROBES)
        mismatch = loss_mismatch(loss_fn, model, batches, schedule) if data.has_images else ""
        if not (mismatch or is_known or run.resumed):
            check_model_fits(model, batches, base)

    if mismatch and run.resumed:
        warn(mismatch)
    elif mismatch:
        raise TrainingError(mismatch, on_every_rank=True)
