"""What a project trains from, and who may write to it: its data, its initial model, its locks. Does not load torch."""

import contextlib
import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from affseg.annotation.painting import Painting, create_painting
from affseg.annotation.pair import Pair
from affseg.annotation.survey import block_grid
from affseg.errors import InputError, explain
from affseg.pipelines.datatypes import COPY_LIMIT, TrainingData
from affseg.pipelines.image_names import name_of
from affseg.pipelines.models import ModelWord, model_word
from affseg.progress import Monitor
from affseg.store.atomic import copy_finished, replacing
from affseg.store.formats.remote import check_trusted
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.keys import key_text
from affseg.store.locking import locked
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Manifest, PairRecord, Project, Reference, is_project, unused_path
from affseg.store.saving import blocks_of, save

_BACKUP = "earlier/loaded-{}"


@dataclass(frozen=True)
class StartingPoint:
    """A model whose weights a new network starts from, and its name for the user."""

    path: Path
    name: str


GENERAL_START = StartingPoint(Path(ModelWord.GENERAL), "the general model")


class MissingImage(InputError):
    """An image of the project is not where it was."""

    def __init__(self, reference: Reference, role: str) -> None:
        self.reference = reference
        where = reference.source.path or reference.relative
        lost = f"is no longer at {where}" if where else "had no file, and was not copied into the project"
        super().__init__(f"The project's {role} data {lost}. Say where it is now.")


def open_pair(project: Project, record: PairRecord, raw: Image | None = None) -> Pair:
    """The pair as it was recorded, or with a `raw` that replaces the recorded one."""
    return open_pair_or_painting(project, record, raw)[0]


def open_pair_or_painting(
    project: Project, record: PairRecord, raw: Image | None = None
) -> tuple[Pair, Painting | None]:
    """As `open_pair`, and the painting if the labels were made in the project."""
    raw = raw or as_image(*_located(project, record.raw, "raw"))
    if folder := project.painting_of(record):
        painting = Painting(folder, raw)
        return painting.pair, painting
    mask = as_labels(*_located(project, record.mask, "mask"), like=raw) if record.mask else None
    labels = as_labels(*_located(project, record.labels, "labels"), like=raw)
    return Pair(raw, labels, mask, sparse=record.sparse), None


def relocate(project: Project, missing: Reference, path: Path) -> None:
    """Record that an image of the project is now at `path`, once it is seen to fit its pairs."""
    found = project.refer_to(missing.source.model_copy(update={"path": str(path.resolve())}))
    as_image(path, ImageSpec(files=missing.source.files))
    before = project.manifest
    after = before.with_references(lambda reference: found if reference == missing else reference)
    for record in (new for old, new in zip(before.pairs, after.pairs, strict=True) if new != old):
        # Another image of the pair may be missing too, and is asked for next.
        with contextlib.suppress(MissingImage):
            open_pair(project, record)
    project.update(training=after.training, validation=after.validation, pictures=after.pictures)


def store_reference(
    project: Project, image: Image | Labels, role: str, monitor: Monitor, copy_limit: float
) -> Reference:
    """A reference to `image`. One without a file is first copied into the project, under the name of its `role`."""
    if image.source.path:
        return project.refer_to(image.source.model_copy(update={"axes": image.axes}))
    if image.samples * image.channels * image.box.size * image.dtype.itemsize > copy_limit:
        monitor.notice(f"{image.name} has no file and is not copied, so the project will ask for it when reopened.")
        return Reference(source=image.source)
    # Named by its content, so that pressing Train again copies only what has changed.
    whole = type(image)(image.stored, ImageSpec(axes=image.axes))
    path = project.copies / f"{role}-{_digest(whole)}.zarr"
    if not path.exists():
        save(whole, path, monitor)
    copy = project.refer_to(image.source.model_copy(update={"path": str(path), "axes": None, "background": None}))
    if (name := name_of(project, image)) and copy.key not in project.manifest.names:
        project.name_images({copy.key: name})
    return copy


def record_of_pair(project: Project, pair: Pair, monitor: Monitor, copy_limit: float) -> PairRecord:
    parts = {"raw": pair.raw, "labels": pair.labels, "mask": pair.mask}
    stored = {role: store_reference(project, part, role, monitor, copy_limit) for role, part in parts.items() if part}
    return PairRecord(**stored, sparse=pair.sparse)


def record_data(project: Project, data: TrainingData, monitor: Monitor, copy_limit: float = COPY_LIMIT) -> None:
    """Make `data` the project's. Images without a file are copied in, and copies that are out of use deleted."""

    def changes(stored: Manifest) -> dict[str, Any]:
        unused = (picture.unused for picture in stored.pictures if picture.unused)
        listed = {None, *map(project.painting_of, (*training, *validation, *unused))}

        # A window may have begun a painting since `data` was gathered, and those labels exist nowhere else.
        def with_paintings(new: tuple[PairRecord, ...], old: tuple[PairRecord, ...]) -> tuple[PairRecord, ...]:
            return *new, *(pair for pair in old if project.painting_of(pair) not in listed)

        pairs = with_paintings(training, stored.training)
        # Cells are held back by the number of their pair, which now may stand for another image.
        is_same = all(
            old.raw.relative == new.raw.relative or old.labels == new.labels
            for old, new in zip(stored.training, pairs, strict=False)
        )
        held_back = stored.held_back if is_same else None
        return {"training": pairs, "validation": with_paintings(validation, stored.validation), "held_back": held_back}

    with project.storing_images:
        project.update()
        training, validation = (
            tuple(record_of_pair(project, pair, monitor, copy_limit) for pair in pairs)
            for pairs in (data.training, data.validation)
        )
        project.change(changes)
        project.delete_unused_copies()


