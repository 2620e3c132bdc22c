"""A project's other kinds of object, such as the nuclei beside its cells, and relating its own objects to them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Edit
from affseg.analysis.correcting.seeds import one_cell_per_nucleus
from affseg.pipelines.pictures import ProjectPicture, open_pictures
from affseg.pipelines.project_results import NotSegmented, StoredResults
from affseg.progress import Monitor
from affseg.settings.choices import parse_choices
from affseg.store.project import Project

if TYPE_CHECKING:
    from affseg.analysis.measuring.tables import MeasurementTable

#: The name of a project's objects until the user gives one.
DEFAULT_KIND = "objects"


class OtherKind:
    """A kind that is not open, and so does not change. Its pictures and results are read at first use."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.name = project.manifest.kind or DEFAULT_KIND

    def objects_in(self, picture: ProjectPicture, monitor: Monitor) -> Corrected:
        """This kind's corrected objects in a picture of the open kind."""
        try:
            return self._results.open(self._pictures[picture.place], monitor)
        except (KeyError, NotSegmented):
            advice = f"Choose '{self.name}' at the top, and press 'All pictures'."
            raise NotSegmented(f"The kind '{self.name}' has not been segmented in this picture. {advice}") from None

    def seed(self, picture: ProjectPicture, cells: Corrected, monitor: Monitor) -> Edit:
        """The edit after which each of the `cells` holds one object of this kind."""
        return one_cell_per_nucleus(cells, self.objects_in(picture, monitor).objects, monitor)

    @cached_property
    def _results(self) -> StoredResults:
        return StoredResults(self.project, parse_choices(self.project.manifest.choices))

    @cached_property
    def _pictures(self) -> dict[Hashable, ProjectPicture]:
        self.project.reload()
        return {picture.place: picture for picture in open_pictures(self.project)[0]}


@dataclass(frozen=True)
class Relating:
    """The kinds that are measured inside each object, and the width in pixels of a ring around it."""

    inside: tuple[OtherKind, ...] = ()
    ring: int | None = None

    def apply(self, table: MeasurementTable, picture: ProjectPicture, monitor: Monitor) -> MeasurementTable:
        """The `table` of a picture, with the columns that `affseg measure` adds for --inside and --ring."""
        # Imported late, so that the panel opens without waiting for pandas.
        from affseg.pipelines.relate import relate

        return relate(table, {kind.name: kind.objects_in(picture, monitor) for kind in self.inside}, self.ring, monitor)
