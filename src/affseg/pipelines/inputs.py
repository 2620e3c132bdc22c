"""Which images a model is to be applied to, and where each result goes. Nothing here loads torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from affseg.annotation.file_matching import Match, match_images
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import Box
from affseg.pipelines.open_pairs import open_raw
from affseg.progress import NO_MONITOR, Monitor
from affseg.store.image import Image, ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.paths import is_url
from affseg.store.saving import check_output, is_tiff


@dataclass(frozen=True)
class Target:
    """An image to run a model on, and the part of it that is wanted."""

    image: Image
    box: Box
    mask: PlacedLabels | None
    sample: int | None


@dataclass(frozen=True)
class Batch:
    """One image, or many that have a name each. They are opened one at a time, on whichever computer does the work."""

    matches: Sequence[Match]
    #: As the user gave it, which tells one batch into a folder from another.
    pattern: str
    out: Path | None
    box: Sequence[slice] | None
    options: ImageSpec
    overwrite: bool

    @property
    def is_many(self) -> bool:
        return self.matches[0].name is not None

    def open(self, match: Match, monitor: Monitor = NO_MONITOR) -> Target:
        image = open_raw(match.image, self.options, monitor)
        part = image.box if self.box is None else image.box_of(self.box)
        if not part.size:
            raise InputError(f"The box holds no voxel of {image.name}, which is {image.describe()}. Correct it.")
        inside = None if match.mask is None else PlacedLabels(as_labels(match.mask, like=image), image)
        return Target(image, part, inside, match.sample)

    def output_of(self, match: Match) -> Path | None:
        """For one of many, `out` is a folder; or a path whose last part has a star for the name."""
        if self.out is None or match.name is None:
            return self.out
        if "*" in self.out.name:
            return self.out.with_name(self.out.name.replace("*", match.name))
        return self.out / f"{match.name}.zarr"


def gather_batch(
    images: Any,
    out: str | os.PathLike[str] | None,
    *,
    box: Sequence[slice] | None = None,
    mask: Any = None,
    overwrite: bool,
    options: ImageSpec,
    monitor: Monitor,
) -> Batch:
    """An image; each match of a glob; each field of a plate; or, if `out` has a star, each time point of a series."""
    path = None if out is None else Path(out).expanduser()
    matches = [
        replace(m, image=_anchored(m.image), mask=_anchored(m.mask)) for m in match_images(images, None, mask, monitor)
    ]
    if path and "*" in path.name and matches[0].name is None:
        if (count := as_image(images, options).samples) == 1:
            raise InputError(f"{path} is a pattern, but there is only one image. Name the output in full.")
        matches = [replace(matches[0], name=f"t{n:0{len(str(count - 1))}}", sample=n) for n in range(count)]
    pattern = str(_anchored(images)) if isinstance(images, str | os.PathLike) else ""
    batch = Batch(matches, pattern, path, box, options, overwrite)
    if not batch.is_many:
        # A mistake is told at once, and not after the seconds that loading a network takes.
        target = batch.open(matches[0])
        if path:
            check_output(path, [target.image, *([target.mask.labels] if target.mask else [])], overwrite=overwrite)
    elif path and "*" not in path.name and (path.is_file() or is_tiff(path)):
        raise InputError(f"A pattern gives one output for each image, so {path} must be a folder, or like out/*.tif")
    elif path:
        # Where outputs lie beside their images, the pattern matches those of an earlier run too.
        named = [match for match in matches if isinstance(match.image, str)]
        outputs = {made for match in named if (made := _anchored(batch.output_of(match))) != match.image}
        return replace(batch, matches=[m for m in matches if not (isinstance(m.image, str) and m.image in outputs)])
    return batch


def _anchored(data: Any) -> Any:
    """A worker on a cluster has another working directory."""
    is_path = isinstance(data, str | os.PathLike) and not is_url(data) and str(data).strip()
    return str(Path(data).expanduser().absolute()) if is_path else data
