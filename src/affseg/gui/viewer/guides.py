"""Lines drawn over the image, all in one layer: boxes, clicks, and the objects in question."""

from collections.abc import Callable, Sequence

import numpy as np
from napari.utils.colormaps.standardize_color import transform_color
from numpy.typing import ArrayLike

from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.viewer.outputs import GUIDES
from affseg.pipelines.datatypes import View

YELLOW, WHITE, BLUE, CYAN = "#ffd23f", "#ffffff", "#4aa3ff", "#00e5ff"
_CIRCLE_CORNERS = 32
#: In voxels.
_CROSS_ARM = 1.5
#: In screen pixels.
_LINE_WIDTH = 2

#: Gives a guide's line segments on a plane, which spans the image: (n, 2 ends, axes), in voxels.
Figure = Callable[[View], np.ndarray]


class Guides:
    """Guides belong to the current picture, and are dropped when that changes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._figures: dict[str, tuple[str, Sequence[Figure]]] = {}
        #: The segments of each kind on `_plane`.
        self._segments: dict[str, np.ndarray] = {}
        self._plane: View | None = None
        self._width = 0.0
        context.view_changed.connect(self._follow_view)
        context.picture_leaving.connect(self._forget)

    def set(self, kind: str, colour: str, figures: Sequence[Figure]) -> None:
        """Replace the guides of one kind."""
        if figures or kind in self._figures:
            self._figures[kind] = colour, figures
            self._segments.pop(kind, None)
            self._draw()
        if not figures:
            self._figures.pop(kind, None)

    def clear(self, *kinds: str) -> None:
        for kind in kinds:
            self.set(kind, WHITE, [])

    def _forget(self) -> None:
        self.clear(*self._figures)

    def _follow_view(self) -> None:
        if self._figures and (self._plane, self._width) != (self._plane_in_view(), self._line_width()):
            self._draw()

    def _plane_in_view(self) -> View | None:
        view, reference = self._context.view, self._context.reference
        if not (view and reference and view.image is reference.image) or self._context.viewer.dims.ndisplay != 2:
            return None
        is_shown = reference.displayed(self._context.viewer)
        start = np.where(is_shown, 0, view.box.start)
        return View(view.image, view.sample, Box.at(start, np.where(is_shown, view.image.shape, 1)))

    def _line_width(self) -> float:
        """In voxels, and in steps, so that zooming does not redraw at every notch."""
        reference = self._context.reference
        pixel = self._context.viewer.scene.camera.zoom * abs(reference.layer.scale[-1]) if reference else 1
        return float(2.0 ** round(np.log2(_LINE_WIDTH / pixel)))

    def _draw(self) -> None:
        context, reference, plane = self._context, self._context.reference, self._plane_in_view()
        if not reference:
            return
        if plane != self._plane:
            self._segments = {}
        self._plane, self._width = plane, self._line_width()
        ndim = len(reference.image.shape)
        colours: list[str] = []
        ends = [np.empty((0, 2, ndim))]
        for kind, (colour, figures) in self._figures.items() if plane else ():
            if kind not in self._segments and plane:
                self._segments[kind] = np.concatenate([ends[0], *(figure(plane) for figure in figures)])
            ends.append(self._segments[kind])
            colours += [colour] * len(ends[-1])
        if not colours and context.outputs.get(GUIDES) is None:
            return
        # napari's 3D view fails on a flat layer without vectors, so that gets one of no length.
        voxels = np.concatenate(ends) if colours else np.zeros((1, 2, ndim))
        # A line beyond the middle of the outer voxels would shift napari's sliders off the planes.
        voxels = voxels.clip(0, np.subtract(reference.image.shape, 1))
        points = reference.to_data(voxels, plane.sample if plane else 0)
        vectors = np.stack([points[:, 0], points[:, 1] - points[:, 0]], axis=1)
        layer = context.outputs.show(GUIDES, "vectors", vectors, reference.transforms(), vector_style="line", opacity=1)
        if layer.edge_width != self._width:
            layer.edge_width = self._width
        if colours:
            layer.edge_color = transform_color(colours)


def box_figure(sample: int, box: Box) -> Figure:
    def segments(plane: View) -> np.ndarray:
        part = box & plane.box
        if sample != plane.sample or not part.size:
            return _polyline([], plane)
        rows, columns = _plane_axes(plane)
        corners = np.tile(np.subtract(part.start, np.greater(plane.box.shape, 1) / 2), (5, 1))
        corners[2:4, rows] += part.shape[rows]
        corners[1:3, columns] += part.shape[columns]
        return _polyline(corners, plane)

    return segments


def circle_figure(centre: Sequence[float], radii: Sequence[float]) -> Figure:
    """An ellipse on the plane in view, with a radius in voxels for each axis."""

    def segments(plane: View) -> np.ndarray:
        angles = np.linspace(0, 2 * np.pi, _CIRCLE_CORNERS + 1)
        ring = np.zeros((len(angles), len(centre)))
        ring[:, _plane_axes(plane)] = np.column_stack([np.sin(angles), np.cos(angles)])
        return _polyline(ring * radii + centre, plane)

    return segments


def nearby_points_figure(sample: int, points: np.ndarray, planes: int) -> Figure:
    """A small cross for each of the `points`, (n, axes), that lies up to so many `planes` beside the one in view."""

    def segments(plane: View) -> np.ndarray:
        if sample != plane.sample:
            return _polyline([], plane)
        is_in_plane = np.isin(np.arange(points.shape[1]), _plane_axes(plane))
        apart = np.abs(points.round() - plane.box.start)[:, ~is_in_plane].sum(1)
        centres = np.where(is_in_plane, points, plane.box.start)[(apart > 0) & (apart <= planes)]
        arms = _CROSS_ARM * np.eye(points.shape[1])[is_in_plane]
        return np.concatenate([np.stack([centres - arm, centres + arm], axis=1) for arm in arms])

    return segments


def outline_figure(sample: int, around: Box, read_mask: Callable[[Box], np.ndarray]) -> Figure:
    """The edges of a mask, which `read_mask` gives for any part of the box `around`."""

    def segments(plane: View) -> np.ndarray:
        part = around & plane.box
        if sample != plane.sample or not part.size:
            return _polyline([], plane)
        mask, edges = read_mask(part), []
        steps = np.eye(mask.ndim)[_plane_axes(plane)]
        for axis, across, along in zip(_plane_axes(plane), steps, steps[::-1], strict=True):
            middles = np.argwhere(np.diff(mask, axis=axis, prepend=False, append=False)) + part.start - across / 2
            edges.append(np.stack([middles - along / 2, middles + along / 2], axis=1))
        return np.concatenate(edges)

    return segments


def _plane_axes(plane: View) -> list[int]:
    return sorted(np.argsort(plane.box.shape, kind="stable")[-2:].tolist())


def _polyline(points: ArrayLike, plane: View) -> np.ndarray:
    corners = np.reshape(points, (-1, len(plane.box.shape)))
    return np.stack([corners[:-1], corners[1:]], axis=1)
