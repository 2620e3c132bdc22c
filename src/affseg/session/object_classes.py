"""Classes of the result's objects: each click is saved at once, and the classes follow in the background."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from psygnal import Signal

from affseg.analysis.classes.examples import ClassExamples, ClassFiles, Classified, Click
from affseg.analysis.correcting.corrected import Corrected
from affseg.errors import InputError
from affseg.geometry import Shape
from affseg.pipelines.project import ProjectLock
from affseg.progress import Monitor
from affseg.session.jobs import Ended, Job, JobQueue, Policy, Work
from affseg.session.objects import ObjectController
from affseg.session.results import ResultController
from affseg.session.settings import UserSettings
from affseg.store.project import Project

if TYPE_CHECKING:
    from affseg.analysis.classes.updater import ClassUpdater


class ObjectClassController:
    #: The new value of `classified`.
    changed = Signal(object)

    def __init__(
        self,
        project: Project,
        lock: ProjectLock,
        jobs: JobQueue,
        settings: UserSettings,
        results: ResultController,
        objects: ObjectController,
    ) -> None:
        self._lock = lock
        self._settings = settings
        self._results = results
        self._objects = objects
        self._files = ClassFiles(project)
        self._worker = _ClassWorker(self._files)
        self._is_halted = False
        #: Why the saved clicks cannot be used. They are then left as they are.
        self.fault: str | None = None
        self.examples = ClassExamples()
        try:
            self.examples = self._files.read_examples()
        except InputError as error:
            self.fault = str(error)
        self.classified: Classified | None = None
        self.job: Job[Classified] = Job(jobs, "object-classes", self._take, policy=Policy.COALESCE, needs_torch=True)
        self.job.ended.connect(self._halt_on_failure)
        results.replaced.connect(self._forget)
        objects.result_changed.connect(self._classify)

    @property
    def is_busy(self) -> bool:
        return self.job.is_running

    @property
    def clicks_here(self) -> list[Click]:
        """The clicks on the image of the result."""
        return [click for click in self.examples.clicks if click.image == self._image]

    def add_class(self, name: str) -> None:
        self._change(lambda examples: examples.with_class(name))

    def remove_class(self, name: str) -> None:
        self._change(lambda examples: examples.without_class(name))

    def use_network(self, network: str | None) -> None:
        """Describe objects by a ResNet or a DINOv2, from the hub or a folder; or with None by the result's encoder."""
        self.job.cancel()
        self._change(lambda examples: examples.model_copy(update={"network": network}))

    def click(self, sample: int, point: Shape, name: str) -> None:
        """Make the object at `point`, a voxel of the corrected objects, an example of a class; or no longer one."""
        corrected = self._objects.result
        label = corrected.object_at(sample, point) if corrected else 0
        if not (corrected and label):
            raise InputError("There is no object here. Click inside one.")
        origin = corrected.segmentation.box.start
        bounds = corrected.locate(label)[1].shift(origin)
        near = (click for click in self.clicks_here if click.sample == sample and bounds.contains(click.voxel))
        on_same_object = [click for click in near if click.object_in(corrected) == label]
        click = Click(image=self._image, sample=sample, voxel=tuple(np.add(point, origin).tolist()), name=name)
        self._change(lambda examples: examples.with_click(click, on_same_object))

    def cancel(self) -> None:
        """Stop until the user next changes something about the classes."""
        self._is_halted = True
        self.job.cancel()

    @property
    def _image(self) -> str:
        """The results of one image share a folder, whose name stays the same when the project is reopened."""
        folder = self._results.folder
        return folder.parent.name if folder else ""

    def _change(self, change: Callable[[ClassExamples], ClassExamples]) -> None:
        if self.fault:
            raise InputError(self.fault)
        examples = change(self.examples)
        self._lock.take()
        self._files.write_examples(examples)
        self.examples = examples
        self._is_halted = False
        self._classify()

    def _classify(self) -> None:
        self.job.schedule(self._prepare)

    def _prepare(self) -> Work[Classified] | None:
        corrected, folder = self._objects.result, self._results.folder
        if self._is_halted or not (corrected and folder) or not (self.examples.names or self.classified):
            return None
        return partial(self._worker.classify, corrected, folder, self.examples, self._settings.device)

    def _take(self, classified: Classified | None) -> None:
        self.classified = classified
        self.changed.emit(classified)

    def _halt_on_failure(self, event: Ended) -> None:
        # A network that cannot be loaded would fail again after every correction.
        if event.error and not self.job.is_running:
            self._is_halted = True

    def _forget(self) -> None:
        self.job.discard()
        self._is_halted = False
        self._take(None)


class _ClassWorker:
    """Keeps the objects' features from one piece of work to the next. The session's thread never uses it."""

    def __init__(self, files: ClassFiles) -> None:
        self._files = files
        self._updater: ClassUpdater | None = None

    def classify(
        self, corrected: Corrected, folder: Path, examples: ClassExamples, device_name: str | None, monitor: Monitor
    ) -> Classified:
        from affseg.analysis.classes.updater import ClassUpdater
        from affseg.pipelines.devices import choose_device

        updater, device = self._updater, choose_device(device_name)
        if not updater or (updater.result, updater.network, updater.device) != (folder, examples.network, device):
            self._updater = updater = ClassUpdater(self._files, folder, corrected.segmentation.image, examples, device)
        return updater.classify(corrected, examples, folder.parent.name, monitor)
