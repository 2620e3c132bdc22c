"""Opening raw images with their labels, as the pairs that training learns from. Does not load torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from affseg.annotation.file_matching import Match, match_images
from affseg.annotation.label_kinds import OutlinesOnly, SplitMask, checked_objects, split_mask
from affseg.annotation.pair import Pair
from affseg.errors import InputError
from affseg.pipelines.datatypes import TrainingData
from affseg.pipelines.inputs import open_raw
from affseg.pipelines.project import open_pair
from affseg.pipelines.project_dots import open_dots
from affseg.progress import Monitor
from affseg.store.browsing import pair_folders
from affseg.store.image import ImageSpec, Labels
from affseg.store.opening import as_image, as_labels
from affseg.store.project import PairRecord, Project
from affseg.text import counted

#: The raw images, the labels and the masks: each a list of paths, globs or arrays.
_Paths = tuple[Sequence[Any], Sequence[Any], Sequence[Any]]


def gather_data(
    project: Project,
    training: _Paths,
    validation: _Paths,
    spec: ImageSpec,
    monitor: Monitor,
    *,
    sparse: bool,
    dots: Sequence[Any] = (),
) -> TrainingData:
    """The data to train on. The project's own is the default, and stays if the images come with `dots` alone."""
    raws, labels, masks = training
    new_dots = open_dots(raws, dots, masks, spec, monitor) if dots else ()
    labelled = training if labels or not dots else ((), (), ())
    pairs = _pairs(project, project.manifest.training, labelled, spec, monitor, sparse=sparse)
    if labels and dots:
        # As the first such run has left them, since cells are held back by the number of their pair.
        pairs.sort(key=lambda pair: Path(pair.labels.source.path or "").is_relative_to(project.annotations))
    data = TrainingData(
        pairs, _pairs(project, project.manifest.validation, validation, spec, monitor, sparse=False), new_dots
    )
    if not (data.training or new_dots):
        raise InputError(f"{project.folder} has no data yet. Give raw data and labels (--raw and --labels).")
    return data


def open_match(match: Match, spec: ImageSpec, monitor: Monitor, *, sparse: bool = False) -> Pair:
    image = open_raw(match.image, spec, monitor)
    labels = checked_objects(as_labels(match.labels, like=image), monitor, sparse=sparse)
    return Pair(image, labels, None if match.mask is None else as_labels(match.mask, like=image), sparse=sparse)


def open_folders(raw: Path, labels: Path, spec: ImageSpec, monitor: Monitor, *, sparse: bool) -> list[Pair]:
    """The pictures of two folders as independent images, paired by name. A notice lists those without a partner."""
    if raw.resolve() == labels.resolve():
        raise InputError("Those are the same folder. Give the labels a folder of their own.")
    pairing = pair_folders(raw, labels)
    if not pairing.pairs:
        raise InputError(f"No picture in {raw} has the name of one in {labels}. Name labels as their image.")
    pairs: list[Pair] = []
    for paths in pairing.pairs.items():
        monitor.check()
        pairs.append(open_match(Match(*paths), spec, monitor, sparse=sparse))
    monitor.notice(f"Added {counted(len(pairs), 'image')}. {pairing.describe_unpaired()}".strip())
    return pairs


def find_mask(labels: Labels) -> SplitMask | None:
    """As `split_mask`, for labels whose own check reports if they cannot be read."""
    try:
        return split_mask(labels)
    except OutlinesOnly:
        raise
    except InputError:
        return None


def _pairs(
    project: Project, records: Sequence[PairRecord], paths: _Paths, spec: ImageSpec, monitor: Monitor, sparse: bool
) -> list[Pair]:
    raws, labels, masks = paths
    if records and not labels and not masks:
        moved = [match.image for raw in raws for match in match_images(raw, None, None, monitor)]
        if len(moved) in (0, len(records)):
            places = zip(records, moved or [None] * len(records), strict=True)
            return [_reopen(project, record, place, spec, sparse=sparse) for record, place in places]
    if len(raws) != len(labels) or len(masks) not in (0, len(raws)):
        raise InputError(
            f"The numbers of raw images ({len(raws)}), labels ({len(labels)}) and masks ({len(masks)}) differ. "
            "Give labels for each raw image, and a mask for each or for none."
        )
    # Labels that were painted in the project exist nowhere else, so new data joins them and does not replace them.
    pairs = [open_pair(project, record) for record in records if project.painting_of(record)]
    for triple in zip(raws, labels, masks or [None] * len(raws), strict=True):
        pairs += [open_match(match, spec, monitor, sparse=sparse) for match in match_images(*triple, monitor)]
    return pairs


def _reopen(project: Project, record: PairRecord, moved: Any, spec: ImageSpec, *, sparse: bool) -> Pair:
    """A pair of the project, read as recorded except where `spec` differ. `moved` is any new place of its raw."""
    source = record.raw.source.model_copy(update=spec.model_dump(exclude_none=True))
    changes = {"raw": record.raw.model_copy(update={"source": source}), "sparse": record.sparse or sparse}
    raw = None if moved is None else as_image(moved, source.model_copy(update={"path": None}))
    return open_pair(project, record.model_copy(update=changes), raw)
