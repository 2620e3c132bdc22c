"""Counting by a density: live in the view, or in whole pictures. The user's dots and boxes overrule its peaks."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from psygnal import Signal

from affseg.analysis.measuring.spreadsheet import check_csv_path, write_csv
from affseg.errors import InputError, explain
from affseg.inference.predictor import InputCache
from affseg.ops.dots import Density, inside
from affseg.pipelines.datatypes import PictureCount, View
from affseg.pipelines.pictures import ProjectPicture
from affseg.pipelines.project_dots import corrected_rows
from affseg.progress import Monitor
from affseg.session.data import DataController
from affseg.session.gestures import GestureController, Step
from affseg.session.jobs import Job, JobQueue
from affseg.session.model import ModelController
from affseg.session.preview import Throttle
from affseg.session.training import TrainingController
from affseg.store.image import ImageSpec
from affseg.text import counted
from affseg.training.events import DotsRead

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Counts:
    """The peaks of whole pictures, by the model of this `version`."""

    pictures: Mapping[ProjectPicture, PictureCount]
    #: How each was read.
    sources: Mapping[ProjectPicture, ImageSpec]
    version: object


class CountController:
    #: `density` or `counts` is another.
    changed = Signal()

    def __init__(
        self,
        jobs: JobQueue,
        data: DataController,
        model: ModelController,
        training: TrainingController,
        gestures: GestureController,
    ) -> None:
        self._data = data
        self._model = model
        self._training = training
        self._inputs = InputCache()
        self._throttle = Throttle()
        self._live: Density | None = None
        self._view: View | None = None
        #: The view and the model's version that the live density was last asked for, and when.
        self._asked: tuple[View | None, object] = (None, None)
        self._asked_at = 0.0
        self._shows_counts = False
        #: Of the last run of `count`.
        self.counts: Counts | None = None
        self.live_job: Job[Density | None] = Job(jobs, "density", self._take_live, needs_torch=True)
        self.job: Job[Counts] = Job(jobs, "count", self._take_counts, needs_torch=True)
        self.save_job: Job[None] = Job(jobs, "save-dots")
        training.job.on(DotsRead, lambda _: self._throttle.hurry(time.monotonic()))
        self.live_job.ended.connect(lambda: self._throttle.charge(self._asked_at, time.monotonic()))
        gestures.stepped.connect(self._note_step)
        training.job.started.connect(self._go_live)
        training.started_over.connect(self._forget_live)
        model.loaded.connect(self._go_live)
        data.current_changed.connect(self._forget_live)

    @property
    def whole(self) -> PictureCount | None:
        """The count of all the current picture, if it has been made."""
        picture = self._data.current
        return self._count_of(picture) if picture else None

    @property
    def is_outdated(self) -> bool:
        """Whether the `counts` are of another model than that in use."""
        return self.counts is not None and self.counts.version != self._model.source.version

    @property
    def is_live(self) -> bool:
        """Whether `density` follows the view, and is not that of the whole picture."""
        return not (self._shows_counts and (whole := self.whole) and whole.densities)

    @property
    def density(self) -> Density | None:
        """That which is shown, in the sample that the user looks at."""
        whole, view = self.whole, self._view
        return whole.densities[view.sample] if whole and view and not self.is_live else self._live

    def total(self, picture: ProjectPicture) -> int | None:
        """The count of all of a picture, with the user's dots as they are now. None if it has not been counted."""
        count = self._count_of(picture)
        return len(corrected_rows(picture.dots, count)) if count else None

    def count_in(self, view: View) -> int | None:
        """The number of dots and standing peaks in `view`. None unless the density covers it."""
        density, picture = self.density, self._data.current
        if not (density and picture and density.sample == view.sample and density.box & view.box == view.box):
            return None
        points = density.peaks
        if dotted := picture.dots:
            points = np.concatenate([dotted.points(view.sample), dotted.unsettled(view.sample, points, density.sigma)])
        return int(inside(points, view.box).sum())

    def look_at(self, view: View | None) -> None:
        """Keep the density up to date with the view and the weights, in a fair share of training's time."""
        before, self._view, source = self.density, view, self._model.source
        if not source.can_count:
            self._live, self._asked = None, (None, None)
        elif view and self.is_live and not self.live_job.is_running and self._is_due(view, source.version):
            self._asked, self._asked_at, inputs = (view, source.version), time.monotonic(), self._inputs

            def work(monitor: Monitor) -> Density | None:
                from affseg.pipelines.count import count_view

                return count_view(source.get(), view, monitor, inputs)

            self.live_job.start(work, after=self.live_job)
        if self.density is not before:
            self.changed.emit()

    def count(self, pictures: Sequence[ProjectPicture]) -> None:
        """Count all of each picture. Of several, one that cannot be read is reported, and the others go on."""
        source, current = self._model.source, self._data.current
        copies = {picture: replace(picture) for picture in pictures}

        def work(monitor: Monitor) -> Counts:
            from affseg.pipelines.count import count_picture

            version, model, quieter = source.version, source.require(), monitor.without_repeats()
            found, faults = {}, []
            for done, (picture, copy) in enumerate(copies.items()):
                own = quieter
                if len(copies) > 1:
                    monitor.progress("Counting", done, len(copies))
                    own = quieter.quiet()
                try:
                    found[picture] = count_picture(model, copy.open(), own, keeps_density=picture is current)
                except (InputError, OSError) as error:
                    if len(copies) == 1:
                        raise
                    faults.append(f"{copy.name}: {explain(error)}")
            if faults:
                monitor.notice(f"{counted(len(faults), 'picture')} could not be counted. {' '.join(faults[:3])}")
            return Counts(found, {picture: copies[picture].source for picture in found}, version)

        self.job.start(work)

    def save(self, path: Path) -> None:
        """Write a row for each dot of the `counts`. The user has agreed to replace what is at `path`."""
        check_csv_path(path, self._data.rasters, overwrite=True)
        counts = [(replace(picture), count) for picture in self._data.pictures if (count := self._count_of(picture))]
        if not counts:
            raise InputError("No picture of the list has been counted as it is read now. Count first.")

        def work(monitor: Monitor) -> None:
            table = _table_of(counts)
            write_csv(table, path, monitor)
            monitor.notice(f"Saved {counted(len(table), 'dot')} to {path}")

        self.save_job.start(work)

    def _count_of(self, picture: ProjectPicture) -> PictureCount | None:
        """None also for a picture that has been read in another way since."""
        count = self.counts.pictures.get(picture) if self.counts else None
        return count if count and self.counts and self.counts.sources[picture] == picture.source else None

    def _is_due(self, view: View, version: object) -> bool:
        if (view, version) == self._asked:
            return False
        now, training = time.monotonic(), self._training
        if not training.is_running or training.control.paused or self._throttle.allows_refresh(now):
            return True
        return view != self._asked[0] and self._throttle.allows_move(now)

    def _take_live(self, density: Density | None) -> None:
        self._live = density
        self.changed.emit()

    def _take_counts(self, counts: Counts) -> None:
        self.counts, self._shows_counts = counts, True
        self._list_totals(list(counts.pictures))
        self.changed.emit()

    def _note_step(self, step: Step) -> None:
        if step.dots and self._count_of(step.picture):
            self._list_totals([step.picture])

    def _list_totals(self, pictures: Sequence[ProjectPicture]) -> None:
        """In a project with objects, the list of pictures holds the number of those."""
        if not self._model.can_segment:
            self._data.set_counts({picture.place: self.total(picture) for picture in pictures})

    def _go_live(self) -> None:
        self._shows_counts = False
        self.changed.emit()

    def _forget_live(self) -> None:
        self.live_job.discard()
        self._live, self._view, self._asked = None, None, (None, None)
        self.changed.emit()


def _table_of(counts: Sequence[tuple[ProjectPicture, PictureCount]]) -> pd.DataFrame:
    """With the columns of `affseg count`, and the condition if there is one."""
    import pandas as pd

    parts = []
    for picture, count in counts:
        part = pd.DataFrame(corrected_rows(picture.dots, count), columns=["sample", *"zyx"[-len(count.sigma) :]])
        part.insert(0, "condition", picture.condition)
        part.insert(0, "file", picture.name)
        parts.append(part)
    is_needed = {
        "file": len(counts) > 1,
        "condition": any(picture.condition for picture, _ in counts),
        "sample": any(count.samples > 1 for _, count in counts),
    }
    return pd.concat(parts, ignore_index=True).drop(columns=[name for name in is_needed if not is_needed[name]])
