"""The project folder: where its parts lie, and `project.json`, which says what it is trained on and how."""

from __future__ import annotations

import contextlib
import datetime
import enum
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import Field

from affseg.errors import InputError
from affseg.geometry import Shape
from affseg.store.atomic import copy_finished, remove, replace_file, replacing, scratch_beside, write_bytes
from affseg.store.image import ImageSpec
from affseg.store.limits import check_no_links
from affseg.store.locking import briefly_locked, holder_of
from affseg.store.paths import is_hidden, is_present, is_url
from affseg.store.records import Record as Record
from affseg.store.records import read_record

FORMAT_VERSION = 2
#: A subfolder of a result. While it exists, that result is neither deleted nor replaced.
CORRECTIONS = "corrections"
_MANIFEST = "project.json"
_SPLIT = "split.json"
#: The entries that we write to. Whatever else the folder holds is the user's.
_PARTS = (
    *(_MANIFEST, "best.safetensors", "loaded.safetensors", "curves.csv", "class-scores.csv", "status.json", "log.txt"),
    *("annotations", "checkpoints", "data", "earlier", "pretraining", "results", "review", "snapshots", "tensorboard"),
)


class Reference(Record):
    """An image of the project. `relative` leads to it from the folder, so that both may move together."""

    source: ImageSpec
    relative: str | None = None

    @property
    def key(self) -> str:
        """The image's id in the project. For one inside the folder, it stays the same when that moves."""
        return self.source.path or self.relative or ""


class PairRecord(Record):
    raw: Reference
    labels: Reference
    mask: Reference | None = None
    sparse: bool = False


class Role(enum.StrEnum):
    LEARN = "learn from"
    SCORE = "score on"
    SEGMENT = "only segment"


class PictureRecord(Record):
    """A picture in the window's list. Its name is among the manifest's `names`."""

    raw: Reference
    condition: str = ""
    #: The user's choice, if they have made one.
    role: Role | None = None
    #: The number of objects in its result.
    count: int | None = None
    #: Its labels, if they are not among the manifest's `training` and `validation`.
    unused: PairRecord | None = None


class HoldoutRecord(Record):
    """The validation split: which cells of a grid are held out. A cell is (pair, sample, *position on the grid)."""

    cell: Shape
    held: tuple[Shape, ...] = ()
    trained: tuple[Shape, ...] = ()


class SplitRecord(Record):
    """Which labels an archived training learned from: the keys of its training images, and their holdout."""

    images: tuple[str, ...]
    held_back: HoldoutRecord | None

    def has_images_of(self, other: SplitRecord) -> bool:
        """Whether the numbers of pairs stand for the same images in both."""
        return all(ours == theirs for ours, theirs in zip(self.images, other.images, strict=False))

    def leaves_unseen(self, other: SplitRecord) -> bool:
        """Whether a training with this split is known to have learned none of the cells that `other` holds back."""
        ours, theirs = self.held_back, other.held_back
        if not (ours and theirs and ours.cell == theirs.cell and self.has_images_of(other)):
            return False
        return not set(ours.trained) & set(theirs.held)


class LoadedRecord(Record):
    """A model from elsewhere, in use until the project's network is next trained. One of ours is copied in."""

    name: str
    #: Where another program's model lay. Whether its code may be run is never recorded.
    foreign_path: str | None = None
    #: Whether a new network starts from its weights.
    is_start: bool = False


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    training: tuple[PairRecord, ...] = ()
    validation: tuple[PairRecord, ...] = ()
    choices: dict[str, Any] = Field(default_factory=dict)
    held_back: HoldoutRecord | None = None
    loaded: LoadedRecord | None = None
    #: What images are called in the window, by the `key` of their references.
    names: dict[str, str] = Field(default_factory=dict)
    #: Since format 2. A project of format 1 has a picture for each pair.
    pictures: tuple[PictureRecord, ...] = ()

    @property
    def pairs(self) -> list[PairRecord]:
        """All labelled images, in use or not."""
        return [*self.training, *self.validation, *(picture.unused for picture in self.pictures if picture.unused)]

    def with_references(self, change: Callable[[Reference], Reference]) -> Manifest:
        """The manifest with `change` applied to every reference to an image."""

        def pair(record: PairRecord) -> PairRecord:
            parts = {role: getattr(record, role) for role in ("raw", "labels", "mask")}
            return record.model_copy(update={role: part and change(part) for role, part in parts.items()})

        def picture(record: PictureRecord) -> PictureRecord:
            return record.model_copy(
                update={"raw": change(record.raw), "unused": record.unused and pair(record.unused)}
            )

        pairs = {part: tuple(map(pair, getattr(self, part))) for part in ("training", "validation")}
        return self.model_copy(update={**pairs, "pictures": tuple(map(picture, self.pictures))})


