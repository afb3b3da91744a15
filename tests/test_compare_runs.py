"""The sample command on several runs, the reports' steps for ComfyUI, and the hashes in the images."""

import hashlib
import html
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from train_utils import TrainingError, lora_tool
from train_utils.commands.sample.sources import find_sources
from train_utils.commands.sample.triggers import check_triggers
from train_utils.diffusion import NoiseSchedule
from train_utils.diffusion.scheduler_configs import SDXL_SCHEDULER, flow_scheduler
from train_utils.evaluation.choice import Choice
from train_utils.evaluation.comfyui import sampler_names
from train_utils.evaluation.page import Page
from train_utils.evaluation.report import Report
from train_utils.models.file_hashes import FileHashes
from train_utils.models.locate import POCKET_MODEL
from train_utils.run.results import Result, result_at

from .support import make_dataset, pixels, run_copy, tensor_hash, train, validation_image
from .test_sample import same, sample

SECRET = "zqsecret"
SHORT = "--learning_rate 1e-2 --max_train_steps 2 --snapshot_steps 1 --output_name toy"
VALIDATES = "--validation_prompt 'a sks circle' --num_validation_images 1 --validation_inference_steps 2"
KOHYA = "pytorch_lora_weights_kohya.safetensors"


@pytest.fixture(scope="module")
def runs(data, once):
    """Two runs that differ in their trigger, rank, seed and dataset, and one on another objective."""

    def make(folder):
        other = make_dataset(folder / SECRET / "images")
        first = f"--trigger_word sks {VALIDATES} --seed 3"
        second = f"--trigger_word ohwx --validation_prompt 'ohwx, red' --rank 2 --caption_suffix {SECRET}"
        train("lora", data, folder / "runs" / "try-9", f"{SHORT} {first}")
        train("lora", other, folder / "runs" / "try-10", f"{SHORT} {second}")
        v = "--prediction_type v_prediction --zero_terminal_snr --new_tokens '<v>' --trigger_word '<v>'"
        train("lora", data, folder / "v", f"{SHORT} {v}")

    return once("runs to compare", make)


def record_of(path):
    with Image.open(path) as image:
        return image.text["parameters"]


def section(folder, name):
    return re.search(f'<section id="{name}">(.*?)</section>', (folder / "report.html").read_text(), re.DOTALL)[1]


def words(markup):
    return " ".join(html.unescape(re.sub(r"</t[dh]>", " ", re.sub(r"<(?!/t[dh])[^>]*>", "", markup))).split())


def table(folder):
    rows = re.findall("<tr>(.*?)</tr>", section(folder, "runs"))
    cells = [[html.unescape(cell) for cell in re.findall("<t[dh][^>]*>(.*?)</t[dh]>", row)] for row in rows]
    return {name: values for name, *values in cells}


def labels(folder):
    return re.findall('<th class="weights[^>]*><b>(.*?)</b>', (folder / "report.html").read_text())


def file_hash(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:10]


# Several runs.


def test_a_folder_of_runs_shares_the_first_ones_prompts_with_each_ones_trigger(runs, capsys):
    shutil.copytree(runs / "runs", "all")
    Path("all/samples").mkdir()
    shutil.copy("all/try-9/toy.safetensors", "all/loose.safetensors")
    Path("all/new").mkdir()
    shutil.copy("all/try-9/config.toml", "all/new")
    Path("all/new/metrics.jsonl").touch()

    folder = sample("all", "all/samples")
    said = capsys.readouterr().out
    assert "loose.safetensors" in said and "new holds no weights yet" in said
    assert labels(folder) == ["base model", "try-9", "try-10"]
    assert same(folder / "base-model-p0-0.png", validation_image(Path("all/try-9"), 0))
    assert same(folder / "try-9-p0-0.png", validation_image(Path("all/try-9"), 2))
    alone = sample("all/try-10 --prompt 'a ohwx circle' --seed 3 --steps 2", "alone") / "try-10-p0-0.png"
    assert same(folder / "try-10-p0-0.png", pixels(alone)) and record_of(folder / alone.name) == record_of(alone)

    hidden = ["hidden text 1", "hidden text 2"]
    assert table(folder) == {
        "": ["try-9", "try-10"],
        "Trigger": ["sks", "ohwx"],
        "--train_data_dir": hidden,
        "--caption_suffix": ["not set", "hidden text 1"],
        "--seed": ["3", "0"],
        "--rank": ["4", "2"],
    }
    page = (folder / "report.html").read_text()
    assert "a [trigger] circle" in page and "prompts and seeds of try-9" in page
    assert SECRET not in page and str(runs) not in page and str(Path.cwd()) not in page


