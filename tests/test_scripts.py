"""What all six scripts have in common, as users run them."""

import json
import re
import shutil
import sys
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import prepare_simple_launcher_cmd_env
from diffusers import AutoencoderKL, ControlNetModel, T2IAdapter
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from train_utils import TrainingError
from train_utils.models import BaseModel
from train_utils.models.locate import POCKET_MODEL
from train_utils.options import parse_options

from .support import (
    LORA_FILE,
    METHODS,
    SCRIPTS,
    assert_same_bits,
    diffusers_flags,
    flags_for,
    flat,
    load_data,
    make_dataset,
    metrics,
    only_posix,
    pipeline,
    prior,
    python,
    run_main,
    script,
    script_path,
    spy_on_updater,
    succeeded,
    train,
    weights,
)


def launched(name, flags):
    return python(
        "-m", "accelerate.commands.launch", "--num_processes", 1, "--mixed_precision", "fp16", script_path(name), *flags
    )


def as_if_launched(name, flags):
    """In the environment that the launcher makes, without its new interpreter."""
    arguments = launch_command_parser().parse_args(["--mixed_precision", "fp16", "--dynamo_backend", "no", "script.py"])
    vars(arguments).update(num_machines=1, num_cpu_threads_per_process=1, use_cpu=False)
    return python(script_path(name), *flags, env=prepare_simple_launcher_cmd_env(arguments)[1])


@pytest.mark.parametrize("name", SCRIPTS)
def test_accelerate_launch(name, data):
    flags = flags_for(name, data, "out", "--report_to tensorboard --dataloader_num_workers 2", validate=True)
    result = succeeded((launched if name == "lora" else as_if_launched)(name, flags))
    assert "compute fp16, autocast on, loss scaler on" in result.stdout
    assert "cuda" not in result.stderr.lower()
    assert metrics("out", "step") == [1, 2, 3]
    assert tomllib.loads(Path("out/config.toml").read_text())["mixed_precision"] == "fp16"
    (logs,) = Path("out/logs").iterdir()
    events = EventAccumulator(str(logs)).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(metrics("out", "loss"))
    assert [image.step for image in events.Images("validation/0: a red circle")] == [0, 3]


@pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_training_with_validation_changes_only_what_it_should(name, precision, data, monkeypatch):
    before = {}
    updaters = spy_on_updater(
        monkeypatch, name, lambda m: before.update({k: p.clone() for k, p in m.named_parameters()})
    )
    out = train(name, data, "out", f"--mixed_precision {precision} --validation_steps 2", validate=True)
    after = dict(updaters[0].module.named_parameters())
    changed = {key for key in after if not torch.equal(before[key], after[key])}
    assert changed and changed <= {key for key in after if after[key].requires_grad}
    assert all(p.dtype == torch.float32 if p.requires_grad else p.grad is None for p in after.values())
    assert flat(weights(out)).isfinite().all()
    images = sorted((out / "validation").glob("step-*"))
    assert [path.name for path in images] == [f"step-00000{step}-p0-0.png" for step in (0, 2, 3)]
    assert all(np.array(Image.open(path)).std() > 0 for path in images)


OTHER_VAE = "--pretrained_vae_model_name_or_path vae"


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("lora", "--train_text_encoder --lora_alpha 8"),
        ("lora", f"--adapter_type lokr --learning_rate 1e-1 {OTHER_VAE}"),
        ("dreambooth", f"--use_dora --train_text_encoder --text_encoder_lr 1e-2 {OTHER_VAE}"),
        ("controlnet", OTHER_VAE),
        ("t2i_adapter", ""),
        ("fine_tune", OTHER_VAE),
        ("instruct_pix2pix", ""),
    ],
)
def test_the_cards_code_draws_the_last_validation_image(name, extra, data):
    """So the exported weights, the card and our sampler all agree with the stock pipeline."""
    vae = AutoencoderKL.from_pretrained(POCKET_MODEL / "vae")
    vae.decoder.conv_out.bias.data -= 0.3
    vae.save_pretrained("vae")
    out = train(name, data, "out", f"--use_ema --max_train_steps 4 {extra}", validate=True)
    for file in ("control.png", "source.png"):
        shutil.copy(data.with_name("paired") / "p0.png", file)
    code = re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    settings = "num_inference_steps=2, guidance_scale=5, generator=torch.Generator().manual_seed(0)"
    scope = {"torch": torch}
    for _ in range(2):  # It leaves nothing in its own way.
        exec(code.replace(").images[0]", f", {settings}).images[0]"), scope)
    before, after = (np.array(Image.open(out / "validation" / f"step-00000{s}-p0-0.png"), int) for s in (0, 4))
    assert np.abs(np.array(scope["image"]) - after).max() <= 1
    assert np.abs(before - after).max() > 1


