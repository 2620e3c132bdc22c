"""Looking into training: its stored snapshots, the places of highest loss, and outputs and targets for a view."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from psygnal import Signal

from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.geometry import Shape
from affseg.network.outputs import Output
from affseg.pipelines.datatypes import HighLosses, View
from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.jobs import Job, JobQueue, Policy
from affseg.session.model import ModelController
from affseg.session.runs import RunController
from affseg.session.training import TrainingController
from affseg.store.image import Image
from affseg.store.project import Project
from affseg.store.snapshots import (
    Place,
    PlaceKind,
    Snapshot,
    SnapshotContents,
    list_snapshots,
    read_contents,
    read_snapshot,
    step_of,
)

if TYPE_CHECKING:
    from affseg.inference.result import Segmentation

#: The most pixels across, and planes, of a view for which a target or a prediction is made; by the network's axes.
_MAX_VIEW = {2: (1536, 8), 3: (512, 8)}


@dataclass(frozen=True)
class LoadedSnapshot:
    """One snapshot, with the list of all that its step has."""

    contents: SnapshotContents
    snapshot: Snapshot


@dataclass(frozen=True)
class OutputInView:
    """An output or its target. `values` is float32 (channels, *view.box.shape), and NaN where a target is unknown."""

    view: View
    values: np.ndarray
    offsets: tuple[Shape, ...]


class InspectionController:
    #: There are other `steps`, or one of them was taken again.
    snapshots_changed = Signal()

    def __init__(
        self,
        project: Project,
        jobs: JobQueue,
        data: DataController,
        model: ModelController,
        training: TrainingController,
        runs: RunController,
    ) -> None:
        self._project = project
        self._data = data
        self._model = model
        self._paths: dict[int, Path] = {}
        self.high_losses: HighLosses | None = None
        #: Gives None if training has thinned the step out meanwhile.
        self.snapshot_job: Job[LoadedSnapshot | None] = Job(jobs, "read-snapshot", policy=Policy.COALESCE)
        self.search_job: Job[HighLosses] = Job(jobs, "high-losses", self._take_high_losses, needs_torch=True)
        self.view_job: Job[OutputInView] = Job(jobs, "output-in-view", policy=Policy.COALESCE, needs_torch=True)
        self.snapshot_job.succeeded.connect(self._list_if_changed)
        training.snapshot_taken.connect(lambda _: self._list())
        training.followed.connect(self._list_if_changed)
        runs.replaced.connect(self._forget)
        self._list()

    @property
    def steps(self) -> list[int]:
        """Those of the stored snapshots, in order."""
        return list(self._paths)

    @property
    def search_blocker(self) -> str | None:
        """Why the places of highest loss cannot be searched for now."""
        if not (self._model.is_ready and self._model.trained):
            return "Train first. The search compares this project's network with its labels."
        if not self._model.can_segment:
            return "The search is for labelled objects, and this network has learned from dots alone."
        return None if self._pairs else "There are no labels to search."

    def load(self, step: int, wanted: Place | PlaceKind | Literal["batch"]) -> None:
        """`snapshot_job` gives what is `wanted` of one of the `steps`; or its first place, if it lacks that."""
        path = self._paths[step]

        def work(monitor: Monitor) -> LoadedSnapshot | None:
            try:
                contents = read_contents(path)
                if contents.has_batch and (wanted == "batch" or not contents.places):
                    return LoadedSnapshot(contents, read_snapshot(path, "batch"))
                matching = (place for place in contents.places if wanted in (place, place.kind))
                return LoadedSnapshot(contents, read_snapshot(path, next(matching, contents.places[0])))
            except (InputError, OSError):
                if path.exists():
                    raise
                return None

        self.snapshot_job.start(work)

    def image_of(self, place: Place) -> Image:
        """The image of the project in which a snapshot was taken."""
        images = [pair.raw for pair in self._pairs]
        if (number := place.find(images)) is None:
            raise InputError(
                "This snapshot is of a picture that is no longer learned from or scored on, or that has changed. "
                "Add the picture again to see the snapshot on it."
            )
        return images[number]

    def search_high_losses(self) -> None:
        """Find the places where the model in use disagrees most with the labels, held-back ones included."""
        source, pairs, classes = self._model.source, self._pairs, self._data.classes

        def work(monitor: Monitor) -> HighLosses:
            from affseg.pipelines.inspection import find_high_losses

            return find_high_losses(source.require(), pairs, classes, monitor)

        self.search_job.start(work)

    def labels_of(self, image: Image) -> Pair | None:
        return next((pair for pair in self._pairs if pair.raw.is_same_image(image)), None)

    def predict(self, segmentation: Segmentation, output: Output, view: View) -> None:
        """`view_job` gives an output that the `segmentation` does not hold, by the model that made it."""
        view = view.bounded(*_MAX_VIEW[segmentation.settings.ndim])

        def work(monitor: Monitor) -> OutputInView:
            if not segmentation.get_predictor:
                raise InputError("Neither the outputs nor the model were saved with this result. Segment it again.")
            prediction = segmentation.get_predictor().predict(view.box, view.sample, [output.name])
            return OutputInView(view, prediction[output.name], prediction.offsets)

        self.view_job.start(work)

    def make_target(self, segmentation: Segmentation, output: Output, pair: Pair, view: View) -> None:
        """`view_job` gives the target that the labels of `pair` set for an output of the `segmentation`'s model."""
        view, classes = view.bounded(*_MAX_VIEW[segmentation.settings.ndim]), self._data.classes
        training, dots = self._data.training, self._data.dots

        def work(monitor: Monitor) -> OutputInView:
            from affseg.pipelines.inspection import density_target, target_in_view

            if output.name == "density":
                return OutputInView(view, density_target(view, pair, training, dots), ())
            if segmentation.outputs:
                offsets = tuple(map(tuple, segmentation.outputs.attributes["offsets"]))
            else:
                offsets = segmentation.predict(view.bounded(1, 1).box, view.sample).offsets
            target = target_in_view(view, pair, classes, segmentation.settings, output, offsets, monitor)
            return OutputInView(view, target, offsets)

        self.view_job.start(work)

    @property
    def _pairs(self) -> list[Pair]:
        return [*self._data.training, *self._data.validation]

    def _list(self) -> None:
        self._paths = {step_of(path): path for path in list_snapshots(self._project.snapshots)}
        self.snapshots_changed.emit()

    def _list_if_changed(self) -> None:
        if list_snapshots(self._project.snapshots) != list(self._paths.values()):
            self._list()

    def _forget(self) -> None:
        self.snapshot_job.discard()
        self.search_job.discard()
        self.high_losses = None
        self._list()

    def _take_high_losses(self, found: HighLosses) -> None:
        self.high_losses = found
