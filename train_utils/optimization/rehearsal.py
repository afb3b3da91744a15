"""A forward and a backward pass that leave no trace, so that their memory can be measured before the first step."""

from contextlib import ExitStack

import torch
from torch import Tensor

from ..batches import TrainingData
from ..checks.loss_objective import LossFunction
from ..memory.measurement import Measurement
from ..models.peft_adapters import adapters_restored
from ..randomness import device_generator_restored, seeded_at
from .accumulation import Accumulation
from .state import TrainingState


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def rehearse(loss_fn: LossFunction, data: TrainingData, state: TrainingState, measurement: Measurement) -> None:
    """Run the loss on the largest batch as a step would. Weights, buffers and generators end as they were."""
    engine = state.engine
    with ExitStack() as clean_up, seeded_at("rehearsal"), device_generator_restored(engine.device):
        buffers = state.buffers_with_copies()
        clean_up.callback(Accumulation(buffers_before=buffers).undo)
        clean_up.callback(engine.optimizer.zero_grad)
        clean_up.enter_context(adapters_restored(engine.module))
        if data.opts.fused_backward:  # Each gradient is used and dropped as soon as it is there.
            for parameter in engine.parameters.values():
                clean_up.enter_context(parameter.register_post_accumulate_grad_hook(_drop_gradient))
        elif data.accumulates:  # All but a step's first batch run beside the gradients of the others.
            engine.make_gradients()
        if data.opts.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

        batch = data.largest_batch()
        with engine.accumulating(is_last=False):
            with engine.precision.autocast():
                losses = loss_fn(engine.model, batch)
            measurement.start_backward()
            # Times zero, for gradients that cannot be dropped: DeepSpeed's, and those of the script's other models.
            engine.backward(0 * losses.sum())
        del batch, losses
        measurement.end_backward()
