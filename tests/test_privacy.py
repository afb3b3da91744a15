"""What is made to be shared holds no caption, photo, file name or local path."""

import base64
import hashlib
import io
import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import HfApi, ModelCard
from PIL import Image
from safetensors import safe_open

from train_utils import TrainingError, lora_tool
from train_utils.commands.sample.main import main as sample
from train_utils.models.locate import POCKET_MODEL

from .support import METHODS, from_kohya, make_dataset, pixels, prior, run_copy, train, validation_image

MARK = "zqsecret"
KOHYA = "pytorch_lora_weights_kohya.safetensors"
NOT_FOR_SHARING = ("config.toml", "metrics.jsonl", "run_files.jsonl", "private/*", "checkpoint-*/state*", ".*")
GREEN = (3, 250, 7)  # The photos' colour, which the pocket model does not make.


@pytest.fixture
def marked(tmp_path):
    """A home folder, with the mark in every path, file name, caption and column."""
    home = tmp_path / f"{MARK}-home"
    data = make_dataset(home / f"{MARK}-set" / "images")
    for folder in (data, data.with_name("paired")):
        for path in folder.glob("*.png"):
            with Image.open(path) as image:
                photo = Image.new("RGB", image.size, GREEN)
            photo.putpixel((0, 0), (*GREEN[:2], GREEN[2] + (folder == data)))  # A pair must differ.
            photo.save(folder / f"{MARK}{path.name}")
            path.unlink()
        shutil.copy(folder / f"{MARK}p0.png", folder / "p0.png")  # For validation.
    for path in data.glob("*.txt"):
        path.unlink()
    rows = [f"{path.name},a toy {MARK} {index},{MARK} it\n" for index, path in enumerate(sorted(data.glob("*.png")))]
    (data / "metadata.csv").write_text("file_name,text,edit_prompt\n" + "".join(rows))
    model = shutil.copytree(POCKET_MODEL, home / "base")
    for config in (*model.glob("*/*config.json"), model / "model_index.json"):  # As converters leave them.
        config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": str(model)}))
    return SimpleNamespace(home=home, data=data, model=model, flags=f"--pretrained_model_name_or_path {model}")


def shared_files(folder):
    names = (path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())
    return [name for name in names if not any(fnmatch(name, pattern) for pattern in NOT_FOR_SHARING)]


def images_in(path):
    if path.suffix == ".png":
        return [pixels(path)]
    embedded = re.findall(rb"data:image/\w+;base64,([\w+/=]+)", path.read_bytes()) if path.suffix == ".html" else []
    return [pixels(io.BytesIO(base64.b64decode(each))) for each in embedded]


def leaks(folder, names):
    def shows_a_photo(image):
        return (abs(image[..., :3] - GREEN).max(axis=-1) < 6).mean() > 0.1

    paths = {name: Path(folder, name) for name in names}
    return sorted(
        name
        for name, path in paths.items()
        if MARK in name or MARK.encode() in path.read_bytes() or any(map(shows_a_photo, images_in(path)))
    )


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        (
            "lora",
            "--train_text_encoder --new_tokens <x> --trigger_word <x> --pretrained_vae_model_name_or_path VAE",
        ),
        ("lora", "--adapter_type loha --validation_split 0.2 --debug_loss"),
        ("dreambooth", "--use_dora PRIOR"),
        ("fine_tune", "--output_single_file"),
        ("controlnet", "--control_from gray"),
        ("slider", f"--prompt 'a {MARK}' --positive 'a red {MARK}' --negative 'a blue {MARK}'"),
        *((name, "") for name in METHODS if name not in ("lora", "dreambooth", "fine_tune", "slider")),
    ],
)
def test_no_byte_of_a_shared_file_is_private(name, extra, marked):
    extra = extra.replace("PRIOR", prior(marked.data)).replace("VAE", str(marked.model / "vae"))
    flags = f"{marked.flags} {extra} --max_train_steps 1 --snapshot_steps 1"
    flags += " --checkpointing_steps 1" * (name in ("lora", "dreambooth"))
    out = train(name, marked.data, marked.home / "out", flags, validate=True)
    shared = shared_files(out)
    assert {"README.md", "report.html", "validation/before_after.png"} < set(shared)
    assert any(name.startswith("snapshots/") for name in shared)
    assert leaks(out, shared) == []
    assert leaks(out, ["config.toml", "private/dataset.html"]) == ["config.toml", "private/dataset.html"]


