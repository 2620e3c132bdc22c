"""The device that every part of the program uses: one on which training and prediction have been seen to work."""

import torch

from affseg.network.device_search import fault_of, find_device, listed_devices
from affseg.progress import NO_MONITOR, Monitor


def choose_device(name: str | None, monitor: Monitor = NO_MONITOR) -> torch.device:
    """The device of that name, or the default. The `monitor` is told why any card was passed over."""
    return find_device(name, _trial, monitor)


def device_faults() -> dict[str, str | None]:
    """For each device that torch lists, why it cannot be used; or None."""
    return {name: fault_of(name, _trial) for name in listed_devices()}


def _trial(device: torch.device) -> None:
    # Segmenting on the CPU need not wait for the trainer and the simulation to load.
    from affseg.training.device_trial import train_and_predict

    train_and_predict(device)
