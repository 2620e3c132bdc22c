"""Checks of the labels before training. Each finding says what to do, and where."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from bioimage_cpp.segmentation import label
from scipy import ndimage

from affseg.annotation.survey import SPOT, BlockKey, Survey
from affseg.geometry import Box, Shape
from affseg.ops.codes import BACKGROUND, HIDDEN
from affseg.progress import Watcher
from affseg.settings import layout
from affseg.settings.defaults import DataFacts
from affseg.settings.schema import Settings

_MOST_BLOCKS = 24
_SMALLEST_DIAMETER = 4

#: The number of a pair, a sample and a voxel.
Place = tuple[int, int, Shape]


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    places: tuple[Place, ...]


@dataclass(frozen=True)
class _Block:
    key: BlockKey
    box: Box
    codes: np.ndarray
    #: The faces, as (axis, 0 or -1), beyond which an object may go on and join up again.
    open_faces: list[tuple[int, int]]

    def pieces(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The connected pieces of `values`; and for each, its voxels, a flat index into it, and whether it is whole."""
        pieces = label(values).view(np.int64)
        sizes = np.bincount(pieces.ravel())
        first = np.zeros(len(sizes), int)
        first[pieces.ravel()] = np.arange(pieces.size)
        whole = sizes > 0
        whole[0] = False
        for axis, face in self.open_faces:
            whole[pieces.take(face, axis)] = False
        if (hidden := self.codes == HIDDEN).any():
            whole[pieces[ndimage.binary_dilation(hidden)]] = False
        return pieces, sizes, first, whole

    def place(self, flat_index: int) -> Place:
        voxel = np.add(np.unravel_index(flat_index, self.box.shape), self.box.start)
        return self.key[0], self.key[1], tuple(voxel.tolist())


def check_labels(survey: Survey, facts: DataFacts, settings: Settings, watcher: Watcher) -> list[Finding]:
    """What is wrong with the labels. Of large labels, a fixed random part is looked at."""
    keys = sorted(survey.blocks)
    keys = sorted(keys[i] for i in np.random.default_rng(0).permutation(len(keys))[:_MOST_BLOCKS])
    typical = float(np.median(survey.object_sizes()))
    speck = min(max(3.0, typical / 50), 20.0)
    flaws: dict[str, list[Place]] = {"specks": [], "holes": [], "unpainted": []}
    parts: dict[tuple[int, ...], list[tuple[bool, Place]]] = {}
    for block in _blocks(survey, keys, facts):
        watcher.check()
        _, sizes, first, whole = block.pieces(np.maximum(block.codes, 0))
        flaws["specks"] += map(block.place, first[whole & (sizes < speck)])
        for piece in np.flatnonzero(sizes[1:] >= speck) + 1:
            plane = block.box.start[0] if facts.single_planes else 0
            identity = (*block.key[:2], plane, int(block.codes.flat[first[piece]]))
            parts.setdefault(identity, []).append((whole[piece], block.place(first[piece])))
        flaws["holes"] += _holes(block, typical)
        flaws["unpainted"] += _unpainted(block, survey, facts, typical)
    reused = [max(found)[1] for found in parts.values() if len(found) > 1 and max(found)[0]]
    # A few stray blobs are debris; as many as a quarter of the objects are not.
    unpainted = flaws["unpainted"] if len(flaws["unpainted"]) >= max(3, len(parts) / 4) else []
    located = {
        "unpainted": (unpainted, "{} place(s) look like objects, but are marked as background. Paint them, or say "
                      "that only some objects are labelled."),
        "reused": (reused, "{} id(s) are used for separate objects. Give each object an id of its own."),
        "specks": (flaws["specks"], "{} speck(s) are labelled as objects. Erase them, unless they are real."),
        "holes": (flaws["holes"], "{} hole(s) lie inside objects. Fill them, unless they are real."),
    }  # fmt: skip
    findings = [
        Finding(kind, text.format(len(found)), tuple(found)) for kind, (found, text) in located.items() if found
    ]
    return [*_overall(survey, facts, settings), *findings]


