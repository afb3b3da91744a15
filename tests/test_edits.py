"""Edits to a copy of the real LoRA script: each does what it says, or stops before the first update with the reason."""

import copy
import json
import random
import re
import shutil
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.models.activations import GEGLU
from PIL import Image, ImageOps
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.probe import OperatorCount
from train_utils import TrainingError
from train_utils.batches import PairedImage, ValidationInput
from train_utils.formats.checkpoint import Checkpoint
from train_utils.formats.nested_state import pack, unpack
from train_utils.models import BaseModel, adapters_disabled

from .support import (
    LORA_FILE,
    RELEASED,
    assert_same_bits,
    edited,
    encoded,
    flat,
    image_by_the_card,
    joined,
    metrics,
    pipeline,
    recipe,
    recorded_updates,
    relative,
    replayed,
    run_copy,
    script_path,
    skip_probes,
    train,
    trained,
    validation_image,
    weights,
    with_third_step_inside,
)

OPTIMIZER = "    optimizer = make_optimizer(parameter_groups(model, opts, model.text_encoders), opts, run.device)\n"
SCHEDULER = "    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)\n"
ENCODE = "    data.encode()\n"
ADAPTER = "    add_adapter(unet, adapter_config(opts, UNET_TARGETS[opts.lora_targets]), initial, options=opts)\n"
ADAPTED = "    if not opts.trains_text:\n"
OUTPUTS = "    with Outputs("
LOOP = "        for step in run.steps"
UPDATE = "            result = updater.step()\n"
STEP_SCHEDULER = "            lr_scheduler.step()\n"
AFTER_STEP = "            outputs.after_step(step, result)\n"
# The released script calls the parts of Outputs itself.
CHECKPOINTS = "    checkpoints = Checkpoints(run, updater, data, also_write=export.write)\n"
VALIDATION = "    validation = Validation(run, updater, base, data, loss, text_encoders=text_encoders)\n"
RESUME = "    checkpoints.resume()\n"
BASELINE = "    validation.sample_baseline()\n"
LOG = "        run.log(step, result, held_out_loss=held_out_loss)\n"
SAVE = "        checkpoints.save_if_due(step, held_out_loss)\n"
SNAPSHOT = "        snapshots.save_if_due(step)\n"
SAMPLE = "        validation.sample_if_due(step)\n"
ALL_OUTPUTS = "--checkpointing_steps 2 --validation_steps 2 --validation_split 0.2 --report_to tensorboard"


def before(line, code):
    return line, f"{line[: len(line) - len(line.lstrip())]}{code}\n{line}"


def after_the_loop(code):
    return AFTER_STEP, f"{AFTER_STEP}        {code}\n"


def with_state(code):
    return "Outputs(export, loss_fn)", f"Outputs(export, loss_fn, state={code})"


def config(code):
    return before("    alpha = opts.lora_alpha", f"import peft; return peft.{code}")


def optimizing(optimizer, scheduler="None"):
    edits = [(OPTIMIZER, f"    optimizer = {optimizer}\n"), (SCHEDULER, f"    lr_scheduler = {scheduler}\n")]
    return edits + [(STEP_SCHEDULER, "")] * (scheduler == "None")


def run(edits, data, out="out", extra="", *, name="lora", validate=False, **names):
    """Returns the output folder and the run's Updater."""
    seen = []
    edits = [*edits, before("    export = ", "seen.append(updater)")]
    names |= {"torch": torch, "copy": copy, "schedulers": schedulers, "seen": seen}
    return run_copy(name, edits, data, out, extra, validate=validate, **names), seen[0]


def whole_and_resumed(edits, data, extra="", **arguments):
    """Five steps, and the last three again from a checkpoint. Both must end in the same checkpoint."""
    extra = f"--max_train_steps 5 --checkpointing_steps 2 {extra}"
    with recorded_updates() as updates:
        whole, updater = run(edits, data, "whole", extra, **arguments)
    arguments.pop("validate", None)
    resumed, _ = run(edits, data, "resumed", f"{extra} --resume_from_checkpoint whole/checkpoint-2", **arguments)
    first, second = (Checkpoint.open(out / "checkpoint-5") for out in (whole, resumed))
    assert first.state["updater"] == second.state["updater"] and first.state["script"] == second.state["script"]
    assert sorted(first.keys()) == sorted(second.keys())
    assert [key for key in list(first.keys()) if not torch.equal(first.tensor(key), second.tensor(key))] == []
    assert metrics(resumed, "loss") == metrics(whole, "loss")[2:] and metrics(resumed, "lr") == metrics(whole, "lr")[2:]
    return whole, updater, updates