def test_validation_does_not_change_what_is_trained(data):
    extra = "--lora_dropout 0.2 --use_ema --train_text_encoder --mixed_precision fp16 --max_train_steps 6"
    out = train("lora", data, "validated", f"{extra} --validation_epochs 1", validate=True)
    assert (out / "validation" / "step-000005-p0-0.png").exists()
    assert_same_bits(out, train("lora", data, "plain", extra))


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_flag_of_diffusers_is_listed_and_parses(name, capsys):
    with pytest.raises(SystemExit):
        parse_options(script(name).Options, ["--help"])
    listed = set(re.findall(r"^  (--\w+)", capsys.readouterr().out, re.MULTILINE))
    assert (rows := [row for row in diffusers_flags() if row["script"] == f"{SCRIPTS[name]}.py"])
    for row in rows:
        flag, kind, default = row["flag"], row["kind"], row["diffusers_default"]
        assert flag in listed
        if flag == "--enable_npu_flash_attention":
            continue
        example = {"--prediction_type": "epsilon"}.get(flag, "0.1" if kind == "float" else "1")
        values = (
            row["choices"].strip("[]").split(", ") if row["choices"] else [example if default == "None" else default]
        )
        for value in values:
            arguments = [] if kind == "switch" else [value, "2"] if kind == "str list" else [value]
            needs = ["--class_prompt", "a", "--class_data_dir", "b"] if flag == "--with_prior_preservation" else []
            parsed = getattr(parse_options(script(name).Options, [*needs, flag, *arguments]), flag[2:])
            if kind in ("int", "float"):
                assert parsed == float(value)
            else:
                assert parsed is True if kind in ("switch", "bool") else value.lower() in str(parsed).lower()


def test_options_come_from_default_then_file_then_flag(tmp_path):
    text = 'rank = 8\nlearning_rate = 1\nrandom_flip = true\ncenter_crop = true\nvalidation_prompt = "a"\n'
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    opts = parse_options(script("lora").Options, ["--rank", "2", "--config", "a.toml", "--center_crop", "false"])
    assert (opts.rank, opts.learning_rate, opts.random_flip, opts.center_crop, opts.seed) == (2, 1.0, True, False, 0)
    assert opts.validation_prompt == ("a",)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_saved_config_repeats_the_run_and_holds_no_token(name, data):
    out = train(name, data, "out", "--hub_token hf_secret --checkpointing_steps 3 --seed 4")
    assert not [path for path in out.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()]
    assert_same_bits(out, run_main(name, ["--config", "out/config.toml", "--output_dir", "again"]))


