"""What a run asks of the Hub, against a small one on this machine."""

import hashlib
import json
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from train_utils import TrainingError
from train_utils.models.locate import POCKET_MODEL

from .support import assert_same_bits, spy_on_updater, succeed, train

COMMIT = "a" * 40
FROM_HUB = "--pretrained_model_name_or_path someone/tiny --cache_dir hub"
HALF = "--mixed_precision fp16"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """As SDXL 1.0 is: each part in fp32 and rounded to fp16, and configs for other runtimes."""
    folder = shutil.copytree(POCKET_MODEL, tmp_path_factory.mktemp("published") / "model")
    for path in list(folder.rglob("*.safetensors")):
        exact = {name: tensor.float() * 1.0001 for name, tensor in load_file(path).items()}
        save_file(exact, path, {"format": "pt"})
        save_file(
            {name: t.half() for name, t in exact.items()}, path.with_suffix(".fp16.safetensors"), {"format": "pt"}
        )
    (folder / "vae_decoder").mkdir()
    (folder / "vae_decoder" / "config.json").write_text("{}")
    return folder


@pytest.fixture
def hub(published, monkeypatch):
    files = {path.relative_to(published).as_posix(): path.read_bytes() for path in published.rglob("*.*")}
    state = SimpleNamespace(requests=[], downloads=[])

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_GET(self):
            state.requests.append(path := unquote(urlsplit(self.path).path))
            name = path.partition("/resolve/")[2].partition("/")[2]
            if "someone/" not in path:
                self.reply(404, **{"X-Error-Code": "RepoNotFound"})
            elif "/tree/" in path:
                tree = [{"type": "file", "path": n, "size": len(body), "oid": "b" * 40} for n, body in files.items()]
                self.reply(200, json.dumps(tree).encode())
            elif path.startswith("/api/"):
                info = {"id": "someone/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                self.reply(200, json.dumps(info).encode())
            elif "gated" in path:
                self.reply(403, **{"X-Error-Code": "GatedRepo"})
            elif name in files:
                state.downloads += [name] * (self.command == "GET" and name.endswith(".safetensors"))
                self.reply(200, files[name], ETag=hashlib.sha1(files[name]).hexdigest())
            else:
                self.reply(404, **{"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", state.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", state.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "flags", "in_fp16"),
    [
        ("lora", HALF, {"unet", "text_encoder", "text_encoder_2"}),
        ("lora", f"{HALF} --random_crop --shuffle_caption", {"unet", "text_encoder", "text_encoder_2"}),
        ("lora", "--mixed_precision bf16", set()),
        ("controlnet", HALF, {"text_encoder", "text_encoder_2"}),
        ("fine_tune", HALF, {"text_encoder", "text_encoder_2"}),
    ],
)
def test_fp16_files_are_taken_where_they_give_the_same_weights_and_only_at_the_start(
    name, flags, in_fp16, hub, published, data, monkeypatch
):
    spy_on_updater(monkeypatch, name, lambda _: hub.requests.clear())
    out = train(name, data, "out", f"{FROM_HUB} {flags} --validation_steps 2", validate=True)
    assert hub.requests == [] and len(hub.downloads) == 4
    assert {file.split("/")[0] for file in hub.downloads if ".fp16." in file} == in_fp16
    assert_same_bits(out, train(name, data, "local", f"--pretrained_model_name_or_path {published} {flags}"))


@pytest.mark.parametrize(
    ("flags", "is_told"),
    [("--mixed_precision bf16", True), ("--mixed_precision bf16 --variant fp16", False), (HALF, False)],
)
def test_the_larger_download_is_announced_once(flags, is_told, hub, data, capsys):
    for out in ("first", "second"):
        train("lora", data, out, f"{FROM_HUB} {flags} --max_train_steps 1")
    assert capsys.readouterr().out.count("twice the size of its fp16 one") == is_told
    assert ("unet/diffusion_pytorch_model.safetensors" in hub.downloads) == is_told


def test_fp32_files_that_are_there_already_are_used(hub, data):
    train("lora", data, "first", FROM_HUB)
    train("lora", data, "second", f"{FROM_HUB} {HALF}")
    assert len(hub.downloads) == 4 and "variant" not in Path("second/README.md").read_text()


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.slow
def test_offline_a_cache_that_diffusers_filled_will_do(variant, hub, published, data, monkeypatch):
    fill = (
        f"import diffusers; diffusers.DiffusionPipeline.download('someone/tiny', cache_dir='hub', variant={variant!r})"
    )
    succeed(sys.executable, "-c", fill, env={"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "DISABLE_TELEMETRY": "1"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    out = train("lora", data, "out", f"{FROM_HUB} {HALF}", validate=True)
    local = f"--pretrained_model_name_or_path {published} {HALF}" + f" --variant {variant}" * bool(variant)
    assert_same_bits(out, train("lora", data, "local", local))
    assert ("variant='fp16'" in (out / "README.md").read_text()) == bool(variant)


@pytest.mark.parametrize("flag", ["", "--variant fp16"])
def test_a_folder_where_only_some_parts_have_fp16_files(flag, data, reference):
    model = shutil.copytree(POCKET_MODEL, Path("model"))
    (path := model / "unet" / "diffusion_pytorch_model.safetensors").rename(path.with_suffix(".fp16.safetensors"))
    out = train("lora", data, "out", f"--pretrained_model_name_or_path model {flag}")
    assert_same_bits(out, reference())
    assert "variant='fp16'" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("someone/gated", "is gated: accept its terms at https://huggingface.co/someone/gated"),
        ("no/one", "check the name"),
    ],
)
def test_the_hubs_reason_is_given(name, reason, hub, data):
    with pytest.raises(TrainingError, match=f"{re.escape(reason)}.*hf auth login"):
        train("lora", data, "out", f"{FROM_HUB} --pretrained_model_name_or_path {name}")
