"""Choosing the device and the precision."""

import ctypes
import os
import platform

import torch


def choose(device: str | None = None, dtype: str | None = None) -> tuple[torch.device, torch.dtype]:
    """What was asked for, or else a CUDA GPU if there is one, and bfloat16 where the hardware has it."""
    keep_freed_memory()
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(
            f"There is no device {device} here. Leave --device out, or say --device cpu."
        ) from None
    if dtype:
        return chosen, getattr(torch, dtype)
    return chosen, torch.bfloat16 if has_bfloat16(chosen) else torch.float32


def keep_freed_memory() -> None:
    """glibc gives freed tensors back to the system, and faulting them in again costs a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD: reuse blocks of up to 32 MB
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD


def keep_few_kernels() -> None:
    """torch keeps a CPU kernel for each of the last 1,024 shapes, and memory would grow with every batch."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")  # both are read at the first product
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def has_bfloat16(device: torch.device) -> bool:
    """With instructions for it, bfloat16 is several times as fast as float32. Emulated, it is slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def describe(device: torch.device, dtype: torch.dtype) -> str:
    return f"{device}, {str(dtype).removeprefix('torch.')}"
