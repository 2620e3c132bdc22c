"""The fields in which the user overrides the axes, voxel size and channels of the raw image."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from napari.layers import Image as ImageLayer

from affseg.errors import InputError
from affseg.gui.context import Context
from affseg.gui.controls.widgets import LineEdit
from affseg.gui.images.picture_layers import PictureLayers
from affseg.store.axes import parse_unit
from affseg.store.image import Image

_Number = TypeVar("_Number", int, float)


class ImageFields:
    """The fields show what the user has set for the current picture, and what its file says as placeholders."""

    def __init__(self, context: Context, layers: PictureLayers) -> None:
        self._context, self._layers = context, layers
        self.axes = LineEdit("One letter for each axis, such as czyx: c for channels, s or t for separate pictures.")
        self.voxel_size = LineEdit("The size along (z,) y and x, and the unit: 30, 6, 6 nm. It rescales the layers.")
        self.channels = LineEdit("The channels that the network sees, in all pictures, counted from 0, such as: 0, 2")
        for field, action in {
            self.axes: layers.set_axes,
            self.voxel_size: self._rescale,
            self.channels: self._set_channels,
        }.items():
            field.editingFinished.connect(partial(self._apply, field, action))
        context.picture_shown.connect(self._show)

    def _apply(self, field: LineEdit, action: Callable[[str], None]) -> None:
        if field.isModified():
            field.setModified(False)
            # Before pending changes to the layers are applied, which refills the fields.
            text = field.text().strip()
            with self._context.user_action():
                action(text)

    def _show(self) -> None:
        if image := self._context.raw:
            self.axes.clear()
            self.axes.setPlaceholderText(image.axes)
            self.voxel_size.clear()
            self.voxel_size.setPlaceholderText(", ".join(f"{size:.4g}" for size in image.voxel_size))
            self.channels.setText(", ".join(map(str, image.source.channels or ())))
            names = image.stored_channel_names
            self.channels.setPlaceholderText(
                ", ".join(f"{n}: {name}" for n, name in enumerate(names)) if names else "all"
            )

    def _set_channels(self, text: str) -> None:
        self._context.session.data.set_channels(tuple(_numbers(text, int, "channels")) or None)

    def _rescale(self, text: str) -> None:
        """Stretch the picture's layers alike, so that it has the typed voxel size."""
        if not (text and (reference := self._context.reference)):
            return
        numbers, unit = _split_off_unit(text)
        sizes = tuple(_numbers(numbers, float, "voxel size"))
        source = reference.image.source.model_copy(update={"voxel_size": sizes, "axes": reference.image.axes})
        wanted, axes = Image(reference.image.stored, source), reference.axes
        factors = {
            axis: size / abs(reference.layer.scale[axes.index(axis)])
            for axis, size in zip(wanted.space, wanted.voxel_size, strict=True)
        }
        viewer = self._context.viewer
        voxel = reference.layer.world_to_data(viewer.dims.point)
        for layer in self._layers.current_layers:
            letters = axes if isinstance(layer, ImageLayer) else axes.replace("c", "")
            letters = letters.rjust(layer.ndim)[-layer.ndim :]
            factor = [factors.get(axis, 1) for axis in letters]
            layer.scale, layer.translate = layer.scale * factor, layer.translate * factor
            if unit:
                layer.units = [unit if axis in factors else own for axis, own in zip(letters, layer.units, strict=True)]
        self._layers.settle()
        # The plane that was in view stays so.
        viewer.dims.point = (*viewer.dims.point[: -reference.layer.ndim], *reference.layer.data_to_world(voxel))


def _split_off_unit(text: str) -> tuple[str, str | None]:
    if not (match := re.fullmatch(r"(.*[\d.])[,\s]*([^\W\d]+)\s*", text)):
        return text, None
    if not (unit := parse_unit(match[2])):
        raise InputError(f"The unit of the voxel size cannot be '{match[2]}'. Type nm, um or mm, or leave it out.")
    return match[1], unit


def _numbers(text: str, kind: Callable[[str], _Number], what: str) -> list[_Number]:
    try:
        return [kind(part) for part in re.split(r"[,x\s]+", text) if part]
    except ValueError:
        numbers = "whole numbers" if kind is int else "numbers"
        raise InputError(f"The {what} cannot be '{text}'. Type {numbers} with commas between them.") from None
