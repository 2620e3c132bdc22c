"""napari's writers for OME-Zarr and OME-TIFF."""

from pathlib import Path
from typing import Any

from napari.layers import Layer

from affseg.gui.viewer.layers import full_size, image_of, labels_of, origin_of
from affseg.store.image import Image, ImageSpec, Labels, StoredArray, standard_axes
from affseg.store.saving import check_output, save


def write_labels(path: str, data: Any, meta: dict[str, Any]) -> list[str]:
    return _write(labels_of(_layer(data, meta, "labels")), path)


def write_image(path: str, data: Any, meta: dict[str, Any]) -> list[str]:
    layer = _layer(data, meta, "image")
    image = image_of(layer)
    if origin_of(layer) and image.channels > 1 and not layer.rgb:
        # The layer is one channel of its file, and only that is saved.
        array = full_size(layer)
        stored = StoredArray(array, layer.name, standard_axes(image), image.voxel_size, image.offset, image.unit)
        check_output(Path(path), [image], overwrite=True)
        image = Image(stored, ImageSpec())
    return _write(image, path)


def _layer(data: Any, meta: dict[str, Any], kind: str) -> Any:
    keys = ("name", "scale", "translate", "units", "axis_labels", "metadata", "multiscale", "rgb")
    return Layer.create(data, {key: meta[key] for key in keys if key in meta}, kind)


def _write(image: Image | Labels, path: str) -> list[str]:
    # napari's dialog has asked about replacing what is there.
    check_output(Path(path), [image], overwrite=True)
    save(image, Path(path))
    return [path]
