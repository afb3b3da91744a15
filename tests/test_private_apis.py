"""Each private API that we use still does what we take it to do. Without it, we do without or say what to install."""

import copy
import importlib
import runpy
import tomllib

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from packaging.requirements import Requirement
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from train_utils import TrainingError
from train_utils.models.weight_files import building_skeleton
from train_utils.pocket.architecture import POCKET, build_unet
from train_utils.private import accelerate_private, diffusers_private, peft_private, torch_private, versions

from .support import ROOT

pytestmark = pytest.mark.quick


def is_allowed(package, version, system="linux"):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["deepspeed"]])
    here = [each for each in ranges if not each.marker or each.marker.evaluate({"sys_platform": system})]
    return all(version in each.specifier for each in here if each.name == package)


def pinned(package):
    pins = "".join((ROOT / name).read_text() for name in ("requirements.txt", "requirements-dev.txt"))
    return pins.split(f"\n{package}==")[1].split()[0].rstrip(";")


@pytest.mark.parametrize("package", ["torch", "peft", "diffusers", "deepspeed"])
def test_only_deepspeeds_range_ends_at_the_tested_minor_version(package):
    major, minor, _ = map(int, pinned(package).split("."))
    assert is_allowed(package, pinned(package))
    assert is_allowed(package, f"{major}.{minor + 1}") == (package != "deepspeed")


def test_a_mac_needs_a_later_torch():
    assert is_allowed("torch", "2.11.0") and is_allowed("torch", "2.11.0", "win32")
    assert not is_allowed("torch", "2.12.1", "darwin") and is_allowed("torch", "2.13.0", "darwin")


def test_messages_name_the_pinned_versions():
    assert {package: pinned(package) for package in versions.TESTED} == versions.TESTED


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
    torch_private.multiply_(tensors, [2.0, 3.0])
    assert [tensor.tolist() for tensor in tensors] == [[9, 12], [3]]


def test_storage_users():
    tensor = torch.ones(4)
    alone = torch_private.storage_users(tensor)
    part = tensor[:2].detach()
    assert torch_private.storage_users(tensor) > alone
    del part
    assert torch_private.storage_users(tensor) == alone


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
    diffusers_private.mark_as_adapted(unet)
    unet.disable_adapters()
    assert unet.conv_in.disable_adapters


def test_no_init_weights_and_a_skeleton_without_it(monkeypatch):
    weight = torch.zeros(3)
    with diffusers_private.no_init_weights():
        nn.init.uniform_(weight, 1, 2)
    assert weight.tolist() == [0, 0, 0]
    monkeypatch.delattr("diffusers.models.modeling_utils.no_init_weights")
    generator = torch.get_rng_state()
    with building_skeleton():
        assert nn.Linear(2, 2).weight.is_meta
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_torch_without_the_hints_goes_on(monkeypatch):
    from torch._dynamo.utils import get_static_address_type

    monkeypatch.delattr(torch._C, "_accelerator_setAllocatorSettings")
    monkeypatch.delattr(torch._dynamo, "mark_static_address")
    torch_private.set_allocator("expandable_segments:perhaps")  # Which the allocator would refuse.
    torch_private.mark_static_address(tensor := torch.ones(1))
    assert get_static_address_type(tensor) is None


def test_a_missing_table_names_the_version_to_install():
    module = nn.Linear(1, 1)
    del module._forward_hooks
    with pytest.raises(TrainingError, match=f"^torch .*_forward_hooks.*pip install torch=={pinned('torch')}$"):
        torch_private.hook_tables(module)


def test_a_switch_that_peft_ignores_stops_the_run(monkeypatch):
    model = inject_adapter_in_model(LoraConfig(target_modules=["0"]), nn.Sequential(nn.Linear(4, 4)))
    monkeypatch.setattr(peft_private.BaseTunerLayer, "disable_adapters", False)
    with pytest.raises(TrainingError, match="cannot be switched off.*pip install peft=="):
        peft_private.switch_off(model[0], True)


def test_a_name_that_peft_has_moved_ends_the_import_with_one_line(monkeypatch):
    monkeypatch.delattr("peft.tuners.lokr.layer.factorization")
    with pytest.raises(SystemExit, match=f"^error: peft .*'factorization'.*pip install peft=={pinned('peft')}$"):
        runpy.run_path(peft_private.__file__, run_name=f"{peft_private.__name__}_again")
    with pytest.raises(ImportError, match="no_such_package"), versions.importing_from("peft"):
        importlib.import_module("no_such_package")
