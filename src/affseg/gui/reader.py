"""napari's reader for zarr containers."""

from collections.abc import Callable
from pathlib import Path

from affseg.errors import InputError
from affseg.gui.layers import LayerData, layers_of
from affseg.store.opening import as_image, as_labels, looks_like_labels
from affseg.store.zarr_read import find_images, is_zarr

_MOST_ARRAYS = 24


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    is_ours = isinstance(path, str) and Path(path).is_dir() and (is_zarr(Path(path)) or ".zarr" in path.lower())
    return read if is_ours else None


def read(path: str) -> list[LayerData]:
    """Each image and labels array at or below `path`, images first."""
    root = Path(path)
    found = list(find_images(root))
    if not 0 < len(found) <= _MOST_ARRAYS:
        raise InputError(f"{path} holds {len(found)} arrays. Open a folder that has from 1 to {_MOST_ARRAYS}.")
    images = {place: as_image(place) for place in found}
    raws = {place: image for place, image in images.items() if not looks_like_labels(image)}
    layers = []
    for place in (*raws, *(place for place in images if place not in raws)):
        name = root.name.split(".")[0] if place == root else place.relative_to(root).as_posix()
        layers += layers_of(raws[place] if place in raws else as_labels(place), name)
    return layers
