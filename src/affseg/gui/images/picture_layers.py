"""The link between the project's pictures and the viewer: one picture is shown, and new layers become pictures."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from napari.layers import Image as ImageLayer
from napari.layers import Labels as LabelsLayer
from napari.layers import Layer
from qtpy.QtCore import QObject, QTimer, Signal

from affseg.errors import InputError, UserError, explain
from affseg.gui.context import Context
from affseg.gui.viewer.arrays import ReadOnly
from affseg.gui.viewer.layers import image_name, image_of, labels_of, lay_over, layers_of, origin_of, refill, same_image
from affseg.gui.viewer.outputs import is_output, keeping_selection, move_below, remove_layers, set_visible
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.pipelines.image_names import name_of
from affseg.pipelines.pictures import ProjectPicture, pair_up
from affseg.store.axes import parse_unit
from affseg.store.image import Image, Labels
from affseg.store.opening import looks_like_labels
from affseg.store.project import Role

_SETTLE_MILLISECONDS = 100
_MAX_SKIPPED = 20
_EDITS = ("data", "scale", "translate", "units")
#: The hidden layers of earlier projects, until the user shows them again. Each project has a new panel.
_left_behind: weakref.WeakSet[Any] = weakref.WeakSet()


class PictureLayers(QObject):
    """Layers that can be made again are there only while their picture is shown. The user's others are hidden."""

    #: The layers that belong to the current picture, or its labels among them.
    changed = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._context, self._viewer, self._data = context, context.viewer, context.session.data
        #: The picture that each of the user's image and labels layers belongs to, if it is usable.
        self._owners: dict[Any, ProjectPicture | None] = {}
        #: For each picture, the layers of its labels and of its mask.
        self._label_layers: dict[ProjectPicture, tuple[Any, Any]] = {}
        #: The pictures that came from a layer, and so go with it unless they have labels.
        self._adopted: set[ProjectPicture] = set()
        self._edited: set[Any] = set()
        self._shown: ProjectPicture | None = None
        self._settle = QTimer(self, singleShot=True, interval=_SETTLE_MILLISECONDS)
        self._settle.timeout.connect(self._read_layers)
        self._data.current_changed.connect(self._show_current)
        self._data.pictures_changed.connect(self._follow_list)
        context.before_action.connect(self.settle)
        context.listen_to_each_layer(self._note_edit)
        for emitter in (self._viewer.layers.events.inserted, self._viewer.layers.events.removed):
            context.listen(emitter, self._note_listing)

    @property
    def label_layers(self) -> tuple[Any, Any]:
        """The layers of the current picture's labels and mask. Either may be None."""
        return self._label_layers.get(self._shown, (None, None)) if self._shown else (None, None)

    @property
    def current_layers(self) -> list[Any]:
        return self._layers_of(self._shown)

    def start(self) -> None:
        """Take up the layers that are open already, or else show the project's first picture."""
        is_opened = bool(self._data.pictures)
        self._read_layers(role=Role.SEGMENT if is_opened else None)
        if is_opened and not self._data.current:
            self.turn_to_first(self._data.pictures)

    def settle(self) -> None:
        """Apply any pending change to the layers, before the data is used."""
        if self._settle.isActive():
            self._read_layers()

    def turn_to(self, picture: ProjectPicture) -> None:
        """Show a picture, also if it is the current one and the user has deleted its layer."""
        with self._context.user_action():
            if picture is self._data.current and not self._channels(picture):
                self._show_current()
            self._data.show(picture)

    def turn_to_first(self, pictures: Sequence[ProjectPicture]) -> None:
        """Show the first of `pictures` that can be opened, so that a bad file does not bar the way to the rest."""
        fault = ""
        with self._context.user_action():
            for picture in pictures[:_MAX_SKIPPED]:
                try:
                    self._data.show(picture)
                    break
                except InputError as error:
                    fault = fault or f"{picture.name} is passed over. {error}"
            if fault:
                raise InputError(fault)

    def layers_here(self, kind: type) -> list[Any]:
        """The user's layers of one kind, except those that are hidden with another picture or project."""
        return [
            layer for layer in self._user_layers() if isinstance(layer, kind) and layer not in self._context.elsewhere
        ]

    def use_labels(self, labels: Any, mask: Any, *, sparse: bool, picture: ProjectPicture | None = None) -> None:
        """Make a layer, or None, the labels of a picture: by default, of the current one."""
        if not (picture := picture or self._data.current):
            return
        image = picture.open()
        rasters = [None if layer is None else labels_of(layer, image) for layer in (labels, mask)]
        self._data.set_labels(picture, *rasters, sparse=sparse)
        self._label_layers[picture] = labels, mask
        for layer, raster in zip((labels, mask), rasters, strict=True):
            if raster:
                self._owners[layer] = picture
                for raw in self._channels(picture)[:1]:
                    lay_over(layer, raster, raw, image)
        self.changed.emit()

    def reread(self, image: Image) -> None:
        """Read the current picture in another way. Its labels from layers are read to fit."""
        if picture := self._data.current:
            (labels, mask), pair = self.label_layers, picture.pair
            self._data.reread(picture, image)
            if labels is not None and not picture.painting:
                self.use_labels(labels, mask, sparse=bool(pair and pair.sparse))

    def set_axes(self, axes: str) -> None:
        if not (axes and (reference := self._context.reference)):
            return
        image = reference.image
        if origin_of(reference.layer):
            self.reread(Image(image.stored, image.source.model_copy(update={"axes": axes})))
        else:
            self.reread(image_of(reference.layer, axes, image.source.channels))

    def leave_behind(self, *, keeps_image: bool = False) -> None:
        """For another project: remove the layers that can be reopened from files, and hide the rest.

        With `keeps_image`, the current picture stays in view as it is, if it has a file.
        """
        kept = list(filter(_has_file, self._channels(self._shown))) if keeps_image else []
        layers = [layer for layer in self._user_layers() if layer not in kept]
        remove_layers(self._viewer, [layer for layer in layers if _can_be_remade(layer) and _has_file(layer)])
        for layer in (layer for layer in layers if layer in self._viewer.layers):
            set_visible(layer, False)
            _left_behind.add(layer)

    def release(self) -> None:
        """Show again what was hidden with other pictures, as the panel closes."""
        for layer in self._context.elsewhere & set(self._viewer.layers):
            set_visible(layer, layer not in _left_behind)

    def _user_layers(self) -> list[Any]:
        layers = (layer for layer in self._viewer.layers if isinstance(layer, ImageLayer | LabelsLayer))
        return [layer for layer in layers if not is_output(layer)]

    def _layers_of(self, picture: ProjectPicture | None) -> list[Any]:
        return [layer for layer in self._user_layers() if picture and self._owners.get(layer) is picture]

    def _channels(self, picture: ProjectPicture | None) -> list[Any]:
        return [layer for layer in self._layers_of(picture) if isinstance(layer, ImageLayer)]

    def _note_listing(self, event: Any) -> None:
        if not is_output(event.value):
            self._settle.start()

    def _note_edit(self, event: Any) -> None:
        layer = event.sources[0]
        if event.type in _EDITS and layer in self._owners:
            self._edited.add(layer)
        is_taken_back = event.type == "visible" and layer in _left_behind and layer.visible
        if self._edited or is_taken_back:
            self._settle.start()

    def _read_layers(self, role: Role | None = None) -> None:
        self._settle.stop()
        edited, self._edited = self._edited, set()
        self._forget_deleted()
        for layer in [layer for layer in _left_behind if layer.visible]:
            _left_behind.remove(layer)
            self._context.elsewhere.discard(layer)
        self._context.elsewhere |= set(_left_behind)
        new = [layer for layer in self._user_layers() if layer not in self._owners and layer not in _left_behind]
        try:
            self._adopt(new, role)
            self._follow_edits(edited)
        except (UserError, OSError) as error:
            self._context.message.emit(explain(error), True)
        self.changed.emit()
        self._context.changed.emit()

    def _forget_deleted(self) -> None:
        present = set(self._viewer.layers)
        bereft = {picture for layer, picture in self._owners.items() if picture and layer not in present}
        self._owners = {layer: picture for layer, picture in self._owners.items() if layer in present}
        self._context.elsewhere &= present
        for picture, layers in list(self._label_layers.items()):
            self._label_layers[picture] = cast(
                tuple[Any, Any], tuple(layer if layer in present else None for layer in layers)
            )
        closed = [picture for picture in bereft & self._adopted if not (self._channels(picture) or picture.has_labels)]
        if closed:
            self._data.remove(closed)
        if self._shown in bereft:
            self._set_reference()

    def _adopt(self, layers: Sequence[Any], role: Role | None) -> None:
        """Make pictures of new image layers. Labels go to the image that they came with, and never to a later one."""
        self._owners |= dict.fromkeys(layers)
        labels = {layer.name: layer for layer in layers if isinstance(layer, LabelsLayer)}
        for layer in labels.values():
            layer.editable = layer.editable and not isinstance(layer.data, ReadOnly)
        pictures: dict[str, ProjectPicture] = {}
        for layer in (layer for layer in layers if isinstance(layer, ImageLayer)):
            may_be_labels = bool(self._data.current or pictures)
            if self._owners[layer] is None and (picture := self._picture_for(layer, may_be_labels=may_be_labels)):
                pictures[picture.name] = picture
                self._owners |= {other: picture for other in layers if same_image(other, layer)}
        if first := next((p for p in pictures.values() if not self._accompanies_current(p)), None):
            self._data.show(first)
            self._show_current()
        if not self._shown:
            # They wait for the first image.
            self._owners = {layer: owner for layer, owner in self._owners.items() if layer not in labels.values()}
            return
        owners = {found: pictures[name] for name, found in pair_up(list(pictures), list(labels)).items()}
        for name, layer in labels.items():
            self._owners[layer] = owners.get(name, self._shown)
        self._hide_others()
        for name, layer in labels.items():
            picture = owners.get(name) or (None if len(pictures) > 1 else self._shown)
            if picture and not picture.pair:
                if role:
                    self._data.set_role([picture], role)
                self.use_labels(layer, None, sparse=_is_blank(layer), picture=picture)
            elif picture and (channels := self._channels(picture)):
                # They are not learned from, so it is no fault if they do not fit.
                with contextlib.suppress(InputError):
                    image = picture.open()
                    lay_over(layer, labels_of(layer, image), channels[0], image)

    def _picture_for(self, layer: Any, *, may_be_labels: bool) -> ProjectPicture | None:
        """The picture of a new layer: one that is listed already, or a new one. None if it seems to hold labels."""
        image = image_of(layer)
        if may_be_labels and layer.source.path and looks_like_labels(image):
            return None
        if picture := self._data.picture_of(image):
            return picture
        picture = ProjectPicture.of(image_name(layer), image)
        self._adopted.add(picture)
        self._data.add([picture])
        return picture

    def _accompanies_current(self, picture: ProjectPicture) -> bool:
        """Whether a new picture lies over the current one, as its affinities or a further channel would."""
        if not (raw := self._data.image) or picture is self._data.current or not self._channels(self._shown):
            return False
        new, (layer, *_) = picture.open(), self._channels(picture)
        return _accompanies(new, raw) or (new.shape == raw.shape and _is_blended(layer))

    def _follow_edits(self, edited: set[Any]) -> None:
        """A chosen layer may have been moved, rescaled or given other data."""
        reference, picture = self._context.reference, self._shown
        if not (reference and picture):
            return
        if reference.layer in edited and (image := _as_placed(reference)) is not reference.image:
            self.reread(image)
        elif edited & set(self.label_layers) and picture.pair and not picture.painting:
            self.use_labels(*self.label_layers, sparse=picture.pair.sparse)

    def _follow_list(self) -> None:
        listed = set(self._data.pictures)
        gone = [layer for layer, picture in self._owners.items() if picture and picture not in listed]
        self._owners |= dict.fromkeys(gone)
        remove_layers(self._viewer, list(filter(_can_be_remade, gone)))
        # A painting is a copy of the labels, and takes their place.
        if self._shown and self._shown.painting and (labels := self.label_layers[0]) is not None:
            set_visible(labels, False)
            del self._label_layers[self._shown]
            self.changed.emit()

    def _show_current(self) -> None:
        context, picture, former = self._context, self._data.current, self._shown
        before = context.reference
        if picture is not former:
            context.picture_leaving.emit()
            context.outputs.remove_optional()
        self._shown = picture
        if picture:
            self._make_channels(picture, former)
            self._make_label_layers(picture)
        self._hide_others()
        self._set_reference()
        reference = context.reference
        if reference and picture is not former:
            reference.show_sample(self._viewer, 0)
            # napari has scaled a lazy volume by its first plane, which is often empty.
            for layer in self._channels(picture):
                if origin_of(layer) and layer.ndim > 2:
                    layer.reset_contrast_limits()
        if reference and not (picture is former and before and _has_same_extent(before.image, reference.image)):
            reference.fit_view(self._viewer)

    def _make_channels(self, picture: ProjectPicture, former: ProjectPicture | None) -> None:
        image, own = picture.open(), self._channels(picture)
        origin = origin_of(own[0]) if own else None
        # Our own layers have their axes in order and one level, so another reading of those needs other layers.
        if own and not (origin and (origin.axes, origin.shape) != (image.axes, image.shape)):
            return
        spare = own or [layer for layer in self._channels(former) if origin_of(layer)]
        wanted = layers_of(image, picture.name)
        self._adopted -= {self._owners[layer] for layer in spare if not own}
        if not refill(spare, wanted):
            remove_layers(self._viewer, spare)
            spare = [Layer.create(*data) for data in wanted]
            self._owners |= dict.fromkeys(spare, picture)
            for place, layer in enumerate(spare):
                self._viewer.layers.insert(place, layer)
        self._owners |= dict.fromkeys(spare, picture)
        self._edited -= set(spare)

    def _make_label_layers(self, picture: ProjectPicture) -> None:
        if not picture.pair or picture.painting or self.label_layers[0] in self._viewer.layers:
            return

        def layer_for(raster: Labels | None, role: str) -> Any:
            if raster is None:
                return None
            layer = Layer.create(*layers_of(raster, name_of(self._context.session.project, raster) or role)[0])
            layer.editable = False
            lay_over(layer, raster, self._channels(picture)[0], picture.open())
            self._owners[layer] = picture
            with keeping_selection(self._viewer):
                self._viewer.layers.insert(len(self._channels(picture)), layer)
            return layer

        self._label_layers[picture] = layer_for(picture.pair.labels, "labels"), layer_for(picture.pair.mask, "mask")

    def _hide_others(self) -> None:
        elsewhere, own = self._context.elsewhere, self._layers_of(self._shown)
        others = [layer for layer in self._user_layers() if self._owners.get(layer) and layer not in own]
        # One that the user blends with others is likely to be another channel of the same picture.
        others = [layer for layer in others if not (_is_blended(layer) or self._is_companion(layer))]
        for layer in others:
            if layer.visible and not _can_be_remade(layer):
                set_visible(layer, False)
                elsewhere.add(layer)
        remakable = list(filter(_can_be_remade, others))
        # Their pictures stay in the list, as it is not the user who removes these.
        self._adopted -= {self._owners[layer] for layer in remakable}
        remove_layers(self._viewer, remakable)
        for layer in elsewhere.intersection(own):
            elsewhere.remove(layer)
            set_visible(layer, True)
        outputs = list(filter(is_output, self._viewer.layers))
        for layer in self._layers_of(self._shown) if outputs else ():
            move_below(self._viewer, layer, outputs[0])

    def _is_companion(self, layer: Any) -> bool:
        owner, raw = self._owners[layer], self._data.image
        return bool(owner and owner.image and raw and not owner.pair and _accompanies(owner.image, raw))

    def _set_reference(self) -> None:
        context, channels, image = self._context, self._channels(self._shown), self._data.image
        context.reference = ReferenceLayer(channels[0], image) if channels and image else None
        context.picture_shown.emit()
        self.changed.emit()
        context.changed.emit()


