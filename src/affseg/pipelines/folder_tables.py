"""The measurements of a folder that the window segments."""

from pathlib import Path

import pandas as pd

from affseg.analysis.measuring.spreadsheet import write_csv
from affseg.blockwise.events import Written
from affseg.errors import InputError
from affseg.pipelines.inputs import Batch
from affseg.pipelines.measure import Measured, counts_path, measure_all
from affseg.progress import Event, Monitor
from affseg.store.project import unused_path


class FolderTables:
    """Each image is measured as it is finished, so a batch that is stopped and goes on still gets its tables."""

    def __init__(self, batch: Batch, monitor: Monitor) -> None:
        self._options, self._monitor = batch.options, monitor
        self._images = {batch.output_of(match): match.image for match in batch.matches}
        self._measured: dict[Path | None, Measured] = {}
        #: The one to run the batch with.
        self.monitor = Monitor(self._follow, monitor.token)

    def write(self, place: Path, stem: str) -> tuple[Path, ...]:
        """The files of the objects and of their counts, which replace no others; none if no image was measured."""
        if not (parts := [self._measured[out] for out in self._images if out in self._measured]):
            return ()
        path = unused_path(place, stem, ".csv")
        write_csv(pd.concat([part.objects for part in parts], ignore_index=True), path)
        write_csv(pd.concat([part.counts for part in parts], ignore_index=True), counts_path(path))
        return path, counts_path(path)

    def _follow(self, event: Event) -> None:
        if isinstance(event, Written) and (image := self._images.get(event.path)):
            self._measure(event.path, image)
        self._monitor.report(event)

    def _measure(self, objects: Path, image: str) -> None:
        name, options, quiet = Path(image).name, self._options, self._monitor.quiet()
        try:
            found = measure_all(objects, image, None, classes=None, overwrite=False, options=options, monitor=quiet)
        except InputError as error:
            self._monitor.notice(f"{name} is left out of the tables. {error}")
        else:
            self._measured[objects] = Measured(found.objects.assign(file=name), found.counts.assign(file=name))
