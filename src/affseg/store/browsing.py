"""Listing the images of a container and the levels of a pyramid, and explaining how axes were read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from affseg.errors import InputError
from affseg.geometry import format_shape
from affseg.store.axes import other_axes
from affseg.store.formats.dispatch import image_paths
from affseg.store.formats.folders import pictures_in
from affseg.store.formats.outline_files import holds_outlines
from affseg.store.image import ImageSpec, Raster
from affseg.store.opening import as_image, as_labels, looks_like_labels
from affseg.store.paths import Pairing, is_url, pair_by_name, split_existing


@dataclass(frozen=True)
class Entry:
    """One image of a container. `names` lead to it from the container, and are the branches of a tree."""

    path: str
    names: tuple[str, ...]
    kind: Literal["image", "labels", "unreadable"]
    #: Its size and calibration, or why it cannot be read.
    summary: str
    error: InputError | None = None

    def open(self) -> Raster:
        return as_labels(self.path) if self.kind == "labels" else as_image(self.path)


def list_images(container: Path | str) -> list[Entry]:
    """Every image at or below a path or an address, in natural order. Only metadata is read."""
    root = container if is_url(container) else Path(container).expanduser().resolve()
    depth = len(Path(root).parts)
    entries = []
    for path in image_paths(root):
        names = Path(path).parts[depth:]
        try:
            image = open_either(path)
            is_labels = looks_like_labels(image)
            summary = (as_labels(image) if is_labels else image).describe()
            entries.append(Entry(path, names, "labels" if is_labels else "image", summary))
        except InputError as error:
            entries.append(Entry(path, names, "unreadable", str(error), error))
    return entries


def open_either(path: str, spec: ImageSpec | None = None) -> Raster:
    """Open a path as an image; or as labels, if it holds outlines, which cannot be anything else."""
    is_outlines = not is_url(path) and holds_outlines(split_existing(Path(path).expanduser())[0])
    return (as_labels if is_outlines else as_image)(path, spec or ImageSpec())


def pair_folders(raw: Path, labels: Path) -> Pairing:
    """The paths of the pictures in two folders, paired by name."""
    return pair_by_name(*([str(file) for file in pictures_in(folder)] for folder in (raw, labels)))


def levels_of(image: Raster) -> list[Raster]:
    """`image`, then each coarser level of its pyramid. Each has a path of its own, so any can be trained on."""
    levels = [image]
    for path in image.stored.level_paths[1:]:
        level = as_image(path, image.source.model_copy(update=dict.fromkeys(("path", "voxel_size", "offset"))))
        levels.append(type(image)(level.stored, level.source))
    return levels


def describe_axes(image: Raster, control: str) -> str:
    """Sentences on how the axes were read, and how to change that with `control`, such as "--axes"."""
    stored = f"The stored {format_shape(image.stored.array.shape)} is read as {image.axes}"
    if not image.axes_are_guessed:
        return f"{stored}; {control} changes that."
    others = "; ".join(
        f"{axes} for {meaning}" for axes, meaning in other_axes(image.axes, image.stored.array.shape).items()
    )
    return f"{stored}, which is a guess. If it is wrong, set {control}: {others}."


def stacking_note(image: Raster) -> str | None:
    """A warning for a folder of pictures that is read as a volume, since they may be unrelated."""
    if not image.stored.files or len(image.shape) == 2 or image.samples > 1:
        return None
    pattern = Path(image.name) / f"*{Path(image.stored.files[0]).suffix}"
    return f'{image.name} is read as one volume of {image.shape[0]} planes. For separate pictures, give "{pattern}".'
