"""The optimisers: making one, its learning rate, and its part of a checkpoint."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from affseg.network.unet import UNet
from affseg.settings.schema import TrainingSettings
from affseg.training.muon import Muon

_WARM_UP_STEPS = 10
#: The share of the learning rate that is left at the end of a schedule.
_FINAL_RATE = 0.01
#: A constant rate falls over this last share of a time limit.
_COOL_DOWN = 0.5


def make_optimiser(network: UNet, options: TrainingSettings, device: torch.device) -> Optimizer:
    parameters, decay, fused = network.parameters(), options.weight_decay, device.type in ("cpu", "cuda")
    if options.optimiser == "muon":
        kernels = network.hidden_kernels()
        others = [parameter for parameter in parameters if all(parameter is not kernel for kernel in kernels)]
        return Muon(kernels, others, decay, fused)
    if options.optimiser == "adamw":
        return torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=decay, fused=fused)
    # The others add the decay to the gradient, where it acts far more strongly than in AdamW.
    decay *= options.learning_rate
    if options.optimiser == "sgd":
        return torch.optim.SGD(parameters, momentum=0.9, nesterov=True, weight_decay=decay)
    kind = torch.optim.Adam if options.optimiser == "adam" else torch.optim.RAdam
    return kind(parameters, betas=(0.9, 0.99), weight_decay=decay)


def learning_rate(options: TrainingSettings, step: int, budget_used: float | None, *, is_timed: bool = False) -> float:
    """The rate at `step`. `budget_used` runs from 0 to 1, and is None for training without an end.

    Only a budget that `is_timed` cools down, so that a number of steps gives the same weights in one run as in two.
    """
    along = min(step / options.decay_steps if budget_used is None else budget_used, 1.0)
    factor = {
        "constant": min(max((1 - along) / _COOL_DOWN, _FINAL_RATE), 1) if is_timed else 1,
        "cosine": _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * along)) / 2,
        "exponential": _FINAL_RATE**along,
    }[options.schedule]
    return options.learning_rate * factor * min((step + 1) / _WARM_UP_STEPS, 1.0)


def moments_of(optimiser: Optimizer) -> dict[str, Tensor]:
    """What it remembers of each parameter, under names such as `3.exp_avg`."""
    state = optimiser.state_dict()["state"]
    return {f"{index}.{key}": tensor for index, moments in state.items() for key, tensor in moments.items()}


def restore_moments(optimiser: Optimizer, moments: Mapping[str, Tensor]) -> None:
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    state = optimiser.state_dict()
    for name, tensor in moments.items():
        index, _, key = name.partition(".")
        # Fused optimisers pair moments with weights by their place in memory, so the layouts must agree.
        laid_out = tensor.view(()) if key == "step" else torch.empty_like(parameters[int(index)]).copy_(tensor)
        state["state"].setdefault(int(index), {})[key] = laid_out
    optimiser.load_state_dict(state)
