"""An `mps` device for CPU-only Linux builds of torch.

Kernels are the CPU's, and the autocast rules are torch's real ones for MPS. It rejects what Metal rejects or gets
wrong: float64, mixed devices, mixed query/key/value dtypes and mixed LayerNorm. It says nothing about Metal's numerics,
missing operators, memory or speed. `STANDIN_MACOS=13` pretends to be an older macOS.

    python -m tests.mps_standin train_sdxl_lora.py --mixed_precision fp16
    python -m tests.mps_standin -m train_utils.doctor
"""

from .. import standin

_kept_alive = []


def install():
    native = standin.load("mps")
    import torch

    torch._C._has_mps = True  # The compile-time flag behind torch.backends.mps.is_built().
    native.standin_register()

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        attn_mask = standin.check_attention(query, key, value, attn_mask)
        math = torch.ops.aten._scaled_dot_product_attention_math
        return math(query, key, value, attn_mask, dropout_p, is_causal, None, **options)[0]

    library = torch.library.Library("aten", "IMPL")
    for dispatch_key in ("AutogradMPS", "MPS"):
        library.impl("scaled_dot_product_attention", attention, dispatch_key)
    _kept_alive.extend([native, library])
    torch.autograd.set_multithreading_enabled(False)  # Relabelling tensors is not thread-safe.
