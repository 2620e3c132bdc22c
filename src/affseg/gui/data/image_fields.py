"""The fields in which the user overrides the axes, voxel size and channels of the raw image."""

import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from napari.layers import Image as ImageLayer

from affseg.errors import InputError
from affseg.gui.controls.widgets import LineEdit
from affseg.gui.viewer.layers import image_of, layer_axes
from affseg.gui.viewer.reference_layer import ReferenceLayer
from affseg.store.axes import parse_unit
from affseg.store.image import Image

_Number = TypeVar("_Number", int, float)


class ImageFields:
    """The typed overrides are remembered for each raw layer."""

    def __init__(self) -> None:
        self.axes = LineEdit("One letter for each axis, such as czyx: c for channels, s or t for separate pictures.")
        self.voxel_size = LineEdit("The size along (z,) y and x, and the unit: 30, 6, 6 nm. It rescales the layers.")
        self.channels = LineEdit("The channels to learn from, counted from 0, such as: 0, 2")
        self._layer: Any = None
        self._typed: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()

    @property
    def texts(self) -> tuple[str, str]:
        """The axes and the channels."""
        return self.axes.text().strip(), self.channels.text()

    @texts.setter
    def texts(self, texts: tuple[str, str]) -> None:
        self.axes.setText(texts[0])
        self.channels.setText(texts[1])

    def turn_to(self, layer: Any) -> None:
        former, self._layer = self._layer, layer
        if former is not None and former is not layer:
            self._typed[former] = self.texts
            self.texts = ("", "") if layer is None else self._typed.get(layer, ("", ""))

    def read(self, layer: Any) -> Image:
        axes, channels = self.texts
        image = image_of(layer, axes or None, tuple(_numbers(channels, int, "channels")) or None)
        across = layer_axes(layer, image).index("x")
        unit = parse_unit(layer.units[across])
        # A unit that was typed holds even where the numbers are the file's own.
        if unit and unit != image.unit and image.voxel_size[-1] == abs(layer.scale[across]):
            return Image(image.stored, image.source.model_copy(update={"unit": unit}))
        return image

    def describe(self, image: Image) -> None:
        """Show the image's own axes and voxel size as placeholders."""
        self.axes.setPlaceholderText(image.axes)
        self.voxel_size.setPlaceholderText(", ".join(f"{size:.4g}" for size in image.voxel_size))

    def rescale(self, reference: ReferenceLayer, layers: Iterable[Any]) -> None:
        """Stretch `layers` alike, so that the reference layer has the typed voxel size."""
        numbers, unit = _split_off_unit(self.voxel_size.text())
        sizes = tuple(_numbers(numbers, float, "voxel size"))
        source = reference.image.source.model_copy(update={"voxel_size": sizes, "axes": reference.image.axes})
        wanted, axes = Image(reference.image.stored, source), reference.axes
        factors = {
            axis: size / abs(reference.layer.scale[axes.index(axis)])
            for axis, size in zip(wanted.space, wanted.voxel_size, strict=True)
        }
        for layer in layers:
            letters = axes if isinstance(layer, ImageLayer) else axes.replace("c", "")
            letters = letters.rjust(layer.ndim)[-layer.ndim :]
            factor = [factors.get(axis, 1) for axis in letters]
            layer.scale, layer.translate = layer.scale * factor, layer.translate * factor
            if unit:
                layer.units = [unit if axis in factors else own for axis, own in zip(letters, layer.units, strict=True)]
        self.voxel_size.clear()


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
