"""A scripted user who sees the true labels of a picture: which error they fix next, and how their hand is off.

Arrays are (y, x) and lie over the user's view, as do points and boxes.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage import draw, measure

from affseg.geometry import Box, Shape
from affseg.ops.labels import box_around
from affseg.ops.metrics import Overlaps, matches_of

#: In pixels. A smaller error is not seen.
MIN_VISIBLE = 30
#: The standard deviation of each side of a dragged box: a share of the box, and some pixels.
BOX_SLIP, BOX_SLIP_PIXELS = 0.04, 1.0
#: A polygon has at most so many corners, each about this many pixels off.
CORNERS, CORNER_SLIP = 16, 0.8
STROKE_LENGTH, STROKE_RADIUS = 80, 4
#: A complete box is looked for on a grid of so many pixels, and is worth dragging around this many objects.
GRID, MIN_COMPLETED = 16, 3


@dataclass(frozen=True)
class Error:
    """What is wrong in `mask`: the true object `label`, or an extra object if that is 0.

    `tool` is the one that comes to mind, and each of its clicks aims at one of the masks in `targets`.
    """

    mask: np.ndarray
    label: int
    tool: str
    targets: tuple[np.ndarray, ...] = ()


def visible_errors(found: np.ndarray, truth: np.ndarray) -> list[Error]:
    """The true objects that no found one matches at an IoU of 0.5, and the extra objects; the largest first."""
    table = Overlaps.count(truth, found)
    matched_truth, matched_found = matches_of(table)
    true_sizes, found_sizes = np.bincount(truth.ravel()), np.bincount(found.ravel())
    is_pair = (table.truth > 0) & (table.segment > 0)
    is_swallowed = is_pair & (2 * table.voxels > true_sizes[table.truth])
    is_piece = is_pair & (2 * table.voxels > found_sizes[table.segment])

    errors = []
    for label in np.setdiff1d(np.flatnonzero(true_sizes >= MIN_VISIBLE), [0, *matched_truth]).tolist():
        mask = truth == label
        host = table.segment[is_swallowed & (table.truth == label)]
        guests = table.truth[is_swallowed & np.isin(table.segment, host)]
        pieces = is_piece & (table.truth == label)
        if len(guests) == 2:
            errors.append(Error(mask, label, "split", tuple((truth == guest) & (found == host) for guest in guests)))
        elif pieces.sum() == 2 and 2 * table.voxels[pieces].sum() > true_sizes[label]:
            errors.append(
                Error(mask, label, "merge", tuple(mask & (found == piece) for piece in table.segment[pieces]))
            )
        else:
            errors.append(Error(mask, label, "outline"))
    for segment in np.setdiff1d(np.flatnonzero(found_sizes >= MIN_VISIBLE), [0, *matched_found]).tolist():
        mask = found == segment
        owner = table.truth[is_piece & (table.segment == segment)]
        if rest := matched_found[np.isin(matched_truth, owner)].tolist():
            errors.append(Error(mask, 0, "merge", (mask, found == rest[0])))
        elif not len(owner) and not is_swallowed[table.segment == segment].any():
            errors.append(Error(mask, 0, "reject", (mask,)))
    return sorted(errors, key=lambda error: -np.count_nonzero(error.mask))


def is_matched(label: int, found: np.ndarray, truth: np.ndarray) -> bool:
    return label in matches_of(Overlaps.count(truth, found))[0]


def click_in(mask: np.ndarray, rng: np.random.Generator) -> Shape:
    """Any pixel that lies at least half as deep in `mask` as its middle does."""
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    return tuple(rng.choice(np.argwhere(depth >= depth.max() / 2)).tolist())


def box_dragged_around(mask: np.ndarray, rng: np.random.Generator) -> Box:
    whole = Box.of_shape(mask.shape)
    tight = box_around(mask, whole)
    slips = rng.normal(0, BOX_SLIP * np.array(tight.shape) + BOX_SLIP_PIXELS, (2, 2))
    start, stop = np.round(np.add([tight.start, tight.stop], slips)).astype(int)
    return (Box(tuple(start.tolist()), tuple(stop.tolist())) | Box.around(tight.centre, (3, 3))) & whole


def box_without_errors(errors: list[Error], truth: np.ndarray) -> Box | None:
    """The box that meets no error and holds the most true objects, if those are enough."""
    wrong = np.zeros(truth.shape, bool)
    for error in errors:
        wrong |= error.mask
    middles = np.zeros(truth.shape)
    for region in measure.regionprops(truth):
        middles[tuple(map(round, region.centroid))] += 1
    # Of two boxes around the same objects, the larger wins.
    worth = middles + 0.5 / truth.size - wrong * truth.size
    sums = np.pad(measure.block_reduce(worth, GRID).cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    strips = sums[None] - sums[:, None]
    boxes = strips[:, :, None, :] - strips[:, :, :, None]
    top, bottom, left, right = np.indices(boxes.shape, sparse=True)
    boxes[(top >= bottom) | (left >= right)] = 0
    top, bottom, left, right = (GRID * int(n) for n in np.unravel_index(boxes.argmax(), boxes.shape))
    return Box((top, left), (bottom, right)) & Box.of_shape(truth.shape) if boxes.max() >= MIN_COMPLETED else None


def polygon_around(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The corners, (n, 2), of a rough outline."""
    contour = max(measure.find_contours(np.pad(mask, 1), 0.5), key=len) - 1
    tolerance = 0.5
    while len(corners := measure.approximate_polygon(contour, tolerance)[:-1]) > CORNERS:
        tolerance *= 1.2
    return (corners + rng.normal(0, CORNER_SLIP, corners.shape)).round().astype(int).clip(0, np.subtract(mask.shape, 1))


def closed_path(corners: np.ndarray) -> np.ndarray:
    """Every pixel, (n, 2), along the sides of a polygon."""
    sides = zip(corners, np.roll(corners, -1, axis=0), strict=True)
    return np.concatenate([np.transpose(draw.line(*start, *end)) for start, end in sides])


def background_path(truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random walk, (n, 2), that keeps a brush clear of the objects. It is empty where they fill the picture."""
    is_clear = ndimage.distance_transform_edt(truth == 0) > STROKE_RADIUS + 1
    if not is_clear.any():
        return np.empty((0, 2), int)
    path, angle = [rng.choice(np.argwhere(is_clear)).astype(float)], rng.uniform(0, 2 * np.pi)
    for _ in range(STROKE_LENGTH):
        ahead = path[-1] + [np.sin(angle), np.cos(angle)]
        if (ahead >= 0).all() and (ahead < truth.shape).all() and is_clear[tuple(ahead.astype(int))]:
            path.append(ahead)
            angle += rng.normal(0, 0.1)
        else:
            angle = rng.uniform(0, 2 * np.pi)
    return np.array(path).astype(int)


def neighbouring_objects(truth: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    """A random object and those nearest to it, of the visible ones that the view does not cut."""
    whole = [
        region
        for region in measure.regionprops(truth)
        if region.area >= MIN_VISIBLE and min(*region.bbox[:2], *np.subtract(truth.shape, region.bbox[2:])) > 0
    ]
    if not whole:
        return []
    middles = np.array([region.centroid for region in whole])
    nearest = np.argsort(np.linalg.norm(middles - rng.choice(middles), axis=1))
    return [whole[n].label for n in nearest[:count]]
