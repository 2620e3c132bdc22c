"""What becomes of the viewer's layers when a new project is started."""

import weakref
from typing import Any

from napari.layers import Image as ImageLayer

from affseg.gui.viewer.arrays import ReadOnly
from affseg.gui.viewer.layers import origin_of, same_image
from affseg.gui.viewer.outputs import set_visible

#: These outlive the project's steps, which are made anew for the next one.
_left_behind: weakref.WeakSet[Any] = weakref.WeakSet()


def leave_behind(viewer: Any) -> None:
    """Remove the layers that their files can bring back. Hide the rest, which only the user may choose again."""
    for layer in list(viewer.layers):
        if _is_as_in_its_file(layer):
            viewer.layers.remove(layer)
        else:
            set_visible(layer, False)
            _left_behind.add(layer)
    viewer.layers.selection.clear()


def is_left_behind(layer: Any) -> bool:
    return layer in _left_behind


def take_back(layer: Any) -> None:
    """Show a layer that was left behind, with its other channels."""
    for part in [other for other in _left_behind if same_image(other, layer)]:
        _left_behind.remove(part)
        set_visible(part, True)


def _is_as_in_its_file(layer: Any) -> bool:
    if not ((origin := origin_of(layer)) and origin.source.path):
        return False
    # Labels may have been painted on since they were read.
    return isinstance(layer, ImageLayer) or layer.multiscale or isinstance(layer.data, ReadOnly)
