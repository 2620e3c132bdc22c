"""Data-parallel training (DDP) under `torchrun`. The main process, rank 0, alone validates and writes."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from affseg.errors import InputError, TrainingError
from affseg.network.device_search import device_name
from affseg.network.model import ModelInfo
from affseg.store.project import HoldoutRecord

#: Odd and large, so that the ranks of nearby seeds do not draw the same patches.
_SEED_STRIDE = 0x3C6EF35F


@dataclass(frozen=True)
class InitialState:
    """What the main process broadcasts before its first step, so that all ranks begin alike."""

    info: ModelInfo
    steps: int
    tensors: dict[str, Tensor]
    held_back: HoldoutRecord | None
    class_cells: HoldoutRecord | None
    dot_cells: HoldoutRecord | None


@dataclass(frozen=True)
class ProcessGroup:
    """This process among those that train one network. Alone, none of the methods does anything."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def own_seed(self, seed: int) -> int:
        return (seed + self.rank * _SEED_STRIDE) % 2**31

    def averaging_gradients(self, module: nn.Module, *, has_idle_weights: bool) -> nn.Module:
        return DistributedDataParallel(module, find_unused_parameters=has_idle_weights) if self.size > 1 else module

    def exchanging(self, module: nn.Module, *, now: bool) -> contextlib.AbstractContextManager[object]:
        """Around a forward and backward pass. Gradients that are still adding up need not be sent yet."""
        is_waiting = isinstance(module, DistributedDataParallel) and not now
        return module.no_sync() if is_waiting else contextlib.nullcontext()  # type: ignore[operator]

    def broadcast(self, value: Any = None) -> Any:
        """The main process's `value`, in every process."""
        holder = [value]
        if self.size > 1:
            with _explaining_lost_peer():
                distributed.broadcast_object_list(holder, src=0, device=torch.device("cpu"))
        return holder[0]

    def broadcast_rate(self, rate: float | None = None) -> float | None:
        """The main process's learning `rate` for the next step, or None at the end, so that only its clock counts."""
        if self.size == 1:
            return rate
        message = torch.tensor([math.nan if rate is None else rate], dtype=torch.float64)
        with _explaining_lost_peer():
            distributed.broadcast(message, src=0)
        return None if message.isnan() else message.item()


SINGLE_PROCESS = ProcessGroup()


def is_distributed() -> bool:
    """Whether `torchrun` has started this process beside others."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def own_device(name: str | None) -> str | None:
    """Under `torchrun`, the name of the card that belongs to this process, if it is to use one. Otherwise `name`."""
    wants_card = device_name(name).startswith(("auto", "cuda"))
    cards = torch.cuda.device_count() if is_distributed() and wants_card else 0
    if not cards:
        return name
    if ":" in (name or ""):
        raise InputError("Each process takes a card of its own. Leave out --device, and set CUDA_VISIBLE_DEVICES.")
    local_rank = int(os.environ["LOCAL_RANK"])
    if local_rank >= cards:
        raise InputError(f"Each process needs a card, and this computer has only {cards}. Lower --nproc-per-node.")
    return f"cuda:{local_rank}"


@contextlib.contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Join the other processes, if there are any."""
    if not is_distributed():
        yield SINGLE_PROCESS
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif device.type != "cpu":
        raise InputError("Several processes can share NVIDIA cards or the CPU, but not an Apple GPU. Start just one.")
    # torch for Windows has no NCCL, and gloo serves cards too.
    has_nccl = device.type == "cuda" and distributed.is_nccl_available()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    try:
        # Nothing is written until all have read the project as it was.
        with _explaining_lost_peer():
            distributed.all_reduce(torch.zeros(1))
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


@contextlib.contextmanager
def _explaining_lost_peer() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TrainingError("Another process of this training has ended. Its own message says why.") from error
