"""Does each optimizer class resume to the same bits? This tries all of pytorch_optimizer's, or those that are named.

It exits non-zero if one resumes differently, learns nothing, or is refused without being known to be unusable.
"""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from train_utils import AutocastManager, TrainingError
from train_utils.errors import require
from train_utils.formats.checkpoint import Checkpoint, write_checkpoint
from train_utils.optimization import make_optimizer
from train_utils.optimization.checks import check_optimizer
from train_utils.optimization.engine import Engine
from train_utils.optimization.state import TrainingState
from train_utils.options import TrainOptions
from train_utils.options.optimizer_classes import check_arguments, optimizer_class
from train_utils.randomness import seeded_at

EXACT, REFUSED = "resumes exactly", "is refused"
# They need a closure, second derivatives, the model, special groups or arguments, or keep objects as their state.
UNUSABLE = """
    lbfgs sparseadam adago adahessian adalomo adammini adamuon alig bsam conda demo distributedmuon lomo muonclip
    normuon ranger21 scalableshampoo sophiah pytorch_optimizer.muon
    """.split()  # noqa: SIM905
HALFWAY = 7  # Past the first steps, in which several optimizers only warm up.


def small_state(name: str) -> TrainingState:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 72, bias=False), nn.Linear(72, 4, bias=False))
    check_arguments(optimizer_class(name), {})
    opts = TrainOptions(optimizer=name, learning_rate=0.01)
    optimizer = make_optimizer([{"params": list(model.parameters())}], opts, torch.device("cpu"))
    check_optimizer(model, optimizer, is_sharded=False, steps_singly=False)
    accelerator = SimpleNamespace(prepare_model=lambda module: module)
    return TrainingState(Engine(accelerator, AutocastManager("no", "cpu"), model, optimizer, 0), None, None, 0)


def weights_after(state: TrainingState, steps: range) -> Tensor:
    for step in steps:
        with seeded_at(step):  # As a run's update is.
            state.engine.module(torch.randn(8, 64)).square().mean().backward()
            state.engine.update()
        state.engine.end_step()
    return nn.utils.parameters_to_vector(state.engine.module.parameters()).detach()


def verdict(name: str, folder: Path) -> str:
    try:
        unbroken = small_state(name)
    except TrainingError:
        is_expected = name.lower() in UNUSABLE or name.rpartition(".")[2].lower() in UNUSABLE
        return REFUSED if is_expected else "is refused, though it should work"
    halfway = weights_after(unbroken, range(HALFWAY))
    values, tensors = unbroken.save()
    write_checkpoint(folder, {"step": HALFWAY, "updater": values}, tensors)
    resumed = small_state(name)
    resumed.load(Checkpoint.open(folder / f"checkpoint-{HALFWAY}"), has_same_settings=True)
    expected, actual = (weights_after(state, range(HALFWAY, 2 * HALFWAY)) for state in (unbroken, resumed))
    if expected.equal(halfway):
        return "learns nothing"
    return EXACT if actual.equal(expected) else "resumes differently"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", help="As --optimizer takes them.")
    names = parser.parse_args().names
    if not names:
        supported = require("pytorch_optimizer", "The sweep").get_supported_optimizers()
        names = [f"pytorch_optimizer.{name}" for name in supported]
    by_verdict: dict[str, list[str]] = {}
    for name in names:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, redirect_stdout(io.StringIO()):
            by_verdict.setdefault(verdict(name, Path(folder)), []).append(name.rpartition(".")[2])
    for outcome, own in by_verdict.items():
        print(f"{outcome} ({len(own)}): {', '.join(own)}")
    raise SystemExit(bool(by_verdict.keys() - {EXACT, REFUSED}))


if __name__ == "__main__":
    main()