class Project:
    """A project folder. Nothing is written to it before the first `update`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self.model_path = self.folder / "best.safetensors"
        self.loaded_path = self.folder / "loaded.safetensors"
        #: The general model as it was when this project first started from it.
        self.general_path = self.folder / "general.safetensors"
        self.checkpoints = self.folder / "checkpoints"
        self.curves_path = self.folder / "curves.csv"
        self.snapshots = self.folder / "snapshots"
        self.tensorboard = self.folder / "tensorboard"
        self.status_path = self.folder / "status.json"
        self.copies = self.folder / "data"
        self.annotations = self.folder / "annotations"
        self.results = self.folder / "results"
        self.review = self.folder / "review"
        self.training_lock = self.folder / ".training.lock"
        self.window_lock = self.folder / ".window.lock"
        #: Whether the `window_lock` is held for this very object.
        self.holds_window_lock = False
        #: Held from copying an image in until the manifest refers to it, so that it is not deleted as unused.
        self.storing_images = threading.RLock()
        self._pinned_copies: set[Path | str | None] = set()
        self._updating = threading.RLock()
        self.manifest = self._load() if self.exists else Manifest()
        if not self.exists and self.folder.exists() and not _is_empty_folder(self.folder):
            raise InputError(f"{folder} is not a project, and is not empty. Choose a new or empty folder.")

    @property
    def exists(self) -> bool:
        return is_project(self.folder)

    @property
    def training_parts(self) -> tuple[Path, ...]:
        """All that training writes: the network and its history."""
        return self.checkpoints, self.model_path, self.curves_path, self.status_path, self.snapshots, self.tensorboard

    def pretraining(self) -> Project:
        """The nested project that holds the pretraining, which so survives when training starts over."""
        return Project(self.folder / "pretraining")

    def pretrained_model(self) -> Path | None:
        if not is_project(self.folder / "pretraining"):
            return None
        path = self.pretraining().model_path
        return path if path.exists() else None

    def check_parts(self) -> None:
        """Refuse links and devices, before writing to a project that may be someone else's. This lists every file."""
        if self.exists:
            check_no_links([*(self.folder / name for name in _PARTS), *self.folder.glob(".*.lock")])

    def reload(self) -> None:
        with self._updating:
            self.manifest = self._load() if self.exists else self.manifest

    def update(self, **changes: Any) -> None:
        """Change fields of the manifest. The others are reread from the disk, where another process may write."""
        self.change(lambda _: changes)

    def change(self, changes: Callable[[Manifest], dict[str, Any]]) -> None:
        """As `update`, for changes that depend on the manifest as it is on the disk."""
        with self._updating, briefly_locked(self.folder / ".manifest.lock"):
            stored = self._load() if self.exists else None
            before = stored or self.manifest
            manifest = before.model_copy(update=changes(before))
            if manifest.pictures:
                manifest = manifest.model_copy(update={"format_version": FORMAT_VERSION})
            if stored is None or _encoded(manifest) != _encoded(stored):
                write_bytes(self.folder / _MANIFEST, _encoded(manifest))
            self.manifest = manifest

    def name_images(self, names: dict[str, str]) -> None:
        """Add to the names, or change some."""
        if not names.items() <= self.manifest.names.items():
            self.change(lambda manifest: {"names": manifest.names | names})

    def forget_loaded(self) -> None:
        if self.manifest.loaded:
            self.update(loaded=None)
            remove(self.loaded_path)

    def refer_to(self, source: ImageSpec) -> Reference:
        if source.path is None or is_url(source.path):
            return Reference(source=source)
        try:
            relative = Path(os.path.relpath(source.path, self.folder)).as_posix()
        except ValueError:  # On Windows no relative path leads to another drive.
            return Reference(source=source)
        is_inside = Path(source.path).is_relative_to(self.folder)
        return Reference(source=source.model_copy(update={"path": None}) if is_inside else source, relative=relative)

    def locate(self, reference: Reference) -> Path | str | None:
        """Where the image is now: its path or its address; or None if it is not to be found."""
        if is_url(reference.source.path):
            return reference.source.path
        for recorded in filter(None, (reference.source.path, reference.relative)):
            # No system can look up every text, such as one with a NUL, or links that lead in a circle.
            with contextlib.suppress(ValueError, RuntimeError, OSError):
                place = (self.folder / recorded).resolve()
                if is_present(place):
                    return place
        return None

    def painting_of(self, record: PairRecord) -> Path | None:
        """The folder of the pair's labels and mask, if they were painted in this project."""
        path = self.locate(record.labels)
        return path.parent if isinstance(path, Path) and path.is_relative_to(self.annotations) else None

    @property
    def split(self) -> SplitRecord:
        return SplitRecord(
            images=tuple(pair.raw.key for pair in self.manifest.training), held_back=self.manifest.held_back
        )

    def archived_trainings(self) -> list[Path]:
        """The folders in `earlier/` that hold a model."""
        return sorted(path.parent for path in self.folder.glob(f"earlier/training*/{self.model_path.name}"))

    def archive_training(self) -> None:
        """Move the network and its history into `earlier/`, so that training starts over and nothing is lost."""
        if parts := [part for part in self.training_parts if part.exists()]:
            archive = unused_path(self.folder / "earlier", "training")
            write_bytes(archive / _SPLIT, self.split.model_dump_json().encode())
            # The checkpoints go last: while they are here, a crash leaves a project whose training resumes.
            _move_all(parts[::-1], archive)

    def archive_copy_of_training(self) -> None:
        """Copy the network and its curves into `earlier/`, before training goes on in another way."""
        with replacing(unused_path(self.folder / "earlier", "training")) as scratch:
            write_bytes(scratch / _SPLIT, self.split.model_dump_json().encode())
            for part in (self.checkpoints, self.model_path, self.curves_path, self.status_path):
                if part.exists():
                    copy_finished(part, scratch / part.name)

    def restore_training(self, archive: Path) -> None:
        """Swap the network and its history for those of an archived training."""
        self.archive_training()
        _move_all([archive / part.name for part in self.training_parts if (archive / part.name).exists()], self.folder)
        remove(archive)

    def adopt_training(self, other: Project) -> None:
        """Move in the network and history of a project on the same disk, once our own are archived."""
        _move_all([part for part in other.training_parts if part.exists()], self.folder)

    def check_copy(self, folder: Path) -> None:
        """Refuse a folder that cannot take a copy of the project."""
        copy = Project(folder)
        if copy.exists or copy.folder.is_relative_to(self.folder):
            raise InputError(f"{folder} is a project already, or lies within this one. Choose a new or empty folder.")

    def copy_to(self, folder: Path) -> Project:
        """A copy of the whole project, which refers to the same files outside it."""
        self.check_copy(folder)
        copy = Project(folder)

        def moved(image: Reference) -> Reference:
            path = image.source.path and self.locate(image)
            return copy.refer_to(image.source.model_copy(update={"path": str(path)})) if path else image

        copy.manifest = self.manifest.with_references(moved)
        with building_project(copy.folder) as scratch:
            if self.exists:
                copy_finished(self.folder, scratch)
            write_bytes(scratch / _MANIFEST, _encoded(copy.manifest))
        return copy

    def pin_copies(self) -> None:
        """Keep the copied images that are in use now for as long as this object lives, since layers may show them."""
        self._pinned_copies = self._used_copies()

    def delete_unused_copies(self) -> None:
        """Delete the copied images that no pair refers to, unless a window may be showing them."""
        if not self.holds_window_lock and holder_of(self.window_lock):
            return
        for copy in set(self.copies.glob("*.zarr")) - self._used_copies() - self._pinned_copies:
            remove(copy)

    def _used_copies(self) -> set[Path | str | None]:
        pairs = self.manifest.pairs
        used = {self.locate(image) for pair in pairs for image in (pair.raw, pair.labels, pair.mask) if image}
        return used | {self.locate(picture.raw) for picture in self.manifest.pictures if not picture.raw.source.path}

    def log(self, text: str) -> None:
        """Append a line to `log.txt`. A failure to write it is ignored."""
        if self.exists:
            path = self.folder / "log.txt"
            with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S}  {text}\n")

    def _load(self) -> Manifest:
        remedy = "Restore it from a backup. The labels in 'annotations' and the model can be opened without it."
        return read_record(self.folder / _MANIFEST, Manifest, remedy)