@pytest.mark.parametrize(
    ("name", "extra", "cause"),
    [
        ("lora", "--lerning_rate 1", "did you mean --learning_rate"),
        ("lora", "--rank four", "--rank takes a whole number"),
        ("lora", "--output_dir 'out\r'", "has a control character"),
        ("lora", "--rank 0", "--rank must be at least 1"),
        ("lora", "--learning_rate nan", "--learning_rate takes a number"),
        ("lora", "--mixed_precision fp8", "no, fp16, bf16"),
        ("lora", "--config missing.toml", "missing.toml"),
        ("lora", "--config misspelt.toml", "misspelt.toml: unknown option rnak"),
        ("lora", "--config mistyped.toml", "mistyped.toml: --rank takes a whole number"),
        ("lora", "--train_data_dir nowhere", "nowhere: no such folder"),
        ("lora", "--train_data_dir empty", "empty holds no images"),
        ("lora", "--train_data_dir table --caption_column words", "no column 'words'.*file_name, text"),
        ("lora", "--train_data_dir table --image_column photo", "no column 'photo"),
        ("lora", "--train_data_dir table --output_dir table/out", "inside the dataset"),
        ("lora", "--train_data_dir '' --dataset_name ./nowhere", "nowhere: no such folder"),
        ("lora", "--train_data_dir ''", "no training data"),
        ("lora", "--pretrained_model_name_or_path ./nowhere", "nowhere: no such file or folder"),
        ("lora", "--pretrained_model_name_or_path empty", "model_index.json is missing"),
        ("lora", "--pretrained_model_name_or_path nobody/nothing", "could not be downloaded"),
        ("lora", f"--pretrained_model_name_or_path '{POCKET_MODEL}' --variant fp16", "check --variant"),
        ("lora", "--resolution 60", "multiples of 8"),
        ("lora", "--resume_from_checkpoint checkpoint-9", "checkpoint-9: no such folder"),
        ("lora", "--enable_npu_flash_attention", "NPU"),
        ("lora", "--zero_terminal_snr", "needs --prediction_type v_prediction"),
        ("lora", "--min_timestep 600 --max_timestep 500", "--min_timestep < --max_timestep"),
        ("lora", "--max_memory lots", "such as 8GiB"),
        ("lora", "--max_memory 10MiB", "raise --max_memory"),
        ("lora", "--masked_loss", "no image has an alpha channel"),
        ("lora", "--init_lora nowhere.safetensors", "nowhere.safetensors"),
        ("lora", "--new_tokens '<x>'", "no caption uses it"),
        ("lora", "--compile --cuda_graphs", "needs an NVIDIA GPU"),
        ("lora", "--vae_precision fp16", "force_upcast"),
        ("dreambooth", "--with_prior_preservation", "--class_prompt and --class_data_dir"),
        ("dreambooth", "--do_edm_style_training --snr_gamma 5", "drop --snr_gamma"),
        ("controlnet", "--conditioning_data_dir ''", "--conditioning_data_dir"),
        ("controlnet", "--validation_prompt a", "has 1 values and --validation_image has 0"),
        ("instruct_pix2pix", "--validation_prompt a", "--val_image_url_or_path has 0"),
        ("lora", "--pretrained_model_name_or_path=", "is empty"),
        ("controlnet", "--validation_prompt a --validation_image gone.png", "gone.png"),
        ("controlnet", "--controlnet_model_name_or_path ./nowhere", "nowhere: no such file or folder"),
        ("fine_tune", "--fused_backward --max_grad_norm 1", "--max_grad_norm 0"),
        ("fine_tune", "--fused_backward --max_grad_norm 0 --gradient_accumulation_steps 2", "accumulate"),
        ("fine_tune", "--fused_backward --max_grad_norm 0 --mixed_precision fp16", "loss scaling"),
    ],
)
def test_a_mistake_gives_one_line_before_any_weights_load(name, extra, cause, data, tmp_path, monkeypatch, capsys):
    (tmp_path / "empty").mkdir()
    shutil.copytree(data, "table")
    Path("table/metadata.csv").write_text("file_name,text\np0.png,a toy\n")
    Path("misspelt.toml").write_text("rnak = 4")
    Path("mistyped.toml").write_text("rank = 4.5")
    monkeypatch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.setattr(
        sys, "argv", ["script.py", *flags_for(name, data, "out", f"--encoding_cache_dir cache {extra}")]
    )
    with pytest.raises(SystemExit) as stop:
        script(name).cli()
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning:")]
    assert stop.value.code in (1, 2)
    assert re.match(f"error: .*{cause}", line)
    assert not Path("out").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_absent_device_is_an_error(data):
    with pytest.raises(TrainingError, match="device cuda is not available"):
        train("lora", data, "out", "--device cuda")


