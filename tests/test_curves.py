"""Each method's first steps against a stored curve, so that a change to what it learns shows without a whole lesson.

After a change that is meant, see that `python tasks.py slow` still learns, and then store the new curves:

    STORE_CURVES=1 pytest tests/test_curves.py
"""

import json
import os

import pytest

from .support import METHODS, ROOT, joined, metrics, prior, recorded_updates, train

FILE = ROOT / "tests" / "data" / "curves.json"
STEPS = 6  # Into the second epoch.
FLAGS = {
    "lora": "--train_text_encoder --lora_alpha 8",
    "dreambooth": "PRIOR",
    "instruct_pix2pix": "--conditioning_dropout_prob 0.2",
}


def curve_of(name, data):
    """An update is its length, and how far it goes against the gradient. Neither depends on the weights' order."""
    flags = f"--max_train_steps {STEPS} --train_batch_size 2 {FLAGS.get(name, '').replace('PRIOR', prior(data))}"
    flags += " --learning_rate 1e-4"  # At 1e-3, another processor's rounding grows to 10% within these steps.
    with recorded_updates() as updates:
        out = train(name, data, "out", flags)
    weights, gradients = ([joined(each).double() for each in part] for part in zip(*updates, strict=True))
    changes = [after - before for before, after in zip(weights, weights[1:], strict=False)]
    return {
        "loss": metrics(out, "loss"),
        "grad_norm": metrics(out, "grad_norm"),
        "change": [change.norm().item() for change in changes],
        "descent": [-(change @ gradient).item() for change, gradient in zip(changes, gradients, strict=False)],
        "distance": [(each - weights[0]).norm().item() for each in weights[1:]],
    }


@pytest.mark.parametrize("name", METHODS)
def test_the_first_steps_follow_the_stored_curve(name, data):
    curve, stored = curve_of(name, data), json.loads(FILE.read_text())
    if os.environ.get("STORE_CURVES"):
        stored[name] = {key: [float(f"{value:.6g}") for value in values] for key, values in curve.items()}
        FILE.write_text(json.dumps(stored, indent=1) + "\n")
        pytest.skip("stored, and not compared")
    assert min(stored[name]["change"]) > 0
    for key, values in curve.items():
        assert values == pytest.approx(stored[name][key], rel=0.002), key  # Other processors round differently.
