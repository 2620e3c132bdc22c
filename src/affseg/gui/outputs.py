"""The layers that the panel makes. They are updated in place, and never disturb what the user is doing."""

from typing import Any

import numpy as np
from napari.layers import Layer

from affseg.gui.anchor import Anchor

_ROLE = "affseg.role"


def is_output(layer: Any) -> bool:
    return _ROLE in layer.metadata


def set_visible(layer: Any, visible: bool) -> None:
    # Showing a layer that is showing makes napari put down its tool.
    if layer.visible != visible:
        layer.visible = visible


class OutputLayers:
    """Each layer has a role, which is also its first name."""

    def __init__(self, viewer: Any) -> None:
        self._viewer = viewer
        self._layers: dict[str, Any] = {}

    def get(self, role: str) -> Any:
        """The layer, unless it was never made or the user has deleted it."""
        layer = self._layers.get(role)
        return layer if layer in self._viewer.layers else None

    def is_dismissed(self, role: str) -> bool:
        """Whether the user has deleted the layer, which then should not come back unasked."""
        return role in self._layers and self.get(role) is None

    def show(self, role: str, kind: str, data: Any, transforms: dict[str, Any], **first: Any) -> Any:
        """Put `data` in the layer of that role. The keywords in `first` apply only if it has to be made."""
        layer = self.get(role)
        if layer is not None and (layer.ndim, getattr(layer, "rgb", False)) == (
            len(transforms["scale"]),
            first.get("rgb", False),
        ):
            for name, value in transforms.items():
                current = layer.affine.affine_matrix if name == "affine" else getattr(layer, name)
                if not np.array_equal(current, value):
                    setattr(layer, name, value)
            layer.data = data
            return layer
        self.remove(role)
        contour = first.pop("contour", 0)
        layer = self._layers[role] = Layer.create(
            data, {"name": role, "metadata": {_ROLE: role}, **transforms, **first}, kind
        )
        if contour:
            layer.contour = contour
        selection = self._viewer.layers.selection
        selected, active = set(selection), selection.active
        self._viewer.add_layer(layer)
        selection.clear()
        selection.update(selected)
        if active is not None:
            selection.active = active
        return layer

    def reserve(self, role: str, kind: str, anchor: Anchor, **first: Any) -> None:
        """Make an empty layer now, so that none has to be added, and take the selection, in the middle of a stroke."""
        if self.get(role) is None:
            shape = (1,) * anchor.layer.ndim + (3,) * first.get("rgb", False)
            self.show(
                role, kind, np.zeros(shape, np.uint32 if kind == "labels" else np.uint8), anchor.transforms(), **first
            )

    def set_visible(self, role: str, visible: bool) -> None:
        if (layer := self.get(role)) is not None:
            set_visible(layer, visible)

    def remove(self, *roles: str) -> None:
        for role in roles:
            if (layer := self._layers.pop(role, None)) in self._viewer.layers:
                self._viewer.layers.remove(layer)

    def clear(self) -> None:
        self.remove(*self._layers)
