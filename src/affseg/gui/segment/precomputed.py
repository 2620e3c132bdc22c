"""The Segment step's group for affinities that another program has predicted."""

from collections.abc import Callable
from typing import Any

from napari.layers import Image as ImageLayer

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.layout_form import LayoutForm
from affseg.gui.controls.widgets import Button, Collapsible, ComboBox, column
from affseg.gui.data.section import DataSection
from affseg.gui.segment.section import busy_reason
from affseg.gui.viewer.layers import image_of, origin_of
from affseg.gui.viewer.outputs import is_output
from affseg.inference.affinity_format import AffinityHints
from affseg.inference.precomputed import axes_for
from affseg.pipelines.inputs import RunOptions


class PrecomputedGroup(Collapsible):
    def __init__(self, context: Context, data: DataSection, options: Callable[[], RunOptions]) -> None:
        self._context, self._data, self._options = context, data, options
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
        # The slider and the Review step need the room then.
        context.session.results.replaced.connect(lambda: self.heading.setChecked(False))
        context.listen_to_layers(self._layers_changed)

    def _layers_changed(self) -> None:
        if not self.heading.isChecked():
            return
        by_image: dict[Any, Any] = {}
        for layer in self._context.viewer.layers:
            if isinstance(layer, ImageLayer) and not is_output(layer):
                by_image.setdefault(origin_of(layer) or layer, layer)
        layers, chosen = list(by_image.values()), self.layer.value
        self.layer.offer({layer.name.removesuffix(" [0]"): layer for layer in layers})
        if layers and (chosen not in layers or chosen is self._data.raw.value):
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
        self.run.block(busy_reason(self._context) or ("Open the affinities first." if layer is None else None))

    def _segment(self) -> None:
        context, layer = self._context, self.layer.value
        with context.user_action():
            layout = self.fields.read() | _hints_of(layer)
            raw, affinities = self._data.raw.value, None
            if (origin_of(raw) or raw) is not (origin_of(layer) or layer):
                affinities = image_of(layer, axes_for(image_of(layer), layout))
            elif context.reference and (axes := axes_for(context.reference.image, layout)):
                self._data.set_axes(axes)
            if context.reference is None:
                raise InputError(f"The raw image under Data cannot be used. {self._data.problem}")
            choices = {} if self.filling.value is None else {"data.objects_fill": self.filling.value}
            results = context.session.results
            results.segment_precomputed(context.reference.image, affinities, layout, choices, self._options())


def _hints_of(layer: Any) -> AffinityHints:
    # A layer of our own reader shows only some of its file's channels.
    origin = origin_of(layer)
    return AffinityHints.from_metadata(origin.stored.attributes if origin else layer.metadata)
