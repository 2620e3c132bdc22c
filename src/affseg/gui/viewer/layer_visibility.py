"""Keeping the chosen raw image and its layers in sight, and those of other images out of it."""

from typing import Any

import numpy as np
from napari.layers import Image as ImageLayer
from qtpy.QtCore import QObject, Signal

from affseg.gui.viewer.layers import origin_of, same_image
from affseg.gui.viewer.outputs import is_output, move_below, set_visible

#: The share of the canvas that a fitted image fills, as in napari.
_FILLED = 0.95


class LayerVisibility(QObject):
    #: Another raw image is about to take the place of the one that was chosen.
    image_leaving = Signal()
    #: Another raw image has been chosen.
    image_switched = Signal()

    def __init__(self, viewer: Any, parent: QObject) -> None:
        super().__init__(parent)
        self._viewer = viewer
        self._raw: Any = None
        #: For each layer, the raw layer that it belongs to.
        self._owners: dict[Any, Any] = {}
        #: The layers that are hidden only because their raw is not the chosen one.
        self.waiting: set[Any] = set()

    def attach(self, layer: Any, raw: Any = None) -> None:
        """Show `layer` only together with `raw`, which by default is the chosen one."""
        owner = self._raw if raw is None else raw
        if owner is not None and self._owners.get(layer) is not owner:
            self._forget_deleted()
            self._owners[layer] = owner
            self._show_or_hide(layer)

    def is_elsewhere(self, layer: Any) -> bool:
        """Whether it is known to belong to another image than the chosen one."""
        return layer in self._owners and self._raw is not None and not same_image(self._owners[layer], self._raw)

    def turn_to(self, raw: Any) -> None:
        former = self._raw
        if raw is former:
            return
        is_another = former is not None and not same_image(raw, former)
        if is_another:
            self.image_leaving.emit()
            # A layer that the user blends with others is likely to be another channel of the same picture.
            if origin_of(former) or _is_opaque(former):
                self._owners |= dict.fromkeys(self._channels(), former)
        self._raw = raw
        self._forget_deleted()
        for layer in list(self._owners):
            self._show_or_hide(layer)
        if is_another:
            self.uncover()
            self.image_switched.emit()

    def uncover(self) -> None:
        """Put the raw image behind our layers, and in front of any image that would hide it."""
        viewer, channels = self._viewer, self._channels()
        if not channels:
            return
        if not any(channel.visible for channel in channels):
            set_visible(channels[0], True)
        images = [layer for layer in viewer.layers if isinstance(layer, ImageLayer) and not is_output(layer)]
        overlays = [layer for layer in viewer.layers if layer in self._owners and layer not in images]
        for channel in channels if overlays else ():
            move_below(viewer, channel, overlays[0])
        for image in images:
            if image not in channels and image.visible and _is_opaque(image):
                move_below(viewer, image, channels[0])

    def fit_view(self, layer: Any) -> None:
        """Fill the canvas with `layer`, and move any slider that is beyond it to its middle."""
        # napari's own `fit_to_view(layers=...)` fails on a flat layer beside a volume, and ignores the others' units.
        viewer, dims, extent = self._viewer, self._viewer.dims, layer.extent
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

    def release(self) -> None:
        """Show again all that was hidden here."""
        self._forget_deleted()
        while self.waiting:
            set_visible(self.waiting.pop(), True)

    def _channels(self) -> list[Any]:
        return [layer for layer in self._viewer.layers if self._raw is not None and same_image(layer, self._raw)]

    def _show_or_hide(self, layer: Any) -> None:
        if self.is_elsewhere(layer):
            if layer.visible:
                self.waiting.add(layer)
                set_visible(layer, False)
        elif layer in self.waiting:
            self.waiting.remove(layer)
            set_visible(layer, True)

    def _forget_deleted(self) -> None:
        present = set(self._viewer.layers)
        self._owners = {layer: owner for layer, owner in self._owners.items() if layer in present}
        self.waiting &= present


def _is_opaque(image: Any) -> bool:
    return image.blending not in ("additive", "minimum") and image.opacity > 0.5