def files_in(out):
    paths = (path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
    return {re.sub(r"events\..*", "events", path) for path in paths}


def assert_the_card_gives_the_trained_image(out, step):
    assert np.abs(image_by_the_card(out) - validation_image(out, step)).max() <= 1
    assert np.abs(validation_image(out, 0) - validation_image(out, step)).max() > 2


@pytest.fixture
def plain(reference):
    return reference("lora", ALL_OUTPUTS, validate=True)


@pytest.fixture
def bare(reference):
    return reference("lora")


@pytest.mark.quick
def test_these_edits_and_the_docs_recipes_survive_reworded_comments(tmp_path):
    code = re.sub(r"  # .*", "  # Other words.", script_path("lora").read_text())
    (tmp_path / "train_sdxl_lora.py").write_text(code.replace("    unet = base", "    # A new line.\n    unet = base"))
    for edits in (recipe("A second image, as latents"), recipe("A column, and validation inputs")):
        assert edited("lora", edits, tmp_path).read_text() == edited("lora", edits).read_text()


@pytest.mark.parametrize("name", ["lora", "fine_tune"])
def test_a_frozen_teacher_stored_first_is_not_exported(name, data, reference):
    teacher = ("        super().__init__()\n", "        super().__init__()\n        self.teacher = teacher\n")
    out, _ = run([teacher], data, name=name, teacher=pipeline().unet.requires_grad_(False))
    assert_same_bits(out, reference(name))


def test_the_recipes_flag_adds_its_term_and_is_restored_on_resuming(data, bare):
    seen = []
    edits = [*recipe("A flag"), before("    errors = ", "seen.append((prediction - target).detach())")]
    out = run_copy("lora", edits, data, "out", "--mean_weight 10 --checkpointing_steps 2", seen=seen)
    term = seen[-3][0].mean(dim=(1, 2)).square().mean().item()
    assert metrics(out, "loss")[0] == pytest.approx(metrics(bare, "loss")[0] + 10 * term, rel=1e-5)
    assert_same_bits(
        run_copy("lora", recipe("A flag"), data, "resumed", "--resume_from_checkpoint out/checkpoint-2"), out
    )


def test_the_recipes_optimizer_and_scheduler_are_used_and_resumed(data):
    out, updater, updates = whole_and_resumed(recipe("Another optimizer and scheduler"), data, "--learning_rate 0.5")
    assert metrics(out, "lr") == [0.5, 0.5, 0.25, 0.25, 0.125]
    expected, velocity = joined(updates[0][0]), 0
    for rate, (_, gradients) in zip(metrics(out, "lr"), updates, strict=True):
        velocity = 0.9 * velocity + joined(gradients)
        expected = expected - rate * velocity
    torch.testing.assert_close(trained(updater), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        ("Adagrad(p, 0.01)", "MultiStepLR(optimizer, [1, 3])"),
        ("NAdam(p)", "OneCycleLR(optimizer, 0.01, total_steps=5)"),
        (
            "Muon([x for x in p if x.requires_grad])",
            "ChainedScheduler([s.LinearLR(optimizer), s.ExponentialLR(optimizer, 0.9)])",
        ),
        ("Adafactor(p)", "SequentialLR(optimizer, [s.LinearLR(optimizer), s.CosineAnnealingLR(optimizer, 4)], [1])"),
    ],
    ids=lambda code: code.split("(")[0],
)
def test_stock_optimizers_and_schedulers_equal_a_plain_loop_and_resume(optimizer, scheduler, data):
    make_optimizer = eval(f"lambda p: torch.optim.{optimizer}")
    make_scheduler = eval(f"lambda optimizer: s.{scheduler}", {"s": schedulers})
    edits = optimizing("make[0](list(model.parameters()))", "make[1](optimizer)")
    _, updater, updates = whole_and_resumed(edits, data, make=(make_optimizer, make_scheduler))
    assert torch.equal(trained(updater), replayed(updates, make_optimizer, make_scheduler))


def test_a_scheduler_that_is_told_the_loss_resumes(data):
    plateau = "schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)"
    edits = [
        *optimizing("torch.optim.Adam(model.parameters(), 1e-3)", plateau),
        ("scheduler.step()", "scheduler.step(step)"),
    ]
    assert metrics(whole_and_resumed(edits, data)[0], "lr") == [1e-3, 1e-3, 1e-3, 5e-4, 5e-4]


def test_a_rate_set_by_hand_resumes(data):
    edits = [
        *optimizing("torch.optim.Adam(model.parameters(), 1.6e-3)"),
        before(AFTER_STEP, "optimizer.param_groups[0]['lr'] /= 2"),
    ]
    assert metrics(whole_and_resumed(edits, data)[0], "lr") == [1.6e-3, 8e-4, 4e-4, 2e-4, 1e-4]


