"""Telling a scribble from a filled object: a stroke or dab inside the object, or only its outline.

Shape alone cannot tell a stroke from a worm, or a dab from a small nucleus, so the image decides.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from affseg.ops.codes import BACKGROUND

#: How far around a painted piece, in pixels, the image is looked at.
MARGIN = 28
#: Paint that is thicker than this, in pixels from its middle to its edge, is no single stroke of a brush.
_MAX_BRUSH_RADIUS = 10
#: Of filled objects, about 1 in 100 has an `_edge_evidence` below the first, and hardly any below the second.
_MAX_LIKELY_EVIDENCE = 0.5
_MAX_CLEAR_EVIDENCE = 0.15
#: The share of the pixels beside a stroke that may belong to other objects.
_MAX_NEIGHBOUR_SHARE = 0.2
#: An outline may be left open by about twice this many pixels.
_GAP_RADIUS = 2
#: The area that an outline encloses, as a share of its own.
_MIN_ENCLOSED_SHARE = 0.5


@dataclass(frozen=True)
class Scribble:
    """The signs that a painted piece does not fill its object."""

    #: "strokes" or "outlines".
    kind: str
    #: Whether the signs are enough on their own. Otherwise they count only if many pieces show them.
    is_clear: bool


def find_scribble(paint: np.ndarray, codes: np.ndarray, raw: np.ndarray) -> Scribble | None:
    """The scribble, if any, that a connected piece of `paint` (y, x) looks like.

    `codes` (y, x) and `raw` (channels, y, x) cover the same pixels, which reach `MARGIN` beyond the piece.
    """
    depth = scipy.ndimage.distance_transform_edt(paint)
    if depth.max() > _MAX_BRUSH_RADIUS:
        return None
    distance = scipy.ndimage.distance_transform_edt(~paint)
    smooth = scipy.ndimage.gaussian_filter(raw, 1, axes=(1, 2))
    filled = scipy.ndimage.binary_fill_holes(distance <= _GAP_RADIUS)
    enclosed = scipy.ndimage.binary_erosion(filled, iterations=_GAP_RADIUS) & ~paint
    core = filled & (distance > _GAP_RADIUS)
    if not core.any() or enclosed.sum() < _MIN_ENCLOSED_SHARE * paint.sum():
        # A stroke has the rest of its object around it, where a thin neurite has its neighbours.
        if (codes[~paint & (distance <= 3)] > 0).mean() > _MAX_NEIGHBOUR_SHARE:
            return None
        evidence = _edge_evidence(smooth, depth, distance)
        return Scribble("strokes", evidence < _MAX_CLEAR_EVIDENCE) if evidence < _MAX_LIKELY_EVIDENCE else None
    # A ring around another object is real, as cytoplasm is around a nucleus.
    if (codes[core] > 0).mean() > 0.5:
        return None
    if _inside_stands_out(smooth, paint, core, ~filled & (distance <= 3 * _GAP_RADIUS)):
        return Scribble("outlines", is_clear=True)
    # This is a hollow object or a traced membrane. Background within it says that it is meant to be hollow.
    return None if (codes[core] == BACKGROUND).any() else Scribble("outlines", is_clear=False)


def _inside_stands_out(smooth: np.ndarray, paint: np.ndarray, inside: np.ndarray, outside: np.ndarray) -> bool:
    """Whether a ring of paint encloses something. A curled worm has the same background within as without."""
    if not outside.any():
        return False
    ring, within, without = (np.median(smooth[:, where], axis=1) for where in (paint, inside, outside))
    return bool(np.linalg.norm(within - without) > 0.75 * np.linalg.norm(ring - without))


def _edge_evidence(smooth: np.ndarray, depth: np.ndarray, distance: np.ndarray) -> float:
    """How much the image changes where the paint ends, relative to further out: about 1 or more for a filled object.

    It is the product of two ratios, one of brightness and one of slope. `depth` and `distance` are the pixels to the
    paint's edge, from inside and from outside. It is infinite where the image does not show an edge further out.
    """
    radius = depth.max()
    near = (distance > 1) & (distance <= 3)
    far = (distance > 3) & (distance <= min(6 + 3 * radius, MARGIN - 1))
    rim = (depth <= 1.5) & (distance <= 1.5)
    beyond_rim = (distance > 1.5) & (distance <= 2 + radius)
    if not far.any():
        return np.inf
    colour = smooth[:, depth > 0].mean(axis=1)
    contrast = np.linalg.norm(smooth - colour[:, None, None], axis=0)
    slope = np.sqrt(np.square(np.gradient(smooth, axis=(1, 2))).sum(axis=(0, 1)))
    at_the_paint = contrast[near].mean() * slope[rim].mean()
    further_out = contrast[far].mean() * slope[beyond_rim].mean()
    return float(at_the_paint / further_out) if further_out > 0 else np.inf
