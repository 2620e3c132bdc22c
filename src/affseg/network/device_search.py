"""Finding the devices that work. A GPU that torch lists may not, so each must pass a trial before it is used."""

import contextlib
import functools
import getpass
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from affseg.errors import InputError, is_out_of_memory
from affseg.network import unet
from affseg.network.device_lock import exclusive
from affseg.network.devices import CPU, release_gpu_memory
from affseg.progress import NO_MONITOR, Monitor
from affseg.settings.schema import Settings
from affseg.store.locking import locked

#: Runs a small sample of the intended work on a device, and raises if that fails.
Trial = Callable[[torch.device], None]

_TORCH_BUILDS = "https://pytorch.org/get-started/locally/"
_TRIAL_LOCK = threading.Lock()
#: A worker keeps its card for as long as its process lives.
_held_cards = contextlib.ExitStack()


def listed_devices() -> list[str]:
    """The names of all devices that torch lists, whether they work or not."""
    cuda = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [*cuda, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def device_name(name: str | None) -> str:
    """What the user typed, as `listed_devices` spells it; "auto" for no choice."""
    return re.sub(r"^cuda$", "cuda:0", (name or "auto").strip().lower())


def find_device(name: str | None, trial: Trial, monitor: Monitor) -> torch.device:
    """The device of that name. Without a name, the first NVIDIA card that passes the `trial`, or else the CPU."""
    wanted = device_name(name)
    if wanted == "cpu":
        return CPU
    if wanted == "auto":
        return _default_device(trial, monitor)
    listed = listed_devices()
    if wanted not in listed:
        missing = f"There is no device '{name}' here. Choose from: {', '.join(listed)}. {cpu_build_advice()}"
        raise InputError(missing.strip())
    if problem := device_problem(wanted, trial):
        raise InputError(f"{problem} Until then, choose the CPU (--device cpu).")
    return torch.device(wanted)


def device_problem(name: str, trial: Trial) -> str | None:
    """Why a listed device cannot be used, with the fix; None if it can. A GPU is tried once, and the CPU never."""
    if name == "cpu":
        return None
    with _TRIAL_LOCK:
        return _try(name, trial)


def cpu_build_advice() -> str:
    """How to put an NVIDIA card to use that torch cannot see; empty if there is no such card."""
    if torch.version.cuda or torch.cuda.device_count() or not shutil.which("nvidia-smi"):
        return ""
    return (
        "This computer has an NVIDIA card, but the installed torch is for the CPU only. To use the card, run "
        f"'pip uninstall torch', then the CUDA command from {_TORCH_BUILDS}"
    )


def _default_device(trial: Trial, monitor: Monitor) -> torch.device:
    # Never Apple's GPU: it is unmeasured, and its 3D convolutions are reported to be slow (pytorch#192213).
    for index in range(torch.cuda.device_count()):
        problem = device_problem(f"cuda:{index}", trial)
        if not problem:
            return torch.device("cuda", index)
        monitor.notice(problem)
    if advice := cpu_build_advice():
        monitor.notice(advice)
    return CPU


@functools.cache
def _try(name: str, trial: Trial) -> str | None:
    device = torch.device(name)
    try:
        with exclusive(device):
            trial(device)
            release_gpu_memory(device)
    # torch reports a missing driver, kernel or operation with errors of many types.
    except Exception as error:
        kind = "The Apple GPU" if device.type == "mps" else "The NVIDIA card"
        reason = re.split(r"\n|\. ", str(error).strip())[0].rstrip(".") or type(error).__name__
        return f"{kind} ({name}) cannot be used: {reason}. {_remedy(device, error)}"
    return None


def _remedy(device: torch.device, error: Exception) -> str:
    if is_out_of_memory(error):
        return "Close other programs that use it, and start again."
    if device.type == "mps":
        return "It needs torch 2.11 or later: run 'pip install --upgrade torch'."
    if "no kernel image" in str(error):
        return f"This torch was not built for it. Install the build for another CUDA version, from {_TORCH_BUILDS}"
    return f"Update the NVIDIA driver, or install the torch for an older CUDA version, from {_TORCH_BUILDS}"


def worker_device(name: str | None) -> torch.device:
    """The device of that name; where no card is named, one that no other worker on this computer has taken."""
    if name in (None, "auto", "cuda") and torch.cuda.device_count() > 1 and torch.cuda.is_available():
        own = f"cuda:{_own_card()}"
        if name == "cuda" or not device_problem(own, _predict_once):
            name = own
    return find_device(name, _predict_once, NO_MONITOR)


def _predict_once(device: torch.device) -> None:
    """The trial of a worker's device. Workers never train."""
    network = unet.initialised(Settings(), channels=1).to(device).requires_grad_(False)
    if not network(torch.zeros(1, 1, 64, 64, device=device), ["affinities"])["affinities"].isfinite().all():
        raise ArithmeticError("a prediction on it gave NaN")


@functools.cache
def _own_card() -> int:
    for card in range(torch.cuda.device_count()):
        # A batch system numbers the cards anew for each job, so they are distinguished by their serial numbers.
        name = f"affseg-{getpass.getuser()}-{torch.cuda.get_device_properties(card).uuid}.lock"
        with contextlib.suppress(InputError, OSError):
            _held_cards.enter_context(locked(Path(tempfile.gettempdir(), name), str))
            return card
    return os.getpid() % torch.cuda.device_count()
