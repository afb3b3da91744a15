"""Fusion, gradient checkpointing, compilation and the memory measures, each against stock diffusers and peft."""

import copy
import re
import shutil
from dataclasses import replace
from functools import partial, wraps

import pytest
import torch
import torch._dynamo.config
import torch._inductor.config
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention, AttnProcessor
from diffusers.models.autoencoders.vae import Encoder
from diffusers.models.resnet import ResnetBlock2D
from peft import LoraConfig

from benchmarks.probe import OperatorCount
from train_utils import unify_attention_dtypes
from train_utils.models.kohya_adapters import add_dropouts
from train_utils.models.locate import POCKET_MODEL
from train_utils.models.peft_adapters import TEXT_TARGETS, UNET_TARGETS, add_text_adapters
from train_utils.optimization.per_parameter import round_stochastically
from train_utils.options import TrainOptions
from train_utils.options.adapter import LayerOptions
from train_utils.pocket.architecture import POCKET, build_unet
from train_utils.speed import quantization
from train_utils.speed.fused_unet import UNetFusion
from train_utils.speed.quantization import QuantizedLinear
from train_utils.speed.speedups import Speedups
from train_utils.speed.stacks import AdapterStack, join
from train_utils.speed.stock_layers import adapter_kind

from .support import (
    SCRIPTS,
    assert_same_bits,
    base_model,
    both_passes,
    encoded,
    flat,
    joined,
    metrics,
    relative,
    train,
    with_third_step_inside,
)

DEEP = replace(POCKET, transformer_depths=(1, 2, 3))


def lora_unet(targets=UNET_TARGETS["attention"], size=DEEP, **config):
    torch.manual_seed(0)
    unet = build_unet(size).requires_grad_(False)
    if targets:
        unet.add_adapter(LoraConfig(r=4, lora_alpha=6, target_modules=list(targets), init_lora_weights=False, **config))
    return unet


def assert_close(actual, expected):
    assert max(relative(a, b) for a, b in zip(actual, expected, strict=True)) < 1e-5


def block_names(unet):
    return [
        name
        for name, module in unet.named_modules()
        if type(module).__name__ in ("BasicTransformerBlock", "ResnetBlock2D")
    ]


def sped_up(stock, checkpointed=False, **options):
    unet = copy.deepcopy(stock)
    speedups = Speedups(unet, TrainOptions(**options))
    speedups.checkpointing.choose(block_names(unet) if checkpointed else [])
    report = str(speedups)
    return unet, report


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("targets", [*UNET_TARGETS.values(), ()])
def test_fused_blocks_equal_stock_ones(targets, checkpointed, capsys):
    stock = lora_unet(targets, rank_pattern={"mid_block.attentions.0.transformer_blocks.1.attn2.to_q": 2})
    fused, report = sped_up(stock, checkpointed)
    assert report.startswith("18 of 18")
    assert_close(both_passes(fused), both_passes(stock))
    assert torch.equal(flat(fused.state_dict()), flat(stock.state_dict()))
    assert "unfused" not in capsys.readouterr().out


def test_a_fused_dora_equals_pefts():
    stock = lora_unet(UNET_TARGETS["feedforward"], use_dora=True)
    for name, parameter in stock.named_parameters():
        if "magnitude" in name:
            parameter.data *= 1 + 0.2 * torch.randn(parameter.shape)
    fused, report = sped_up(stock, checkpointed=True)
    assert report.startswith("18 of 18")
    assert_close(both_passes(fused), both_passes(stock))


def same_masks(monkeypatch):
    """Every path then drops the same numbers: those whose place in their last axis is a multiple of four."""

    def pattern(like):
        return (torch.arange(like.shape[-1]) % 4 > 0).expand(like.shape)

    monkeypatch.setattr(F, "dropout", lambda x, p, training=True, *_: x * pattern(x) / (1 - p) if training and p else x)
    monkeypatch.setattr(torch, "native_dropout", lambda x, p, _: (x * pattern(x) / (1 - p), pattern(x)))


