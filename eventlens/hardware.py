"""Choosing the device and the precision."""

import ctypes
import os
import platform
from typing import Any

import torch
from torch.nn.utils import parametrize

from eventlens import InputError, console

type Hardware = tuple[torch.device, torch.dtype]
BFLOAT16 = ["avx512_bf16", "amx_bf16", "bf16", "sve_bf16"]  # on x86, and on ARM


def choose(device: str | None = None, dtype: str | None = None) -> Hardware:
    """What was asked for, or else a CUDA GPU that works, and bfloat16 where the hardware has it."""
    wanted = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.ones(1, device=wanted).add(1).item()  # an old or a full GPU is "available", and fails here
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = f"The device {wanted} cannot be used ({str(error).strip().splitlines()[0][:160]})."
        if device:
            raise InputError(f"{cause} Leave --device out, or say --device cpu.") from None
        console.note(f"{cause} Using the CPU.")
        wanted = "cpu"
    chosen = torch.device(wanted)
    # With instructions for it, bfloat16 is several times as fast as float32. Emulated, it is slower.
    fast = chosen.type == "cpu" and any(map(torch.cpu.get_capabilities().get, BFLOAT16))
    fast |= chosen.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return chosen, getattr(torch, dtype or ("bfloat16" if fast else "float32"))


def for_command(device: str | None, dtype: str | None, few_kernels: bool = False) -> Hardware:
    """`choose`, after changing settings of the whole process, which only a command may do."""
    if platform.libc_ver()[0] == "glibc":  # it gives freed tensors back, which costs a fifth of a step
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD: reuse blocks of up to 32 MB
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
    if few_kernels:  # torch keeps one for each of 1,024 shapes, and memory would grow with every batch
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    # On a GPU, cuDNN's attention makes a plan for every new shape, and our shapes keep changing.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return choose(device, dtype)


class Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def compute_in_float32(model: torch.nn.Module) -> Any:
    """The weights stay as small as they are, and each is widened while it is used."""
    for module in [module for module in model.modules() if hasattr(module, "weight")]:
        parametrize.register_parametrization(module, "weight", Widen(), unsafe=True)
    return model


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
