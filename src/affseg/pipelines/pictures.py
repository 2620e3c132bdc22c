"""The project's list of pictures, each with its labels and its role: opening it, storing it, and pairing new files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from affseg.annotation.dots import DotLabels, DottedImage
from affseg.annotation.painting import Painting
from affseg.annotation.pair import Pair
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.image_names import name_at
from affseg.pipelines.project import open_pair_or_painting, record_data, record_of_pair, store_reference
from affseg.progress import NO_MONITOR
from affseg.store.formats.remote import check_trusted
from affseg.store.image import Image, ImageSpec
from affseg.store.opening import as_image
from affseg.store.paths import pair_by_name
from affseg.store.project import PairRecord, PictureRecord, Project, Reference, Role

_ROLES_OF_GROUPS = {
    **dict.fromkeys(("train", "training"), Role.LEARN),
    **dict.fromkeys(("val", "valid", "validation"), Role.SCORE),
    **dict.fromkeys(("test", "testing"), Role.SEGMENT),
}


@dataclass(eq=False)
class ProjectPicture:
    """One image of a project, which may hold several samples."""

    name: str
    source: ImageSpec
    #: None until it is needed, since a project may list thousands.
    image: Image | None = None
    pair: Pair | None = None
    #: If the labels of `pair` are painted in the project.
    painting: Painting | None = None
    condition: str = ""
    #: None stands for learning from it as soon as it has labels.
    chosen_role: Role | None = None
    #: The number of objects in its result, when that was last open.
    count: int | None = None
    #: Those that lie beside the `painting`.
    dots: DottedImage | None = None

    @classmethod
    def of(cls, name: str, image: Image, pair: Pair | None = None) -> "ProjectPicture":
        """A picture that has just been opened. The group of a container that it lies in may give it a role."""
        return cls(name, image.source, image, pair, chosen_role=role_of_group(name))

    @property
    def has_labels(self) -> bool:
        """Of any kind."""
        return self.has_voxel_labels or bool(self.dots and self.dots.pictures)

    @property
    def has_voxel_labels(self) -> bool:
        return not self.painting.is_blank if self.painting else self.pair is not None

    @property
    def role(self) -> Role:
        return self.chosen_role or (Role.LEARN if self.has_labels else Role.SEGMENT)

    def open(self) -> Image:
        """The image, which is opened anew unless it is held."""
        return self.image or as_image(self.source.path, self.source)


def open_pictures(project: Project, dots: DotLabels | None = None) -> tuple[list[ProjectPicture], list[ProjectPicture]]:
    """All the project's pictures; and those that it learns from, in the order that its holdout refers to.

    The training and validation pairs count over the list, since the command line changes only those.
    """
    manifest, dots = project.manifest, dots or DotLabels(project)
    listed = [(record, _unopened(project, record)) for record in manifest.pictures]
    pictures = [picture for _, picture in listed]

    def picture_for(pair: PairRecord, role: Role) -> ProjectPicture:
        free = (picture for record, picture in listed if record.raw.key == pair.raw.key and not picture.pair)
        if (picture := next(free, None)) is None:
            picture = _unopened(project, PictureRecord(raw=pair.raw))
            pictures.append(picture)
        _open_labels(project, picture, pair, dots)
        if picture.role is not role:
            picture.chosen_role = role
        return picture

    learned = [picture_for(pair, Role.LEARN) for pair in manifest.training]
    for pair in manifest.validation:
        picture_for(pair, Role.SCORE)
    for record, picture in listed:
        if record.unused and not picture.pair:
            _open_labels(project, picture, record.unused, dots)
    return pictures, learned


def record_pictures(
    project: Project, pictures: Sequence[ProjectPicture], data: TrainingData, copy_limit: float, *, with_data: bool
) -> None:
    """Store the list; and `with_data`, the training and validation pairs. An image without a file needs labels."""
    in_use = {*data.training, *data.validation}

    def record(picture: ProjectPicture) -> PictureRecord:
        pair, unused = picture.pair, None
        raw = store_reference(project, pair.raw, "raw", NO_MONITOR, copy_limit) if pair else None
        if pair and pair not in in_use:
            unused = record_of_pair(project, pair, NO_MONITOR, copy_limit)
        return PictureRecord(
            raw=raw or project.refer_to(picture.source),
            condition=picture.condition,
            role=picture.chosen_role,
            count=picture.count,
            unused=unused,
        )

    stored = [picture for picture in pictures if picture.source.path or picture.pair]
    with project.storing_images:
        project.update()
        records = tuple(map(record, stored))
        names = {record.raw.key: picture.name for record, picture in zip(records, stored, strict=True)}
        project.change(lambda manifest: {"pictures": records, "names": manifest.names | names})
        if with_data:
            record_data(project, data, NO_MONITOR, copy_limit)


def role_of_group(name: str) -> Role | None:
    """The role that an array's place in a container gives it, as for "val/raw"."""
    words = re.findall(r"[a-z]+", str(PurePosixPath(name).parent).casefold())
    return next((_ROLES_OF_GROUPS[word] for word in words if word in _ROLES_OF_GROUPS), None)


def pair_up(images: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    """The labels of each image, among names that were opened together: by their group, or else by their names."""
    pairs: dict[str, str] = {}

    def match(some_images: list[str], some_labels: list[str]) -> None:
        free_images = [name for name in some_images if name not in pairs]
        free_labels = [name for name in some_labels if name not in pairs.values()]
        pairs.update(pair_by_name(free_images, free_labels).pairs)
        if len(some_images) == 1 and some_images[0] not in pairs and free_labels:
            pairs[some_images[0]] = free_labels[0]

    def within(group: PurePosixPath, names: Sequence[str]) -> list[str]:
        return [name for name in names if PurePosixPath(name).parent == group]

    for group in dict.fromkeys(PurePosixPath(name).parent for name in images):
        match(within(group, images), within(group, labels))
    match(list(images), list(labels))
    return pairs


def _unopened(project: Project, record: PictureRecord) -> ProjectPicture:
    name = name_at(project, record.raw) or "raw"
    source = _located_source(project, record.raw)
    return ProjectPicture(name, source, condition=record.condition, chosen_role=record.role, count=record.count)


def _located_source(project: Project, reference: Reference) -> ImageSpec:
    """A picture that has gone keeps its path, and says so only when it is looked at."""
    if (path := project.locate(reference)) is None:
        return reference.source
    check_trusted(path)
    return reference.source.model_copy(update={"path": str(path)})


def _open_labels(project: Project, picture: ProjectPicture, record: PairRecord, dots: DotLabels) -> None:
    picture.pair, picture.painting = open_pair_or_painting(project, record)
    picture.image, picture.dots = picture.pair.raw, dots.on(picture.pair)
    picture.source = picture.image.source
