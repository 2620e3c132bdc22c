"""Counting with a model that has learned from dots: in the view, or in whole images into a table. Loads torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from affseg.analysis.measuring.spreadsheet import check_csv_path, write_csv
from affseg.annotation.file_matching import match_images
from affseg.errors import InputError
from affseg.inference.counting import PeakFinder, count_image
from affseg.inference.own_model import AnyModel, as_affinity_model
from affseg.inference.predictor import InputCache
from affseg.inference.region import Region
from affseg.inference.whole_image import local_runner
from affseg.network.outputs import CANNOT_COUNT
from affseg.ops.dots import NEAR_PLANES, Density
from affseg.pipelines.datatypes import PictureCount, View
from affseg.pipelines.inputs import open_raw
from affseg.progress import Monitor
from affseg.store.image import Image, ImageSpec
from affseg.store.paths import expand_glob, split_existing

#: Of an image with more voxels, the density is not kept whole.
_MAX_KEPT_VOXELS = 2**24


@dataclass(frozen=True)
class Counted:
    """`dots` has a row for each peak, and `counts` one for each picture, also for those without any."""

    dots: pd.DataFrame
    counts: pd.DataFrame


def can_count(model: AnyModel | None) -> bool:
    own = as_affinity_model(model).own_model if model else None
    return own is not None and own.info.can_count


def count_view(model: AnyModel | None, view: View, monitor: Monitor, cache: InputCache | None = None) -> Density | None:
    """The density and the peaks in the view, or in its middle if it is large. None if the model cannot count.

    They are those that the whole image has there. A plane of a volume comes with the planes nearby.
    With a `cache`, intensities are measured once for many calls.
    """
    if not (model and can_count(model)):
        return None
    predictor = (cache or InputCache()).get_predictor(as_affinity_model(model), view.image, view.sample, monitor)
    box = view.bounded(1024 if predictor.settings.ndim == 2 else 256, planes=32).box
    box = box.grow([NEAR_PLANES if length == 1 else 0 for length in box.shape]) & view.image.box
    return PeakFinder.of(predictor).density(box, view.sample)


def count_picture(model: AnyModel, image: Image, monitor: Monitor, *, keeps_density: bool = False) -> PictureCount:
    """The peaks in all of `image`; and with `keeps_density`, its density too unless it is large."""
    region = Region(model, image, monitor=monitor)
    region.report_differences(monitor)
    sigma = PeakFinder.of(region.whole).sigma
    is_kept = keeps_density and image.samples * image.box.size <= _MAX_KEPT_VOXELS
    values = np.zeros((image.samples, *image.shape), np.float32) if is_kept else None
    rows = count_image(region, local_runner(len(region.blocks)), monitor, values)
    densities = []
    for sample, density in enumerate(() if values is None else values):
        peaks = rows[rows[:, 0] == sample, 1:]
        densities.append(Density(sample, image.box, density, peaks, density[tuple(peaks.T)], sigma))
    return PictureCount(rows, image.samples, sigma, tuple(densities))


def count_all(
    model: AnyModel, images: Any, out: Path | None, spec: ImageSpec, monitor: Monitor, *, overwrite: bool = False
) -> Counted:
    """One table for an image, or for all that a glob or a plate holds. It is written to `out`."""
    if not can_count(model):
        raise InputError(CANNOT_COUNT)
    matches = match_images(images, None, None, monitor)
    # All are opened now, so that a bad file is refused before the others are counted.
    opened = [open_raw(match.image, spec, monitor) for match in matches]
    if out:
        check_csv_path(out, opened, overwrite=overwrite)
    root = split_existing(Path(images).expanduser())[0] if expand_glob(images) else None
    quieter = monitor.without_repeats()
    dots, counts = [], []
    for match, image in zip(matches, opened, strict=True):
        table = pd.DataFrame(count_picture(model, image, quieter).rows, columns=["sample", *image.space])
        per_sample = np.bincount(table["sample"], minlength=image.samples)
        dots.append(table)
        counts.append(pd.DataFrame({"sample": range(image.samples), "dots": per_sample}))
        if match.name is not None:
            for part in (dots[-1], counts[-1]):
                part.insert(0, "file", Path(match.image).relative_to(root).as_posix() if root else match.name)
    unused = [] if any(image.samples > 1 for image in opened) else ["sample"]
    counted = Counted(*(pd.concat(parts, ignore_index=True).drop(columns=unused) for parts in (dots, counts)))
    if out:
        write_csv(counted.dots, out, monitor)
    return counted