@pytest.mark.parametrize(("of_input", "inner"), [(0.25, 0), (0, 0.25), (0.25, 0.25)])
def test_fused_dropout_equals_stock_dropout_with_the_same_masks(of_input, inner, monkeypatch, request):
    torch.set_default_dtype(torch.float64)  # These random adapters, scaled up twice, magnify fp32's rounding.
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    stock = lora_unet(UNET_TARGETS["feedforward"], lora_dropout=of_input).train()
    add_dropouts(stock, "default", LayerOptions(network_dropout=inner))
    fused, report = sped_up(stock)
    assert report.startswith("18 of 18")
    same_masks(monkeypatch)
    assert_close(dropped := both_passes(fused), both_passes(stock))
    assert_close(whole := both_passes(fused.eval()), both_passes(stock.eval()))
    assert relative(dropped[0], whole[0]) > 0.01


@pytest.mark.parametrize("kind", ["lora_dropout", "network_dropout", "rank_dropout", "module_dropout"])
def test_fused_dropout_has_stock_dropouts_mean_and_spread(kind):
    stock = lora_unet(size=POCKET, lora_dropout=0.3 * (kind == "lora_dropout")).train()
    add_dropouts(stock, "default", LayerOptions(**{} if kind == "lora_dropout" else {kind: 0.3}))
    attention = attention_of(stock)
    layers, x = [attention.to_k, attention.to_v], torch.randn(2, 3, 64)
    stack = AdapterStack([join(layers)], layers, adapter_kind(layers[0]), on_diagonal=True)
    with torch.no_grad():
        expected = torch.stack([torch.cat([layer(x) for layer in layers], dim=-1).flatten() for _ in range(2000)])
        actual = torch.stack([stack(x.dtype, 2, is_training=True)[0](x.flatten(0, 1)).flatten() for _ in range(2000)])
    assert (actual.mean(0) - expected.mean(0)).norm() < 0.08 * expected.std(0).norm()
    assert relative(actual.T.cov(), expected.T.cov()) < 0.25  # Which tokens, samples and layers drop together.


def text_passes(encoders):
    text = encoders(torch.stack([encoders.tokenizers(caption, 2) for caption in ("a red circle", "a toy " * 50)]))
    loss = text.states.square().mean() + text.pooled.sin().mean()
    return [*text, *torch.autograd.grad(loss, [p for p in encoders.parameters() if p.requires_grad])]


@pytest.mark.parametrize("use_dora", [False, True])
def test_fused_text_encoders_equal_stock_ones(use_dora, capsys):
    torch.manual_seed(0)
    stock = base_model(TrainOptions(pretrained_model_name_or_path="pocket")).load_text_encoders()
    targets = list(TEXT_TARGETS["feedforward"])
    add_text_adapters(
        stock, LoraConfig(lora_alpha=3, target_modules=targets, init_lora_weights=False, use_dora=use_dora)
    )
    fused, report = sped_up(stock)
    assert report.endswith("and 4 text encoder layers")
    for _ in range(2):  # transformers adds its hooks during the first.
        assert relative(joined(text_passes(fused)), joined(text_passes(stock))) < 1e-5
    assert "unfused" not in capsys.readouterr().out
    for encoders in (fused, stock):
        encoders.text_encoder.encoder.layers[0].mlp.register_forward_hook(lambda _m, _i, output: 2 * output)
    assert relative(joined(text_passes(fused)), joined(text_passes(stock))) < 1e-5
    ids, mask = torch.arange(20).view(2, 10), torch.tensor([[1, 0] * 5] * 2)
    assert_close(*([each.text_encoder_2(ids, mask).last_hidden_state] for each in (fused, stock)))