def new_painting(project: Project, raw: Image, start: Pair | None, monitor: Monitor) -> Painting:
    """Make paintable labels for `raw` in the project, as a copy of the labels of `start`."""
    # A folder that holds labels and no manifest would not open as a project.
    project.update()
    # A blank layer says nothing, and least of all that the whole image is background.
    first = start if start and has_objects(start) else None
    return create_painting(unused_path(project.annotations, "image", ".zarr"), raw, first, monitor)


def starting_point(project: Project, wanted: Path | None = None) -> StartingPoint | None:
    """The model at `wanted`, or else the one that was loaded into the project, or else the project's pretraining.

    `wanted` may be the word `general` or `none`. With no starting point and none wanted, training decides by the data.
    """
    if wanted and model_word(wanted) is ModelWord.NONE:
        return None
    if wanted and model_word(wanted) is ModelWord.GENERAL:
        return GENERAL_START
    if wanted:
        return StartingPoint(wanted, model_name(wanted))
    loaded = project.manifest.loaded
    if loaded and loaded.is_start:
        return StartingPoint(project.loaded_path, loaded.name)
    path = project.pretrained_model()
    return StartingPoint(path, "this project's pretraining") if path else None


def model_name(path: Path) -> str:
    """A model's name for the user. Every project's has the same file name, so that comes with its folder."""
    return f"{path.parent.name}/{path.name}" if path.stem == "best" else path.name


def back_up_loaded_model(project: Project) -> None:
    """Training deletes the loaded model, so a copy goes to `earlier/`, as a project that holds nothing else."""
    record = project.manifest.loaded
    if not (record and (record.foreign_path or project.loaded_path.is_file())):
        return
    content = record.foreign_path.encode(errors="replace") if record.foreign_path else project.loaded_path.read_bytes()
    with replacing(project.folder / _BACKUP.format(hashlib.sha256(content).hexdigest()[:12])) as scratch:
        _copy_loaded(project, Project(scratch))


def loaded_model_backups(project: Project) -> list[Path]:
    """The folder of each model that has been loaded into the project, the latest first."""
    folders = filter(is_project, project.folder.glob(_BACKUP.format("?" * 12)))
    return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def restore_loaded_model(project: Project) -> None:
    """Make the model that was last loaded the project's loaded one again, if training has taken its place."""
    if not project.manifest.loaded and (backups := loaded_model_backups(project)):
        _copy_loaded(Project(backups[0]), project)


def training_lock(project: Project) -> contextlib.AbstractContextManager[None]:
    """The one trainer's lock, to hold around whatever writes the project's `training_parts`."""
    project.check_parts()
    return locked(
        project.training_lock,
        lambda holder: (
            f"{project.folder} is being trained already, by {holder}. Wait for that to end, or stop it. "
            "To follow it meanwhile, open the project in napari."
        ),
    )


class ProjectLock:
    """Keeps other windows out of a project. Any thread may take it."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._held = contextlib.ExitStack()
        self._changing = threading.Lock()
        #: Why the folder could not be written to when that was last tried. Such a project can still be looked at.
        self.fault: str | None = None

    def take(self) -> None:
        """Take the lock, before each write. An InputError says which other window has the project."""
        with self._changing:
            if self._project.holds_window_lock:
                return
            try:
                self._held.enter_context(locked(self._project.window_lock, self._refusal))
            except OSError as error:
                self.fault = explain(error)
            else:
                self._project.holds_window_lock, self.fault = True, None

    def release(self) -> None:
        with self._changing:
            self._project.holds_window_lock = False
            self._held.close()

    def _refusal(self, holder: str) -> str:
        return (
            f"{self._project.folder} is open in another window ({holder}), and two would overwrite each other's "
            "painting. Close that one first, or use its 'Save as...' to make a copy."
        )


def _copy_loaded(source: Project, target: Project) -> None:
    record = source.manifest.loaded
    if record and not record.foreign_path:
        # First, so that no record is ever without its model.
        with replacing(target.loaded_path) as scratch:
            copy_finished(source.loaded_path, scratch)
    target.update(loaded=record)


def has_objects(pair: Pair) -> bool:
    cells = pair.labelled_cells(block_grid(len(pair.raw.shape)))
    return any(pair.read_codes(cell & pair.region, sample).max() > 0 for sample, cell in cells)


def _located(project: Project, reference: Reference, role: str) -> tuple[object, ImageSpec]:
    if (path := project.locate(reference)) is None:
        raise MissingImage(reference, role)
    check_trusted(path)
    return path, reference.source


def _digest(image: Image | Labels) -> str:
    digest = hashlib.sha256(key_text((image.describe(), image.frame, image.dtype)).encode())
    for sample, box in blocks_of(image):
        digest.update(image.read(box, sample).tobytes())
    return digest.hexdigest()[:12]
