"""Measuring labels that are named by a path, a glob or an array. torch is loaded only for classes of objects."""

import codecs
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.measuring.spreadsheet import check_csv_path, write_csv
from affseg.analysis.measuring.tables import tabulate
from affseg.annotation.file_matching import Match, match_images
from affseg.annotation.label_kinds import checked_objects
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import format_shape
from affseg.inference.result import is_segmentation, open_segmentation
from affseg.pipelines.models import project_watershed
from affseg.pipelines.result_store import open_corrections
from affseg.progress import Monitor, Notice
from affseg.settings.choices import THRESHOLD
from affseg.store.atomic import remove
from affseg.store.browsing import stacking_note
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.opening import as_image, as_labels
from affseg.store.paths import expand_glob, split_existing
from affseg.store.project import is_project
from affseg.store.unfinished import BATCH_PREFIX, batch_notes
from affseg.store.zarr_read import is_zarr

_Classify = Callable[[Labels, Image | None, pd.DataFrame, Monitor], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Measured:
    """`objects` has a row for each object, and `counts` one for each picture, also for those without any."""

    objects: pd.DataFrame
    counts: pd.DataFrame


@dataclass(frozen=True)
class _OpenLabels:
    """One file or array of labels to measure, with its image."""

    labels: Labels
    raw: Image | None
    #: The file of each sample. Empty for an array.
    files: Sequence[str]
    corrected: Corrected | None = None


def measure_all(
    labels: Any,
    raw: Any,
    out: Path | None,
    spec: ImageSpec,
    monitor: Monitor,
    *,
    classes: Path | None = None,
    overwrite: bool = False,
) -> Measured:
    """One table for all of `labels`. It is written to `out`, and for several pictures the counts beside it.

    `classes` is a project that has been taught classes of objects.
    """
    if raw is None and (spec.channels or classes):
        raise InputError("Channels and classes need the raw image. Name that too (--raw).")
    sources = _gather(labels, raw, spec, monitor)
    has_counts = sum(source.labels.samples for source in sources) > 1
    if out:
        inputs = [image for source in sources for image in (source.labels, source.raw) if image]
        check_csv_path(out, inputs, overwrite=overwrite)
        if has_counts:
            check_csv_path(counts_path(out), inputs, overwrite=overwrite)
            if counts_path(out).exists() and not _is_counts_table(counts_path(out)):
                raise InputError(f"{counts_path(out)} is not a table of counts, so it is not replaced. Rename it.")
    classify = None
    if classes:
        from affseg.analysis.classes.classifier import class_columns

        classify = class_columns(classes.expanduser())
    parts = []
    for done, source in enumerate(sources):
        if len(sources) > 1:
            monitor.progress("Measuring", done, len(sources))
        parts.append(_measure(source, classify, monitor if len(sources) == 1 else _only_notices(monitor)))
    measured = _joined(parts)
    if out:
        # The counts of the table that is replaced go first, so that they are never found beside the new one.
        if out.exists() and _is_counts_table(counts_path(out)):
            remove(counts_path(out))
        write_csv(measured.objects, out, monitor)
        if has_counts:
            write_csv(measured.counts, counts_path(out))
    return measured


def counts_path(out: Path) -> Path:
    return out.parent / f"{out.stem}-counts.csv"


def _is_counts_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(32).startswith((codecs.BOM_UTF8 + b"file,sample,objects", codecs.BOM_UTF8 + b"sample,objects"))


def _gather(labels: Any, raw: Any, spec: ImageSpec, monitor: Monitor) -> list[_OpenLabels]:
    """Everything is opened now, so that a bad file is refused before the others are measured."""
    if _is_folder(labels) and is_segmentation(Path(labels).expanduser()):
        return [_open_result(Path(labels).expanduser(), raw, spec, monitor)]
    if _is_folder(labels) and _holds_an_experiment(Path(labels).expanduser()):
        labels = Path(labels) / "**" / "*.zarr"
    elif _is_folder(labels) and any(Path(labels).expanduser().glob("*.zarr")):
        labels = Path(labels) / "*.zarr"
    named = expand_glob(labels)
    if raw is None:
        for note in batch_notes(named.values() if named else ()):
            monitor.notice(note)
        matches = [Match(None, path) for path in named.values()] if named else [Match(None, labels)]
    else:
        matches = match_images(Path(raw) / "*" if named and _is_folder(raw) else raw, labels, None, monitor)
    root = split_existing(Path(labels).expanduser())[0] if named else None
    return [_open(match, root, spec, monitor) for match in matches]


def _is_folder(path: Any) -> bool:
    """Whether `path` is an ordinary folder, such as `segment` makes for a glob."""
    folder = Path(path).expanduser() if isinstance(path, str | os.PathLike) and str(path).strip() else None
    return bool(folder and os.path.isdir(folder) and not is_zarr(folder))  # noqa: PTH112


def _holds_an_experiment(folder: Path) -> bool:
    """Whether `segment` has written OME-Zarr into the subfolders of `folder`."""
    return any(folder.glob(f"{BATCH_PREFIX}*")) and any(folder.glob("*/**/*.zarr"))


def _open(match: Match, root: Path | None, spec: ImageSpec, monitor: Monitor) -> _OpenLabels:
    raw = None if match.image is None else as_image(match.image, spec)
    labels = as_labels(match.labels, like=raw) if raw else as_labels(match.labels, spec)
    if raw:
        PlacedLabels(labels, raw)  # Refuses labels that do not lie on the image.
        correction = labels.origin and labels.origin.voxel_size
        if correction and not raw.source.voxel_size and raw.unit == labels.unit:
            monitor.notice(f"{labels.name} was made with a voxel size of {format_shape(correction)}, which is used.")
            raw = as_image(raw, ImageSpec(voxel_size=correction))
        for note in raw.notes:
            monitor.notice(note)
    labels = checked_objects(labels, monitor)
    if not spec.axes and (warning := stacking_note(labels)):
        monitor.notice(warning)
    if root is None and len(labels.stored.files) == labels.samples:
        return _OpenLabels(labels, raw, labels.stored.files)
    name = Path(match.labels).relative_to(root).as_posix() if root else labels.name
    return _OpenLabels(labels, raw, [name] * labels.samples if labels.source.path else [])


def _open_result(folder: Path, raw: Any, spec: ImageSpec, monitor: Monitor) -> _OpenLabels:
    """A result in a project's folder, as the window shows it: with the slider's threshold, and corrected."""
    image = None if raw is None else as_image(raw, spec)
    result = open_segmentation(folder, image)
    project = next(filter(is_project, folder.resolve().parents), None)
    threshold = project_watershed(project).get(THRESHOLD) if project else None
    if threshold is not None:
        result = result.with_threshold(threshold)
    corrected = open_corrections(result, folder, monitor).current
    return _OpenLabels(corrected.objects, image or result.image, [], corrected)


def _only_notices(monitor: Monitor) -> Monitor:
    return Monitor(lambda event: monitor.report(event) if isinstance(event, Notice) else None, monitor.token)


def _measure(source: _OpenLabels, classify: _Classify | None, monitor: Monitor) -> Measured:
    labels = source.labels
    images = {"": source.raw} if source.raw else {}
    table = tabulate(source.corrected or labels, images, monitor).rows
    samples = table["sample"].to_numpy()
    counts = pd.DataFrame({"sample": range(labels.samples), "objects": np.bincount(samples, minlength=labels.samples)})
    if classify:
        table = table.assign(**classify(labels, source.raw, table, monitor))
        for name in sorted(set(table["class"]) - {""}):
            counts[f"class {name}"] = np.bincount(samples[table["class"] == name], minlength=labels.samples)
    if source.files:
        table.insert(0, "file", np.array(source.files, object)[samples])
        counts.insert(0, "file", source.files)
    return Measured(table, counts)


def _joined(parts: Sequence[Measured]) -> Measured:
    objects = pd.concat([part.objects for part in parts], ignore_index=True)
    counts = pd.concat([part.counts for part in parts], ignore_index=True)
    of_classes = [name for name in counts if name.startswith("class ")]
    counts[of_classes] = counts[of_classes].fillna(0).astype(int)
    if "file" in counts:
        # As categories, files without any object still show up in `value_counts` and `groupby`.
        objects["file"] = pd.Categorical(objects["file"], counts["file"].unique())
    return Measured(objects, counts)
