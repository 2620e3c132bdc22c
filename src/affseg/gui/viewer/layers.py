"""Images and labels as napari layers, and any napari layer as an image or labels."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Layer

from affseg.errors import InputError
from affseg.geometry import Box
from affseg.gui.viewer.arrays import ReadOnly, as_colours, rearranged, sliceable
from affseg.store.axes import axes_from_names, guess_axes, parse_unit
from affseg.store.image import Image, ImageSpec, Labels, Raster, StoredArray, standard_axes
from affseg.store.opening import as_image, as_labels

LayerData = tuple[Any, dict[str, Any], str]

_ORIGIN = "affseg"
#: How files name a channel of transmitted light, which is shown in grey.
_TRANSMITTED = re.compile(r"(?<![a-z])(dic|bf|tl|ph\d?|pc|phase|bright ?field|trans\w*|t-?pmt|esid|td)(?![a-z])", re.I)
#: The colours that biologists expect of some stains.
_STAINS = {"blue": re.compile("dapi|hoechst", re.I), "green": re.compile("gfp|fitc|488", re.I)}
_COLOURS = ("green", "magenta", "cyan", "yellow", "red", "blue")


@dataclass(frozen=True, eq=False)
class _Origin:
    """The image that one of our layers shows, or shows a channel of, for as long as its data is `shown`."""

    raster: Raster
    shown: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Origin":
        return self


def layers_of(raster: Raster, name: str) -> list[LayerData]:
    """Lazy layers in their place in the world: one for labels or an RGB picture, else one for each channel."""
    if isinstance(raster, Labels):
        return [_layer(raster, _levels(raster), "labels", name)]
    if raster.stored.attributes.get("offsets"):
        return _prediction_layers(raster, name)
    count = _stored_channels(raster)
    if count == 1:
        return [_layer(raster, _levels(raster), "image", name, rgb=False)]
    names = Image(raster.stored, ImageSpec(axes=raster.axes)).stored_channel_names
    if count == 3 and raster.dtype == np.uint8 and (not names or [n[0].lower() for n in names] == list("rgb")):
        return [_layer(raster, _levels(raster, None), "image", name, rgb=True)]
    stained = _stain_colours(names or ())
    colours = itertools.cycle(colour for colour in _COLOURS if colour not in stained.values())
    layers = []
    for channel, title in enumerate(names or map(str, range(count))):
        is_transmitted = _TRANSMITTED.search(title) or (not names and _has_bright_background(raster, channel))
        style = (
            {"colormap": "gray", "opacity": 0.6}
            if is_transmitted
            else {"colormap": stained.get(title) or next(colours)}
        )
        levels = _levels(raster, channel)
        layers.append(_layer(raster, levels, "image", f"{name} [{title}]", rgb=False, blending="additive", **style))
    return layers


def refill(layers: Sequence[Any], wanted: Sequence[LayerData]) -> bool:
    """Put other images into `layers`, which keep the user's colours, and say whether they fit."""

    def fits(layer: Any, data: Any, keywords: dict[str, Any], _: str) -> bool:
        is_alike = (layer.ndim, layer.rgb, layer.dtype) == (
            len(keywords["scale"]),
            keywords["rgb"],
            data[0].dtype if keywords["multiscale"] else data.dtype,
        )
        return is_alike and not (layer.multiscale or keywords["multiscale"] or "offsets" in keywords["metadata"])

    if len(layers) != len(wanted) or not all(fits(layer, *new) for layer, new in zip(layers, wanted, strict=True)):
        return False
    for layer, (data, keywords, _) in zip(layers, wanted, strict=True):
        layer.metadata = keywords["metadata"]
        layer.data = data
        for name, value in {"units": ("pixel",) * layer.ndim, **keywords}.items():
            if name in ("name", "scale", "translate", "units", "axis_labels") and not np.array_equal(
                getattr(layer, name), value
            ):
                setattr(layer, name, value)
        layer.reset_contrast_limits_range()
        layer.reset_contrast_limits()
    return True


