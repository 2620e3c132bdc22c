"""Layers that colour the objects of another layer, and the link between that layer and the table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from napari.utils.colormaps import DirectLabelColormap
from qtpy.QtCore import QObject, Signal

from affseg.analysis.measuring.colouring import ObjectLut, derived_labels
from affseg.analysis.measuring.tables import MeasurementTable
from affseg.geometry import Box
from affseg.gui.context import Context
from affseg.gui.measure.sources import MeasuredLayer
from affseg.gui.viewer.arrays import Deferred, Rearranged
from affseg.store.image import Labels, sample_index, standard_axes
from affseg.store.lazy import Cropped

COLOURS, CHOSEN = "colours", "chosen object"

#: The least and the greatest share of the canvas that an object fills after `go_to`.
_SHARES = (0.06, 0.8)


def show_overlay(
    context: Context, role: str, subject: MeasuredLayer, levels: Sequence[Labels], colours: Sequence[str], **style: Any
) -> Any:
    """Lay lazy labels over the subject, with number 1 in the first of the `colours`. `style` is for a new layer."""
    reference, multiscale = subject.reference, len(levels) > 1
    arrays = [Rearranged(level.stored.array, level.axes, reference.axes) for level in levels]
    data = list(map(Deferred, arrays)) if multiscale else arrays[0]
    transforms = reference.transforms(subject.start)
    layer = context.outputs.show(role, "labels", data, transforms, multiscale=multiscale, **style)
    _set_colours(layer, colours)
    context.outputs.put_below(CHOSEN, role)
    return layer


def show_colours(
    context: Context, subject: MeasuredLayer, table: MeasurementTable, numbers: np.ndarray, colours: Sequence[str]
) -> Any:
    """Give each row of the table the colour of its number."""
    lut, labels = ObjectLut(table.rows["sample"].to_numpy(), table.rows["id"].to_numpy(), numbers), table.labels

    def coloured(array: Any) -> Labels:
        level = Labels(replace(labels.stored, array=array), labels.source.model_copy(update={"axes": labels.axes}))
        return derived_labels(level, "the colours", lambda box, sample: lut(level.read(box, sample), sample))

    levels = [coloured(array) for array in (labels.stored.array, *subject.levels)]
    return show_overlay(context, COLOURS, subject, levels, colours, opacity=0.9)


def show_chosen(context: Context, subject: MeasuredLayer, table: MeasurementTable, row: int) -> None:
    """Outline one object, in a layer that is no larger than the object."""
    labels = table.labels
    sample, label = int(table.rows["sample"].iat[row]), table.rows["id"].iat[row]
    box = table.box(row).grow((0, 2, 2)[-len(labels.shape) :]) & labels.box
    mask = derived_labels(labels, "the object", lambda part, sample: labels.read(part, sample) == label).stored.array
    window = Cropped(mask, Box(sample_index(labels, sample) + box.start, sample_index(labels, sample + 1) + box.stop))
    data = subject.reference.arranged(window, standard_axes(labels))
    transforms = subject.reference.transforms(box.shift(subject.start).start, sample)
    layer = context.outputs.show(CHOSEN, "labels", data, transforms, opacity=1)
    layer.contour = 2
    _set_colours(layer, ["white"])


def go_to(viewer: Any, subject: MeasuredLayer, table: MeasurementTable, row: int) -> None:
    """Centre the view on an object, and zoom only if it would not fit, or could hardly be seen."""
    reference, box, sample = subject.reference, table.box(row), int(table.rows["sample"].iat[row])
    centre = table.voxel(row, "centroid").round()
    reference.go_to(viewer, (centre + subject.start).tolist(), sample)
    size = np.zeros(viewer.dims.ndim)
    size[-reference.layer.ndim :] = reference.to_data(box.shape, 0) * np.abs(reference.layer.scale)
    camera = viewer.scene.camera
    filling = min(viewer.canvas.size) / max(size[list(viewer.dims.displayed)].max(), 1e-30)
    camera.zoom = float(np.clip(camera.zoom, *np.multiply(_SHARES, filling)))


def _set_colours(layer: Any, colours: Sequence[str]) -> None:
    layer.editable = False
    if layer.metadata.get("colours") != list(colours):
        layer.metadata["colours"] = list(colours)
        layer.colormap = DirectLabelColormap(color_dict=dict(enumerate(colours, 1)) | {None: "transparent"})


class Clicks(QObject):
    """Emits the object that the user clicks or selects in the measured layer, without consuming the click."""

    #: A sample, and an id, which may be too large for Qt.
    pointed = Signal(int, object)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._viewer = context.viewer
        self._subject: MeasuredLayer | None = None
        context.listen_to_drags(self._on_press)
        context.on_close(lambda: self.watch(None))

    def watch(self, subject: MeasuredLayer | None) -> None:
        if self._subject:
            self._subject.layer.events.selected_label.disconnect(self._on_selected)
        self._subject = subject
        if subject:
            subject.layer.events.selected_label.connect(self._on_selected)

    def _on_selected(self, _: object) -> None:
        if subject := self._subject:
            self.pointed.emit(subject.reference.to_voxel(self._viewer.dims.point)[0], int(subject.layer.selected_label))

    def _on_press(self, viewer: Any, event: Any) -> Iterator[None]:
        pressed, active = np.array(event.pos), viewer.layers.selection.active
        is_click = event.button == 1 and (active is None or active.mode == "pan_zoom")
        yield
        while event.type == "mouse_move":
            is_click = is_click and np.abs(event.pos - pressed).max() < 4
            yield
        if is_click and (subject := self._subject):
            sample, voxel = subject.reference.to_voxel(event.position)
            self.pointed.emit(sample, self._id_at(subject, sample, voxel, event))

    def _id_at(self, subject: MeasuredLayer, sample: int, voxel: np.ndarray, event: Any) -> int:
        if event.view_direction is not None:
            along = {"view_direction": event.view_direction, "dims_displayed": event.dims_displayed}
            value = subject.layer.get_value(event.position, **along, world=True)
            return int((value[-1] if isinstance(value, tuple) else value) or 0)
        labels, box = subject.labels, Box.at(voxel - subject.start, (1,) * len(voxel))
        if not ((box & labels.box).size and 0 <= sample < labels.samples):
            return 0
        return int(np.nan_to_num(labels.read(box, sample)).item())
