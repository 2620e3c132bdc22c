"""The layers that can be measured, and the controls that choose among them."""

from dataclasses import dataclass
from typing import Any

from napari.layers import Image as ImageLayer
from napari.layers import Labels as LabelsLayer
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QMenu, QPushButton

from affseg.analysis.correcting.corrected import Corrected
from affseg.geometry import Shape
from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox, set_tooltip
from affseg.gui.viewer.layers import image_name, image_of, labels_of, origin_of, same_image
from affseg.gui.viewer.outputs import OBJECTS, is_output
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.store.image import Image, Labels


@dataclass(frozen=True)
class MeasuredLayer:
    """A labels layer, its objects, and how to lay other layers over it."""

    layer: Any
    objects: Labels | Corrected
    reference: ReferenceLayer
    #: The voxel of the reference layer at which the objects begin.
    start: Shape

    @property
    def labels(self) -> Labels:
        return self.objects.objects if isinstance(self.objects, Corrected) else self.objects

    @property
    def levels(self) -> list[Any]:
        """The coarser arrays, which have the axes of `labels`."""
        if not self.layer.multiscale:
            return []
        is_foreign = isinstance(self.objects, Labels) and not origin_of(self.layer)
        return list(self.layer.data)[1:] if is_foreign else list(self.labels.stored.coarser_levels)

    @property
    def can_be_painted(self) -> bool:
        return isinstance(self.objects, Labels) and self.layer.editable and not origin_of(self.layer)

    @property
    def edit_events(self) -> list[Any]:
        """napari's events for a change to the user's own labels."""
        events = self.layer.events
        return [events.paint, events.data, events.scale, events.translate] if isinstance(self.objects, Labels) else []

    @property
    def is_small(self) -> bool:
        """Whether all of it is read in about a second, so that it may be read again after every change."""
        return self.labels.samples * self.labels.box.size <= 2**24


def measured_layer(context: Context, layer: Any) -> MeasuredLayer:
    reference, corrected = context.reference, context.session.objects.result_here
    is_result = layer is context.outputs.get(OBJECTS)
    if is_result and corrected and reference:
        return MeasuredLayer(layer, corrected, reference, corrected.segmentation.box.start)
    labels = labels_of(layer, context.raw)
    own_reference = ReferenceLayer(layer, Image(labels.stored, labels.source))
    return MeasuredLayer(layer, labels, own_reference, (0,) * len(labels.shape))


def labels_layers(context: Context) -> list[Any]:
    """Our outlines first, which stand for the picture's result if it has one; then the user's labels, top down."""
    theirs = [layer for layer in context.viewer.layers if isinstance(layer, LabelsLayer) and not is_output(layer)]
    ours = context.outputs.get(OBJECTS)
    here = [layer for layer in reversed(theirs) if layer not in context.elsewhere]
    return [ours, *here] if ours is not None and context.session.objects.result_here else here


class LabelsChoice(ComboBox):
    """Any labels layer of the viewer."""

    def __init__(self, context: Context, tooltip: str) -> None:
        super().__init__(tooltip)
        self._context = context
        context.listen_to_layers(self.refresh)
        context.picture_shown.connect(self.refresh)
        context.session.objects.result_changed.connect(self.refresh)
        self.refresh()

    def refresh(self) -> None:
        self.offer({layer.name: layer for layer in labels_layers(self._context)})

    def choose(self, layer: Any) -> None:
        """Select `layer` without emitting a signal."""
        self.refresh()
        self.set_silently(layer)

    def showPopup(self) -> None:
        self.refresh()
        super().showPopup()


class IntensityChoice(QPushButton):
    """A menu of the image layers whose intensities are measured. Choosing a raw image resets it to that one."""

    changed = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__("Intensities")
        self._context, self._menu = context, QMenu(self)
        self._ticked: list[Any] | None = None
        self._menu.aboutToShow.connect(self._fill)
        context.picture_leaving.connect(lambda: setattr(self, "_ticked", None))
        self.setMenu(self._menu)
        set_tooltip(self, "Tick the images whose brightness is measured in each object, in all their channels.")

    def images(self) -> dict[str, Image]:
        reference, images = self._context.reference, {}
        for name, layer in self._offered().items():
            if self._is_ticked(layer):
                # The raw is read as the Images page says, but for the channels that the network was not shown.
                image = reference.image if reference and same_image(layer, reference.layer) else image_of(layer)
                images[name] = Image(image.stored, image.source.model_copy(update={"channels": None}))
        return images

    def _offered(self) -> dict[str, Any]:
        """One layer for each image, the raw first: the channels of a file that we opened are layers of their own."""
        reference, offered = self._context.reference, dict[str, Any]()
        for layer in [*([reference.layer] if reference else []), *self._context.viewer.layers]:
            is_new = not any(same_image(layer, other) for other in offered.values())
            if isinstance(layer, ImageLayer) and not (is_output(layer) or layer in self._context.elsewhere) and is_new:
                name = image_name(layer)
                offered[f"{name} ({len(offered)})" if name in offered else name] = layer
        return offered

    def _is_ticked(self, layer: Any) -> bool:
        if self._ticked is None:
            return layer is next(iter(self._offered().values()))
        return any(same_image(layer, other) for other in self._ticked)

    def _fill(self) -> None:
        self._menu.clear()
        for name, layer in self._offered().items():
            action = self._menu.addAction(name.replace("&", "&&"))
            action.setCheckable(True)
            action.setChecked(self._is_ticked(layer))
            action.triggered.connect(lambda _=False, layer=layer: self._toggle(layer))
        if self._menu.isEmpty():
            self._menu.addAction("No image is open").setEnabled(False)

    def _toggle(self, chosen: Any) -> None:
        self._ticked = [layer for layer in self._offered().values() if self._is_ticked(layer) != (layer is chosen)]
        self.changed.emit()
