"""Muon (Jordan et al. 2024): momentum whose update is made orthogonal, which learns about twice as much per step.

torch's own takes no convolution kernels, and works in bfloat16, which most processors only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_MOMENTUM = 0.85
_ITERATIONS = 4
#: Of the quintic that moves every singular value towards 1.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
#: The root mean square of AdamW's updates, in learning rates. Matching it lets one rate serve both.
_ADAM_RMS = 0.2
#: The momentum of a unit that no longer fires fades into subnormal numbers, which Intel's processors multiply 35 times
#: as slowly. It is set to zero below this, where even its square is still a normal float32.
_FADED = 1e-15


class Muon(torch.optim.Optimizer):
    """Muon for the `kernels` of the hidden layers, and AdamW for the `others`."""

    def __init__(self, kernels: Iterable[Tensor], others: Iterable[Tensor], weight_decay: float, fused: bool) -> None:
        groups = [{"params": list(kernels)}, {"params": list(others)}]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay, "fused": fused})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        kernels, others = self.param_groups
        alike = defaultdict(list)
        for kernel in kernels["params"]:
            if kernel.grad is not None:
                alike[kernel.shape].append(kernel)
        for same_shape in alike.values():
            self._muon(same_shape, kernels["lr"], kernels["weight_decay"])
        self._adamw(others)

    def _muon(self, kernels: list[Any], rate: float, decay: float) -> None:
        gradients, momenta = [kernel.grad for kernel in kernels], self._zeros(kernels, "momentum")
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        for momentum in momenta:
            torch.hardshrink(momentum, _FADED, out=momentum)
        # With the input channels last, the kernels' own layout, flattening needs no copy.
        ahead = torch.stack([update.movedim(1, -1) for update in torch._foreach_lerp(gradients, momenta, _MOMENTUM)])
        matrices = orthogonalised(ahead.flatten(2))
        updates = matrices.reshape(ahead.shape).movedim(-1, 2).unbind()
        torch._foreach_mul_(kernels, 1 - rate * decay)
        torch._foreach_add_(kernels, updates, alpha=-rate * _ADAM_RMS * math.sqrt(max(matrices.shape[1:])))

    def _adamw(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            if "step" not in self.state[weight]:
                self.state[weight]["step"] = torch.zeros((), device=weight.device if group["fused"] else "cpu")
        adamw(
            weights,
            [weight.grad for weight in weights],
            self._zeros(weights, "exp_avg"),
            self._zeros(weights, "exp_avg_sq"),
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

    def _zeros(self, weights: list[Tensor], name: str) -> list[Tensor]:
        """Each weight's state of this name, which starts at zero."""
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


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