def test_the_search_finds_a_photo_and_the_report_links_to_it(marked):
    out = train("instruct_pix2pix", marked.data, "out", "--max_train_steps 1", validate=True)
    private = ["private/given_before_after.png"]
    assert leaks(out, private) == private
    (link,) = re.findall(r'<img src="(private/[^"]*)"', (out / "report.html").read_text())
    assert abs(pixels(out / link) - GREEN).max() < 6
    sheet = pixels(out / "validation" / "before_after.png")
    after = Image.fromarray(validation_image(out, 1).astype(np.uint8)).resize((128, 128))
    assert sheet.shape == (268, 136, 3) and np.array_equal(sheet[136:264, 4:132], np.array(after))


def test_other_adapters_and_the_commands_files_are_as_clean(marked):
    edit = [("    return LoraConfig(\n", "    return LoraConfig(\n        modules_to_save=['conv_out'],\n")]
    out = run_copy("lora", edit, marked.data, marked.home / "other", f"{marked.flags} --max_train_steps 1")
    assert "peft/unet/adapter_config.json" in shared_files(out) and leaks(out, shared_files(out)) == []

    run = train("lora", marked.data, marked.home / "out", f"{marked.flags} --snapshot_steps 2", validate=True)
    sample([str(run), "--snapshots", "all", "--output_dir", "made"])
    lora_tool.main(["merge", str(run), "made/merged"])
    lora_tool.main(["merge", str(run), "made/merged.safetensors"])
    assert {"report.html", "grid.png"} < set(shared_files("made")) and leaks("made", shared_files("made")) == []


def header_of(path):
    return safe_open(path, "pt").metadata()


def test_the_file_the_card_and_the_report_record_the_settings(data):
    lora_tool.main(["merge", str(train("lora", data, "first", "--max_train_steps 1")), "models/base.safetensors"])
    flags = "--pretrained_model_name_or_path models/base.safetensors --model_config pocket --rank 2 --lora_alpha 1"
    flags += " --train_text_encoder --text_encoder_lr 2e-5 --optimizer Lion --lr_scheduler cosine --lr_warmup_steps 2"
    out = train("lora", data, "out", f"{flags} --trigger_word sks --output_name toy[2]")
    digest = hashlib.sha256(Path("models/base.safetensors").read_bytes()).hexdigest()
    expected = {
        ("ss_network_dim", "Rank"): "2",
        ("ss_network_alpha", "Alpha"): "1.0",
        ("ss_learning_rate", "Learning rate"): "0.001",
        ("ss_text_encoder_lr", "Text encoders' rate"): "2e-05",
        ("ss_optimizer", "Optimizer"): "Lion",
        ("ss_steps", "Steps"): "3",
        ("ss_sd_model_name", "Base model"): "base.safetensors",
        ("ss_new_sd_model_hash", "Its SHA-256"): digest,
        ("modelspec.trigger_phrase", "Trigger"): "sks",
    }
    header, card = header_of(out / "toy[2].safetensors"), ModelCard.load(out / "README.md").text
    report = (out / "report.html").read_text().replace("&#39;", "'")
    for (key, title), value in expected.items():
        assert header[key] == value
        assert f"- {title}: `{value}`\n" in card
        assert f"{title}</th><td>{value}<" in report
    assert json.loads(header["ss_tag_frequency"]) == {"dataset": {"sks": 5}}
    assert "`toy[2].safetensors`" in card and not (out / KOHYA).exists()
    with pytest.raises(TrainingError, match="trained with these scripts, not kohya's"):
        from_kohya(["mine.toml", str(out / "toy[2].safetensors")])


@pytest.mark.parametrize(("name", "extra"), [("controlnet", ""), ("fine_tune", "--output_single_file")])
def test_output_name_names_any_file_for_comfyui(name, extra, data, capsys):
    out = train(name, data, "out", f"{extra} --output_name mine.safetensors --max_train_steps 1", validate=True)
    assert "`mine.safetensors`" in capsys.readouterr().out and header_of(out / "mine.safetensors")["ss_steps"] == "1"
    sample([str(out / "mine.safetensors")])
    (made,) = Path("samples").glob("*.png")
    assert abs(pixels(made) - validation_image(out, 1)).max() <= 2


