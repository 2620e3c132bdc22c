"""The table of all pictures, which follows their corrections while it is looked at, and its contact sheet."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from psygnal import Signal

from affseg.errors import InputError
from affseg.pipelines.count_check import checked_count
from affseg.progress import Event, Monitor
from affseg.session.all_pictures import AllPicturesController
from affseg.session.count_check import identities_of
from affseg.session.data import DataController
from affseg.session.jobs import Job, JobQueue, Policy, Work
from affseg.session.kinds import KindController
from affseg.session.model import ModelController
from affseg.session.object_classes import ObjectClassController
from affseg.session.objects import ObjectController

if TYPE_CHECKING:
    from affseg.analysis.report.contact_sheet import Tile
    from affseg.pipelines.project_tables import ProjectTables

#: In pixels.
TILE_SIDE = 112
_MAX_TILES, _MAX_IN_SIGHT = 500, 100


@dataclass(frozen=True)
class _TileDrawn(Event):
    state: Hashable
    tile: Tile | None


class ExperimentController:
    #: `measured` is another.
    changed = Signal()
    tile_drawn = Signal()

    def __init__(
        self,
        jobs: JobQueue,
        data: DataController,
        model: ModelController,
        objects: ObjectController,
        classes: ObjectClassController,
        kinds: KindController,
        all_pictures: AllPicturesController,
    ) -> None:
        self._data = data
        self._model = model
        self._objects = objects
        self._classes = classes
        self._kinds = kinds
        self._all_pictures = all_pictures
        self._is_watched = False
        #: By the state of their pictures. None for one that cannot be drawn.
        self._tiles: dict[Hashable, Tile | None] = {}
        self._wanted_tiles: dict[str, None] = {}
        #: The latest tables. While `job` runs, they are behind.
        self.measured: ProjectTables | None = None
        self.job: Job[ProjectTables] = Job(jobs, "measure-all", self._take, policy=Policy.COALESCE, needs_torch=True)
        self.save_job: Job[None] = Job(jobs, "save-tables", needs_torch=True)
        self._tile_job: Job[None] = Job(jobs, "contact-sheet", policy=Policy.COALESCE)
        self._tile_job.on(_TileDrawn, self._take_tile)
        for signal in (data.pictures_changed, objects.result_changed, classes.changed, all_pictures.job.ended):
            signal.connect(self._update)
        kinds.relations_changed.connect(self._start_again)

    def watch(self, is_on: bool) -> None:
        """Keep `measured` up to date from now on, or no longer."""
        self._is_watched = is_on
        self._start_again()

    def tile(self, name: str) -> Tile | None:
        """The tile of a measured picture. If it has yet to be drawn, `tile_drawn` follows."""
        state = self.measured.pictures[name].state if self.measured else None
        if state not in self._tiles and name not in self._wanted_tiles:
            self._wanted_tiles[name] = None
            self._tile_job.schedule(self._prepare_tiles)
        return self._tiles.get(state)

    def save(self, path: Path, plotted: str) -> None:
        """Write the tables and the report, of the objects as they are now. The user has agreed to replace `path`."""
        measure, shown = self._measuring(), self._objects.result_here
        sources = self._model.source, self._model.source_for_any_image

        def work(monitor: Monitor) -> None:
            from affseg.pipelines.project_tables import save_tables

            measured = measure(monitor)
            is_known = shown and shown.segmentation.folder and measured.is_of_one_model
            identities = identities_of(shown.segmentation, *sources) if shown and is_known else set()
            checked = checked_count(measured.results.project, identities)
            table, *others = save_tables(measured, path, plotted, checked, monitor)
            beside = " and ".join(file.name for file in others)
            monitor.notice(f"Saved {table}, and beside it {beside}.")

        self.save_job.start(work)

    def _start_again(self) -> None:
        self.job.cancel()
        self._update()

    def _update(self) -> None:
        if self._is_watched and not self._all_pictures.job.is_running:
            self.job.schedule(self._measuring)

    def _measuring(self) -> Work[ProjectTables]:
        pictures, results = self._all_pictures.snapshot()
        relating, classes, before = self._kinds.relating, self._classes.examples, self.measured

        def work(monitor: Monitor) -> ProjectTables:
            from affseg.pipelines.project_tables import measure_project

            return measure_project(pictures, results, relating, classes, before, monitor)

        return work

    def _take(self, measured: ProjectTables) -> None:
        if measured is not self.measured:
            self.measured = measured
            self.changed.emit()
            tables = {each.picture.place: each.table.rows for each in measured.pictures.values()}
            self._data.set_counts({place: len(rows) for place, rows in tables.items() if rows is not None})

    def _prepare_tiles(self) -> Work[None] | None:
        measured, wanted, self._wanted_tiles = self.measured, self._wanted_tiles, {}
        if not measured:
            return None
        known = (name for name in wanted if name in measured.pictures)
        names = [name for name in known if measured.pictures[name].state not in self._tiles]

        def work(monitor: Monitor) -> None:
            # Of those that the user has scrolled past, the last are in sight.
            for name in names[-_MAX_IN_SIGHT:]:
                monitor.check()
                tile = None
                with contextlib.suppress(InputError):
                    tile = measured.tile(name, TILE_SIDE)
                monitor.report(_TileDrawn(measured.pictures[name].state, tile))

        return work

    def _take_tile(self, event: _TileDrawn) -> None:
        self._tiles[event.state] = event.tile
        if len(self._tiles) > _MAX_TILES:
            del self._tiles[next(iter(self._tiles))]
        self.tile_drawn.emit()
