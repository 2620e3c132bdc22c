"""Snapshots of training, kept as zarr groups in the project."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from affseg.geometry import Box, Frame, Shape
from affseg.store.atomic import remove, replacing
from affseg.store.formats.dispatch import open_stored
from affseg.store.zarr_write import create_group, create_image, read_attributes


@dataclass(frozen=True)
class Snapshot:
    """What the network made of one `box` of a training image at one step.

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
    path, box = folder / f"step-{snapshot.step:08d}.zarr", snapshot.box
    frame, axes = image_frame.starting_at(box.start), "c" + "zyx"[-len(box.shape) :]
    place = {"step": snapshot.step, "pair": snapshot.pair, "sample": snapshot.sample, "start": box.start}
    with replacing(path) as scratch:
        create_group(scratch, **place, offsets=snapshot.offsets, arrays=list(snapshot.arrays))
        for name, data in snapshot.arrays.items():
            create_image(scratch / name, axes, data.shape, data.dtype, frame, data.shape)[...] = data
    paths = list_snapshots(folder)
    while len(paths) > keep:
        # Dropping the one in the narrowest gap leaves the whole history evenly covered.
        steps = np.array([int(p.stem.removeprefix("step-")) for p in paths])
        remove(paths.pop(1 + int(np.argmin(steps[2:] - steps[:-2])) if keep > 1 else 0))
    return path


def list_snapshots(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.zarr"))


def read_snapshot(path: Path) -> Snapshot:
    stated = read_attributes(path)
    arrays = {name: open_stored(path / name).array[...] for name in stated["arrays"]}
    box = Box.at(stated["start"], arrays["raw"].shape[1:])
    offsets = tuple(map(tuple, stated["offsets"]))
    return Snapshot(stated["step"], stated["pair"], stated["sample"], box, offsets, arrays)
