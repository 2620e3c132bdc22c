"""The data of a project: open pairs on one side, references in `project.json` on the other."""

from collections.abc import Sequence
from dataclasses import dataclass

from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.progress import Watcher
from affseg.store.image import Image, Labels, Source
from affseg.store.opening import as_image, as_labels
from affseg.store.project import PairRecord, Project, Reference, unused_path
from affseg.store.saving import save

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
        super().__init__(f"The project's {role} data {lost}. Say where it is now (--{role}).")


def open_data(project: Project) -> Data:
    manifest = project.manifest
    return Data(*([open_pair(project, r) for r in records] for records in (manifest.training, manifest.validation)))


def open_pair(project: Project, record: PairRecord, raw: Image | None = None) -> Pair:
    """The pair as it was recorded, or with a `raw` that replaces the recorded one."""

    def located(reference: Reference, role: str) -> tuple[object, Source]:
        if (path := project.locate(reference)) is None:
            raise MissingImage(reference, role)
        return path, reference.source

    raw = raw or as_image(*located(record.raw, "raw"))
    mask = as_labels(*located(record.mask, "mask"), like=raw) if record.mask else None
    return Pair(raw, as_labels(*located(record.labels, "labels"), like=raw), mask, sparse=record.sparse)


def stored_bytes(image: Image | Labels) -> int:
    return image.samples * image.channels * image.box.size * image.dtype.itemsize


def record_data(project: Project, data: Data, watcher: Watcher, copy_limit: float = COPY_LIMIT) -> None:
    """Make `data` the project's. Images without a file are copied in, and copies that are out of use deleted."""

    def refer(image: Image | Labels, role: str) -> Reference:
        if image.source.path:
            return project.refer_to(image.source.model_copy(update={"axes": image.axes}))
        if stored_bytes(image) > copy_limit:
            watcher.notice(f"{image.name} has no file and is not copied, so the project will ask for it when reopened.")
            return Reference(source=image.source)
        path = unused_path(project.copies, role, ".zarr")
        save(image, path, watcher)
        return project.refer_to(Source(path=str(path)))

    def record(pair: Pair) -> PairRecord:
        mask = refer(pair.mask, "mask") if pair.mask else None
        return PairRecord(
            raw=refer(pair.raw, "raw"), labels=refer(pair.labels, "labels"), mask=mask, sparse=pair.sparse
        )

    project.update()
    project.update(training=tuple(map(record, data.training)), validation=tuple(map(record, data.validation)))
    project.delete_unused_copies()