FAULTS = {  # As a device's kernels might have them.
    "output": ("train_utils.speed.fused_unet.attend", lambda query, *_: query, "fused transformer blocks give other"),
    "gradient": ("train_utils.speed.projection.frozen_linear_backward", lambda g, w, _: 0.9 * g @ w, "give other"),
    "adapter": ("train_utils.speed.projection.Projection._dropped", lambda _, inner: 1.5 * inner, "give other"),
    "convolution": ("train_utils.speed.quantization.conv2d_input", lambda s, *_: torch.ones(s), "lean convolutions"),
    "compiler": ("torch.compile", lambda *_, **__: lambda *_: 1 / 0, "compiled transformer blocks fail"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fast_path_that_is_wrong_on_this_device_is_named_and_not_used(fault, data, reference, monkeypatch, capsys):
    expected = metrics(reference("lora", "--no_fusion"), "grad_norm")
    monkeypatch.setattr(*FAULTS[fault][:2])
    out = train("lora", data, "out", "--compile" * (fault == "compiler"))
    assert FAULTS[fault][2] in capsys.readouterr().err
    assert metrics(out, "grad_norm") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("config", [{"use_dora": True, "lora_dropout": 0.1}, {"targets": ["to_q", "to_v"]}])
def test_other_adapters_use_peft_as_it_is(config):
    assert sped_up(lora_unet(**config))[1].startswith("0 of 18")


def attention_of(unet):
    return unet.mid_block.attentions[0].transformer_blocks[0].attn2


def feedforward_of(unet):
    return unet.mid_block.attentions[0].transformer_blocks[0].ff.net


CHANGES = {
    "hook": lambda unet: attention_of(unet).to_q.register_forward_hook(lambda _m, _i, output: 3 * output),
    "block hook": lambda unet: (
        unet.mid_block.attentions[0].transformer_blocks[0].register_forward_hook(lambda _m, _i, y: 2 * y)
    ),
    "module": lambda unet: attention_of(unet).to_out.__setitem__(1, torch.nn.Tanh()),
    "forward": lambda unet: setattr(attention_of(unet).to_out[1], "forward", torch.tanh),
    "processor": lambda unet: unet.set_attn_processor(AttnProcessor()),
    "disabled": lambda unet: unet.disable_adapters(),
    "rescaled": lambda unet: unet.set_adapters("default", 0.5),
    "weight": lambda unet: setattr(
        attention_of(unet).to_k.base_layer.weight, "data", torch.full((96, 64), 0.01).tril()
    ),
    "one disabled": lambda unet: attention_of(unet).to_q.enable_adapters(False),
    "gelu": lambda unet: setattr(feedforward_of(unet)[0], "gelu", torch.tanh),
    "appended layer": lambda unet: feedforward_of(unet).append(torch.nn.LayerNorm(96).requires_grad_(False)),
    "query norm": lambda unet: setattr(attention_of(unet), "norm_q", torch.nn.LayerNorm(32).requires_grad_(False)),
    "residual": lambda unet: setattr(attention_of(unet), "residual_connection", True),
    "output factor": lambda unet: setattr(attention_of(unet), "rescale_output_factor", 2.0),
    "stock checkpointing": lambda unet: unet.enable_gradient_checkpointing(),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_fusion_steps_aside_for_a_changed_module(change, when):
    stock = lora_unet(size=POCKET)
    if when == "before":
        CHANGES[change](stock)
    fused, _ = sped_up(stock)
    if when == "after":
        CHANGES[change](stock), CHANGES[change](fused)
    assert_close(both_passes(fused), both_passes(stock))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, name in UNetFusion.methods if kind is not QuantizedLinear]
)
def test_fusion_steps_aside_for_a_patched_class(kind, name, when, monkeypatch):
    stock, original = lora_unet(size=POCKET), getattr(kind, name)
    fused = sped_up(stock)[0] if when == "after" else None
    monkeypatch.setattr(kind, name, wraps(original)(lambda *args, **kwargs: 1.1 * original(*args, **kwargs)))
    assert_close(both_passes(fused or sped_up(stock)[0]), both_passes(stock))


@pytest.mark.parametrize("kind", [ResnetBlock2D, Attention])
def test_a_class_patched_after_wrapping_is_respected(kind, monkeypatch):
    stock, original = lora_unet(size=POCKET), kind.forward
    unify_attention_dtypes(wrapped := sped_up(stock, checkpointed=True, no_fusion=True)[0])
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: 1.1 * original(*args, **kwargs))
    assert_close(both_passes(wrapped), both_passes(stock))


