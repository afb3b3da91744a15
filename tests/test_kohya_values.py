"""A kohya command, once translated, against what kohya's own functions computed for it.

`kohya_values.json` is keyed by the flags. It comes from sd-scripts 48d368fa with its pinned optimizers and LyCORIS
4.1.3, on the inputs below. With zero terminal SNR, its table of SNRs was made after the rescaling, not before as in its
scripts.
"""

import hashlib
import json
import math
import re
from types import SimpleNamespace

import pytest
import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig
from torch import nn

from train_utils.adapters.writing import kohya_name
from train_utils.commands.from_kohya.blocks import BLOCKS
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.formats.sgm import unet_name
from train_utils.loading.buckets import Buckets
from train_utils.models import TEXT_TARGETS, UNET_TARGETS, TextEncoders, add_adapter, add_text_adapters
from train_utils.models.adapter_weights import adapter_layers, adapter_parameters
from train_utils.models.kohya_adapters import NormLimit
from train_utils.optimization import make_lr_scheduler, make_optimizer, parameter_groups
from train_utils.options.adapter import LayerOptions
from train_utils.pocket.architecture import build_scheduler, sdxl_skeletons

from .support import ROOT, script, translated

KOHYA = json.loads((ROOT / "tests" / "data" / "kohya_values.json").read_text())
CPU = torch.device("cpu")


def wave(*shape, k=1.0):
    return torch.sin(k * torch.arange(math.prod(shape), dtype=torch.float64) ** 1.5).float().view(shape)


def schedule_for(opts):
    own = {"prediction_type": opts.prediction_type or "epsilon", "rescale_betas_zero_snr": opts.zero_terminal_snr}
    return NoiseSchedule(json.loads(build_scheduler().to_json_string()) | own, CPU)


@pytest.mark.parametrize("flags", KOHYA["losses"])
def test_losses(flags):
    opts, timesteps = translated(flags), torch.tensor([0, 1, 100, 500, 998, 999])
    errors = prediction_error(wave(6, 4, 3, 5), wave(6, 4, 3, 5, k=2), schedule := schedule_for(opts), timesteps, opts)
    losses = errors.mean(dim=(1, 2, 3)) * snr_weights(schedule, timesteps, opts)
    assert losses.tolist() == pytest.approx(KOHYA["losses"][flags], rel=1e-5)


@pytest.mark.parametrize("flags", KOHYA["noise"])
def test_noise(flags):
    opts, generator = translated(flags), torch.Generator().manual_seed(0)
    batch = SimpleNamespace(  # One stream of random numbers, as kohya has.
        latents=wave(1, 4, 12, 20) + torch.tensor([0, 0.3, -0.9, 2]).view(1, 4, 1, 1),
        uniform=lambda _: torch.rand(1, generator=generator),
        normal=lambda _, *shape: torch.randn(1, *shape, generator=generator),
        random=lambda _, make: make(generator)[None],
    )
    noise = sample_noise(batch, opts)
    noisy = schedule_for(opts).add_noise(batch.latents, perturbed(noise, batch, opts), torch.tensor([500]))
    for name, tensor in {"noise": noise, "noisy": noisy}.items():
        assert tensor.flatten()[::97].tolist() == pytest.approx(KOHYA["noise"][flags][name], abs=1e-5)


@pytest.mark.parametrize("flags", KOHYA["buckets"])
def test_buckets(flags):
    buckets, expected = Buckets(translated(f"--enable_bucket {flags}"), 8), KOHYA["buckets"][flags]
    assert [list(buckets.choose((w, h))) for w, h in KOHYA["sizes"]] == [bucket for bucket, _ in expected["chosen"]]
    assert expected["all"] in (None, list(map(list, buckets.sizes)))


@pytest.mark.parametrize("flags", KOHYA["rates"])
def test_learning_rates(flags):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=1e-3), []
    scheduler = make_lr_scheduler(optimizer, translated(f"--learning_rate 1e-3 {flags}"), 20)
    for _ in range(20):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx(KOHYA["rates"][flags], rel=1e-5)