def replace_layers(viewer: Any, old: Sequence[Any], new: Sequence[LayerData]) -> Any:
    """Put layers of `new` in the place of `old` in the list, and return the first."""
    place = min(map(viewer.layers.index, old), default=len(viewer.layers))
    made = [Layer.create(*data) for data in new]
    for layer in old:
        viewer.layers.remove(layer)
    for number, layer in enumerate(made):
        viewer.layers.insert(place + number, layer)
    return made[0]


def lay_over(layer: Any, labels: Labels, raw_layer: Any, raw: Image) -> None:
    """Show labels that have no calibration of their own where they are learned: voxel for voxel on the raw."""
    if labels.shape == raw.shape and set(layer.scale) == {1} and not any(layer.translate):
        axes, raw_axes = layer_axes(layer, labels), layer_axes(raw_layer, raw)
        for name in ("scale", "translate", "units"):
            own = getattr(layer, name)
            theirs = dict(zip(raw_axes, getattr(raw_layer, name), strict=False))
            wanted = [theirs.get(axis, value) for axis, value in zip(axes, own, strict=True)]
            if list(own) != wanted:
                setattr(layer, name, wanted)


def _stain_colours(names: Sequence[str]) -> dict[str, str]:
    """The colour of the first channel that is named for each of the `_STAINS`, by that name."""
    colours = {}
    for colour, stain in _STAINS.items():
        if name := next(filter(stain.search, names), None):
            colours[name] = colour
    return colours


def _prediction_layers(raster: Raster, name: str) -> list[LayerData]:
    """The nearest affinities as one colour picture, over a hidden layer for each other channel."""
    offsets = raster.stored.attributes["offsets"]
    titles = raster.stored.attributes.get("channel_names") or range(_stored_channels(raster))
    nearest = sum(np.abs(offset).sum() == 1 for offset in offsets) or 1
    others = [
        _layer(raster, _levels(raster, c), "image", f"{name}: {title}", offsets[c : c + 1], visible=False, rgb=False)
        for c, title in enumerate(titles)
        if c >= nearest
    ]
    channels = rearranged(sliceable(raster.stored.array), raster.axes, "c" + standard_axes(raster))
    return [*others, _layer(raster, [as_colours(channels, 0, nearest)], "image", name, offsets[:nearest], rgb=True)]


def _stored_channels(raster: Raster) -> int:
    return raster.stored.array.shape[raster.axes.index("c")] if "c" in raster.axes else 1


def _has_bright_background(raster: Raster, channel: int) -> bool:
    """Whether a channel's usual value lies well above its darkest ones, as it does in transmitted light."""
    middle = Box.around(raster.box.centre, (1, 256, 256)[-len(raster.shape) :]) & raster.box
    values = Image(raster.stored, ImageSpec(axes=raster.axes, channels=(channel,))).read(middle)
    darkest, usual, brightest = np.percentile(np.nan_to_num(values.astype(np.float32)), (0.5, 50, 99.5))
    return bool(usual - darkest > 0.4 * (brightest - darkest) > 0 and darkest > 0.1 * brightest)


def _levels(raster: Raster, channel: int | None = 0) -> list[Any]:
    """One channel at each resolution, with the standard axes; or for None, all channels on a last axis."""
    axes, stored = standard_axes(raster), [raster.stored.array, *raster.stored.coarser_levels]
    if isinstance(raster, Labels) and raster.stored.array.dtype.kind not in "iu":
        stored = [sliceable(level).astype(np.int64) for level in stored]
    if len(stored) == 1 and not isinstance(stored[0], np.ndarray):
        return [ReadOnly(stored[0], raster.axes, axes + "c" if channel is None else axes, channel or 0, raster.name)]
    if channel is None:
        return [rearranged(sliceable(level), raster.axes, axes + "c") for level in stored]
    # napari cuts a multiscale layer in two steps, of which the first must read nothing.
    return [rearranged(sliceable(level), raster.axes, "c" + axes)[channel] for level in stored]


