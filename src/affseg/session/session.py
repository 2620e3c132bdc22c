"""One project with its data, its model and its jobs: all that a window needs, without a window."""

from __future__ import annotations

import contextlib
import gc
import importlib
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from affseg.annotation.pair import Pair
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.pipelines.datatypes import TrainingRequest, View
from affseg.pipelines.open_pairs import is_binary_mask, open_folders
from affseg.pipelines.project import (
    COPY_LIMIT,
    ProjectLock,
    TrainingData,
    back_up_loaded_model,
    new_painting,
    open_data,
    record_data,
    training_lock,
)
from affseg.progress import NO_MONITOR, CancelToken, Event, Monitor
from affseg.session.autosave import Autosave
from affseg.session.events import (
    Augmented,
    Checked,
    EngineReady,
    MaskFound,
    ModelReady,
    PaintingOpened,
    PairsOpened,
    Previewed,
)
from affseg.session.following import Followed, Follower
from affseg.session.jobs import Ended, Jobs
from affseg.session.model_in_use import ModelInUse
from affseg.session.preview import Preview
from affseg.session.results import Results
from affseg.settings.choices import THRESHOLD, Choices, parse_choices
from affseg.settings.defaults import StepTimes, default_effort
from affseg.settings.schema import Settings
from affseg.store import recent
from affseg.store.image import Image, ImageSpec, Labels, Raster
from affseg.store.project import Project
from affseg.training.control import TrainingControl
from affseg.training.events import Budget, Started

if TYPE_CHECKING:
    from affseg.inference.result import Segmentation
    from affseg.session.events import LoadedModel

Tasks = ModuleType

EFFORT = "network.effort"

_IMPORTING = threading.Lock()


