"""Resizing, combining, extracting, inspecting and merging, against the SVD of the whole update."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from train_utils import TrainingError, from_kohya, lora_tool
from train_utils.__main__ import COMMANDS
from train_utils.adapters.layer import AdapterLayer
from train_utils.adapters.low_rank import Limit, truncated
from train_utils.models.locate import POCKET_MODEL

from .adapter_support import (
    CONV,
    KEY,
    NORM,
    QUERY,
    TEXT,
    TEXT_2,
    WIDE,
    assert_changes,
    change_of,
    lora,
    merged_changes,
    random,
    save,
    tool,
    update_of,
    weight_of,
)
from .support import ROOT, latents_of, pipeline, relative, train

KOHYA_FILE = "pytorch_lora_weights_kohya.safetensors"
UNET_FILE = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def best(change, rank):
    left, values, right = torch.linalg.svd(change.flatten(1).double(), full_matrices=False)
    return (left[:, :rank] * values[:rank] @ right[:rank]).float().view_as(change)


def changes_of(modules):
    return {module: change_of(module, parts) for module, parts in modules.items()}


def energy(changes):
    return sum(change.square().sum().item() for change in changes.values())


def printed_share(capsys):
    return float(re.findall(r"Kept ([\d.]+)% of the update", capsys.readouterr().out)[-1]) / 100


def ranks_in(path):
    return sorted(len(tensor) for key, tensor in load_file(path).items() if "lora_down" in key)


def header_of(path):
    return safe_open(path, "pt").metadata()


def of_every_kind():
    return {
        QUERY: lora(QUERY, 8, alpha=2),
        WIDE: lora(WIDE, 16),
        CONV: lora(CONV, 8, alpha=16),
        TEXT: lora(TEXT, 2),
        KEY: {f"hada_w{n}_{side}": random(*shape) for n in "12" for side, shape in (("a", (64, 3)), ("b", (3, 64)))},
        TEXT_2: {"lokr_w1": random(4, 4), "lokr_w2_a": random(8, 2), "lokr_w2_b": random(2, 8)},
    }


def test_resizing_gives_the_truncated_svd_and_says_how_much_it_kept(tmp_path, capsys):
    modules = of_every_kind()
    tool("resize", save("in.safetensors", modules), "out.safetensors", "--rank", 3)
    expected = {module: best(change, 3) for module, change in changes_of(modules).items()}
    assert printed_share(capsys) == pytest.approx(energy(expected) / energy(changes_of(modules)), abs=1e-4)
    assert ranks_in("out.safetensors") == [2, 3, 3, 3, 3, 3]
    assert_changes(merged_changes("out.safetensors", tmp_path), expected, 1e-4)


@pytest.mark.parametrize("command", ["resize --keep 0.8", "combine --weights 0.5", "extract --keep 0.8"])
def test_stock_diffusers_loads_what_the_tools_write(command, reference, tmp_path):
    name, *flags = command.split()
    source = reference("lora", "--train_text_encoder --lora_targets convolutions --learning_rate 1e-2")
    if name == "extract":
        source = reference("fine_tune", "--learning_rate 1e-3")
    tool(name, source / KOHYA_FILE if name == "combine" else source, "out.safetensors", *flags)
    tool("merge", "out.safetensors", "merged")
    pipe = pipeline()
    pipe.load_lora_weights(".", weight_name="out.safetensors")
    expected = latents_of(pipeline(source="merged"))
    assert relative(latents_of(pipe), expected) < 1e-4 < relative(latents_of(pipeline()), expected)


def with_singular_values(values):
    left, right = (torch.linalg.qr(random(64, len(values))).Q for _ in range(2))
    return {"lora_up.weight": (left * torch.tensor(values)).contiguous(), "lora_down.weight": right.T.contiguous()}


@pytest.mark.parametrize(
    ("flags", "ranks"), [("--keep 0.9", [1, 4]), ("--keep 0.9 --rank 3", [1, 3]), ("--keep 1", [3, 4])]
)
def test_a_share_to_keep_gives_each_layer_the_lowest_rank_that_does(flags, ranks):
    modules = {QUERY: with_singular_values([10, 3, 1, 0.0]), KEY: with_singular_values([1.0] * 4)}
    tool("resize", save("in.safetensors", modules), "out.safetensors", *flags.split())
    assert ranks_in("out.safetensors") == ranks


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else [result]:
            self.numel = max(self.numel, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
        return result


def test_resizing_makes_nothing_larger_than_the_factors():
    layer = AdapterLayer({"lora_A": random(32, 1280), "lora_B": random(10240, 32)}, alpha=16)
    with LargestTensor() as largest:
        truncated(layer.factors(), Limit(rank=8))
    assert largest.numel == 10240 * 32


def test_a_resized_file_keeps_its_precision_its_scale_and_its_trained_rank():
    header = {"ss_network_dim": "8", "ss_learning_rate": "0.0001", "ss_training_comment": "for SECRET"}
    untrained = lora(KEY, 8, alpha=4) | {"lora_up.weight": torch.zeros(64, 8)}
    save("in.safetensors", {QUERY: lora(QUERY, 8, alpha=4), KEY: untrained}, header, torch.float16)
    tool("resize", "in.safetensors", "out.safetensors", "--rank", 2)
    tensors = load_file("out.safetensors")
    assert {tensor.dtype for key, tensor in tensors.items() if "weight" in key} == {torch.float16}
    assert sorted(tensor.item() for key, tensor in tensors.items() if "alpha" in key) == [1, 1]
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    tool("convert", "out.safetensors", "again.safetensors")
    expected = {"ss_network_dim": "2", "ss_learning_rate": "0.0001", "ss_training_comment": "resized from 8"}
    assert expected.items() <= header_of("again.safetensors").items()


def test_the_recipe_of_a_file_that_was_resized_twice_is_the_one_that_was_trained():
    header = {"ss_network_dim": "8", "ss_network_alpha": "4.0", "ss_learning_rate": "0.0001"}
    save("in.safetensors", {QUERY: lora(QUERY, 8, alpha=4)}, header)
    tool("resize", "in.safetensors", "once.safetensors", "--keep", 0.8)
    tool("resize", "once.safetensors", "twice.safetensors", "--rank", 2)
    for name in ("once", "twice"):
        from_kohya.main([f"{name}.toml", f"{name}.safetensors"])
        config = tomllib.loads(Path(f"{name}.toml").read_text())
        assert (config["rank"], config["lora_alpha"]) == (8, 4)


def test_a_resized_dora_keeps_its_magnitudes(tmp_path):
    parts = lora(QUERY, 8) | {"dora_scale": torch.rand(64, 1) + 0.5}
    tool("resize", save("in.safetensors", {QUERY: parts}), "out.safetensors", "--rank", 2)
    truncated_parts = {"diff": best(update_of(parts, (64, 64)), 2), "dora_scale": parts["dora_scale"]}
    assert_changes(merged_changes("out.safetensors", tmp_path), changes_of({QUERY: truncated_parts}))


def test_combining_is_exact_and_with_a_rank_it_is_the_best(tmp_path, capsys):
    first = {module: {name: t.half() for name, t in parts.items()} for module, parts in of_every_kind().items()}
    second = {QUERY: lora(QUERY, 3, alpha=1), KEY: lora(KEY) | {"dora_scale": torch.rand(64, 1)}}
    second = {module: {name: t.half() for name, t in parts.items()} for module, parts in second.items()}
    files = [save(f"{name}.safetensors", own, dtype=torch.float16) for name, own in (("a", first), ("b", second))]
    expected = {module: 0.7 * change for module, change in changes_of(first).items()}
    for module, change in changes_of(second).items():
        expected[module] -= 0.4 * change

    tool("combine", *files, "sum.safetensors", "--weights", 0.7, -0.4)
    assert printed_share(capsys) == 1
    assert_changes(merged_changes("sum.safetensors", tmp_path), expected)

    tool("combine", *files, "small.safetensors", "--weights", 0.7, -0.4, "--rank", 2, "--save_precision", "fp32")
    smaller = {module: best(change, 2) for module, change in expected.items()}
    assert printed_share(capsys) == pytest.approx(energy(smaller) / energy(expected), abs=1e-4)
    assert_changes(merged_changes("small.safetensors", tmp_path), smaller, 1e-4)


def test_a_runs_snapshots_are_averaged_and_strangers_need_weights(data, tmp_path):
    run = train("lora", data, "run", "--snapshot_steps 1 --learning_rate 1e-2 --trigger_word sks")
    snapshots = sorted(run.glob("snapshots/*.safetensors"))
    each = [merged_changes(path, tmp_path) for path in snapshots]
    expected = {module: sum(changes[module] for changes in each) / 3 for module in each[0]}
    copies = [shutil.copy(path, tmp_path) for path in snapshots]
    for index, sources in enumerate([[run], [run / "snapshots"], snapshots, copies]):
        tool("combine", *sources, f"mean{index}.safetensors")
        assert_changes(merged_changes(f"mean{index}.safetensors", tmp_path), expected, 1e-3)
    assert header_of("mean0.safetensors")["modelspec.trigger_phrase"] == "sks"

    stranger = save("stranger.safetensors", {QUERY: lora(QUERY)})
    with pytest.raises(TrainingError, match="--weights 1 1 adds them, and --weights 0.5 0.5 averages"):
        tool("combine", snapshots[0], stranger, "mix.safetensors")
    with pytest.raises(TrainingError, match="--weights has 1 number for 2 adapters"):
        tool("combine", snapshots[0], stranger, "mix.safetensors", "--weights", 1)


def test_a_folder_is_taken_whole_and_a_shared_title_makes_no_run(tmp_path, capsys):
    Path("folder").mkdir()
    modules = {QUERY: lora(QUERY), KEY: lora(KEY)}
    for name, module in (("a.safetensors", QUERY), ("b.SAFETENSORS", KEY)):
        save(f"folder/{name}", {module: modules[module]}, {"modelspec.title": "A LoRA"})
    Path("folder/optimizer.pt").touch()
    with pytest.raises(TrainingError, match="nothing shows that these are snapshots"):
        tool("combine", "folder", "sum.safetensors")
    assert "optimizer.pt" in capsys.readouterr().out
    tool("combine", "folder", "sum.safetensors", "--weights", 1, 1)
    assert_changes(merged_changes("sum.safetensors", tmp_path), changes_of(modules))


def test_another_models_adapter_does_not_change_the_objective_unasked():
    header = {"ss_v_parameterization": "True", "ss_sd_model_name": "another.safetensors"}
    theirs = save("theirs.safetensors", {QUERY: lora(QUERY)}, header)
    with pytest.raises(TrainingError, match="Add --prediction_type epsilon .* or --prediction_type v_prediction"):
        tool("merge", theirs, "merged.safetensors")
    for prediction_type in ("epsilon", "v_prediction"):
        tool("merge", theirs, f"{prediction_type}.safetensors", "--prediction_type", prediction_type)
        assert ("v_pred" in load_file(f"{prediction_type}.safetensors")) == (prediction_type == "v_prediction")


@pytest.mark.parametrize("name", ["merged.ckpt", "merged.safetensor"])
def test_a_misspelt_file_does_not_become_a_folder(name):
    with pytest.raises(TrainingError, match="that of the new .safetensors file"):
        tool("merge", "in.safetensors", name)


@pytest.mark.parametrize("tuned", ["tuned", "tuned.safetensors"])
def test_extracting_recovers_a_planted_lora(tuned, tmp_path, capsys):
    modules = {module: lora(module, 3) for module in (QUERY, WIDE, CONV, TEXT, TEXT_2, "unet.conv_in")}
    tool("merge", save("planted.safetensors", modules), tuned, "--save_precision", "fp32")
    capsys.readouterr()
    tool("extract", tuned, "found.safetensors", "--rank", 3, "--save_precision", "fp32")
    printed = capsys.readouterr().out
    assert "cannot hold" not in printed and re.search(r"Kept 100(\.00)?% of", printed)
    assert_changes(merged_changes("found.safetensors", tmp_path), changes_of(modules))


def test_extracting_names_what_a_lora_cannot_hold_and_counts_it_as_lost(tmp_path, capsys):
    modules = {QUERY: {"diff": random(64, 64)}, NORM: {"diff": random(32), "diff_b": random(32)}}
    modules[CONV] = {"diff_b": random(64)}
    tool("merge", save("planted.safetensors", modules), "tuned")
    vae = Path("tuned/vae/diffusion_pytorch_model.safetensors")
    save_file({key: 2 * t if key == "quant_conv.weight" else t for key, t in load_file(vae).items()}, vae)
    capsys.readouterr()

    tool("extract", "tuned", "found.safetensors", "--rank", 5)
    printed = capsys.readouterr().out
    for line in ("norms: 2 tensors", f"biases: 1 tensor, such as {CONV}.bias", "the VAE: 1 tensor"):
        assert line in printed
    expected = {QUERY: best(modules[QUERY]["diff"], 5)}
    total = sum(energy(parts) for parts in modules.values())
    assert f"Kept {energy(expected) / total:.2%} of the update" in printed
    assert_changes(merged_changes("found.safetensors", tmp_path), expected, 1e-3)


def test_a_model_that_was_only_rounded_gives_no_lora():
    tuned = shutil.copytree(POCKET_MODEL, Path("tuned"))
    save_file({key: tensor.bfloat16() for key, tensor in load_file(tuned / UNET_FILE).items()}, tuned / UNET_FILE)
    with pytest.raises(TrainingError, match="differs from pocket in no weight"):
        tool("extract", tuned, "found.safetensors", "--rank", 4)
    assert not Path("found.safetensors").exists()


def test_a_fine_tune_is_compared_with_its_runs_base_and_keeps_its_objective(reference):
    run = reference("fine_tune", "--prediction_type v_prediction --learning_rate 1e-3")
    lora_tool.main(["extract", str(run), "found.safetensors", "--keep", "1"])
    header = header_of("found.safetensors")
    assert (header["modelspec.prediction_type"], header["ss_sd_model_name"]) == ("v", "pocket")


def test_inspect_shows_what_a_file_gives_away_and_convert_strips_it(capsys):
    header = {
        "ss_learning_rate": "0.0003",
        "modelspec.trigger_phrase": "sks",
        "ss_tag_frequency": json.dumps({"10_a": {"my niece": 2, "red": 1}, "2_b": {" my niece": 3}}),
        "ss_sd_model_name": "C:\\Users\\SECRET\\base.safetensors",
        "ss_training_comment": "one\nKind: forged \x1b[2J",
    }
    modules = {QUERY: lora(QUERY, 8, 4), KEY: lora(KEY, 8, 4), CONV: lora(CONV, 2, 1), TEXT: lora(TEXT, 8, 4)}
    tool("inspect", save("in.safetensors", modules, header))
    printed = capsys.readouterr().out
    for line in (
        "Kind: LoRA",
        "Rank: 8 in 3 layers, 2 in 1 layer",
        "Alpha: 4 in 3 layers, 1 in 1 layer",
        "Layers in unet: 3 (2 attention, 1 residual blocks and resamplers)",
        "Layers in text_encoder: 1 (1 attention)",
        "Trigger: sks",
        "Commonest tags: my niece (5), red (1)",
        "ss_learning_rate: 0.0003",
        "ss_sd_model_name: C:\\Users\\SECRET\\base.safetensors",
        "ss_training_comment: one Kind: forged \\x1b[2J",
    ):
        assert f"\n  {line}\n" in printed

    tool("convert", "in.safetensors", "clean.safetensors")
    assert "Left out of the header: ss_sd_model_name, ss_tag_frequency, ss_training_comment" in capsys.readouterr().out
    tool("inspect", "clean.safetensors")
    printed = capsys.readouterr().out
    assert "Trigger: sks" in printed and "holds no other captions" in printed
    assert not re.search("SECRET|niece|forged", printed)


def test_converting_keeps_half_precision_bit_for_bit():
    save("in.safetensors", {QUERY: lora(QUERY, alpha=2)}, dtype=torch.bfloat16)
    tool("convert", "in.safetensors", "out.safetensors", "--to", "diffusers")
    before, after = load_file("in.safetensors"), load_file("out.safetensors")
    torch.testing.assert_close(after[f"{QUERY}.lora_B.weight"], before[f"{QUERY}.lora_up.weight"], rtol=0, atol=0)


def test_merging_says_how_much_the_rounding_to_fp16_loses(capsys):
    parts = {"diff": random(64, 64) * 2e-4}
    tool("merge", save("weak.safetensors", {QUERY: parts}), "merged.safetensors")
    exact = weight_of(QUERY) + parts["diff"]
    lost = (exact.half() - exact).square().sum() / parts["diff"].square().sum()
    assert 0.01 < lost < 0.9 and printed_share(capsys) == pytest.approx(1 - lost.item(), abs=1e-3)


def test_a_merge_into_an_inpainting_model_is_an_inpainting_pipeline():
    base = shutil.copytree(POCKET_MODEL, Path("inpainting"))
    tensors = load_file(base / UNET_FILE)
    save_file(tensors | {"conv_in.weight": random(32, 9, 3, 3)}, base / UNET_FILE)
    config = base / "unet" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"in_channels": 9}))
    lora_tool.main(["merge", save("in.safetensors", {QUERY: lora(QUERY)}), "merged", "--base", str(base)])
    assert json.loads(Path("merged/model_index.json").read_text())["_class_name"] == "StableDiffusionXLInpaintPipeline"


@pytest.mark.parametrize(
    "command", ["convert", "resize --rank 1", "combine --weights 1", "extract --rank 1", "merge --strength 1"]
)
def test_no_command_overwrites_a_file(command):
    name, *flags = command.split()
    source = Path(save("in.safetensors", {QUERY: lora(QUERY)}))
    before = source.read_bytes()
    with pytest.raises(TrainingError, match="exists already"):
        tool(name, source, source, *flags)
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    "command",
    ["merge --strength nan", "merge --strength inf", "combine --weights nan", "resize --rank 0", "resize --keep 95"],
)
def test_numbers_that_make_no_sense_are_refused(command, capsys):
    name, flag, value = command.split()
    with pytest.raises(SystemExit):
        tool(name, "in.safetensors", "out.safetensors", flag, value)
    assert f"argument {flag}" in capsys.readouterr().err


def test_the_package_lists_every_command_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "train_utils"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "train_utils" in result.stderr and not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
    modules = (ROOT / "train_utils").glob("[!_]*.py")
    entry_points = [path for path in modules if '__name__ == "__main__"' in path.read_text("utf-8")]
    expected = {f"train_utils.{path.stem}" for path in entry_points} | {path.stem for path in ROOT.glob("train_*.py")}
    assert set(re.findall(r"^python -m (\S+)", result.stdout, re.MULTILINE)) == expected == set(COMMANDS)
