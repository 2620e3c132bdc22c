"""ImageJ's ROIs: one in a .roi file, or a set of them in a zip, as the ROI Manager saves it."""

import math
import zipfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import scipy
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from affseg.store.formats.outlines import EVERY, Grid, Outline, OutlineSet

#: The comment of a zip that we wrote is this, and then its `Grid`. ImageJ takes no other files in a set.
COMMENT = b"affseg "
_NO_AREAS = {
    ROI_TYPE.LINE: "line",
    ROI_TYPE.FREELINE: "line",
    ROI_TYPE.POLYLINE: "line",
    ROI_TYPE.ANGLE: "angle",
    ROI_TYPE.POINT: "point selection",
    ROI_TYPE.NOROI: "empty selection",
}
_OVERLAYS = {ROI_SUBTYPE.TEXT: "text", ROI_SUBTYPE.ARROW: "arrow", ROI_SUBTYPE.IMAGE: "picture"}
#: The steps of a composite's path, as in Java's PathIterator. The numbers 1 to 3 are Bezier curves of that degree.
_MOVE, _LINE, _CLOSE = 0, 1, 4
#: The points that stand for one curve, or for a quarter of an oval.
_CURVE_POINTS = 64
#: A polygon's coordinates have 16 bits. A composite's are floats.
_MAX_COORDINATE = 2**15 - 1


def read_rois(name: str, files: Iterable[tuple[str, bytes]], comment: bytes = b"") -> OutlineSet:
    """The outlines of the set `name`. `files` are the name and the content of each file in it."""
    outlines, left_out = [], Counter[str]()
    for file, content in files:
        if not file.lower().endswith(".roi"):
            left_out["other file"] += 1
            continue
        roi = ImagejRoi.frombytes(content)
        kind = _OVERLAYS.get(roi.subtype) or _NO_AREAS.get(roi.roitype)
        rings = [] if kind else [ring.astype(float) for ring in _rings(roi) if len(ring) > 2]
        if not rings:
            left_out[kind or "line"] += 1
            continue
        is_in_hyperstack = roi.c_position or roi.z_position or roi.t_position
        index = None if is_in_hyperstack or roi.position < 1 else roi.position - 1
        z, t = (max(position - 1, EVERY) for position in (roi.z_position, roi.t_position))
        outlines.append(Outline([rings], roi.name or Path(file).stem, z, t, index))
    grid = Grid.model_validate_json(comment.removeprefix(COMMENT)) if comment.startswith(COMMENT) else None
    return OutlineSet(name, outlines, grid, left_out)


def write_rois(path: Path, outlines: Iterable[Outline], grid: Grid) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = COMMENT + grid.model_dump_json(exclude_none=True).encode()
        for roi in map(_as_roi, outlines):
            archive.writestr(f"{roi.name}.roi", roi.tobytes())


def _as_roi(outline: Outline) -> ImagejRoi:
    """A traced polygon, as ImageJ's wand makes; or a composite, if there are holes or several pieces."""
    rings = [ring for rings in outline.polygons for ring in rings]
    points = np.concatenate(rings)
    z, t = outline.z + 1, outline.t + 1
    name = outline.name + "".join(f"-{axis}{position}" for axis, position in (("z", z), ("t", t)) if position)
    # A plain stack goes by `position`, and a hyperstack by the others.
    roi = ImagejRoi(name=name, z_position=z, t_position=t, position=0 if z and t else z or t)
    (roi.left, roi.top), (roi.right, roi.bottom) = points.min(0).tolist(), points.max(0).tolist()
    if len(rings) == 1 and points.max() <= _MAX_COORDINATE:
        roi.roitype, roi.n_coordinates = ROI_TYPE.TRACED, len(points)
        roi.integer_coordinates = (points - points.min(0)).astype(np.int32)
        return roi
    steps = (np.column_stack([np.where(np.arange(len(ring)), _LINE, _MOVE), ring]) for ring in rings)
    roi.multi_coordinates = np.concatenate([np.append(step, _CLOSE) for step in steps]).astype(np.float32)
    roi.roitype, roi.shape_roi_size = ROI_TYPE.RECT, len(roi.multi_coordinates)
    return roi


def _rings(roi: ImagejRoi) -> list[np.ndarray]:
    if roi.multi_coordinates is not None:
        return _path_rings(roi.multi_coordinates.tolist())
    if roi.roitype not in (ROI_TYPE.RECT, ROI_TYPE.OVAL):
        points = np.asarray(roi.coordinates(), float)
        return [_spline_through(points) if roi.options & ROI_OPTIONS.SPLINE_FIT else points]
    start, size = np.array([(roi.left, roi.top), (roi.right - roi.left, roi.bottom - roi.top)], float)
    if roi.subpixelrect:
        start, size = np.array([(roi.xd, roi.yd), (roi.widthd, roi.heightd)])
    radii = (size if roi.roitype == ROI_TYPE.OVAL else np.minimum(size, roi.rounded_rect_arc_size)) / 2
    # Four quarters of an ellipse, moved apart. In an oval they meet, and in a plain rectangle they are points.
    angles = (np.arange(4)[:, None] + np.linspace(0, 1, _CURVE_POINTS if radii.all() else 1)) * math.pi / 2
    centres = start + size / 2 + np.array([(1, 1), (-1, 1), (-1, -1), (1, -1)]) * (size / 2 - radii)
    return [(centres[:, None] + radii * np.stack([np.cos(angles), np.sin(angles)], -1)).reshape(-1, 2)]


def _path_rings(path: list[float]) -> list[np.ndarray]:
    """roifile's own parser refuses the curves that an oval leaves in a composite."""
    rings: list[list[list[float]]] = []
    place = 0
    while place < len(path):
        step = int(path[place])
        count = {_MOVE: 1, _LINE: 1, 2: 2, 3: 3, _CLOSE: 0}[step]
        points = [path[first : first + 2] for first in range(place + 1, place + 1 + 2 * count, 2)]
        if step == _MOVE:
            rings.append([])
        elif count > 1:
            curve = scipy.interpolate.BPoly(np.array([rings[-1][-1], *points])[:, None], [0, 1])
            points = curve(np.linspace(0, 1, _CURVE_POINTS)[1:]).tolist()
        rings[-1] += points
        place += 1 + 2 * count
    return [np.array(ring) for ring in rings]


def _spline_through(nodes: np.ndarray) -> np.ndarray:
    """ImageJ stores only the nodes of a fitted spline, and spaces them by the square roots of their distances."""
    nodes = nodes[(nodes != np.roll(nodes, 1, 0)).any(1)]
    if len(nodes) < 3:
        return nodes
    closed = np.vstack([nodes, nodes[:1]])
    knots = np.append(0, np.sqrt(np.linalg.norm(np.diff(closed, axis=0), axis=1)).cumsum())
    spline = scipy.interpolate.CubicSpline(knots, closed, bc_type="periodic")
    return spline(np.linspace(0, knots[-1], _CURVE_POINTS * len(nodes) // 4, endpoint=False))
