"""Training in several processes that `torchrun` has started. The first decides and writes; the others follow."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from affseg.errors import InputError, TrainingError
from affseg.network.device_search import device_name

#: Odd and large, so that the ranks of nearby seeds do not draw the same patches.
_SEED_STRIDE = 0x3C6EF35F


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

    def share(self, value: Any = None) -> Any:
        """The writer's `value`, in every process."""
        holder = [value]
        if self.size > 1:
            with _in_touch():
                distributed.broadcast_object_list(holder, src=0, device=torch.device("cpu"))
        return holder[0]

    def next_rate(self, rate: float | None = None) -> float | None:
        """The writer's learning `rate` for the next step, or None at the end. Only its clock counts, so all agree."""
        if self.size == 1:
            return rate
        word = torch.tensor([math.nan if rate is None else rate], dtype=torch.float64)
        with _in_touch():
            distributed.broadcast(word, src=0)
        return None if word.isnan() else word.item()


SINGLE_PROCESS = ProcessGroup()


def is_distributed() -> bool:
    """Whether `torchrun` has started this process beside others."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def own_device(name: str | None) -> str | None:
    """In a team, the name of the card that belongs to this process, if it is to use one. Otherwise `name`."""
    wants_card = device_name(name).startswith(("auto", "cuda"))
    if not (is_distributed() and wants_card and (cards := torch.cuda.device_count())):
        return name
    if ":" in (name or ""):
        raise InputError("Each process takes a card of its own. Leave out --device, and set CUDA_VISIBLE_DEVICES.")
    if (place := int(os.environ["LOCAL_RANK"])) >= cards:
        raise InputError(f"This computer has {cards} card(s), and each process needs one. Lower --nproc-per-node.")
    return f"cuda:{place}"


@contextlib.contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Meet the other processes, if there are any."""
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
        with _in_touch():
            distributed.all_reduce(torch.zeros(1))
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


@contextlib.contextmanager
def _in_touch() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TrainingError("Another process of this training has ended. Its own message says why.") from error
