"""One optimizer step: accumulation, loss scaling, clipping and the update, and trying again if memory runs out."""

import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import ranks
from ..batches import Batch, TrainingData
from ..checks.loss_objective import LossFunction
from ..console import say, warn
from ..errors import Diverged, TrainingError, is_out_of_memory, summary
from ..memory.guard import MemoryGuard, MemoryPlan
from ..memory.measurement import Measurement
from ..models.kohya_adapters import NormLimit
from ..options import TrainOptions
from ..options.adapter import AdapterFlags
from ..options.specs import optional_group
from ..precision.devices import release_memory
from ..precision.modules import evaluation_mode
from ..randomness import seed_at, seeded_at
from ..run import StepResult
from ..speed.speedups import Speedups
from .accumulation import Accumulation, Totals
from .checks import check_nothing_is_left_out, refuse
from .divergence import report_bad_step
from .per_parameter import step_one
from .rehearsal import rehearse
from .state import TrainingState


class Updater:
    """Turns each step's losses into an update of the weights. `prepare` returns it.

    The loss calls `model`, which is `module` wrapped for several processes.
    """

    def __init__(
        self,
        opts: TrainOptions,
        data: TrainingData,
        state: TrainingState,
        memory: MemoryGuard,
        speedups: Speedups,
        stop_run: Callable[[str, str], NoReturn],
    ) -> None:
        self.opts = opts
        self.data = data
        self.state = state
        self.memory = memory
        self.speedups = speedups
        self.engine = state.engine
        self.model = self.engine.model
        self.module = self.engine.module
        self.optimizer = self.engine.optimizer
        self.ema = state.ema
        self.is_sharded = self.engine.is_sharded
        self._stop_run = stop_run
        self.scheduler_steps_at_update: int | None = None
        self.has_started = state.steps_done >= data.total_steps  # A finished run may be resumed only to export it.
        self._accumulation = Accumulation()
        max_norm = optional_group(AdapterFlags, opts).scale_weight_norms
        self._norm_limit = NormLimit(self.module, max_norm) if max_norm else None
        self._has_buffers = bool(state.buffers())
        self._can_repeat = False  # Whether `batches` can run the step again after it runs out of memory.
        self._is_updating = False  # Stays True if the optimizer fails with only some weights changed.
        self._may_step = False  # Tells our calls of optimizer.step() from the script's.
        self._oom_message: str | None = None  # What the device said, if this try at the step has run out of memory.
        self.optimizer.register_step_pre_hook(self._check_caller)

    def plan_memory(self, loss_fn: LossFunction) -> None:
        """Measure `loss_fn` on the largest batch, and checkpoint only as many blocks as the memory requires.

        It changes no weight and no random number. Every rank must call it, before the first step.
        """
        # The ranks of a sharded model wait for each other inside it, so one that fails cannot tell the others.
        with nullcontext() if self.is_sharded else ranks.together():
            measurement = self._measure(loss_fn)
        every_rank_has_measured = all(ranks.gather(measurement is not None))
        if measurement and every_rank_has_measured:
            self.memory.make_plan(measurement, self.data.decoder())
            say(f"Training in {self.plan}")

    def _measure(self, loss_fn: LossFunction) -> Measurement | None:
        try:
            return self.memory.measure(partial(rehearse, loss_fn, self.data, self.state))
        except Exception as error:
            if isinstance(error, TrainingError) or self.is_sharded:
                raise
            # It may need something that only the loop provides. Any other fault comes again in the first step.
            warn(f"the loss could not be run before the first step, to measure its memory ({summary(error)})")
            return None

    def _start(self) -> None:
        check_nothing_is_left_out(self.module, self.engine.parameters, self.optimizer, self.state.lr_scheduler)
        if not self.plan.estimate:
            say(f"Training in {self.plan}, since updater.plan_memory(loss_fn) has measured no step")
        if self.opts.fused_backward:
            self._fuse_updates_into_backward()
        self.has_started = True

    def _fuse_updates_into_backward(self) -> None:
        names = {parameter: name for name, parameter in self.engine.parameters.items()}
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                update = partial(self._update_during_backward, names[parameter], group)
                parameter.register_post_accumulate_grad_hook(update)

    @property
    def steps_done(self) -> int:
        return self.state.steps_done

    @property
    def plan(self) -> MemoryPlan:
        return self.memory.plan

    def check_is_after(self, step: int, caller: str) -> None:
        if step != self.steps_done:
            raise refuse(f"{caller} was called for step {step}, but updater.step() has finished {self.steps_done}")

    def _check_caller(self, *_: Any) -> None:
        if not self._may_step:
            raise refuse(
                "updater.step() unscales, clips and steps the optimizer, so drop the script's optimizer.step()"
            )

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        self._may_step = True
        try:
            yield
        finally:
            self._may_step = False

    def batches(self, step: int) -> Iterator[Batch]:
        """Yield this rank's batches for an optimizer step, and all of them again if memory runs out.

        `accumulate` and `backward` catch that error and only note it. When the script's loop asks for the next batch,
        this generator sees the note, drops the step's gradients, checkpoints more blocks and starts over. Whatever
        else the script does in that loop is then repeated too.
        """
        self._can_repeat = ranks.count() == 1  # Other ranks would be waiting for this one's gradients.
        while True:
            batches = self.data.batches(step)
            while not self._oom_message:
                batch = None
                with self._catching_out_of_memory():
                    batch = next(batches, None)
                if batch is None:  # There are no more, or loading one ran out of memory.
                    break
                yield batch
            if not self._oom_message:
                self._can_repeat = False
                return
            self._prepare_to_repeat(step, self._oom_message)

    @contextmanager
    def _catching_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._oom_message = summary(error)
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
        if self._oom_message and not self._can_repeat:
            self._stop_for_memory(self._oom_message)

    def _discard_step(self) -> None:
        self.state.updated_early |= self._accumulation.fused_updates  # No copy is kept from which to undo these.
        self._accumulation.undo()
        self._accumulation = Accumulation()
        self._oom_message = None
        self.optimizer.zero_grad()
        release_memory(self.engine.device)

    def _prepare_to_repeat(self, step: int, oom_message: str) -> None:
        if not self.memory.checkpoint_more():
            self._stop_for_memory(oom_message)
        self._discard_step()
        counts = f"{len(self.plan.checkpointed)} of {self.plan.block_count}"
        warn(f"step {step} ran out of memory; repeating it, now with gradient checkpointing in {counts} blocks")

    def _stop_for_memory(self, oom_message: str) -> NoReturn:
        advice = self.memory.advice(is_resuming=self.steps_done > 0)
        self._stop_run(f"step {self.steps_done + 1} ran out of memory ({oom_message})", f"Try: {advice}.")

    def abandon_step(self) -> bool:
        """After a failure, go back to the end of the last finished step. True if some weights are already past it."""
        self._discard_step()
        # The failure may have come between updater.step() and the script's lr_scheduler.step().
        scheduler_is_behind = self.state.scheduler_steps == self.steps_done - 1
        if scheduler_is_behind and self.state.scheduler_steps == self.scheduler_steps_at_update:
            self.state.step_scheduler(1)
        return self._is_updating or bool(self.state.updated_early)

    @contextmanager
    def accumulate(self, batch: Batch) -> Iterator[None]:
        """The context for one batch's forward pass and `backward`.

        It seeds torch's global generator from the batch, so that dropout repeats on resuming. If the forward pass
        runs out of memory, the rest of the block is skipped; see `batches`.
        """
        if not self.has_started:
            self._start()
        if self.opts.fused_backward and not batch.is_last:
            raise TrainingError("--fused_backward needs each step in one bucket; with class images, pass --no_buckets")
        if self._has_buffers and not self._accumulation.buffers_before:
            self._accumulation.buffers_before = self.state.buffers_with_copies()
        if self.opts.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        torch.manual_seed(seed_at(*batch.places[0], "dropout"))
        with self._catching_out_of_memory(), self.engine.accumulating(batch.is_last):
            yield

    def backward(self, losses: Tensor, batch: Batch) -> None:
        """Add the batch's gradients to the step's. `losses` has one value for each sample, or is their mean."""
        if not losses.requires_grad:
            raise refuse(
                "the loss does not depend on any trainable parameter; is the prediction detached, or are the "
                "adapters still disabled?"
            )
        with self._catching_out_of_memory(), self._stepping():
            self._accumulation.pending_losses = losses
            self._backward(losses, batch)
            self._accumulation.pending_losses = None

    def _backward(self, losses: Tensor, batch: Batch) -> None:
        is_mean = losses.numel() < len(batch)
        losses = batch.per_sample(losses, "the loss")
        self.engine.backward(losses.sum() * batch.share)
        if self.opts.cuda_graphs and not batch.is_last:  # The next batch's replay would overwrite the gradients.
            for parameter in self.engine.parameters.values():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()
        self._accumulation.add(batch, losses, is_mean=is_mean)

    def _update_during_backward(self, name: str, group: dict[str, Any], parameter: Tensor) -> None:
        self._accumulation.fused_norms.append(torch.linalg.vector_norm(parameter.grad, dtype=torch.float32))
        if name in self.state.updated_early:
            parameter.grad = None
            return
        step_one(self.optimizer, group, parameter)
        self._accumulation.fused_updates.add(name)

    def step(self) -> StepResult:
        """Unscale, clip, step the optimizer and update the EMA, unless the loss or a gradient is not finite."""
        if self._oom_message:
            raise refuse("call updater.step() after the loop over updater.batches, which must now repeat this step")
        if not self._accumulation.batch_count:
            raise refuse("updater.step() has no gradients: call updater.backward(losses, batch) for each batch first")
        had_state = bool(self.optimizer.state)
        try:
            with self._stepping():
                return self._step()
        except Exception as error:  # The activations are gone by now, so checkpointing more would not help.
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            if self._is_updating and not had_state:
                self.optimizer.state.clear()  # It was only half made.
            self._stop_for_memory(summary(error))

    def _step(self) -> StepResult:
        engine = self.engine
        state = self.state
        is_fused = self.opts.fused_backward
        self._check_scheduler_is_stepped()
        if state.steps_done == 0 and not is_fused:
            self._warn_of_unused_weights()

        norm = torch.stack(self._accumulation.fused_norms).norm() if is_fused else engine.gradient_norm()
        totals = self._accumulation.totals(norm, engine.loss_scale())
        grad_norm = engine.whole_norm(totals.norms)
        lr = float(self.optimizer.param_groups[0]["lr"])
        loss = sum(value for _, value in totals.losses) / self.data.samples_per_step
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if is_finite and not is_fused:
            engine.clip(grad_norm)
            self._is_updating = True
            self._update()
            self._is_updating = False

        is_overflow = self._update_loss_scale(totals, loss, is_finite=is_finite)

        self._accumulation = Accumulation()
        self.scheduler_steps_at_update = state.scheduler_steps
        state.updated_early.clear()
        state.steps_done += 1

        is_last = state.steps_done == self.data.total_steps
        has_learnt = is_finite or state.loss_scale_history.highest_working_scale > 0
        if is_finite:
            self._after_good_step(totals, lr)
        elif not is_overflow:
            state.bad_steps += 1
            report_bad_step(
                state.steps_done,
                state.bad_steps,
                totals.losses,
                is_last=is_last,
                was_applied=is_fused,
                has_learnt=has_learnt,
            )
        if is_last and not has_learnt:
            raise Diverged(
                "nothing was learnt, because the gradients still overflow in fp16. Train for more steps, so that the "
                "loss scale can come down, or use another --mixed_precision",
                on_every_rank=True,
            )
        scale = totals.loss_scale if engine.scales_loss else None
        return StepResult(
            loss=loss,
            lr=lr,
            grad_norm=grad_norm,
            loss_scale=scale,
            updated=is_finite,
            sample_losses=totals.losses,
            timestep_quantiles=totals.quantiles,
            finished_at=time.perf_counter(),
            metrics=totals.metrics,
        )

    def _update_loss_scale(self, totals: Totals, loss: float, *, is_finite: bool) -> bool:
        """Set fp16's loss scale for the next step, and zero the gradients. Returns whether this step overflowed."""
        if is_finite or not self.engine.scales_loss:
            self.engine.end_step(None)
            return False
        history = self.state.loss_scale_history
        kept_scale = history.scale_after_bad_step(totals.loss_scale, totals.images, is_loss_finite=math.isfinite(loss))
        self.engine.end_step(kept_scale)  # Without one, the scaler halves the scale, as it should after an overflow.
        return kept_scale is None

    def _warn_of_unused_weights(self) -> None:
        if unused := self.engine.without_gradient():
            warn(f"the loss gave no gradient to {len(unused)} trainable weights, such as {unused[0]}")

    def _after_good_step(self, totals: Totals, lr: float) -> None:
        self.state.bad_steps = 0
        self.state.loss_scale_history.record_good_step(totals.loss_scale, totals.images)
        if self._norm_limit:
            totals.metrics.update(self._norm_limit.apply())
        group = self.optimizer.param_groups[0]
        if "d" in group:  # What Prodigy or D-Adaptation has found.
            totals.metrics["step_size"] = lr * float(group["d"])
        if self.ema:
            self.ema.update(self.engine.weights(), self.steps_done)

    def _check_scheduler_is_stepped(self) -> None:
        if self.steps_done == 0 or self.state.scheduler_steps != 0:
            return
        groups = self.optimizer.param_groups
        problem = f"lr_scheduler.step() has never been called, so the learning rate is still {groups[0]['lr']:g}"
        is_stuck_in_warmup = all(group["lr"] == 0 for group in groups) and any(g.get("initial_lr") for g in groups)
        if is_stuck_in_warmup:
            raise refuse(f"{problem} and nothing is learnt; call it after each updater.step()")
        if self.steps_done == self.data.total_steps - 1:  # Until then, a script may be stepping it once an epoch.
            warn(problem)

    def _update(self) -> None:
        """Step the optimizer under a seed that every rank, and a resumed run, shares.

        Rounding to bf16 and some optimizers are random.
        """
        for name in self.state.updated_early:  # From a checkpoint of a run with --fused_backward.
            self.engine.parameters[name].grad = None
        place = (self.opts.seed, self.steps_done, "rounding")
        torch.manual_seed(seed_at(*place))  # For the device's generator.
        with seeded_at(*place):
            if self.opts.full_bf16:
                self._update_one_by_one()
            else:
                self.engine.update()

    def _update_one_by_one(self) -> None:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    step_one(self.optimizer, group, parameter)

    def check_weights(self) -> None:
        """Stop if a weight is not finite. Every rank calls it before anything is saved."""
        is_finite = torch.stack([weight.isfinite().all() for weight in self.engine.weights().values()]).all().item()
        if not all(ranks.gather(is_finite)):
            raise Diverged(
                "training has diverged, and its weights are not saved; lower --learning_rate", on_every_rank=True
            )

    @contextmanager
    def _schedule_free_average(self) -> Iterator[None]:
        """Switch a schedule-free optimizer to its averaged weights inside the context.

        The training weights come back from a copy, because the optimizer's own way back would round them.
        """
        optimizer: Any = self.optimizer
        if not (hasattr(optimizer, "eval") and hasattr(optimizer, "train")):
            yield
            return
        with self.engine.replaced_weights(self.engine.weights()):
            optimizer.eval()
            try:
                yield
            finally:
                optimizer.train()

    def _averaged(self) -> AbstractContextManager[None]:
        return self.engine.replaced_weights(self.ema.averages) if self.ema else self._schedule_free_average()

    def evaluated_weights(self) -> dict[str, Tensor]:
        """Copy to the host this rank's part of the trained weights, as `evaluating` gives them."""
        with torch.no_grad(), self._averaged():
            return {name: weight.to("cpu", copy=True) for name, weight in self.engine.weights().items()}

    @contextmanager
    def evaluating(self, earlier: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        """Give `module` the weights to show or export: averaged if asked, whole, and in evaluation mode.

        `earlier` are other weights, from `evaluated_weights`. Every rank must enter. Training is unchanged afterwards.
        """
        weights = self._averaged() if earlier is None else self.engine.replaced_weights(earlier)
        # Compiling again would cost more than it saves, and CUDA graphs overwrite outputs that have no backward pass.
        eager: Any = torch.compiler.set_stance("force_eager") if self.opts.compile else nullcontext()
        with eager, torch.no_grad(), weights, self.engine.gathered(), evaluation_mode(self.module):
            yield
