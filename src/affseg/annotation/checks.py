"""Checks of the labels before training. Each finding says what to do, and where."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy
from bioimage_cpp.segmentation import label

from affseg.annotation.scribbles import MARGIN, Scribble, find_scribble
from affseg.annotation.survey import SPOT, BlockKey, Survey
from affseg.geometry import Box, Shape
from affseg.ops.codes import BACKGROUND, HIDDEN, UNFINISHED
from affseg.progress import Monitor
from affseg.settings import layout
from affseg.settings.defaults import DataFacts
from affseg.settings.schema import Settings
from affseg.text import counted

_MAX_BLOCKS = 24
_MIN_DIAMETER = 4
#: No more painted pieces than this are compared with the image, since the checks run as the user paints.
_MAX_SCRIBBLE_CHECKS = 100
#: For each kind of flaw: the noun that is counted, and the message.
_FLAWS = {
    "strokes": ("label", "A stroke or dab inside a larger object: {}. Paint each object out to its edge."),
    "outlines": ("label", "Only the outline of an object: {}. Fill each object, unless it is hollow."),
    "unpainted": ("place", "Objects marked as background: {}. Paint them, or say that only some objects are labelled."),
    "reused": ("id", "One id for separate objects: {}. Give each object an id of its own."),
    "specks": ("speck", "The labels have {}. Erase specks, unless they are real objects."),
    "holes": ("hole", "The objects have {}. Fill holes, unless they are real."),
}

#: The number of a pair, a sample and a voxel.
Place = tuple[int, int, Shape]


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    places: tuple[Place, ...]


@dataclass(frozen=True)
class _LabelBlock:
    key: BlockKey
    box: Box
    codes: np.ndarray
    #: The faces, as (axis, 0 or -1), beyond which an object may continue and join up again.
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
            whole[pieces[scipy.ndimage.binary_dilation(hidden)]] = False
        whole[pieces[self.codes == UNFINISHED]] = False
        return pieces, sizes, first, whole

    def place(self, flat_index: int) -> Place:
        voxel = np.add(np.unravel_index(flat_index, self.box.shape), self.box.start)
        return self.key[0], self.key[1], tuple(voxel.tolist())


def check_labels(survey: Survey, facts: DataFacts, settings: Settings, monitor: Monitor) -> list[Finding]:
    """The problems of the labels. Of large labels, a fixed random part is checked."""
    flaws = _flaws(survey, facts, monitor)
    findings = [*_no_background(survey, settings), *_blank_planes(survey, facts), *_one_corner(survey, facts)]
    findings += _size_mismatch(survey, facts, settings)
    for kind, (noun, text) in _FLAWS.items():
        if places := flaws[kind]:
            findings.append(Finding(kind, text.format(counted(len(places), noun)), tuple(places)))
    return findings


def _flaws(survey: Survey, facts: DataFacts, monitor: Monitor) -> dict[str, list[Place]]:
    """The places of each kind of `_FLAWS`."""
    keys = sorted(survey.blocks)
    keys = sorted(keys[i] for i in np.random.default_rng(0).permutation(len(keys))[:_MAX_BLOCKS])
    typical = float(np.median(survey.object_sizes()))
    speck = min(max(3.0, typical / 50), 20.0)
    flaws: dict[str, list[Place]] = defaultdict(list)
    pieces_of_id: dict[tuple[int, ...], list[tuple[bool, Place]]] = defaultdict(list)
    examined: list[tuple[Place, Scribble | None]] = []
    for block in _blocks(survey, keys, facts):
        monitor.check()
        pieces, sizes, first, whole = block.pieces(np.maximum(block.codes, 0))
        picture = (*block.key[:2], block.box.start[0] if facts.single_planes else 0)
        for piece in np.flatnonzero(sizes[1:] >= speck) + 1:
            pieces_of_id[*picture, block.codes.flat[first[piece]]].append((whole[piece], block.place(first[piece])))
        flaws["specks"] += map(block.place, first[whole & (sizes < speck) & ~_touches_edge(pieces)])
        flaws["holes"] += _holes(block, typical)
        flaws["unpainted"] += _unpainted(block, survey, facts, typical)
        examined += itertools.islice(_examine(block, pieces, survey, speck), _MAX_SCRIBBLE_CHECKS - len(examined))
    flaws["strokes"] = _scribbled(examined, "strokes")
    flaws["outlines"] = _scribbled(examined, "outlines")
    # Outlines enclose holes, which would be reported twice. Other holes come up once the outlines are filled.
    if flaws["outlines"]:
        flaws["holes"].clear()
    # Pieces may join up out of sight, unless one of them is seen whole.
    flaws["reused"] = [max(parts)[1] for parts in pieces_of_id.values() if len(parts) > 1 and max(parts)[0]]
    # A few stray blobs are debris; as many as a quarter of the objects are not.
    if len(flaws["unpainted"]) < max(3, len(pieces_of_id) / 4):
        flaws["unpainted"].clear()
    return flaws


def _blocks(survey: Survey, keys: list[BlockKey], facts: DataFacts) -> Iterator[_LabelBlock]:
    for key in keys:
        pair = survey.pairs[key[0]]
        whole = key[2] & pair.region
        boxes = [whole]
        if facts.single_planes:
            summary = survey.blocks[key]
            planes = np.unique(summary.spots[summary.voxels > 0, 0]).tolist()
            boxes = [Box((z, *whole.start[1:]), (z + 1, *whole.stop[1:])) for z in planes]
        for box in boxes:
            if facts.single_planes:
                faces = [(axis, face) for axis, face in box.inner_faces(pair.raw.box) if axis > 0]
            else:
                # In a volume, an object may also join up beyond the faces of the image.
                faces = box.inner_faces(box.grow(1) if len(box.shape) == 3 else pair.raw.box)
            yield _LabelBlock(key, box, pair.read_codes(box, key[1]), faces)


def _touches_edge(pieces: np.ndarray) -> np.ndarray:
    """For each piece, whether the edge of a plane cuts it, so that it may be the tip of a real object."""
    is_cut = np.zeros(pieces.max() + 1, bool)
    is_cut[pieces[..., [0, -1], :]] = is_cut[pieces[..., [0, -1]]] = True
    return is_cut


def _holes(block: _LabelBlock, typical: float) -> Iterator[Place]:
    gaps, sizes, first, whole = block.pieces(block.codes <= 0)
    boxes = scipy.ndimage.find_objects(gaps)
    for gap in np.flatnonzero(whole & (sizes < typical)):
        around = Box.of_slices(boxes[gap - 1], gaps.shape).grow([int(n > 1) for n in gaps.shape])
        if around & Box.of_shape(gaps.shape) == around:
            inside = gaps[around.slices] == gap
            walls = np.unique(block.codes[around.slices][scipy.ndimage.binary_dilation(inside) & ~inside])
            if len(walls) == 1 and walls[0] != UNFINISHED:
                yield block.place(first[gap])


def _examine(
    block: _LabelBlock, pieces: np.ndarray, survey: Survey, speck: float
) -> Iterator[tuple[Place, Scribble | None]]:
    """A place on each finished piece that is seen whole in its widest plane, with the scribble that it looks like."""
    raw = None
    plane_box = Box.of_shape(pieces.shape[-2:])
    for piece, slices in enumerate(scipy.ndimage.find_objects(pieces), 1):
        plane: Shape = ()
        if pieces.ndim == 3:
            plane = (slices[0].start + int((pieces[slices] == piece).sum((1, 2)).argmax()),)
            # This may be the blurred tip of an object in the next block.
            if len(pieces) > 1 and plane[0] in (0, len(pieces) - 1):
                continue
        bounds = Box.of_slices(slices[-2:], plane_box.shape)
        window = bounds.grow(MARGIN) & plane_box
        index: tuple[int | slice, ...] = (*plane, *window.slices)
        paint = pieces[index] == piece
        codes = block.codes[index]
        with_rim = bounds.grow(1)
        is_cut = with_rim & plane_box != with_rim or (codes[with_rim.within(window)] == HIDDEN).any()
        if is_cut or paint.sum() < speck or codes[paint][0] == UNFINISHED:
            continue
        if raw is None:
            raw = survey.pairs[block.key[0]].raw.read(block.box, block.key[1])
        around = np.nan_to_num(np.array([channel[index] for channel in raw], np.float32), posinf=0, neginf=0)
        pixels = np.argwhere(paint) + window.start
        middle = int(np.ravel_multi_index((*plane, *pixels[len(pixels) // 2]), pieces.shape))
        yield block.place(middle), find_scribble(paint, codes, around)


def _scribbled(examined: list[tuple[Place, Scribble | None]], kind: str) -> list[Place]:
    """The places of one kind of scribble: all if they are many, and otherwise the clear ones."""
    found = [(place, scribble) for place, scribble in examined if scribble and scribble.kind == kind]
    is_habit = len(found) >= max(3, len(examined) / 4)
    return [place for place, scribble in found if is_habit or scribble.is_clear]


def _unpainted(block: _LabelBlock, survey: Survey, facts: DataFacts, typical: float) -> Iterator[Place]:
    """Blobs in the known background that are as large as objects, and about as bright."""
    is_object, is_background = block.codes > 0, block.codes == BACKGROUND
    if not is_object.any() or not is_background.any() or facts.objects_fill:
        return
    raw = np.nan_to_num(survey.pairs[block.key[0]].raw.read(block.box, block.key[1]).astype(np.float32))
    smooth = scipy.ndimage.uniform_filter(raw, 3, axes=(-2, -1))
    low, middle, high = np.percentile(smooth[:, is_object], [15, 50, 85], axis=1).reshape(3, -1, *(1,) * is_object.ndim)
    ground = np.median(smooth[:, is_background], axis=1).reshape(middle.shape)
    nearer_objects = np.abs(smooth - middle).sum(0) < np.abs(smooth - ground).sum(0)
    # In tissue, the unpainted cells are the background, and are recognised by looking just like the painted ones.
    alike = ((smooth >= low) & (smooth <= high)).all(0) if ((low < ground) & (ground < high)).all() else nearer_objects
    clear = is_background & ~scipy.ndimage.maximum_filter(is_object, 5, axes=(-2, -1))
    _, sizes, first, _ = block.pieces(scipy.ndimage.minimum_filter(alike & clear, 3, axes=(-2, -1)))
    yield from map(block.place, first[1:][sizes[1:] > min(typical, float(np.prod(facts.object_size))) / 5])


def _no_background(survey: Survey, settings: Settings) -> Iterator[Finding]:
    if any(pair.sparse for pair in survey.pairs) and not any(b.background.any() for b in survey.blocks.values()):
        text = "No background is marked, so objects are taken to fill the image. If they do not, brush some background."
        if not settings.data.objects_fill:
            text = "No background is marked, so the network has to guess it. Brush some, most of all on debris."
        yield Finding("no background", text, (_any_object(survey),))


def _blank_planes(survey: Survey, facts: DataFacts) -> Iterator[Finding]:
    """Labels that were made on a few planes of a volume, but are read as complete."""
    for number, pair in enumerate(survey.pairs):
        if not facts.single_planes or pair.sparse or pair.mask:
            continue
        labelled = {int(spot[0]) for key, spots in _object_spots(survey) if key[0] == number for spot in spots}
        if blank := sorted(set(range(pair.region.start[0], pair.region.stop[0])) - labelled):
            text = (
                f"{counted(len(blank), 'plane')} without labels would be learned as background. "
                "Say that only some objects are labelled."
            )
            yield Finding("blank planes", text, ((number, 0, (blank[len(blank) // 2], *pair.region.centre[1:])),))


def _one_corner(survey: Survey, facts: DataFacts) -> Iterator[Finding]:
    located = _object_spots(survey)
    number, sample, voxel = _any_object(survey)
    corners = np.concatenate([spots for _, spots in located])[:, -2:]
    plane = survey.pairs[number].raw.shape[-2:]
    covered = (np.ptp(corners, axis=0) + SPOT) / plane
    if facts.objects >= 5 and len({key[:2] for key, _ in located}) == 1 and covered.max() < 0.35:
        far = np.where(corners.mean(0) < np.divide(plane, 2), 0.75, 0.25) * plane
        text = "All labels lie in one part of the image. Label a few objects elsewhere too."
        yield Finding("corner", text, ((number, sample, (*voxel[:-2], *far.astype(int).tolist())),))


def _size_mismatch(survey: Survey, facts: DataFacts, settings: Settings) -> Iterator[Finding]:
    view, pooling = layout.field_of_view(settings.network)[-1], settings.network.stem[-1]
    if facts.diameter > view:
        text = f"Objects are about {facts.diameter:.0f} pixels across, but the network sees {view}. Give it more depth."
        yield Finding("too large", text, (_any_object(survey),))
    if facts.diameter < _MIN_DIAMETER * pooling:
        remedy = "Set its first pooling to 1" if pooling > 1 else "Use an image of higher resolution"
        text = f"Objects are only about {facts.diameter:.0f} pixels across, which is small for the network. {remedy}."
        yield Finding("too small", text, (_any_object(survey),))


def _object_spots(survey: Survey) -> list[tuple[BlockKey, np.ndarray]]:
    return [(key, block.spots[block.voxels > 0]) for key, block in sorted(survey.blocks.items()) if len(block.ids)]


def _any_object(survey: Survey) -> Place:
    (number, sample, _), spots = _object_spots(survey)[0]
    return number, sample, tuple(spots[0].tolist())