@pytest.mark.parametrize(
    ("flag", "package"),
    [("--use_8bit_adam", "bitsandbytes"), ("--optimizer prodigy", "prodigyopt"), ("--report_to wandb", "wandb")],
)
def test_a_missing_package_is_named_with_its_install_command(flag, package, data, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(TrainingError, match=f"pip install {package}"):
        train("lora", data, "out", flag)


def test_obsolete_flags_get_a_notice_and_debug_loss_names_images(data, capsys):
    out = train("lora", data, "out", "--local_rank 0 --enable_xformers_memory_efficient_attention --debug_loss")
    assert len(re.findall("has no effect", capsys.readouterr().out)) == 2
    row = metrics(out)[0]
    assert [value for key, value in row.items() if re.fullmatch(r"loss_for_p\d.png", key)] == [row["loss"]]


def test_data_without_a_model_means_sdxl(data):
    opts = parse_options(script("lora").Options, ["--train_data_dir", str(data)], defaults=script("lora").demo("lora"))
    assert (opts.pretrained_model_name_or_path, opts.resolution) == ("stabilityai/stable-diffusion-xl-base-1.0", 1024)


@pytest.mark.quick
@pytest.mark.parametrize("name", METHODS)
def test_pocket_means_64_px_however_the_options_are_made(name):
    own = {"prompt": ("a",), "positive": ("b",), "negative": ("c",)} if name == "slider" else {}
    made = partial(script(name).Options, **own)
    flags = ["--pretrained_model_name_or_path=pocket", *(f"--{key}={values[0]}" for key, values in own.items())]
    assert made(pretrained_model_name_or_path="pocket").resolution == 64
    assert parse_options(script(name).Options, flags).resolution == 64
    assert made(pretrained_model_name_or_path="pocket", resolution=1024).resolution == made().resolution == 1024
    assert replace(made(pretrained_model_name_or_path="pocket", resolution=1024), seed=1).resolution == 1024


def test_a_model_is_found_by_hub_name_revision_and_variant(data, reference, tmp_path):
    repository = tmp_path / "hub" / "models--someone--tiny"
    snapshot = shutil.copytree(POCKET_MODEL, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text("a" * 40)
    for path in list(snapshot.rglob("*.safetensors")):
        path.rename(path.with_suffix(".fp16.safetensors"))
    out = train(
        "lora", data, "out", "--pretrained_model_name_or_path someone/tiny --revision v2 --variant fp16 --cache_dir hub"
    )
    assert_same_bits(out, reference())
    assert "base_model: someone/tiny" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "flag", "kind"), [("controlnet", "controlnet", ControlNetModel), ("t2i_adapter", "adapter", T2IAdapter)]
)
def test_a_side_model_can_be_continued(name, flag, kind, data, reference):
    first = reference(name)
    assert isinstance(kind.from_pretrained(first), kind)
    assert_same_bits(
        first, train(name, data, "second", f"--{flag}_model_name_or_path {first} --learning_rate 0 --seed 3")
    )


def test_an_editing_model_can_be_continued_and_gets_the_pipelines_source_latents(data, monkeypatch):
    updaters, first = spy_on_updater(monkeypatch, "instruct_pix2pix"), train("instruct_pix2pix", data, "first")
    assert_same_bits(
        first, train("instruct_pix2pix", data, "second", "--pretrained_model_name_or_path first --learning_rate 0")
    )
    for name in SCRIPTS.keys() - {"instruct_pix2pix"}:
        with pytest.raises(TrainingError, match="an editing model with 8 input channels"):
            train(name, data, "other", "--pretrained_model_name_or_path first")
    batch = next(b for step in range(1, 6) for b in updaters[0].data.batches(step) if b.names == ["p0.png"])
    pipe = pipeline("StableDiffusionXLInstructPix2PixPipeline", first)
    pixels = pipe.image_processor.preprocess(Image.open(data.with_name("paired") / "p0.png").convert("RGB"))
    torch.testing.assert_close(
        batch.vae_modes["source"], pipe.prepare_image_latents(pixels, 1, 1, torch.float32, "cpu", False)
    )


def test_dreambooth_trains_the_whole_unet_and_text_encoders_on_request(data):
    out = train("dreambooth", data, "out", "--train_full_unet --train_text_encoder --text_encoder_lr 1e-3")
    trained, base = pipeline(source=out), pipeline()
    changed = [
        n
        for n in ("unet", "text_encoder", "text_encoder_2", "vae")
        if not torch.equal(flat(getattr(trained, n).state_dict()), flat(getattr(base, n).state_dict()))
    ]
    assert changed == ["unet", "text_encoder", "text_encoder_2"]


