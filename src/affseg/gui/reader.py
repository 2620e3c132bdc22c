"""napari's reader for zarr, N5 and HDF5 containers."""

from collections.abc import Callable
from pathlib import Path

from affseg.errors import InputError
from affseg.gui.layers import LayerData, layers_of
from affseg.store.formats.containers import is_container
from affseg.store.formats.dispatch import image_paths
from affseg.store.opening import as_image, as_labels, looks_like_labels
from affseg.store.paths import stem_of

_MOST_ARRAYS = 24
_SUFFIXES = {".zarr", ".n5", ".h5", ".hdf", ".hdf5"}


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    if not (isinstance(path, str) and (place := Path(path)).exists()):
        return None
    named = [place, *place.parents] if place.is_dir() else [place]
    is_named = any(_SUFFIXES.intersection(Path(part.name.lower()).suffixes) for part in named)
    return read if is_named or (place.is_dir() and is_container(place)) else None


def read(path: str) -> list[LayerData]:
    """Each image and labels array at or below `path`, images first."""
    root, found = Path(path), [Path(place) for place in image_paths(path)]
    if not 0 < len(found) <= _MOST_ARRAYS:
        raise InputError(f"{path} holds {len(found)} arrays. Open a part of it that has from 1 to {_MOST_ARRAYS}.")
    images = {place: as_image(place) for place in found}
    raws = {place: image for place, image in images.items() if not looks_like_labels(image)}
    layers = []
    for place in (*raws, *(place for place in images if place not in raws)):
        name = place.relative_to(root).as_posix() if root in place.parents else stem_of(place.name)
        layers += layers_of(raws[place] if place in raws else as_labels(place), name)
    return layers
