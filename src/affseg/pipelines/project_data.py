"""The data of a project: open pairs on one side, references in `project.json` on the other."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from affseg.annotation.painting import Painting
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.pipelines.image_names import name_of
from affseg.progress import Monitor
from affseg.store.formats.remote import check_trusted
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.keys import key_text
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Manifest, PairRecord, Project, Reference
from affseg.store.saving import blocks_of, save

#: An image without a file is copied into the project if it has at most this many bytes, unless told otherwise.
COPY_LIMIT = 2**30


@dataclass(frozen=True)
class Data:
    training: Sequence[Pair] = ()
    validation: Sequence[Pair] = ()


class MissingImage(InputError):
    """An image of the project is not where it was."""

    def __init__(self, reference: Reference, role: str) -> None:
        self.reference = reference
        where = reference.source.path or reference.relative
        lost = f"is no longer at {where}" if where else "had no file, and was not copied into the project"
        super().__init__(f"The project's {role} data {lost}. Say where it is now.")


def open_pair(project: Project, record: PairRecord, raw: Image | None = None) -> Pair:
    """The pair as it was recorded, or with a `raw` that replaces the recorded one."""
    raw = raw or as_image(*_located(project, record.raw, "raw"))
    if folder := project.painting_of(record):
        return Painting(folder, raw).pair
    mask = as_labels(*_located(project, record.mask, "mask"), like=raw) if record.mask else None
    return Pair(raw, as_labels(*_located(project, record.labels, "labels"), like=raw), mask, sparse=record.sparse)


def open_data(project: Project) -> tuple[list[Painting], Data]:
    """What is painted in the project, and the pairs that are not."""
    paintings, given = [], []
    for record in project.manifest.training:
        if folder := project.painting_of(record):
            paintings.append(Painting(folder, as_image(*_located(project, record.raw, "raw"))))
        else:
            given.append(open_pair(project, record))
    return paintings, Data(given, [open_pair(project, record) for record in project.manifest.validation])


def relocate(project: Project, missing: Reference, path: Path) -> None:
    """Record that an image of the project is now at `path`, once it is seen to fit its pair."""
    found = project.refer_to(missing.source.model_copy(update={"path": str(path.resolve())}))

    def mended(record: PairRecord) -> PairRecord:
        changes = {role: found for role in ("raw", "labels", "mask") if getattr(record, role) == missing}
        if changes:
            # Another image of the pair may be missing too, and is asked for next.
            with contextlib.suppress(MissingImage):
                open_pair(project, record.model_copy(update=changes))
        return record.model_copy(update=changes)

    as_image(path)
    project.update(**{part: tuple(map(mended, getattr(project.manifest, part))) for part in ("training", "validation")})


def record_data(project: Project, data: Data, monitor: Monitor, copy_limit: float = COPY_LIMIT) -> None:
    """Make `data` the project's. Images without a file are copied in, and copies that are out of use deleted."""

    def refer(image: Image | Labels, role: str) -> Reference:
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
        copy = project.refer_to(image.source.model_copy(update={"path": str(path), "axes": None}))
        if name := name_of(project, image):
            project.name_images({copy.key: name})
        return copy

    def record(pair: Pair) -> PairRecord:
        mask = refer(pair.mask, "mask") if pair.mask else None
        return PairRecord(
            raw=refer(pair.raw, "raw"), labels=refer(pair.labels, "labels"), mask=mask, sparse=pair.sparse
        )

    project.update()
    training, validation = (tuple(map(record, pairs)) for pairs in (data.training, data.validation))
    painted = {None, *map(project.painting_of, training)}

    def changes(stored: Manifest) -> dict[str, Any]:
        # A window may have begun a painting since `data` was gathered, and those labels exist nowhere else.
        pairs = (*training, *(old for old in stored.training if project.painting_of(old) not in painted))
        # Cells are held back by the number of their pair, which now may stand for another image.
        is_same = all(
            old.raw.relative == new.raw.relative or old.labels == new.labels
            for old, new in zip(stored.training, pairs, strict=False)
        )
        return {"training": pairs, "validation": validation, "held_back": stored.held_back if is_same else None}

    project.change(changes)
    project.delete_unused_copies()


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
