"""What a user may choose from: the images in a container, the levels of a pyramid, and the readings of axes."""

from affseg.geometry import format_shape
from affseg.store.axes import other_axes
from affseg.store.image import Raster
from affseg.store.opening import as_image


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
