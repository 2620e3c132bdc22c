"""Stored pixel values as a viewer shows them: palettes, white as zero, transparency and CMYK, for every format."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from affseg.geometry import Box
from affseg.store.formats.scenes import Scene
from affseg.store.lazy import LazyArray

#: Turns (..., stored samples) into (..., colours).
Conversion = Callable[[np.ndarray], np.ndarray]


def without_alpha(scene: Scene, axis: int, alpha: int) -> Scene:
    """Drop the sample `alpha` of the colour `axis`. What is fully transparent shows no colour, and so becomes 0."""
    return _converted(scene, axis, lambda pixels: np.delete(pixels, alpha, -1) * (pixels[..., [alpha]] > 0))


def from_cmyk(scene: Scene, axis: int) -> Scene:
    def convert(inks: np.ndarray) -> np.ndarray:
        white = np.iinfo(inks.dtype).max
        return ((white - inks[..., :3]) * (1 - inks[..., 3:4] / white)).round().astype(inks.dtype)

    return _converted(scene, axis, convert)


def inverted(scene: Scene, name: str, white: int) -> Scene:
    """A scene whose file stores white as 0 and black as `white`."""
    shown = _converted(scene, None, lambda pixels: (white - pixels).astype(pixels.dtype))
    note = f"{name} stores white as 0, so its values are inverted, as a viewer shows them."
    return replace(shown, notes=[*scene.notes, note], unconverted=scene)


def through_palette(scene: Scene, name: str, palette: np.ndarray, *, is_lut: bool = False) -> Scene:
    """Look up the indices in `palette`, (entries, RGB).

    A microscope's LUT only tints measured values, which stay. So does any ramp from black to one colour.
    """
    is_grey = (palette == palette[:, :1]).all()
    if is_grey and (palette[:, 0] == np.arange(len(palette))).all():
        return scene
    is_ramp = len(palette) >= 256 and not palette[0].any() and (palette[1:] >= palette[:-1]).all()
    if is_lut or (is_ramp and not is_grey):
        note = f"The palette of {name} is a LUT that only tints it, so the stored values are read."
        return scene if is_grey and is_ramp else replace(scene, notes=[*scene.notes, note])
    colours = palette[:, :1] if is_grey else palette
    shown = _converted(scene, None, lambda indices: colours.take(indices[..., 0], axis=0, mode="clip"))
    note = f"{name} has a palette, so it is read in the colours that a viewer shows."
    return replace(shown, notes=[*scene.notes, note], unconverted=scene)


def _converted(scene: Scene, axis: int | None, convert: Conversion) -> Scene:
    levels = [_Converted(level, axis, convert) for level in scene.levels]
    axes = "".join(letter for place, letter in enumerate(scene.axes) if place != axis)
    return replace(scene, levels=levels, axes=axes.ljust(levels[0].ndim, "c"))


class _Converted(LazyArray):
    """`array` without its colour `axis`, if it has one, and with the converted colours last, if there are several."""

    def __init__(self, array: Any, axis: int | None, convert: Conversion) -> None:
        self._array, self._axis, self._convert = array, axis, convert
        pixel = convert(np.zeros((1, 1 if axis is None else array.shape[axis]), array.dtype))
        self._has_colours = pixel.size > 1
        colours = [pixel.size] if self._has_colours else []
        others = [place for place in range(array.ndim) if place != axis]
        shape, chunks = ([sizes[place] for place in others] + colours for sizes in (array.shape, array.chunks))
        super().__init__(shape, pixel.dtype, chunks)

    def read_box(self, box: Box) -> np.ndarray:
        index = list(box.slices)
        colours = index.pop() if self._has_colours else 0
        if self._axis is None:
            pixels = self._array[tuple(index)][..., None]
        else:
            index.insert(self._axis, slice(None))
            pixels = np.moveaxis(self._array[tuple(index)], self._axis, -1)
        return self._convert(pixels)[..., colours]
