"""The layers that the panel makes. They are updated in place, and never disturb what the user is doing."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from napari.layers import Layer

from affseg.gui.viewer.reference_layer import ReferenceLayer

_ROLE = "affseg.role"
#: The role of the layer that shows the result.
OBJECTS = "objects"


def is_output(layer: Any) -> bool:
    return _ROLE in layer.metadata


def set_visible(layer: Any, visible: bool) -> None:
    # Showing a layer that is showing makes napari put down its tool.
    if layer.visible != visible:
        layer.visible = visible


def move_below(viewer: Any, layer: Any, upper: Any) -> None:
    """Move `layer` under `upper`, unless it is there already."""
    layers = viewer.layers
    if layers.index(layer) > layers.index(upper):
        with _keeping_selection(viewer):
            layers.move(layers.index(layer), layers.index(upper))


class OutputLayers:
    """The panel's layers, by role. A role is also the initial name of its layer."""

    def __init__(self, viewer: Any, drawn: Callable[[Any], object]) -> None:
        """`drawn` is called with each layer that has been given data."""
        self._viewer, self._drawn = viewer, drawn
        self._layers: dict[str, Any] = {}

    def get(self, role: str) -> Any:
        """The layer, unless it was never made or the user has deleted it."""
        layer = self._layers.get(role)
        return layer if layer in self._viewer.layers else None

    def is_dismissed(self, role: str) -> bool:
        """Whether the user has deleted the layer, which then should not come back unasked."""
        return role in self._layers and self.get(role) is None

    def show(self, role: str, kind: str, data: Any, transforms: dict[str, Any], **style: Any) -> Any:
        """Put `data` in the layer of that role. The keywords in `style` apply only if it has to be made."""
        layer = self.get(role)
        if layer is not None and _can_hold(layer, data, len(transforms["scale"]), style.get("rgb", False)):
            for name, value in transforms.items():
                current = layer.affine.affine_matrix if name == "affine" else getattr(layer, name)
                if not np.array_equal(current, value):
                    setattr(layer, name, value)
            layer.data = data
            self._drawn(layer)
            return layer
        self.remove(role)
        keywords = {"name": role, "metadata": {_ROLE: role}, **transforms, **style}
        layer = self._layers[role] = Layer.create(data, keywords, kind)
        is_visible = layer.visible
        # napari's 3D view fails on a flat picture in colour that is added out of sight.
        set_visible(layer, is_visible or layer.ndim < self._viewer.dims.ndisplay)
        with _keeping_selection(self._viewer):
            self._viewer.add_layer(layer)
        set_visible(layer, is_visible)
        self._drawn(layer)
        return layer

    def put_below(self, upper: str, *roles: str) -> None:
        """Move the layers of `roles` under that of `upper`, where they are above it."""
        top = self.get(upper)
        for layer in map(self.get, roles):
            if top is not None and layer is not None:
                move_below(self._viewer, layer, top)

    def reserve(self, role: str, kind: str, reference: ReferenceLayer, **style: Any) -> None:
        """Make an empty layer now, so that none has to be added, and take the selection, in the middle of a stroke."""
        if self.get(role) is None:
            shape = (1,) * reference.layer.ndim + ((3,) if style.get("rgb") else ())
            empty = np.zeros(shape, np.uint32 if kind == "labels" else np.uint8)
            self.show(role, kind, empty, reference.transforms(), **style)

    def set_visible(self, role: str, visible: bool) -> None:
        if (layer := self.get(role)) is not None:
            set_visible(layer, visible)

    def remove(self, *roles: str) -> None:
        for role in roles:
            if (layer := self._layers.pop(role, None)) in self._viewer.layers:
                self._viewer.layers.remove(layer)

    def clear(self) -> None:
        self.remove(*self._layers)


@contextlib.contextmanager
def _keeping_selection(viewer: Any) -> Iterator[None]:
    selection = viewer.layers.selection
    selected, active = set(selection), selection.active
    yield
    selection.clear()
    selection.update(selected)
    if active is not None:
        selection.active = active


def _can_hold(layer: Any, data: Any, ndim: int, rgb: bool) -> bool:
    """Whether `data` fits the layer, whose dimensions, RGB mode and number of pyramid levels cannot change."""
    levels = len(data) if isinstance(data, list) else 1
    return (layer.ndim, getattr(layer, "rgb", False), len(layer.data) if layer.multiscale else 1) == (ndim, rgb, levels)