def test_each_objective_has_its_own_base_column_and_each_run_its_own_tokens(runs):
    folder = sample(f"{runs / 'v'} {runs / 'runs/try-9'} --snapshots 1 --strength 0.5")
    assert labels(folder) == ["base model of v", "v step 1 at 0.5", "base model of try-9", "try-9 step 1 at 0.5"]
    alone = sample(f"{runs / 'v'} --snapshots 1 --strength 0.5 --prompt 'a <v> circle' --seed 3 --steps 2", "alone")
    assert same(folder / "v-step-1-at-0.5-p0-0.png", pixels(alone / "toy-000001-at-0.5-p0-0.png"))
    assert same(folder / "base-model-of-v-p0-0.png", pixels(alone / "base-model-p0-0.png"))
    assert same(folder / "base-model-of-try-9-p0-0.png", validation_image(runs / "runs/try-9", 0))
    assert table(folder)["Objective"] == ["v_prediction, zero terminal SNR", "epsilon"]

    of_v, of_epsilon = map(words, section(folder, "comfyui").split("</details>")[:2])
    assert f"Copy snapshots/toy-000001/{KOHYA} into ComfyUI/models/loras" in of_v and "strength_clip to 0.5." in of_v
    assert "ModelSamplingDiscrete just before the sampler, with sampling v_prediction and zsnr true" in of_v
    assert "write embedding:v in place of <v>" in of_v and "euler simple 2 5 3 64 64" in of_v
    assert "ModelSampling" not in of_epsilon and "trigger in your prompt: sks" in of_epsilon


def test_runs_of_one_name_are_numbered_and_a_file_beside_them_needs_no_snapshots(runs):
    run = runs / "runs/try-9"
    shutil.copytree(run, "elsewhere/Try-9")
    shutil.copy(run / "toy.safetensors", "theirs.safetensors")
    sources = find_sources([str(run), "elsewhere", "theirs.safetensors", str(run)], ["1"])
    assert [(source.label, source.weights[0].step) for source in sources] == [
        ("try-9 (1)", 1),
        ("Try-9 (2)", 1),
        ("theirs", 2),
    ]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--prompt 'a sks toy'", "'a sks toy' suits try-9, but try-10 has the trigger 'ohwx'. Give a --prompt with"),
        ("--score", "try-9 and try-10 were trained on different datasets"),
        ("--snapshots 7", "try-9, choose all, best, or from 1, 2"),
        ("theirs.safetensors", "theirs.safetensors lies in no run's folder, so name its --base"),
    ],
)
def test_what_cannot_be_settled_is_asked(extra, message, runs):
    shutil.copy(runs / "v" / "toy.safetensors", "theirs.safetensors")
    with pytest.raises(TrainingError, match=message):
        sample(f"{runs / 'runs'} {extra}")
    assert not Path("samples").exists()


def test_only_the_words_that_tell_triggers_apart_count(capsys):
    triggers = {"a": "a photo of sks dog", "b": "a photo of ohwx dog"}
    with pytest.raises(TrainingError, match="suits a, but b has"):
        check_triggers(["SKS dog, snow"], triggers, are_typed=True)
    with pytest.raises(TrainingError, match="no prompt has 'sks', the trigger of b"):
        check_triggers(["masks"], {"a": None, "b": "sks"}, are_typed=False)
    check_triggers(["[trigger] in snow", "a dog", "sks and ohwx"], triggers, are_typed=True)
    assert capsys.readouterr().err == ""
    check_triggers(["a cat"], triggers, are_typed=True)
    assert capsys.readouterr().err.count("no prompt has") == 2


@pytest.mark.slow
def test_other_kinds_compare_if_they_take_the_same_inputs(runs, data, dinov2):
    flags = "--max_train_steps 1 --save_precision fp32"
    control = train("controlnet", data, "control", flags, validate=True)
    train("t2i_adapter", data, "adapter", flags)
    folder = sample("adapter control")
    assert labels(folder) == ["base model", "adapter", "control"]
    assert same(folder / "control-p0-0.png", validation_image(control, 1))
    with pytest.raises(TrainingError, match="control takes a control image and v takes only a prompt"):
        sample(f"control {runs / 'v'}")

    whole = train("fine_tune", data, "whole", f"{flags} {VALIDATES}")
    scoring = f"--score --score_model {dinov2} --score_prompt_model none"
    folder = sample(f"whole {runs / 'runs/try-9'} --strength 0.5 {scoring}", "scored")
    scores = json.loads((folder / "scores.json").read_text())["scores"]
    assert [(row["label"], row["run"]) for row in scores] == [
        ("base model", None),
        ("whole", "whole"),
        ("try-9 at 0.5", "try-9"),
    ]
    assert same(folder / "whole-p0-0.png", validation_image(whole, 1))