def _accompanies(image: Image, raw: Image) -> bool:
    """Whether `image` could be a network's prediction for `raw`: it states offsets, or has more values, as floats."""
    is_richer = image.channels * image.samples * image.box.size > raw.channels * raw.samples * raw.box.size
    is_prediction = "offsets" in image.stored.attributes or (is_richer and image.dtype.kind == "f")
    return is_prediction and image.shape[-2:] == raw.shape[-2:]


def _as_placed(reference: ReferenceLayer) -> Image:
    """The image as its layer now holds and places it. One that has not changed stays the same object."""
    layer, image = reference.layer, reference.image
    placed = image_of(layer, image.axes, image.source.channels)
    unit = parse_unit(layer.units[reference.axes.index("x")]) or placed.unit
    is_same_file = placed.source.path is not None and placed.source.path == image.source.path
    if not (is_same_file or placed.stored.array is image.stored.array):
        return placed
    placement = {"voxel_size": placed.voxel_size, "offset": placed.offset, "unit": unit}
    moved = Image(image.stored, image.source.model_copy(update=placement))
    return image if moved.frame == image.frame else moved


def _has_same_extent(first: Image, second: Image) -> bool:
    return (first.shape, first.frame) == (second.shape, second.frame)


def _is_blended(layer: Any) -> bool:
    is_seen_through = layer.blending in ("additive", "minimum") or layer.opacity <= 0.5
    return isinstance(layer, ImageLayer) and not origin_of(layer) and is_seen_through


def _is_blank(layer: Any) -> bool:
    """A new, empty layer is about to be painted on, and says nothing of the background."""
    return isinstance(layer.data, np.ndarray) and not layer.data.any()


def _has_file(layer: Any) -> bool:
    origin = origin_of(layer)
    return bool(origin.source.path if origin else layer.source.path)


def _can_be_remade(layer: Any) -> bool:
    """Whether nothing is lost with it. Labels in memory may have been painted on."""
    if isinstance(layer, ImageLayer):
        return bool(origin_of(layer) or layer.source.path)
    return origin_of(layer) is not None and (layer.multiscale or isinstance(layer.data, ReadOnly) or not layer.editable)
