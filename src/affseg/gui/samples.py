"""napari's sample data: simulated images, of which at most the right-hand part is labelled."""

from dataclasses import replace

import numpy as np

from affseg import simulation
from affseg.geometry import Frame, Shape
from affseg.gui.viewer.layers import LayerData, layers_of
from affseg.ops.fragments import renumber
from affseg.store.image import Image, ImageSpec, Labels, StoredArray


def epithelium() -> list[LayerData]:
    return sample_layers("epithelium")


def nuclei() -> list[LayerData]:
    return sample_layers("nuclei")


def spots() -> list[LayerData]:
    return _spot_layers("spots", (384, 384))


def spots_3d() -> list[LayerData]:
    return _spot_layers("spots in 3D", (24, 192, 192))


def sample_layers(name: str) -> list[LayerData]:
    specimen = simulation.SAMPLES[name]()
    frame = specimen.frame
    start = (0,) * (specimen.raw.ndim - 1) + (specimen.raw.shape[-1] // 2,)
    raw = _stored(specimen.raw, frame, name)
    ids, title = _whole_pieces(specimen.labels[..., start[-1] :]), f"{name} labels"
    labels = replace(raw, array=ids, name=f"'{title}'", offset=frame.starting_at(start).offset, layer_name=title)
    return [*layers_of(Image(raw, ImageSpec()), name), *layers_of(Labels(labels, ImageSpec()), title)]


def _spot_layers(name: str, shape: Shape) -> list[LayerData]:
    specimen = simulation.spots(shape)
    return layers_of(Image(_stored(specimen.raw, specimen.frame, name), ImageSpec()), name)


def _stored(raw: np.ndarray, frame: Frame, name: str) -> StoredArray:
    axes = "zyx"[-raw.ndim :]
    return StoredArray(raw, f"'{name}'", axes, frame.voxel_size, frame.offset, frame.unit, layer_name=name)


def _whole_pieces(labels: np.ndarray) -> np.ndarray:
    """Cutting the labels leaves crumbs, and objects in two parts, which the checks would rightly complain of."""
    pieces = renumber(np.ascontiguousarray(labels)).astype(np.int32)
    return np.where(np.bincount(pieces.ravel())[pieces] > 20, pieces, 0)
