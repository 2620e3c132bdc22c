"""A contact sheet: which pictures of an experiment to look at first, and a small view of each with its outlines."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image as Pillow

from affseg.analysis.measuring.experiment_tables import PictureTable
from affseg.analysis.report.figures import stretched, with_outlines
from affseg.annotation.placement import PlacedLabels
from affseg.geometry import Box, with_z
from affseg.store.image import Image, Labels
from affseg.text import counted

#: Of the channels of a fluorescence picture, in turn. None is like the orange of the outlines.
_COLOURS = np.array([(0.15, 0.35, 1), (0, 0.8, 0.25), (0.9, 0, 0.8), (0, 0.7, 0.7), (0.6, 0.6, 0.6)])
#: In the pixels of a tile. Where the typical object would be smaller, the tile shows only a part of its picture.
_MIN_DIAMETER = 12
_MAX_SHRINK = 8
#: A picture stands out if it differs by this factor from the median of at least so many of its condition.
_UNUSUAL_FACTOR, _MIN_PEERS = 2.5, 3


@dataclass(frozen=True)
class Doubt:
    """Why a picture may be worth a look."""

    picture: PictureTable
    #: The share of its objects that probably need a fix, in 0-1. It is 0 without a column `confidence`.
    share: float
    #: Sentences on how it is unlike the training data, or unlike the other pictures of its condition.
    concerns: tuple[str, ...]

    def describe(self) -> str:
        """Such as "41 objects, 7% in doubt"."""
        objects = counted(0 if self.picture.rows is None else len(self.picture.rows), "object")
        return f"{objects}, {self.share:.0%} in doubt" if self.share else objects


@dataclass(frozen=True, eq=False)
class Tile:
    """`rgb` is uint8 (y, x, 3), and shows one plane of `box` in `sample`. `place` says so, unless that is all."""

    rgb: np.ndarray
    sample: int
    box: Box
    place: str


def rank_pictures(pictures: Sequence[PictureTable], differences: Mapping[str, Sequence[str]]) -> list[Doubt]:
    """The measured pictures: first those with the most concerns, then the most doubtful. No voxel is read.

    `differences` are what `Predictor.domain_shift` says of them, by name.
    """
    measured = [(picture, picture.rows) for picture in pictures if picture.rows is not None]
    figures = {picture: (len(rows) / (sum(picture.areas) or 1), rows["voxels"].median()) for picture, rows in measured}
    peers = defaultdict(list)
    for picture, rows in measured:
        if len(rows):
            peers[picture.condition].append(figures[picture])
    usual = {name: np.median(each, axis=0) for name, each in peers.items() if len(each) >= _MIN_PEERS}
    doubts = []
    for picture, rows in measured:
        concerns = list(differences.get(picture.name, ()))
        if not len(rows):
            concerns.append("No object was found.")
        elif picture.condition in usual:
            concerns += _unusual(figures[picture] / usual[picture.condition])
        share = 1 - rows["confidence"].mean() if "confidence" in rows else 0
        doubts.append(Doubt(picture, float(np.nan_to_num(share)), tuple(concerns)))
    return sorted(doubts, key=lambda doubt: (-len(doubt.concerns), -doubt.share))


def _unusual(factors: Sequence[float]) -> Iterator[str]:
    for factor, (more, less) in zip(factors, (("more", "fewer"), ("larger", "smaller")), strict=True):
        if not 1 / _UNUSUAL_FACTOR <= factor <= _UNUSUAL_FACTOR:
            yield f"It has far {more if factor > 1 else less} objects than is usual in its condition."


def draw_tile(image: Image, labels: Labels, picture: PictureTable, side: int = 256) -> Tile:
    """The outlines of `labels` on `image`, with `side` pixels along the longer edge.

    Of several samples it shows the most doubtful, and of a volume or a large picture the place of a central object.
    """
    objects = PlacedLabels(labels, image)
    whole = objects.box & image.box
    sample, centre, diameter = _focus(picture, objects, whole)
    width = math.ceil(side * min(max(diameter / _MIN_DIAMETER, 1), _MAX_SHRINK))
    box = Box.around(centre, with_z((width, width), len(centre), 1)).moved_into(whole) & whole
    ids = objects.read(box, sample).reshape(box.shape[-2:])
    rgb = _composite(image, image.read(box, sample).reshape(-1, *ids.shape))
    shape = [max(round(length * side / max(ids.shape)), 1) for length in ids.shape]
    nearest = [((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(shape, ids.shape, strict=True)]
    resized = np.asarray(Pillow.fromarray(rgb).resize((shape[1], shape[0]), Pillow.Resampling.BILINEAR))
    places = {
        f"picture {sample}": image.samples > 1,
        f"plane {box.start[0]}": len(box.shape) == 3,
        f"{ids.size / math.prod(whole.shape[-2:]):.0%} of the field": ids.shape != whole.shape[-2:],
    }
    place = ", ".join(text for text, applies in places.items() if applies)
    return Tile(with_outlines(resized, ids[np.ix_(*nearest)]), sample, box, place)


def _focus(picture: PictureTable, objects: PlacedLabels, whole: Box) -> tuple[int, Sequence[int], float]:
    """The sample and the voxel to show, and the typical width of an object in pixels."""
    rows = picture.rows
    if rows is None or rows.empty:
        return 0, whole.centre, math.inf
    confidence = rows.get("confidence", rows["sample"] * 0).fillna(1)
    sample = int(confidence.groupby(rows["sample"]).mean().idxmin())
    rows, frame = rows[rows["sample"] == sample], objects.frame
    axes = objects.labels.space
    voxels = (rows[[f"centroid_{axis}" for axis in axes]].to_numpy() - frame.offset) / frame.voxel_size
    middle = voxels[np.linalg.norm(voxels - np.median(voxels, axis=0), axis=1).argmin()]
    width = (rows["box_stop_x"] - rows["box_start_x"]).median() / frame.voxel_size[-1]
    return sample, objects.to_image(Box.of_voxel(middle.round().astype(int).tolist())).start, float(width)


def _composite(image: Image, channels: np.ndarray) -> np.ndarray:
    """Uint8 (y, x, 3). A picture in colour stays as it is, and other `channels` are stretched and coloured."""
    if len(channels) == 3 and channels.dtype == np.uint8 and image.axes.endswith("c"):
        return np.moveaxis(channels, 0, -1)
    colours = np.resize(_COLOURS, (len(channels), 3)) if len(channels) > 1 else np.ones((1, 3))
    return (255 * np.tensordot(stretched(channels), colours, (0, 0)).clip(0, 1)).astype(np.uint8)
