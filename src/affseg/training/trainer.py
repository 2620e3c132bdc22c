"""The trainer: the one object that changes weights, a step at a time."""

import contextlib
import copy
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from affseg.errors import InputError, TrainingError, is_out_of_memory
from affseg.geometry import format_shape, round_up
from affseg.network import unet
from affseg.network.device_lock import exclusive
from affseg.network.devices import fast_dtype, on_device
from affseg.network.model import DotInfo, Model, ModelInfo
from affseg.network.outputs import CLASS_HEAD, DENSITY_HEAD, Head
from affseg.network.transfer import InitialWeights, layer_of, transfer
from affseg.ops.dots import DEFAULT_THRESHOLD
from affseg.progress import Monitor
from affseg.settings import layout
from affseg.settings.choices import Choices, apply
from affseg.settings.schema import MAX_BATCHES, Settings
from affseg.training.anchor import Anchor, Weights
from affseg.training.checkpoints import join_parts, part_of
from affseg.training.class_training_set import ClassTrainingSet
from affseg.training.distributed import SINGLE_PROCESS, ProcessGroup
from affseg.training.dot_training_set import DotTrainingSet
from affseg.training.objectives import (
    AffinityObjective,
    ClassObjective,
    DensityObjective,
    GeneralStartObjective,
    Objective,
    SummedLoss,
)
from affseg.training.optimisers import learning_rate, make_optimiser, moments_of, restore_moments, update_ema
from affseg.training.pretraining.tasks import PRETEXTS
from affseg.training.profile import Profile
from affseg.training.sampler import Sampler

#: After an edit, that share is of no more steps than these.
_EMA_STEPS_AFTER_EDIT = 200
#: Weights that learn stay far below this.
_MAX_WEIGHT = 1e4


