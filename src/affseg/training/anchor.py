"""Weight interpolation (WiSE-FT, Wortsman et al. 2022): few labels move a model only part of the way from its start.

A network that is fine-tuned on a few corrections forgets much of what it had right. On the straight line from its first
weights to its present ones, it learns the corrections well before it forgets.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from affseg.training.checkpoints import join_parts, part_of

#: The shares of the way that are tried.
SHARES = (0.25, 0.4, 0.55, 0.75, 1.0)
#: With one labelled object, the whole way must lower the loss by this much. It falls with the root of their number.
_PENALTY = 2.6

Weights = Mapping[str, Tensor]


class Anchor:
    """The weights that training began with, and the share of the way from them that the labels have earned."""

    def __init__(self, start: Weights) -> None:
        self._start = {name: tensor.clone() for name, tensor in start.items()}
        #: For each of the `SHARES`, the moving average of its loss and penalty.
        self._costs = torch.zeros(len(SHARES))

    @classmethod
    def restored(cls, state: Weights, device: torch.device) -> "Anchor":
        anchor = cls({name: tensor.to(device) for name, tensor in part_of(state, "start").items()})
        anchor._costs.copy_(state["costs"])
        return anchor

    def state(self) -> dict[str, Tensor]:
        return join_parts({"start": self._start}) | {"costs": self._costs}

    @property
    def share(self) -> float:
        return SHARES[int(self._costs.argmin())]

    def interpolate(self, weights: Weights, share: float) -> dict[str, Tensor]:
        """New tensors that lie this `share` of the way from the start to `weights`."""
        return {name: torch.lerp(tensor, self._start[name], 1 - share) for name, tensor in weights.items()}

    def weigh(self, weights: Weights, loss_of: Callable[[Weights], float], objects: int) -> None:
        """Try each share of the way to `weights`. With more labelled `objects`, a smaller gain is enough."""
        penalty = _PENALTY / math.sqrt(max(objects, 1))
        costs = [loss_of(self.interpolate(weights, share)) + penalty * share**2 for share in SHARES]
        self._costs = (self._costs + torch.tensor(costs)) / 2
