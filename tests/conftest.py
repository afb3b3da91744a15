import os
import tempfile
from pathlib import Path

import pytest

# Before anything imports them: one core for each worker, and but for DINOv2, no network or user's cache.
_home = tempfile.TemporaryDirectory()
_users_home = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser()
os.environ.setdefault("USERS_HUB_CACHE", os.environ.pop("HF_HUB_CACHE", str(_users_home / "hub")))
os.environ.update(HF_HOME=_home.name, HF_HUB_OFFLINE="1", WANDB_MODE="offline", OMP_NUM_THREADS="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
for _name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
    del os.environ[_name]

pytest.register_assert_rewrite("tests.support")


def pytest_terminal_summary(terminalreporter):
    names = (report.nodeid for report in terminalreporter.stats.get("passed", ()))
    for kind in {name.split("[")[1].split("-vae")[0] for name in names if "test_real_vae" in name}:
        terminalreporter.write_line(f"The real-size VAE tests ran on: {kind}-vae")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Five captioned images in three shapes, with paired ones beside them. Tests must not change it."""
    from .support import make_dataset

    return make_dataset(tmp_path_factory.mktemp("data") / "images")


@pytest.fixture(scope="session")
def dinov2():
    from .support import score_model

    return score_model()


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _path_for_new_processes(monkeypatch):
    tests = Path(__file__).resolve().parent
    monkeypatch.setenv("PYTHONPATH", f"{tests.parent}{os.pathsep}{tests / 'startup'}")
