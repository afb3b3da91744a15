"""With libraries that have changed, a run takes the stock path and warns once. And what the start-up check lets by."""

import copy
import importlib
import re
import sys
from functools import wraps

import pytest
import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from peft.tuners import lora
from transformers.models.clip import modeling_clip

from train_utils import AutocastManager
from train_utils.options import TrainOptions
from train_utils.pocket.architecture import POCKET
from train_utils.speed import fused_unet, projection, quantization
from train_utils.speed.speedups import Speedups

from .support import command, flags_for, metrics, script_path, succeeded, train
from .test_fast_paths import lora_unet

FUSED_MODULES = ("fused_unet", "fused_text", "fusion", "stacks", "stock_layers")
FLAGS = "--train_text_encoder --gradient_checkpointing --max_train_steps 2"


def rewrite(patch, kind, name, change):
    """Give a class another method, which looks as if its library had written it. `change` also takes the old one."""
    old = getattr(kind, name)

    @wraps(old)
    def method(*args, **kwargs):
        return change(old, *args, **kwargs)

    place = {"co_filename": sys.modules[kind.__module__].__file__, "co_qualname": f"{kind.__name__}.{name}"}
    method.__code__ = method.__code__.replace(**place)
    patch.setattr(kind, name, method)


def after_init(patch, kind, change):
    rewrite(patch, kind, "__init__", lambda old, self, *args, **kwargs: old(self, *args, **kwargs) or change(self))


def moved(path):
    def alter(patch):
        modules = [importlib.import_module(f"train_utils.speed.{name}") for name in FUSED_MODULES]
        for module in modules:  # So that they are imported anew, and the present ones come back after the test.
            patch.delattr(module.__name__)
            patch.delitem(sys.modules, module.__name__)
        patch.delattr(path)

    return alter


def keyword_calls(patch):
    call = BasicTransformerBlock.__call__
    patch.setattr(BasicTransformerBlock, "__call__", lambda self, x, **kw: call(self, hidden_states=x, **kw))


def scaled_text(old, self, hidden, encoder_hidden_states, **kwargs):
    return old(self, hidden, encoder_hidden_states=2 * encoder_hidden_states, **kwargs)


def needs_timestep(old, self, hidden, *, timestep, **kwargs):
    return old(self, hidden, timestep=timestep, **kwargs)


def scaled_result(old, *args, **kwargs):
    return 1.2 * old(*args, **kwargs)


def renamed_text_input(patch):
    """The UNet's callers pass the text under a new name."""
    call = UNet2DConditionModel.__call__
    patch.setattr(UNet2DConditionModel, "__call__", lambda self, x, t, text, **kw: call(self, x, t, text=text, **kw))
    rewrite(patch, UNet2DConditionModel, "forward", lambda old, self, x, t, text, **kw: old(self, x, t, text, **kw))


class NewProcessor(AttnProcessor2_0):
    pass


ALTERATIONS = {
    "a class of diffusers has moved": moved("diffusers.models.activations.GEGLU"),
    "a class of transformers has moved": moved("transformers.activations.QuickGELUActivation"),
    "a class of peft has moved": moved("peft.tuners.lora.dora.DoraLinearLayer"),
    "a block lacks an attribute": lambda patch: after_init(patch, modeling_clip.CLIPEncoderLayer, drop_width),
    "an adapter lacks an attribute": lambda patch: patch.setattr(lora.Linear, "lora_bias", WriteOnly(), raising=False),
    "an operator of torch is gone": lambda patch: patch.setattr(projection, "aten", object()),
    "torch's table of hooks is gone": lambda patch: patch.delattr("train_utils.private.torch_private.children_of"),
    "another default processor": lambda patch: after_init(patch, Attention, lambda a: a.set_processor(NewProcessor())),
    "a method has a decorator": lambda patch: patch.setattr(Attention, "forward", decorated(Attention.forward)),
    "a block needs another input": lambda patch: rewrite(patch, BasicTransformerBlock, "forward", needs_timestep),
    "blocks are called by keyword": keyword_calls,
    "the UNet's input is renamed": renamed_text_input,
    "attention gives another result": lambda patch: rewrite(patch, AttnProcessor2_0, "__call__", scaled_result),
    "CLIP gives another result": lambda patch: rewrite(patch, modeling_clip.CLIPMLP, "forward", scaled_result),
    "the text changes on its way": lambda patch: rewrite(patch, Transformer2DModel, "forward", scaled_text),
}


def drop_width(layer):
    del layer.embed_dim


def decorated(method):
    return wraps(method)(lambda *args, **kwargs: method(*args, **kwargs))


