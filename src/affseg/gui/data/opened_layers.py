"""The layers that show a project's images when it is opened."""

from typing import Any

import numpy as np
from napari.layers import Image as ImageLayer
from napari.layers import Labels as LabelsLayer
from napari.layers import Layer

from affseg.errors import InputError
from affseg.gui.data.former_layers import take_back
from affseg.gui.viewer.layers import image_of, labels_of, layers_of
from affseg.gui.viewer.outputs import is_output
from affseg.pipelines.image_names import name_of
from affseg.store.image import Image, Labels, Raster
from affseg.store.project import Project


class OpenedLayers:
    def __init__(self, viewer: Any, project: Project) -> None:
        self._viewer, self._project = viewer, project
        self._added: list[Any] = []

    def find(self, raster: Raster) -> Any:
        """A layer that shows `raster`, if there is one."""
        kind = LabelsLayer if isinstance(raster, Labels) else ImageLayer
        layers = [layer for layer in self._viewer.layers if isinstance(layer, kind) and not is_output(layer)]
        return next((layer for layer in layers if _shows(layer, raster)), None)

    def show(self, raster: Raster, role: str) -> Any:
        """A layer of `raster`: one that is there already, or else a new one, called `role` if it never had a name."""
        if (layer := self.find(raster)) is not None:
            take_back(layer)
            return layer
        name = name_of(self._project, raster) or role
        added = [self._viewer.add_layer(Layer.create(*data)) for data in layers_of(raster, name)]
        self._added += added
        return added[0]

    def remove(self) -> None:
        """Take away the layers that were added. The user's own stay."""
        for layer in self._added:
            if layer in self._viewer.layers:
                self._viewer.layers.remove(layer)


def _shows(layer: Any, raster: Any) -> bool:
    try:
        shown = image_of(layer) if isinstance(raster, Image) else labels_of(layer)
    except InputError:
        return False
    first, second = ((r.samples, r.channels, r.shape, r.voxel_size, r.offset) for r in (shown, raster))
    if first != second:
        return False
    if shown.source.path:
        return (shown.source.path, shown.axes) == (raster.source.path, raster.axes) and not raster.source.channels
    # A layer without a file was copied into the project.
    return isinstance(shown.stored.array, np.ndarray) and all(
        np.array_equal(shown.read(None, sample), raster.read(None, sample), equal_nan=True)
        for sample in range(raster.samples)
    )
