"""Segmenting affinities that another program has predicted."""

from collections.abc import Callable
from typing import Any

from napari.layers import Image as ImageLayer

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.layout_form import LayoutForm
from affseg.gui.controls.widgets import Button, Collapsible, ComboBox, column
from affseg.gui.images.picture_layers import PictureLayers
from affseg.gui.viewer.layers import image_name, image_of, origin_of, same_image
from affseg.gui.viewer.outputs import is_output
from affseg.inference.affinity_format import AffinityHints
from affseg.inference.precomputed import axes_for
from affseg.pipelines.inputs import RunOptions


class PrecomputedGroup(Collapsible):
    def __init__(self, context: Context, layers: PictureLayers, options: Callable[[], RunOptions]) -> None:
        self._context, self._layers, self._options = context, layers, options
        self.layer = ComboBox("The affinities. A file that opened as a layer for each channel is listed once.")
        self.fields = LayoutForm()
        self.filling = ComboBox(
            "In tissue that fills the image, membranes are shared out among the objects.",
            {"find out from the values": None, "fill the image": True, "lie on a background": False},
        )
        self.run = Button(
            "Segment these affinities", "Find the objects in all of the layer. No model is needed.", self._segment
        )
        rows = self.fields.widget.layout()
        rows.insertRow(0, "Layer", self.layer)
        rows.addRow("Objects", self.filling)
        tooltip = "Segment affinities that gunpowder, torch_em or another program has made."
        super().__init__("Affinities made elsewhere", tooltip, column(self.fields.widget, self.run))
        self._described: Any = None
        self.layer.currentIndexChanged.connect(self._update)
        self.opened.connect(self._layers_changed)
        context.changed.connect(self._update)
        context.listen_to_layers(self._layers_changed)

    def _layers_changed(self) -> None:
        if not self.heading.isChecked():
            return
        by_image: dict[Any, Any] = {}
        for layer in self._context.viewer.layers:
            if isinstance(layer, ImageLayer) and not is_output(layer):
                by_image.setdefault(origin_of(layer) or layer, layer)
        layers, chosen = list(by_image.values()), self.layer.value
        self.layer.offer({image_name(layer): layer for layer in layers})
        if layers and (chosen not in layers or (self._context.reference and chosen is self._context.reference.layer)):
            # The newest of those that state offsets, if any does.
            self.layer.value = max(reversed(layers), key=lambda layer: bool(_hints_of(layer).channels))
        self._update()

    def _update(self) -> None:
        if not self.heading.isChecked():
            return
        if (layer := self.layer.value) is not self._described:
            self._described = layer
            if layer is not None and (hints := _hints_of(layer)).channels:
                self.fields.show(hints)
        self.run.block(
            self._context.session.segmenting_blocker or ("Open the affinities first." if layer is None else None)
        )

    def _segment(self) -> None:
        context, layer = self._context, self.layer.value
        with context.user_action():
            layout = self.fields.read() | _hints_of(layer)
            if context.reference is None:
                raise InputError("Open the image, or its affinities, first.")
            affinities = None
            if not same_image(context.reference.layer, layer):
                affinities = image_of(layer, axes_for(image_of(layer), layout))
            elif axes := axes_for(context.reference.image, layout):
                self._layers.set_axes(axes)
            choices = {} if self.filling.value is None else {"data.objects_fill": self.filling.value}
            results = context.session.results
            results.segment_precomputed(context.reference.image, affinities, layout, choices, self._options())


def _hints_of(layer: Any) -> AffinityHints:
    # A layer of our own reader shows only some of its file's channels.
    origin = origin_of(layer)
    return AffinityHints.from_metadata(origin.stored.attributes if origin else layer.metadata)
