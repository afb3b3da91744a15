import gc
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

# Before anything imports them: one core for each worker, and but for DINOv2, no network or user's cache.
_home = tempfile.TemporaryDirectory()
_users_home = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser()
os.environ.setdefault("USERS_HUB_CACHE", os.environ.pop("HF_HUB_CACHE", str(_users_home / "hub")))
os.environ.update(HF_HOME=_home.name, HF_HUB_OFFLINE="1", WANDB_MODE="offline", OMP_NUM_THREADS="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
for _name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
    del os.environ[_name]

gc.set_threshold(100_000)  # Building a model makes many objects and little garbage.
pytest.register_assert_rewrite("tests.support")


def pytest_terminal_summary(terminalreporter):
    names = [report.nodeid for report in terminalreporter.stats.get("passed", ()) if "test_real_vae" in report.nodeid]
    for kind in ("sdxl", "random"):
        if any(f"[{kind}-" in name for name in names):
            terminalreporter.write_line(f"The VAE of the real size was: {kind}")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Gives the path at which `make(path)` has made something, once for all workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root

    def made(key, make):
        folder = root / f"once-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / "done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                (folder / "done").touch()
        return folder

    return made


@pytest.fixture(scope="session")
def data(once):
    """Five captioned images in three shapes, with paired ones beside them. Tests must not change it."""
    from .support import make_dataset

    return once("data", lambda folder: make_dataset(folder / "set" / "images")) / "set" / "images"


@pytest.fixture(scope="session")
def reference(once, data):
    """The folder of a run on `data` with these flags, which all tests share and none may change.

    It runs in another process, so a test's patches cannot reach it.
    """
    from .support import flags_for, python, script_path, succeeded

    def run(name="lora", extra="", *, validate=False):
        def make(folder):
            succeeded(python(script_path(name), *flags_for(name, data, folder / "out", extra, validate=validate)))

        return once((name, extra.split(), validate), make) / "out"

    return run


@pytest.fixture(scope="session")
def dinov2():
    from train_utils.options.groups import SCORE_MODEL

    from .support import score_model

    return score_model(SCORE_MODEL, is_required=True)


@pytest.fixture(scope="session")
def siglip():
    from train_utils.options.groups import SCORE_PROMPT_MODEL

    from .support import score_model

    return score_model(SCORE_PROMPT_MODEL, is_required=False)


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _path_for_new_processes(monkeypatch):
    tests = Path(__file__).resolve().parent
    monkeypatch.setenv("PYTHONPATH", f"{tests.parent}{os.pathsep}{tests / 'startup'}")
