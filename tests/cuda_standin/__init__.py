"""A `cuda` device for CPU-only Linux builds of torch.

Kernels are the CPU's, and the autocast rules are torch's real ones for CUDA. It rejects what CUDA rejects: mixed
devices, mixed dtypes in products, norms and attention, arithmetic in fp8, and bf16 on a card without it. It says
nothing about CUDA's numerics, speed or compiled code. `STANDIN_GIB=8` sets the memory that it reports.

    python -m tests.cuda_standin train_sdxl_lora.py --mixed_precision fp16
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from .. import standin

card = SimpleNamespace(name="stand-in", capability=(8, 9), memory=int(float(os.environ.get("STANDIN_GIB", 24)) * 2**30))
_kept_alive = []


def is_installed():
    return bool(_kept_alive)


@contextmanager
def card_without_bf16():
    """A Turing card, such as a T4 or an RTX 2060."""
    has_bf16, before = ctypes.c_int.in_dll(_kept_alive[0], "standin_has_bf16"), card.capability
    has_bf16.value, card.capability = 0, (7, 5)
    try:
        yield
    finally:
        has_bf16.value, card.capability = 1, before


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """As on CUDA, it keeps only its inputs and output for backward."""
    import torch

    attn_mask = standin.check_attention(query, key, value, attn_mask)
    if not torch.backends.cuda.flash_sdp_enabled():  # Its one kernel stands for flash attention.
        if not torch.backends.cuda.math_sdp_enabled():
            raise RuntimeError("No available kernel. Aborting execution.")
        math = torch.ops.aten._scaled_dot_product_attention_math
        return math(query, key, value, attn_mask, dropout_p, is_causal, None, scale=scale)[0]
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    query, key, value = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value))
    return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _register_8bit_adam(torch):
    """bitsandbytes' own CPU kernels, in place of the CUDA ones that it could not load."""
    import bitsandbytes  # noqa: F401

    def update(name, *args):
        assert all(arg.is_cuda for arg in args if torch.is_tensor(arg)), "8-bit Adam got a tensor from the host"
        copies = [arg.cpu() if torch.is_tensor(arg) else arg for arg in args]
        getattr(torch.ops.bitsandbytes, name)(*copies)
        for arg, copy in zip(args, copies, strict=True):
            if torch.is_tensor(arg):
                arg.data.copy_(copy)

    for name in ("optimizer_update_8bit_blockwise", "optimizer_update_32bit"):
        torch.library.register_kernel(f"bitsandbytes::{name}", "cuda", partial(update, name))


def _answers(torch, native):
    """What `torch.cuda` would ask the driver."""

    def get_rng_state(*_):
        state = torch.get_rng_state()
        native.standin_random_state(ctypes.c_void_p(state._cdata), False)
        return state

    def properties(*_):
        return SimpleNamespace(
            name=card.name, major=card.capability[0], minor=card.capability[1], total_memory=card.memory
        )

    constants = {"is_available": True, "is_initialized": True, "device_count": 1, "current_device": 0}
    constants |= {"get_arch_list": ["sm_75", "sm_80", "sm_90"], "_exchange_device": 0, "_maybe_exchange_device": 0}
    constants |= dict.fromkeys(
        ("memory_reserved", "max_memory_reserved", "memory_allocated", "max_memory_allocated"), 0
    )
    constants |= dict.fromkeys(
        ("_lazy_init", "set_device", "synchronize", "empty_cache", "is_current_stream_capturing")
    )
    constants |= {"set_per_process_memory_fraction": None, "reset_peak_memory_stats": None}
    return {name: lambda *_, answer=answer, **__: answer for name, answer in constants.items()} | {
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.capability >= (8, 0),
        "mem_get_info": lambda *_: (card.memory - torch.cuda.memory_reserved(), card.memory),
        "manual_seed_all": lambda seed: native.standin_seed(ctypes.c_uint64(seed)),
        "get_rng_state": get_rng_state,
        "set_rng_state": lambda state, *_: native.standin_random_state(ctypes.c_void_p(state._cdata), True),
    }


def install():
    native = standin.load("cuda")
    import torch
    import torch._dynamo  # Before the driver's answers, for which it would look for CUDA's compiled parts.

    native.standin_register()
    if sys.modules.get("bitsandbytes", True):
        _register_8bit_adam(torch)
    for name, answer in _answers(torch, native).items():
        setattr(torch.cuda, name, answer)
    torch.cuda._initialized = True  # Gradient checkpointing replays the device's generator only then.
    library = torch.library.Library("aten", "IMPL")
    for dispatch_key in ("AutogradCUDA", "CUDA"):
        library.impl("scaled_dot_product_attention", _attention, dispatch_key)
    _kept_alive.extend([native, library])
    torch.autograd.set_multithreading_enabled(False)  # Relabelling tensors is not thread-safe.