def test_a_lora_with_a_checkpoints_prefix_is_sampled_as_a_lora(runs):
    run = runs / "runs/try-9"
    tensors = load_file(run / "toy.safetensors")
    renamed = {key.replace("lora_unet_", "model.diffusion_model."): tensor for key, tensor in tensors.items()}
    save_file(renamed, "my toy, 2.safetensors")
    folder = sample("'my toy, 2.safetensors' --base pocket --prompt 'a sks circle' --seed 3 --steps 2")
    assert same(folder / "my-toy,-2-p0-0.png", validation_image(run, 2))
    record = record_of(folder / "my-toy,-2-p0-0.png")
    assert (
        "<lora:my_toy__2:1>" in record and f'Lora hashes: "my_toy__2: {tensor_hash("my toy, 2.safetensors")}"' in record
    )


# ComfyUI.


@pytest.mark.parametrize(
    ("config", "sampler", "names"),
    [
        (SDXL_SCHEDULER, None, ("euler", "ddim_uniform")),
        (SDXL_SCHEDULER | {"timestep_spacing": "trailing"}, "euler_a", ("euler_ancestral", "simple")),
        (SDXL_SCHEDULER | {"timestep_spacing": "linspace"}, "euler", ("euler", "normal")),
        (SDXL_SCHEDULER, "ddim", ("ddim", "ddim_uniform")),
        (SDXL_SCHEDULER, "dpmpp_2m_karras", ("dpmpp_2m", "karras")),
        (SDXL_SCHEDULER, "dpmpp_2m_sde", ("dpmpp_2m_sde", "ddim_uniform")),
        (SDXL_SCHEDULER, "unipc", ("uni_pc_bh2", "ddim_uniform")),
        (SDXL_SCHEDULER, "lcm", ("lcm", "simple")),
        (SDXL_SCHEDULER | {"_class_name": "PNDMScheduler"}, None, (None, "ddim_uniform")),
        (flow_scheduler(3), None, ("euler", "simple")),
        (flow_scheduler(3), "euler_a", ("euler_ancestral", "simple")),
        ({"_class_name": "EDMDPMSolverMultistepScheduler"}, None, ("dpmpp_2m", "karras")),
    ],
)
def test_samplers_have_comfyuis_names(config, sampler, names):
    assert sampler_names(NoiseSchedule(config, torch.device("cpu")), sampler) == names


def test_a_runs_report_has_the_steps_for_its_final_file(runs):
    text = words(section(runs / "runs/try-9", "comfyui"))
    assert "These steps are for step 2." in text and "Copy toy.safetensors into ComfyUI/models/loras" in text
    assert "strength_clip to 1." in text and "trigger in your prompt: sks" in text
    assert "sampler_name scheduler steps cfg seed width height euler ddim_uniform 2 5 3 64 64" in text


def test_the_recommended_weights_are_those_described(runs, data, monkeypatch):
    monkeypatch.setattr(Page, "judge", lambda page, columns: setattr(page, "choice", Choice(columns[1], True, "")))
    text = words(section(sample(f"{runs / 'runs/try-9'} --snapshots all --strength 0.6 1"), "comfyui"))
    assert "the recommended weights, toy-000001." in text and "Copy snapshots/toy-000001.safetensors into" in text
    assert "strength_clip to 0.6." in text

    write = Report.write

    def judge_and_write(report, columns, *others):
        if len(columns) > 1:
            report.page.judge(columns)
        write(report, columns, *others)

    monkeypatch.setattr(Report, "write", judge_and_write)
    text = words(section(train("lora", data, "out", f"{SHORT} {VALIDATES} --validation_steps 1"), "comfyui"))
    assert "the recommended weights, step 1." in text and "Copy snapshots/toy-000001.safetensors into" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "extra", "expected"),
    [
        ("lora", "--output_kohya_format false", ["pytorch_lora_weights.safetensors is not in the format", "convert"]),
        ("lora", "--prediction_type flow --flow_shift 2", ["ModelSamplingSD3 node with shift 2", "euler simple"]),
        ("lora", "--adapter_type lokr", [f"Copy {KOHYA} into ComfyUI/models/loras"]),
        ("controlnet", "--output_name edges", ["Copy edges.safetensors into ComfyUI/models/controlnet"]),
        ("t2i_adapter", "", ["Copy diffusion_pytorch_model.safetensors into", "also loads T2I-Adapters"]),
        ("fine_tune", "", ["Copy unet/diffusion_pytorch_model.safetensors into ComfyUI/models/diffusion_models"]),
        ("fine_tune", "--snapshot_steps 1", ["Copy snapshots/out-000001.safetensors into ComfyUI/models/checkpoints"]),
        ("instruct_pix2pix", "", ["InstructPixToPixConditioning", "DualCFGGuider"]),
        ("inpainting", "--output_single_file", ["Copy model.safetensors into", "InpaintModelConditioning"]),
    ],
)
def test_each_kind_of_result_has_its_own_steps(name, extra, expected, data):
    text = words(section(train(name, data, "out", f"--max_train_steps 1 {extra}", validate=True), "comfyui"))
    assert [part for part in expected if part not in text] == []
    assert ("Load LoRA" in text) == (name == "lora")


