"""A few short runs that together have every pair of the options that touch the model."""

import math
from itertools import combinations
from random import Random

import pytest

from .support import assert_same_bits, metrics, train

AXES = [
    ("", "--mixed_precision fp16", "--mixed_precision bf16"),
    ("", "--frozen_dtype fp16", "--frozen_dtype fp8"),
    ("", "--use_dora", "--adapter_type loha", "--adapter_type lokr"),
    ("", "--lora_targets feedforward", "--lora_targets convolutions"),
    ("", "--optimizer prodigy --learning_rate 1", "--optimizer adamw8bit", "--optimizer adafactor"),
    ("", "--full_bf16", "--fused_backward --max_grad_norm 0"),
    ("", "--train_text_encoder"),
    ("", "--new_tokens '<x>' --trigger_word '<x>'"),
    ("", "--lora_dropout 0.1"),
    ("", "--gradient_checkpointing"),
    ("", "--no_fusion"),
    ("", "--no_autocast"),
    ("", "--use_ema"),
    ("", "--max_token_length 150"),
]


def is_refused(row):
    """With a message, as other tests show."""
    precision, frozen, adapter, _, optimizer, update = row[:6]
    return (
        ("fp8" in frozen and bool(adapter))
        or ("prodigy" in optimizer and bool(update))
        or ("full_bf16" in update and "bf16" not in precision)
        or ("fused" in update and "fp16" in precision)
    )


def pairs_in(row):
    return set(combinations(enumerate(row), 2))


def covering_rows():
    rng = Random(0)
    candidates = [row for _ in range(1500) if not is_refused(row := tuple(map(rng.choice, AXES)))]
    pairs, rows = {row: pairs_in(row) for row in candidates}, []
    missing = set().union(*pairs.values())
    while missing:
        rows.append(max(candidates, key=lambda row: len(pairs[row] & missing)))
        missing -= pairs[rows[-1]]
    return rows


ROWS = covering_rows()


@pytest.mark.quick
def test_only_the_eight_refused_pairs_are_missing():
    every = sum(len(first) * len(second) for first, second in combinations(AXES, 2))
    assert every - len(set().union(*map(pairs_in, ROWS))) == 8


@pytest.mark.parametrize("row", ROWS, ids=range(len(ROWS)))
def test_a_run_starts_from_the_base_models_loss_and_resumes_exactly(row, data, reference):
    extra = f"{' '.join(row)} --max_train_steps 2"
    out = train("lora", data, "out", f"{extra} --checkpointing_steps 1")
    if not (row[7] or row[13]):  # Those change what the model is told.
        assert metrics(out, "loss")[0] == pytest.approx(metrics(reference(), "loss")[0], rel=0.1)
    assert all(0 < norm < math.inf for norm in metrics(out, "grad_norm"))
    assert_same_bits(out, train("lora", data, "resumed", f"{extra} --resume_from_checkpoint out/checkpoint-1"))


def test_dora_with_dropout_on_convolutions_takes_a_narrow_base(data):
    extra = "--use_dora --lora_dropout 0.1 --lora_targets convolutions --learning_rate 1e-2"
    wide, narrow = (train("lora", data, f"out{len(more)}", extra + more) for more in ("", " --frozen_dtype fp16"))
    assert metrics(narrow, "loss") == pytest.approx(metrics(wide, "loss"), rel=0.01)