@contextlib.contextmanager
def building_project(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose content arrives in the new or empty `folder` only if the block succeeds."""
    if not folder.exists():
        with replacing(folder) as scratch:
            yield scratch
        return
    # It stays in place, since it may be a whole disk, or hold hidden files such as those of git.
    with scratch_beside(folder / _MANIFEST) as scratch:
        yield scratch
        parts = [part for part in scratch.iterdir() if not (folder / part.name).exists()]
        _move_all(sorted(parts, key=lambda part: part.name == _MANIFEST), folder)


def read_split(archive: Path) -> SplitRecord | None:
    """The split of an archived training. One of format 1 has none."""
    return read_record(archive / _SPLIT, SplitRecord, "Delete it.") if (archive / _SPLIT).exists() else None


def is_project(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file()


def unused_path(folder: Path, stem: str, suffix: str = "") -> Path:
    """`stem` in `folder`, numbered if need be."""
    names = itertools.chain([stem + suffix], (f"{stem}-{number}{suffix}" for number in itertools.count(2)))
    return next(folder / name for name in names if not (folder / name).exists())


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(is_hidden(entry.name) for entry in path.iterdir())


def _encoded(manifest: Manifest) -> bytes:
    return manifest.model_dump_json(indent=1, exclude_none=True).encode()


def _move_all(parts: list[Path], folder: Path) -> None:
    """Move all `parts` or none: on Windows, one that another program has open cannot be moved."""
    with contextlib.ExitStack() as undoing:
        for part in parts:
            replace_file(part, folder / part.name)
            undoing.callback(replace_file, folder / part.name, part)
        undoing.pop_all()