@pytest.mark.slow
def test_no_steps_are_given_for_what_comfyui_cannot_load(data):
    edit = [("    return LoraConfig(\n", "    return LoraConfig(\n        modules_to_save=['conv_out'],\n")]
    text = words(section(run_copy("lora", edit, data, "out", "--max_train_steps 1"), "comfyui"))
    assert "ComfyUI cannot load all that was trained" in text and "Copy" not in text


# Hashes.


def test_a_neighbour_in_an_exports_folder_is_not_taken_for_its_file(runs):
    Path("export").mkdir()
    shutil.copy(runs / "runs/try-9/pytorch_lora_weights.safetensors", "export")
    shutil.copy(runs / "runs/try-10/toy.safetensors", "export/another.safetensors")
    assert result_at(Path("export")) == Result(Path("export/pytorch_lora_weights.safetensors"), "other adapter")


def test_a_loras_images_name_the_file_of_their_step_and_no_model_in_a_folder(runs):
    run = runs / "runs/try-9"
    settings = "Steps: 2, Sampler: Euler, CFG scale: 5, Seed: 3, Size: 64x64, Model: pocket"
    digest = tensor_hash(run / "toy.safetensors")
    assert digest == tensor_hash(run / "snapshots/toy-000002.safetensors")
    assert record_of(run / "validation/step-000000-p0-0.png") == f"a sks circle\n{settings}, Training step: 0"
    assert record_of(run / "validation/step-000002-p0-0.png") == (
        f'a sks circle <lora:toy:1>\n{settings}, Lora hashes: "toy: {digest}", Training step: 2'
    )


@pytest.fixture(scope="module")
def on_a_checkpoint(runs, once):
    path = once("a checkpoint", lambda f: lora_tool.main(["merge", str(runs / "runs/try-9"), f"{f}/base.safetensors"]))
    checkpoint = path / "base.safetensors"
    return checkpoint, f"--pretrained_model_name_or_path {checkpoint} --model_config {POCKET_MODEL}"


def hashes_in(path):
    return dict(re.findall(r'(Model hash|Lora hashes): "?([^,"]+)', record_of(path)))


def test_a_single_file_base_is_named_and_read_once(on_a_checkpoint, data, monkeypatch):
    checkpoint, flags = on_a_checkpoint
    read, real = [], FileHashes._read
    monkeypatch.setattr(
        FileHashes, "_read", lambda kind, path: read.append((kind.folder.name, path)) or real(kind, path)
    )
    flags += " --encoding_cache_dir cache --validation_steps 1 --snapshot_steps 0 --max_train_steps 2"
    out = train("lora", data, "out", flags, validate=True)
    model = {"Model hash": file_hash(checkpoint)}
    both = model | {"Lora hashes": f"pytorch_lora_weights_kohya: {tensor_hash(out / KOHYA)}"}
    assert [hashes_in(out / f"validation/step-00000{step}-p0-0.png") for step in range(3)] == [model, model, both]
    assert hashes_in(sample("out") / "out-p0-0.png") == both
    assert [path for kind, path in read if kind.endswith("sha256")] == [checkpoint]


@pytest.mark.slow
def test_a_fine_tunes_images_name_its_own_file_and_never_the_base(on_a_checkpoint, data):
    checkpoint, flags = on_a_checkpoint
    flags += " --validation_steps 1 --snapshot_steps 2 --output_single_file"
    out = train("fine_tune", data, "out", flags, validate=True)
    files = [checkpoint, None, out / "snapshots/out-000002.safetensors", out / "model.safetensors"]
    expected = [{"Model hash": file_hash(file)} if file else {} for file in files]
    assert [hashes_in(out / f"validation/step-00000{step}-p0-0.png") for step in range(4)] == expected
    assert hashes_in(sample("out") / "out-p0-0.png") == expected[3]
    folder = sample("out --snapshots 2")
    assert [hashes_in(folder / f"{name}-p0-0.png") for name in ("base-model", "out-000002")] == expected[::2]