def test_the_tags_are_published_on_request_and_no_metadata_leaves_only_what_loads(data):
    tags = header_of(train("lora", data, "tags", "--publish_tags --max_train_steps 1") / KOHYA)["ss_tag_frequency"]
    assert json.loads(tags)["dataset"]["photo"] == 5
    bare = header_of(train("lora", data, "bare", "--no_metadata --trigger_word sks --max_train_steps 1") / KOHYA)
    assert not {"ss_steps", "ss_sd_model_name", "ss_tag_frequency", "modelspec.trigger_phrase"} & bare.keys()
    assert (bare["ss_network_dim"], bare["modelspec.prediction_type"]) == ("4", "epsilon")


@pytest.fixture
def hub(monkeypatch):
    """The Hub's rules: creating a repository that exists changes nothing, and an upload is a commit."""
    repositories = {}

    def create_repo(_, name, *, private, exist_ok):
        repositories.setdefault(name, SimpleNamespace(private=private, files={".gitattributes"}, titles=["initial"]))
        return SimpleNamespace(repo_id=name)

    def model_info(_, name):
        siblings = [SimpleNamespace(rfilename=file) for file in sorted(repositories[name].files)]
        return SimpleNamespace(private=repositories[name].private, siblings=siblings)

    def create_commit(_, repo_id, operations, *, commit_message, **__):
        repositories[repo_id].files |= {operation.path_in_repo for operation in operations}
        repositories[repo_id].titles.insert(0, commit_message)

    def upload_folder(api, *, repo_id, folder_path, allow_patterns, commit_message):
        operations = api._prepare_upload_folder_additions(folder_path, "", allow_patterns=allow_patterns)
        create_commit(api, repo_id, operations, commit_message=commit_message)

    def list_repo_commits(_, name):
        return [SimpleNamespace(title=title) for title in repositories[name].titles]

    for method in (create_repo, model_info, upload_folder, list_repo_commits):
        monkeypatch.setattr(HfApi, method.__name__, method)
    monkeypatch.setattr(HfApi, "_validate_yaml", lambda *_, **__: None)
    return repositories


PUSH = "--push_to_hub --hub_model_id me/mine --max_train_steps 1"


def test_an_upload_is_private_and_holds_only_what_the_run_made_for_it(hub, marked):
    (marked.home / "out" / "embeddings").mkdir(parents=True)
    (marked.home / "out" / "embeddings" / "mine.safetensors").write_text(MARK)
    flags = f"{marked.flags} {PUSH} --output_name toy[2] --new_tokens '<x>' --trigger_word '<x>'"
    out = train("lora", marked.data, marked.home / "out", f"{flags} --checkpointing_steps 1", validate=True)
    uploaded = hub["me/mine"].files - {".gitattributes"}
    weights = {"pytorch_lora_weights.safetensors", "toy[2].safetensors", "embeddings/x.safetensors"}
    assert uploaded == {"README.md", "validation/before_after.png", *weights}
    assert hub["me/mine"].private and leaks(out, uploaded) == []


def test_a_users_file_in_an_exported_folder_is_not_uploaded(hub, data):
    Path("out/unet").mkdir(parents=True)
    Path("out/unet/notes.txt").write_text("mine")
    train("fine_tune", data, "out", PUSH)
    assert {name for name in hub["me/mine"].files if name.startswith("unet/")} == {
        "unet/config.json",
        "unet/diffusion_pytorch_model.safetensors",
    }
    assert Path("out/unet/notes.txt").read_text() == "mine"


def test_a_public_or_filled_repository_stops_the_run_before_its_first_step(hub, data):
    train("lora", data, "first", f"{PUSH} --hub_public_repo --checkpointing_steps 1")
    assert hub["me/mine"].private is False
    for flags, message in (
        ("--overwrite_hub_repo", "exists and is public"),
        ("--hub_private_repo", "exists and is public"),
        ("--hub_public_repo", "already holds README.md.*--overwrite_hub_repo"),
    ):
        with pytest.raises(TrainingError, match=message):
            train("lora", data, "second", f"{PUSH} {flags}")
    assert not Path("second").exists() and len(hub["me/mine"].titles) == 2

    train("lora", data, "first", "--resume_from_checkpoint latest --max_train_steps 2")  # It may replace its own.
    train("lora", data, "second", f"{PUSH} --hub_public_repo --overwrite_hub_repo")
    assert len(hub["me/mine"].titles) == 4


def test_a_repository_that_turns_public_during_the_run_gets_nothing(hub, data):
    edit = [("result)\n", "result)\n        hub['me/mine'].private = False\n")]
    with pytest.raises(TrainingError, match="the weights are safe.*is public"):
        run_copy("lora", edit, data, "out", PUSH, hub=hub)
    assert hub["me/mine"].files == {".gitattributes"}
