"""The optimisers, Muon among them: making one, its learning rate, its part of a checkpoint; and the weights' EMA."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from affseg.network.unet import UNet
from affseg.settings.schema import TrainingSettings

#: The model is the EMA of the weights over about this last share of the steps.
_EMA_WINDOW_SHARE = 0.1
#: Muon's momentum, and its number of Newton-Schulz iterations.
_MOMENTUM, _ITERATIONS = 0.85, 4
#: The coefficients of the quintic that moves every singular value towards 1.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
#: The root mean square of AdamW's updates, in learning rates. Matching it lets one rate serve both.
_ADAM_RMS = 0.2
#: The momentum of a unit that no longer fires fades into subnormal numbers, which Intel's processors multiply 35 times
#: as slowly. It is set to zero below this, where even its square is still a normal float32.
_MIN_MOMENTUM = 1e-15
_WARM_UP_STEPS = 10
#: The share of the learning rate that is left at the end of a schedule.
_FINAL_RATE = 0.01
#: A constant rate falls over this last share of a time limit.
_COOL_DOWN = 0.5


def make_optimiser(network: UNet, options: TrainingSettings, device: torch.device) -> Optimiser:
    parameters, decay = network.parameters(), options.weight_decay
    fused = device.type in ("cpu", "cuda")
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
    fraction = min(step / options.decay_steps if budget_used is None else budget_used, 1.0)
    factor = {
        "constant": min(max((1 - fraction) / _COOL_DOWN, _FINAL_RATE), 1) if is_timed else 1,
        "cosine": _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * fraction)) / 2,
        "exponential": _FINAL_RATE**fraction,
    }[options.schedule]
    return options.learning_rate * factor * min((step + 1) / _WARM_UP_STEPS, 1.0)


def moments_of(optimiser: Optimiser) -> dict[str, Tensor]:
    """The state of each parameter, under names such as `3.exp_avg`."""
    states = (optimiser.state.get(parameter, {}) for _, parameter in _parameters_of(optimiser))
    return {f"{index}.{key}": tensor for index, moments in enumerate(states) for key, tensor in moments.items()}


def restore_moments(optimiser: Optimiser, moments: Mapping[str, Tensor]) -> None:
    parameters = _parameters_of(optimiser)
    for name, tensor in moments.items():
        index, _, key = name.partition(".")
        group, parameter = parameters[int(index)]
        # Fused optimisers pair moments with weights by their place in memory, so the layouts must agree.
        restored = _first_step(group, parameter) if key == "step" else torch.empty_like(parameter)
        optimiser.state[parameter][key] = restored.copy_(tensor.view(()) if key == "step" else tensor)


def _parameters_of(optimiser: Optimiser) -> list[tuple[dict[str, Any], Tensor]]:
    """Each parameter with its group, in the order of their indices."""
    return [(group, parameter) for group in optimiser.param_groups for parameter in group["params"]]


def _first_step(group: Mapping[str, Any], parameter: Tensor) -> Tensor:
    """A count of zero steps, on the device where torch's optimisers keep it."""
    return torch.zeros((), device=parameter.device if group.get("fused") else "cpu")


class Muon:
    """Muon (Jordan et al. 2024) for the `kernels` of the hidden layers, and AdamW for the `others`.

    Its momentum is orthogonalised, which learns about twice as much per step. torch's own Muon takes no convolution
    kernels, and works in bfloat16, which most processors only emulate. This is no subclass of torch's `Optimizer`,
    which imports torch's compiler, and so would keep the first step waiting for seconds.
    """

    def __init__(self, kernels: Iterable[Tensor], others: Iterable[Tensor], weight_decay: float, fused: bool) -> None:
        options = {"lr": 0.0, "weight_decay": weight_decay, "fused": fused}
        self.param_groups: list[dict[str, Any]] = [{"params": list(group), **options} for group in (kernels, others)]
        self.state: defaultdict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    def zero_grad(self) -> None:
        for _, parameter in _parameters_of(self):
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        kernels, others = self.param_groups
        by_shape = defaultdict(list)
        for kernel in kernels["params"]:
            if kernel.grad is not None:
                by_shape[kernel.shape].append(kernel)
        for same_shape in by_shape.values():
            self._muon(same_shape, kernels["lr"], kernels["weight_decay"])
        self._adamw(others)

    def _muon(self, kernels: list[Any], rate: float, decay: float) -> None:
        gradients = [kernel.grad for kernel in kernels]
        momenta = self._state(kernels, "momentum")
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        for momentum in momenta:
            torch.hardshrink(momentum, _MIN_MOMENTUM, out=momentum)
        # With the input channels last, the kernels' own layout, flattening needs no copy.
        nesterov = torch.stack([each.movedim(1, -1) for each in torch._foreach_lerp(gradients, momenta, _MOMENTUM)])
        matrices = orthogonalised(nesterov.flatten(2))
        updates = matrices.reshape(nesterov.shape).movedim(-1, 2).unbind()
        torch._foreach_mul_(kernels, 1 - rate * decay)
        torch._foreach_add_(kernels, updates, alpha=-rate * _ADAM_RMS * math.sqrt(max(matrices.shape[1:])))

    def _adamw(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            if "step" not in self.state[weight]:
                self.state[weight]["step"] = _first_step(group, weight)
        adamw(
            weights,
            [weight.grad for weight in weights],
            self._state(weights, "exp_avg"),
            self._state(weights, "exp_avg_sq"),
            [],
            [self.state[weight]["step"] for weight in weights],
            fused=group["fused"],
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _state(self, weights: list[Tensor], name: str) -> list[Tensor]:
        """Each weight's state of this name, which starts at zero."""
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


Optimiser = Muon | torch.optim.Optimizer


def orthogonalised(matrices: Tensor) -> Tensor:
    """(n, rows, columns), with the same singular vectors and singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, factor, matrices, beta=linear)
    return matrices


def update_ema(ema: list[Tensor], weights: list[Tensor], steps: int) -> None:
    """Move the exponential moving average towards `weights`, in place. Its window grows with its `steps`."""
    torch._foreach_lerp_(ema, weights, 1 / (1 + _EMA_WINDOW_SHARE * steps))
