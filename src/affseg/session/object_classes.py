"""Classes of the result's objects: each click is saved at once, and the classes follow in the background."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from affseg.analysis.classes.examples import ClassExamples, ClassFiles, Classified, Click
from affseg.errors import InputError
from affseg.geometry import Box, Shape
from affseg.progress import Event, Monitor
from affseg.session.events import Segmented
from affseg.session.jobs import Ended
from affseg.session.review import Edited, Review

if TYPE_CHECKING:
    from affseg.analysis.classes.updater import ClassUpdater
    from affseg.session.session import Session

CLASSIFYING = "object classes"


@dataclass(frozen=True)
class ObjectsClassified(Event):
    classified: Classified


class ObjectClasses:
    """For the workbench's own thread."""

    def __init__(self, session: Session, review: Review) -> None:
        self._session, self._review, self._files = session, review, ClassFiles(session.project)
        #: Why the saved clicks cannot be used. They are then left as they are.
        self.fault: str | None = None
        try:
            self.lessons = self._files.read_examples()
        except InputError as error:
            self.lessons, self.fault = ClassExamples(), str(error)
        self.classified: Classified | None = None
        self._is_due = self._is_halted = False
        # This belongs to the job that is running.
        self._teacher: ClassUpdater | None = None
        session.listen(self._follow)

    @property
    def is_busy(self) -> bool:
        return self._session.jobs.is_running(CLASSIFYING)

    @property
    def clicks_here(self) -> list[Click]:
        """Those on the image of the result."""
        return [click for click in self.lessons.clicks if click.image == self._image]

    def add_class(self, name: str) -> None:
        self._change(lambda lessons: lessons.with_class(name))

    def remove_class(self, name: str) -> None:
        self._change(lambda lessons: lessons.without_class(name))

    def use_network(self, network: str | None) -> None:
        """The hub's name or the folder of a ResNet or a DINOv2; or None for the encoder that made the result."""
        self._session.jobs.cancel(CLASSIFYING)
        self._change(lambda lessons: lessons.model_copy(update={"network": network}))

    def click(self, sample: int, point: Shape, name: str) -> None:
        """Make the object at `point`, a voxel of the corrected objects, an example of a class; or no longer one."""
        if not ((now := self._review.current) and (label := now.object_at(sample, point))):
            raise InputError("There is no object here. Click inside one.")
        origin = now.segmentation.box.start
        around, one_voxel = now.locate(label)[1].shift(origin), (1,) * len(point)
        near = (c for c in self.clicks_here if c.sample == sample and (Box.at(c.voxel, one_voxel) & around).size)
        on_same_object = [click for click in near if click.object_in(now) == label]
        click = Click(image=self._image, sample=sample, voxel=tuple(np.add(point, origin).tolist()), name=name)
        self._change(lambda lessons: lessons.with_click(click, on_same_object))

    def cancel(self) -> None:
        """Stop until the user next changes something about the classes."""
        self._is_halted = True
        self._session.jobs.cancel(CLASSIFYING)

    @property
    def _image(self) -> str:
        """The results of one image share a folder, whose name stays the same from one session to the next."""
        folder = self._session.results.folder
        return folder.parent.name if folder else ""

    def _change(self, change: Callable[[ClassExamples], ClassExamples]) -> None:
        if self.fault:
            raise InputError(self.fault)
        lessons = change(self.lessons)
        self._session.claim()
        self._files.write_examples(lessons)
        self.lessons, self._is_due, self._is_halted = lessons, True, False
        self._start_if_due()

    def _start_if_due(self) -> None:
        session, now, lessons, image = self._session, self._review.current, self.lessons, self._image
        folder, device_name = session.results.folder, session.device
        if not (self._is_due and now and folder) or self._is_halted or self.is_busy or session.is_closed:
            return
        if not (lessons.names or self.classified):
            return

        def work(_: object, monitor: Monitor) -> None:
            from affseg.analysis.classes.updater import ClassUpdater
            from affseg.pipelines.devices import choose_device

            teacher, device = self._teacher, choose_device(device_name)
            if not teacher or (teacher.result, teacher.network, teacher.device) != (folder, lessons.network, device):
                teacher = ClassUpdater(self._files, folder, now.segmentation.image, lessons, device)
                self._teacher = teacher
            monitor.report(ObjectsClassified(teacher.classify(now, lessons, image, monitor)))

        self._is_due = False
        session.start_job(CLASSIFYING, work)

    def _follow(self, kind: str, event: Event) -> None:
        now = self._review.current
        match event:
            case Segmented() if kind != "table":
                self.classified, self._is_halted = None, False
                self._session.jobs.cancel(CLASSIFYING)
            case Edited():
                self._is_due = True
            case ObjectsClassified(found) if (
                now and found.corrected.segmentation.fragments is now.segmentation.fragments
            ):
                self.classified = found
            case Ended(error=error) if kind == CLASSIFYING:
                # A network that cannot be loaded would fail again after every correction.
                self._is_halted |= bool(error) and not self._is_due
            case _:
                return
        self._start_if_due()
