"""Runs several jobs in one process group, since starting a process takes longer than a job."""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

from train_utils import TrainingError, ranks
from train_utils.loading.encodings import Encodings
from train_utils.options import parse_options

from .scripted_scores import scripted_scores
from .support import is_probe, script, spare_the_collector


def sabotage(module, what):
    """On the second rank only, in its second batch."""
    real, calls = module.compute_loss, []

    def compute_loss(model, batch, *args, **kwargs):
        if is_probe(batch):
            return real(model, batch, *args, **kwargs)
        calls.append(None)
        if what in ("SIGTERM", "SIGKILL") and len(calls) == 2:
            os.kill(os.getpid(), getattr(signal, what))
        step = batch.places[0][-1] // 4 + 1  # A place ends in the sample's position, and a step has four.
        if what == "steer" and step == 3:
            Path(kwargs["opts"].output_dir, "finish-now").touch()
        return real(model, batch, *args, **kwargs) * (float("nan") if what == "nan" and len(calls) >= 2 else 1)

    def read(*_):
        raise TrainingError("p9.png cannot be read")

    module.compute_loss = compute_loss
    if what == "file":
        Encodings.read = read


def run_job(name, flags, trouble):
    module, rank = importlib.import_module(name) if name.startswith("my_") else script(name), os.environ["RANK"]
    originals = module.compute_loss, Encodings.read
    if trouble and rank == "1":
        sabotage(module, trouble)
    opts = parse_options(module.Options, [flag.replace("{rank}", rank) for flag in flags])
    spare_the_collector()
    try:
        with scripted_scores({0: 0.2, 1: 0.8, 2: 0.5, 3: 0.5, 4: 0.5}):
            module.main(opts)
    except TrainingError as error:
        assert error.on_every_rank
        Path(f"{opts.output_dir}-error-{rank}.txt").write_text(str(error))
    module.compute_loss, Encodings.read = originals
    assert ranks.count() == 2


if __name__ == "__main__":
    import accelerate

    accelerate.Accelerator.end_training = lambda _: None  # It would close the process group.
    if ranks.engine_name() == "deepspeed":
        import deepspeed

        # On a CPU it would spend two minutes compiling an operator that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # It refuses fp16 on a processor without that arithmetic, where torch's slower kernels still work.
        type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run_job(*job)
