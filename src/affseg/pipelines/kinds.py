"""A project's other kinds of object, such as the nuclei beside its cells, and relating its own objects to them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Edit
from affseg.analysis.correcting.seeds import one_cell_per_nucleus
from affseg.inference.predictor import AffinityModel
from affseg.pipelines.models import open_model
from affseg.pipelines.pictures import ProjectPicture, open_pictures
from affseg.pipelines.project_dots import corrected_rows
from affseg.pipelines.project_results import NotSegmented, StoredResults
from affseg.progress import Monitor
from affseg.settings.choices import parse_choices
from affseg.store.project import Project

if TYPE_CHECKING:
    import pandas as pd

    from affseg.analysis.measuring.tables import MeasurementTable

#: The name of a project's objects until the user gives one.
DEFAULT_KIND = "objects"


class OtherKind:
    """A kind that is not open, and so does not change. Its pictures and results are read at first use."""

    def __init__(self, project: Project, device: Callable[[], str | None]) -> None:
        """`device` gives that on which dots are counted."""
        self.project, self._device = project, device
        self.name = project.manifest.kind or DEFAULT_KIND
        self._dots: dict[Hashable, pd.DataFrame] = {}

    def children_in(self, picture: ProjectPicture, monitor: Monitor) -> dict[str, Corrected | pd.DataFrame]:
        """Its objects in a picture of the open kind, or its dots, or both, by their columns' name. Loads torch."""
        model = self._model.own_model if self._model else None
        if not (model and model.info.can_count):
            return {self.name: self.objects_in(picture, monitor)}
        if not model.info.can_segment:
            return {self.name: self._dots_in(picture, monitor)}
        return {self.name: self.objects_in(picture, monitor), f"{self.name}_dots": self._dots_in(picture, monitor)}

    def objects_in(self, picture: ProjectPicture, monitor: Monitor) -> Corrected:
        """Its corrected objects in a picture of the open kind."""
        try:
            return self._results.open(self._own(picture), monitor)
        except NotSegmented:
            advice = f"Choose '{self.name}' at the top, and press 'All pictures'."
            raise NotSegmented(f"The kind '{self.name}' has no objects in this picture yet. {advice}") from None

    def seed(self, picture: ProjectPicture, cells: Corrected, monitor: Monitor) -> Edit:
        """The edit after which each of the `cells` holds one object of this kind."""
        return one_cell_per_nucleus(cells, self.objects_in(picture, monitor).objects, monitor)

    def _own(self, picture: ProjectPicture) -> ProjectPicture:
        """A picture that has just been added is not in its list yet."""
        if own := self._pictures.get(picture.place):
            return own
        channels = next((other.source.channels for other in self._pictures.values()), None)
        own = ProjectPicture(picture.name, picture.source, picture.image)
        own.read_as(channels=channels)
        return own

    def _dots_in(self, picture: ProjectPicture, monitor: Monitor) -> pd.DataFrame:
        """Counts are not stored, so its model makes them now. The user's own dots overrule those."""
        import pandas as pd

        from affseg.pipelines.count import count_picture

        own = self._own(picture)
        if self._model and own.place not in self._dots:
            image = own.open()
            rows = corrected_rows(own.dots, count_picture(self._model, image, monitor))
            self._dots[own.place] = pd.DataFrame(rows, columns=["sample", *image.space])
        return self._dots[own.place]

    @cached_property
    def _model(self) -> AffinityModel | None:
        """That which it would use if it were open, unless that is another program's."""
        path = self.project.loaded_path if self.project.manifest.loaded else self.project.model_path
        return open_model(path, device=self._device()) if path.is_file() else None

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

        inside = {name: each for kind in self.inside for name, each in kind.children_in(picture, monitor).items()}
        return relate(table, inside, self.ring, monitor)
