"""The layers that the panel makes. They are updated in place, and never disturb what the user is doing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from napari.layers import Layer

from affseg.gui.viewer.reference_layer import ReferenceLayer

_ROLE = "affseg.role"
#: The roles of the layers that serve for every picture.
OBJECTS, LABELS, GUIDES = "outlines", "your labels", "guides"
#: Of all other layers, which are asked for by some control, only the latest stay.
_MAX_OPTIONAL = 3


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
        with keeping_selection(viewer):
            layers.move(layers.index(layer), layers.index(upper))


def remove_layers(viewer: Any, layers: Sequence[Any]) -> None:
    # Outside a batch, napari collects garbage after each layer, which takes long once torch is loaded.
    if present := [layer for layer in layers if layer in viewer.layers]:
        with viewer.layers.batched_update():
            for layer in present:
                viewer.layers.remove(layer)


class OutputLayers:
    """The panel's layers, by role. A role is also the initial name of its layer."""

    def __init__(self, viewer: Any) -> None:
        self._viewer = viewer
        self._layers: dict[str, Any] = {}

    def get(self, role: str) -> Any:
        """The layer, unless it was never made or the user has deleted it."""
        layer = self._layers.get(role)
        return layer if layer in self._viewer.layers else None

    def is_dismissed(self, role: str) -> bool:
        """Whether the layer was deleted, by the user or to make room for others, and should not come back unasked."""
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
            return layer
        self.remove(role)
        keywords = {"name": role, "metadata": {_ROLE: role}, **transforms, **style}
        layer = self._layers[role] = Layer.create(data, keywords, kind)
        is_visible = layer.visible
        # napari's 3D view fails on a flat picture in colour that is added out of sight.
        set_visible(layer, is_visible or layer.ndim < self._viewer.dims.ndisplay)
        with keeping_selection(self._viewer):
            self._viewer.add_layer(layer)
        set_visible(layer, is_visible)
        remove_layers(self._viewer, self._optional()[:-_MAX_OPTIONAL])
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

    def empty(self, role: str, reference: ReferenceLayer) -> None:
        """Leave a labels layer in the list, with nothing in it. One that does not fit `reference` is removed."""
        layer = self.get(role)
        if layer is not None and (layer.multiscale or layer.ndim != reference.layer.ndim):
            self.remove(role)
        elif layer is not None:
            self.show(role, "labels", np.zeros((1,) * layer.ndim, layer.dtype), reference.transforms())

    def remove(self, *roles: str) -> None:
        remove_layers(self._viewer, [self._layers.pop(role) for role in roles if role in self._layers])

    def remove_optional(self) -> None:
        remove_layers(self._viewer, self._optional())

    def clear(self, *, but: str | None = None) -> None:
        self.remove(*(role for role in self._layers if role != but))

    def _optional(self) -> list[Any]:
        """The oldest first."""
        layers = (self.get(role) for role in self._layers if role not in (OBJECTS, LABELS, GUIDES))
        return [layer for layer in layers if layer is not None]


@contextlib.contextmanager
def keeping_selection(viewer: Any) -> Iterator[None]:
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