class Session:
    """One thread calls the methods, none of which waits for work, and learns from `poll` what came of them."""

    def __init__(self, folder: Path | None = None) -> None:
        """Open the project in `folder`. Without one, a project starts in the user's data directory when needed."""
        self.project = project = Project(folder or recent.new_project_folder())
        project.check_parts()
        self._claim = ProjectLock(project)
        try:
            # Before reading, or the last strokes of a window that is just closing would be missed and overwritten.
            if folder:
                self.claim()
                project.reload()
            self.choices: Choices = parse_choices(project.manifest.choices)
            #: `given` has the pairs that are not painted in the project.
            self.paintings, self.given = open_data(project)
            self.classes = ClassLabels(project)
        except BaseException:
            self._claim.release()
            raise
        self._autosave = Autosave(project, self._claim, self.paintings, self.classes)
        self.device: str | None = None
        self.budget = Budget()
        self._step_times: StepTimes | None = None
        self.copy_limit: float = COPY_LIMIT
        #: The model whose weights a new network starts from, in the place of the project's own starting point.
        self.start: Path | None = None
        self.is_closed = False
        self.control = TrainingControl()
        self._pairs_in_training: Sequence[Pair] = ()
        self.jobs = Jobs()
        self.previewed: Segmentation | None = None
        #: The process, other than this window, that is training the project.
        self.other_trainer: str | None = None
        self._listeners: list[Callable[[str, Event], object]] = [self._follow]
        self.model = ModelInUse(self)
        self.preview = Preview(self.model.current, self.model.version)
        self.preview.threshold = self.choices.get(THRESHOLD)
        self.results = Results(self)
        self.jobs.start("autosave", self._autosave.run)
        self.follow_others()
        if project.exists:
            recent.remember(project.folder)
        if project.model_path.exists():
            self.load_model(project.model_path)

    @property
    def data(self) -> TrainingData:
        return TrainingData(
            [*(painting.pair for painting in self.paintings), *self.given.training], self.given.validation
        )

    @property
    def training_raws(self) -> list[Image]:
        """The images that training knows by their numbers. A running one keeps to those that it started with."""
        return [pair.raw for pair in (self._pairs_in_training if self.is_training else self.data.training)]

    @property
    def is_training(self) -> bool:
        return self.jobs.is_running("train")

    @property
    def training_blocker(self) -> str | None:
        """Why the project's network cannot be replaced or copied now."""
        if self.other_trainer:
            return f"This project is being trained by {self.other_trainer}. Wait for that to end."
        return "Stop training first." if self.is_training or self.jobs.is_running("pretrain") else None

    @property
    def trained(self) -> Settings | None:
        return self.model.trained

    @property
    def result(self) -> Segmentation | None:
        return self.results.current

    @property
    def has_model(self) -> bool:
        return self.model.version() is not None

    @property
    def default_effort(self) -> str:
        """The effort that suits the device and the time limit. A GPU counts once the labels have been checked."""
        return default_effort(self.budget.seconds, self._step_times)

    def warm_up(self) -> None:
        """Load torch ahead of need. This slows every other thread down, so a window should be drawn first."""
        if not self.is_closed:
            self.start_job("engine", lambda tasks, monitor: tasks.warm_up(self.device, monitor))

    def current_model(self) -> LoadedModel | None:
        """The weights that the preview shows and Segment uses, with the user's watershed. For a job to ask."""
        return self.model.current()

    def listen(self, listener: Callable[[str, Event], object]) -> None:
        """Have `poll` hand each event, with the kind of its job, to a controller."""
        self._listeners.append(listener)

    def poll(self) -> list[tuple[str, Event]]:
        events = self.jobs.poll()
        self.preview.turn = self.control.turn if self.is_training and not self.control.paused else None
        for kind, event in events:
            for listener in self._listeners:
                listener(kind, event)
        return events

    def claim(self) -> None:
        """Keep other windows out of the project. This comes before the first write."""
        self._claim.take()

    def follow_others(self) -> None:
        """From now on, tell of what other processes do to the project's network."""
        self.jobs.start("follow", Follower(self.project).run)

    def choose(self, choices: Choices) -> None:
        """Replace the user's choices. Those for the watershed act at once, the others when training next starts."""
        before, self.choices = self.choices.get(THRESHOLD), choices
        self._autosave.keep_choices(choices)
        self.preview.threshold = choices.get(THRESHOLD)
        if before is not None and THRESHOLD not in choices and (own := self.model.own_settings):
            self.model.threshold_resets += 1
            self.results.apply_threshold(own.segment.threshold)
        else:
            self.results.apply_threshold()

    def name(self, raster: Raster, name: str) -> None:
        """Have `raster` called so when the project is reopened."""
        if raster.source.path:
            self._autosave.keep_name(raster, name)
        else:
            raster.name, raster.layer_name = f"'{name}'", name

    def forget_start(self) -> None:
        """A new network is not to start from a model that was chosen or loaded."""
        self.start = None
        if loaded := self.project.manifest.loaded:
            self.project.update(loaded=loaded.model_copy(update={"is_start": False}))

    def check_labels(self) -> None:
        plan = TrainingRequest(self.data, self.choices, self.budget, self.device), self.trained
        self.start_job("check", lambda tasks, m: m.report(Checked(**vars(tasks.check_labels(*plan, m)))))

    def show_augmentation(self, seed: int) -> None:
        plan = TrainingRequest(self.data, self.choices, self.budget, self.device), self.trained
        self.start_job("augment", lambda tasks, m: m.report(Augmented(**vars(tasks.augment_patch(*plan, seed, m)))))

    def look_for_mask(self, labels: Labels | None) -> None:
        """Find out whether `labels` are a binary mask, which may take reading all of them."""
        self.jobs.start("mask", lambda m: m.report(MaskFound(labels)) if labels and is_binary_mask(labels) else None)

    def open_folders(self, raw: Path, labels: Path, options: ImageSpec, *, sparse: bool) -> None:
        """Open the pictures of two folders as independent images, paired by name."""
        work = partial(open_folders, raw, labels, options, sparse=sparse)
        self.jobs.start("folders", lambda monitor: monitor.report(PairsOpened(tuple(work(monitor)))))

    def start_annotating(self, raw: Image, start: Pair | None) -> None:
        """Make labels for `raw` in the project, which take the place of `start`. Any training is saved and ended."""
        if self.other_trainer:
            raise InputError(self.training_blocker)
        self.claim()
        self.jobs.cancel("train")
        painted = [painting.pair for painting in self.paintings]
        others: Sequence[Pair] = [pair for pair in self.given.training if pair is not start]

        def work(monitor: Monitor) -> None:
            self.project.update(choices=self.choices)
            painting = new_painting(self.project, raw, start, monitor)
            data = TrainingData([*painted, painting.pair, *others], self.given.validation)
            record_data(self.project, data, monitor, self.copy_limit)
            monitor.report(PaintingOpened(painting))

        self.jobs.start("annotate", work, after="train")

    def train(self) -> None:
        if self.is_training:
            return
        self.claim()
        for kind in ("check", "follow", "model"):
            self.jobs.cancel(kind)
        self.other_trainer = None
        self.control = control = TrainingControl()
        self._pairs_in_training = self.data.training
        self.model.path = self.project.model_path
        self.preview.allowance.hold(time.monotonic())
        arguments = self.data, self.choices, self.budget, self.device, self.copy_limit, tuple(self.paintings)
        has_steps = self.budget.steps is not None

        def work(tasks: Tasks, monitor: Monitor) -> None:
            from affseg.pipelines.train import train

            # A number of steps must give the weights that the command line gives, which takes the same threads.
            if not has_steps:
                tasks.leave_a_core()
            # A packed project has no spare yet, and the choice of a start may have changed since loading.
            back_up_loaded_model(self.project)
            request = TrainingRequest(*arguments, start=self.start, classes=self.classes)
            monitor.report(ModelReady(train(self.project, request, control, monitor)))

        self.start_job("train", work)

    def start_over(self) -> None:
        self.jobs.cancel("follow")
        try:
            with training_lock(self.project):
                self.project.archive_training()
        finally:
            self.follow_others()
        self.previewed = None
        self.model.forget()
        self.preview.forget()

    def load_model(self, path: Path) -> None:
        self.model.load(path)

    def look_at(self, view: View | None, *, preview: bool) -> None:
        """Say what the user sees: snapshots are taken near it, and if `preview`, it is segmented."""
        raws = self.training_raws
        self.control.focus = (raws.index(view.image), view.sample, view.box) if view and view.image in raws else None
        if (wanted := view if preview else None) != self.preview.view:
            self.preview.look_at(wanted)
            # A preview that failed, as on an image that the model cannot read, is tried again on another view.
            if wanted and not self.jobs.is_running("preview"):
                self.start_job("preview", lambda _, monitor: self.preview.run(monitor))

    def save_as(self, folder: Path) -> Path:
        """Copy the project, as it is now, to a folder that can then be opened."""
        self.project.check_copy(folder)
        # This is also the way out of a project that cannot be written to.
        with contextlib.suppress(OSError):
            if self.data.training:
                record_data(self.project, self.data, NO_MONITOR, self.copy_limit)
        copy = self._autosave.copy_to(folder)
        copy.update(choices=self.choices)
        return copy.folder

    def flush(self) -> None:
        self._autosave.flush()

    def check_saved(self) -> None:
        """Before leaving the project. Strokes that cannot be saved raise an InputError, but only the first time."""
        self._autosave.check_saved()

    def close(self) -> None:
        """Stop every job. Training saves a checkpoint first, and no stroke is lost that the disk will take."""
        self.is_closed = True
        try:
            # At once, since whoever tires of waiting for the jobs may kill the process.
            self._autosave.finish()
        finally:
            self.jobs.close()
            self._claim.release()

    def start_job(
        self, kind: str, work: Callable[[Tasks, Monitor], object], token: CancelToken | None = None, after: str = ""
    ) -> None:
        """Start a job that needs torch, which is loaded in its thread so that the window never waits for it."""

        def with_tasks(monitor: Monitor) -> None:
            # Two threads that import torch at once can deadlock.
            with _IMPORTING:
                tasks = importlib.import_module("affseg.session.tasks")
            work(tasks, monitor)

        self.jobs.start(kind, with_tasks, token, after=after)

    def _follow(self, kind: str, event: Event) -> None:
        project = self.project
        match event:
            case EngineReady(devices, asked=asked) if self.device and self.device not in devices:
                self.device = asked
            case Checked(step_times=times):
                self._step_times = times
            case Ended() if kind == "engine":
                # Loading torch makes a full collection due, which would otherwise freeze a stroke later on.
                gc.collect()
            case Started():
                recent.remember(project.folder)
            case PaintingOpened(painting):
                self.paintings.append(painting)
                recent.remember(project.folder)
            case Previewed(segmentation):
                self.previewed = segmentation
            case Followed(trainer):
                self.other_trainer = trainer
                if project.exists and self._autosave.choices is None:
                    with contextlib.suppress(InputError):
                        self.choices = parse_choices(project.manifest.choices)
            case Ended() if kind == "train":
                self.follow_others()