def _layer(raster: Raster, levels: list[Any], kind: str, name: str, offsets: Any = None, **style: Any) -> LayerData:
    sample_axes = 1 if raster.samples > 1 else 0
    keywords = {
        "name": name,
        "scale": (1,) * sample_axes + raster.voxel_size,
        "translate": (0,) * sample_axes + raster.offset,
        "axis_labels": ("sample",) * sample_axes + tuple(raster.space),
        "multiscale": len(levels) > 1,
        "metadata": {_ORIGIN: _Origin(raster, levels[0]), **({"offsets": offsets} if offsets else {})},
        **({"units": ("pixel",) * sample_axes + (raster.unit,) * len(raster.shape)} if raster.unit else {}),
    }
    return levels if len(levels) > 1 else levels[0], keywords | style, kind


def image_of(layer: Any, axes: str | None = None, channels: tuple[int, ...] | None = None) -> Image:
    """The image that a layer shows, where the layer shows it. A channel that we split off stands for them all."""
    image = as_image(_data_of(layer), ImageSpec(axes=axes, channels=channels))
    return Image(image.stored, _placed(image, layer))


def labels_of(layer: Any, like: Raster | None = None) -> Labels:
    labels = as_labels(_data_of(layer), like=like)
    if (origin := origin_of(layer)) and len(origin.axes) != len(labels.axes):
        raise InputError(f"The outlines in '{layer.name}' are shown without their image. Choose Open > Labels file.")
    return Labels(labels.stored, _placed(labels, layer))


def origin_of(layer: Any) -> Raster | None:
    origin = layer.metadata.get(_ORIGIN)
    return origin.raster if isinstance(origin, _Origin) and origin.shown is full_size(layer) else None


def same_image(layer: Any, other: Any) -> bool:
    """Whether two layers show one image. The channels of a file that we opened are separate layers."""
    return layer is other or (origin_of(layer) is not None and origin_of(layer) is origin_of(other))


def image_name(layer: Any) -> str:
    """The layer's name without that of the channel, if we have split that off."""
    return re.sub(r" \[[^\[]*\]$", "", layer.name) if origin_of(layer) else str(layer.name)


def layer_axes(layer: Any, raster: Raster) -> str:
    """The letters of the layer's own dimensions."""
    if origin := origin_of(layer):
        # The user may have renamed the axes since the layer was made, but not moved them.
        renamed = dict(zip(origin.axes, raster.axes, strict=True))
        return "".join(renamed[axis] for axis in standard_axes(origin))
    return raster.axes[: layer.ndim]


def full_size(layer: Any) -> Any:
    return layer.data[0] if layer.multiscale else layer.data


def _data_of(layer: Any) -> Any:
    if origin := origin_of(layer):
        return origin
    array = full_size(layer)
    if from_file := _file_behind(layer, array):
        return from_file
    axes = axes_from_names(layer.axis_labels)
    if getattr(layer, "rgb", False):
        axes = (axes or guess_axes(array.shape[:-1], layer.name, labels=True)) + "c"
    return StoredArray(array, f"'{layer.name}'", axes, layer_name=layer.name)


def _file_behind(layer: Any, array: Any) -> Raster | None:
    """The file that another reader, or the user, made the layer from, so that it need not be copied."""
    # Labels that are not read straight from their file may have been painted on since.
    path = layer.source.path if hasattr(layer, "rgb") else None
    for candidate in (array, path and Path(path)):
        try:
            image = as_image(candidate)
        except InputError:
            continue
        if image.source.path and (image.stored.array.shape, image.dtype) == (array.shape, array.dtype):
            return image
    return None


def _placed(raster: Raster, layer: Any) -> ImageSpec:
    axes = layer_axes(layer, raster)
    if not set(raster.space) <= set(axes):
        raise InputError(f"The axes {raster.axes} do not fit the layer '{layer.name}'. Check them under Images > More.")
    size, offset = (
        tuple(float(values[axes.index(a)]) for a in raster.space) for values in (layer.scale, layer.translate)
    )
    is_unplaced = set(size) == {1} and not any(offset) and not origin_of(layer)
    # A layer from a reader that ignores the calibration does not take it away from the file.
    if raster.source.path and (is_unplaced or (size, offset) == (raster.voxel_size, raster.offset)):
        return raster.source
    unit = parse_unit(layer.units[-1]) or raster.unit
    return raster.source.model_copy(update={"voxel_size": tuple(map(abs, size)), "offset": offset, "unit": unit})
