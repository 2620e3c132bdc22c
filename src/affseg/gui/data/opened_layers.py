"""The layers of a project: those of its images and paintings, and those left behind by the previous project."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from napari.layers import Image as ImageLayer
from napari.layers import Labels as LabelsLayer
from napari.layers import Layer

from affseg.annotation.painting import Painting
from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.viewer.arrays import ReadOnly
from affseg.gui.viewer.layers import image_of, labels_of, layers_of, origin_of, same_image
from affseg.gui.viewer.outputs import is_output, set_visible
from affseg.gui.viewer.paint_layers import PaintLayers
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.pipelines.image_names import name_of
from affseg.store.image import Image, Labels, Raster
from affseg.store.project import Project

#: The hidden layers of earlier projects. The set is global, since each project has a new panel.
_left_behind: weakref.WeakSet[Any] = weakref.WeakSet()


class OpenedLayers:
    """The layers that show a project's images when it is opened."""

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
        """Remove the layers that were added. The user's own stay."""
        for layer in self._added:
            if layer in self._viewer.layers:
                self._viewer.layers.remove(layer)


class PaintedImages:
    """The annotated images of the project, each with the layers to paint on."""

    def __init__(self, context: Context, opened: OpenedLayers) -> None:
        self._context, self._opened = context, opened
        self._all: list[PaintLayers] = []

    def __iter__(self) -> Iterator[PaintLayers]:
        return iter(self._all)

    def of(self, raw_layer: Any) -> PaintLayers | None:
        return next((layers for layers in self._all if layers.raw is raw_layer), None)

    def show(self, painting: Painting) -> PaintLayers:
        """Make the layers of a painting, over the layer of its image, which is added if there is none."""
        reference, raw = self._context.reference, painting.pair.raw
        is_chosen = reference is not None and reference.image is raw and reference.layer in self._context.viewer.layers
        reference = reference if reference and is_chosen else ReferenceLayer(self._opened.show(raw, "raw"), raw)
        self._all.append(PaintLayers(self._context, painting, reference))
        return self._all[-1]

    def restore(self) -> None:
        """Bring back the layers that the user has deleted."""
        for layers in self._without_raw():
            raw = layers.painting.pair.raw
            layers.set_reference(ReferenceLayer(self._opened.show(raw, "raw"), raw))
        for layers in self._all:
            layers.restore()

    def reattach(self) -> None:
        """Give an annotated image its annotation back, after its layer was deleted and opened again."""
        for layers in self._without_raw():
            raw = layers.painting.pair.raw
            if (found := self._opened.find(raw)) is not None and not self.of(found):
                layers.set_reference(ReferenceLayer(found, raw))
                # napari cannot add or move layers during its own layer event.
                self._context.soon(layers.restore)

    def _without_raw(self) -> list[PaintLayers]:
        return [layers for layers in self._all if layers.raw not in self._context.viewer.layers]


def leave_behind(viewer: Any) -> None:
    """For a new project: remove the layers that can be reopened from files, and hide the rest."""
    for layer in list(viewer.layers):
        if _matches_its_file(layer):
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


def _matches_its_file(layer: Any) -> bool:
    if not ((origin := origin_of(layer)) and origin.source.path):
        return False
    # Labels may have been painted on since they were read.
    return isinstance(layer, ImageLayer) or layer.multiscale or isinstance(layer.data, ReadOnly)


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