def test_fusion_steps_aside_for_a_mask():
    stock, mask = lora_unet(size=POCKET), (torch.arange(77) < 5).expand(2, 77).float()
    assert_close(
        both_passes(sped_up(stock)[0], encoder_attention_mask=mask), both_passes(stock, encoder_attention_mask=mask)
    )


def test_a_second_forward_pass_does_not_disturb_gradient_checkpointing():
    stock = lora_unet()
    results = []
    for unet in (sped_up(stock, checkpointed=True)[0], stock):
        torch.manual_seed(0)
        added = {"text_embeds": torch.ones(1, 32), "time_ids": torch.ones(1, 6)}
        sum(
            unet(torch.randn(1, 4, 8, 8), 9, torch.randn(1, 77, 64), added_cond_kwargs=added).sample.sum()
            for _ in range(2)
        ).backward()
        results.append(flat({key: p.grad for key, p in unet.named_parameters() if p.requires_grad}))
    assert relative(*results) < 1e-5


# torch's own `patch`, because monkeypatch's undo deletes the setting for all later tests.
@torch._inductor.config.patch({"cpp.vec_isa_ok": True})  # Or it compiles a probe for each vector unit.
@pytest.mark.slow
@pytest.mark.parametrize("no_fusion", [False, True])
def test_compiled_blocks_equal_eager_ones_and_buckets_do_not_recompile(no_fusion, monkeypatch):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    if no_fusion:  # Inductor takes a minute on two cores, so the second case stops short of generating code.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    stock = lora_unet()
    compiled, _ = sped_up(stock, checkpointed=True, compile=True, no_fusion=no_fusion)
    assert_close(both_passes(compiled, height=16, width=20), both_passes(stock, height=16, width=20))
    graphs = counters["stats"]["unique_graphs"]
    for height, width in ((12, 28), (24, 12)):
        assert_close(both_passes(compiled, height=height, width=width), both_passes(stock, height=height, width=width))
    assert 1 <= graphs == counters["stats"]["unique_graphs"] <= 2
    assert not counters["graph_break"]


WHOLE_RUN = "--train_batch_size 2 --gradient_accumulation_steps 2 --validation_split 0.2 --validation_steps 2"


@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
def test_a_compiled_run_with_buckets_and_validation_stays_within_the_recompile_limit(data, monkeypatch):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    compiled = train("lora", data, "compiled", f"{WHOLE_RUN} --compile", validate=True)
    assert 1 <= counters["stats"]["unique_graphs"] <= 6 and not counters["graph_break"]
    eager = train("lora", data, "eager", WHOLE_RUN)
    for key in ("grad_norm", "held_out_loss"):
        assert metrics(compiled, key)[1:] == pytest.approx(metrics(eager, key)[1:], rel=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", ["lora", "fine_tune"])
def test_cuda_graphs_equal_eager_with_accumulation_and_validation(name, data):
    torch.compiler.reset()
    flags = f"{WHOLE_RUN} --device cuda --max_train_steps 6 --learning_rate 1e-4"
    graphs = train(name, data, "graphs", f"{flags} --compile --cuda_graphs", validate=True)
    assert metrics(graphs, "grad_norm") == pytest.approx(
        metrics(train(name, data, "eager", flags), "grad_norm"), rel=1e-2
    )


@pytest.mark.parametrize("no_fusion", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, quantization.FP8])
def test_quantized_layers_equal_stock_ones_with_the_same_rounding_and_keep_no_wide_copy(dtype, no_fusion, monkeypatch):
    monkeypatch.setattr(quantization, "CHUNK", 3000)
    stock = lora_unet(())
    small = copy.deepcopy(stock)
    for (name, module), twin in zip(stock.named_modules(), small.modules(), strict=True):
        if quantization.can_quantize(name, module):
            quantization.quantize(twin, module.weight.data, dtype, torch.float32, torch.device("cpu"))
            rounded = twin.weight.float() * (1 if twin.weight_scale is None else twin.weight_scale)
            assert relative(rounded, module.weight) < 0.04
            module.weight.data = rounded
    small, _ = sped_up(small, no_fusion=no_fusion)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actual = both_passes(small)
    assert_close(actual, both_passes(stock))
    assert {tensor.dtype for tensor in saved if tensor.shape in ((96, 96, 3, 3), (768, 96), (96, 768))} == {dtype}


