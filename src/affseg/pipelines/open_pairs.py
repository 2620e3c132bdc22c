"""Turning the arguments that the command line and the Python functions share into open data and choices."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from affseg.annotation.file_matching import Match, match_images
from affseg.annotation.label_kinds import can_split, split_into_pieces, warn_if_intensities
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.pipelines.project_data import Data, open_pair
from affseg.progress import Monitor
from affseg.store.browsing import stacking_note
from affseg.store.image import Image, ImageSpec
from affseg.store.opening import as_image, as_labels
from affseg.store.project import PairRecord, Project


def reading_options(axes: str | None, voxel_size: Sequence[float] | None, channels: Sequence[int] | None) -> ImageSpec:
    try:
        return ImageSpec.model_validate({"axes": axes, "voxel_size": voxel_size, "channels": channels})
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
    options: ImageSpec,
    monitor: Monitor,
) -> Data:
    """The data to train on, from lists of raws, labels and masks. What is not given is the project's own."""
    data = Data(
        _pairs(project, project.manifest.training, *training, sparse=sparse, options=options, monitor=monitor),
        _pairs(project, project.manifest.validation, *validation, sparse=False, options=options, monitor=monitor),
    )
    if not data.training:
        raise InputError(f"{project.folder} has no data yet. Give raw data and labels (--raw and --labels).")
    return data


def open_match(match: Match, options: ImageSpec, monitor: Monitor, *, sparse: bool = False) -> Pair:
    image = open_raw(match.image, options, monitor)
    labels = as_labels(match.labels, like=image)
    warn_if_intensities(labels, monitor)
    # In sparse labels, a single id is the first object that was painted.
    if not sparse and can_split(labels):
        monitor.notice(f"{labels.name} is a binary mask, so each connected piece of it is taken for one object.")
        labels = split_into_pieces(labels)
    return Pair(image, labels, None if match.mask is None else as_labels(match.mask, like=image), sparse=sparse)


def _pairs(
    project: Project,
    records: Sequence[PairRecord],
    raws: Sequence[Any],
    labels: Sequence[Any],
    masks: Sequence[Any],
    *,
    sparse: bool,
    options: ImageSpec,
    monitor: Monitor,
) -> list[Pair]:
    if records and not labels and not masks:
        moved = [match.image for raw in raws for match in match_images(raw, None, None, monitor)]
        if len(moved) in (0, len(records)):
            places = zip(records, moved or [None] * len(records), strict=True)
            return [_reopen(project, record, place, options, sparse=sparse) for record, place in places]
    if len(raws) != len(labels) or len(masks) not in (0, len(raws)):
        raise InputError(
            f"There are {len(raws)} raw image(s), {len(labels)} of labels and {len(masks)} mask(s). "
            "Give labels for each raw image, and a mask for each or for none."
        )
    # Labels that were painted in the project exist nowhere else, so new data joins them and does not replace them.
    pairs = [open_pair(project, record) for record in records if project.painting_of(record)]
    for given in zip(raws, labels, masks or [None] * len(raws), strict=True):
        pairs += [open_match(match, options, monitor, sparse=sparse) for match in match_images(*given, monitor)]
    return pairs


def _reopen(project: Project, record: PairRecord, moved: Any, options: ImageSpec, *, sparse: bool) -> Pair:
    """A pair of the project, read as before but for what the user now says. Its raw may have `moved`."""
    source = record.raw.source.model_copy(update=options.model_dump(exclude_none=True))
    changes = {"raw": record.raw.model_copy(update={"source": source}), "sparse": record.sparse or sparse}
    raw = None if moved is None else as_image(moved, source.model_copy(update={"path": None}))
    return open_pair(project, record.model_copy(update=changes), raw)


def open_raw(data: Any, options: ImageSpec, monitor: Monitor) -> Image:
    image = as_image(data, options)
    for note in image.stored.notes:
        monitor.notice(note)
    if not options.axes and (warning := stacking_note(image)):
        monitor.notice(warning)
    return image