def test_a_stock_scheduler_follows_flags_that_change_on_resuming(data):
    edits = [(SCHEDULER, "    lr_scheduler = schedulers.CosineAnnealingLR(optimizer, data.total_steps)\n")]
    run(edits, data, extra="--max_train_steps 2 --checkpointing_steps 2")
    out, _ = run(edits, data, extra="--max_train_steps 4 --learning_rate 2e-3 --resume_from_checkpoint latest")
    assert metrics(out, "lr") == pytest.approx([1e-3, 5e-4, 1e-3, 1e-3 * (1 - 0.5**0.5)])


def test_an_ema_with_its_own_decay_is_exported(data):
    edits = [
        before("    updater = prepare", "ema = type('Mean', (EMA,), {'decay_at': lambda _, step: 1 - 1 / step})(0)")
    ]
    out, updater, updates = whole_and_resumed(edits, data)
    mean = torch.stack([*(joined(before) for before, _ in updates[1:]), trained(updater)]).mean(0)
    torch.testing.assert_close(flat(weights(out)).sort().values, mean.sort().values)


def test_a_patched_geglu_is_respected(data, monkeypatch, bare):
    monkeypatch.setattr(GEGLU, "forward", GEGLU.forward)  # So that the script's patch is undone.
    edit = before(
        "    unet = base.load_unet()", "GEGLU.forward = lambda self, x: torch.mul(*self.proj(x).chunk(2, -1))"
    )
    patched, _ = run([edit], data, GEGLU=GEGLU)
    assert metrics(patched, "loss") == metrics(train("lora", data, "stock", "--no_fusion"), "loss")
    assert metrics(patched, "loss") != pytest.approx(metrics(bare, "loss"), rel=1e-2)


def test_accelerator_log_reaches_the_trackers_the_file_and_the_report(data):
    edits = [
        before(OUTPUTS, "run.accelerator.log({'note': 'start'})"),
        before(AFTER_STEP, "run.accelerator.log({'early': torch.tensor(step / 2)})"),
        (AFTER_STEP, AFTER_STEP + "            run.accelerator.log({'late': 3 * step}, step=step)\n"),
        (AFTER_STEP, AFTER_STEP + "            run.log(max(1, step - 1), past=step)\n"),
    ]
    out, _ = run(edits, data, extra="--report_to tensorboard")
    first, *rows = metrics(out)
    assert first == {"step": 0, "note": "start"}
    values = [(row["step"], row["early"], row["late"], row.get("past"), "loss" in row) for row in rows]
    assert values == [(1, 0.5, 3, 2, True), (2, 1, 6, 3, True), (3, 1.5, 9, None, True)]
    events = EventAccumulator(str(out / "logs" / "sdxl-training")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("late")] == [(1, 3), (2, 6), (3, 9)]
    assert "<figcaption>early</figcaption>" in (out / "report.html").read_text()


def test_the_model_may_be_built_before_the_data_is_encoded(data, bare):
    edits = [(ENCODE, ""), (OPTIMIZER, ENCODE + OPTIMIZER)]
    assert_same_bits(run(edits, data, extra="--encoding_cache_dir empty")[0], bare)


SWAPPED = [
    (CHECKPOINTS + VALIDATION + RESUME + BASELINE, VALIDATION + BASELINE + CHECKPOINTS + RESUME),
    (LOG + SAVE + SNAPSHOT + SAMPLE, SAMPLE + SNAPSHOT + SAVE + LOG),
]


def test_checkpoints_validation_and_the_log_may_swap_places(data, plain):
    out, _ = run(SWAPPED, data, extra=ALL_OUTPUTS, validate=True, folder=RELEASED)
    assert files_in(out) == files_in(plain)
    run(SWAPPED, data, extra=f"{ALL_OUTPUTS} --resume_from_checkpoint out/checkpoint-2", validate=True, folder=RELEASED)
    assert_same_bits(out, plain)
    for name in ("validation/before_after.png", "best_checkpoint.json"):
        assert (out / name).read_bytes() == (plain / name).read_bytes()
    # Its record differs, since it can name only a snapshot that was written before it.
    assert (validation_image(out, 2) == validation_image(plain, 2)).all()
    assert metrics(out, "held_out_loss") == metrics(plain, "held_out_loss")


NO_CHECKPOINTS = [(line, "") for line in (CHECKPOINTS, RESUME, SAVE)]


