"""The layers of a result: its objects, the network's outputs, and the objects so far while it is being made."""

from typing import Any

import numpy as np
from qtpy.QtCore import QTimer

from affseg.blockwise.events import BlockDone, PartialResult
from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox
from affseg.gui.train import snapshot_viewer
from affseg.gui.viewer import live_view
from affseg.gui.viewer.arrays import Deferred, Rearranged, as_colours, sliceable
from affseg.gui.viewer.outputs import OBJECTS
from affseg.store.image import Image, StoredArray

AFFINITIES, OTHER, SO_FAR = "affinities", "other output", "objects so far"
_BYTES = {"contrast_limits": (0, 255)}
#: Without napari's cache, which would show what the layer held before.
_STYLE = {"opacity": 0.45, "cache": False}
_REFRESH_MILLISECONDS = 700
#: Objects are shown through their pyramid only if they have more voxels than this.
_MAX_AT_ONE_SCALE = 2**24


class ObjectsLayer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.output = ComboBox("Show the objects, or what the network predicted.")
        self.output.currentIndexChanged.connect(self._show_output)
        self._partial: PartialResult | None = None
        self._refresh = QTimer(context, singleShot=True, interval=_REFRESH_MILLISECONDS)
        self._refresh.timeout.connect(self._draw_partial_result)
        results = context.session.results
        results.segment_job.on(PartialResult, self._note_partial_result)
        results.segment_job.on(BlockDone, self._note_block)
        results.segment_job.ended.connect(self._remove_partial_result)
        results.rethresholded.connect(self.redraw)

    @property
    def layer(self) -> Any:
        return self._context.outputs.get(OBJECTS)

    def redraw(self) -> None:
        """Show the objects as they are now, if they are of the chosen raw image."""
        result, objects = self._context.session.results.current, self._context.session.review.objects
        if result and objects and self._is_chosen(result.image):
            self._show(OBJECTS, objects.stored, result.box, result.sample)

    def show_new(self) -> None:
        context, result, reference = self._context, self._context.session.results.current, self._context.reference
        if not (result and reference and reference.shows(result.image)):
            return
        offered: dict[str, Any] = {"the objects": OBJECTS}
        if outputs := result.outputs:
            nearest, axes = result.settings.ndim, result.fragments.axes or ""
            colours = reference.arranged(as_colours(outputs.array, axes.count("s"), nearest), axes + "r")
            transforms = reference.transforms(result.box.start, result.sample)
            layer = context.outputs.show(AFFINITIES, "image", colours, transforms, rgb=True, visible=False, **_BYTES)
            layer.metadata["offsets"] = outputs.attributes["offsets"][:nearest]
            names = list(enumerate(outputs.attributes["channel_names"]))[nearest:]
            offered |= {"nearest affinities": AFFINITIES} | {name: number for number, name in names}
        else:
            context.outputs.remove(AFFINITIES, OTHER)
        self.output.offer(offered)
        self.redraw()
        context.outputs.set_visible(snapshot_viewer.LAYER, False)
        context.outputs.put_below(OBJECTS, live_view.AFFINITIES, live_view.OUTLINES)
        context.visibility.uncover()
        self._show_output()

    def _show(self, role: str, objects: StoredArray, box: Box, sample: int | None) -> None:
        if not (reference := self._context.reference):
            return
        axes, data = objects.axes or "", objects.array
        if data.size > _MAX_AT_ONE_SCALE and objects.coarser_levels:
            data = [Deferred(Rearranged(level, axes, reference.axes)) for level in (data, *objects.coarser_levels)]
        elif sample is not None:
            data = reference.arranged(np.asarray(data[...]), axes)
        else:
            data = Rearranged(data, axes, reference.axes)
        transforms, multiscale = reference.transforms(box.start, sample), isinstance(data, list)
        self._context.outputs.show(role, "labels", data, transforms, multiscale=multiscale, **_STYLE).editable = False

    def _show_output(self) -> None:
        context, chosen = self._context, self.output.value
        result, reference = context.session.results.current, context.reference
        if context.visibility.is_elsewhere(self.layer):
            return
        if isinstance(chosen, int) and result and result.outputs and reference and reference.shows(result.image):
            axes = result.fragments.axes or ""
            channel = sliceable(result.outputs.array)[(slice(None),) * axes.count("s") + (chosen,)]
            transforms = reference.transforms(result.box.start, result.sample)
            data = reference.arranged(channel, axes)
            layer = context.outputs.show(OTHER, "image", data, transforms, rgb=False, **_BYTES)
            layer.name = self.output.currentText()
            layer.metadata["offsets"] = result.outputs.attributes["offsets"][chosen : chosen + 1]
        for role in (OBJECTS, AFFINITIES, OTHER):
            context.outputs.set_visible(role, role == (OTHER if isinstance(chosen, int) else chosen))

    def _note_partial_result(self, event: PartialResult) -> None:
        if self._is_chosen(event.image):
            self._partial = event
            # Not drawn at once: a run that soon ends would only make the list of layers flicker.
            self._refresh.start()

    def _note_block(self, event: BlockDone) -> None:
        if not self._refresh.isActive():
            self._refresh.start()

    def _remove_partial_result(self) -> None:
        self._partial = None
        if self._context.outputs.get(SO_FAR) is not None:
            self._show_output()
        self._context.outputs.remove(SO_FAR)

    def _draw_partial_result(self) -> None:
        outputs = self._context.outputs
        if (layer := outputs.get(SO_FAR)) is not None:
            layer.refresh()
        elif (partial := self._partial) and self._is_chosen(partial.image) and not outputs.is_dismissed(SO_FAR):
            self._show(SO_FAR, partial.objects, partial.box, None)
            outputs.set_visible(OBJECTS, False)
            self._context.visibility.uncover()

    def _is_chosen(self, image: Image) -> bool:
        reference = self._context.reference
        return reference is not None and reference.shows(image)
