"""Choosing a device on which training and prediction have been seen to work. Loads torch."""

import torch

from affseg.network.device_search import cpu_build_advice, device_name, device_problem, find_device, listed_devices
from affseg.network.devices import describe_device
from affseg.pipelines.datatypes import Devices
from affseg.progress import NO_MONITOR, Monitor


def choose_device(name: str | None, monitor: Monitor = NO_MONITOR) -> torch.device:
    """The device of that name, or the default. A notice says why any GPU was passed over."""
    return find_device(name, _trial, monitor)


def probe_devices(asked: str | None) -> Devices:
    """Try every device that torch lists. `asked` is the user's choice, if there is one."""
    faults = {name: device_problem(name, _trial) for name in listed_devices()}
    working = {name: describe_device(torch.device(name)) for name, fault in faults.items() if not fault}
    reasons = [reason for reason in (*faults.values(), cpu_build_advice()) if reason]
    name = device_name(asked)
    if name not in (*faults, "auto"):
        reasons.insert(0, f"There is no device '{asked}' here. Choose one under Train > Settings.")
    return Devices(working, str(choose_device(None)), name if name in working else None, tuple(reasons))


def _trial(device: torch.device) -> None:
    # Segmenting on the CPU need not wait for the trainer and the simulation to load.
    from affseg.training.device_trial import train_and_predict

    train_and_predict(device)
