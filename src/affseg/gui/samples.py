"""napari's sample data: simulated images, of which only the right-hand part is labelled."""

from dataclasses import replace

import numpy as np

from affseg import simulation
from affseg.gui.viewer.layers import LayerData, layers_of
from affseg.ops.fragments import renumber
from affseg.store.image import Image, ImageSpec, Labels, StoredArray


def epithelium() -> list[LayerData]:
    return sample_layers("epithelium")


def nuclei() -> list[LayerData]:
    return sample_layers("nuclei")


def sample_layers(name: str) -> list[LayerData]:
    specimen = simulation.SAMPLES[name]()
    frame, axes = specimen.frame, "zyx"[-specimen.raw.ndim :]
    start = (0,) * (len(axes) - 1) + (specimen.raw.shape[-1] // 2,)
    raw = StoredArray(specimen.raw, f"'{name}'", axes, frame.voxel_size, frame.offset, frame.unit, layer_name=name)
    ids, title = _whole_pieces(specimen.labels[..., start[-1] :]), f"{name} labels"
    labels = replace(raw, array=ids, name=f"'{title}'", offset=frame.starting_at(start).offset, layer_name=title)
    return [*layers_of(Image(raw, ImageSpec()), name), *layers_of(Labels(labels, ImageSpec()), title)]


def _whole_pieces(labels: np.ndarray) -> np.ndarray:
    """Cutting the labels leaves crumbs, and objects in two parts, which the checks would rightly complain of."""
    pieces = renumber(np.ascontiguousarray(labels)).astype(np.int32)
    return np.where(np.bincount(pieces.ravel())[pieces] > 20, pieces, 0)
