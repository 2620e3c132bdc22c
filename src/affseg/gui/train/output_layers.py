"""The network's outputs as layers: of a snapshot, or of the objects on screen. Only one kind is shown at a time."""

from typing import Any

import numpy as np
from napari.utils.colormaps import Colormap
from qtpy.QtWidgets import QWidget

from affseg.geometry import Box, with_z
from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox, fill_column, row
from affseg.gui.train.channels import Channel, ChannelChoice, channels_of
from affseg.gui.train.colours import DIVERGING
from affseg.gui.train.panels import maps_of, strongest
from affseg.gui.viewer.arrays import as_colours, sliceable
from affseg.gui.viewer.outputs import LABELS, OBJECTS
from affseg.inference.result import Segmentation
from affseg.network.outputs import OutputSpec, stored_outputs, watershed_inputs
from affseg.session.inspection import OutputInView
from affseg.store.snapshots import Place, Snapshot

#: The role of the layer for the objects on screen.
OUTPUT = "network output"
#: The roles of a snapshot's layers, by the titles of their maps.
SNAPSHOT = {"Difference": "snapshot difference", "Target": "snapshot target", "Prediction": "snapshot prediction"}
_OPACITY = 0.8


class SnapshotLayers:
    """The prediction of a snapshot as a layer, over hidden ones of its target and their difference."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._place: Place | None = None
        context.session.runs.replaced.connect(self.remove)

    @property
    def are_open(self) -> bool:
        return any(self._context.outputs.get(role) is not None for role in SNAPSHOT.values())

    def show_place_of(self, snapshot: Snapshot) -> bool:
        return self.are_open and self._place == snapshot.place

    def open(self, snapshot: Snapshot, channel: Channel) -> None:
        """The picture that the snapshot lies in must be on screen."""
        self._context.outputs.remove(OUTPUT, *SNAPSHOT.values())
        self._draw(snapshot, channel, list(SNAPSHOT))

    def follow(self, snapshot: Snapshot, channel: Channel) -> None:
        """Show another step or channel of the same place, in those layers that are still there."""
        if self.show_place_of(snapshot):
            outputs = self._context.outputs
            self._draw(snapshot, channel, [title for title in SNAPSHOT if outputs.get(SNAPSHOT[title]) is not None])

    def remove(self) -> None:
        self._context.outputs.remove(*SNAPSHOT.values())

    def _draw(self, snapshot: Snapshot, channel: Channel, titles: list[str]) -> None:
        self._place = place = snapshot.place
        maps = maps_of(snapshot, channel)
        for title in titles:
            role, values = SNAPSHOT[title], maps[title]
            if values is None or place is None:
                self._context.outputs.remove(role)
                continue
            before = self._context.outputs.get(role)
            style: dict[str, Any] = {"visible": title == "Prediction" if before is None else before.visible}
            if title == "Difference":
                values = strongest(values)[None]
                style |= {
                    "colormap": Colormap(np.divide(DIVERGING, 255), name="difference"),
                    "contrast_limits": (-1, 1),
                }
            layer = _show(self._context, role, values[:, 0], channel, place.box, place.sample, **style)
            if layer is not None:
                layer.name = f"{title.lower()}, step {snapshot.step}"
                layer.metadata["step"] = snapshot.step


class OutputChooser(QWidget):
    """Chooses an output of the model whose objects are on screen, live or finished, and shows it or its target."""

    def __init__(self, context: Context, snapshot_layers: SnapshotLayers) -> None:
        super().__init__()
        self._context, self._snapshot_layers = context, snapshot_layers
        self._inspection = context.session.inspection
        #: What the layer was last drawn or asked for. The fragments stand for the prediction that made them.
        self._drawn: tuple[object, ...] = ()
        self._fragments: object = None
        self.channel = ChannelChoice("Lay one of the network's outputs over the image.", "No output on the image")
        self.kind = ComboBox(
            "What the network predicts, or what your labels say that it should. An unknown target is clear.",
            {"predicted": False, "target": True},
        )
        fill_column(self, both := row(self.channel, self.kind))
        both.layout().setStretchFactor(self.channel, 1)
        self.kind.setFixedWidth(self.fontMetrics().horizontalAdvance("predicted") + 54)
        self.channel.currentIndexChanged.connect(self._chosen)
        self.kind.currentIndexChanged.connect(self._chosen)
        self._inspection.view_job.succeeded.connect(self._show_computed)
        # The choice stays for the next picture, whose layer is another.
        context.picture_leaving.connect(self._clear)
        context.session.gestures.stepped.connect(self._renew_target)
        context.changed.connect(self._update)
        context.view_changed.connect(self._update)

    @property
    def _segmentation(self) -> Segmentation | None:
        session, reference = self._context.session, self._context.reference
        shown = session.preview.segmentation if session.objects.is_live else session.results.current
        return shown if shown and reference and reference.shows(shown.image) else None

    def _chosen(self) -> None:
        self._clear()
        if self.channel.value:
            self._snapshot_layers.remove()
        self._update()

    def _renew_target(self) -> None:
        if self.kind.value:
            self._fragments = None

    def _clear(self) -> None:
        self._inspection.view_job.discard()
        self._context.outputs.remove(OUTPUT)
        self._drawn = ()

    def _update(self) -> None:
        context, shown = self._context, self._segmentation
        if context.outputs.is_dismissed(OUTPUT) or self._snapshot_layers.are_open:
            self.channel.set_silently(None)
        pair = self._inspection.labels_of(shown.image) if shown else None
        self.channel.block(None if shown else "No objects are outlined in this picture yet.")
        self.kind.block(None if pair else "This picture has no labels, so it has no target.")
        if shown:
            outputs, offsets = _outputs_of(shown)
            self.channel.offer_channels(list(channels_of({o.name: o.channel_names for o in outputs}, offsets)))
            if not pair:
                self.kind.set_silently(False)
        channel, view = self.channel.value, context.view
        if not (shown and channel and view and context.reference and context.reference.shows(view.image)):
            if self._drawn:
                self._clear()
            return
        output, stored = outputs[channel.output], shown.outputs
        names = stored.attributes["channel_names"] if stored else []
        is_stored = not self.kind.value and output.channel_names[0] in names
        state = (channel, None if is_stored else view)
        if state == self._drawn and shown.fragments is self._fragments:
            return
        self._drawn, self._fragments = state, shown.fragments
        if pair and self.kind.value:
            self._inspection.make_target(shown, output, pair, view)
        elif stored and is_stored:
            first = names.index(output.channel_names[0])
            values = np.moveaxis(sliceable(stored.array), (stored.axes or "").index("c"), 0)
            self._draw(values[[first + n for n in channel.indices]] / np.float32(255), shown.box, shown.sample)
        else:
            self._inspection.predict(shown, output, view)

    def _show_computed(self, computed: OutputInView) -> None:
        view, channel, reference = computed.view, self.channel.value, self._context.reference
        if channel and reference and reference.shows(view.image):
            self._draw(computed.values[list(channel.indices)], view.box, view.sample)

    def _draw(self, values: Any, box: Box, sample: int | None) -> None:
        channel = self.channel.value
        if self._context.outputs.is_dismissed(OUTPUT):
            return
        if (layer := _show(self._context, OUTPUT, values, channel, box, sample)) is not None:
            layer.name = f"{channel.title}{', target' if self.kind.value else ''}"


def _outputs_of(shown: Segmentation) -> tuple[OutputSpec, list[tuple[int, ...]]]:
    """All outputs that the model of a segmentation is known to have, and its offsets. No model is loaded for that."""
    if shown.folder is None and shown.get_predictor:
        predictor = shown.get_predictor()
        return predictor.outputs, list(predictor.offsets)
    if shown.outputs:
        offsets = [tuple(offset) for offset in shown.outputs.attributes["offsets"]]
        return stored_outputs(offsets, shown.outputs.attributes["channel_names"]), offsets
    offsets = [with_z(offset, len(shown.box.shape), 0) for offset in shown.settings.offsets]
    return watershed_inputs(offsets), offsets


def _show(
    context: Context, role: str, values: Any, channel: Channel, box: Box, sample: int | None, **style: Any
) -> Any:
    """Put `values`, (channels, (samples,) *box.shape), in a layer. Several channels become colours. NaN is clear."""
    if not (reference := context.reference):
        return None
    axes = ("s" + reference.image.space)[1 - values.ndim :]
    if len(values) == 1:
        data = reference.arranged(values[0], axes)
    else:
        colours = as_colours(values, 0, len(values))
        opacity = (~np.isnan(colours).all(-1))[..., None].astype(np.float32)
        data = reference.arranged(np.concatenate([np.nan_to_num(colours), opacity], axis=-1), axes + "r")
    style = {"rgb": len(values) > 1, "contrast_limits": (0, 1), "opacity": _OPACITY} | style
    layer = context.outputs.show(role, "image", data, reference.transforms(box.start, sample), **style)
    for upper in (OBJECTS, LABELS):
        context.outputs.put_below(upper, role)
    layer.metadata["offsets"] = [list(offset) for offset in channel.offsets]
    return layer
