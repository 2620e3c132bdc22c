"""Segmenting and measuring every image of a folder, for the window. Loads torch."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from affseg.analysis.measuring.spreadsheet import write_csv
from affseg.blockwise.events import Written
from affseg.errors import InputError
from affseg.inference.identity import identity_of
from affseg.inference.own_model import AnyModel, as_affinity_model
from affseg.inference.predictor import AffinityModel
from affseg.network.devices import release_gpu_memory
from affseg.pipelines.datatypes import FolderResult
from affseg.pipelines.inputs import RunOptions, gather_inputs
from affseg.pipelines.measure import Measured, counts_path, measure_all
from affseg.pipelines.segment import segment_images
from affseg.progress import Event, Monitor
from affseg.store.image import ImageSpec
from affseg.store.keys import key_of
from affseg.store.project import unused_path


def segment_folder(
    model: AnyModel, folder: Path, spec: ImageSpec, options: RunOptions, monitor: Monitor
) -> FolderResult:
    """Write an output for each image, and tables of all their objects. The same call does only what is new."""
    model = as_affinity_model(model)
    out = options.out or _default_output(model, folder, spec, options)
    place = out.parent if "*" in out.name else out
    if place.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"The results would be taken for images of {folder}. Under 'Save to', name another folder.")
    inputs = gather_inputs(folder / "*", spec, replace(options, out=out), monitor)
    images = {inputs.output_of(match): match.image for match in inputs.matches}
    measured: dict[Path | None, Measured] = {}

    def measure_when_written(event: Event) -> None:
        # A resumed batch reports its earlier outputs too, so its tables are complete.
        if isinstance(event, Written) and (tables := _measure(event.path, images[event.path], spec, monitor)):
            measured[event.path] = tables
        monitor.report(event)

    result = segment_images(model, inputs, Monitor(measure_when_written, monitor.token), keep_ledger=True)
    if model.own_model:
        release_gpu_memory(model.own_model.device)
    files = _write_tables([measured[path] for path in images if path in measured], place)
    return FolderResult(place, tuple(result.written), result.failures, files)


def _default_output(model: AffinityModel, folder: Path, spec: ImageSpec, options: RunOptions) -> Path:
    """Named for the job, so that the same one resumes its work and another does not meet it."""
    mask = options.mask and identity_of(options.mask)
    job = key_of(model.identity, spec.model_dump(), options.box, mask, bool(options.keep_outputs))
    return folder.parent / f"{folder.name}-objects-{job[:6]}" / "*.tif"


def _measure(objects: Path, image: str, spec: ImageSpec, monitor: Monitor) -> Measured | None:
    name = Path(image).name
    try:
        tables = measure_all(objects, image, None, spec, monitor.quiet())
    except InputError as error:
        monitor.notice(f"{name} is left out of the tables. {error}")
        return None
    return Measured(tables.objects.assign(file=name), tables.counts.assign(file=name))


def _write_tables(parts: list[Measured], place: Path) -> tuple[Path, ...]:
    """The files of the objects and of their counts, which replace no others."""
    if not parts:
        return ()
    path = unused_path(place, "measurements", ".csv")
    write_csv(pd.concat([part.objects for part in parts], ignore_index=True), path)
    write_csv(pd.concat([part.counts for part in parts], ignore_index=True), counts_path(path))
    return path, counts_path(path)
