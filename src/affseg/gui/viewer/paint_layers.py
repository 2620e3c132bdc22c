"""The two layers that the user paints on, and the edits that the panel makes through them."""

from typing import Any

import numpy as np
from napari.utils.colormaps import DirectLabelColormap

from affseg.annotation.accept_predictions import accepted_ids
from affseg.annotation.paint_cache import PaintCache
from affseg.annotation.painting import Painting
from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.viewer.outputs import move_below, set_visible
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.pipelines.datatypes import View
from affseg.store.image import standard_axes

_KNOWN_COLOUR = "#4aa3ff"
_DRAWING_TOOLS = ("paint", "polygon")


class PaintLayers:
    """Edits go through napari's own calls, so that its undo takes them back."""

    def __init__(self, context: Context, painting: Painting, reference: ReferenceLayer) -> None:
        self._context, self.painting, self._reference, self.raw = context, painting, reference, reference.layer
        number = context.session.data.paintings.index(painting) + 1
        self._suffix = f" {number}" if number > 1 else ""
        self._made: dict[str, Any] = {}
        #: By role, the tool that each layer was last drawn with, which the user gets back after accepting or erasing.
        self._tools: dict[str, str] = {}
        self.known.selected_label = 1
        self.ids.selected_label = painting.unused_id()

    @property
    def known(self) -> Any:
        colours = DirectLabelColormap(color_dict={0: "transparent", 1: _KNOWN_COLOUR, None: _KNOWN_COLOUR})
        return self._layer("background", self.painting.known, colormap=colours, opacity=0.35)

    @property
    def ids(self) -> Any:
        return self._layer("annotation", self.painting.ids, opacity=0.55)

    @property
    def active_role(self) -> str | None:
        """Which of "annotation" and "background" the next stroke would add to, if either."""
        active = self._context.viewer.layers.selection.active
        is_drawn_on = active in self._made.values() and active.mode in (*_DRAWING_TOOLS, "fill")
        return self._role_of(active) if is_drawn_on else None

    def set_reference(self, reference: ReferenceLayer) -> None:
        """Align the layers with the raw layer, after it was moved, rescaled or replaced."""
        self._reference, self.raw = reference, reference.layer
        for layer in self._made.values():
            for name, value in reference.transforms().items():
                setattr(layer, name, value)
            self._context.visibility.attach(layer, reference.layer)

    def restore(self) -> None:
        """Recreate any deleted layer, and put both in front of the raw image."""
        if self.raw in self._context.viewer.layers:
            for layer in (self.known, self.ids):
                move_below(self._context.viewer, self.raw, layer)

    def redraw(self) -> None:
        """Show what was painted other than through the layers."""
        for layer in self._made.values():
            layer.refresh()

    def remove(self) -> None:
        self._context.outputs.remove(*(role + self._suffix for role in self._made))

    def new_object(self) -> None:
        self.painting.finish_object()
        self.ids.selected_label = self.painting.unused_id()
        self._take_up(self.ids)

    def background(self) -> None:
        self.painting.finish_object()
        self.known.selected_label = 1
        self._take_up(self.known)

    def mark_complete(self, region: View) -> None:
        """Declare that whatever is unpainted in a box on one slice is background."""
        self.painting.finish_object()
        low, high = (
            self._reference.to_data(corner, region.sample)
            for corner in (region.box.start, [n - 1 for n in region.box.stop])
        )
        viewer, known = self._context.viewer, self.known
        if viewer.dims.ndisplay != 2:
            raise InputError("Regions are marked on one plane at a time. Switch to the 2D view.")
        across = viewer.dims.displayed[-1] - (viewer.dims.ndim - known.ndim)
        corners = np.array([low, low, high, high])
        corners[1, across], corners[3, across] = high[across], low[across]
        set_visible(known, True)
        known.n_edit_dimensions = 2
        known.paint_polygon(corners, 1)

    def accept(self, chosen: View) -> int:
        """Copy previewed objects into the annotation as one step of undo, and return their number."""
        shown = self._context.session.preview.segmentation
        is_here = shown and self._reference.shows(shown.image) and shown.sample == chosen.sample
        if not (shown and is_here and (shown.box & chosen.box).size):
            raise InputError("There are no outlines here to accept. Wait for the first guess or the live outlines.")
        self.painting.finish_object()
        objects = shown.lut[shown.fragments.array]
        ids = accepted_ids(self.painting, objects, shown.box, chosen.sample, chosen.box)
        voxels = np.nonzero(ids)
        by_axis = dict(zip(chosen.image.space, map(np.add, voxels, shown.box.start), strict=True))
        by_axis["s"] = np.full_like(voxels[0], chosen.sample)
        index = tuple(by_axis.get(axis, np.zeros_like(voxels[0])) for axis in self._reference.axes)
        new = set(np.unique(ids[voxels]).tolist())
        self.painting.mark_accepted(new)
        set_visible(self.ids, True)
        self.ids.data_setitem(index, ids[voxels].tolist())
        self.ids.selected_label = self.painting.unused_id()
        return len(new)

    def _take_up(self, layer: Any) -> None:
        self._context.viewer.layers.selection.active = layer
        set_visible(layer, True)
        if layer.mode not in _DRAWING_TOOLS:
            layer.mode = self._tools.get(self._role_of(layer), "paint")

    def _note_tool(self, event: Any) -> None:
        if (layer := event.source).mode in _DRAWING_TOOLS:
            self._tools[self._role_of(layer)] = layer.mode

    def _role_of(self, layer: Any) -> str:
        return "annotation" if layer is self._made.get("annotation") else "background"

    def _layer(self, role: str, cache: PaintCache, **style: Any) -> Any:
        """The layer, made again if the user has deleted it. What was painted is in the project either way."""
        outputs, reference = self._context.outputs, self._reference
        if self._made.get(role) not in self._context.viewer.layers:
            data = reference.arranged(cache, standard_axes(reference.image))
            layer = outputs.show(role + self._suffix, "labels", data, reference.transforms(), **style)
            self._made[role] = layer
            self._context.visibility.attach(layer, reference.layer)
            layer.events.selected_label.connect(lambda _: self.painting.finish_object())
            layer.events.mode.connect(self._note_tool)
            # napari's own key for a new id works only on numpy.
            layer.bind_key("M", lambda _: self.new_object())
        return self._made[role]
