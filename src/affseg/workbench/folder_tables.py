"""The measurements of a folder that the window segments."""

from pathlib import Path

import pandas as pd

from affseg.analysis.measuring.spreadsheet import write_csv
from affseg.blockwise.events import Written
from affseg.errors import InputError
from affseg.progress import Event, Watcher
from affseg.store.project import unused_path
from affseg.workbench.measuring import Measured, counts_path, measure_all
from affseg.workbench.targets import Batch


class FolderTables:
    """Each image is measured as it is finished, so a batch that is stopped and goes on still gets its tables."""

    def __init__(self, batch: Batch, watcher: Watcher) -> None:
        self._options, self._watcher = batch.options, watcher
        self._images = {batch.output_of(match): match.image for match in batch.matches}
        self._measured: dict[Path | None, Measured] = {}
        #: The one to run the batch with.
        self.watcher = Watcher(self._follow, watcher.token)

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
        self._watcher.report(event)

    def _measure(self, objects: Path, image: str) -> None:
        name, options, quiet = Path(image).name, self._options, self._watcher.quiet()
        try:
            found = measure_all(objects, image, None, classes=None, overwrite=False, options=options, watcher=quiet)
        except InputError as error:
            self._watcher.notice(f"{name} is left out of the tables. {error}")
        else:
            self._measured[objects] = Measured(found.objects.assign(file=name), found.counts.assign(file=name))
