"""Runs test_accelerator.py on the stand-in mps device, which needs a process of its own."""

import os
import re
import sys

import pytest

from train_utils.precision.devices import resolve_device

from . import mps_standin
from .support import ROOT, succeed

pytestmark = pytest.mark.skipif(resolve_device().type != "cpu", reason="test_accelerator.py runs on the real GPU")
STANDIN = [sys.executable, "-m", "tests.mps_standin"]


@pytest.fixture(autouse=True)
def _built():
    try:
        mps_standin.build()
    except mps_standin.Unavailable as reason:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(str(reason))


@pytest.mark.parametrize("selection", ["each_mode", "not each_mode"])
def test_on_the_standin(selection, tmp_path):
    arguments = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", "-k", selection]
    result = succeed(*STANDIN, "-m", "pytest", *arguments, ROOT / "tests" / "test_accelerator.py")
    assert re.search(r"\d+ passed", result.stdout) and "skipped" not in result.stdout.splitlines()[-1]
