"""The layers that can be measured, and the controls that choose among them."""

from dataclasses import dataclass
from typing import Any

from napari.layers import Labels as LabelsLayer
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QMenu, QPushButton

from affseg.analysis.correcting.corrected import Corrected
from affseg.geometry import Shape
from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox, set_tooltip
from affseg.gui.viewer.layers import labels_of, origin_of
from affseg.gui.viewer.outputs import OBJECTS, is_output
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.pipelines.pictures import ProjectPicture
from affseg.store.image import Image, Labels

#: More pictures than this are an experiment, and not further stains of one field.
_MAX_OFFERED = 20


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
    """A menu of the pictures whose intensities are measured: the current one, or others that lie over it."""

    changed = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__("Intensities")
        self._data, self._menu = context.session.data, QMenu(self)
        self._ticked: list[ProjectPicture] | None = None
        self._menu.aboutToShow.connect(self._fill)
        context.picture_leaving.connect(lambda: setattr(self, "_ticked", None))
        self.setMenu(self._menu)
        set_tooltip(self, "Tick the images whose brightness is measured in each object, in all their channels.")

    def images(self) -> dict[str, Image]:
        images: dict[str, Image] = {}
        for picture in filter(self._is_ticked, self._offered()):
            image = picture.open()
            name = f"{picture.name} ({len(images)})" if picture.name in images else picture.name
            # Also the channels that the network was not shown.
            images[name] = Image(image.stored, image.source.model_copy(update={"channels": None}))
        return images

    def _offered(self) -> list[ProjectPicture]:
        others = [picture for picture in self._data.pictures if picture is not self._data.current]
        return [*filter(None, [self._data.current]), *(others if len(others) <= _MAX_OFFERED else [])]

    def _is_ticked(self, picture: ProjectPicture) -> bool:
        return picture is self._data.current if self._ticked is None else picture in self._ticked

    def _fill(self) -> None:
        self._menu.clear()
        for picture in self._offered():
            action = self._menu.addAction(picture.name.replace("&", "&&"))
            action.setCheckable(True)
            action.setChecked(self._is_ticked(picture))
            action.triggered.connect(lambda _=False, picture=picture: self._toggle(picture))
        if self._menu.isEmpty():
            self._menu.addAction("No image is open").setEnabled(False)

    def _toggle(self, chosen: ProjectPicture) -> None:
        self._ticked = [picture for picture in self._offered() if self._is_ticked(picture) != (picture is chosen)]
        self.changed.emit()
