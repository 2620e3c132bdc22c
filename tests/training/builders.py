"""The parts of training, put together as a job does, on small simulated data."""

import numpy as np
import torch

from affseg.annotation.pair import Pair
from affseg.network.model import ModelInfo
from affseg.pipelines.datatypes import TrainingData, TrainingRequest
from affseg.pipelines.train import train
from affseg.progress import NO_MONITOR, CancelToken, Monitor
from affseg.settings.choices import apply, parse_choices
from affseg.settings.defaults import choose_settings
from affseg.settings.schema import Settings
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project
from affseg.training.checkpoints import last_checkpoint
from affseg.training.control import TrainingControl
from affseg.training.events import Budget, Stepped
from affseg.training.objectives import Batches
from affseg.training.trainer import Trainer
from affseg.training.training_set import Surveys, TrainingSet

from helpers import TINY, cells

#: Quick, and the same on every processor.
QUICK = TINY | {"training.mixed_precision": False}


def image_of(raw, axes=None):
    return as_image(raw, ImageSpec(axes=axes or "zyx"[-raw.ndim :]))


def pair_of(raw, labels, mask=None, *, sparse=False, axes=None):
    image = image_of(raw, axes)
    mask = None if mask is None else as_labels(mask, like=image)
    return Pair(image, as_labels(labels, like=image), mask, sparse=sparse)


def dense(specimen=None):
    specimen = specimen or cells()
    return pair_of(specimen.raw, specimen.labels)


def discs(shape=(256, 256), spacing=32, radius=9):
    """Raw and labels of a lattice of bright discs, numbered from 1 in reading order."""
    y, x = np.indices(shape)
    inside = np.hypot(y % spacing - spacing // 2, x % spacing - spacing // 2) <= radius
    labels = (inside * (y // spacing * (shape[1] // spacing) + x // spacing + 1)).astype(np.uint32)
    return (inside + np.random.default_rng(0).normal(0, 0.1, shape)).astype(np.float32), labels


def training_set_of(pair, choices=None):
    surveys = Surveys([pair], (), NO_MONITOR)
    settings = choose_settings(surveys.facts, parse_choices(QUICK | (choices or {})))
    return TrainingSet(surveys, settings, None, choices or (), NO_MONITOR), settings


def drawn_codes(sampler, count):
    """The codes of `count` patches of 48 x 48, without augmentation, as training draws them."""
    unwarped = {f"augment.{name}": False for name in ("rotation", "zoom", "elastic")}
    settings = apply(Settings(), unwarped | {"training.patch": (48, 48), "training.batch": 1})
    return Batches(sampler, settings, torch.device("cpu")).crops(0, count)[1]


def trainer_of(pair, choices=None, device="cpu", monitor=NO_MONITOR):
    training_set, settings = training_set_of(pair, choices)
    info = ModelInfo(settings=settings, channels=pair.raw.channels, voxel_size=pair.raw.voxel_size)
    return Trainer(info, training_set.sampler, torch.device(device), monitor)


class RecordedTraining:
    """A training run in this thread. `react` is called with each event, and may paint or give commands to `control`."""

    def __init__(self, folder, pair=None, choices=None, *, steps=None, seconds=None, validation=(), **request):
        self.project, self.control, self.events = Project(folder), TrainingControl(), []
        data, choices = TrainingData([pair or dense()], validation), parse_choices(QUICK | (choices or {}))
        self.request = TrainingRequest(data, choices, Budget(seconds, steps), "cpu", **request)
        self.token = CancelToken()

    def run(self, react=lambda event: None):
        self._react = react
        self.model = train(self.project, self.request, self.control, Monitor(self._record, self.token))
        return self

    def events_of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def checkpoint(self):
        return last_checkpoint(self.project.checkpoints, NO_MONITOR)

    def _record(self, event):
        self.events.append(event)
        self._react(event)


def at_step(step, action):
    """For `RecordedTraining.run`, if every step is reported."""
    return lambda event: isinstance(event, Stepped) and event.point.step == step and action()


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