def test_only_the_missing_class_images_are_drawn(data, tmp_path, capsys):
    folder = shutil.copytree(data.with_name("class"), tmp_path / "class")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    extra = f"{prior(data)} --class_data_dir class --num_class_images 8 --sample_batch_size 2"
    extra += " --validation_inference_steps 2"
    first = train("dreambooth", data, "first", f"{extra} --prior_generation_precision bf16")
    after = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert before.items() <= after.items() and len(set(after.values())) == 8
    assert "compute bf16" in capsys.readouterr().out
    assert_same_bits(first, train("dreambooth", data, "second", extra))
    assert "8 found, 0 to generate" in capsys.readouterr().out


def test_class_images_never_mix_with_the_subjects(data, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(data, tmp_path / "all" / "subject")
    before = sorted(folder.rglob("*"))
    with pytest.raises(TrainingError, match="is the subject's own folder"):
        train("dreambooth", folder, "out", f"{prior(data)} --class_data_dir all/subject")
    with pytest.raises(SystemExit):
        train("dreambooth", folder, "out", f"{prior(data)} --class_data_dir all/subject/class --dry_run")
    assert sorted(folder.rglob("*")) == before and "would train on the class images" in capsys.readouterr().err
    shutil.copytree(data.with_name("class"), folder / "class")
    updaters = spy_on_updater(monkeypatch, "dreambooth")
    train("dreambooth", folder, "out", f"{prior(data)} --class_data_dir all/subject/class")
    (folder / "class").rename("all/z")
    train("dreambooth", folder, "out", f"{prior(data)} --class_data_dir all")
    for updater in updaters:
        assert [example.stem for example in updater.data.all_examples] == [
            "p0",
            "p1",
            "p2",
            "p3",
            "p4",
            "c0",
            "c1",
            "c2",
        ]


def test_options_that_have_no_effect_are_named_and_not_advertised(data, capsys):
    extra = "--instance_prompt 'a sks dog' --tolerate unused_prompt --class_prompt dog --ema_decay 0.9"
    out = train("dreambooth", data, "out", extra)
    printed = capsys.readouterr()
    assert re.findall(r"--(\w+) has no effect without --(\w+)", printed.err) == [
        ("ema_decay", "use_ema"),
        ("class_prompt", "with_prior_preservation"),
    ]
    assert "--instance_prompt is unused" in printed.err and "sks" not in (out / "README.md").read_text()


@only_posix
def test_weights_are_as_readable_as_the_other_files(reference):
    out = reference()
    assert (out / LORA_FILE).stat().st_mode == (out / "README.md").stat().st_mode


def test_text_encoders_and_new_tokens_have_their_own_rates(data, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "dreambooth")
    train(
        "dreambooth", data, "out", "--train_text_encoder --text_encoder_lr 2e-5 --new_tokens '<x>' --trigger_word '<x>'"
    )
    groups = [(g["lr"], g["weight_decay"], len(g["params"])) for g in updaters[0].optimizer.param_groups]
    assert groups == [(1e-3, 1e-4, 7 * 16), (2e-5, 1e-3, 3 * 8), (5e-4, 0, 2)]


def test_wandb_gets_losses_and_images(data):
    result = python(
        script_path("lora"),
        *flags_for("lora", data, "out", "--report_to all", validate=True),
        *("--validation_prompt", prompt := "(a/b:1.2), " + "a very long prompt, " * 20),
        env={"WANDB_ERROR_REPORTING": "false"},
    )
    succeeded(result)
    (run,) = Path("out/wandb").glob("offline-run-*")
    assert len(list(run.rglob("*.png"))) == 4
    assert all(text.encode() in next(run.glob("*.wandb")).read_bytes() for text in ("grad_norm", prompt))
    assert list(Path("out/logs").rglob("events.*"))


@pytest.mark.parametrize("name", ["lora", "fine_tune"])
def test_push_to_hub_uploads_only_weights_and_card(name, data, monkeypatch):
    from huggingface_hub import HfApi, ModelInfo, RepoUrl
    from huggingface_hub.utils import filter_repo_objects

    uploaded = []

    def upload_folder(api, *, repo_id, folder_path, allow_patterns, commit_message):
        assert (api.token, repo_id) == ("hf_secret", "me/mine")
        names = [path.relative_to(folder_path).as_posix() for path in folder_path.rglob("*") if path.is_file()]
        uploaded.extend(filter_repo_objects(names, allow_patterns=allow_patterns))

    monkeypatch.setattr(HfApi, "create_repo", lambda _api, name, **_: RepoUrl(name))
    monkeypatch.setattr(HfApi, "model_info", lambda *_: ModelInfo(id="me/mine", private=True))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    train(
        name,
        data,
        "out",
        "--push_to_hub --hub_model_id me/mine --hub_token hf_secret --checkpointing_steps 1",
        validate=True,
    )
    parts = {"model_index.json", *json.loads((POCKET_MODEL / "model_index.json").read_text())} & {
        p.name for p in POCKET_MODEL.iterdir()
    }
    assert {path.split("/")[0] for path in uploaded} == {"README.md", "validation"} | (
        {LORA_FILE, LORA_FILE.replace(".", "_kohya.")} if name == "lora" else parts
    )
    assert [path for path in uploaded if path.startswith("validation")] == ["validation/before_after.png"]


def test_tokenizers_stored_as_sdxl_stores_them_give_the_pipelines_embeddings(data, tmp_path):
    model = shutil.copytree(POCKET_MODEL, tmp_path / "model")
    for name, pad in (("tokenizer", "<|endoftext|>"), ("tokenizer_2", "!")):
        pipeline().tokenizer.backend_tokenizer.model.save(str(model / name))
        (model / name / "tokenizer.json").unlink()
        config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, "pad_token": pad}
        (model / name / "tokenizer_config.json").write_text(json.dumps(config))
    base = load_data(data, f"--pretrained_model_name_or_path {model} --tokenize_like_comfyui false").base
    prompt = "A red toy, wow!"
    states, _, pooled, _ = pipeline(source=model).encode_prompt(prompt)
    tokens = base.tokenizers(prompt, 1)
    assert tokens[0, 0, -1] != tokens[1, 0, -1]
    torch.testing.assert_close(tuple(base.load_text_encoders()(tokens[None])), (states, pooled))