class WriteOnly:
    """An attribute that peft sets as before, and that only peft can read."""

    def __set__(self, layer, value):
        vars(layer)["_lora_bias"] = value

    def __get__(self, layer, _kind):
        if layer is None or not sys._getframe(1).f_globals["__name__"].startswith("peft."):
            raise AttributeError("lora_bias")
        return vars(layer)["_lora_bias"]


def warnings_in(text):
    return re.findall(r"warning: (.*)", text)


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_a_run_warns_once_and_trains_as_the_stock_path_does(alteration, data, monkeypatch, capsys):
    ALTERATIONS[alteration](monkeypatch)
    out = train("lora", data, "out", FLAGS)
    (warning,) = warnings_in(capsys.readouterr().err)
    assert "fused" in warning
    stock = train("lora", data, "stock", f"{FLAGS} --no_fusion")
    assert warnings_in(capsys.readouterr().err) == []
    for key in ("loss", "grad_norm"):
        assert metrics(out, key) == pytest.approx(metrics(stock, key), rel=1e-4)


@pytest.mark.parametrize("flags", ["", "--adapter_type loha", "--use_dora --lora_dropout 0.1"])
def test_the_present_libraries_give_no_warning_whether_or_not_blocks_are_fused(flags, data, capsys):
    train("lora", data, "out", f"{FLAGS} {flags}")
    assert warnings_in(capsys.readouterr().err) == []


def test_the_scripts_import_and_train_without_the_classes_that_fusion_mirrors(data, reference):
    code = f"""
import runpy, sys
import diffusers.models.attention, peft.tuners.lora.dora, peft.tuners.lora.variants, transformers.activations
from diffusers.models.transformers import transformer_2d
from diffusers import AutoencoderKL, ControlNetModel, T2IAdapter, UNet2DConditionModel
del diffusers.models.attention.BasicTransformerBlock, peft.tuners.lora.dora.DoraLinearLayer
del transformers.activations.QuickGELUActivation
import train_utils.doctor, train_utils.sample, train_utils.lora_tool
sys.argv = {["script", *flags_for("lora", data, "out")]}
runpy.run_path({str(script_path("lora"))!r}, run_name="__main__")
"""
    result = succeeded(command(sys.executable, "-c", code))
    (warning,) = warnings_in(result.stderr)
    assert "cannot import name" in warning and " 0 of 7 transformer blocks fused" in result.stdout
    assert metrics("out", "grad_norm") == pytest.approx(
        metrics(reference("lora", "--no_fusion"), "grad_norm"), rel=1e-4
    )


def fused_count(precision_name, sharpness, frozen_dtype=None):
    """How many blocks pass the start-up check, with query and key weights this many times the initial ones."""
    unet = lora_unet(size=POCKET)
    for name, parameter in unet.named_parameters():
        if re.search(r"to_[qk]\.base_layer\.weight", name):
            parameter.data *= sharpness
    precision = AutocastManager(precision_name, "cpu")
    precision.prepare(unet)
    for name, module in unet.named_modules():
        if frozen_dtype and quantization.can_quantize(name, module) and "lora_" not in name:
            quantization.quantize(module, module.weight.data, frozen_dtype, precision.weight_dtype, precision.device)
    before = copy.deepcopy(unet.state_dict())
    speedups = Speedups(unet, TrainOptions(), precision.autocast)
    torch.testing.assert_close(unet.state_dict(), before, rtol=0, atol=0)  # In their dtypes too.
    return len(speedups.fused_blocks)


@pytest.mark.parametrize("sharpness", [6, 9])
@pytest.mark.parametrize(("precision", "frozen_dtype"), [("fp16", None), ("bf16", None), ("fp16", quantization.FP8)])
def test_sharp_attention_passes_the_check(precision, frozen_dtype, sharpness):
    assert fused_count(precision, sharpness, frozen_dtype) == 7


WRONG_ATTENTIONS = {
    "scale": lambda q, k, v: F.scaled_dot_product_attention(0.7 * q, k, v),
    "lost keys": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :, 8:], v[:, :, 8:]),
    "no gradient for the key": lambda q, k, v: F.scaled_dot_product_attention(q, k.detach(), v),
}


@pytest.mark.parametrize("sharpness", [1, 6])
@pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])
@pytest.mark.parametrize("fault", WRONG_ATTENTIONS)
def test_a_wrong_fused_block_fails_the_check_however_sharp_attention_is(fault, precision, sharpness, monkeypatch):
    monkeypatch.setattr(fused_unet, "attend", WRONG_ATTENTIONS[fault])
    assert fused_count(precision, sharpness) == 0
