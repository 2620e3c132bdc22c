"""Applying a model to images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from affseg.api.arguments import LOGGING, PathLike, SettingsLike, choices_of, path_or_none
from affseg.blockwise.events import Written
from affseg.inference.affinity_format import AffinityHints
from affseg.pipelines.open_pairs import reading_options
from affseg.pipelines.request import ApplyRequest
from affseg.store.image import Image, Labels
from affseg.store.opening import as_image, as_labels

if TYPE_CHECKING:
    from affseg.network.model import Model
    from affseg.pipelines.segment_many import Outcome

_Output = TypeVar("_Output", Image, Labels)


def predict(
    model: Model | PathLike | None,
    image: Any,
    out: PathLike | None = None,
    *,
    box: Sequence[slice] | None = None,
    mask: Any = None,
    diameter: float | None = None,
    dtype: Literal["uint8", "float32"] | None = None,
    overwrite: bool = False,
    settings: SettingsLike = None,
    device: str | None = None,
    scheduler: str | None = None,
    trust: bool = False,
    offsets: Sequence[Sequence[int] | str] | None = None,
    polarity: Literal["inside", "boundary"] | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Image | list[Image]:
    """An image of the affinities, the foreground, the shape descriptors and any classes, as channels.

    It is written to `out`, as OME-Zarr or by its suffix as TIFF; without `out` it is kept in memory. `dtype` is "uint8"
    (0-255), the default in a file, or "float32" (0-1), the default in memory. It covers `box`, one slice for each
    spatial axis, and is 0 outside `mask`. With the address of a dask `scheduler`, that cluster does the work.

    `diameter` is the width of a typical object of `image` in pixels. The network then sees the image resampled, so
    that its objects are as large as those that it learned on.

    `trust` lets a bioimage.io `model` run the code that it holds. With None for a model, `image` holds affinities. For
    either, `offsets` has one for each channel, or the word "foreground", and `polarity` is "inside" or "boundary".

    A glob or a plate gives a list, and `out` is then a folder. Its bad images raise an error once the rest are done.
    """
    request = ApplyRequest(
        model,
        image,
        path_or_none(out, "out"),
        box,
        mask,
        overwrite,
        reading_options(axes, voxel_size, channels),
        choices_of(settings),
        device,
        scheduler,
        AffinityHints.given(offsets, polarity),
        trust,
        diameter,
    )
    return _opened(request.predict(dtype, LOGGING), as_image)


def segment(
    model: Model | PathLike | None,
    image: Any,
    out: PathLike | None = None,
    *,
    box: Sequence[slice] | None = None,
    mask: Any = None,
    diameter: float | None = None,
    keep_affinities: bool = False,
    overwrite: bool = False,
    settings: SettingsLike = None,
    device: str | None = None,
    scheduler: str | None = None,
    trust: bool = False,
    offsets: Sequence[Sequence[int] | str] | None = None,
    polarity: Literal["inside", "boundary"] | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    channels: Sequence[int] | None = None,
) -> Labels | list[Labels]:
    """The objects as labels, numbered from 1 across all samples.

    `keep_affinities` also writes what `predict` would, beside `out`. The other arguments are as for `predict`.
    """
    request = ApplyRequest(
        model,
        image,
        path_or_none(out, "out"),
        box,
        mask,
        overwrite,
        reading_options(axes, voxel_size, channels),
        choices_of(settings),
        device,
        scheduler,
        AffinityHints.given(offsets, polarity),
        trust,
        diameter,
    )
    return _opened(request.segment(LOGGING, keep_affinities=keep_affinities), as_labels)


def _opened(outcome: Outcome, open_file: Callable[[Path], _Output]) -> _Output | list[_Output]:
    outputs = [open_file(made.path) if isinstance(made, Written) else made for made in outcome.outputs.values()]
    return outputs if outcome.is_many else outputs[0]