class Trainer:
    """A network in training, and the EMA of its weights. That is the model, unless an `Anchor` holds it back."""

    def __init__(
        self,
        info: ModelInfo,
        sampler: Sampler,
        device: torch.device,
        monitor: Monitor,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.info, self.device, self.sampler = info, device, sampler
        self._monitor, self._process_group = monitor, process_group
        self.steps = self._ema_start = 0
        self.learning_rate = 0.0
        self._ema_lock = threading.Lock()
        self._build_network()
        self.anchor: Anchor | None = None
        self._dtype = fast_dtype(device) if info.settings.training.mixed_precision else None
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self.profile = Profile(device)
        self._classes: ClassTrainingSet | None = None
        self._dots: DotTrainingSet | None = None
        #: Each step sums their losses.
        self.objectives: list[Objective] = []
        #: Each objective, with the raw and targets that it gave for the last step.
        self.last_batches: list[tuple[Objective, Tensor, Any]] = []
        self._renew_objectives()

    @property
    def settings(self) -> Settings:
        return self.info.settings

    def step(self, budget_used: float | None = None, *, is_timed: bool = False) -> Tensor:
        """Update the weights once. The loss stays on the device."""
        rate = learning_rate(self.settings.training, self.steps, budget_used, is_timed=is_timed)
        self._process_group.broadcast_rate(rate)
        return self._update(rate)

    def follow(self) -> None:
        """Take every step that the main process takes, until it has finished."""
        while (rate := self._process_group.broadcast_rate()) is not None:
            self._update(rate)

    def start_from(self, weights: Mapping[str, Tensor], *, is_anchored: bool = False) -> None:
        for network in (self.network, self._ema):
            network.load_state_dict(weights)
        self.anchor = Anchor(self._ema.state_dict()) if is_anchored else None

    @torch.no_grad()
    def weigh_anchor(self, objects: int) -> None:
        """Judge on the last batch how far from its start the model should go, for so many labelled `objects`."""
        if not (self.anchor and self.last_batches):
            return
        objective, raw, targets = self.last_batches[0]
        network = self.freeze().network

        def loss_of(weights: Weights) -> float:
            network.load_state_dict(weights)
            return float(objective.loss(network, raw, targets))

        self.anchor.weigh(self._ema.state_dict(), loss_of, objects)

    def teach_classes(self, classes: ClassTrainingSet | None) -> None:
        """Train on these classes too. A class that the network knows by name keeps its weights."""
        self._classes = classes
        names = tuple(classes.active.values()) if classes else ()
        if names != self.info.classes:
            self._change_head(CLASS_HEAD, self.info.model_copy(update={"classes": names}))
        self._renew_objectives()

    def teach_dots(self, dots: DotTrainingSet, *, counts_only: bool = False) -> None:
        """Train on these dots: alone, or beside the objects, in which case there is a density only while they last."""
        self._dots = dots
        wanted = None
        if dots.is_active or counts_only:
            threshold = self.info.dots.threshold if self.info.dots else DEFAULT_THRESHOLD
            wanted = DotInfo(sigma=dots.survey.sigma, threshold=threshold, counts_only=counts_only)
        info = self.info.model_copy(update={"dots": wanted})
        if info.can_count != self.info.can_count:
            self._change_head(DENSITY_HEAD, info)
        self.info = info
        if counts_only:
            self.sampler = dots.sampler
        self._renew_objectives()

    def set_peak_threshold(self, threshold: float) -> None:
        assert self.info.dots
        self.info = self.info.model_copy(update={"dots": self.info.dots.model_copy(update={"threshold": threshold})})

    def freeze(self) -> Model:
        """A copy of the model as it is now. Any thread may ask for one."""
        with exclusive(self.device), self._ema_lock:
            if self.anchor:
                weights = self.anchor.interpolate(self._ema.state_dict(), self.anchor.share)
            else:
                weights = {name: tensor.clone() for name, tensor in self._ema.state_dict().items()}
            info = self.info.model_copy(update={"step": self.steps})
        return Model(info, weights, self.device)

    def change(self, choices: Mapping[str, object]) -> None:
        """Continue with other settings for the data path or the watershed."""
        self.info = self.info.model_copy(update={"settings": apply(self.settings, choices)})
        # Every validation tunes the watershed, which is no reason to send the data to the device again.
        if not all(key.startswith("segment.") for key in choices):
            self._renew_objectives()

    def reset_ema_window(self) -> None:
        """Shorten the EMA window, so that the model soon shows what new labels teach."""
        self._ema_start = max(self.steps - _EMA_STEPS_AFTER_EDIT, 0)

    def has_exploded(self) -> bool:
        """Whether any weight is NaN, or on its way there."""
        return not (torch.stack([tensor.abs().max() for tensor in self._weights]) < _MAX_WEIGHT).all()

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, with flat names."""
        weights = {"network": self.network.state_dict(), "averaged": self._ema.state_dict()}
        if self.anchor:
            weights["anchor"] = self.anchor.state()
        return join_parts({**weights, self.settings.training.optimiser: moments_of(self._optimiser)})

    def restore(self, tensors: Mapping[str, Tensor], steps: int) -> None:
        """Resume from a `state`. If another kind of optimiser made it, this one starts afresh."""
        try:
            self.network.load_state_dict(part_of(tensors, "network"))
            self._ema.load_state_dict(part_of(tensors, "averaged"))
            restore_moments(self._optimiser, part_of(tensors, self.settings.training.optimiser))
            if anchor := part_of(tensors, "anchor"):
                self.anchor = Anchor.restored(anchor, self.device)
        except (RuntimeError, ValueError, LookupError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The checkpoint of step {steps} does not fit the network that it describes. "
                "Delete it from the project's checkpoints, or start training over."
            ) from error
        self.steps = steps

    def close(self) -> None:
        """Stop prefetching, and release the data on the device."""
        self.last_batches = []
        while self.objectives:
            self.objectives.pop().close()

    def _build_network(self) -> None:
        info, settings = self.info, self.settings
        self.network = on_device(unet.initialised(settings, info.channels, info.outputs), self.device, settings.ndim)
        if settings.training.freeze_encoder:
            self.network.freeze_encoder()
        self._ema = copy.deepcopy(self.network).requires_grad_(False)
        self._weights = list(self.network.state_dict().values())
        self._ema_weights = list(self._ema.state_dict().values())
        self._optimiser = make_optimiser(self.network, settings.training, self.device)
        # Made at the first step, which all processes of the group reach together.
        self._loss: nn.Module | None = None

    def _change_head(self, head: Head, info: ModelInfo) -> None:
        """Continue with the network of `info`, which differs from this one only in `head`."""
        with self._ema_lock:
            # The start has no such head.
            self.anchor = None
            before = [InitialWeights("", network.state_dict(), self.info) for network in (self.network, self._ema)]
            self.info = info
            self._build_network()
            for network, start in zip((self.network, self._ema), before, strict=True):
                # Whatever is not in use yet, such as the descriptors' head, also stays as it was.
                body = {name: t for name, t in start.weights.items() if layer_of(name) != head.layer}
                network.load_state_dict(transfer(start, info).weights | body)

    def _renew_objectives(self) -> None:
        self.close()
        settings = apply(self.settings, {"training.seed": self._process_group.own_seed(self.settings.training.seed)})
        supervised = GeneralStartObjective if self.info.started_from_general else AffinityObjective
        objective = PRETEXTS[self.info.pretraining] if self.info.pretraining else supervised
        if self.info.can_segment or self.info.pretraining:
            self.objectives.append(objective(self.sampler, settings, self.device, self.profile))
        classes = self._classes
        if classes and classes.active:
            self.objectives.append(
                ClassObjective(classes.sampler, classes.channel_lut, settings, self.device, self.profile)
            )
        if self._dots and self._dots.is_active:
            self.objectives.append(DensityObjective(self._dots.sampler, settings, self.device, self.profile))

    def _update(self, rate: float) -> Tensor:
        self.profile.begin_step()
        self.learning_rate = rate
        for group in self._optimiser.param_groups:
            group["lr"] = rate
        loss = self._finite_gradients()
        with self.profile.part("update"), self._ema_lock:
            self._scaler.step(self._optimiser)  # type: ignore[arg-type]
            self._scaler.update()
            update_ema(self._ema_weights, self._weights, self.steps - self._ema_start)
            self.steps += 1
        return loss

    def _finite_gradients(self) -> Tensor:
        """As `_gradients`, but a step that fails in 16 bits is taken again before it can spoil the weights."""
        loss = self._gradients()
        # The gradients are the same in all processes of the group, so all decide alike.
        while self._dtype and not self._are_gradients_finite():
            scale = self._scaler.get_scale()
            if scale <= 1:
                return self._gradients_in_float32()
            # float16 overflows while the loss is scaled too far up, which is no fault.
            self._scaler.update(scale / 2)
            loss = self._gradients()
        return loss

    def _gradients_in_float32(self) -> Tensor:
        self._dtype, self._scaler = None, torch.amp.GradScaler(self.device.type, enabled=False)
        loss = self._gradients()
        # Otherwise precision was not the cause, and the run will stop with the real one.
        if self._are_gradients_finite():
            self.change({"training.mixed_precision": False})
            self._monitor.notice(
                "16-bit numbers gave NaN on this device, so training continues in float32 "
                "(training.mixed_precision is now off)."
            )
        return loss

    def _are_gradients_finite(self) -> bool:
        gradients = [weight.grad for weight in self.network.parameters() if weight.grad is not None]
        return bool(torch.stack(torch._foreach_norm(gradients)).isfinite().all())

    def _gradients(self) -> Tensor:
        """Compute the gradients of one step, with less at once if memory runs out, and return its loss."""
        while (loss := self._gradients_if_they_fit()) is None:
            self._reduce_memory()
        return loss

    def _gradients_if_they_fit(self) -> Tensor | None:
        count = self.settings.training.accumulate
        self._optimiser.zero_grad()
        try:
            return torch.stack([self._backward(self.steps * count + part, count) for part in range(count)]).sum()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _backward(self, number: int, count: int) -> Tensor:
        """Add the gradients of a batch, one of the `count` that make a step."""
        if self._loss is None:
            is_head_idle = not all(output.is_trained for output in self.info.outputs)
            self._loss = self._process_group.averaging_gradients(
                SummedLoss(self.network), has_idle_weights=is_head_idle
            )
        self.last_batches.clear()
        self.last_batches = batches = [(objective, *objective.get(number)) for objective in self.objectives]
        with self._process_group.exchanging(self._loss, now=(number + 1) % count == 0):
            precision = torch.autocast(self.device.type, self._dtype) if self._dtype else contextlib.nullcontext()
            with self.profile.part("forward"), precision:
                loss = self._loss(batches) / count
            with self.profile.part("backward"):
                self._scaler.scale(loss).backward()
        return loss.detach()

    def _reduce_memory(self) -> None:
        if self._process_group.size > 1:
            # The others are waiting for this step's gradients, and cannot be told to begin it again.
            raise TrainingError("The device ran out of memory. Lower training.batch or training.patch, and resume.")
        choices, description = _needing_less_memory(self.settings)
        self.change(choices)
        self._monitor.notice(f"The device ran out of memory, so training continues with {description}.")


def _needing_less_memory(settings: Settings) -> tuple[Choices, str]:
    """Settings that need less memory, and their description: half the batch twice as often, or a smaller patch."""
    options = settings.training
    if batch := options.batch // 2:
        accumulate = min(2 * options.accumulate, MAX_BATCHES)
        return {"training.batch": batch, "training.accumulate": accumulate}, f"batches of {batch}"
    limits = zip(options.patch, layout.stride(settings.network), layout.smallest_patch(settings), strict=True)
    patch = tuple(max(round_up(size / 2, multiple), least) for size, multiple, least in limits)
    if patch == options.patch:
        raise TrainingError(
            "The device ran out of memory even for the smallest patch. "
            "Close other programs, choose a narrower network, or train on the CPU."
        )
    return {"training.patch": patch}, f"patches of {format_shape(patch)}"
