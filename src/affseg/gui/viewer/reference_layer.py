"""The raw layer as the place where results go, and from which the user's view is read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.utils.transforms import Affine
from numpy.typing import ArrayLike

from affseg.geometry import Box
from affseg.gui.viewer.arrays import rearranged
from affseg.gui.viewer.layers import full_size, layer_axes
from affseg.pipelines.datatypes import View
from affseg.store.image import Image

#: The share of the canvas that a fitted image fills, as in napari.
_FILLED = 0.95


@dataclass(frozen=True)
class ReferenceLayer:
    """The raw layer and its image. Layers placed by it have its dimensions and transforms, so they line up."""

    layer: Any
    image: Image

    @property
    def axes(self) -> str:
        return layer_axes(self.layer, self.image)

    def shows(self, image: Image) -> bool:
        """Whether the voxels of `image` are those of the raw image. Its channels and its calibration may differ."""
        return image.is_same_image(self.image)

    def arranged(self, array: Any, axes: str) -> Any:
        """`array` with the layer's axes. An axis `r`, for red, green and blue, stays last."""
        return rearranged(array, axes, self.axes + "r" if "r" in axes else self.axes)

    def transforms(self, start: Sequence[int] | None = None, sample: int | None = None) -> dict[str, Any]:
        """The keywords of a layer whose first voxel is `start` in `sample`."""
        layer = self.layer
        corner, scale = self.to_data(start or (0,) * len(self.image.shape), sample or 0), np.array(layer.scale)
        if "c" in self.axes:
            # One slice as thick as all the channels shows whichever of them the slider is on.
            axis = self.axes.index("c")
            count = full_size(layer).shape[axis]
            corner[axis], scale[axis] = (count - 1) / 2, scale[axis] * count
        translate = Affine(layer.scale, layer.translate, rotate=layer.rotate, shear=layer.shear)(corner)
        shared = {name: getattr(layer, name) for name in ("rotate", "shear", "units")}
        return {"scale": scale, "translate": translate, "affine": layer.affine.affine_matrix, **shared}

    def displayed(self, viewer: Any) -> np.ndarray:
        """For each spatial axis of the image, whether it lies in the plane of the screen."""
        letters = self.axes.rjust(viewer.dims.ndim)
        return np.array([letters.index(axis) in viewer.dims.displayed for axis in self.image.space])

    def to_data(self, voxels: ArrayLike, sample: int) -> np.ndarray:
        """The layer's coordinates, (..., its axes), of voxels of the image, (..., space)."""
        points = np.asarray(voxels, float)
        by_axis = {"s": sample, **dict(zip(self.image.space, np.moveaxis(points, -1, 0), strict=True))}
        return np.stack(
            [np.broadcast_to(by_axis.get(axis, 0), points.shape[:-1]) for axis in self.axes], -1, dtype=float
        )

    def to_voxel(self, world: Sequence[float]) -> tuple[int, np.ndarray]:
        """The sample and the voxel, which may lie outside the image, at a position of the viewer."""
        by_axis = dict(zip(self.axes, np.round(self.layer.world_to_data(world)).astype(int).tolist(), strict=True))
        return by_axis.get("s", 0), np.array([by_axis[axis] for axis in self.image.space])

    def spanned(self, positions: Sequence[Sequence[float]]) -> View | None:
        """The part of the image between some positions of the viewer, if there is any."""
        samples, voxels = zip(*map(self.to_voxel, positions), strict=True)
        box = Box(tuple(np.min(voxels, 0).tolist()), tuple((np.max(voxels, 0) + 1).tolist())) & self.image.box
        return View(self.image, samples[0], box) if box.size and 0 <= samples[0] < self.image.samples else None

    def view(self, viewer: Any) -> View | None:
        """The part of the image that is on screen."""
        displayed, camera = list(viewer.dims.displayed), viewer.scene.camera
        # In the grid view, each layer has only a part of the canvas.
        size = np.array(viewer.canvas.viewbox_size(viewer.layers)) / camera.zoom
        # The 3D view may be turned any way, so it is taken for a cube that is surely large enough.
        half = size / 2 if len(displayed) == 2 else np.full(3, size.max())
        corners = np.tile(viewer.dims.point, (2 ** len(displayed), 1)).astype(float)
        signs = list(itertools.product((-1, 1), repeat=len(displayed)))
        corners[:, displayed] = np.array(camera.center[-len(displayed) :]) + signs * half
        return self.spanned(corners.tolist())

    def go_to(self, viewer: Any, voxel: Sequence[float], sample: int) -> None:
        """Centre the view on a voxel, and move the sliders to it."""
        world = np.array(viewer.dims.point, float)
        world[-self.layer.ndim :] = self.layer.data_to_world(self.to_data(voxel, sample))
        viewer.dims.point = tuple(world)
        viewer.scene.camera.center = tuple(world[list(viewer.dims.displayed)])

    def show_sample(self, viewer: Any, sample: int) -> None:
        if "s" in self.axes:
            axis = self.axes.index("s")
            world = self.layer.data_to_world(self.to_data(self.image.box.start, sample))
            viewer.dims.set_point(viewer.dims.ndim - self.layer.ndim + axis, world[axis])

    def zoom_to(self, viewer: Any, pixels: float) -> None:
        """Show about so many pixels of the image across the shorter side of the canvas."""
        viewer.scene.camera.zoom = min(viewer.canvas.size) / pixels / abs(self.layer.scale[-1])

    def fit_view(self, viewer: Any) -> None:
        """Fill the canvas with the image, and move any slider that is beyond it to its middle."""
        # napari's own `fit_to_view(layers=...)` fails on a flat layer beside a volume, and ignores the others' units.
        layer, dims, extent = self.layer, viewer.dims, self.layer.extent
        shared = viewer.layers.extent.units
        middle, size = np.array(dims.point, float), np.zeros(dims.ndim)
        for axis in range(-layer.ndim, 0):
            factor = (1 * layer.units[axis]).m_as(shared[axis]) if shared else 1
            (low, high), step = extent.world[:, axis] * factor, abs(extent.step[axis]) * factor
            middle[axis], size[axis] = (low + high) / 2, high - low + step
            if dims.ndim + axis in dims.not_displayed and not low <= dims.point[axis] <= high:
                dims.set_point(dims.ndim + axis, low + round((high - low) / step) // 2 * step)
        displayed, camera = list(dims.displayed), viewer.scene.camera
        # The 3D view may be turned any way.
        needed = size[displayed] if len(displayed) == 2 else np.full(2, np.linalg.norm(size[displayed]))
        camera.center = tuple(middle[displayed])
        camera.zoom = _FILLED / max(needed / np.maximum(viewer.canvas.viewbox_size(viewer.layers), 1))
