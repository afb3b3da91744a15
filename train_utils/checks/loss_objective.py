"""Whether a script's loss trains the objective that its schedule will sample with.

The loss is called with a stand-in for the model's forward pass, so no UNet runs. The stand-in sees what input the model
would get, and the loss's gradient shows which prediction it wants. Only clear evidence counts: a loss that cannot be
read in this way, such as one that encodes its own latents, passes with a note.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..console import say
from ..diffusion import NoiseSchedule
from ..diffusion.schedule import Coefficients
from ..errors import summary
from ..loading.batch import Batch, Images
from ..models.peft_adapters import adapters_restored

LossFunction = Callable[[nn.Module, Batch], Tensor]

PROBES = 6
INPUT_TOLERANCE = 0.015  # Of the latents' share in the input. Flow's and SDXL's differ by up to 0.07.
TARGET_TOLERANCE = 0.2
SEARCH_RANGE = 8.0  # How far from the schedule's target the best prediction is looked for.
SEARCH_STEPS = 8
ADVICE = (
    "Validation, `sample` and the exported files follow the schedule, so they would be wrong. Call the schedule's "
    "add_noise, model_time and target, which --prediction_type turns into rectified flow or v-prediction. Declare "
    "another objective with base.noise_schedule(kind=, scheduler=); docs/objectives.md shows how"
)


class Call(NamedTuple):
    """One forward pass that the loss makes with gradients."""

    noisy_latents: Tensor
    time: float
    mix: Coefficients  # The schedule's, at that time.
    noise: Tensor  # What the input holds besides the latents, by the schedule.
    prediction: Tensor


class Input(NamedTuple):
    """What a probe has found of the latents in the model's input."""

    probe: "Probe"
    call: Call
    factor: float
    arranged: Tensor  # The latents as the script has flipped or moved them.


@dataclass
class PerfectModel:
    """It knows the clean latents, and so predicts the schedule's target exactly, plus an offset for each call."""

    schedule: NoiseSchedule
    latents: Tensor
    offsets: Sequence[Tensor | float] = ()
    calls: list[Call] = field(default_factory=list)

    def __call__(self, noisy_latents: Tensor, times: Tensor, *_: object, **__: object) -> Tensor:
        times = torch.as_tensor(times, device=noisy_latents.device).flatten()
        mix = self.schedule.coefficients_at(times[0])
        noisy_latents = noisy_latents.detach().float()
        noise = mix.noise_in(noisy_latents, self.latents)
        prediction = mix.target(self.latents, noise)
        if torch.is_grad_enabled():  # Otherwise it is a teacher's or a reference pass.
            offset = self.offsets[len(self.calls)] if self.offsets else 0.0
            prediction = (prediction + offset).requires_grad_()
            self.calls.append(Call(noisy_latents, times[0].item(), mix, noise, prediction))
        return prediction


@dataclass
class Probe:
    """The loss on one sample, whose latents are replaced by known ones."""

    loss_fn: LossFunction
    model: nn.Module
    batch: Batch
    schedule: NoiseSchedule

    def __post_init__(self) -> None:
        # Uniform, so that rearranging them keeps their values but mixing them does not. Without a mean, which some
        # kinds of noise depend on.
        shape = self.batch.latents.shape[1:]
        latents = 3.5 * self.batch.random("probe", lambda generator: torch.rand(shape, generator=generator))
        self.latents = latents - latents.mean(dim=(2, 3), keepdim=True)

    def _run(self, stand_in: PerfectModel, latents: Tensor) -> Tensor:
        paired = Images({key: latents.clone() for key in self.batch.paired_latents})
        batch = replace(self.batch, latents=latents.clone(), paired_latents=paired, metrics={})
        torch.manual_seed(0)  # A loss that uses torch's own generator must get the same noise each time.
        # A loss that fails on the stand-in may do so between switching adapters off and on.
        with patch.object(self.model, "forward", stand_in), adapters_restored(self.model), torch.enable_grad():
            return self.loss_fn(self.model, batch).sum()

    def _calls(self, latents: Tensor) -> list[Call]:
        stand_in = PerfectModel(self.schedule, self.latents)  # Always the same, so that only the batch differs.
        self._run(stand_in, latents)
        return stand_in.calls

    def latents_in_input(self) -> Input | None:
        """How the latents reach the model. None unless its input has a multiple of them, in any arrangement."""
        values = self.latents.flatten().sort().values
        for call, without in zip(self._calls(self.latents), self._calls(0 * self.latents), strict=True):
            difference = call.noisy_latents - without.noisy_latents
            in_input = difference[:1].flatten().sort().values  # Sorted, since a script may flip or roll them.
            factor = in_input.norm() / values.norm()
            if in_input.shape == values.shape and (in_input - factor * values).std() < 0.02 * factor:
                return Input(self, call, factor.item(), difference / factor)
        return None

    def _slopes(self, clean: Tensor, offsets: Sequence[Tensor | float]) -> list[Tensor]:
        """The sign of the loss's gradient for each call's prediction."""
        stand_in = PerfectModel(self.schedule, clean, offsets)
        loss = self._run(stand_in, self.latents)
        predictions = [call.prediction for call in stand_in.calls]
        return [gradient.sign() for gradient in torch.autograd.grad(loss, predictions, materialize_grads=True)]

    def wanted_target(self, clean: Tensor) -> str | None:
        """The target that the loss wants, if clearly not the schedule's. `clean` are the latents that it noises."""
        stand_in = PerfectModel(self.schedule, clean)
        self._run(stand_in, self.latents)
        calls = stand_in.calls

        below = self._slopes(clean, [-TARGET_TOLERANCE] * len(calls))
        above = self._slopes(clean, [TARGET_TOLERANCE] * len(calls))
        for before, after in zip(below, above, strict=True):
            counted = after != 0  # A mask may leave some elements out.
            if ((before < 0) & (after > 0)).sum() >= 0.9 * counted.sum():
                return None  # The usual case: the loss is lowest at the schedule's target.

        # Bisect each element's best prediction, which works for any kind of error, squared or not.
        offsets = [torch.zeros_like(call.prediction) for call in calls]
        for step in range(1, SEARCH_STEPS + 1):
            slopes = self._slopes(clean, offsets)
            offsets = [offset - slope * SEARCH_RANGE / 2**step for offset, slope in zip(offsets, slopes, strict=True)]
        for call, offset, slope in zip(calls, offsets, above, strict=True):
            if other := _other_target(call, call.prediction.detach() + offset, clean, slope != 0):
                return other
        return None


