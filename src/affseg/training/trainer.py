"""The one object that changes weights, a step at a time."""

import contextlib
import copy
import math
import threading
from collections.abc import Mapping

import torch
from torch import Tensor

from affseg.errors import TrainingError
from affseg.geometry import format_shape, round_up
from affseg.network import unet
from affseg.network.devices import fast_dtype, is_out_of_memory, on_device
from affseg.network.losses import total_loss
from affseg.network.model import Model, ModelInfo
from affseg.progress import Watcher
from affseg.settings import layout
from affseg.settings.choices import apply
from affseg.settings.schema import Settings, TrainingSettings
from affseg.training.batches import Batches
from affseg.training.muon import Muon
from affseg.training.profile import Profile
from affseg.training.sampler import Sampler

_WARM_UP_STEPS = 10
_FINAL_RATE = 0.01
_SHORTEST_MEMORY = 200


class Trainer:
    def __init__(self, info: ModelInfo, sampler: Sampler, device: torch.device, watcher: Watcher) -> None:
        self.info, self.device, self._sampler, self._watcher = info, device, sampler, watcher
        self.steps = self._averaged_from = 0
        self.learning_rate = 0.0
        settings = info.settings
        self.network = on_device(unet.initialised(settings, info.channels), device, settings.ndim)
        self._averaged = copy.deepcopy(self.network).requires_grad_(False)
        self._averaging = threading.Lock()
        self._live, self._mean = (list(network.state_dict().values()) for network in (self.network, self._averaged))
        self._optimiser = _make_optimiser(self.network, settings.training, device)
        self._dtype = fast_dtype(device) if settings.training.mixed_precision else None
        self._scaler = torch.amp.GradScaler("cuda", enabled=self._dtype == torch.float16)
        self.profile = Profile(device)
        self._batches = Batches(sampler, settings, device, self.profile)

    @property
    def settings(self) -> Settings:
        return self.info.settings

    def step(self, budget_used: float | None = None, *, is_timed: bool = False) -> Tensor:
        """Update the weights once. The loss stays on the device, so that a GPU need not be waited for."""
        options = self.settings.training
        self.profile.begin_step()
        self.learning_rate = learning_rate(options, self.steps, budget_used, is_timed=is_timed)
        for group in self._optimiser.param_groups:
            group["lr"] = self.learning_rate
        while (loss := self._gradients()) is None:
            self._shrink()
        with self.profile.part("update"), self._averaging:
            self._scaler.step(self._optimiser)
            self._scaler.update()
            torch._foreach_lerp_(
                self._mean, self._live, 1 / (1 + options.averaging * (self.steps - self._averaged_from))
            )
            self.steps += 1
        return loss

    def freeze(self) -> Model:
        """A copy of the averaged weights. Any thread may ask for one."""
        with self._averaging:
            weights = {name: tensor.clone() for name, tensor in self._averaged.state_dict().items()}
            info = self.info.model_copy(update={"step": self.steps})
        return Model(info, weights, self.device)

    def change(self, choices: Mapping[str, object]) -> None:
        """Go on with other settings for the data path or the watershed."""
        self.info = self.info.model_copy(update={"settings": apply(self.settings, choices)})
        self._batches.close()
        self._batches = Batches(self._sampler, self.settings, self.device, self.profile)

    def shorten_memory(self) -> None:
        """Average as if training had only just begun, so that the model soon shows what new labels teach."""
        self._averaged_from = max(self.steps - _SHORTEST_MEMORY, 0)

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.sum() for tensor in self._live]).isfinite().all())

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, with flat names."""
        tensors = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        tensors |= {f"averaged.{name}": tensor for name, tensor in self._averaged.state_dict().items()}
        for index, moments in self._optimiser.state_dict()["state"].items():
            tensors |= {f"{self.settings.training.optimiser}.{index}.{key}": value for key, value in moments.items()}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor], steps: int) -> None:
        """Go on from a `state`. If another kind of optimiser made it, this one starts afresh."""

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.partition(".")[2]: t for name, t in tensors.items() if name.partition(".")[0] == prefix}

        self.network.load_state_dict(part("network"))
        self._averaged.load_state_dict(part("averaged"))
        parameters = [parameter for group in self._optimiser.param_groups for parameter in group["params"]]
        state = self._optimiser.state_dict()
        for name, tensor in part(self.settings.training.optimiser).items():
            index, _, key = name.partition(".")
            # Fused optimisers pair moments with weights by their place in memory, so the layouts must agree.
            laid_out = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.ndim else tensor
            state["state"].setdefault(int(index), {})[key] = laid_out
        self._optimiser.load_state_dict(state)
        self.steps = steps

    def close(self) -> None:
        self._batches.close()

    def _gradients(self) -> Tensor | None:
        """Compute the gradients of one step, and return its loss; None if memory ran out."""
        settings, count = self.settings, self.settings.training.accumulate
        self._optimiser.zero_grad()
        losses = []
        try:
            for part in range(count):
                raw, targets = self._batches.get(self.steps * count + part)
                with self.profile.part("forward"):
                    with torch.autocast(self.device.type, self._dtype) if self._dtype else contextlib.nullcontext():
                        outputs = self.network(raw)
                    loss = total_loss(outputs[0], outputs[1], targets, settings) / count
                with self.profile.part("backward"):
                    self._scaler.scale(loss).backward()
                losses.append(loss.detach())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        return torch.stack(losses).sum()

    def _shrink(self) -> None:
        options = self.settings.training
        if options.batch > 1:
            batch = options.batch // 2
            self.change({"training.batch": batch, "training.accumulate": min(2 * options.accumulate, 256)})
            self._watcher.notice(f"The device ran out of memory, so training goes on with batches of {batch}.")
            return
        limits = zip(
            options.patch, layout.stride(self.settings.network), layout.smallest_patch(self.settings), strict=True
        )
        patch = tuple(max(round_up(size / 2, multiple), least) for size, multiple, least in limits)
        if patch == options.patch:
            raise TrainingError(
                "The device ran out of memory even for the smallest patch. "
                "Close other programs, choose a narrower network, or train on the CPU."
            )
        self.change({"training.patch": patch})
        self._watcher.notice(
            f"The device ran out of memory, so training goes on with patches of {format_shape(patch)}."
        )


def learning_rate(options: TrainingSettings, step: int, budget_used: float | None, *, is_timed: bool = False) -> float:
    """The rate at `step`. `budget_used` runs from 0 to 1, and is None for training without an end.

    Only a budget that `is_timed` cools down, so that a number of steps gives the same weights in one run as in two.
    """
    along = min(step / options.decay_steps if budget_used is None else budget_used, 1.0)
    factor = {
        "constant": min(max((1 - along) / options.cooldown, _FINAL_RATE), 1) if is_timed and options.cooldown else 1,
        "cosine": _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * along)) / 2,
        "exponential": _FINAL_RATE**along,
    }[options.schedule]
    return options.learning_rate * factor * min((step + 1) / _WARM_UP_STEPS, 1.0)


def _make_optimiser(network: unet.UNet, options: TrainingSettings, device: torch.device) -> torch.optim.Optimizer:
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
