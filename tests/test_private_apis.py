"""Each private API that we use still does what we take it to do. Run these first when raising a version cap."""

import copy
import tomllib

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from packaging.requirements import Requirement
from packaging.version import Version
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from train_utils.pocket.architecture import POCKET, build_unet
from train_utils.private import accelerate_private, peft_private, torch_private

from .support import ROOT

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("package", ["torch", "peft", "diffusers", "deepspeed"])
def test_the_range_ends_at_the_tested_minor_version(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["deepspeed"]])
    pins = "".join((ROOT / name).read_text() for name in ("requirements.txt", "requirements-dev.txt"))
    tested = Version(pins.split(f"\n{package}==")[1].split()[0].rstrip(";"))
    (allowed,) = (each.specifier for each in ranges if each.name == package)
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}" not in allowed


def test_set_allocator():
    torch_private.set_allocator("expandable_segments:False")
    with pytest.raises((RuntimeError, ValueError), match="expandable_segments|True|False"):
        torch_private.set_allocator("expandable_segments:perhaps")


@pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="this build has no oneDNN")
def test_onednn_linear():
    x, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(5)
    torch.testing.assert_close(torch_private.onednn_linear(x, weight, bias), F.linear(x, weight, bias))


def test_mark_static_address():
    from torch._dynamo.utils import get_static_address_type

    torch_private.mark_static_address(tensor := torch.ones(1))
    assert get_static_address_type(tensor) == "unguarded"


def test_one_call_for_many_tensors():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([2.0])]
    assert torch_private.norms([torch.full((4,), 6e4).half()])[0] == 12e4
    torch_private.multiply_(tensors, 2)
    torch_private.lerp_(tensors, [torch.zeros(2), torch.full((1,), 8.0)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[4.5, 6], [5]]
    torch_private.copy_(tensors[1:], [torch.ones(1)])
    assert tensors[1].tolist() == [1]


def test_the_tables_are_live():
    module = nn.Sequential(nn.Linear(1, 1))
    hooks, children, parameters = (
        torch_private.hook_tables(module),
        torch_private.children_of(module),
        torch_private.parameters_of(module),
    )
    module.register_forward_pre_hook(print), module.register_forward_hook(len)
    module.register_full_backward_pre_hook(max), module.register_full_backward_hook(min)
    module.append(nn.Tanh()).register_parameter("weight", nn.Parameter(torch.ones(1)))
    assert [list(table.values()) for table in hooks] == [[print], [len], [max], [min]]
    assert torch_private.forward_hook_tables(module) == hooks[:2]
    assert (list(children), list(parameters)) == (["0", "1"], ["weight"])
    tables = torch_private.global_hook_tables()
    with nn.modules.module.register_module_forward_pre_hook(max), nn.modules.module.register_module_forward_hook(min):
        assert [list(table.values()) for table in tables] == [[max], [min]]


def test_persistent_buffers_are_those_of_the_state_dict():
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False))
    model[0].register_buffer("scratch", torch.ones(1), persistent=False)
    model.register_buffer("top", torch.ones(1))
    assert (
        torch_private.persistent_buffers(model).keys()
        == model.state_dict().keys()
        != dict(model.named_buffers()).keys()
    )


def test_start_fsdp_lets_a_model_be_gathered_before_any_forward_pass(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model, mesh = nn.Sequential(nn.Linear(2, 2)), init_device_mesh("cpu", (1,))
        expected = model[0].weight.detach().clone()
        fully_shard(model[0], mesh=mesh), fully_shard(model, mesh=mesh)
        torch_private.start_fsdp(model)
        model[0].unshard()
        assert torch.equal(model[0].weight, expected)
        model(torch.ones(2))  # It would fail if the inner layer had taken itself for the root.
    finally:
        torch.distributed.destroy_process_group()


def test_an_accelerator_in_a_fresh_state_neither_meets_nor_disturbs_an_earlier_one():
    with accelerate_private.fresh_state():
        earlier = Accelerator(mixed_precision="bf16", cpu=True)
        with accelerate_private.fresh_state():
            assert Accelerator(mixed_precision="no", cpu=True).mixed_precision == "no"
        assert earlier.mixed_precision == "bf16"


def test_switch_off_leaves_the_weights_trainable():
    plain, x = nn.Sequential(nn.Linear(4, 4)), torch.ones(4)
    model = inject_adapter_in_model(LoraConfig(target_modules=["0"], init_lora_weights=False), copy.deepcopy(plain))
    for is_off in (True, False):
        peft_private.switch_off(model[0], is_off)
        assert torch.equal(model(x), plain(x)) == is_off and model[0].lora_A["default"].weight.requires_grad


def test_mark_as_adapted_lets_diffusers_disable_the_adapter():
    unet = inject_adapter_in_model(LoraConfig(target_modules=["conv_in"]), build_unet(POCKET))
    with pytest.raises(ValueError, match="No adapter loaded"):
        unet.disable_adapters()
    peft_private.mark_as_adapted(unet)
    unet.disable_adapters()
    assert unet.conv_in.disable_adapters