def test_without_the_checkpoints_lines_only_the_checkpoints_are_missing(data, plain):
    out, _ = run(NO_CHECKPOINTS, data, extra=ALL_OUTPUTS, validate=True, folder=RELEASED)
    assert files_in(out) == {path for path in files_in(plain) if "checkpoint" not in path}
    assert metrics(out, "loss") == metrics(plain, "loss")
    assert_same_bits(out, plain)
    with pytest.raises(TrainingError, match=r"needs the loop inside .* or checkpoints.resume\(\)"):
        run(NO_CHECKPOINTS, data, "other", f"--resume_from_checkpoint {plain}/checkpoint-2", folder=RELEASED)
    signalled = [*NO_CHECKPOINTS, before(LOG, "import signal; signal.raise_signal(signal.SIGTERM)")]
    with pytest.raises(TrainingError, match=r"stopped by SIGTERM\. No checkpoint was saved"):
        run(signalled, data, "stopped", folder=RELEASED)


def test_without_the_log_only_the_log_is_missing(data, plain):
    out, _ = run([(LOG, "")], data, extra=ALL_OUTPUTS, validate=True, folder=RELEASED)
    assert files_in(out) == files_in(plain) and metrics(out) == []
    for step in (0, 2, 3):
        assert np.array_equal(validation_image(out, step), validation_image(plain, step))
    assert "Step 3 of 3" in (out / "report.html").read_text()


def test_buffers_other_weights_and_state_are_resumed_and_exported(data):
    out, updater, _ = whole_and_resumed(recipe("More trained weights, and state of your own"), data)
    assert metrics("resumed", "mean_loss")[-1] == pytest.approx(np.mean(metrics(out, "loss")))
    own = {f"norm.{name}": value for name, value in updater.module.norm.state_dict().items()}
    own |= {f"unet.conv_in.{name}": value for name, value in updater.module.unet.conv_in.state_dict().items()}
    for folder in (out, out / "checkpoint-5", Path("resumed")):
        torch.testing.assert_close(load_file(folder / "extra_weights.safetensors"), own, atol=0, rtol=0)
    assert own["norm.num_batches_tracked"] == 5


def test_buffers_do_not_see_a_repeated_step_twice(data):
    failing = before("    errors = prediction_error", "next(tries) == 1 and exec('raise MemoryError')")
    edits = recipe("More trained weights, and state of your own")
    repeated, _ = run([*edits, failing], data, "repeated", tries=iter(range(9)))
    expected = load_file(run(edits, data)[0] / "extra_weights.safetensors")
    torch.testing.assert_close(load_file(repeated / "extra_weights.safetensors"), expected, atol=0, rtol=0)


def test_a_trained_conv_in_beside_the_adapter_is_loaded_by_the_card(data, capsys):
    edit = before(ADAPTER, "unet.conv_in.requires_grad_(True)")
    out, _ = run([edit], data, extra="--lora_targets convolutions --learning_rate 1e-2", validate=True)
    assert_the_card_gives_the_trained_image(out, 3)
    assert "also needs `extra_weights.safetensors`" in capsys.readouterr().out


def test_state_of_any_plain_shape_comes_back():

    state = {
        1: (2, [3.5, None]),
        "a": {"b"},
        (4, 5): Counter(x=2),
        "d": deque([1], 3),
        "t": torch.arange(3),
        "n": np.eye(2),
    }
    packed = json.dumps(pack(state, "state", tensors := {}), sort_keys=True)
    assert repr(unpack(json.loads(packed), tensors.__getitem__)) == repr(state)


@pytest.mark.parametrize(
    "edits",
    [
        recipe("Another kind of adapter"),
        [config("IA3Config(target_modules=list(targets), feedforward_modules=[])")],
        [config("LoraConfig(r=4, init_lora_weights='pissa', target_modules=list(targets))")],
        [config("LoraConfig(r=4, target_modules=list(targets), modules_to_save=['conv_in'])")],
        [config("VeraConfig(r=64, d_initial=3.0, target_modules=list(targets))")],
    ],
    ids=["OFT", "IA3", "PiSSA", "modules_to_save", "VeRA"],
)
def test_another_peft_adapter_resumes_and_is_saved_in_pefts_format(edits, data):
    out, _, _ = whole_and_resumed(edits, data, "--learning_rate 2e-2", validate=True)
    assert_the_card_gives_the_trained_image(out, 5)
    assert not (out / LORA_FILE).exists() and (out / "checkpoint-2/peft/unet/adapter_config.json").exists()


@pytest.mark.parametrize(
    "line",
    [
        ADAPTER.replace("initial,", "initial, adapter_name='style',"),
        "    unet.add_adapter(adapter_config(opts, UNET_TARGETS['attention']), adapter_name='style')\n",
    ],
    ids=["ours", "diffusers'"],
)
def test_an_adapter_may_have_a_name(line, data, bare, capsys):
    out, updater = run([(ADAPTER, line)], data)
    assert (
        list(updater.module.unet.peft_config) == ["style"]
        and "7 of 7 transformer blocks fused" in capsys.readouterr().out
    )
    assert_same_bits(out, bare)


