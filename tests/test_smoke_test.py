"""The smoke test passes all nine scripts, and names each fault that is planted in a copy."""

import socket
import sys
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState
from huggingface_hub import constants

from train_utils.testing import SmokeTestFailure, smoke_test

from .support import METHODS, ROOT, edited, python, recipe, script_path, spare_the_collector
from .test_edits import AFTER_STEP, LOOP, OUTPUTS, after_the_loop, before

LOSS = "    losses = (errors"
LIGHT = ["--lora_targets", "attention", "--train_batch_size", 1]


@pytest.fixture(autouse=True)
def _leaves_nothing_and_needs_no_network(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it looked for a host"))
    spare_the_collector()
    argv, path, state = list(sys.argv), list(sys.path), dict(AcceleratorState._shared_state)
    yield
    assert (sys.argv, sys.path, AcceleratorState._shared_state) == (argv, path, state)
    assert [each.name for each in Path().iterdir() if not each.name.startswith("my_")] == []


@pytest.mark.parametrize("name", METHODS)
def test_every_script_passes(name, capsys):
    smoke_test(script_path(name))
    assert "Resuming from" in capsys.readouterr().out


def test_a_copy_with_a_module_beside_it_passes_on_the_flags_of_a_real_run(data, capsys):
    Path("my_loss.py").write_text("def absolute(prediction, target):\n    return (prediction - target).abs()\n")
    edits = [before(LOSS, "from my_loss import absolute; errors = absolute(prediction, target)")]
    real = f"--config {ROOT / 'configs/mac-16gb.toml'} --pretrained_model_name_or_path gone.safetensors --device cuda"
    real += " --resolution 1024 --max_train_steps 800 --output_dir out --push_to_hub --resume_from_checkpoint latest"
    real += " --pretrained_vae_model_name_or_path someone/vae --init_lora gone.safetensors"
    smoke_test(edited("lora", edits), *real.split(), "--train_data_dir", data)
    assert "5 images (32x128: 1, 64x64: 3, 128x32: 1)" in capsys.readouterr().out


def test_a_class_folder_is_left_alone(data):
    Path("my_class").mkdir()
    flags = "--with_prior_preservation --class_prompt toy --class_data_dir my_class"
    smoke_test(script_path("dreambooth"), *flags.split(), "--train_data_dir", data)
    assert not any(Path("my_class").iterdir())


def test_an_overflow_in_fp16_is_not_blamed_on_the_learning_rate():
    with pytest.raises(SmokeTestFailure, match="overflow in fp16"):
        smoke_test(edited("lora", [before(LOSS, "errors = 1e6 * errors")]), *LIGHT, "--mixed_precision", "fp16")


def test_state_that_is_handed_to_the_checkpoints_passes():
    smoke_test(edited("lora", recipe("More trained weights, and state of your own")), *LIGHT)


COUNTING = [before("def compute_loss", "calls = []"), before(LOSS, "calls.append(1); errors = errors * len(calls)")]
OWN_AVERAGE = [  # The checkpoints agree, and only the exports differ.
    before(LOOP, "up = next(p for n, p in model.named_parameters() if 'lora_B' in n); total = 0"),
    before(AFTER_STEP, "total = total + up.data"),
    after_the_loop("up.data.copy_(total / data.total_steps)"),
]
FAULTS = {
    "its own options": (
        [before("    run = Run(opts)", "opts = Options(pretrained_model_name_or_path='pocket', output_dir='out')")],
        "sets its own model or output folder",
    ),
    "a crash": ([before(LOSS, "1 / 0")], "stopped; look at the traceback of ZeroDivisionError"),
    "a refusal": ([(".mean(dim=(1, 2, 3))", "")], "stopped: the loss must have one value for each"),
    "a NaN loss": ([before(LOSS, "errors = (-errors).log()")], "the loss is not finite in step 1"),
    "a NaN gradient": ([before(LOSS, "errors = errors + (0 * errors).sqrt()")], "the gradient is not finite in step 1"),
    "a constant loss": ([before(LOSS, "errors = 0 * errors + 1")], "every gradient is zero"),
    "a rate of zero": ([before(AFTER_STEP, "optimizer.param_groups[0]['lr'] = 0")], "no weight moved .* ended at 0"),
    "nothing to run": ([("    cli()", "    pass")], r"no step was logged.*cli\(\)"),
    "no checkpoints": ([before(LOOP, "outputs.checkpoints.save_if_due = lambda *_: None")], "no checkpoint of step 2"),
    "unsaved state": (COUNTING, r"other weights than the unbroken one.*Outputs\(state"),
    "an unsaved average": (OWN_AVERAGE, "other weights than the unbroken one"),
    "no validation": ([before(LOOP, "outputs.validation.finish = lambda _: None")], "made no image"),
    "no export": ([before(OUTPUTS, "export.save = lambda *_: None")], "nothing was exported"),
    "a damaged export": (
        [(AFTER_STEP, AFTER_STEP + "    write_tensors(run.output_dir / outputs.saved.files[0], {'x': Tensor(1)})\n")],
        "cannot load the export",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    edits, message = FAULTS[fault]
    imports = before("from train_utils.run import", "from train_utils.files import write_tensors")
    with pytest.raises(SmokeTestFailure, match=message):
        smoke_test(edited("lora", [imports, *edits]), *LIGHT, "--validation_prompt", "a toy")


def test_a_blank_image_is_named(monkeypatch):
    monkeypatch.setattr("diffusers.models.autoencoders.vae.Decoder.forward", lambda _, z: z.new_zeros(1, 3, 64, 64))
    with pytest.raises(SmokeTestFailure, match="image is blank"):
        smoke_test(script_path("lora"), *LIGHT, "--validation_prompt", "a toy")


def test_as_a_command():
    passed = python("-m", "train_utils.testing", script_path("lora"), *LIGHT)
    assert passed.returncode == 0 and passed.stdout.count("\n") == 1 and " passed: " in passed.stdout
    failed = python("-m", "train_utils.testing", edited("lora", FAULTS["a crash"][0]))
    assert failed.returncode == 1 and "1 / 0" in failed.stderr
    assert failed.stderr.splitlines()[-1].startswith("error: my_script_0.py stopped")
    assert python("-m", "train_utils.testing", "gone.py").stderr.startswith("error: there is no script")