@pytest.mark.parametrize("flags", KOHYA["optimizers"])
def test_optimizers(flags):
    weight = nn.Parameter(wave(2, 3))
    optimizer = make_optimizer([weight], translated(f"--learning_rate 0.01 --optimizer_type {flags}"), CPU)
    for step in range(12):
        weight.grad = weight.detach() - wave(2, 3, k=2) + 0.3 * wave(2, 3, k=3.0 + step)
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    expected = torch.tensor(KOHYA["optimizers"][flags])
    assert ((weight.detach() - wave(2, 3)).flatten() - expected).norm() < 1e-3 * expected.norm()


def layer_rows(opts):
    parts, lora = sdxl_skeletons(), script("lora")
    tokenizers = SimpleNamespace(pair=[SimpleNamespace(eos_token_id=0)] * 2, new_words={})
    encoders = TextEncoders(parts["text_encoder"], parts["text_encoder_2"], tokenizers)
    model = lora.Denoiser(parts["unet"], encoders).requires_grad_(False)
    with torch.device("meta"):
        add_adapter(parts["unet"], lora.adapter_config(opts, UNET_TARGETS[opts.lora_targets]), options=opts)
        if opts.train_text_encoder:
            add_text_adapters(encoders, lora.adapter_config(opts, TEXT_TARGETS[opts.lora_targets]), options=opts)
    groups = parameter_groups(model, opts, encoders)
    rates = {parameter: group.get("lr", opts.learning_rate) for group in groups for parameter in group["params"]}
    return sorted(
        f"{kohya_name(part, name, parts['unet'].config)} {layer.scaling['default']:.4g} "
        + " ".join(sorted(f"{p.numel()}@{rates[p]:.3f}" for p in own))
        for part, component in parts.items()
        for name, layer in adapter_layers(component).items()
        if (own := [p for p in adapter_parameters(layer, "default").values() if p.requires_grad])
    )


@pytest.mark.parametrize("flags", KOHYA["layers"], ids=range(len(KOHYA["layers"])))
def test_each_layer_of_sdxl_has_kohyas_size_scale_and_rate(flags):
    """But for the first encoder's last layer, which kohya adapts though SDXL never reads it."""
    rows = layer_rows(translated(f"--learning_rate 1 {flags}"))
    digest = hashlib.sha256("\n".join(rows).encode()).hexdigest()[:16]
    assert {"count": len(rows), "sha256": digest} == KOHYA["layers"][flags]


def test_each_weight_of_the_unet_is_in_kohyas_block_and_no_other():
    unet = sdxl_skeletons()["unet"]
    for name, _ in unet.named_parameters():
        side, number, *_ = unet_name(name.rpartition(".")[0], unet.config).split(".")
        first = {"input_blocks": 1, "middle_block": 10, "output_blocks": 13}.get(side)
        expected = first + int(number) if first else 22 if side == "out" else 0
        assert [index for index, block in enumerate(BLOCKS) if re.search(block, f"unet.{name}")] == [expected], name


def adapted(config, **options):
    model = nn.ModuleDict({"a": nn.Linear(5, 6), "b": nn.Conv2d(3, 4, 3), "c": nn.Linear(5, 6)}).requires_grad_(False)
    add_adapter(model, config, options=LayerOptions(**options))
    return model, list(adapter_parameters(model, "default").values())


def test_the_norm_limit():
    model, parameters = adapted(LoraConfig(r=2, lora_alpha=1, target_modules=["a", "b", "c"]))
    for index, parameter in enumerate(parameters):
        parameter.data = wave(*parameter.shape, k=1 + index % 2) * (0.1 if index == 4 else 1)
    assert NormLimit(model, 1.0).apply()["layers_shrunk"] == KOHYA["max_norm"]["shrunk"] == 2
    assert [parameter.norm().item() for parameter in parameters] == pytest.approx(KOHYA["max_norm"]["norms"], rel=1e-5)


