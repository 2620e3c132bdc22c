"""The window's segmentation: making it, finding it again, merging or splitting it, and saving it."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.corrections import Corrections
from affseg.errors import InputError
from affseg.inference.result_io import open_segmentation
from affseg.pipelines.datatypes import View
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.result_store import ResultIndex, has_corrections, read_result_index, results_folder_of, results_in
from affseg.progress import Event, Monitor
from affseg.session.events import FolderSegmented, Segmented
from affseg.session.jobs import Ended
from affseg.settings.choices import THRESHOLD
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.project import CORRECTIONS, Project
from affseg.store.saving import check_output, save

if TYPE_CHECKING:
    from affseg.inference.own_model import AnyModel
    from affseg.inference.result import Segmentation
    from affseg.session.session import Session, Tasks

_USUAL = RunOptions()
#: The jobs that decide what the objects are.
_SHAPING = ("segment", "table", "corrections")


@dataclass(frozen=True)
class CorrectionsLeftOut(Event):
    """Follows a `FolderSegmented`: these images of its folder have corrections, which its files know nothing of."""

    names: tuple[str, ...]


class Results:
    def __init__(self, session: Session) -> None:
        self._session = session
        #: As the network and the slider make it.
        self.current: Segmentation | None = None
        self.folder: Path | None = None
        #: The objects with the user's corrections, and their number. Whoever keeps the corrections sets these.
        self.corrected: Labels | None = None
        self.corrected_count: int | None = None
        #: What the project keeps for the image that the user works on.
        self.shelf = ResultIndex({})
        self._image: Image | None = None
        self._is_new_image = False
        #: Where the current result is still to be saved, and where the one on its way is.
        self._destination: Path | None = None
        self._next_destination: Path | None = None
        session.listen(self._follow)

    @property
    def objects(self) -> Labels | None:
        """What is shown and saved."""
        return self.corrected or (self.current.objects if self.current else None)

    def is_of(self, image: Image) -> bool:
        own = self.current.image if self.current else None
        return own is not None and own.is_same_image(image)

    def segment(self, target: View | Image, model: AnyModel | None = None, options: RunOptions = _USUAL) -> None:
        """A whole image is segmented into the project, going on from where the same run was interrupted."""
        session, in_use = self._session, self.folder
        if isinstance(target, Image):
            options.roi(target)
            if options.out:
                self._check_destination(options.out, target, overwrite=False)
            session.claim()

        def work(tasks: Tasks, monitor: Monitor) -> None:
            if isinstance(target, View):
                monitor.report(Segmented(tasks.segment_view(model or self._model(), target, monitor)))
            else:
                # The slider is left out of the run, so that moving it does not make this another one.
                chosen = model or self._model(threshold=False)
                self._deliver(
                    tasks.segment_in_project(chosen, target, session.project, options, monitor, in_use), monitor
                )

        session.start_job("segment", work, after="table")
        self._is_new_image = False
        self._destination, self._next_destination = None, options.out if isinstance(target, Image) else None

    def segment_folder(self, folder: Path, reading: ImageSpec, options: RunOptions) -> None:
        """Write one output for each image in `folder`. The result on screen stays."""

        def work(tasks: Tasks, monitor: Monitor) -> None:
            done = tasks.segment_folder(self._model(), folder, reading, options, monitor)
            failures = {name: failure.reason for name, failure in done.failures.items()}
            monitor.report(FolderSegmented(done.place, done.written, failures, done.tables))
            if names := _corrected_images_in(folder, self._session.project):
                monitor.report(CorrectionsLeftOut(names))

        self._session.start_job("folder", work)

    def turn_to(self, image: Image) -> None:
        """The user works on `image` from now on. If the project has a result of it, that is brought back."""
        self._image, self.shelf, self._is_new_image = image, ResultIndex({}), True
        self._read_shelf()

    def choose(self, folder: Path) -> None:
        """Show another of the results on the shelf, now and when the project is next opened."""
        with contextlib.suppress(OSError):
            os.utime(folder)
        self._reopen(folder)

    def reopen_last(self) -> None:
        """For a project without training data, whose images are known only to its results."""

        def work(monitor: Monitor) -> None:
            # If the image has gone, its result comes back when the user opens it.
            with contextlib.suppress(InputError):
                self._deliver(open_segmentation(last[0]), monitor)

        if last := results_in(*self._session.project.results.glob("*"))[:1]:
            self._session.jobs.start("segment", work)

    def save(self, path: Path, *, overwrite: bool) -> None:
        if not ((result := self.current) and (objects := self.objects)):
            return

        def work(monitor: Monitor) -> None:
            self._check_destination(path, result.image, overwrite=overwrite)
            save(objects, path, monitor)
            monitor.notice(f"Saved the objects to {path}")

        self._session.jobs.start("save", work)

    def apply_threshold(self, otherwise: float | None = None) -> None:
        """Merge or split the result as the user has chosen, unless another result is on its way."""
        result, folder, jobs = self.current, self.folder, self._session.jobs
        threshold = self._session.choices.get(THRESHOLD, otherwise)
        if not result or threshold is None or jobs.is_running("segment"):
            return
        if threshold != result.settings.segment.threshold or jobs.is_running("table"):
            jobs.start("table", lambda monitor: monitor.report(Segmented(result.with_threshold(threshold), folder)))

    def _read_shelf(self) -> None:
        project, image = self._session.project, self._image
        if image and project.results.exists():
            self._session.jobs.start(
                "shelf", lambda monitor: monitor.report(read_result_index(results_folder_of(project, image)))
            )

    def _reopen(self, folder: Path) -> None:
        image, self._destination, self._next_destination = self._image, None, None
        self._session.jobs.start(
            "segment", lambda monitor: self._deliver(open_segmentation(folder, image), monitor), after="table"
        )

    def _model(self, *, threshold: bool = True) -> AnyModel:
        if not (model := self._session.model.current(threshold=threshold)):
            raise InputError("There is no model yet. Train one, or load one from the Project menu.")
        return model

    def _deliver(self, result: Segmentation, monitor: Monitor) -> None:
        folder, threshold = result.folder, self._session.choices.get(THRESHOLD, result.settings.segment.threshold)
        if threshold != result.settings.segment.threshold:
            result = result.with_threshold(threshold)
        monitor.report(Segmented(result, folder))

    def _check_destination(self, path: Path, image: Image, *, overwrite: bool) -> None:
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists already. Choose another place under 'Large images', or empty that field.")
        data = self._session.data
        inputs = [part for pair in (*data.training, *data.validation) for part in (pair.raw, pair.labels, pair.mask)]
        check_output(path, filter(None, [*inputs, image]), overwrite=True)

    def _follow(self, kind: str, event: Event) -> None:
        jobs, image = self._session.jobs, self._image
        match event:
            case Segmented(segmentation, folder):
                self.current, self.folder = segmentation, folder
                if kind != "table":
                    self.corrected = self.corrected_count = None
            case ResultIndex(results=results) if image:
                self.shelf, is_new_image, self._is_new_image = event, self._is_new_image, False
                if results and is_new_image and not (self.is_of(image) or jobs.is_running("segment")):
                    self._reopen(next(iter(results.values())))
            case Ended() if kind == "segment":
                self._destination, self._next_destination = self._next_destination if event == Ended() else None, None
                self.apply_threshold()
                self._read_shelf()
        # A job stops counting as running when its events are fetched, before they have all been heard.
        is_complete = isinstance(event, Ended) and kind in _SHAPING and not any(map(jobs.is_running, _SHAPING))
        if self._destination and is_complete:
            path, self._destination = self._destination, None
            self.save(path, overwrite=False)


def is_corrected(objects: Corrected) -> bool:
    """Not once every correction has been undone or discarded."""
    return bool(objects.verdicts or objects.filtered)


def _corrected_images_in(folder: Path, project: Project) -> tuple[str, ...]:
    """The names of those whose latest result has corrections. Pictures that were opened as one stack have one name."""
    names = set()
    latest = (result for shelf in project.results.glob("*") for result in results_in(shelf)[:1])
    for kept in filter(has_corrections, latest):
        # A result whose image has gone, or had no file, is not of this folder.
        with contextlib.suppress(InputError):
            result = open_segmentation(kept)
            path = Path(result.image.source.path or "")
            is_inside = any(place.resolve() == folder.resolve() for place in (path, *path.parents))
            if is_inside and is_corrected(Corrections(result, kept / CORRECTIONS).current):
                names.add(path.name)
    return tuple(sorted(names))
