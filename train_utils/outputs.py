"""All that a run writes: logs, checkpoints, snapshots, validation images, the report and the final weights."""

from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn

from .batches import Batch
from .checkpoints import Checkpoints
from .evaluation import Validation
from .export import Snapshots
from .export.common import Export
from .models import TextEncoders
from .rescuer import rescuer
from .run import Saved, StepResult


class Outputs:
    """The context around a training loop. Every process makes every call.

    Entering it resumes from a checkpoint or samples the untrained model. Leaving it writes the final weights, or after
    an error a checkpoint of the finished steps.

    loss_fn: the loop's loss, as a function of the model and a batch. It gives the held-out loss. Creating this object
        also calls it some 30 times with a stand-in model, to check that it trains the schedule's objective.
    state: the script's own objects, tensors, dicts and lists for the checkpoints, by name.
    text_encoders: the trained ones, if the export does not name them.
    image_guidance: guidance scales, by key, for paired images that training sometimes zeroes.
    notes, pipeline_arguments: text for the model card, and arguments for the pipeline's call in its code.
    """

    def __init__(
        self,
        export: Export,
        loss_fn: Callable[[nn.Module, Batch], Tensor],
        *,
        state: Mapping[str, Any] | None = None,
        text_encoders: TextEncoders | None = None,
        image_guidance: Mapping[str, float] | None = None,
        notes: str = "",
        pipeline_arguments: Mapping[str, object] | None = None,
    ) -> None:
        self.export = export
        self.run = export.run
        self.notes = notes
        self.pipeline_arguments = pipeline_arguments
        self.saved: Saved | None = None  # Once the context is left.

        self.snapshots = Snapshots(export)
        also_write = export.write if export.is_small else None  # So that each checkpoint has a LoRA ready for use.
        self.checkpoints = Checkpoints(export.run, export.updater, export.data, state=state, also_write=also_write)
        self.validation = Validation(
            export.run,
            export.updater,
            export.base,
            export.data,
            loss_fn,
            text_encoders=text_encoders or export.text_encoders,
            image_guidance=image_guidance,
        )

    def __enter__(self) -> Self:
        self.checkpoints.resume()
        self.validation.sample_baseline()
        return self

    def after_step(self, step: int, result: StepResult) -> None:
        """Log the step, and validate and save when that is due. Call it last in each step."""
        held_out_loss = self.validation.held_out_loss(step)
        plan = self.export.updater.plan
        self.run.log(
            step,
            result,
            held_out_loss=held_out_loss,
            planned_memory_gib=round(plan.estimate / 2**30, 3),
            checkpointed_blocks=len(plan.checkpointed),
        )
        self.checkpoints.save_if_due(step, held_out_loss)
        self.snapshots.save_if_due(step)
        self.validation.sample_if_due(step)
        if self.run.opts.stop_when_done and self.run.ends_early(step):  # Only this step's scores have told.
            self.checkpoints.save_if_due(step)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            rescuer.rescue(error)  # A checkpoint, by checkpoints/rescue.py. The error then goes on.
            return
        try:
            self._finish()
        except BaseException as late_error:
            rescuer.rescue(late_error)
            raise

    def _finish(self) -> None:
        """The weights come first, so that nothing after them can cost the result."""
        self.saved = self.export.save(self.notes, self.pipeline_arguments)
        self.validation.finish(self.saved)
        self.run.finish(self.saved)
