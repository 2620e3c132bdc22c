"""Snapshots of training, stored as zarr in the project.

Each step has a group, `step-N.zarr`, with a subgroup for each place and one for the batch. Those hold the OME-Zarr
images `raw`, `labels`, `prediction`, `target`, `weights` and `gradient`; the last four hold all outputs.
A group of format 1 is a single place, with an image for each output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from zlib import crc32

import numpy as np
from pydantic import Field, NonNegativeInt

from affseg.geometry import Box, Frame, Shape
from affseg.store import limits
from affseg.store.atomic import put_in_place, remove, scratch_beside
from affseg.store.image import Image
from affseg.store.records import Record, damaged, parse_record
from affseg.store.zarr_read import open_own
from affseg.store.zarr_write import create_group, read_attributes, write_small_image

#: Labels that are learned from, labels that are only scored on, or the labels nearest to the user's view.
PlaceKind = Literal["learned", "held back", "view"]

_MAPS = ("prediction", "target", "weights", "gradient")
_BATCH = "batch"
_REMEDY = "Delete it."


@dataclass(frozen=True)
class Place:
    """A box in one sample of an image. `pair` was that image's number among the training and validation pairs."""

    kind: PlaceKind
    pair: NonNegativeInt
    sample: NonNegativeInt
    box: Box
    #: Of the raw voxels in the box, by which the image is found after the pairs have changed. Format 1 has none.
    checksum: int | None = None

    @classmethod
    def of(cls, kind: PlaceKind, pair: int, image: Image, sample: int, box: Box) -> "Place":
        return cls(kind, pair, sample, box, _checksum(image, sample, box))

    def find(self, images: Sequence[Image]) -> int | None:
        """The index of the image that this place lies in, if it is among `images`."""
        likeliest_first = sorted(range(len(images)), key=lambda number: number != self.pair)
        return next((number for number in likeliest_first if self._lies_in(images[number], number)), None)

    def _lies_in(self, image: Image, number: int) -> bool:
        if self.sample >= image.samples or len(self.box.shape) != len(image.shape) or self.box & image.box != self.box:
            return False
        if self.checksum is None:
            return number == self.pair
        return self.checksum == _checksum(image, self.sample, self.box)


@dataclass(frozen=True)
class OutputMaps:
    """One output of the network. Each map is (patches, channels, *space), or None if it was not recorded."""

    channel_names: tuple[str, ...]
    prediction: np.ndarray
    target: np.ndarray | None = None
    #: Each voxel's weight in the loss. It is 0 where the target is unknown.
    weights: np.ndarray | None = None
    #: Of the loss, by the output's logits.
    gradient: np.ndarray | None = None

    @classmethod
    def numbered(cls, name: str, prediction: np.ndarray, **maps: np.ndarray | None) -> "OutputMaps":
        """The maps of an output whose channels have no names of their own."""
        return cls(tuple(f"{name} {n + 1}" for n in range(prediction.shape[1])), prediction, **maps)


@dataclass(frozen=True)
class Snapshot:
    """What the network of one `step` made of a `place`, or of the augmented batch if that is None.

    Arrays are (patches, channels, *space), and a place is one patch. `raw` is normalised, `labels` holds codes (see
    `ops.codes`), and the affinities have a channel for each of the `offsets`.
    """

    step: int
    place: Place | None
    offsets: tuple[Shape, ...]
    raw: np.ndarray
    labels: np.ndarray | None
    outputs: dict[str, OutputMaps]


@dataclass(frozen=True)
class SnapshotContents:
    """What is stored for one step."""

    step: int
    places: tuple[Place, ...]
    has_batch: bool


class _Attributes(Record):
    format_version: int = 2
    step: int
    places: tuple[Place, ...]
    has_batch: bool


class _PartAttributes(Record):
    offsets: tuple[Shape, ...]
    #: The names of each output's channels, in the order in which they are stored.
    outputs: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(min_length=1)
    arrays: tuple[Literal["raw", "labels", "prediction", "target", "weights", "gradient"], ...]


class _Format1Attributes(Record):
    step: int
    pair: NonNegativeInt
    sample: NonNegativeInt
    start: Shape
    offsets: tuple[Shape, ...]
    arrays: tuple[Annotated[str, Field(pattern=r"^[a-z_]{1,40}$")], ...]


def write_snapshots(folder: Path, snapshots: Sequence[tuple[Snapshot, Frame]], keep: int) -> Path:
    """Store the snapshots of one step, each with the frame of its first voxel. At most `keep` steps remain."""
    step = snapshots[0][0].step
    path = folder / f"step-{step:08d}.zarr"
    places = tuple(snapshot.place for snapshot, _ in snapshots if snapshot.place)
    attributes = _Attributes(step=step, places=places, has_batch=len(places) < len(snapshots))
    # Not `replacing`, whose fsync would hold up training.
    with scratch_beside(path) as scratch:
        create_group(scratch, **attributes.model_dump(mode="json"))
        for snapshot, frame in snapshots:
            _write_part(scratch / _part_name(places, snapshot.place), snapshot, frame)
        put_in_place(scratch, path)
    paths = list_snapshots(folder)
    while len(paths) > keep:
        # Dropping the one in the narrowest gap leaves the whole history evenly covered.
        steps = np.array(list(map(step_of, paths)))
        remove(paths.pop(1 + int(np.argmin(steps[2:] - steps[:-2])) if keep > 1 else 0))
    return path