@pytest.mark.parametrize("kind", [LoHaConfig, LoKrConfig])
def test_the_norm_limit_on_lycoris(kind):
    model, _ = adapted(kind(r=1, alpha=100, target_modules=["a", "b"], init_weights=False), module_dropout=0.999)
    NormLimit(model, 0.01).apply()
    assert [model.eval()[name].get_delta_weight("default").norm().item() for name in "ab"] == pytest.approx([0.01] * 2)


def test_kohyas_starting_weights():
    def spreads(config):
        model = nn.Sequential(nn.Linear(400, 400))
        add_adapter(model, config, options=LayerOptions(adapter_init="kohya"))
        return {name.split(".")[1]: p.std().item() for name, p in adapter_parameters(model, "default").items()}

    torch.manual_seed(0)
    shared, uniform = {"r": 8, "target_modules": ["0"]}, lambda inputs: (3 * inputs) ** -0.5
    expected = {"lora_A": uniform(400), "lora_B": 0}
    assert spreads(LoraConfig(**shared, init_lora_weights="gaussian")) == pytest.approx(expected, rel=0.1)
    expected = {"hada_w1_a": 0.1, "hada_w1_b": 1, "hada_w2_a": 0, "hada_w2_b": 1}
    assert spreads(LoHaConfig(**shared)) == pytest.approx(expected, rel=0.1)
    expected = {"lokr_w1": uniform(20), "lokr_w2_a": uniform(8), "lokr_w2_b": 0}
    assert spreads(LoKrConfig(**shared)) == pytest.approx(expected, rel=0.1)


def ones_through(name, shape, **dropout):
    """What is left of each rank's 1 behind the down matrix, in 200 passes of 3 samples."""
    model, _ = adapted(LoraConfig(r=4, target_modules=["a", "b"]), **dropout)
    down = model[name].lora_A["default"]
    down.weight.data.fill_(1 / down.weight[0].numel())
    torch.manual_seed(0)
    passes = torch.stack([down(torch.ones(shape)) for _ in range(200)]).detach()
    assert torch.allclose(down.eval()(torch.ones(shape)), torch.tensor(1.0))
    return passes.flatten(3).mT if name == "b" else passes  # [pass, sample, place, rank]


@pytest.mark.parametrize(("name", "shape"), [("a", (3, 4, 5)), ("b", (3, 3, 4, 4))])
@pytest.mark.parametrize(
    ("dropout", "kept", "shared_axes"),
    [("network_dropout", 4 / 3, []), ("rank_dropout", 4 / 3, [2]), ("module_dropout", 1, [1, 2, 3])],
)
def test_what_each_dropout_drops_together(name, shape, dropout, kept, shared_axes):
    passes = ones_through(name, shape, **{dropout: 0.25})
    assert torch.allclose(passes[passes != 0], torch.tensor(float(kept)))
    assert (passes == 0).float().mean().item() == pytest.approx(0.25, abs=0.06)
    assert [axis for axis in range(4) if not (passes == 0).float().std(axis).any()] == shared_axes


@pytest.mark.parametrize("kind", [LoHaConfig, LoKrConfig])
def test_lycoris_drops_rows_and_modules_without_rescaling(kind):
    model, _ = adapted(kind(r=1, target_modules=["a"], init_weights=False), rank_dropout=0.5, module_dropout=0.2)
    x, layer = torch.ones(1, 5), model["a"]
    whole = layer.eval()(x) - layer.base_layer(x)
    torch.manual_seed(0)
    shares = torch.cat([(layer.train()(x) - layer.base_layer(x)) / whole for _ in range(500)]).round(decimals=1)
    assert set(shares.flatten().tolist()) == {0, 1} and shares.mean().item() == pytest.approx(0.4, abs=0.04)
    assert (shares.sum(1) == 0).float().mean().item() == pytest.approx(0.21, abs=0.05)
