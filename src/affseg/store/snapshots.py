"""Snapshots of training, stored as zarr groups in the project."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from affseg.geometry import Box, Frame, Shape
from affseg.store import limits
from affseg.store.atomic import put_in_place, remove, scratch_beside
from affseg.store.records import Record, damaged, parse_record
from affseg.store.zarr_read import open_own
from affseg.store.zarr_write import create_group, create_image, read_attributes

_REMEDY = "Delete it."


class _SnapshotAttributes(Record):
    step: int
    pair: NonNegativeInt
    sample: NonNegativeInt
    start: Shape
    offsets: tuple[Shape, ...]
    arrays: tuple[Annotated[str, Field(pattern=r"^[a-z_]{1,40}$")], ...]


@dataclass(frozen=True)
class Snapshot:
    """The network's inputs, targets and outputs in one `box` of a training image at one step.

    Each of the `arrays` is (channels, *box.shape). Affinities, their weights and their loss gradient have one
    channel for each of the `offsets`.
    """

    step: int
    pair: int
    sample: int
    box: Box
    offsets: tuple[Shape, ...]
    arrays: dict[str, np.ndarray]


def write_snapshot(folder: Path, snapshot: Snapshot, image_frame: Frame, keep: int) -> Path:
    """Store a snapshot, and thin out earlier ones so that at most `keep` remain."""
    path = folder / f"step-{snapshot.step:08d}.zarr"
    frame = image_frame.starting_at(snapshot.box.start)
    axes = "c" + "zyx"[-len(snapshot.box.shape) :]
    place = {"step": snapshot.step, "pair": snapshot.pair, "sample": snapshot.sample, "start": snapshot.box.start}
    # Not `replacing`, whose fsync would hold up training.
    with scratch_beside(path) as scratch:
        create_group(scratch, **place, offsets=snapshot.offsets, arrays=list(snapshot.arrays))
        for name, data in snapshot.arrays.items():
            create_image(scratch / name, axes, data.shape, data.dtype, frame, data.shape)[...] = data
        put_in_place(scratch, path)
    paths = list_snapshots(folder)
    while len(paths) > keep:
        # Dropping the one in the narrowest gap leaves the whole history evenly covered.
        steps = np.array([int(p.stem.removeprefix("step-")) for p in paths])
        remove(paths.pop(1 + int(np.argmin(steps[2:] - steps[:-2])) if keep > 1 else 0))
    return path


def list_snapshots(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-{'[0-9]' * 8}.zarr"))


def read_snapshot(path: Path, output: str = "affinities") -> Snapshot:
    """Read a snapshot, which must hold the raw and the network's `output`."""
    stated = parse_record(read_attributes(path), path, _SnapshotAttributes, _REMEDY)
    stored = {name: open_own(path / name).array for name in stated.arrays}
    if sum(array.size * array.dtype.itemsize for array in stored.values()) > limits.MAX_SNAPSHOT_BYTES:
        raise limits.past_limit(str(path), "bytes", limits.MAX_SNAPSHOT_BYTES, _REMEDY)
    if {"raw", output} - stored.keys() or any(array.ndim != len(stated.start) + 1 for array in stored.values()):
        raise damaged(path, "its parts do not fit together", _REMEDY)
    box = Box.at(stated.start, stored["raw"].shape[1:])
    arrays = {name: array[...] for name, array in stored.items()}
    return Snapshot(stated.step, stated.pair, stated.sample, box, stated.offsets, arrays)