def _blocks(survey: Survey, keys: list[BlockKey], facts: DataFacts) -> Iterator[_Block]:
    for key in keys:
        pair = survey.pairs[key[0]]
        whole = key[2] & pair.region
        planes = sorted(set(survey.blocks[key].spots[:, 0].tolist()))
        boxes = (
            [whole & Box((z, *whole.start[1:]), (z + 1, *whole.stop[1:])) for z in planes]
            if facts.single_planes
            else [whole]
        )
        for box in boxes:
            is_volume = len(box.shape) == 3 and not facts.single_planes
            faces = [
                (axis, face)
                for axis in range(facts.single_planes, len(box.shape))
                for face, is_inner in ((0, box.start[axis] > 0), (-1, box.stop[axis] < pair.raw.shape[axis]))
                if is_inner or is_volume
            ]
            yield _Block(key, box, pair.read_codes(box, key[1]), faces)


def _holes(block: _Block, typical: float) -> Iterator[Place]:
    gaps, sizes, first, whole = block.pieces(block.codes <= 0)
    boxes = ndimage.find_objects(gaps)
    for gap in np.flatnonzero(whole & (sizes < typical)):
        around = Box.of_slices(boxes[gap - 1], gaps.shape).grow([int(n > 1) for n in gaps.shape])
        if around & Box.of_shape(gaps.shape) == around:
            inside = gaps[around.slices] == gap
            if len(np.unique(block.codes[around.slices][ndimage.binary_dilation(inside) & ~inside])) == 1:
                yield block.place(first[gap])


def _unpainted(block: _Block, survey: Survey, facts: DataFacts, typical: float) -> Iterator[Place]:
    """Blobs in the known background that are as large as objects, and about as bright."""
    is_object, is_background = block.codes > 0, block.codes == BACKGROUND
    if not is_object.any() or not is_background.any() or facts.objects_fill:
        return
    raw = np.nan_to_num(survey.pairs[block.key[0]].raw.read(block.box, block.key[1]).astype(np.float32))
    smooth = ndimage.uniform_filter(raw, 3, axes=(-2, -1))
    low, middle, high = np.percentile(smooth[:, is_object], [15, 50, 85], axis=1).reshape(3, -1, *(1,) * is_object.ndim)
    ground = np.median(smooth[:, is_background], axis=1).reshape(middle.shape)
    nearer_objects = np.abs(smooth - middle).sum(0) < np.abs(smooth - ground).sum(0)
    # In tissue, the unpainted cells are the background, and are told by looking just like the painted ones.
    alike = ((smooth >= low) & (smooth <= high)).all(0) if ((low < ground) & (ground < high)).all() else nearer_objects
    clear = is_background & ~ndimage.maximum_filter(is_object, 5, axes=(-2, -1))
    _, sizes, first, _ = block.pieces(ndimage.minimum_filter(alike & clear, 3, axes=(-2, -1)))
    yield from map(block.place, first[1:][sizes[1:] > min(typical, float(np.prod(facts.object_size))) / 5])


def _overall(survey: Survey, facts: DataFacts, settings: Settings) -> Iterator[Finding]:
    spots = [(key, block.spots[block.voxels > 0]) for key, block in sorted(survey.blocks.items()) if len(block.ids)]
    (number, sample, _), first = spots[0]
    raw = survey.pairs[number].raw
    somewhere = ((number, sample, tuple(first[0].tolist())),)
    if any(pair.sparse for pair in survey.pairs) and not any(b.background.any() for b in survey.blocks.values()):
        text = "No background is marked, so objects are taken to fill the image. If they do not, brush some background."
        yield Finding("no background", text, somewhere)
    corners = np.concatenate([corners for _, corners in spots])[:, -2:]
    covered = (np.ptp(corners, axis=0) + SPOT) / raw.shape[-2:]
    if facts.objects >= 5 and len({key[:2] for key, _ in spots}) == 1 and covered.max() < 0.35:
        far = np.where(corners.mean(0) < np.divide(raw.shape[-2:], 2), 0.75, 0.25) * raw.shape[-2:]
        text = "All labels lie in one part of the image. Label a few objects elsewhere too."
        yield Finding("corner", text, ((number, sample, (*first[0, :-2].tolist(), *far.astype(int).tolist())),))
    view = layout.field_of_view(settings.network)[-1]
    if facts.diameter > view:
        text = f"Objects are about {facts.diameter:.0f} pixels across, but the network sees {view}. Give it more depth."
        yield Finding("too large", text, somewhere)
    if facts.diameter < _SMALLEST_DIAMETER * settings.network.stem[-1]:
        remedy = "Set its first pooling to 1" if settings.network.stem[-1] > 1 else "Use an image of higher resolution"
        text = f"Objects are only about {facts.diameter:.0f} pixels across, which is small for the network. {remedy}."
        yield Finding("too small", text, somewhere)
