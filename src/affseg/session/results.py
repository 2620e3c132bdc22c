"""The session's segmentation: making it, finding it again in the project, and merging or splitting it."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from psygnal import Signal

from affseg.analysis.correcting.corrections import Corrections
from affseg.errors import InputError
from affseg.inference.affinity_format import AffinityHints
from affseg.inference.precomputed import PrecomputedAffinities
from affseg.inference.result import MODEL, open_segmentation
from affseg.pipelines.datatypes import FolderResult, View
from affseg.pipelines.image_names import name_of
from affseg.pipelines.inputs import RunOptions
from affseg.pipelines.pictures import ProjectPicture
from affseg.pipelines.project import ProjectLock
from affseg.pipelines.result_store import ResultIndex, has_corrections, read_result_index, results_folder_of, results_in
from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.jobs import Job, JobQueue, Work
from affseg.session.model import ModelController
from affseg.session.settings import UserSettings
from affseg.settings.choices import THRESHOLD, Choices
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.project import CORRECTIONS, Project
from affseg.store.saving import check_output

if TYPE_CHECKING:
    from affseg.inference.predictor import AffinityModel, LoadedModel
    from affseg.inference.result import Segmentation

_DEFAULT_OPTIONS = RunOptions()


@dataclass(frozen=True)
class SegmentedFolder:
    result: FolderResult
    #: The folder's images that have corrections in the project, which the written files know nothing of.
    corrected_images: tuple[str, ...]


class ResultController:
    #: `current` is a new segmentation.
    replaced = Signal()
    #: `current` has the same fragments as before, merged at another threshold.
    rethresholded = Signal()

    def __init__(
        self,
        project: Project,
        lock: ProjectLock,
        jobs: JobQueue,
        data: DataController,
        settings: UserSettings,
        model: ModelController,
    ) -> None:
        self._project = project
        self._lock = lock
        self._data = data
        self._settings = settings
        self._model = model
        self._image: Image | None = None
        self._reopens_latest = False
        self._is_reset_due = False
        #: Without corrections.
        self.current: Segmentation | None = None
        #: Whether the model in use is not the one that made it.
        self._is_of_other_model = False
        self._compared: object = None
        #: Where the user asked for the latest run's objects to be saved.
        self.destination: Path | None = None
        #: The stored results of the image that the user works on.
        self.index = ResultIndex({})
        self.segment_job: Job[Segmentation] = Job(jobs, "segment", self._replace, needs_torch=True)
        self.reopen_job: Job[Segmentation | None] = Job(jobs, "reopen", self._replace)
        self.agglomerate_job: Job[Segmentation] = Job(jobs, "agglomerate", self._take_rethresholded)
        self.folder_job: Job[SegmentedFolder] = Job(jobs, "segment-folder", needs_torch=True)
        self.index_job: Job[ResultIndex] = Job(jobs, "result-index", self._take_index)
        self.compare_job: Job[bool] = Job(jobs, "compare-models", self._take_comparison, needs_torch=True)
        for job in (self.segment_job, self.reopen_job):
            job.ended.connect(self._apply_choices)
            job.ended.connect(self._read_index)
        settings.changed.connect(self._apply_choices)
        settings.threshold_reset.connect(self._reset_threshold)

    @property
    def folder(self) -> Path | None:
        """Where the current result is stored. That of a view is only in memory."""
        return self.current.folder if self.current else None

    @property
    def is_replacing(self) -> bool:
        """Whether another result is on its way."""
        return self.segment_job.is_running or self.reopen_job.is_running

    @property
    def is_outdated(self) -> bool:
        """Whether the result is that of the first guess or of an earlier model, while there is a better one."""
        return self.current is not None and self._model.is_ready and self._is_of_other_model

    def sync(self) -> None:
        """Find out whether the result is outdated, if it or the model has changed."""
        result, source = self.current, self._model.source
        weights = source.loaded, source.is_live
        if not result or weights == self._compared:
            return
        is_first_look, self._compared = self._compared is None, weights
        self.compare_job.discard()
        # The result of a view is not stored with its model, and so is as new as the first model that it meets.
        self._is_of_other_model = source.is_live or not (result.folder or is_first_look)
        if self._model.is_ready and not source.is_live and (model := source.loaded) and (folder := result.folder):
            self.compare_job.start(lambda _: not _has_made(model, folder))

    def is_of(self, image: Image) -> bool:
        return self.current is not None and self.current.image.is_same_image(image)

    def has_fragments_of(self, segmentation: Segmentation) -> bool:
        """Whether that is the current result, at any threshold."""
        return self.current is not None and self.current.fragments is segmentation.fragments

    def segment_view(self, view: View) -> None:
        source = self._model.source

        def work(monitor: Monitor) -> Segmentation:
            from affseg.pipelines.segment_interactive import segment_view

            return segment_view(source.require(), view, monitor)

        self._start_segmenting(work, None)

    def segment(self, image: Image, options: RunOptions = _DEFAULT_OPTIONS, model: AffinityModel | None = None) -> None:
        """Segment all of `image` into the project, by default with the model in use. An interrupted run is resumed."""
        options.roi(image)
        if options.out:
            check_destination(options.out, [*self._data.rasters, image], overwrite=False)
        self._lock.take()
        # The slider is left out of the run, so that moving it does not make this another one.
        source = self._model.source.without_threshold()
        project, in_use, choices = self._project, self.folder, self._settings.choices

        def work(monitor: Monitor) -> Segmentation:
            from affseg.pipelines.segment_interactive import segment_in_project

            result = segment_in_project(model or source.require(), image, project, options, monitor, in_use)
            return _at_chosen_threshold(result, choices)

        self._start_segmenting(work, options.out)

    def segment_precomputed(
        self, image: Image, affinities: Image | None, hints: AffinityHints, choices: Choices, options: RunOptions
    ) -> None:
        """Segment `image` by its `affinities`, or by those that it holds itself. `choices` overrule the user's."""
        watershed = self._model.source.without_threshold().choices
        self.segment(image, options, PrecomputedAffinities(hints, watershed | choices, affinities))

    def segment_folder(self, folder: Path, spec: ImageSpec, options: RunOptions) -> None:
        """Write one output for each image in `folder`. The current result stays."""
        project, source = self._project, self._model.source_for_any_image

        def work(monitor: Monitor) -> SegmentedFolder:
            from affseg.pipelines.segment_folder import segment_folder

            result = segment_folder(source.require(), folder, spec, options, monitor, project)
            return SegmentedFolder(result, _corrected_images_in(folder, project))

        self.folder_job.start(work)

    def set_image(self, image: Image) -> None:
        """The user works on `image` from now on. If the project has a result of it, that is reopened."""
        if image is not self._image:
            self._image = image
            self.index = ResultIndex({})
            self._reopens_latest = True
            self._read_index()

    def choose(self, folder: Path) -> None:
        """Show another result of the `index`, now and when the project is next opened."""
        with contextlib.suppress(OSError):
            os.utime(folder)
        self._reopen(folder)

    def reopen_last(self) -> None:
        """For a project of format 1 without training data, whose images are known only to its results."""
        results, choices = results_in(*self._project.results.glob("*")), self._settings.choices

        def work(monitor: Monitor) -> Segmentation | None:
            # If the image has gone, its result comes back when the user opens it.
            with contextlib.suppress(InputError):
                return _at_chosen_threshold(open_segmentation(results[0]), choices)
            return None

        if results:
            self.reopen_job.start(work)

    def _start_segmenting(self, work: Work[Segmentation], destination: Path | None) -> None:
        self._reopens_latest = False
        self.destination = destination
        self.reopen_job.discard()
        self.segment_job.start(work)

    def _reopen(self, folder: Path) -> None:
        image, choices = self._image, self._settings.choices
        self.destination = None
        self.segment_job.discard()
        self.reopen_job.start(lambda _: _at_chosen_threshold(open_segmentation(folder, image), choices))

    def _replace(self, result: Segmentation | None) -> None:
        if result:
            self.agglomerate_job.discard()
            self.current = result
            if not self._data.pictures:
                self._data.add([ProjectPicture.of(name_of(self._project, result.image) or "image", result.image)])
                self._data.show(self._data.pictures[0])
            self._is_of_other_model, self._compared = False, None
            self.replaced.emit()

    def _take_comparison(self, is_of_other_model: bool) -> None:
        self._is_of_other_model = is_of_other_model

    def _reset_threshold(self) -> None:
        self._is_reset_due = True
        self._apply_choices()

    def _apply_choices(self) -> None:
        """Merge or split the result as the user has chosen, unless another result is on its way."""
        if self.is_replacing:
            return
        threshold = self._model.source.threshold if self._is_reset_due else self._settings.choices.get(THRESHOLD)
        self._is_reset_due = False
        result = self.current
        if not result or threshold is None:
            return
        if threshold != result.settings.segment.threshold or self.agglomerate_job.is_running:
            self.agglomerate_job.start(lambda _: result.with_threshold(threshold))

    def _take_rethresholded(self, result: Segmentation) -> None:
        self.current = result
        self.rethresholded.emit()

    def _read_index(self) -> None:
        project, image = self._project, self._image
        if image and project.results.exists():
            self.index_job.start(lambda _: read_result_index(results_folder_of(project, image)))

    def _take_index(self, index: ResultIndex) -> None:
        self.index = index
        is_wanted = self._reopens_latest and self._image and not (self.is_of(self._image) or self.is_replacing)
        self._reopens_latest = False
        if is_wanted and index.results:
            self._reopen(next(iter(index.results.values())))