def test_textual_inversion_alone_is_exported(data):
    words = (
        "--new_tokens '<x>' --trigger_word '<x>' --new_token_lr 0.5 --validation_prompt '<x>' --num_validation_images 1"
    )
    out, _ = run([(ADAPTER, "")], data, extra=f"{words} --validation_inference_steps 2")
    assert_the_card_gives_the_trained_image(out, 3)
    files = sorted(name for name in files_in(out) if name.endswith(".safetensors"))
    assert files == ["embeddings/x.safetensors", "snapshots/out-000003/embeddings/x.safetensors"]


def test_a_module_alone_is_exported(data):
    edits = [
        *recipe("More trained weights, and state of your own")[:2],
        (ADAPTER, ""),
        ("import LoraExport", "import ModelExport"),
        (
            "LoraExport(run, updater, base, data, unet=model.unet, text_encoders=model.text_encoders)",
            "ModelExport(run, updater, base, data, model=model.norm)",
        ),
    ]
    out, updater = run(edits, data)
    exec(re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1], scope := {})
    torch.testing.assert_close(scope["state"], updater.module.norm.state_dict(), atol=0, rtol=0)


BY_DIFFUSERS = [
    ("    with adapters_disabled(model):", "    model.unet.disable_adapters()\n    with torch.no_grad():"),
    before("    drift = ", "model.unet.enable_adapters()"),
]


@pytest.mark.parametrize("edits", [[], BY_DIFFUSERS], ids=["ours", "diffusers'"])
def test_a_reference_pass_is_the_base_models_and_stays_fused(edits, data, monkeypatch, capsys):
    passes, counter = [], OperatorCount()
    note = before("    drift = ", "passes.append((batch, noise, timesteps, prediction.detach(), reference, schedule))")
    with_third_step_inside(counter, monkeypatch)
    extra = "--learning_rate 2e-2 --gradient_accumulation_steps 2 --gradient_checkpointing"
    out, _ = run([*recipe("A reference pass, and a metric"), *edits, note], data, extra=extra, passes=passes)
    base, drifts = pipeline().unet, []
    for batch, noise, timesteps, prediction, reference, schedule in passes[-2:]:
        added = {"text_embeds": batch.text.pooled, "time_ids": batch.time_ids}
        noisy = schedule.add_noise(batch.latents, noise, timesteps)
        expected = base(noisy, timesteps, batch.text.states, added_cond_kwargs=added).sample
        assert relative(reference, expected) < 1e-5 < 1e-3 < relative(prediction, expected)
        drifts.append((prediction - reference).square().mean().item())
    assert metrics(out, "drift")[0] < 1e-12 and metrics(out, "drift")[2] == pytest.approx(np.mean(drifts), rel=1e-5)
    # In each of 2 batches and 7 blocks: the reference, forward, recomputing, and once more for GEGLU's gradient.
    assert "unfused" not in capsys.readouterr().out and counter.counts["gelu"] == 2 * 7 * 4


def test_adapters_come_back_after_an_error(data):
    _, updater = run([], data)
    with pytest.raises(KeyError), adapters_disabled(updater.model):
        raise KeyError
    assert {layer.disable_adapters for layer in updater.module.modules() if hasattr(layer, "lora_A")} == {False}


@pytest.fixture
def table(data):
    """Two 64 px images, with a second image and a number each."""
    folder = Path("table").resolve()
    folder.mkdir()
    for name in ("a", "b"):
        shutil.copy(data / "p0.png", folder / f"{name}.png")
    shutil.copy(data.with_name("class") / "c1.png", folder / "better.png")
    rows = ["file_name,better_file_name,text,quality", "a.png,better.png,toy,0.5", "b.png,better.png,toy,1"]
    (folder / "metadata.csv").write_text("\n".join(rows))
    return folder


def as_tensor(image):
    return torch.tensor(np.array(image.convert("RGB"))).permute(2, 0, 1)[None] / 255


@torch.no_grad()
def scaled_latents(image, noise):
    vae = pipeline().vae
    posterior = vae.encode(2 * as_tensor(image) - 1).latent_dist
    return (posterior.mean + posterior.std * noise) * vae.config.scaling_factor


def test_a_second_images_latents_have_the_scale_of_the_first(table):
    batches = []
    run(
        [*recipe("A second image, as latents"), before("    errors = ", "batches.append(batch)")],
        table,
        batches=batches,
    )
    batch = batches[-1]
    better = scaled_latents(Image.open(table / "better.png"), batch.normal("latents of better", 4, 8, 8))
    own = scaled_latents(Image.open(table / "a.png"), batch.normal("latents", 4, 8, 8))
    torch.testing.assert_close((batch.paired_latents["better"], batch.latents), (better, (own + better) / 2))


