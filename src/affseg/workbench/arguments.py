"""Turning the arguments that the command line and the Python functions share into open data and choices."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.store.image import Image, Source
from affseg.store.opening import as_image, as_labels
from affseg.store.project import PairRecord, Project
from affseg.workbench.data import Data, open_pair


def reading_options(axes: str | None, voxel_size: Sequence[float] | None, channels: Sequence[int] | None) -> Source:
    try:
        return Source.model_validate({"axes": axes, "voxel_size": voxel_size, "channels": channels})
    except ValidationError as error:
        raise InputError(
            f"The {error.errors()[0]['loc'][0]} cannot be used. Axes are letters such as 'czyx', a voxel size is "
            "one number for each spatial axis, and channels are a list of whole numbers from 0."
        ) from None


def gather_data(
    project: Project,
    training: tuple[Sequence[Any], Sequence[Any], Sequence[Any]],
    validation: tuple[Sequence[Any], Sequence[Any], Sequence[Any]],
    *,
    sparse: bool,
    options: Source,
) -> Data:
    """The data to train on, from lists of raws, labels and masks. What is not given is the project's own."""
    data = Data(
        _pairs(project, project.manifest.training, *training, sparse=sparse, options=options),
        _pairs(project, project.manifest.validation, *validation, sparse=False, options=options),
    )
    if not data.training:
        raise InputError(f"{project.folder} has no data yet. Give raw data and labels (--raw and --labels).")
    return data


def _pairs(
    project: Project,
    records: Sequence[PairRecord],
    raws: Sequence[Any],
    labels: Sequence[Any],
    masks: Sequence[Any],
    *,
    sparse: bool,
    options: Source,
) -> list[Pair]:
    if records and not labels and not masks and len(raws) in (0, len(records)):
        # Raw data given alone has moved, and is read as it was before.
        corrections = options.model_dump(exclude_none=True)
        moved: list[Image | None] = [
            as_image(raw, record.raw.source.model_copy(update={**corrections, "path": None}))
            for raw, record in zip(raws, records, strict=False)
        ]
        return [
            open_pair(project, record, raw) for record, raw in zip(records, moved or [None] * len(records), strict=True)
        ]
    if len(raws) != len(labels) or len(masks) not in (0, len(raws)):
        raise InputError(
            f"There are {len(raws)} raw image(s), {len(labels)} of labels and {len(masks)} mask(s). "
            "Give labels for each raw image, and a mask for each or for none."
        )
    # Labels that were painted in the project exist nowhere else, so new data joins them and does not replace them.
    pairs = [open_pair(project, record) for record in records if project.painting_of(record)]
    for raw, ids, mask in zip(raws, labels, masks or [None] * len(raws), strict=True):
        image = as_image(raw, options)
        known = None if mask is None else as_labels(mask, like=image)
        pairs.append(Pair(image, as_labels(ids, like=image), known, sparse=sparse))
    return pairs
