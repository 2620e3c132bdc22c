"""The project's pictures: the one that the user looks at, and which are learned from and scored on."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from psygnal import Signal

from affseg.annotation.dots import DotLabels, DottedImage
from affseg.annotation.label_kinds import SplitMask
from affseg.annotation.painting import Painting
from affseg.annotation.pair import Pair
from affseg.annotation.voxel_classes import ClassLabels
from affseg.errors import InputError
from affseg.pipelines.datatypes import COPY_LIMIT, TrainingData
from affseg.pipelines.image_names import file_name
from affseg.pipelines.open_pairs import find_mask, open_folders
from affseg.pipelines.pictures import ProjectPicture, open_pictures
from affseg.pipelines.project import ProjectLock
from affseg.progress import Monitor
from affseg.session.autosave import Autosave, PictureList
from affseg.session.jobs import Job, JobQueue
from affseg.settings.choices import Choices
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.opening import as_labels
from affseg.store.project import Project, Role


class DataController:
    #: The list, or a name, condition, role, count or the labels of a picture in it.
    pictures_changed = Signal()
    #: `current` is another picture, or its image is read in another way.
    current_changed = Signal()
    #: What is learned from or scored on. Painting within a picture does not count.
    pairs_changed = Signal()

    def __init__(self, project: Project, lock: ProjectLock, jobs: JobQueue) -> None:
        self._project = project
        self.dots = DotLabels(project)
        # The second list keeps its order, since the holdout knows pictures by their place in it.
        self.pictures, self._in_training_order = open_pictures(project, self.dots)
        #: The picture that the user looks at. Its image is open.
        self.current: ProjectPicture | None = None
        self.classes = ClassLabels(project)
        #: An image without a file is copied into the project if it has at most this many bytes.
        self.copy_limit: float = COPY_LIMIT
        self.pairs = self._gather_pairs()
        self._readings = self._list().readings
        self.folders_job: Job[list[Pair]] = Job(jobs, "open-folders", self._add_pairs)
        self.mask_job: Job[SplitMask | None] = Job(jobs, "detect-mask")
        self.save_as_job: Job[Path] = Job(jobs, "save-as")
        self.autosave = Autosave(project, lock, self._list(), self.classes, self.dots)
        Job[None](jobs, "autosave").start(self.autosave.run)

    @property
    def image(self) -> Image | None:
        return self.current.image if self.current else None

    @property
    def training(self) -> Sequence[Pair]:
        return self.pairs.training

    @property
    def validation(self) -> Sequence[Pair]:
        return self.pairs.validation

    @property
    def paintings(self) -> list[Painting]:
        """Those of the training pairs, in their order."""
        return [p.painting for p in self._in_training_order if p.painting and p.pair in self.training]

    @property
    def has_objects(self) -> bool:
        """Whether an object has been labelled on a training pair."""
        paintings = self.paintings
        return len(paintings) < len(self.training) or any(p.unused_id() > 1 and not p.is_blank for p in paintings)

    @property
    def dotted(self) -> list[DottedImage]:
        """The training pairs' dots, where there are any, or any complete boxes."""
        return [p.dots for p in self._in_training_order if p.dots and p.dots.pictures and self._learns_from(p)]

    @property
    def has_dots(self) -> bool:
        return bool(self.dotted)

    @property
    def can_learn_dots(self) -> bool:
        """Whether there is a dot, and a complete region to tell it from the background."""
        return any(each.dots for each in self.dotted) and any(each.has_complete_region for each in self.dotted)

    @property
    def rasters(self) -> list[Image | Labels]:
        """Every image, labels and mask of the pictures that have labels."""
        pairs = filter(None, (picture.pair for picture in self.pictures))
        return [part for pair in pairs for part in (pair.raw, pair.labels, pair.mask) if part]

    def picture_of(self, image: Image) -> ProjectPicture | None:
        """The picture that `image` is, or whose file it was opened from."""
        candidates = [*filter(None, [self.current]), *self.pictures]
        is_open = (picture for picture in candidates if picture.image and picture.image.is_same_image(image))
        place = image.source.path, image.source.files
        of_file = (
            picture for picture in candidates if place[0] and (picture.source.path, picture.source.files) == place
        )
        return next(is_open, None) or next(of_file, None)

    def show(self, picture: ProjectPicture | None) -> None:
        """Look at another picture. That changes nothing that is trained on."""
        if picture is self.current:
            return
        if picture:
            picture.image = picture.open()
        former, self.current = self.current, picture
        # Paging through thousands of pictures must not leave all their files open.
        if former and former.source.path and not former.pair:
            former.image = None
        self.current_changed.emit()

    def add(self, pictures: Sequence[ProjectPicture]) -> None:
        self.pictures = [*self.pictures, *pictures]
        self._update()

    def remove(self, pictures: Sequence[ProjectPicture]) -> None:
        """Take pictures off the list. No file is deleted."""
        if painted := [picture for picture in pictures if picture.painting and picture.has_labels]:
            raise InputError(
                f"Your labels on {painted[0].name} exist nowhere else, so it stays in the list. "
                "To stop learning from it, set its role to 'only segment'."
            )
        leaving = set(pictures)
        self.pictures = [picture for picture in self.pictures if picture not in leaving]
        if self.current in leaving:
            self.show(None)
        self._update()

    def set_role(self, pictures: Sequence[ProjectPicture], role: Role) -> None:
        for picture in pictures:
            picture.chosen_role = role
        self._update()

    def set_condition(self, pictures: Sequence[ProjectPicture], condition: str) -> None:
        for picture in pictures:
            picture.condition = condition.strip()
        self._update()

    def rename(self, picture: ProjectPicture, name: str) -> None:
        picture.name = name.strip() or picture.name
        self._update()

    def set_count(self, picture: ProjectPicture, count: int | None) -> None:
        if count != picture.count:
            picture.count = count
            self._update()

    def set_counts(self, counts: Mapping[ProjectPicture, int | None]) -> None:
        for picture, count in counts.items():
            picture.count = count
        self._update()

    def set_labels(self, picture: ProjectPicture, labels: Labels | None, mask: Labels | None, *, sparse: bool) -> None:
        """Give a picture labels from a file or a layer, or take them away."""
        if picture.painting and picture.has_labels:
            raise InputError(f"{picture.name} has labels that you made in this project, which others cannot replace.")
        picture.image = picture.open()
        picture.pair = Pair(picture.image, labels, mask, sparse=sparse) if labels else None
        picture.painting = picture.dots = None
        self._update()

    def set_painting(self, picture: ProjectPicture, painting: Painting) -> None:
        """Note that a painting has been made for `picture`, or has been edited and so may have become blank."""
        was_listed = painting is picture.painting and (painting.pair in self.training) == self._learns_from(picture)
        picture.painting, picture.pair, picture.image = painting, painting.pair, painting.pair.raw
        picture.dots = self.dots.on(painting.pair)
        if not was_listed:
            self._update()

    def reread(self, picture: ProjectPicture, image: Image) -> None:
        """Give a picture its image with other axes, channels or calibration."""
        pair, before = picture.pair, picture.open()
        if picture.painting and (image.samples, image.shape) != (before.samples, before.shape):
            raise InputError("The axes cannot change once you have labelled the image. Put them back.")
        if picture.painting:
            picture.painting.pair.raw = image
        elif pair:
            picture.pair = None
            # Labels that fitted the other reading are offered again as a layer.
            with contextlib.suppress(InputError):
                picture.pair = Pair(image, as_labels(pair.labels, like=image), pair.mask, sparse=pair.sparse)
        picture.image, picture.source = image, image.source
        self._update()
        if picture is self.current:
            self.current_changed.emit()

    def set_channels(self, channels: tuple[int, ...] | None) -> None:
        """Choose the channels that the network sees, in all pictures, since one network must read them all."""
        sources = {picture: picture.source.model_copy(update={"channels": channels}) for picture in self.pictures}
        # All are tried before any is changed.
        images = {picture: Image(picture.image.stored, sources[picture]) for picture in sources if picture.image}
        for picture, source in sources.items():
            picture.source, picture.image = source, images.get(picture)
            if picture.pair:
                picture.pair.raw = images[picture]
        self._update()
        self.current_changed.emit()

    def save_again(self) -> None:
        """After work that has stored the pairs as they were when it was started."""
        self.autosave.save_pictures(self._list(), with_data=True)

    def copy_large_images(self, is_on: bool) -> None:
        self.copy_limit = math.inf if is_on else COPY_LIMIT

    def detect_mask(self, labels: Labels | None) -> None:
        """`mask_job` gives the pieces of `labels` if they are a mask. Finding that out may take reading all of them."""
        self.mask_job.start(lambda _: find_mask(labels) if labels else None)

    def open_folders(self, raw: Path, labels: Path) -> None:
        """Add the pictures of one folder, each with the labels of its name in the other."""
        spec = ImageSpec(channels=self.current.source.channels if self.current else None)
        self.folders_job.start(partial(open_folders, raw, labels, spec, sparse=False))

    def save_as(self, folder: Path, choices: Choices) -> None:
        """`save_as_job` gives the folder of a copy of the project, with any strokes that could not be saved."""
        self._project.check_copy(folder)
        autosave = self.autosave

        def work(monitor: Monitor) -> Path:
            copy = autosave.copy_to(folder)
            copy.update(choices=choices)
            return copy.folder

        self.save_as_job.start(work)

    def _learns_from(self, picture: ProjectPicture) -> bool:
        return picture.pair is not None and picture.role is Role.LEARN

    def _gather_pairs(self) -> TrainingData:
        listed = set(self.pictures)
        ordered = dict.fromkeys([*self._in_training_order, *filter(self._learns_from, self.pictures)])
        self._in_training_order = [picture for picture in ordered if picture in listed]
        training = [picture.pair for picture in filter(self._learns_from, self._in_training_order)]
        validation = [p.pair for p in self.pictures if p.role is Role.SCORE and p.has_voxel_labels]
        return TrainingData(list(filter(None, training)), list(filter(None, validation)))

    def _list(self) -> PictureList:
        return PictureList.of(list(map(replace, self.pictures)), self.pairs, self.copy_limit)

    def _update(self) -> None:
        self.pairs = self._gather_pairs()
        listed = self._list()
        self.autosave.save_pictures(listed)
        self.pictures_changed.emit()
        if listed.readings != self._readings:
            self._readings = listed.readings
            self.pairs_changed.emit()

    def _add_pairs(self, pairs: list[Pair]) -> None:
        new = [pair for pair in pairs if not ((known := self.picture_of(pair.raw)) and known.has_labels)]
        for pair in new:
            if known := self.picture_of(pair.raw):
                self.set_labels(known, pair.labels, None, sparse=False)
            else:
                self.add([ProjectPicture.of(file_name(pair.raw.name), pair.raw, pair)])
        self.show(self.current or self.pictures[0])
