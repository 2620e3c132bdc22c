"""Choosing the device, and what each kind of device does best."""

import ctypes
import functools
import platform
import re
import shutil
import threading
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from affseg.errors import InputError

Network = TypeVar("Network", bound=nn.Module)

#: glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, with their values in bytes.
_MALLOC_OPTIONS = {-1: 2**28, -2: 2**26, -3: 2**25}


def available_devices() -> list[str]:
    """The names of the devices that are here, the fastest first."""
    cuda = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [*cuda, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def choose_device(name: str | None) -> torch.device:
    """The device of that name, or the fastest if there is no name."""
    here = available_devices()
    wanted = re.sub(r"^cuda$", "cuda:0", (name or "auto").strip().lower())
    if wanted != "auto" and wanted not in here:
        raise InputError(f"There is no device '{name}' here. Choose from: {', '.join(here)}. {driver_advice()}".strip())
    return torch.device(here[0] if wanted == "auto" else wanted)


def driver_advice() -> str:
    """How to put an NVIDIA card to use that torch cannot see; empty if there is no such card."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi") or torch.version.cuda:
        return ""
    return (
        "This computer has an NVIDIA card, but the installed torch is for the CPU only. To use the card, run "
        "'pip uninstall torch', then the CUDA command from https://pytorch.org/get-started/locally/"
    )


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({device})"
    threads = torch.get_num_threads()
    return "Apple GPU (mps)" if device.type == "mps" else f"CPU ({threads} thread{'s' * (threads > 1)})"


def take_cores(share: int, usual: int) -> None:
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


def release_freed_memory() -> None:
    """For long work to call now and then, since arrays of ever new sizes leave holes that are kept but not reused."""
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
    """Through pinned memory for CUDA, so that the host need not wait for the work that the card still has to do."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
