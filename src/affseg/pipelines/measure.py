"""Measuring labels that are named by a path, a glob or an array. torch is loaded only for classes of objects."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.overlay import LabelOverlay
from affseg.analysis.measuring.spreadsheet import check_csv_path, unescape_formula, write_csv
from affseg.analysis.measuring.tables import tabulate
from affseg.annotation.file_matching import Match, match_images
from affseg.annotation.label_kinds import checked_objects
from affseg.annotation.placement import PlacedLabels
from affseg.errors import InputError
from affseg.geometry import format_shape
from affseg.inference.result import is_segmentation, open_segmentation
from affseg.pipelines.models import project_watershed
from affseg.pipelines.project_results import painting_on
from affseg.pipelines.relate import Kind, are_dots, check_ring, open_kind, relate, shares_of
from affseg.pipelines.result_store import open_corrections
from affseg.progress import Monitor, Notice
from affseg.settings.choices import THRESHOLD
from affseg.store.atomic import remove
from affseg.store.browsing import stacking_note
from affseg.store.formats.outlines import lacks_grid
from affseg.store.image import Image, ImageSpec, Labels
from affseg.store.opening import as_image, as_labels
from affseg.store.paths import expand_glob, split_existing, stem_of
from affseg.store.project import Project, is_project
from affseg.store.unfinished import BATCH_PREFIX, batch_notes
from affseg.store.zarr_read import is_zarr

#: The table that `segment` writes into the folder of an experiment's results.
EXPERIMENT_TABLE = "measurements.csv"

Classify = Callable[[Labels, Image | None, pd.DataFrame, Monitor], dict[str, np.ndarray]]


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
    #: Its name among the matches of a glob.
    name: str | None = None
    condition: str | None = None
    inside: Mapping[str, Kind] = field(default_factory=dict)


def measure_all(
    labels: Any,
    raw: Any,
    out: Path | None,
    spec: ImageSpec,
    monitor: Monitor,
    *,
    classes: Path | None = None,
    inside: Mapping[str, Any] | None = None,
    ring: float | None = None,
    overwrite: bool = False,
) -> Measured:
    """One table for all of `labels`. It is written to `out`, and for several pictures the counts beside it.

    `classes` is a project that has been taught classes of objects. `inside` and `ring` are as for `relate`, and for a
    glob of labels each kind is a glob too.
    """
    if raw is None and (spec.channels or classes):
        raise InputError("Channels and classes need the raw image. Name that too (--raw).")
    sources = _gather(labels, raw, spec, monitor)
    if inside is not None:
        sources = _with_kinds(sources, inside, monitor)
    for source in sources:
        check_ring(ring, source.labels)
    has_counts = sum(source.labels.samples for source in sources) > 1
    if out:
        inputs = [image for source in sources for image in (source.labels, source.raw) if image]
        inputs += [k.labels for source in sources for k in source.inside.values() if isinstance(k, PlacedLabels)]
        _check_not_dots([out, counts_path(out)], inside or {})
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
        parts.append(_measure(source, classify, ring, monitor if len(sources) == 1 else _only_notices(monitor)))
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
    labels = _pattern_for_results(labels)
    named = expand_glob(labels)
    if raw is None:
        for note in batch_notes(named.values() if named else ()):
            monitor.notice(note)
        matches = [Match(None, path, name=name) for name, path in named.items()] if named else [Match(None, labels)]
    else:
        matches = match_images(Path(raw) / "*" if named and _is_folder(raw) else raw, labels, None, monitor)
    root = split_existing(Path(labels).expanduser())[0] if named else None
    sources = [replace(_open(match, root, spec, monitor), name=match.name) for match in matches]
    return _with_conditions(sources, root) if root else sources


def _pattern_for_results(path: Any) -> Any:
    """The glob of the OME-Zarr images in a folder that `segment` has written. Anything else stays as it is."""
    if not _is_folder(path):
        return path
    folder = Path(path).expanduser()
    if any(folder.glob(f"{BATCH_PREFIX}*")) and any(folder.glob("*/**/*.zarr")):
        return Path(path) / "**" / "*.zarr"
    return Path(path) / "*.zarr" if any(folder.glob("*.zarr")) else path


def _with_conditions(sources: list[_OpenLabels], folder: Path) -> list[_OpenLabels]:
    """The results of an experiment keep the conditions that its summary in `folder` gives them."""
    path = counts_path(folder / EXPERIMENT_TABLE)
    if not _is_counts_table(path):
        return sources
    summary = pd.read_csv(path, dtype=str, keep_default_na=False, encoding_errors="replace", on_bad_lines="skip")
    if not {"file", "condition"} <= set(summary):
        return sources
    rows = summary[["file", "condition"]].map(unescape_formula).to_numpy()
    # A picture of several files is named without a suffix.
    conditions = {stem: condition for file, condition in rows for stem in (file, _stem(file))}
    return [replace(each, condition=conditions.get(_stem(each.files[0]), "")) for each in sources]


def _stem(file: str) -> str:
    """A relative path without its suffixes."""
    return (Path(file).parent / stem_of(Path(file).name)).as_posix()


def _with_kinds(sources: list[_OpenLabels], inside: Mapping[str, Any], monitor: Monitor) -> list[_OpenLabels]:
    """The sources, each with its own share of what lies `inside`, opened."""
    if not isinstance(inside, Mapping):
        raise InputError('What lies inside the objects needs a name, as in inside={"nucleus": nuclei}.')
    names = [source.name or stem_of(Path((source.raw or source.labels).name).name) for source in sources]
    shares = {kind: shares_of(_pattern_for_results(data), names) for kind, data in inside.items()}
    opened = []
    for number, source in enumerate(sources):
        labels, own = source.labels, {kind: each[number] for kind, each in shares.items()}
        if source.raw is None and lacks_grid(labels):
            labels = _fitted_to_kinds(labels, own.values())
        kinds = {kind: open_kind(kind, data, labels, source.raw, monitor) for kind, data in own.items()}
        opened.append(replace(source, labels=labels, inside=kinds))
    return opened


def _fitted_to_kinds(outlines: Labels, kinds: Iterable[Any]) -> Labels:
    """Without their image, outlines take their size from what lies inside them, which dots do not tell."""
    for data in kinds:
        if are_dots(data, outlines):
            raise InputError(f"To count dots in the outlines of {outlines.name}, name their image too (--raw).")
        outlines = as_labels(outlines, like=as_labels(data))
    return outlines


def _check_not_dots(outputs: Sequence[Path], inside: Mapping[str, Any]) -> None:
    for data in inside.values():
        if isinstance(data, str | os.PathLike):
            named = expand_glob(data, tables=True) or {"": os.fspath(data)}
            inputs = {Path(path).expanduser().resolve() for path in named.values()}
            if out := next((out for out in outputs if out.resolve() in inputs), None):
                raise InputError(f"Writing to {out} would replace the table of dots. Choose another name.")


def _is_folder(path: Any) -> bool:
    """Whether `path` is an ordinary folder, such as `segment` makes for a glob."""
    folder = Path(path).expanduser() if isinstance(path, str | os.PathLike) and str(path).strip() else None
    return bool(folder and os.path.isdir(folder) and not is_zarr(folder))  # noqa: PTH112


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
    if project and (painting := painting_on(Project(project), folder)):
        corrected = LabelOverlay(painting).apply(corrected, monitor)
    return _OpenLabels(corrected.objects, image or result.image, [], corrected)


def _only_notices(monitor: Monitor) -> Monitor:
    return Monitor(lambda event: monitor.report(event) if isinstance(event, Notice) else None, monitor.token)


def _measure(source: _OpenLabels, classify: Classify | None, ring: float | None, monitor: Monitor) -> Measured:
    labels = source.labels
    images = {"": source.raw} if source.raw else {}
    table = relate(tabulate(source.corrected or labels, images, monitor), source.inside, ring, monitor).rows
    samples = table["sample"].to_numpy()
    counts = pd.DataFrame({"sample": range(labels.samples), "objects": np.bincount(samples, minlength=labels.samples)})
    if classify:
        table = table.assign(**classify(labels, source.raw, table, monitor))
        for name in sorted(set(table["class"]) - {""}):
            counts[f"class {name}"] = np.bincount(samples[table["class"] == name], minlength=labels.samples)
    if source.condition is not None:
        table.insert(0, "condition", source.condition)
        counts.insert(2, "condition", source.condition)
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