def test_the_pocket_model_is_small():
    assert sum(path.stat().st_size for path in POCKET_MODEL.rglob("*") if path.is_file()) <= 8_000_000


@pytest.mark.parametrize("name", ["dreambooth", "controlnet", "instruct_pix2pix"])
@only_posix
def test_a_tilde_in_a_config_file_means_the_home_folder(name, tmp_path, monkeypatch):
    home = make_dataset(tmp_path / "home" / "set").parent
    monkeypatch.setenv("HOME", str(home))
    (home / "model").symlink_to(POCKET_MODEL)
    paths = {"pretrained_model_name_or_path": "model", "train_data_dir": "set", "mask_data_dir": "paired"}
    paths |= {"output_dir": "out", "logging_dir": "logs", "encoding_cache_dir": "cache"}
    paths |= {
        "dreambooth": {"class_data_dir": "class"},
        "controlnet": {"conditioning_data_dir": "paired", "validation_image": "paired/p0.png"},
        "instruct_pix2pix": {"original_image_data_dir": "paired", "val_image_url_or_path": "paired/p0.png"},
    }[name]
    (home / "run.toml").write_text("".join(f'{key} = "~/{value}"\n' for key, value in paths.items()))
    flags = "--config=~/run.toml --resolution 64 --max_train_steps 1 --device cpu --validation_prompt toy"
    flags += " --num_validation_images 1 --validation_inference_steps 1"
    flags += " --with_prior_preservation --class_prompt toy --num_class_images 3" * (name == "dreambooth")
    run_main(name, flags.split())
    assert metrics(home / "out", "step") == [1] and any((home / "logs").iterdir()) and any((home / "cache").iterdir())
    assert not list(tmp_path.rglob("~"))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_fine_tune_with_its_text_encoders_trains_in_mixed_precision(precision, data, reference):
    """The first encoder's unused last layer is frozen in half precision, behind layers that are trained in fp32."""
    flags = "--train_full_unet --train_text_encoder --max_train_steps 1"
    out = train("dreambooth", data, "out", f"{flags} --mixed_precision {precision}")
    assert metrics(out, "loss") == pytest.approx(metrics(reference("dreambooth", flags), "loss"), rel=0.02)