@pytest.mark.parametrize(
    "extra",
    [
        "--frozen_dtype fp8",
        "--frozen_dtype fp8 --mixed_precision bf16",
        "--frozen_dtype bf16 --use_dora",
    ],
)
def test_lossy_measures_stay_close(extra, data, reference):
    exact, lossy = reference(), train("lora", data, "lossy", extra, validate=True)
    assert metrics(lossy, "loss") == pytest.approx(metrics(exact, "loss"), rel=0.3)


def test_a_tiled_vae_sees_only_tiles_and_stays_close(data, monkeypatch):
    monkeypatch.setattr("train_utils.models.pretrained.VAE_TILE", 128)
    sides, real = [], Encoder.forward
    monkeypatch.setattr(Encoder, "forward", lambda self, x: sides.append(max(x.shape[2:])) or real(self, x))
    flags = "--resolution 192 --no_buckets --train_batch_size 5 --encoding_cache_dir cache"
    (tiled,) = encoded(data, f"{flags} --vae_tiling").batches(1)
    assert max(sides) == 128
    (whole,) = encoded(data, flags).batches(1)
    assert max(sides) == 192 and 0 < relative(tiled.latents, whole.latents) < 0.3


@pytest.mark.parametrize("name", SCRIPTS)
def test_gradient_checkpointing_changes_no_bits(name, data, reference, capsys):
    extra = "--lora_dropout 0.3" if name == "dreambooth" else ""
    kept, checkpointed = reference(name, extra), train(name, data, "out", f"{extra} --gradient_checkpointing")
    assert_same_bits(kept, checkpointed)
    assert "gradient checkpointing in 0 of" in (kept / "report.html").read_text()
    assert int(re.search(r"gradient checkpointing in (\d+)", capsys.readouterr().out)[1]) > 0


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_the_step_fused_into_backward_equals_the_plain_one(optimizer, data):
    extra = f"--max_grad_norm 0 --optimizer {optimizer} --gradient_checkpointing"
    plain, fused = (
        train("fine_tune", data, "plain", extra),
        train("fine_tune", data, "fused", f"{extra} --fused_backward"),
    )
    assert_same_bits(plain, fused)
    assert metrics(fused, "grad_norm") == pytest.approx(metrics(plain, "grad_norm"), rel=1e-5)


def test_stochastic_rounding_keeps_the_mean():
    torch.manual_seed(0)
    values = torch.tensor([1.001, -1.001, 0.0, 2.0]).repeat(100_000, 1)
    rounded = round_stochastically(values)
    assert rounded[:, 0].unique().tolist() == [1, 1 + 2**-7]
    torch.testing.assert_close(rounded.double().mean(0), values[0].double(), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("flags", "most"), [("", 6000), ("--lora_dropout 0.1", 6500)])
def test_the_operators_of_a_bf16_step_at_sdxls_depth(flags, most, data, tmp_path, monkeypatch):
    model = shutil.copytree(POCKET_MODEL, tmp_path / "model")
    build_unet(replace(POCKET, transformer_depths=(1, 2, 10), layers_per_block=2)).save_pretrained(model / "unet")
    counter = OperatorCount()
    with_third_step_inside(counter, monkeypatch)
    train("lora", data, "out", f"--pretrained_model_name_or_path model --mixed_precision bf16 --rank 16 {flags}")
    assert counter.counts["gelu_backward"] == 70
    assert counter.counts.total() <= most
