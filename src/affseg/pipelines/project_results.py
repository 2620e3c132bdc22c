"""The results of all a project's pictures, each as the window shows it: finding, editing and saving them."""

import contextlib
import re
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from pydantic import Field

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.correcting.journal import Edit
from affseg.analysis.correcting.overlay import LabelOverlay
from affseg.annotation.painting import Painting
from affseg.errors import InputError, explain
from affseg.inference.result import open_segmentation
from affseg.pipelines.datatypes import ends_batch
from affseg.pipelines.pictures import ProjectPicture
from affseg.pipelines.project import open_pair_or_painting
from affseg.pipelines.result_store import ResultNote, at_chosen_threshold, open_corrections, results_in, results_key
from affseg.progress import Event, Monitor, Progress
from affseg.settings.choices import THRESHOLD, Choices
from affseg.store.atomic import write_bytes
from affseg.store.paths import stem_of
from affseg.store.project import CORRECTIONS, Project, unused_path
from affseg.store.records import Record, read_record
from affseg.store.saving import save

_RUN = "all-pictures.json"
_ADVICE = "Press 'All pictures' to segment the rest."
#: Each report of counts has the whole list stored again, so they come more seldom the longer that is.
_SECONDS_PER_LISTED_PICTURE = 0.002
#: A picture that is done in more steps than this shows a progress of its own.
_MAX_SILENT_STEPS = 16

#: Makes an edit of a picture's result, as it is without the labels; or returns None to leave it alone.
PictureEdit = Callable[[ProjectPicture, Corrected, Monitor], Edit | None]


class NotSegmented(InputError):
    """A picture has no result yet, or none of the run that was begun last."""


class RunRecord(Record):
    """The last run over all pictures."""

    key: str = ""
    is_finished: bool = False
    #: Why pictures could not be segmented, by their names.
    failures: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def read(cls, project: Project) -> "RunRecord":
        path = project.results / _RUN
        return read_record(path, cls, "Delete it.") if path.exists() else cls(is_finished=True)

    def write(self, project: Project) -> None:
        write_bytes(project.results / _RUN, self.model_dump_json().encode())


@dataclass(frozen=True)
class PicturesCounted(Event):
    """The number of objects in the pictures that have just been done, by their places."""

    counts: Mapping[Hashable, int]


class StoredResults:
    """The latest result of each picture, at the threshold of `choices`. The project is listed once, at first use.

    `keys` holds the `results_key` of each image that has been read, and may be handed on to the next of these.
    """

    def __init__(self, project: Project, choices: Choices, keys: dict[Hashable, str] | None = None) -> None:
        self.project, self._choices = project, choices
        self._keys = {} if keys is None else keys

    @cached_property
    def _folders(self) -> dict[str, Path]:
        folders = sorted(self.project.results.glob("*-*"), reverse=True)
        return {folder.name.rpartition("-")[2]: folder for folder in folders}

    @cached_property
    def _run(self) -> RunRecord:
        return RunRecord.read(self.project)

    def folder_of(self, picture: ProjectPicture) -> Path:
        # After a run that was stopped early, this spares reading thousands of files in vain.
        if picture.count is None and not self._run.is_finished:
            raise NotSegmented(_ADVICE)
        reading = picture.place, picture.source
        if reading not in self._keys:
            self._keys[reading] = results_key(picture.open())
        parent = self._folders.get(self._keys[reading])
        folder = next(iter(results_in(parent)), None) if parent else None
        if folder is None and picture.name in self._run.failures:
            raise InputError(self._run.failures[picture.name])
        # Otherwise a run that was stopped would leave a table that mixes two models.
        if folder is None or not (self._run.is_finished or ResultNote.read(folder).run == self._run.key):
            raise NotSegmented(_ADVICE)
        return folder

    def state_of(self, picture: ProjectPicture) -> Hashable:
        """Changes whenever the picture's objects would. No voxel is read, once its key is known."""
        folder, painting = self.folder_of(picture), picture.painting
        journal = frozenset((file.name, file.stat().st_mtime_ns) for file in folder.glob(f"{CORRECTIONS}/[!.]*"))
        return picture.source, folder, journal, self._choices.get(THRESHOLD), painting and painting.edit_count

    def corrections_of(self, picture: ProjectPicture, monitor: Monitor, folder: Path | None = None) -> Corrections:
        folder = folder or self.folder_of(picture)
        result = at_chosen_threshold(open_segmentation(folder, picture.open()), self._choices)
        return open_corrections(result, folder, monitor)

    def open(self, picture: ProjectPicture, monitor: Monitor, folder: Path | None = None) -> Corrected:
        """The picture's objects, with its filters, corrections and labels."""
        return _with_labels(self.corrections_of(picture, monitor, folder).current, picture, monitor)