def test_any_image_comes_as_pixels_and_latents_at_once(table):
    paired = [PairedImage("better", "better", forms=("pixels", "latents"), transform=ImageOps.flip)]
    (batch,) = encoded(table, paired=paired, pixels=True).batches(1)
    flipped = ImageOps.flip(Image.open(table / "better.png"))
    assert torch.equal(batch.pixels["image"], as_tensor(Image.open(table / "a.png")))
    assert torch.equal(batch.pixels["better"], as_tensor(flipped))
    noise = batch.normal("latents of better", 4, 8, 8)
    torch.testing.assert_close(batch.paired_latents["better"], scaled_latents(flipped, noise))


def test_a_transform_is_applied_though_the_cache_holds_the_plain_image(table):
    encoded(table)
    batches = []
    run([*recipe("An image transform"), before("    errors = ", "batches.append(batch)")], table, batches=batches)
    grey = ImageOps.grayscale(Image.open(table / "a.png"))
    torch.testing.assert_close(batches[-1].latents, scaled_latents(grey, batches[-1].normal("latents", 4, 8, 8)))
    with pytest.raises(SystemExit):
        run(recipe("An image transform"), table, "dry", "--dry_run")
    assert np.ptp(np.array(Image.open("dry/dry_run.png")), axis=-1).max() == 0


def test_a_random_transform_resumes_exactly(data, monkeypatch):
    skip_probes(monkeypatch)
    angles = []

    def turn(image):
        angles.append((random.random(), np.random.rand(), torch.rand(()).item()))
        return image.rotate(100 * sum(angles[-1]))

    whole_and_resumed([("transform=None", "transform=turn")], data, "--dataloader_num_workers 2", turn=turn)
    assert [len(set(source)) for source in zip(*angles, strict=True)] == [
        7
    ] * 3  # Five steps, the measured, the report's.


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_loss_on_pixels_decodes_in_fp32_and_its_vae_is_checkpointed(precision, data):
    """With a perfect estimate in place of the model's, the error is that of the VAE's own round trip."""
    seen_batches = []
    perfect = before("    decoded = ", "clean = batch.latents + 0 * clean; batches.append(batch)")
    flags = f"--mixed_precision {precision} --gradient_checkpointing --max_train_steps 1 --no_buckets"
    out, updater = run([*recipe("A loss on pixels"), perfect], data, extra=flags, batches=seen_batches)
    batch, vae = seen_batches[-1], pipeline().vae
    decoded = vae.decode(batch.latents / vae.config.scaling_factor).sample / 2 + 0.5
    expected = (decoded - batch.pixels["image"]).abs().mean().item()
    assert metrics(out, "pixel_error") == pytest.approx([expected], rel=1e-4)
    assert any(name.startswith("vae.decoder.") for name in updater.plan.checkpointed) and updater.plan.estimate


def test_validation_takes_the_scripts_own_inputs(table):
    calls = []
    note = before("        added = ", "batch.names[0] == 'validation' and calls.append(time_ids[0, 0].item())")
    out, _ = run([*recipe("A column, and validation inputs"), note], table, validate=True, calls=calls)
    assert calls == [0, 0, 1024, 1024] * 2 and validation_image(out, 3, prompt=1).shape == (64, 64, 3)


def test_validation_inputs_bring_their_images_and_size(table):
    image, batches = Image.new("RGB", (96, 32), (255, 0, 0)), []
    inputs = [ValidationInput("toy", {"image": image, "better": table / "better.png"}, size=(64, 64))]
    arguments = "[PairedImage('better', 'better', forms=('latents',))], pixels=True, validation_inputs=inputs"
    edits = [
        ("transform=None", arguments),
        before("        added = ", "batch.names[0] == 'validation' and batches.append(batch)"),
    ]
    run(edits, table, validate=True, inputs=inputs, batches=batches, PairedImage=PairedImage)
    assert torch.equal(batches[0].pixels["image"][:1], as_tensor(image.resize((64, 64))))
    torch.testing.assert_close(
        batches[0].paired_latents["better"][:1], scaled_latents(Image.open(table / "better.png"), 0)
    )