def list_snapshots(folder: Path) -> list[Path]:
    """The group of each step, the earliest first."""
    return sorted(folder.glob(f"step-{'[0-9]' * 8}.zarr"))


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def rewind_snapshots(folder: Path, step: int) -> None:
    """Delete the snapshots after `step`, whose training was never saved."""
    for path in list_snapshots(folder):
        if step_of(path) > step:
            remove(path)


def read_contents(path: Path) -> SnapshotContents:
    attributes = read_attributes(path)
    if "format_version" in attributes:
        stated = parse_record(attributes, path, _Attributes, _REMEDY)
        is_empty = not (stated.places or stated.has_batch)
        if is_empty or any(len(place.box.start) != len(place.box.stop) for place in stated.places):
            raise damaged(path, "its places are missing or impossible", _REMEDY)
        return SnapshotContents(stated.step, stated.places, stated.has_batch)
    old = parse_record(attributes, path, _Format1Attributes, _REMEDY)
    shape = open_own(path / "raw").array.shape[1:]
    if len(shape) != len(old.start):
        raise _misfit(path)
    return SnapshotContents(old.step, (Place("learned", old.pair, old.sample, Box.at(old.start, shape)),), False)


def read_snapshot(path: Path, place: Place | Literal["first", "batch"] = "first") -> Snapshot:
    """Read the batch of a step, or one of the places that `read_contents` lists."""
    contents = read_contents(path)
    wanted = place if isinstance(place, Place) else None
    if place == "first" and contents.places:
        wanted = contents.places[0]
    if "format_version" in read_attributes(path):
        snapshot = _read_part(path / _part_name(contents.places, wanted), contents.step, wanted)
    else:
        snapshot = _read_format_1(path, contents.places[0])
    if not _fits_together(snapshot):
        raise _misfit(path)
    return snapshot


def _checksum(image: Image, sample: int, box: Box) -> int:
    return crc32(np.ascontiguousarray(image.read(box, sample), np.float32).data)


def _part_name(places: Sequence[Place], place: Place | None) -> str:
    return f"place-{places.index(place) + 1}" if place else _BATCH


def _write_part(path: Path, snapshot: Snapshot, frame: Frame) -> None:
    arrays = {"raw": snapshot.raw}
    if snapshot.labels is not None:
        arrays["labels"] = snapshot.labels
    for name in _MAPS:
        maps = [getattr(output, name) for output in snapshot.outputs.values()]
        if all(each is not None for each in maps):
            arrays[name] = np.concatenate(maps, axis=1)
    outputs = {name: output.channel_names for name, output in snapshot.outputs.items()}
    create_group(path, offsets=snapshot.offsets, outputs=outputs, arrays=list(arrays))
    axes = "sc" + "zyx"[-len(frame.voxel_size) :]
    for name, data in arrays.items():
        write_small_image(path / name, axes, data, frame)


def _read_part(path: Path, step: int, place: Place | None) -> Snapshot:
    stated = parse_record(read_attributes(path), path, _PartAttributes, _REMEDY)
    arrays = _read_arrays(path, stated.arrays, required={"raw", "prediction"})
    outputs, first = {}, 0
    for output, names in stated.outputs.items():
        maps = {name: arrays[name][:, first : first + len(names)] for name in _MAPS if name in arrays}
        outputs[output] = OutputMaps(names, **maps)
        first += len(names)
    return Snapshot(step, place, stated.offsets, arrays["raw"], arrays.get("labels"), outputs)


def _read_format_1(path: Path, place: Place) -> Snapshot:
    stated = parse_record(read_attributes(path), path, _Format1Attributes, _REMEDY)
    arrays = {name: array[None] for name, array in _read_arrays(path, stated.arrays, required={"raw"}).items()}
    raw, labels = arrays.pop("raw"), arrays.pop("labels", None)
    maps = {"affinities": {name: arrays.pop(name, None) for name in ("target", "weights", "gradient")}}
    for name in [name for name in arrays if name.startswith("target_")]:
        maps[name.removeprefix("target_")] = {"target": arrays.pop(name)}
    outputs = {name: OutputMaps.numbered(name, values, **maps.get(name, {})) for name, values in arrays.items()}
    return Snapshot(stated.step, place, stated.offsets, raw, labels, outputs)


def _read_arrays(path: Path, names: Sequence[str], required: set[str]) -> dict[str, np.ndarray]:
    stored = {name: open_own(path / name).array for name in names}
    if sum(array.size * array.dtype.itemsize for array in stored.values()) > limits.MAX_SNAPSHOT_BYTES:
        raise limits.past_limit(str(path), "bytes", limits.MAX_SNAPSHOT_BYTES, _REMEDY)
    if required - stored.keys():
        raise _misfit(path)
    return {name: array[...] for name, array in stored.items()}


def _fits_together(snapshot: Snapshot) -> bool:
    patches, _, *space = snapshot.raw.shape
    arrays = [(snapshot.labels, 1)]
    for name, output in snapshot.outputs.items():
        channels = len(snapshot.offsets if name == "affinities" else output.channel_names)
        arrays += [(getattr(output, part), channels) for part in _MAPS]
    return (
        bool(snapshot.outputs and snapshot.raw.size)
        and len(space) in (2, 3)
        and (snapshot.place is None or (patches, *space) == (1, *snapshot.place.box.shape))
        and all(len(offset) == len(space) for offset in snapshot.offsets)
        and all(array is None or array.shape == (patches, channels, *space) for array, channels in arrays)
    )


def _misfit(path: Path) -> Exception:
    return damaged(path, "its parts do not fit together", _REMEDY)
