"""The precision and memory format for each kind of device, and the caching and release of its memory."""

import ctypes
import functools
import platform
import threading
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from affseg.network.device_lock import exclusive
from affseg.text import counted

Network = TypeVar("Network", bound=nn.Module)

CPU = torch.device("cpu")

#: glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, with their values in bytes.
_MALLOC_OPTIONS = {-1: 2**28, -2: 2**26, -3: 2**25}


def short_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "Apple GPU" if device.type == "mps" else "CPU"


def describe_device(device: torch.device) -> str:
    if device.type != "cpu":
        return f"{short_name(device)} ({device})"
    return f"CPU ({counted(torch.get_num_threads(), 'thread')})"


def set_thread_cores(share: int, usual: int) -> None:
    """Have torch use `share` cores for this thread's work, and the `usual` number for that of later threads."""
    # torch keeps a number for each thread. A thread takes, when it first asks, whichever was set last by any other.
    torch.get_num_threads()
    torch.set_num_threads(share)
    restoring = threading.Thread(target=torch.set_num_threads, args=(usual,))
    restoring.start()
    restoring.join()


def fast_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the device computes in natively, if it has one."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # Without these instructions a CPU emulates bfloat16, many times slower than float32.
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    return torch.bfloat16 if device.type == "cpu" and has_instructions() else None


def memory_format(device: torch.device, ndim: int) -> torch.memory_format:
    if device.type == "mps":
        return torch.contiguous_format
    return torch.channels_last if ndim == 2 else torch.channels_last_3d


def on_device(network: Network, device: torch.device, ndim: int) -> Network:
    if device.type == "cpu":
        _reuse_freed_memory()
    return network.to(device, memory_format=memory_format(device, ndim))  # type: ignore[call-overload]


def synchronize(device: torch.device) -> None:
    """Wait for a GPU's queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def release_gpu_memory(device: torch.device) -> None:
    """Release torch's cache of GPU memory to other programs."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
    elif device.type == "mps":
        with exclusive(device):
            torch.mps.empty_cache()


def release_freed_memory() -> None:
    """Return freed heap memory to the system. In long jobs, arrays of ever new sizes leave holes in the heap."""
    if glibc := _glibc():
        glibc.malloc_trim(ctypes.c_size_t(0))


@functools.cache
def _reuse_freed_memory() -> None:
    """glibc hands each large tensor's pages back to the system, and fetching them again can take a third of a pass."""
    if glibc := _glibc():
        for option, size in _MALLOC_OPTIONS.items():
            glibc.mallopt(option, size)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to `device`; for CUDA through pinned memory, so that the host need not wait for queued work."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
