"""The public Python functions, which mirror the commands.

Wherever they take an image, it may be a path, a numpy, dask or zarr array, or an image that is open already.
`axes` (such as "czyx"), `voxel_size` and `channels` override what the data says about itself. `settings` is a
mapping such as `{"training.batch": 8}`, or the path of a TOML file. Bad input raises `affseg.InputError`.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from affseg.annotation.comparison import compare
from affseg.ops.metrics import Scores
from affseg.progress import Event, Notice, Watcher
from affseg.settings.choices import Choices, checked, read_file
from affseg.store.image import Image, Labels
from affseg.store.opening import as_image, as_labels
from affseg.store.project import Project
from affseg.training.events import Budget
from affseg.workbench.arguments import gather_data, gather_targets, reading_options
from affseg.workbench.control import TrainingControl

if TYPE_CHECKING:
    from affseg.network.model import Model

PathLike = str | os.PathLike[str]
SettingsLike = Mapping[str, Any] | PathLike | None


def open_image(
    path: Any,
    *,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Image:
    """Open an image lazily. `image.read(box, sample)` gives (channels, *space)."""
    return as_image(path, reading_options(axes, voxel_size, channels))


def open_labels(path: Any, *, axes: str | None = None, voxel_size: Sequence[float] | None = None) -> Labels:
    """Open labels lazily. `labels.read(box, sample)` gives (*space)."""
    return as_labels(path, reading_options(axes, voxel_size, None))


def train(
    project: PathLike,
    raw: Any = None,
    labels: Any = None,
    *,
    mask: Any = None,
    sparse: bool = False,
    val_raw: Any = None,
    val_labels: Any = None,
    val_mask: Any = None,
    seconds: float | None = None,
    steps: int | None = None,
    settings: SettingsLike = None,
    seed: int | None = None,
    device: str | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Model:
    """Train in the folder `project`, going on from its last checkpoint if it has one, and return the best model.

    Give lists for several images. Without `seconds` or `steps`, training ends when it stops improving.
    """
    from affseg.workbench.training_job import TrainingJob, TrainingRequest

    budget, folder = Budget(seconds, steps), Project(Path(project))
    choices = checked(folder.manifest.choices) | _choices(settings)
    choices |= {} if seed is None else checked({"training.seed": seed})
    data = gather_data(
        folder,
        (_listed(raw), _listed(labels), _listed(mask)),
        (_listed(val_raw), _listed(val_labels), _listed(val_mask)),
        sparse=sparse,
        options=reading_options(axes, voxel_size, channels),
        watcher=_LOGGING,
    )
    request = TrainingRequest(data, choices, budget, device, check_labels=True)
    return TrainingJob(folder, request, TrainingControl(), _LOGGING.report).run()


def predict(
    model: Model | PathLike,
    image: Any,
    out: PathLike | None = None,
    *,
    box: Sequence[slice] | None = None,
    mask: Any = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    device: str | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Any:
    """An image of the affinities, the foreground and the shape descriptors, as float32 channels in 0-1.

    It is written to `out`, as OME-Zarr or by its suffix as TIFF; without `out` it is kept in memory. It covers `box`,
    one slice for each spatial axis, and is 0 outside `mask`. A glob gives a list, and `out` is then a folder.
    """
    from affseg.workbench.applying import predict_to, ready_model

    options = reading_options(axes, voxel_size, channels)
    targets = gather_targets(image, out, box=box, mask=mask, overwrite=overwrite, options=options, watcher=_LOGGING)
    ready = ready_model(model, targets, _choices(settings), device)
    results = [predict_to(ready, target, _LOGGING) for target in targets]
    return results if targets[0].name else results[0]


def segment(
    model: Model | PathLike,
    image: Any,
    out: PathLike | None = None,
    *,
    box: Sequence[slice] | None = None,
    mask: Any = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    device: str | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Any:
    """The objects as labels, numbered from 1 across all samples. The other arguments are as for `predict`."""
    from affseg.workbench.applying import ready_model, segment_to

    options = reading_options(axes, voxel_size, channels)
    targets = gather_targets(image, out, box=box, mask=mask, overwrite=overwrite, options=options, watcher=_LOGGING)
    ready = ready_model(model, targets, _choices(settings), device)
    results = [segment_to(ready, target, _LOGGING)[0] for target in targets]
    return results if targets[0].name else results[0]


def evaluate(segmentation: Any, truth: Any) -> Scores:
    """Score a segmentation against the truth, over the part of it that the truth covers."""
    return compare(segmentation, truth, _LOGGING)


def _listed(images: Any) -> list[Any]:
    return [] if images is None else list(images) if isinstance(images, list | tuple) else [images]


def _choices(settings: SettingsLike) -> Choices:
    return checked(settings or {}) if settings is None or isinstance(settings, Mapping) else read_file(Path(settings))


def _log(event: Event) -> None:
    if isinstance(event, Notice):
        logging.getLogger("affseg").warning(event.text)


_LOGGING = Watcher(_log)