def check_destination(path: Path, inputs: list[Image | Labels], *, overwrite: bool) -> None:
    """Refuse to save objects over one of the `inputs`, or without `overwrite` over anything."""
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists already. Choose another place under 'Large images', or empty that field.")
    check_output(path, inputs, overwrite=True)


def _has_made(model: LoadedModel, folder: Path) -> bool:
    """Whether `model` has the weights that are stored with the result in `folder`, or neither has any."""
    from affseg.network.devices import CPU
    from affseg.network.model import load_model
    from affseg.network.transfer import weights_fingerprint

    maker = load_model(folder / MODEL, CPU) if (folder / MODEL).is_file() else None
    ours, theirs = (own and weights_fingerprint(own.network.state_dict()) for own in (model.own_model, maker))
    return ours == theirs


def _at_chosen_threshold(result: Segmentation, choices: Choices) -> Segmentation:
    own = result.settings.segment.threshold
    threshold = choices.get(THRESHOLD, own)
    return result if threshold == own else result.with_threshold(threshold)


def _corrected_images_in(folder: Path, project: Project) -> tuple[str, ...]:
    """The names of the images whose latest result has corrections. Pictures opened as one stack have one name."""
    names = set()
    latest = (result for results in project.results.glob("*") for result in results_in(results)[:1])
    for stored in filter(has_corrections, latest):
        # A result whose image has gone, or had no file, is not of this folder.
        with contextlib.suppress(InputError):
            result = open_segmentation(stored)
            path = Path(result.image.source.path or "")
            is_inside = any(place.resolve() == folder.resolve() for place in (path, *path.parents))
            if is_inside and Corrections(result, stored / CORRECTIONS).current.has_corrections:
                names.add(path.name)
    return tuple(sorted(names))