@pytest.mark.parametrize("cell", ["", "high", "nan"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_bad_cell_in_any_row_is_found_before_training(cell, is_declared, table, monkeypatch):
    edits, last = recipe("A column, and validation inputs"), encoded(table).samples(2)[0].example.name
    rows = (table / "metadata.csv").read_text()
    (table / "metadata.csv").write_text(re.sub(rf"^({last},.*,).*$", rf"\g<1>{cell}", rows, flags=re.MULTILINE))
    if is_declared:
        monkeypatch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("weights were loaded"))
    with recorded_updates() as updates, pytest.raises(TrainingError, match=f"'quality' is not numeric for {last} \\("):
        run(edits if is_declared else edits[:-1], table)
    assert not updates


SGD = "torch.optim.SGD(model.parameters(), 0.1)"
TEXT_ADAPTER = "add_text_adapters(encoders := base.load_text_encoders(), adapter_config(opts, ('q_proj',)))"
MISTAKES = {
    "some weights only": (
        optimizing("torch.optim.SGD(model.unet.mid_block.parameters(), 0.1)"),
        "are not in the optimizer",
    ),
    "a weight outside": (
        optimizing("torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))], 0.1)"),
        "1 weights that are not in the model",
    ),
    "a closure": (optimizing("torch.optim.LBFGS(model.parameters())"), "LBFGS needs a closure"),
    "two optimizers": ([("model, optimizer, lr", "model, [optimizer, optimizer], lr")], "takes one torch optimizer"),
    "a late optimizer": ([before(OUTPUTS, f"optimizer = {SGD}")], "SGD was not handed to prepare"),
    "a second scheduler": ([before(OUTPUTS, "mine = schedulers.StepLR(optimizer, 9)")], "StepLR was not handed"),
    "another's scheduler": ([before("    ema = ", f"optimizer = {SGD}")], "does not belong to the optimizer"),
    "another's EMA": (
        [before("    updater = prepare", "ema = torch.optim.swa_utils.AveragedModel(nn.Linear(1, 1))")],
        "update a AveragedModel in the loop",
    ),
    "late unfreezing": (
        [before(OUTPUTS, "model.unet.conv_in.requires_grad_()")],
        "unet.conv_in.bias was added, frozen or",
    ),
    "its own step": ([before(UPDATE, "optimizer.step()")], r"drop the script's optimizer.step\(\)"),
    "its own backward": (
        [("updater.backward(losses, batch)", "run.accelerator.backward(losses.mean())")],
        "has no gradients",
    ),
    "an early checkpoint": (
        [before(UPDATE, "outputs.checkpoints.save_if_due(step)")],
        "save_if_due was called for step 1",
    ),
    "an early validation": (
        [before(UPDATE, "outputs.validation.sample_if_due(step)")],
        "sample_if_due was called for step 1",
    ),
    "no encoding": ([(ENCODE, "")], r"call data.encode\(\) before prepare"),
    "late tokens": ([before(ADAPTER, "base.add_tokens(['<x>'], 'toy')")], "call base.add_tokens before data.encode"),
    "cached text": ([before(OPTIMIZER, f"{TEXT_ADAPTER}; model.text_encoders = encoders")], "needs trains_text=True"),
    "the wrong export": ([("unet=model.unet, text", "unet=base.load_unet(), text")], "names nothing that is trained"),
    "an adapter in a pipeline": (
        [("import LoraExport", "import PipelineExport as LoraExport")],
        "only a LoraExport writes",
    ),
    "unreduced losses": ([(".mean(dim=(1, 2, 3))", "")], "the loss must have one value for each"),
    "adapters left off": ([before("    prediction = ", "model.unet.disable_adapters()")], "adapters still disabled"),
    "an undeclared image": ([before("    prediction = ", "batch.pixels['image']")], r"TrainingData\(pixels=True\)"),
    "a missing column": ([before("    prediction = ", "batch.numbers('score')")], "has no column 'score'"),
    "a resizing transform": ([("transform=None", "transform=lambda image: image.resize((8, 8))")], "made a 8x8 one"),
    "a number as state": ([with_state("{'count': 0}")], "'count' is a int"),
    "a function as state": ([with_state("{'x': [print]}")], "cannot hold the builtin_function"),
    "an unannotated default": ([("output_dir: str = ", "output_dir = ")], "output_dir would be ignored"),
    "a misspelt validation column": (
        [("transform=None", "validation_inputs=[ValidationInput('toy', columns={'qality': 1})]")],
        "has the column 'qality'",
    ),
    "prompt tuning": ([config("PromptTuningConfig()")], "peft cannot add this PromptTuningConfig"),
    "no such target": ([config("LoraConfig(target_modules=['nothing'])")], "peft cannot add this LoraConfig"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_edit_that_cannot_work_stops_before_any_weight_changes(mistake, data):
    edits, cause = MISTAKES[mistake]
    updates = []
    with (
        register_optimizer_step_post_hook(lambda *_: updates.append(None)),
        pytest.raises(TrainingError, match=cause),
    ):
        run(edits, data, ValidationInput=ValidationInput)
    assert not updates


WIDER = "unet.conv_out = nn.Sequential(unet.conv_out, nn.Conv2d(4, 4, 1))"


def test_a_whole_model_that_its_config_does_not_describe_is_refused(data):
    with recorded_updates() as updates, pytest.raises(TrainingError, match=r"conv_out\S+ is not as its config"):
        run([before("    optimizer = ", f"unet = model.unet; {WIDER}")], data, name="fine_tune")
    assert not updates


@pytest.mark.parametrize(
    ("code", "caveat"),
    [
        (WIDER, "has changed the unet's structure at `conv_out"),
        (
            "add_adapter(unet, adapter_config(opts, ('to_v',)), adapter_name='old'); "
            "unet.set_adapter(['default', 'old']); "
            "[p.requires_grad_(False) for n, p in unet.named_parameters() if '.old.' in n]",
            "trained on top of the adapter `old`",
        ),
    ],
    ids=["a new layer", "a frozen adapter"],
)
def test_what_a_loader_must_repeat_is_in_a_warning_and_the_card(code, caveat, data, capsys):
    out, _ = run([before(ADAPTED, code)], data)
    assert caveat in capsys.readouterr().err and caveat in (out / "README.md").read_text()


def test_two_trained_adapters_are_both_on_in_the_cards_code(data):
    code = "add_adapter(unet, adapter_config(opts, ('to_v',)), adapter_name='b'); unet.set_adapter(['default', 'b'])"
    out, _ = run([before(ADAPTED, code)], data, extra="--learning_rate 2e-2", validate=True)
    assert_the_card_gives_the_trained_image(out, 3)


def test_nested_state_is_restored_in_place(data):
    edits = [
        before(OUTPUTS, "sums = {'loss': (total := torch.zeros(()))}"),
        with_state("{'sums': sums}"),
        before(AFTER_STEP, "total += result.loss; run.log(step, total=total)"),
    ]
    out, _, _ = whole_and_resumed(edits, data)
    assert metrics("resumed", "total")[-1] == pytest.approx(sum(metrics(out, "loss")))


def test_state_that_becomes_unsavable_does_not_cost_the_checkpoint(data, capsys):
    edits = [with_state("{'notes': notes}"), before(AFTER_STEP, "notes.append(print)")]
    out, _ = run(edits, data, extra="--checkpointing_steps 3", notes=[])
    assert "The checkpoint is saved without 'notes'" in capsys.readouterr().err
    assert Checkpoint.open(out / "checkpoint-3").step == 3


@pytest.mark.parametrize(
    ("edit", "extra", "warning"),
    [
        ((STEP_SCHEDULER, ""), "--lr_scheduler cosine --lr_warmup_steps 0", "has never been called"),
        (("lr_scheduler, ema)", "lr_scheduler)"), "--use_ema", "--use_ema is given, but prepare got no EMA"),
    ],
)
def test_a_dropped_line_that_idles_a_flag_is_named(edit, extra, warning, data, capsys):
    run([edit], data, extra=extra)
    assert warning in capsys.readouterr().err


def test_a_scheduler_stepped_after_the_checkpoint_is_noticed(data):
    with pytest.raises(TrainingError, match=r"call lr_scheduler.step\(\) right after"):
        run([(STEP_SCHEDULER, ""), (AFTER_STEP, AFTER_STEP + STEP_SCHEDULER)], data)


def test_a_weight_that_the_loss_never_reaches_is_named(data, capsys):
    run(recipe("More trained weights, and state of your own")[:1], data)
    assert "no gradient to 2 trainable weights, such as norm.weight" in capsys.readouterr().err


def test_a_frozen_module_keeps_its_mode_and_works_in_half_precision(data):
    edits = [
        *recipe("More trained weights, and state of your own")[:2],
        before(OPTIMIZER, "model.norm.eval().requires_grad_(False)"),
    ]
    out, updater = run(edits, data, extra="--mixed_precision bf16")
    assert updater.module.norm.num_batches_tracked == 0 and None not in metrics(out, "loss")


def test_nothing_is_written_until_the_script_asks(data):
    stop = before(OUTPUTS, "raise SystemExit")
    with pytest.raises(SystemExit):
        run([stop], data, extra=f"{ALL_OUTPUTS} --push_to_hub", validate=True)
    assert not Path("out").exists()


def test_an_update_inside_the_batch_loop_never_applies_half_a_step(data):
    edits = [
        (UPDATE, "                if batch.is_last: result = updater.step()\n"),
        before("    errors = ", "if batch.places[0][-1] == 1: raise MemoryError"),
    ]
    with recorded_updates() as updates, pytest.raises(TrainingError, match="after the loop over updater.batches"):
        run(edits, data, extra="--gradient_accumulation_steps 2")
    assert not updates
