"""Scripts and checkpoints from earlier releases, against what those releases' own library computed.

Nothing in tests/data that belongs to a release may be regenerated. `release-results.json` has each run's losses, and
`projections` of its exported weights from before and after training. Other processors round differently, so those are
compared within 1% of the change, and bit for bit only with today's script on the same machine.
"""

import ast
import json
import shutil

import numpy as np
import pytest

from .support import (
    EXAMPLES,
    RELEASED,
    ROOT,
    SCRIPTS,
    assert_same_bits,
    flat,
    metrics,
    prior,
    run_copy,
    train,
    validation_image,
    weights,
)

DATA = ROOT / "tests" / "data"
RESULTS = json.loads((DATA / "release-results.json").read_text())


def projections(out):
    numbers, rng = flat(weights(out)).double().numpy(), np.random.RandomState(0)
    return np.array([numbers @ (rng.randint(2, size=len(numbers)) - 0.5) for _ in range(8)])


def assert_as_released(out, expected):
    before, after = np.array(expected["before"]), np.array(expected["after"])
    assert np.linalg.norm(projections(out) - after) < 0.01 * np.linalg.norm(after - before)
    assert metrics(out, "loss") == pytest.approx(expected["loss"], rel=1e-3)
    assert metrics(out, "lr") == pytest.approx(expected["lr"], rel=1e-9)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_released_script_gives_the_released_weights_and_so_does_todays(name, data):
    expected = RESULTS["scripts"][name]
    flags = expected["flags"].replace("PRIOR", prior(data))
    old, new = (
        run_copy(name, [], data, "old", f"{flags} --output_name same", validate=True, folder=RELEASED),
        train(name, data, "new", f"{flags} --output_name same", validate=True),
    )
    assert_as_released(old, expected)
    assert_same_bits(old, new)
    assert np.array_equal(validation_image(old, 4), validation_image(new, 4))
    assert sorted(path.relative_to(old) for path in old.rglob("*")) == sorted(
        p.relative_to(new) for p in new.rglob("*")
    )
    resume = f"{flags} --resume_from_checkpoint new/checkpoint-2"
    assert_same_bits(run_copy(name, [], data, "resumed", resume, folder=RELEASED), new)


@pytest.mark.parametrize("folder", RESULTS["checkpoints"])
def test_a_stored_checkpoint_resumes_to_the_released_result(folder, data, capsys):
    expected = RESULTS["checkpoints"][folder]
    shutil.copytree(DATA / folder, "stored")
    # The releases resumed in the precision of these flags, not in the checkpoint's.
    flags = f"--mixed_precision no {expected['flags']} --resume_from_checkpoint stored"
    assert_as_released(train("lora", data, "out", flags), expected)
    assert "the images in a step" not in capsys.readouterr().err


def test_a_change_since_a_version_1_checkpoint_is_named(data, capsys):
    train("lora", data, "out", f"--rank 1 --resume_from_checkpoint {DATA / 'checkpoint-v1'} --train_batch_size 2")
    assert "the images in a step" in capsys.readouterr().err


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_released_example_gives_todays_weights(name, data, reference):
    old = run_copy(name, [], data, "old", validate=True, folder=RELEASED)
    assert_same_bits(old, reference(name, validate=True))
    assert np.array_equal(validation_image(old, 3), validation_image(reference(name, validate=True), 3))


def test_a_released_script_saves_when_its_loop_fails(data, capsys):
    failing = ("    noise = sample", "    if batch.places[0][-1] == 2:\n        raise MemoryError\n    noise = sample")
    with pytest.raises(SystemExit):
        run_copy("lora", [failing], data, "out", folder=RELEASED, as_typed=True)
    assert "checkpoint-2 is saved" in capsys.readouterr().err


def test_a_released_script_has_a_dry_run(data, capsys):
    with pytest.raises(SystemExit) as stop:
        run_copy("dreambooth", [], data, "out", f"--dry_run {prior(data)}", folder=RELEASED)
    assert stop.value.code == 0 and "class images: 3" in capsys.readouterr().out


@pytest.mark.quick
def test_every_name_that_a_released_script_imports_is_there():
    nodes = [node for path in RELEASED.rglob("*.py") for node in ast.parse(path.read_text()).body]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("train_utils")]
    names = {(node.module, alias.name) for node in imports for alias in node.names}
    assert names
    for module, name in names:
        assert getattr(__import__(module, fromlist=[name]), name) is not None