def _other_target(call: Call, best: Tensor, latents: Tensor, counted: Tensor) -> str | None:
    """Describe the best prediction, if it is a mix of latents and noise, and not the schedule's."""
    basis = torch.stack([latents.expand_as(best)[counted], call.noise[counted]], dim=1).cpu().double()
    best = best[counted].cpu().double()
    weights = torch.linalg.lstsq(basis, best).solution
    is_a_mix = (basis @ weights - best).square().mean() < 0.1 * best.square().mean()

    of_latents, of_noise = weights.tolist()
    alpha, sigma, target_alpha, target_sigma = (value.item() for value in call.mix)
    # A teacher's prediction may be a multiple of its input. No objective is, since it would teach nothing.
    differs_from_input = abs(of_latents * sigma - of_noise * alpha) > 0.2 * weights.norm()
    differs_from_target = max(abs(of_latents - target_alpha), abs(of_noise - target_sigma)) > TARGET_TOLERANCE
    if not (is_a_mix and differs_from_input and differs_from_target):
        return None
    return (
        f"at time {call.time:g} its target is {_formula(of_latents, of_noise)}, and the schedule's is "
        f"{_formula(target_alpha, target_sigma)}"
    )


def _formula(of_latents: float, of_noise: float) -> str:
    return f"{of_latents:z.1f} * latents {'-' if of_noise < -0.05 else '+'} {abs(of_noise):.1f} * noise"


def _evidence(inputs: Sequence[Input], schedule: NoiseSchedule) -> str | None:
    """What shows that the loss departs from the schedule, if anything does."""
    # A script may scale or mix its latents before it adds noise, so one factor for all timesteps is allowed.
    factors = torch.tensor([found.factor for found in inputs])
    alphas = torch.tensor([found.call.mix.alpha.item() for found in inputs])
    scale = (factors @ alphas / (alphas @ alphas)).item()
    if not (factors - scale * alphas).abs().max() < INPUT_TOLERANCE:
        last_time = schedule.model_time(torch.tensor([schedule.length - 1], device=schedule.device)).item()
        if last_time > 100 and all(found.call.time <= 1 for found in inputs):
            return f"the model is told times up to 1, and the schedule's model_time goes up to {last_time:g}"
        worst = int((factors - alphas).abs().argmax())
        return (
            f"at time {inputs[worst].call.time:g} the model gets {factors[worst]:.2f} * latents in its input, and the "
            f"schedule has {alphas[worst]:.2f} * latents"
        )

    targets = [target for found in inputs if (target := found.probe.wanted_target(scale * found.arranged))]
    if len(targets) < 2:
        return None
    # The target is read in terms of the schedule's input, so with another input a right target looks wrong too.
    noise_std = max(found.call.noise.std().item() for found in inputs)
    if max(abs(scale - 1), abs(noise_std - 1)) > TARGET_TOLERANCE:
        return (
            "the model's input is not the schedule's for the time that it is told, so look at that time and at how "
            f"noise is added. Read as the schedule's input, {targets[0]}"
        )
    return targets[0]


def loss_mismatch(loss_fn: LossFunction, model: nn.Module, batches: Sequence[Batch], schedule: NoiseSchedule) -> str:
    """A message on how the loss departs from the schedule, or an empty one. Each batch has one sample."""
    unchecked = "The loss is not checked against the schedule, since"
    try:
        probes = [Probe(loss_fn, model, batch, schedule) for batch in batches]
        inputs = [found for probe in probes if (found := probe.latents_in_input())]
        if len(inputs) < 2:
            say(f"{unchecked} the model's input is not a mix of batch.latents and noise.")
            return ""
        evidence = _evidence(inputs, schedule)
    except Exception as error:  # If the loss itself is at fault, and not the stand-in, the first step will say so.
        say(f"{unchecked} it fails on a stand-in model ({summary(error)}).")
        return ""
    return f"the loss does not train the schedule's objective ({schedule}): {evidence}. {ADVICE}" if evidence else ""
