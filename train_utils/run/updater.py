"""From losses to new weights: accumulation, loss scaling, clipping, the optimizer, and the guard against NaN."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .. import ranks
from ..console import say, warn
from ..data import Batch, TrainingData
from ..errors import TrainingError, is_out_of_memory, summary
from ..models.ema import MovingAverage
from ..models.memory import MemoryPlan
from ..models.optimizers import make_optimizer, rate_curve, step_one
from ..models.speedups import Speedups
from ..precision.devices import release_memory
from ..randomness import seed_at
from .checkpoint_files import Checkpoint, Shard
from .engine import engine_class
from .memory_guard import MemoryGuard
from .metrics import StepResult
from .session import Run
from .validation_images import evaluation_mode

MAX_BAD_STEPS = 5  # In a row. Overflows while the loss scale is still coming down do not count.


class Updater:
    """Takes the script's one trainable module, readies it for the device, and updates it. Call `model` in the loss."""

    def __init__(self, run: Run, data: TrainingData, module: nn.Module) -> None:
        self.run, self.data, self.module, self.opts = run, data, module, (opts := run.opts)
        engine = engine_class()
        dtype = torch.bfloat16 if opts.full_bf16 else torch.float32
        run.precision.set_dtypes(module, dtype)
        self.memory = MemoryGuard(data.base.budget, module, data.workload(), run.resumed)
        run.precision.prepare(module.train(), dtype, move=not engine.is_sharded)
        self.speedups = Speedups(module, opts, is_sharded=engine.is_sharded)
        self.memory.start(self.speedups)
        trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
        say(f"Training {trained:,} parameters in {self.plan}; {self.speedups}")

        optimizer = make_optimizer(module, opts, data.samples_per_step)
        self.peak_rates = [group["lr"] for group in optimizer.param_groups]
        self.engine = engine(run, module, optimizer)
        self.model, self.optimizer = self.engine.model, self.engine.optimizer
        self.curve = rate_curve(opts, data.total_steps)
        if opts.lr_scheduler != "constant" and opts.lr_warmup_steps >= data.total_steps:
            warn(f"all {data.total_steps} steps are warm-up; lower --lr_warmup_steps, which is {opts.lr_warmup_steps}")
        self.ema = MovingAverage(self.engine.weights(), opts.ema_decay) if opts.use_ema else None
        self.steps_done, self.bad_steps = run.steps_done, 0
        self._losses: list[tuple[Batch, Tensor]] = []
        self._fused_norms: list[Tensor] = []
        self.save_before_stopping: Callable[[], str] = lambda: "Nothing was saved."  # Checkpoints replaces it.
        self._can_repeat = self._is_updating = False
        self._shortage: str | None = None  # What the device said, if this try at the step has run out of memory.
        self._abandoned: Tensor | None = None
        if opts.fused_backward:
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.register_post_accumulate_grad_hook(partial(self._update_during_backward, group))
        self._set_rates()

    @property
    def plan(self) -> MemoryPlan:
        return self.memory.plan

    def _set_rates(self) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * self.curve(self.steps_done + 1)

    def batches(self, step: int) -> Iterator[Batch]:
        """This rank's batches for optimizer step `step`. If memory runs out, it recomputes more and starts again."""
        self._can_repeat = ranks.count() == 1  # Other ranks would be waiting for this one's gradients.
        while True:
            batches = self.data.batches(step)
            while not self._shortage:
                batch = None
                with self._catching_shortage():
                    batch = next(batches, None)
                if batch is None:
                    break
                yield batch
            if not self._shortage:
                self._can_repeat = False
                return
            self._prepare_to_repeat(step, self._shortage)

    @contextmanager
    def _catching_shortage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._shortage = summary(error)
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
        if self._shortage and not self._can_repeat:
            self._stop_for_memory(self._shortage)

    def _discard_step(self) -> None:
        if self._abandoned is not None:  # The script's variable would keep the graph through the next forward pass.
            with suppress(RuntimeError):
                torch.utils.swap_tensors(self._abandoned, self._abandoned.detach())
            torch.zeros((), requires_grad=True).clone().backward()  # Clears what autograd's CPU queue still holds.
        self._losses, self._fused_norms, self._shortage, self._abandoned = [], [], None, None
        self.optimizer.zero_grad()
        release_memory(self.run.precision.device)

    def _prepare_to_repeat(self, step: int, shortage: str) -> None:
        if not self.memory.recompute_more():
            self._stop_for_memory(shortage)
        twice = " (--fused_backward had updated some weights, which get this step twice)" if self._fused_norms else ""
        self._discard_step()
        counts = f"{len(self.plan.recomputed)} of {self.plan.block_count}"
        warn(f"step {step} ran out of memory; repeating it{twice}, and from now on recomputing {counts} blocks")

    def _stop_for_memory(self, shortage: str) -> NoReturn:
        problem = f"step {self.steps_done + 1} ran out of memory ({shortage})"
        if ranks.count() > 1:
            outcome = "One process cannot save alone; --resume_from_checkpoint latest goes back to the last save."
        else:
            is_partial = self.steps_done and (self._is_updating or self._fused_norms)
            self._discard_step()
            outcome = self.save_before_stopping() + " Some weights may have this step's update too." * bool(is_partial)
        raise TrainingError(f"{problem}. {outcome} Try: {self.memory.advice(is_resuming=self.steps_done > 0)}")

    @contextmanager
    def accumulate(self, batch: Batch) -> Iterator[None]:
        """Around each batch's forward pass and `backward`. Running out of memory skips the rest of the block."""
        if self.opts.fused_backward and not batch.is_last:
            raise TrainingError(
                "--fused_backward needs each step in one bucket; with class pictures, pass --no_buckets"
            )
        if self.opts.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        torch.manual_seed(seed_at(*batch.places[0], "dropout"))
        with self._catching_shortage(), self.engine.accumulating(batch.is_last):
            yield

    def backward(self, losses: Tensor, batch: Batch) -> None:
        """`losses` has one value for each sample, or is their mean."""
        self.memory.count_passes(batch)
        with self._catching_shortage():
            self._abandoned = losses
            self._backward(losses.expand(len(batch)), batch)
            self._abandoned = None

    def _backward(self, losses: Tensor, batch: Batch) -> None:
        self.engine.backward(losses.sum() * batch.share)
        if self.opts.cuda_graphs and not batch.is_last:  # The next batch's replay would overwrite the gradients.
            for parameter in self.engine.parameters.values():
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        if batch.share:
            self._losses.append((batch, losses.detach().float()))

    def _update_during_backward(self, group: dict[str, Any], parameter: Tensor) -> None:
        self._fused_norms.append(torch.linalg.vector_norm(parameter.grad, dtype=torch.float32))
        step_one(self.optimizer, group, parameter)

    def step(self) -> StepResult:
        """Clip and update, unless the loss or a gradient is not finite. This is the step's one wait for the device."""
        had_state = bool(self.optimizer.state)
        try:
            return self._step()
        except Exception as error:  # The activations are gone by now, so recomputing more would not help.
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            if self._is_updating and not had_state:
                self.optimizer.state.clear()  # It was only half made.
            self._stop_for_memory(summary(error))

    def _step(self) -> StepResult:
        opts, engine = self.opts, self.engine
        norm = torch.stack(self._fused_norms).norm() if opts.fused_backward else engine.gradient_norm()
        scale = engine.loss_scale()
        own_norm, loss_scale, *own_losses = torch.cat([norm[None], scale[None], *(x for _, x in self._losses)]).tolist()
        names = [name for batch, _ in self._losses for name in batch.names]
        self._losses, self._fused_norms = [], []
        reports = ranks.gather((own_norm, list(zip(names, own_losses, strict=True)), self.memory.passes))
        grad_norm = engine.whole_norm([report[0] for report in reports])
        samples = [sample for report in reports for sample in report[1]]
        loss = sum(value for _, value in samples) / self.data.samples_per_step

        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if is_finite and not opts.fused_backward:
            engine.clip(grad_norm)
            self._is_updating = True
            self._update()
            self._is_updating = False
        engine.end_step()
        self.memory.settle(max(report[2] for report in reports))
        rate = self.optimizer.param_groups[0]["lr"]
        self.steps_done += 1
        self._set_rates()
        if is_finite:
            self.bad_steps = 0
            if self.ema:
                self.ema.update(engine.weights(), self.steps_done)
        elif not (math.isfinite(loss) and loss_scale > 1):
            self._complain(samples, "loss" if not math.isfinite(loss) else "gradient")
        elif self.steps_done == self.data.total_steps and not any(map(engine.optimizer_state, engine.parameters)):
            warn("every step overflowed in fp16 while the loss scale was coming down, so nothing was learnt")
        shown_scale = loss_scale if self.run.precision.scaler.is_enabled() else None
        return StepResult(loss, rate, grad_norm, shown_scale, is_finite, samples, time.perf_counter())

    def _update(self) -> None:
        if not self.opts.full_bf16:
            self.engine.update()
            return
        torch.manual_seed(seed_at(self.opts.seed, self.steps_done, "rounding"))  # The same on every rank.
        for group in self.optimizer.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                step_one(self.optimizer, group, parameter)

    def _complain(self, samples: list[tuple[str, float]], what: str) -> None:
        self.bad_steps += 1
        names = dict.fromkeys(
            [name for name, loss in samples if not math.isfinite(loss)] or [name for name, _ in samples]
        )
        problem = f"step {self.steps_done}: the {what} is not finite for {', '.join(names)}"
        is_last = self.steps_done == self.data.total_steps
        ends_badly = is_last and (self.bad_steps > 1 or self.steps_done == 1)
        if self.opts.fused_backward:
            outcome = "--fused_backward had already changed the weights, so nothing more is saved"
        elif self.bad_steps >= MAX_BAD_STEPS or ends_badly:
            outcome = f"that makes {self.bad_steps} in a row, so training stops and nothing more is saved"
        else:
            warn(f"{problem}; the weights were left as they were")
            return
        is_from_the_start = self.bad_steps == self.steps_done
        cause = (
            "No step has worked: check the base model and the loss, or use another --mixed_precision"
            if is_from_the_start
            else "Training has probably diverged: lower --learning_rate, and resume from an earlier checkpoint"
        )
        raise TrainingError(f"{problem}; {outcome}. {cause}", on_every_rank=True)

    def check_weights(self) -> None:
        """Before anything is saved. Every rank calls it."""
        is_finite = torch.stack([weight.isfinite().all() for weight in self.engine.weights().values()]).all().item()
        if not all(ranks.gather(is_finite)):
            raise TrainingError(
                "training has diverged, and its weights are not saved; lower --learning_rate", on_every_rank=True
            )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside it, `module` has the weights to show or export: averaged if asked, whole, and in evaluation mode.

        Every rank must enter it. Training is unchanged afterwards.
        """
        average = self.engine.replaced_weights(self.ema.averages) if self.ema else nullcontext()
        # Compiling again would cost more than it saves, and CUDA graphs overwrite outputs that have no backward pass.
        eager: Any = torch.compiler.set_stance("force_eager") if self.opts.compile else nullcontext()
        with eager, torch.no_grad(), average, self.engine.gathered(), evaluation_mode(self.module):
            yield

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor | Shard]]:
        """Plain values and tensors. Frozen weights are not among them."""
        engine = self.engine
        scalars: dict[str, Any] = {}
        tensors = {f"weight/{name}": engine.to_save(name, part) for name, part in engine.weights().items()}
        for name in engine.parameters:
            if self.ema:
                tensors[f"average/{name}"] = engine.to_save(name, self.ema.averages[name])
            for key, value in engine.optimizer_state(name).items():
                (tensors if isinstance(value, Tensor | Shard) else scalars)[f"optimizer/{name}/{key}"] = value
        # Prodigy keeps its running estimates among each group's settings.
        estimates = [{k: g[k] for k in g if k in ("k", "d") or k.startswith("d_")} for g in self.optimizer.param_groups]
        values = {
            "scalars": scalars,
            "estimates": estimates,
            "scaler": engine.scaler_state(),
            "bad_steps": self.bad_steps,
        }
        return values, tensors

    @torch.no_grad()
    def load_state(self, checkpoint: Checkpoint) -> None:
        engine, values, keys = self.engine, checkpoint.state["updater"], checkpoint.keys()
        saved_names = {key.removeprefix("weight/") for key in keys if key.startswith("weight/")}
        before = checkpoint.state["options"]
        if before["optimizer"] != self.opts.optimizer:
            raise TrainingError(f"{checkpoint.folder} was trained with --optimizer {before['optimizer']}")
        misfit = f"{checkpoint.folder} trained other weights than this run does; pass the options in its state.json"
        if differing := saved_names ^ engine.parameters.keys():
            raise TrainingError(f"{misfit} (only one has {min(differing)})")
        states: dict[str, dict[str, Any]] = {name: {} for name in engine.parameters}
        for key in (key for key in [*keys, *values["scalars"]] if key.startswith("optimizer/")):
            _, name, field = key.split("/")
            states[name][field] = key
        weights = engine.weights()
        for name, part in weights.items():
            whole = checkpoint.tensor(f"weight/{name}")
            if whole.shape != engine.shape(name):
                raise TrainingError(f"{misfit} ({name} has shape {list(whole.shape)}, not {list(engine.shape(name))})")
            part.copy_(engine.my_part(name, whole))
            if self.ema:
                average = checkpoint.tensor(f"average/{name}") if before["use_ema"] else whole
                self.ema.averages[name].copy_(engine.my_part(name, average))
            if fields := states[name]:
                scalars = values["scalars"]
                state = {
                    field: scalars[key] if key in scalars else checkpoint.tensor(key) for field, key in fields.items()
                }
                engine.load_optimizer_state(name, state)
        engine.weights_changed()
        for group, estimates in zip(self.optimizer.param_groups, values["estimates"], strict=True):
            group.update(estimates)
        if values["scaler"]:
            engine.load_scaler_state(values["scaler"])
        self.bad_steps = values["bad_steps"]
