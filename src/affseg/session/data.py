"""The project's images and labels: those painted in it, and those from elsewhere, each with its role."""

import contextlib
import enum
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from psygnal import Signal

from affseg.annotation.label_kinds import SplitMask
from affseg.annotation.painting import Painting
from affseg.annotation.pair import Pair
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.pipelines.datatypes import COPY_LIMIT, TrainingData
from affseg.pipelines.open_pairs import find_mask, open_folders
from affseg.pipelines.project import ProjectLock, new_painting, open_data, record_data
from affseg.progress import Monitor
from affseg.session.autosave import Autosave
from affseg.session.jobs import Job, JobQueue
from affseg.settings.choices import Choices
from affseg.store import recent
from affseg.store.image import Image, ImageSpec, Labels, Raster
from affseg.store.project import Project


class Role(enum.StrEnum):
    TRAINING = "training"
    VALIDATION = "validation"


class DataController:
    #: The pairs in `extra_pairs`.
    extra_pairs_changed = Signal()

    def __init__(self, project: Project, lock: ProjectLock, jobs: JobQueue) -> None:
        self._project = project
        self._lock = lock
        self.paintings, external = open_data(project)
        self.classes = ClassLabels(project)
        #: The pair of the layers that are chosen in the window, unless its labels are one of the `paintings`.
        self.selected: Pair | None = None
        #: The further pairs that are not painted in the project.
        self.extra_pairs = dict.fromkeys(external.training, Role.TRAINING)
        self.extra_pairs |= dict.fromkeys(external.validation, Role.VALIDATION)
        #: An image without a file is copied into the project if it has at most this many bytes.
        self.copy_limit: float = COPY_LIMIT
        self._copied_into_painting: Pair | None = None
        self.painting_job: Job[Painting] = Job(jobs, "new-painting", self._add_painting)
        self.folders_job: Job[list[Pair]] = Job(jobs, "open-folders")
        self.mask_job: Job[SplitMask | None] = Job(jobs, "detect-mask")
        self.save_as_job: Job[Path] = Job(jobs, "save-as")
        self.autosave = Autosave(project, lock, self.paintings, self.classes)
        Job[None](jobs, "autosave").start(self.autosave.run)

    @property
    def external(self) -> list[Pair]:
        """The training pairs whose labels are not painted in the project."""
        extra_pairs = self._with_role(Role.TRAINING)
        return [self.selected, *extra_pairs] if self.selected else extra_pairs

    @property
    def training(self) -> list[Pair]:
        return [*(painting.pair for painting in self.paintings), *self.external]

    @property
    def validation(self) -> list[Pair]:
        return self._with_role(Role.VALIDATION)

    @property
    def pairs(self) -> TrainingData:
        """The training and validation pairs as they are now, for a job to hold."""
        return TrainingData(self.training, self.validation)

    @property
    def rasters(self) -> list[Image | Labels]:
        """Every image, labels and mask of the pairs."""
        pairs = (*self.training, *self.validation)
        return [part for pair in pairs for part in (pair.raw, pair.labels, pair.mask) if part]

    def select(self, pair: Pair | None) -> None:
        self.selected = pair

    def add(self, pairs: Sequence[Pair], role: Role = Role.TRAINING) -> None:
        self.extra_pairs |= dict.fromkeys(pairs, role)
        self.extra_pairs_changed.emit()

    def remove(self, pair: Pair) -> None:
        del self.extra_pairs[pair]
        self.extra_pairs_changed.emit()

    def reread(self, painting: Painting, raw: Image) -> None:
        """Give a painting its image with other channels or another calibration."""
        if (raw.samples, raw.shape) != (painting.pair.raw.samples, painting.pair.raw.shape):
            raise InputError("The axes cannot change once the image has been annotated. Put them back.")
        painting.pair.raw = raw

    def rename(self, raster: Raster, name: str) -> None:
        """Have `raster` called so when the project is reopened."""
        if raster.source.path:
            self.autosave.save_name(raster, name)
        else:
            raster.name, raster.layer_name = f"'{name}'", name

    def copy_large_images(self, is_on: bool) -> None:
        self.copy_limit = math.inf if is_on else COPY_LIMIT

    def detect_mask(self, labels: Labels | None) -> None:
        """`mask_job` gives the pieces of `labels` if they are a mask. Finding that out may take reading all of them."""
        self.mask_job.start(lambda _: find_mask(labels) if labels else None)

    def open_folders(self, raw: Path, labels: Path, spec: ImageSpec, *, sparse: bool) -> None:
        """`folders_job` gives the pictures of two folders as independent images, paired by name."""
        self.folders_job.start(partial(open_folders, raw, labels, spec, sparse=sparse))

    def start_painting(self, raw: Image, initial: Pair | None, choices: Choices, after: Job) -> None:
        """Make labels for `raw` in the project. They begin as a copy of `initial`, and take its place."""
        self._lock.take()
        self._copied_into_painting = initial
        project, validation, copy_limit = self._project, self.validation, self.copy_limit
        painted = [painting.pair for painting in self.paintings]
        external = [pair for pair in self.external if pair is not initial]

        def work(monitor: Monitor) -> Painting:
            project.update(choices=choices)
            painting = new_painting(project, raw, initial, monitor)
            record_data(project, TrainingData([*painted, painting.pair, *external], validation), monitor, copy_limit)
            return painting

        self.painting_job.start(work, after=after)

    def save_as(self, folder: Path, choices: Choices) -> None:
        """`save_as_job` gives the folder of a copy of the project, with any strokes that could not be saved."""
        self._project.check_copy(folder)
        project, autosave, data, copy_limit = self._project, self.autosave, self.pairs, self.copy_limit

        def work(monitor: Monitor) -> Path:
            # This is also the way out of a project that cannot be written to.
            with contextlib.suppress(OSError):
                if data.training:
                    record_data(project, data, monitor.quiet(), copy_limit)
            copy = autosave.copy_to(folder)
            copy.update(choices=choices)
            return copy.folder

        self.save_as_job.start(work)

    def _with_role(self, role: Role) -> list[Pair]:
        return [pair for pair in self.extra_pairs if self.extra_pairs[pair] is role]

    def _add_painting(self, painting: Painting) -> None:
        self.paintings.append(painting)
        if self._copied_into_painting is self.selected:
            self.selected = None
        elif self._copied_into_painting in self.extra_pairs:
            self.remove(self._copied_into_painting)
        recent.remember(self._project.folder)