def painting_on(project: Project, result: Path) -> Painting | None:
    """The labels that were painted on the image of the result in that folder, if that image can still be opened."""
    for record in filter(project.painting_of, project.manifest.pairs):
        with contextlib.suppress(InputError):
            pair, painting = open_pair_or_painting(project, record)
            if result.resolve().parent.name.endswith(results_key(pair.raw)):
                return painting
    return None


def for_each_picture(
    work: Callable[[ProjectPicture, Monitor], int], pictures: Sequence[ProjectPicture], task: str, monitor: Monitor
) -> dict[str, str]:
    """Do `work`, which counts a picture's objects, and return why it failed for any, by name. The rest go on.

    The counts are reported now and then, as `PicturesCounted`. Pictures that are `NotSegmented` are passed over.
    """
    counts: dict[Hashable, int] = {}
    failures = {}
    began = reported = time.monotonic()

    def report(number: int, event: Event) -> None:
        if isinstance(event, Progress) and event.total > _MAX_SILENT_STEPS:
            monitor.progress(f"Picture {number} of {len(pictures)}", event.done, event.total)

    try:
        for done, picture in enumerate(pictures):
            left = (time.monotonic() - began) / done * (len(pictures) - done) if done else None
            monitor.progress(task, done, len(pictures), left)
            try:
                counts[picture.place] = work(picture, Monitor(partial(report, done + 1), monitor.token))
            except NotSegmented:
                continue
            except Exception as error:
                if ends_batch(error):
                    raise
                failures[picture.name] = explain(error)
            if time.monotonic() > reported + _SECONDS_PER_LISTED_PICTURE * len(pictures):
                monitor.report(PicturesCounted(counts))
                counts, reported = {}, time.monotonic()
    finally:
        monitor.report(PicturesCounted(counts))
    return failures


def edit_all(
    make_edit: PictureEdit, name: str, pictures: Sequence[ProjectPicture], results: StoredResults, monitor: Monitor
) -> dict[str, str]:
    """Store an edit with the result of each picture, under a `name` for `undo_all`. Returns any failures."""

    def edit(picture: ProjectPicture, monitor: Monitor) -> int:
        corrections = results.corrections_of(picture, monitor)
        if made := make_edit(picture, corrections.current, monitor):
            corrections.apply(made.model_copy(update={"name": name}))
        return _with_labels(corrections.current, picture, monitor).count

    return for_each_picture(edit, pictures, "Correcting", monitor)


def undo_all(name: str, pictures: Sequence[ProjectPicture], results: StoredResults, monitor: Monitor) -> dict[str, str]:
    """Take back the edit of that `name` from each result. Returns the pictures in which it stays, and why."""

    def undo(picture: ProjectPicture, monitor: Monitor) -> int:
        corrections = results.corrections_of(picture, monitor)
        if corrections.to_undo and corrections.to_undo.name == name:
            corrections.undo()
        elif any(edit.name == name for edit in corrections.current.edits):
            raise InputError("Its objects have been changed again since, so this stays.")
        return _with_labels(corrections.current, picture, monitor).count

    return for_each_picture(undo, pictures, "Undoing", monitor)


def save_all(
    folder: Path, suffix: str, pictures: Sequence[ProjectPicture], results: StoredResults, monitor: Monitor
) -> dict[str, str]:
    """Write each picture's objects into `folder`, in the subfolders that its name has. Returns any failures."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Type a new name for the folder of objects.")

    def write(picture: ProjectPicture, monitor: Monitor) -> int:
        corrected = results.open(picture, monitor)
        # The user may have typed any name.
        *parents, name = (re.sub(r'[\x00-\x1f\\:*?"<>|]|^\.|^$', "_", part) for part in picture.name.split("/"))
        save(corrected.objects, unused_path(folder.joinpath(*parents), stem_of(name), suffix), monitor)
        return corrected.count

    return for_each_picture(write, pictures, "Saving", monitor)


def _with_labels(corrected: Corrected, picture: ProjectPicture, monitor: Monitor) -> Corrected:
    return LabelOverlay(picture.painting).apply(corrected, monitor) if picture.painting else corrected
