"""A run's output folder: locking it, finding where to resume, claiming it, and uploading from it."""

from pathlib import Path

from .. import ranks
from ..errors import TrainingError
from ..options import TrainOptions
from ..options.parser import stored_values, to_toml
from .hub import Upload
from .lock import OutputLock
from .metrics import Metrics
from .output_folder import Claim, choose_run_id, holds_a_trial
from .record import CHOICE_FILE, CONFIG_FILE, LOSSES_FILE, METRICS_FILE, RunFiles
from .resume_point import find_resume_point
from .sample_losses import loss_key


class OutputFolder:
    """Creating it only looks and locks. Nothing in the folder changes before `claim`."""

    def __init__(self, opts: TrainOptions, path: Path) -> None:
        self.path = path
        self._lock = OutputLock(path)
        with ranks.together():
            if ranks.is_main() and self._lock.exists() and not opts.dry_run:
                self._lock.acquire()  # Before the slow stages, and before trusting a checkpoint to stay.

        has_trial = not opts.dry_run and holds_a_trial(path, opts.pretrained_model_name_or_path)
        self.resumed = find_resume_point(opts, path, has_trial=has_trial)
        self.run_id: str = ranks.gather(choose_run_id(path, self.resumed))[0]
        self._claim = Claim(
            folder=path,
            run_id=self.run_id,
            resumed=self.resumed,
            overwrite=opts.overwrite_output_dir,
            replaces_trial=has_trial,
        )
        self.files = RunFiles(path, self.run_id)  # Empty until `claim` reads what the run wrote before.
        self.upload: Upload | None = None

    def check_is_free(self) -> None:
        """Stop if the folder holds another run."""
        self._claim.check()

    def claim(self, opts: TrainOptions, metrics: Metrics) -> None:
        """Take the folder, write the config and start the logs. Only the first process calls it."""
        if opts.push_to_hub:
            self.upload = Upload(opts, self.path.resolve().name, self.run_id)
        self._lock.acquire()
        self.files = self._claim.take()
        if self.files.files("choice") and not opts.score:
            reason = f"The steps to come are not scored, so {CHOICE_FILE} is out of date and"
            self.files.set_aside([CHOICE_FILE], reason)
        self.files.write_text(CONFIG_FILE, to_toml(opts))

        self.files.make_room(METRICS_FILE)
        self.files.make_room(LOSSES_FILE)
        self.files.add_logs([metrics.path, metrics.samples.path])
        metrics.samples.open(metrics.first_step, loss_key(opts))
        earlier_events = metrics.event_files()
        metrics.open(stored_values(opts))
        self.files.add_logs(metrics.event_files() - earlier_events)

    def release(self, result: list[str] | None) -> None:
        """Upload the result's files if that was asked for, and unlock the folder."""
        with ranks.together():
            if self.upload and result is None:
                raise TrainingError("--push_to_hub has nothing to upload: pass the export's result to run.finish")
            if self.upload and result is not None:
                self.upload.send(self.files, result)
        self._lock.release()
